"""Attention along the frames of each pixel, read in place: nothing is transposed."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import padded


@triton.jit(do_not_specialize=["P", "F"])
def _frame_attention(QKV, DY, OUT, P, F, scale, H: tl.constexpr, D: tl.constexpr, BF: tl.constexpr, BD: tl.constexpr):
    # One program serves one head of one pixel, over all of a clip's frames. There are H heads of D channels.
    pid = tl.program_id(0)
    head, pixel, clip = pid % H, pid // H % P, pid // H // P
    f, d = tl.arange(0, BF), tl.arange(0, BD)
    row, column = ((clip * F + f).to(tl.int64) * P + pixel)[:, None], (head * D + d)[None, :]
    at, mask = row * 3 * H * D + column, (f < F)[:, None] & (d < D)[None, :]
    q, k, v = (
        tl.load(QKV + at, mask, 0.0),
        tl.load(QKV + at + H * D, mask, 0.0),
        tl.load(QKV + at + 2 * H * D, mask, 0.0),
    )
    scores = tl.where((f < F)[None, :], tl.dot(q, tl.trans(k)) * scale, float("-inf"))
    shares = tl.exp(scores - tl.max(scores, 1)[:, None])
    shares /= tl.sum(shares, 1)[:, None]
    if DY is None:
        tl.store(OUT + row * H * D + column, tl.dot(shares.to(v.dtype), v), mask)
    else:
        dy = tl.load(DY + row * H * D + column, mask, 0.0)
        d_shares = tl.dot(dy, tl.trans(v))
        d_scores = (shares * (d_shares - tl.sum(shares * d_shares, 1)[:, None]) * scale).to(v.dtype)
        tl.store(OUT + at, tl.dot(d_scores, k), mask)
        tl.store(OUT + at + H * D, tl.dot(tl.trans(d_scores), q), mask)
        tl.store(OUT + at + 2 * H * D, tl.dot(tl.trans(shares.to(v.dtype)), dy), mask)


def run(qkv: Tensor, frames: int, heads: int, dy: Tensor | None = None) -> Tensor:
    """The result or, given the gradient `dy` at the result, the gradient at `qkv`."""
    n, p, width = qkv.shape
    out, d = qkv.new_empty(n, p, width // 3) if dy is None else torch.empty_like(qkv), width // 3 // heads
    warps = 1 if padded(frames) * padded(d) <= 2048 else 2
    _frame_attention[(n // frames * p * heads,)](
        qkv, dy, out, p, frames, d**-0.5, heads, d, padded(frames), padded(d), num_warps=warps
    )
    return out
