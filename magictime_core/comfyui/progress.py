"""Progress in ComfyUI. The MODEL carries the token and a CONDITIONING the curve, and any sampler joins the two."""

import logging
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from torch import Tensor

from ..diffusion.curves import EVEN, Curve
from ..diffusion.progress import T_IN_LINKS, ProgressToken, in_patches, in_text, tokens_for
from ..errors import MagicTimeError
from .stages import Conds

log = logging.getLogger(__name__)

KEY = "magictime_progress"  # a `Learned` on the model, and an `Asked` on a positive conditioning
NO_TOKEN = (
    "This sampler can follow a progress curve only with the tags on, and an adapter T that learned progress. The "
    "release's did not. Use MagicTime Sampler, or move the curve to Magic Video Length."
)


class Learned(NamedTuple):
    token: ProgressToken = ProgressToken()
    patches: tuple[object, ...] = ()  # of the adapters T that brought it
    other_patches: tuple[object, ...] = ()  # of those that have none


class Asked(NamedTuple):
    """The defaults are for a prompt that another node encoded."""

    curve: Curve | None = EVEN
    written: str | None = None  # by the user
    tagged: bool = True


def learned_by(model: ModelPatcher) -> Learned:
    return model.get_attachment(KEY) or Learned()


def add_temporal(model: ModelPatcher, table: Tensor | None, strength: float, patches: Sequence[object]) -> None:
    """Note an adapter T, and its token if it has one."""
    token, steered, others = learned_by(model)
    if table is None:
        return model.set_attachments(KEY, Learned(token, steered, (*others, *patches)))
    model.set_attachments(KEY, Learned(token.joined(table, strength), (*steered, *patches), others))
    model.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, KEY)
    model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, sample)


def asked_by(conds: Conds) -> list[Asked]:
    return [cond[KEY] for entries in conds.values() for cond in entries if KEY in cond] or [Asked()]


def for_links(model: ModelPatcher) -> ModelPatcher:
    learned = learned_by(model)
    return model if learned.token else rescaled(model, learned.other_patches, T_IN_LINKS)


def check_asked(model: ModelPatcher, conds: Conds) -> None:
    asked, token = asked_by(conds), learned_by(model).token
    if any(each.written and not (token and each.tagged) for each in asked):
        raise MagicTimeError(NO_TOKEN)
    if token and len({each.curve for each in asked}) > 1:
        log.warning("These prompts ask for different progress, and a clip has one. The first prompt's counts.")


def tokens_asked(model: ModelPatcher, conds: Conds, frames: int) -> Tensor | None:
    """One curve serves the whole run, the negative prompt included."""
    token, curve = learned_by(model).token, asked_by(conds)[0].curve
    return tokens_for(token, curve, frames, torch.device("cpu")) if token and curve else None


def in_texts(model: ModelPatcher, conds: Conds, frames: int) -> Conds:
    """SD1.5 reads the token in its text."""
    tokens = tokens_asked(model, conds, frames)

    def told(cond: dict[str, Any]) -> dict[str, Any]:
        return {**cond, "cross_attn": in_text(cond["cross_attn"], tokens)} if "cross_attn" in cond else cond

    return {name: list(map(told, entries)) for name, entries in conds.items()}


def sample(executor: WrapperExecutor, noise: Tensor, *rest: Any, **named: Any) -> Tensor:
    """Around any sampler, before the models are loaded. Without the tags, adapter T is left out."""
    guider = executor.class_obj
    model = guider.model_patcher
    if not asked_by(guider.conds)[0].tagged:
        guider.model_patcher = rescaled(model, learned_by(model).patches, 0)
        try:
            return executor(noise, *rest, **named)
        finally:
            guider.model_patcher = model
    if noise.ndim == 4:  # SD1.5
        return executor(noise, *rest, **named)
    network, tokens = model.model.diffusion_model, tokens_asked(model, guider.conds, noise.shape[2])
    with in_patches([getattr(network, "patch_embedding", None) or network.patch_embed], tokens):  # Wan's, CogVideoX's
        return executor(noise, *rest, **named)


def rescaled(model: ModelPatcher, patches: Sequence[object], factor: float) -> ModelPatcher:
    """A clone with those patches' strengths multiplied. Its additional models, such as the motion network, are too."""
    clone, chosen = model.clone(), set(map(id, patches))
    for patcher in clone, *clone.get_additional_models():
        for key, listed in list(patcher.patches.items()):
            if any(id(patch) in chosen for _, patch, *_ in listed):
                scaled = [(each[0] * (factor if id(each[1]) in chosen else 1), *each[1:]) for each in listed]
                patcher.patches[key] = [each for each in scaled if each[0]]
                patcher.patches_uuid = uuid.uuid5(patcher.patches_uuid, f"{KEY} {factor}")
    return clone
