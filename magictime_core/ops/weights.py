"""How the forward pass reaches weights, and the weights that it derives from them."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

# A node of a module tree, ours or ComfyUI's. The two share attribute names but no class.
Layer: TypeAlias = Any
NORM_GROUPS = 32
T = TypeVar("T")


class Affine(NamedTuple):
    weight: Tensor
    bias: Any  # a tensor, or None for the layers that have none


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor
    eps: float


class Weights:
    """Reads layers' weights. With `keep`, tensors derived from them are cached, so the weights must not change."""

    def __init__(self, keep: bool = False) -> None:
        self.keep = keep
        self.kept: dict[Hashable, Any] = {}

    def read(self, layer: Layer) -> Affine:
        """A host that offloads or patches layers overrides this. The tensors must stay valid, and are never written."""
        return Affine(layer.weight, layer.bias)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if not self.keep:
            return make()
        if key not in self.kept:
            self.kept[key] = make()
        return self.kept[key]

    def derived(self, make: Callable[..., T], *layers: Layer) -> T:
        """`make` applied to the weights of `layers`, and cached under `keep`."""
        return self.once((make, *layers), lambda: make(*map(self.read, layers)))

    def norm(self, layer: Layer) -> Norm:
        return self.once((Norm, layer), lambda: Norm(*self.read(layer), layer.eps))

    def linear(self, layer: Layer) -> Affine:
        return self.derived(as_matrix, layer)


def as_matrix(layer: Affine) -> Affine:
    """A linear layer, or the 1×1 convolution that stands for one."""
    return Affine(layer.weight.flatten(1), layer.bias)


def channels_last(layer: Affine) -> Affine:
    return Affine(layer.weight.contiguous(memory_format=torch.channels_last), layer.bias)


def stacked(*layers: Affine) -> Tensor:
    """One matrix that computes several projections of the same input."""
    return torch.cat([layer.weight for layer in layers])


def upsampling(layer: Affine) -> Affine:
    """Nearest 2× upsampling, then a 3×3 convolution, as one 4×4 transposed convolution: 4/9 of the work."""
    kernel = layer.weight.float().flip(2, 3)
    kernel = F.pad(kernel, (1, 0)) + F.pad(kernel, (0, 1))
    kernel = F.pad(kernel, (0, 0, 1, 0)) + F.pad(kernel, (0, 0, 0, 1))
    return channels_last(Affine(kernel.transpose(0, 1).to(layer.weight.dtype), layer.bias))
