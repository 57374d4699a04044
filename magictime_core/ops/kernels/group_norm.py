"""GroupNorm with a bias before it and SiLU after it, on [frames, pixels, channels].

Each direction takes three kernels: one sums every channel over its pixels, one combines a group's sums into a few
numbers for each channel, and one applies those to every pixel. STATS holds them for the forward pass, as
[frames, 4, channels]: scale, shift, mean and inverse standard deviation.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..weights import NORM_GROUPS, Norm
from .launch import tiles

SPLITS = 64  # a frame's pixels are summed in at most this many parts
TILE = 64


@triton.jit
def _tile(P, C, ROWS, BC: tl.constexpr):
    """This program's frame, first pixel and channels."""
    columns, rows = tl.cdiv(C, BC), tl.cdiv(P, ROWS)
    pid = tl.program_id(0)
    return (pid // (columns * rows)).to(tl.int64), pid // columns % rows * ROWS, pid % columns * BC + tl.arange(0, BC)


@triton.jit
def _through_silu(x, dy, STATS, c, C, SILU: tl.constexpr):
    """The gradient at the norm's own output."""
    if SILU:
        z = x * tl.load(STATS + c, c < C, 0.0) + tl.load(STATS + C + c, c < C, 0.0)
        gate = tl.sigmoid(z)
        dy *= gate * (1 + z * (1 - gate))
    return dy


@triton.jit(do_not_specialize=["P"])
def _channel_sums(X, DY, STATS, SUMS, P, C, ROWS, SILU: tl.constexpr, BP: tl.constexpr, BC: tl.constexpr):
    # Forward: Σd and Σd², where d is x less the channel's first pixel, so that a large mean cannot swamp the variance
    # in rounding. Backward (with DY): Σg and Σg·d, where g is the gradient and d is x less the mean.
    n, first, c = _tile(P, C, ROWS, BC)
    if DY is None:
        centre = tl.load(X + n * P * C + c, c < C, 0.0).to(tl.float32)
    else:
        centre = tl.load(STATS + (n * 4 + 2) * C + c, c < C, 0.0)
    s1, s2 = tl.zeros([BP, BC], tl.float32), tl.zeros([BP, BC], tl.float32)
    for start in range(0, ROWS, BP):
        p = first + start + tl.arange(0, BP)
        at, mask = (n * P + p[:, None]) * C + c[None, :], (p < P)[:, None] & (c < C)[None, :]
        x = tl.load(X + at, mask, 0.0).to(tl.float32)
        d = tl.where(mask, x - centre, 0.0)
        if DY is None:
            term = d
        else:
            term = _through_silu(x, tl.load(DY + at, mask, 0.0).to(tl.float32), STATS + n * 4 * C, c, C, SILU)
        s1 += term
        s2 += term * d
    SUMS += (n * tl.cdiv(P, ROWS) + first // ROWS) * 2 * C + c
    tl.store(SUMS, tl.sum(s1, 0), c < C)
    tl.store(SUMS + C, tl.sum(s2, 0), c < C)


@triton.jit
def _group_sums(SUMS, C, splits, GROUPS: tl.constexpr, BS: tl.constexpr, BG: tl.constexpr):
    """This program's frame, its group's channels, which of those exist, and their two sums."""
    n, i, s = (tl.program_id(0) // GROUPS).to(tl.int64), tl.arange(0, BG), tl.arange(0, BS)
    c, live = tl.program_id(0) % GROUPS * (C // GROUPS) + i, i < C // GROUPS
    at, mask = SUMS + (n * splits + s[:, None]) * 2 * C + c[None, :], (s < splits)[:, None] & live[None, :]
    return n, c, live, tl.sum(tl.load(at, mask, 0.0), 0), tl.sum(tl.load(at + C, mask, 0.0), 0)


@triton.jit(do_not_specialize=["P", "splits", "run"])
def _statistics(
    X, SUMS, ADD, W, B, STATS, P, C, splits, run, eps, GROUPS: tl.constexpr, BS: tl.constexpr, BG: tl.constexpr
):
    n, c, live, s1, s2 = _group_sums(SUMS, C, splits, GROUPS, BS, BG)
    add = tl.load(ADD + n // tl.maximum(run, 1) * C + c, live & (run > 0), 0.0).to(tl.float32)
    means = tl.load(X + n * P * C + c, live, 0.0).to(tl.float32) + s1 / P + add
    mean = tl.sum(means) / (C // GROUPS)
    variances = s2 / P - (s1 / P) * (s1 / P) + (means - mean) * (means - mean)
    inverse = tl.rsqrt(tl.sum(tl.where(live, variances, 0.0)) / (C // GROUPS) + eps)
    scale = tl.load(W + c, live, 0.0).to(tl.float32) * inverse
    STATS += n * 4 * C + c
    tl.store(STATS, scale, live)
    tl.store(STATS + C, tl.load(B + c, live, 0.0).to(tl.float32) + (add - mean) * scale, live)
    tl.store(STATS + 2 * C, mean - add, live)
    tl.store(STATS + 3 * C, inverse, live)


@triton.jit(do_not_specialize=["P", "splits"])
def _corrections(SUMS, STATS, OUT, P, C, splits, GROUPS: tl.constexpr, BS: tl.constexpr, BG: tl.constexpr):
    # x also acts through its group's mean and variance. That part of the gradient is -(slope · x + offset).
    n, c, live, s1, s2 = _group_sums(SUMS, C, splits, GROUPS, BS, BG)
    STATS += n * 4 * C + c
    share, inverse = tl.load(STATS, live, 0.0) / P / (C // GROUPS), tl.load(STATS + 3 * C, live, 0.0)
    slope = tl.sum(s2 * share) * inverse * inverse
    tl.store(OUT + n * 2 * C + c, slope, live)
    tl.store(OUT + n * 2 * C + C + c, tl.sum(s1 * share) - slope * tl.load(STATS + 2 * C, live, 0.0), live)


@triton.jit(do_not_specialize=["P"])
def _apply(X, DY, STATS, CORRECTIONS, Y, P, C, SILU: tl.constexpr, BP: tl.constexpr, BC: tl.constexpr):
    n, first, c = _tile(P, C, BP, BC)
    p = first + tl.arange(0, BP)
    at, mask = (n * P + p[:, None]) * C + c[None, :], (p < P)[:, None] & (c < C)[None, :]
    STATS += n * 4 * C
    x, scale = tl.load(X + at, mask, 0.0).to(tl.float32), tl.load(STATS + c, c < C, 0.0)
    if DY is None:
        y = x * scale + tl.load(STATS + C + c, c < C, 0.0)
        if SILU:
            y *= tl.sigmoid(y)
    else:
        CORRECTIONS += n * 2 * C + c
        y = scale * _through_silu(x, tl.load(DY + at, mask, 0.0).to(tl.float32), STATS, c, C, SILU)
        y -= x * tl.load(CORRECTIONS, c < C, 0.0) + tl.load(CORRECTIONS + C, c < C, 0.0)
    tl.store(Y + at, y, mask)


def sizes(x: Tensor) -> tuple[int, int, int]:
    frames, width = x.shape[0], x.shape[-1]
    return frames, x.numel() // (frames * width), width


def group_tile(width: int) -> int:
    return 32 if width <= 32 * NORM_GROUPS else 128


def channel_sums(x: Tensor, dy: Tensor | None = None, stats: Tensor | None = None, silu: bool = False) -> Tensor:
    n, p, c = sizes(x)
    rows = 256 * tiles(p, 256 * SPLITS)
    sums = x.new_empty(n, tiles(p, rows), 2, c, dtype=torch.float32)
    _channel_sums[(n * tiles(p, rows) * tiles(c, TILE),)](x, dy, stats, sums, p, c, rows, silu, 32, TILE)
    return sums


def apply(x: Tensor, stats: Tensor, silu: bool, dy: Tensor | None = None, corrections: Tensor | None = None) -> Tensor:
    (n, p, c), y = sizes(x), torch.empty_like(x)
    _apply[(n * tiles(p, TILE) * tiles(c, TILE),)](x, dy, stats, corrections, y, p, c, silu, TILE, TILE)
    return y


def forward(x: Tensor, norm: Norm, silu: bool, add: Tensor | None) -> tuple[Tensor, Tensor]:
    """The result, and each frame's and channel's scale, shift, centre and inverse deviation."""
    (n, p, c), sums = sizes(x), channel_sums(x)
    stats = x.new_empty(n, 4, c, dtype=torch.float32)
    # `run` frames share each row of `add`. With 0 the kernel skips it; passing None would compile a second kernel.
    add, run = (x, 0) if add is None else (add, n // add.shape[0])
    _statistics[(n * NORM_GROUPS,)](
        x,
        sums,
        add,
        norm.weight,
        norm.bias,
        stats,
        p,
        c,
        sums.shape[1],
        run,
        norm.eps,
        NORM_GROUPS,
        SPLITS,
        group_tile(c),
    )
    return apply(x, stats, silu), stats


def backward(dy: Tensor, x: Tensor, stats: Tensor, silu: bool) -> Tensor:
    (n, p, c), sums = sizes(x), channel_sums(x, dy, stats, silu)
    corrections = stats.new_empty(n, 2, c)
    _corrections[(n * NORM_GROUPS,)](sums, stats, corrections, p, c, sums.shape[1], NORM_GROUPS, SPLITS, group_tile(c))
    return apply(x, stats, silu, dy, corrections)
