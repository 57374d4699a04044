"""GEGLU's gate: value · gelu(gate)."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import tiles


@triton.jit
def normal_tail(z):
    # P(Z > z) for z ≥ 0, from a minimax fit of its logarithm. GELU is then within 6e-7, far below half precision.
    z = tl.minimum(z, 6.0)
    high = -0.0521312747 + z * (0.00719424273 - z * 0.000487611008)
    return tl.exp2(-1.00000512 + z * (-1.15098204 + z * (-0.459620537 + z * high)))


@triton.jit
def gelu(x):
    return tl.maximum(x, 0.0) - tl.abs(x) * normal_tail(tl.abs(x))


@triton.jit(do_not_specialize=["R"])
def _gate(X, DY, OUT, R, C, BR: tl.constexpr, BC: tl.constexpr):
    r = (tl.program_id(0) // (C // BC)).to(tl.int64) * BR + tl.arange(0, BR)[:, None]
    c = tl.program_id(0) % (C // BC) * BC + tl.arange(0, BC)[None, :]
    at, mask = r * 2 * C + c, r < R
    value, gate = tl.load(X + at, mask, 0.0).to(tl.float32), tl.load(X + at + C, mask, 0.0).to(tl.float32)
    if DY is None:
        tl.store(OUT + r * C + c, value * gelu(gate), mask)
    else:
        dy, tail = tl.load(DY + r * C + c, mask, 0.0).to(tl.float32), normal_tail(tl.abs(gate))
        slope = tl.where(gate > 0, 1 - tail, tail) + gate * tl.exp(-0.5 * gate * gate) * 0.39894228
        tl.store(OUT + at, dy * gelu(gate), mask)
        tl.store(OUT + at + C, dy * value * slope, mask)


def run(x: Tensor, dy: Tensor | None = None) -> Tensor:
    """The result for `x` [..., values then gates] or, given the gradient `dy` at the result, the gradient at `x`."""
    rows, width = x.numel() // x.shape[-1], x.shape[-1] // 2
    out = x.new_empty(*x.shape[:-1], width) if dy is None else torch.empty_like(x)
    _gate[(tiles(rows, 16) * (width // 128),)](x, dy, out, rows, width, 16, 128)
    return out
