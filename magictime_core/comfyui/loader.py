"""From the choices in MagicAdapter Loader to a patched MODEL and CLIP."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import comfy.model_management
import comfy.model_patcher
import comfy.ops
import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP

from ..backbones.sd15.motion import MotionNetwork
from ..errors import MagicTimeError
from ..weights import models, release
from ..weights.adapter import Adapter
from ..weights.adapter_files import read_adapter
from ..weights.card import Architecture
from ..weights.container import open_weights
from ..weights.fingerprint import fingerprint
from ..weights.kinds import AdapterKind
from ..weights.lora import read_lora
from ..weights.motion_files import read_motion_module, require_no_temporal
from ..weights.recognise import identify, weights_in
from ..weights.stack import Applied, filler, kinds_to_fill, repeats
from . import adapters, checks, folders, motion, progress, stages, text
from .folders import AUTO, MINI, NONE, RELEASE, Slot
from .models import SOURCE_KEY, backbone_of, card_of, note_few_steps
from .schedule import objective_of, set_cogvideox_schedule, set_schedule

log = logging.getLogger(__name__)

FILE_KEY = "magictime_file"  # on the motion network: what its file says about it
STACK_KEY = "magictime_stack"  # on the model: what the loaders so far have done to it
USUAL_STRENGTHS = 0, 2


@dataclass(frozen=True)
class AdapterChoice:
    kind: AdapterKind
    name: str
    strength: float
    scale: float | None  # the user's word, for a file that does not state it


@dataclass(frozen=True)
class Stack:
    named: tuple[Path, ...] = ()  # the adapters that the user chose by their file's name, at any strength
    applied: tuple[Applied, ...] = ()  # adapters only, without ordinary LoRAs
    fingerprints: frozenset[str] = frozenset()  # of both


def patched(
    model: ModelPatcher, clip: CLIP, motion_name: str, has_temporal: bool | None, choices: Sequence[AdapterChoice]
) -> tuple[ModelPatcher, CLIP]:
    """Clones of both. An adapter at strength 0 is not even read."""
    backbone, model, clip = backbone_of(model), model.clone(), clip.clone()
    if motion_name == AUTO:
        motion_name = own_name(model) if backbone == "sd15" and not motion.attached(model) else NONE
    choices = without_auto(model, choices)
    warn_of_unused(model, motion_name, has_temporal, choices)
    choices = [choice for choice in choices if choice.name != NONE and choice.strength]
    check_choice(model, "motion_module", motion_name)
    for choice in choices:
        check_choice(model, choice.kind, choice.name)
    if motion_name != NONE:
        add_motion(model, path_of("motion_module", motion_name, own_name(model)))
    if backbone == "cogvideox":
        set_cogvideox_schedule(model)
    if backbone == "wan":
        stages.attach(model)
    for choice in choices:
        add_choice(model, clip, choice, has_temporal)
    checks.attach(model)
    return model, clip


def stack_of(model: ModelPatcher) -> Stack:
    return model.get_attachment(STACK_KEY) or Stack()


def own_name(model: ModelPatcher) -> str:
    if (backbone := backbone_of(model)) != "sd15":
        return backbone
    return model.get_attachment(SOURCE_KEY) or RELEASE


def without_auto(model: ModelPatcher, choices: Sequence[AdapterChoice]) -> list[AdapterChoice]:
    """`auto` is the model's own adapter where the command would apply it, and where no earlier loader has decided."""
    stack, own = stack_of(model), own_name(model)
    paths = [path_of(choice.kind, choice.name) for choice in choices if choice.name not in folders.BUILT_IN]
    named = (*stack.named, *(path for path in paths if not is_lora(path, folders.stamp(path))))
    adds_to_earlier = model.get_attachment(STACK_KEY) and any(choice.name not in (AUTO, NONE) for choice in choices)
    kinds: set[AdapterKind] = set()
    if backbone_of(model) == "sd15" and not adds_to_earlier and any(choice.name == AUTO for choice in choices):
        kinds = set(kinds_to_fill(own, named)) - {each.kind for each in stack.applied}
        kinds &= set(release.ADAPTERS if own == RELEASE else models.own_adapters(own))
    model.set_attachments(STACK_KEY, replace(stack, named=named))
    return [
        replace(choice, name=filler(own, named) if choice.kind in kinds else NONE) if choice.name == AUTO else choice
        for choice in choices
    ]


def warn_of_unused(
    model: ModelPatcher, motion_name: str, has_temporal: bool | None, choices: Sequence[AdapterChoice]
) -> None:
    active = {choice.kind for choice in choices if choice.name != NONE and choice.strength}
    if not active and motion_name == NONE:
        log.warning("This node adds no adapter and no motion module. Choose their files here.")
    if has_temporal is not None and not ("temporal" in active and backbone_of(model) == "sd15"):
        log.warning("motion_has_temporal has no effect unless this node adds a temporal adapter to a motion module.")
    for choice in choices:
        kind, (least, most) = choice.kind, USUAL_STRENGTHS
        if choice.name == NONE and choice.strength not in (0, 1):
            log.warning(f"{kind}_strength has no effect, because this node adds no {kind} adapter.")
        if choice.name == NONE and choice.scale:
            log.warning(f"{kind}_scale has no effect, because this node adds no {kind} adapter.")
        if kind in active and not least <= choice.strength <= most:
            log.warning(f"The {kind} adapter learned at a strength of 1, and {choice.strength:g} is far from that.")


def check_choice(model: ModelPatcher, slot: Slot, name: str) -> None:
    """Catch a mismatch before it costs a download."""
    backbone = backbone_of(model)
    widget = slot if slot == "motion_module" else f"{slot}_adapter"
    if slot == "motion_module" and name != NONE and (backbone != "sd15" or motion.attached(model)):
        owner = "This model already" if backbone == "sd15" else f"A {backbone} model"
        raise MagicTimeError(f"{owner} has temporal layers. Set motion_module to none.")
    if name not in (RELEASE, MINI):
        return
    if backbone != "sd15":
        raise MagicTimeError(f"{widget} is {name}, which was trained on sd15, but this model is {backbone}.")
    if card_of(model).architecture != models.card_of(name).architecture:
        own = own_name(model)
        other, size = own if own in (RELEASE, MINI) else AUTO, "full-size SD1.5" if own == RELEASE else Path(own).name
        raise MagicTimeError(f"{widget} is {name}, but this model is {size}. Choose {other} there.")


def path_of(slot: Slot, name: str, own: str = MINI) -> Path:
    """`own` is the name that `auto` stood for, which may be a model's folder."""
    if name == RELEASE:
        return folders.fetch(release.MOTION_MODULE if slot == "motion_module" else release.ADAPTERS[slot])
    if name == models.FIRST_MINI and slot != "motion_module":
        return models.own_adapters(name)[slot]
    if name in (MINI, own):
        files = models.locate(name)
        return files.motion_module if slot == "motion_module" else files.adapters[slot]
    return folders.listed_file(slot, name)


def add_motion(model: ModelPatcher, path: Path) -> None:
    sizes, dtype = card_of(model).architecture, model.model.get_dtype_inference()
    network = cached_motion(path, folders.stamp(path), sizes, dtype, model.load_device)
    trained, objective = network.get_attachment(FILE_KEY).objective, objective_of(model)
    if trained != objective:
        raise MagicTimeError(f"{path} is for a model that predicts {trained}, but this one predicts {objective}.")
    network.model.sites(model.model.diffusion_model)  # refuses a pruned UNet
    motion.attach(model, network.clone())
    set_schedule(model, objective)
    note_few_steps(model, path)


def add_choice(model: ModelPatcher, clip: CLIP, choice: AdapterChoice, has_temporal: bool | None) -> None:
    path, stack = path_of(choice.kind, choice.name, own_name(model)), stack_of(model)
    stamp = folders.stamp(path)
    identity = cached_fingerprint(path, stamp)
    if is_lora(path, stamp):
        if choice.scale:
            log.warning(f"{choice.kind}_scale has no effect on {path.name}, an ordinary LoRA. Change its strength.")
        layers = adapters.all_shapes(denoiser_patchers(model))
        parts = read_lora(path, backbone_of(model), layers, card_of(model).architecture)
        note_few_steps(model, path)
    else:
        parts = [checked_adapter(model, path, choice, has_temporal)]
        stack = replace(stack, applied=(*stack.applied, Applied(path, choice.kind, choice.strength)))
        undo_repeats(model, clip, [each for each in stack.applied if each.kind == choice.kind])
    if identity in stack.fingerprints:
        raise MagicTimeError(
            f"This model already has {path.name}, which must not be applied twice. Set {choice.kind}_adapter to none, "
            "and change its strength where it was first chosen."
        )
    stack = replace(stack, fingerprints=stack.fingerprints | {identity})
    for adapter in parts:
        apply(model, clip, adapter, f"{identity} {choice.scale}", choice.strength)
        text_adapters = frozenset([identity] if adapter.kind == "text" else [])
        new_words = bool(adapter.base) and choice.name != MINI
        for patcher in model, clip.patcher:
            text.add_effects(patcher, text.TextEffects(adapter.tags, text_adapters, new_words))
    model.set_attachments(STACK_KEY, stack)


def checked_adapter(model: ModelPatcher, path: Path, choice: AdapterChoice, has_temporal: bool | None) -> Adapter:
    adapter = cached_adapter(path, folders.stamp(path), choice.kind, card_of(model).architecture, choice.scale)
    if adapter.backbone != (backbone := backbone_of(model)):
        raise MagicTimeError(f"{adapter.source} was trained on {adapter.backbone}, but this model is {backbone}.")
    if choice.kind != "temporal" or backbone != "sd15":
        return adapter
    if not (network := motion.attached(model)):
        raise MagicTimeError(f"{adapter.source} adapts a motion module, so motion_module cannot be none.")
    if has_temporal or not any(each.kind == "temporal" for each in stack_of(model).applied):  # else already answered
        require_no_temporal(network.get_attachment(FILE_KEY), has_temporal)
    return adapter


def undo_repeats(model: ModelPatcher, clip: CLIP, applied: Sequence[Applied]) -> None:
    """Adapters that were trained on from the model's own each contain it. Take off what the last of them repeats."""
    if len(applied) < 2:
        return
    kind, before = applied[-1].kind, repeats(own_name(model), applied[:-1])
    for owner, strength in repeats(own_name(model), applied).items():
        path = path_of(kind, owner, own_name(model))
        stamp = folders.stamp(path)
        adapter = cached_adapter(path, stamp, kind, card_of(model).architecture, None)
        apply(model, clip, adapter, stamp, strength - before.get(owner, 0))


def denoiser_patchers(model: ModelPatcher) -> dict[str, ModelPatcher]:
    network = motion.attached(model)
    return {"": model} | ({"motion_module.": network} if network else {})


def apply(model: ModelPatcher, clip: CLIP, adapter: Adapter, identity: str, strength: float) -> None:
    patchers = {"text_encoders.": clip.patcher} if adapter.kind == "text" else denoiser_patchers(model)
    patches = adapters.apply(adapter, identity, strength, patchers)
    if adapter.kind == "temporal":
        if adapter.progress is not None and adapter.backbone == "sd15":
            adapter.check_token(card_of(model).architecture.text_width)
        progress.add_temporal(model, adapter.progress, strength, patches)


# The host drops a node's result whenever an input changes, so without these each new strength would read the files.
@lru_cache(maxsize=6)
def cached_adapter(path: Path, stamp: str, kind: AdapterKind, sizes: Architecture, scale: float | None) -> Adapter:
    return read_adapter(path, kind, sizes, scale)


@lru_cache(maxsize=32)
def cached_fingerprint(path: Path, stamp: str) -> str:
    return fingerprint(path)


@lru_cache(maxsize=32)
def is_lora(path: Path, stamp: str) -> bool:
    return identify(open_weights(weights_in(path))).kind == "lora"


@lru_cache(maxsize=2)
def cached_motion(
    path: Path, stamp: str, sizes: Architecture, dtype: torch.dtype, device: torch.device
) -> ModelPatcher:
    return load_motion(path, sizes, dtype, device)


def load_motion(
    path: Path, sizes: Architecture, dtype: torch.dtype, device: torch.device, disable_dynamic: bool = False
) -> ModelPatcher:
    """The motion network as a model of its own, which the host loads, patches and offloads like any other."""
    file = read_motion_module(path)
    with torch.device("meta"):
        wanted = MotionNetwork.shaped_for(file.tensors, sizes).state_dict()
        network = MotionNetwork.shaped_for(file.tensors, sizes, comfy.ops.manual_cast).requires_grad_(False)
    if {name: each.shape for name, each in wanted.items()} != {name: each.shape for name, each in file.tensors.items()}:
        raise MagicTimeError(f"{path} was made for a model of another size.")
    network.load_state_dict({name: each.to(dtype, copy=True) for name, each in file.tensors.items()}, assign=True)
    kind = ModelPatcher if disable_dynamic else comfy.model_patcher.CoreModelPatcher  # rebound as ComfyUI starts
    patcher = kind(network, device, comfy.model_management.unet_offload_device())
    patcher.cached_patcher_init = load_motion, (path, sizes, dtype, device)  # how the host copies it to another GPU
    patcher.set_attachments(FILE_KEY, replace(file, tensors={}))
    return patcher
