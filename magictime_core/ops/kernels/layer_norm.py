"""LayerNorm with a bias before it and frame positions after it, on [frames, pixels, channels]."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..weights import Norm
from .launch import padded, tiles


@triton.jit(do_not_specialize=["R", "P", "F", "adds"])
def _layer_norm(X, DY, ADD, W, B, PE, Y, R, P, F, adds, eps, C: tl.constexpr, BR: tl.constexpr, BC: tl.constexpr):
    r, c = tl.program_id(0) * BR + tl.arange(0, BR), tl.arange(0, BC)
    at, mask = r.to(tl.int64)[:, None] * C + c[None, :], (r < R)[:, None] & (c < C)[None, :]
    x = tl.load(X + at, mask, 0.0).to(tl.float32) + tl.load(ADD + c, (c < C) & (adds > 0), 0.0).to(tl.float32)
    x = tl.where(mask, x - tl.sum(x, 1)[:, None] / C, 0.0)
    inverse = tl.rsqrt(tl.sum(x * x, 1) / C + eps)[:, None]
    x, weight = x * inverse, tl.load(W + c, c < C, 0.0).to(tl.float32)
    if DY is None:
        y = x * weight + tl.load(B + c, c < C, 0.0).to(tl.float32)
        if F > 0:
            y += tl.load(PE + (r // P % F)[:, None] * C + c[None, :], mask, 0.0).to(tl.float32)
    else:
        g = tl.load(DY + at, mask, 0.0).to(tl.float32) * weight
        y = (g - tl.sum(g, 1)[:, None] / C - x * tl.sum(g * x, 1)[:, None] / C) * inverse
    tl.store(Y + at, y, mask)


def run(x: Tensor, norm: Norm, add: Tensor | None, positions: Tensor | None, dy: Tensor | None = None) -> Tensor:
    """The result or, given the gradient `dy` at the result, the gradient at `x`."""
    (n, p, c), y = x.shape, torch.empty_like(x)
    rows, adds = max(1, 4096 // padded(c)), int(add is not None)
    # `x` stands in for a missing tensor, which the kernel is told to skip. Passing None would compile another kernel.
    add = x if add is None else add
    positions, frames = (x, 0) if positions is None else (positions, positions.shape[0])
    _layer_norm[(tiles(n * p, rows),)](
        x, dy, add, norm.weight, norm.bias, positions, y, n * p, p, frames, adds, norm.eps, c, rows, padded(c)
    )
    return y
