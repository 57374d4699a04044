"""From the choices in MagicAdapter Loader to a patched MODEL and CLIP."""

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

from ..errors import MagicTimeError
from ..model.card import Architecture
from ..model.motion import MotionNetwork
from ..weights import models, release
from ..weights.adapter import Adapter
from ..weights.adapter_files import read_adapter
from ..weights.kinds import AdapterKind
from ..weights.motion_files import read_motion_module, require_no_temporal
from . import adapters, folders, motion, text
from .folders import MINI, NONE, RELEASE, Slot
from .models import backbone_of, card_of
from .schedule import objective_of, set_schedule

FILE_KEY = "magictime_file"  # on the motion network: what its file says about it
TEMPORAL_KEY = "magictime_temporal"  # on the model: the temporal adapter that it has


@dataclass(frozen=True)
class AdapterChoice:
    kind: AdapterKind
    name: str
    strength: float
    scale: float | None  # the user's word, for a file that does not state it


def patched(
    model: ModelPatcher, clip: CLIP, motion_name: str, has_temporal: bool | None, choices: Sequence[AdapterChoice]
) -> tuple[ModelPatcher, CLIP]:
    """Clones of both. An adapter at strength 0 is not even read."""
    choices = [choice for choice in choices if choice.name != NONE and choice.strength]
    check_choice(model, "motion_module", motion_name)
    for choice in choices:
        check_choice(model, choice.kind, choice.name)
    model, clip = model.clone(), clip.clone()
    if motion_name != NONE:
        add_motion(model, path_of("motion_module", motion_name))
    for choice in choices:
        add_adapter(model, clip, choice, has_temporal)
    return model, clip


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
        other, size = (RELEASE, "full-size SD1.5") if name == MINI else (MINI, "mini")
        raise MagicTimeError(f"{widget} is {name}, but this model is {size}. Choose {other} there.")


def path_of(slot: Slot, name: str) -> Path:
    if name == RELEASE:
        return folders.fetch(release.MOTION_MODULE if slot == "motion_module" else release.ADAPTERS[slot])
    if name == MINI:
        files = models.locate(MINI)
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


def add_adapter(model: ModelPatcher, clip: CLIP, choice: AdapterChoice, has_temporal: bool | None) -> None:
    path = path_of(choice.kind, choice.name)
    stamp, backbone, network = folders.stamp(path), backbone_of(model), motion.attached(model)
    adapter = cached_adapter(path, stamp, choice.kind, card_of(model).architecture, choice.scale)
    if adapter.backbone != backbone:
        raise MagicTimeError(f"{adapter.source} was trained on {adapter.backbone}, but this model is {backbone}.")
    if choice.kind == "temporal":
        claim_temporal(model, adapter, has_temporal)
    patchers = {"": model} | ({"motion_module.": network} if network else {})
    patchers = {"text_encoders.": clip.patcher} if choice.kind == "text" else patchers
    adapters.apply(adapter, f"{stamp} {choice.scale}", choice.strength, patchers)
    if backbone == "cogvideox":  # the host stretches its rotary positions by 1.875, which training never does
        model.add_object_patch("diffusion_model.spatial_interpolation_scale", 1.0)
    if adapter.tags:
        text.remember_tags(clip, adapter.tags)


def claim_temporal(model: ModelPatcher, adapter: Adapter, has_temporal: bool | None) -> None:
    """Adapter T is never applied twice: not on a merged motion module, nor by a second loader."""
    if earlier := model.get_attachment(TEMPORAL_KEY):
        raise MagicTimeError(f"This model already has a temporal adapter, {earlier}. Set temporal_adapter to none.")
    if network := motion.attached(model):
        require_no_temporal(network.get_attachment(FILE_KEY), has_temporal)
    elif adapter.backbone == "sd15":
        raise MagicTimeError(f"{adapter.source} adapts a motion module, so motion_module cannot be none.")
    model.set_attachments(TEMPORAL_KEY, adapter.source)


# The host drops a node's result whenever an input changes, so without these each new strength would read the files.
@lru_cache(maxsize=6)
def cached_adapter(path: Path, stamp: str, kind: AdapterKind, sizes: Architecture, scale: float | None) -> Adapter:
    return read_adapter(path, kind, sizes, scale)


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
