"""From a model's name to its backbone."""

from importlib import import_module
from pathlib import Path

import torch

from ..util.devices import choose_device, choose_precision
from .catalogue import spec_of
from .local import Components, LocalBackbone


def load_backbone(
    model: str,
    style: str | None = None,
    checkpoint: Path | None = None,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    split: float = 0.5,
    motion_module: Path | None = None,
    vae: str | Path | None = None,
    text_encoder: str | Path | None = None,
) -> LocalBackbone:
    """A frozen model with no adapter applied. `split` is the share of a transformer's layers that adapter T takes."""
    spec, device = spec_of(model), choose_device(device)
    module, _, name = spec.backbone.rpartition(".")
    backbone = getattr(import_module(f".{module}", __package__), name)  # diffusers takes seconds to import
    components = Components(style, checkpoint, motion_module, vae, text_encoder)
    return backbone(spec, device, choose_precision(spec.family, device, dtype), components, split)
