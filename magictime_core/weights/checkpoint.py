"""Reading one part of a single-file SD1.5 checkpoint."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ..errors import MagicTimeError
from .recognise import UNET, VAE, open_as
from .vae import read_vae

if TYPE_CHECKING:
    from torch import Tensor

Part = Literal["denoiser", "vae", "text_encoder"]

PREFIXES: dict[Part, str] = {
    "denoiser": UNET,
    "vae": VAE,
    "text_encoder": "cond_stage_model.transformer.",
}
# What trainers and converters leave in checkpoints, and no forward pass uses.
LEFTOVERS = (".position_ids", ".text_projection", ".logit_scale", ".model_ema.")
TOKEN_TABLE = "text_model.embeddings.token_embedding"


def read_checkpoint(path: Path, part: Part) -> dict[str, Tensor]:
    """One part's tensors, without its prefix: `input_blocks...`, `decoder...` or `text_model...`."""
    if part == "vae":
        return read_vae(path)
    file, prefix = open_as(path, "checkpoint"), PREFIXES[part]
    keys = [key for key in file.shapes if key.startswith(prefix) and not any(mark in key for mark in LEFTOVERS)]
    if not keys:
        raise MagicTimeError(f"{path} has no {part.replace('_', ' ')}. Choose a checkpoint that includes one.")
    tensors = {key.removeprefix(prefix): tensor for key, tensor in file.read(keys).items()}
    return text_encoder_tensors(path, tensors) if part == "text_encoder" else tensors


def text_encoder_tensors(path: Path, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Add the `text_model.` that old checkpoints lack, and multiply out a token table stored as two factors."""
    tensors = {f"text_model.{key.removeprefix('text_model.')}": tensor for key, tensor in stored.items()}
    if f"{TOKEN_TABLE}.left" in tensors:
        try:
            left, right = tensors.pop(f"{TOKEN_TABLE}.left"), tensors.pop(f"{TOKEN_TABLE}.right")
            tensors[f"{TOKEN_TABLE}.weight"] = left.float() @ right.float()
        except (KeyError, RuntimeError) as error:
            raise MagicTimeError(f"{path} is damaged: the factors of its token table do not fit each other.") from error
    return tensors
