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
from ..diffusion.progress import NO_TOKEN, ProgressToken, in_patches, in_text, tokens_for
from ..errors import MagicTimeError
from .stages import Conds

log = logging.getLogger(__name__)

KEY = "magictime_progress"  # a `Learned` on the model, and an `Asked` on a positive conditioning


class Learned(NamedTuple):
    token: ProgressToken = ProgressToken()
    patches: tuple[object, ...] = ()  # of the adapters T that brought it


class Asked(NamedTuple):
    """The defaults are for a prompt that another node encoded."""

    curve: Curve | None = EVEN
    written: bool = False  # by the user
    tagged: bool = True


def learned_by(model: ModelPatcher) -> Learned:
    return model.get_attachment(KEY) or Learned()


def add_token(model: ModelPatcher, table: Tensor, strength: float, patches: Sequence[object]) -> None:
    before = learned_by(model)
    model.set_attachments(KEY, Learned(before.token.joined(table, strength), (*before.patches, *patches)))
    model.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, KEY)
    model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, sample)


def asked_by(conds: Conds) -> list[Asked]:
    return [cond[KEY] for entries in conds.values() for cond in entries if KEY in cond] or [Asked()]


def without_default_curve(conditioning: list[Any]) -> list[Any]:
    """For footage that is restyled, whose own change a token would override."""

    def kept(asked: Asked) -> Asked:
        return asked if asked.written else asked._replace(curve=None)

    return [[text, extras | {KEY: kept(extras.get(KEY, Asked()))}] for text, extras in conditioning]


def check_asked(model: ModelPatcher, conds: Conds) -> None:
    asked, token = asked_by(conds), learned_by(model).token
    if not token and any(each.written for each in asked):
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
        guider.model_patcher = without_patches(model, learned_by(model).patches)
        try:
            return executor(noise, *rest, **named)
        finally:
            guider.model_patcher = model
    if noise.ndim == 4:  # SD1.5
        return executor(noise, *rest, **named)
    network, tokens = model.model.diffusion_model, tokens_asked(model, guider.conds, noise.shape[2])
    with in_patches([getattr(network, "patch_embedding", None) or network.patch_embed], tokens):  # Wan's, CogVideoX's
        return executor(noise, *rest, **named)


def without_patches(model: ModelPatcher, patches: Sequence[object]) -> ModelPatcher:
    """A clone, whose additional models, such as the motion network, are clones too."""
    clone, unwanted = model.clone(), set(map(id, patches))
    for patcher in clone, *clone.get_additional_models():
        kept = {
            key: [each for each in listed if id(each[1]) not in unwanted] for key, listed in patcher.patches.items()
        }
        if sum(map(len, kept.values())) < sum(map(len, patcher.patches.values())):
            patcher.patches = {key: listed for key, listed in kept.items() if listed}
            patcher.patches_uuid = uuid.uuid5(patcher.patches_uuid, KEY)
    return clone
