"""Adapters while they learn, and frozen weights in 8 bits.

Both are parametrisations: they change what `layer.weight` returns. So they serve a forward pass that never calls
its layers, and activations go through one matrix product where a side branch would need three.
"""

import random

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from magictime_core.weights.adapter import LoRA


class Factors:
    """One layer's trainable LoRA. Not a module, so that FSDP shards only the frozen weights around it."""

    def __init__(self, start: LoRA, device: torch.device) -> None:
        def trainable(tensor: Tensor) -> nn.Parameter:
            return nn.Parameter(tensor.to(device, torch.float32, copy=True).contiguous())

        self.down, self.up, self.scale = trainable(start.down), trainable(start.up), start.scale
        self.bias = None if start.bias is None else trainable(start.bias)

    def parameters(self) -> dict[str, nn.Parameter]:
        return {"down": self.down, "up": self.up} | ({} if self.bias is None else {"bias": self.bias})

    def changes_bias(self) -> bool:
        return self.bias is not None

    def bias_change(self, bias: Tensor) -> Tensor | None:
        return self.bias

    def low_rank(self, weight: Tensor, bias: Tensor | None = None) -> LoRA:
        return LoRA(self.down, self.up, self.scale, self.bias)


class OutputFactors(Factors):
    """Eq. 8, y + B·A·y for the layer's output y: the LoRA with factors B and A·W, and B·A·b added to the bias."""

    def changes_bias(self) -> bool:
        return True

    def bias_change(self, bias: Tensor) -> Tensor:
        return self.up.flatten(1) @ (self.down @ bias.float())

    def low_rank(self, weight: Tensor, bias: Tensor | None = None) -> LoRA:
        down = (self.down @ weight.float().flatten(1)).unflatten(1, weight.shape[1:])
        return LoRA(down, self.up, bias=None if bias is None else self.bias_change(bias))


class AdaptedWeight(nn.Module):
    def __init__(self, factors: Factors) -> None:
        super().__init__()
        self.factors = factors

    def forward(self, weight: Tensor) -> Tensor:
        return self.factors.low_rank(weight).added_to(weight)


class AdaptedBias(AdaptedWeight):
    def forward(self, bias: Tensor) -> Tensor:
        change = self.factors.bias_change(bias)
        return bias if change is None else (bias + change).to(bias.dtype)


class EightBit(nn.Module):
    """A weight stored as bytes, with one scale for each output."""

    scales: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        largest = weight.abs().amax(tuple(range(1, weight.ndim)), keepdim=True)
        self.register_buffer("scales", (largest / 127).clamp_min(torch.finfo(weight.dtype).tiny))

    def forward(self, stored: Tensor) -> Tensor:
        return stored * self.scales


def add_parametrisation(layer: nn.Module, name: str, change: nn.Module) -> None:
    parametrize.register_parametrization(layer, name, change, unsafe=True)


def store_in_eight_bits(layer: nn.Module) -> None:
    weight = layer.get_parameter("weight")
    unpack = EightBit(weight)
    stored = (weight.float() / unpack.scales).round().clamp(-127, 127).to(torch.int8)
    layer.register_parameter("weight", nn.Parameter(stored, requires_grad=False))
    add_parametrisation(layer, "weight", unpack)


def new_factors(weight: Tensor, rank: int, on_output: bool, seed: str) -> Factors:
    """A change of zero, to start from. The draw is that of `nn.Linear`, as in the LoRA paper's code."""
    outputs, *inputs = weight.shape
    shape = torch.Size([outputs] if on_output else inputs)
    generator = torch.Generator().manual_seed(random.Random(seed).getrandbits(63))
    down = (2 * torch.rand(rank, *shape, generator=generator) - 1) / shape.numel() ** 0.5
    up = torch.zeros(outputs, rank, *[1] * (weight.ndim - 2))
    return (OutputFactors if on_output else Factors)(LoRA(down, up), weight.device)


def attach(factors: Factors, layer: nn.Module) -> None:
    """Make the layer read as adapted, for as long as it stays loaded."""
    add_parametrisation(layer, "weight", AdaptedWeight(factors))
    if factors.changes_bias() and layer.bias is not None:
        add_parametrisation(layer, "bias", AdaptedBias(factors))
