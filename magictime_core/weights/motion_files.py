"""Reading and writing motion modules, and keeping adapter T from being applied twice."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import cast, get_args

import torch
from torch import Tensor

from ..errors import MagicTimeError
from .card import Objective
from .container import write_weights
from .kinds import TABLE_FRAMES
from .names import animatediff_name
from .provenance import contains_temporal
from .recognise import WHOLE_UNET, open_as

MODULE = re.compile(r"((down|up)_blocks\.\d+|mid_block)\.motion_modules\.\d+\.temporal_transformer\.")
NORM = ".temporal_transformer.norm.weight"
ATTENTIONS = [f"transformer_blocks.0.attention_blocks.{index}" for index in (0, 1)]
LAYERS_WITH_BIAS = [
    *("norm", "proj_in", "proj_out"),
    *(f"{attention}.to_out.0" for attention in ATTENTIONS),
    *(f"transformer_blocks.0.{layer}" for layer in ("norms.0", "norms.1", "ff_norm", "ff.net.0.proj", "ff.net.2")),
]
MODULE_KEYS = [
    *(f"{layer}.{part}" for layer in LAYERS_WITH_BIAS for part in ("weight", "bias")),
    *(f"{attention}.to_{part}.weight" for attention in ATTENTIONS for part in "qkv"),
    *(f"{attention}.pos_encoder.pe" for attention in ATTENTIONS),
]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MotionModule:
    tensors: dict[str, Tensor]  # under AnimateDiff's names
    objective: Objective = "noise"
    contains_temporal: bool | None = None  # None: neither metadata nor the file's name says
    source: str = "the motion module"


def read_motion_module(path: Path) -> MotionModule:
    """Read AnimateDiff's v2 or v3 or one of their descendants, diffusers' MotionAdapter, or our own."""
    file = open_as(path, "motion_module")
    keys = list(file.shapes)
    if WHOLE_UNET in file.shapes:  # as AnimateDiff's trainer saves it
        keys = [key for key in keys if ".motion_modules." in key]
        log.warning("%s is a whole UNet. Only its motion modules are used; the rest is the checkpoint's.", path.name)
    tensors = {}
    for key, tensor in file.read(keys).items():
        name = animatediff_name(key)
        if name.endswith(".pos_embed.pe"):  # diffusers keeps one table for both attentions
            for index in 0, 1:
                tensors[name.replace("pos_embed", f"attention_blocks.{index}.pos_encoder")] = tensor
        else:
            tensors[name] = tensor
    if not any(name.endswith(".pe") for name in tensors):
        tensors |= position_tables(tensors)
    check_keys(path, tensors)
    objective = file.metadata.get("objective", "noise")
    if objective not in get_args(Objective):
        raise MagicTimeError(f"{path} was trained with an unknown objective, {objective}. Update MagicTime.")
    return MotionModule(tensors, cast(Objective, objective), contains_temporal(file), str(path))


def position_tables(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tables are constants, so AnimateLCM and later versions of AnimateDiff do not save them."""
    norms = {name.removesuffix("norm.weight"): tensor for name, tensor in tensors.items() if name.endswith(NORM)}
    return {
        f"{module}{attention}.pos_encoder.pe": position_table(norm.numel(), TABLE_FRAMES)
        for module, norm in norms.items()
        for attention in ATTENTIONS
    }


def position_table(width: int, length: int) -> Tensor:
    rates = 10000 ** (-torch.arange(0, width, 2, device="cpu") / width)
    angles = torch.arange(length, device="cpu")[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], -1).view(1, length, width)


def check_keys(path: Path, tensors: Mapping[str, Tensor]) -> None:
    modules = {match[0] for key in tensors if (match := MODULE.match(key))}
    expected = {module + key for module in modules for key in MODULE_KEYS}
    if unmatched := tensors.keys() - expected:
        raise MagicTimeError(f"{path} has a key that matches no part of a motion module: {min(unmatched)}.")
    if missing := expected - tensors.keys():
        raise MagicTimeError(f"{path} is incomplete: it lacks {min(missing)}.")


def write_motion_module(
    path: Path, tensors: Mapping[str, Tensor], objective: Objective, contains_temporal: bool = False
) -> None:
    check_keys(path, tensors)
    metadata = {"objective": objective, "contains_temporal": str(contains_temporal).lower()}
    write_weights(path, tensors, {"kind": "motion_module", "backbone": "sd15", **metadata})


def require_no_temporal(motion: MotionModule, has_temporal: bool | None = None) -> None:
    """Call before applying a temporal adapter. `has_temporal` is the user's word on the module, if they gave it."""
    if motion.contains_temporal or has_temporal:
        raise MagicTimeError(
            f"{motion.source} already contains adapter T, which must not be applied twice. "
            "Set --temporal-strength to 0, or choose a motion module without it."
        )
    if motion.contains_temporal is None and has_temporal is None:
        raise MagicTimeError(
            f"Nothing says whether {motion.source} already contains adapter T, as merged MagicTime modules do. "
            "If it does not, set --motion-lacks-temporal. If it does, set --temporal-strength to 0."
        )
