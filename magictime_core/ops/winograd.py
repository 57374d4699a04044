"""3×3 convolutions with a quarter of the multiplications: Winograd's F(4×4, 3×3) (Lavin and Gray 2016).

A CPU is bound by arithmetic, and torch has no such algorithm for it. In float32 it errs by two parts in a million.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from .linear import linear

POINTS = (0, 1, -1, 2, -0.5)  # the method's interpolation points; the sixth is infinity
BATCH = 128  # tiles at once: enough for a matrix product's full rate, and few enough to stay in the cache
MIN_PIXELS, MIN_CHANNELS = 1024, 192  # with fewer, the transforms cost more than they save


@cache
def transforms() -> tuple[Tensor, Tensor, Tensor]:
    """The three transform matrices: for flattened input tiles of 6×6, kernels of 3×3 and output tiles of 4×4."""

    def evaluation(terms: int) -> Tensor:
        rows = [[point**power for power in range(terms)] for point in POINTS]
        return torch.tensor([*rows, [0] * (terms - 1) + [1]], dtype=torch.float64)

    def on_both_axes(matrix: Tensor) -> Tensor:
        return torch.kron(matrix.contiguous(), matrix.contiguous()).float()

    return on_both_axes(evaluation(6).inverse().T), on_both_axes(evaluation(3)), on_both_axes(evaluation(4).T)


class Convolution(torch.autograd.Function):
    """`convolve` with frozen weights. Its gradient is a convolution too, by the kernel turned round."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return convolve(x, weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return convolve(dy, ctx.weight, backwards=True), None


def convolve(x: Tensor, weight: Tensor, backwards: bool = False) -> Tensor:
    """[frames, height, width, channels], padded by 1 and without a bias."""
    of_input, of_kernel, to_output = transforms()
    frames, height, width, _ = x.shape
    kernels = (of_kernel.flip(1) if backwards else of_kernel) @ rearrange(weight, "out c i j -> (i j) (out c)")
    kernels = kernels.view(36, len(weight), -1).mT if backwards else kernels.view(36, len(weight), -1)
    tiles = F.pad(x, (0, 0, 1, 1 + -width % 4, 1, 1 + -height % 4)).unfold(1, 6, 4).unfold(2, 6, 4)
    down, across = tiles.shape[1:3]
    y = x.new_empty(frames, down, 4, across, 4, kernels.shape[1])
    for batch in batches(frames, down, across):
        spectra = of_input @ rearrange(tiles[batch], "f y x c i j -> (i j) (f y x c)")
        products = torch.stack(list(map(linear, spectra.view(36, -1, x.shape[-1]), kernels)))
        place = rearrange(y[batch], "f y i x j out -> i j f y x out")
        place.copy_((to_output @ products.flatten(1)).view(place.shape))
    return y.view(frames, 4 * down, 4 * across, -1)[:, :height, :width].contiguous()


def batches(frames: int, down: int, across: int) -> list[tuple[slice, slice]]:
    """Several whole frames, or some rows of tiles from one."""
    count, rows = max(1, BATCH // (down * across)), max(1, BATCH // across)
    return [(slice(f, f + count), slice(y, y + rows)) for f in range(0, frames, count) for y in range(0, down, rows)]
