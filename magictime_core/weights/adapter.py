"""Adapters in memory, and their arithmetic (the paper's eq. 8, 9 and 11).

Layers go by the names that ComfyUI's LoRA loader uses, whatever the file called them:

    diffusion_model.input_blocks.1.1.transformer_blocks.0.attn1.to_q
    motion_module.down_blocks.0.motion_modules.0.temporal_transformer.proj_in
    text_encoders.clip_l.transformer.text_model.encoder.layers.0.mlp.fc1
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..errors import MagicTimeError
from .kinds import AdapterKind


@dataclass(frozen=True)
class LowRank:
    """One layer's change at strength 1: weight += scale · up · down, and bias += `bias`."""

    down: Tensor  # [rank, inputs, *kernel]
    up: Tensor  # [outputs, rank, *ones]
    scale: float = 1.0
    bias: Tensor | None = None

    def added_to(self, weight: Tensor, strength: float = 1.0) -> Tensor:
        up, down = (factor.to(weight.device, torch.float32).flatten(1) for factor in (self.up, self.down))
        changed = torch.addmm(weight.float().flatten(1), up, down, alpha=strength * self.scale)
        return changed.view(weight.shape).to(weight.dtype)

    def fits(self, shape: torch.Size) -> bool:
        return (len(self.up), self.down[0].numel()) == (shape[0], shape[1:].numel())


@dataclass(frozen=True)
class Adapter:
    kind: AdapterKind
    layers: dict[str, LowRank]
    backbone: str = "sd15"
    tags: str = ""  # what was put in front of time-lapse captions in training
    base: dict[str, str] = field(default_factory=dict)  # what it was trained on top of: `model`, `checkpoint`, ...
    source: str = "the adapter"  # the file's name, for messages

    def check_fits(self, shapes: Mapping[str, torch.Size]) -> None:
        """Every layer must exist in the model, with the same size: a skipped layer would be a silent fault."""
        for name, change in self.layers.items():
            if name not in shapes:
                raise MagicTimeError(f"{self.source} changes {name}, which this model does not have.")
            if not change.fits(shapes[name]):
                raise MagicTimeError(f"{self.source} was made for a model of another size: {name} does not fit.")


@torch.no_grad()
def merge(adapter: Adapter, layers: Mapping[str, nn.Module], strength: float = 1.0) -> None:
    """Add an adapter into the weights of `layers`, in place."""
    adapter.check_fits({name: layer.get_parameter("weight").shape for name, layer in layers.items()})
    for name, change in adapter.layers.items():
        weight = layers[name].get_parameter("weight")
        weight.copy_(change.added_to(weight, strength))
        if change.bias is not None:
            bias = layers[name].get_parameter("bias")
            bias.add_(change.bias.to(bias), alpha=strength)
