"""GEGLU, value · gelu(gate): inside its matrix product for sampling, and as a pass of its own for training."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..weights import Affine
from .launch import tiles


@triton.jit
def normal_tail(z):
    # P(Z > z) for a standard normal Z and z ≥ 0, from a polynomial fit of its logarithm. GELU is then right within
    # 6e-7, far below the error of half precision.
    z = tl.minimum(z, 6.0)
    high = -0.0521312747 + z * (0.00719424273 - z * 0.000487611008)
    return tl.exp2(-1.00000512 + z * (-1.15098204 + z * (-0.459620537 + z * high)))


@triton.jit
def gelu(x):
    return tl.maximum(x, 0.0) - tl.abs(x) * normal_tail(tl.abs(x))


@triton.jit(do_not_specialize=["M"])
def _project(X, W, B, Y, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    # Value and gate columns alternate in one product, so that each thread ends up with both of a pair.
    block, first = tl.program_id(0) // (N // BN), tl.program_id(0) % (N // BN) * BN
    m, pair, k = block * BM + tl.arange(0, BM), tl.arange(0, 2 * BN), tl.arange(0, BK)
    outputs = first + pair // 2 + pair % 2 * N
    xs, ws = X + (m % M).to(tl.int64)[:, None] * K + k[None, :], W + outputs[None, :] * K + k[:, None]
    y = tl.zeros([BM, 2 * BN], tl.float32)
    for start in range(0, K, BK):
        y = tl.dot(tl.load(xs + start), tl.load(ws + start), y)
    value, gate = tl.split(tl.reshape(y + tl.load(B + outputs).to(tl.float32), BM, BN, 2))
    tl.store(Y + m.to(tl.int64)[:, None] * N + first + tl.arange(0, BN)[None, :], value * gelu(gate), (m < M)[:, None])


def project(x: Tensor, layer: Affine) -> Tensor:
    """The linear layer and GEGLU in one, so values and gates never go to memory. `x`'s width is a multiple of 32."""
    k, n = x.shape[-1], layer.weight.shape[0] // 2
    m, y = x.numel() // k, x.new_empty(*x.shape[:-1], n)
    _project[(tiles(m, 128) * (n // 64),)](
        x, *layer, y, m, n, k, 128, 64, 32 if k % 64 else 64, num_warps=8, num_stages=3
    )
    return y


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
