"""From a model's name to its backbone."""

from pathlib import Path

import torch

from ..devices import choose_device, has_bfloat16
from ..errors import MagicTimeError
from ..weights.models import locate
from .base import Backbone
from .catalogue import open_transformer
from .sd15 import SD15


def load_backbone(
    model: str,
    style: str | None = None,
    checkpoint: Path | None = None,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    split: float = 0.5,
    motion_module: Path | None = None,
) -> Backbone:
    """A frozen model with no adapter applied. `split` is the share of a transformer's layers that adapter T takes."""
    device = choose_device(device)
    usual = torch.float16 if device.type == "cuda" else torch.float32
    transformer = open_transformer(model, device, dtype or (torch.bfloat16 if has_bfloat16(device) else usual), split)
    if transformer is None:
        files = locate(model, style, checkpoint, motion_module, kinds=())
        return SD15(files, device, dtype or usual)
    if style or checkpoint or motion_module:
        raise MagicTimeError(f"A style, checkpoint or motion module needs an SD1.5 model, which {model} is not.")
    return transformer
