"""Adapters while they learn, and frozen weights in 8 bits.

Both are parametrisations: they change what `layer.weight` returns, which serves SD1.5's forward pass on a GPU. A
linear layer that is called goes through the LoRA's two factors instead, if it is wide or in half precision.
"""

import random
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from magictime_core.diffusion.progress import look_up
from magictime_core.ops.linear import linear, takes_onednn
from magictime_core.ops.rounding import add_rounded
from magictime_core.ops.weights import Layer
from magictime_core.weights.adapter import LoRA

KNOTS, TOKEN_HIDDEN = 65, 128
WIDE = 8  # ranks; in a narrower layer the factors cost as much as the merged weight
TOKEN_GAIN = 4  # so that the token grows to the size of the text's at a LoRA's learning rate


class TrainableLoRA:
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

    def as_lora(self, weight: Tensor, bias: Tensor | None = None) -> LoRA:
        return LoRA(self.down, self.up, self.scale, self.bias)


class OutputLoRA(TrainableLoRA):
    """Eq. 8, y + B·A·y for the layer's output y: the LoRA with factors B and A·W, and B·A·b added to the bias."""

    def changes_bias(self) -> bool:
        return True

    def bias_change(self, bias: Tensor) -> Tensor:
        return self.up.flatten(1) @ (self.down @ bias.float())

    def as_lora(self, weight: Tensor, bias: Tensor | None = None) -> LoRA:
        down = (self.down @ weight.float().flatten(1)).unflatten(1, weight.shape[1:])
        return LoRA(down, self.up, bias=None if bias is None else self.bias_change(bias))


class AdaptedWeight(nn.Module):
    def __init__(self, factors: TrainableLoRA) -> None:
        super().__init__()
        self.factors = factors

    def forward(self, weight: Tensor) -> Tensor:
        return self.factors.as_lora(weight).added_to(weight)


class AdaptedBias(AdaptedWeight):
    def forward(self, bias: Tensor) -> Tensor:
        change = self.factors.bias_change(bias)
        return bias if change is None else add_rounded(bias, change)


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


def new_lora(weight: Tensor, rank: int, on_output: bool, seed: str) -> TrainableLoRA:
    """A change of zero, to start from. The draw is that of `nn.Linear`, as in the LoRA paper's code."""
    outputs, *inputs = weight.shape
    shape = torch.Size([outputs] if on_output else inputs)
    generator = torch.Generator().manual_seed(random.Random(seed).getrandbits(63))
    down = (2 * torch.rand(rank, *shape, generator=generator) - 1) / shape.numel() ** 0.5
    up = torch.zeros(outputs, rank, *[1] * (weight.ndim - 2))
    return (OutputLoRA if on_output else TrainableLoRA)(LoRA(down, up), weight.device)


def through_factors(layer: Layer, factors: TrainableLoRA, x: Tensor) -> Tensor:
    """A linear layer and its LoRA, side by side. The backward pass then needs no gradient of the whole weight."""
    weight, (*earlier, _) = layer.parametrizations.weight.original, layer.parametrizations.weight
    for parametrisation in earlier:
        weight = parametrisation(weight)
    lora, rows = factors.as_lora(weight), x.reshape(-1, x.shape[-1])
    change = F.linear(F.linear(rows, lora.down.to(x.dtype)), (lora.scale * lora.up).to(x.dtype))
    # The matrix product adds the change before it rounds. Added to a rounded result, a small one would vanish.
    y = linear(rows, weight) + change if takes_onednn(rows, weight) else torch.addmm(change, rows, weight.T)
    y = y.view(*x.shape[:-1], -1)
    return y if (bias := layer.bias) is None else y + bias


def attach(factors: TrainableLoRA, layer: Layer) -> None:
    """Make the layer act as adapted, for as long as it stays loaded."""
    is_wide = isinstance(layer, nn.Linear) and min(layer.weight.shape) > WIDE * len(factors.down)
    if isinstance(layer, nn.Linear) and (is_wide or layer.weight.dtype != torch.float32):
        layer.forward = partial(through_factors, layer, factors)  # type: ignore[method-assign]
    add_parametrisation(layer, "weight", AdaptedWeight(factors))
    if factors.changes_bias() and layer.bias is not None:
        add_parametrisation(layer, "bias", AdaptedBias(factors))


class TrainableToken:
    """The progress token: its table so far, plus a small network that starts at zero and keeps the rows smooth."""

    def __init__(self, start: Tensor | None, width: int, device: torch.device, seed: str) -> None:
        knots = torch.linspace(0, 1, KNOTS, device=device)
        angles = knots[:, None] * torch.pi * torch.tensor([1.0, 2.0, 4.0], device=device)
        self.features = torch.cat([4 * knots[:, None] - 2, angles.cos(), angles.sin() / 2, angles[:, :1] ** 0], 1)
        self.start = 0 if start is None else look_up(start, knots)
        self.factors = new_lora(torch.empty(width, self.features.shape[1], device=device), TOKEN_HIDDEN, False, seed)

    def table(self) -> Tensor:
        return self.start + TOKEN_GAIN * F.linear(F.silu(F.linear(self.features, self.factors.down)), self.factors.up)

    def __call__(self, progress: Tensor) -> Tensor:
        return look_up(self.table(), progress)
