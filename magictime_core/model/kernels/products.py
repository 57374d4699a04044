"""Matrix products that finish their layer's work before the result is written."""

import triton
import triton.language as tl
from torch import Tensor

from ..weights import Affine
from .gating import gelu
from .launch import tiles

Tile = tuple[int, int, int, int, int]  # rows, columns, depth, warps, stages


@triton.jit(do_not_specialize=["M"])
def _product(X, W, B, RESIDUAL, Y, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    # Without a residual this is GEGLU. Value and gate columns then alternate, so each thread holds both of a pair.
    WIDE: tl.constexpr = 2 * BN if RESIDUAL is None else BN
    block, first = tl.program_id(0) // tl.cdiv(N, BN), tl.program_id(0) % tl.cdiv(N, BN) * BN
    m, n, j, k = block * BM + tl.arange(0, BM), first + tl.arange(0, BN), tl.arange(0, WIDE), tl.arange(0, BK)
    outputs = (first + j // 2) % N + j % 2 * N if RESIDUAL is None else n % N
    xs, ws = X + (m % M).to(tl.int64)[:, None] * K + k[None, :], W + outputs[None, :] * K + k[:, None]
    y = tl.zeros([BM, WIDE], tl.float32)
    for start in range(0, K, BK):
        y = tl.dot(tl.load(xs + start), tl.load(ws + start), y)
    y += tl.load(B + outputs).to(tl.float32)
    at, mask = m.to(tl.int64)[:, None] * N + n[None, :], (m < M)[:, None] & (n < N)[None, :]
    if RESIDUAL is None:
        value, gate = tl.split(tl.reshape(y, BM, BN, 2))
        tl.store(Y + at, value * gelu(gate), mask)
    else:
        tl.store(Y + at, y + tl.load(RESIDUAL + at, mask, 0.0).to(tl.float32), mask)


def product(x: Tensor, layer: Affine, residual: Tensor | None = None, tile: Tile = (128, 64, 64, 8, 3)) -> Tensor:
    """layer(x) + residual or, with no residual, GEGLU, whose double-width projection is never written."""
    (rows, columns, depth, warps, stages), k = tile, x.shape[-1]
    m, n = x.numel() // k, layer.weight.shape[0] // (2 if residual is None else 1)
    y = x.new_empty(*x.shape[:-1], n)
    _product[(tiles(m, rows) * tiles(n, columns),)](
        x, *layer, residual, y, m, n, k, rows, columns, 32 if k % depth else depth, num_warps=warps, num_stages=stages
    )
    return y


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
