"""Progress in ComfyUI. The MODEL carries the token and a CONDITIONING the curve, and any sampler joins the two."""

import logging
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from torch import Tensor

from ..diffusion.curves import EVEN, Curve
from ..diffusion.progress import NO_TOKEN, ProgressToken, in_patches, in_text, tokens_for
from ..errors import MagicTimeError
from .stages import Conds

log = logging.getLogger(__name__)

KEY = "magictime_progress"  # on the model: the token
CURVE_KEY = "magictime_curve"  # on a positive conditioning: the curve, or None for no token
ASKED_KEY = "magictime_curve_asked"  # and whether the user wrote it


def token_of(model: ModelPatcher) -> ProgressToken:
    return model.get_attachment(KEY) or ProgressToken()


def add_token(model: ModelPatcher, table: Tensor, strength: float, is_transformer: bool) -> None:
    model.set_attachments(KEY, token_of(model).joined(table, strength))
    if is_transformer:
        model.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, KEY)
        model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, sample_with_patches)


def tokens_asked(model: ModelPatcher, conds: Conds, frames: int) -> Tensor | None:
    """One curve serves the whole run, negative prompt included. A prompt from another node gets the even one."""
    curves = [cond[CURVE_KEY] for entries in conds.values() for cond in entries if CURVE_KEY in cond]
    curve: Curve | None = curves[0] if curves else EVEN
    token = token_of(model)
    return tokens_for(token, curve, frames, torch.device("cpu")) if token and curve else None


def check_asked(model: ModelPatcher, conds: Conds) -> None:
    positives = [cond for entries in conds.values() for cond in entries if CURVE_KEY in cond]
    if not token_of(model) and any(cond[ASKED_KEY] for cond in positives):
        raise MagicTimeError(NO_TOKEN)
    if token_of(model) and len({cond[CURVE_KEY] for cond in positives}) > 1:
        log.warning("These prompts ask for different progress, and a clip has one. The first prompt's counts.")


def in_texts(model: ModelPatcher, conds: Conds, frames: int) -> Conds:
    """SD1.5 reads the token in its text."""
    tokens = tokens_asked(model, conds, frames)

    def told(cond: dict[str, Any]) -> dict[str, Any]:
        return {**cond, "cross_attn": in_text(cond["cross_attn"], tokens)} if "cross_attn" in cond else cond

    return {name: list(map(told, entries)) for name, entries in conds.items()}


def sample_with_patches(executor: WrapperExecutor, noise: Tensor, *rest: Any, **named: Any) -> Tensor:
    """Around any sampler. A transformer has the token added to each frame's patches, as they enter its first block."""
    guider = executor.class_obj
    tokens = tokens_asked(guider.model_patcher, guider.conds, noise.shape[2])
    network = guider.model_patcher.model.diffusion_model
    with in_patches([getattr(network, "patch_embedding", None) or network.patch_embed], tokens):  # Wan's, CogVideoX's
        return executor(noise, *rest, **named)
