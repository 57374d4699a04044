"""A block's last bias and its residual, added in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import tiles


@triton.jit
def _add_bias(X, RESIDUAL, B, R, C, BR: tl.constexpr, BC: tl.constexpr):
    r = (tl.program_id(0) // tl.cdiv(C, BC)).to(tl.int64) * BR + tl.arange(0, BR)
    c = tl.program_id(0) % tl.cdiv(C, BC) * BC + tl.arange(0, BC)
    at, mask = r[:, None] * C + c[None, :], (r < R)[:, None] & (c < C)[None, :]
    y = tl.load(X + at, mask).to(tl.float32) + tl.load(RESIDUAL + at, mask) + tl.load(B + c, c < C)
    tl.store(X + at, y, mask)


def add_bias(x: Tensor, residual: Tensor, bias: Tensor) -> Tensor:
    rows, width = x.numel() // x.shape[-1], x.shape[-1]
    _add_bias[(tiles(rows, 32) * tiles(width, 64),)](x, residual, bias, rows, width, 32, 64)
    return x
