"""Flash attention (Dao 2023) for SD1.5's heads of 40 and 80 channels, which the libraries pad to 64 and 128.

A head is read as a power of two and a rest of up to 16 channels.
"""

import triton
import triton.language as tl
from torch import Tensor

from .launch import tiles

LOG2_E = 1.4426950408889634


@triton.jit
def _head(AT, rows, count, stride, D: tl.constexpr, BD: tl.constexpr, WHOLE: tl.constexpr):
    d, rest = tl.arange(0, BD)[None, :], BD + tl.arange(0, 16)[None, :]
    AT += rows[:, None] * stride
    if WHOLE:
        return tl.load(AT + d), tl.load(AT + rest, rest < D, 0.0)
    else:
        return tl.load(AT + d, (rows < count)[:, None], 0.0), tl.load(
            AT + rest, (rows < count)[:, None] & (rest < D), 0.0
        )


@triton.jit(do_not_specialize=["M", "N"])
def _attention(
    Q, K, V, Y, M, N, q_stride, kv_stride, scale,
    H: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, WHOLE: tl.constexpr,
):  # fmt: skip
    pid = tl.program_id(0)
    head, block, batch = pid % H, pid // H % tl.cdiv(M, BM), (pid // H // tl.cdiv(M, BM)).to(tl.int64)
    first, m = batch * M + block * BM, tl.arange(0, BM)
    q, q_rest = _head(Q + first * q_stride + head * D, m, M - block * BM, q_stride, D, BD, False)
    K += batch * N * kv_stride + head * D
    V += batch * N * kv_stride + head * D
    top, total = tl.full([BM], float("-inf"), tl.float32), tl.zeros([BM], tl.float32)
    y, y_rest = tl.zeros([BM, BD], tl.float32), tl.zeros([BM, 16], tl.float32)
    for start in range(0, N, BN):
        n = start + tl.arange(0, BN)
        k, k_rest = _head(K, n, N, kv_stride, D, BD, WHOLE)
        scores = tl.dot(q_rest, tl.trans(k_rest), tl.dot(q, tl.trans(k)))
        if not WHOLE:
            scores = tl.where((n < N)[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        shares, fade = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * fade + tl.sum(shares, 1)
        v, v_rest = _head(V, n, N, kv_stride, D, BD, WHOLE)
        shares = shares.to(v.dtype)
        y, y_rest = tl.dot(shares, v, y * fade[:, None]), tl.dot(shares, v_rest, y_rest * fade[:, None])
    Y += (first + m[:, None]) * H * D + head * D
    live, rest = (m < M - block * BM)[:, None], BD + tl.arange(0, 16)[None, :]
    tl.store(Y + tl.arange(0, BD)[None, :], y / total[:, None], live)
    tl.store(Y + rest, y_rest / total[:, None], live & (rest < D))


def run(q: Tensor, k: Tensor, v: Tensor, heads: int, tile: tuple[int, int, int, int] = (128, 64, 4, 3)) -> Tensor:
    """Each of q, k and v is [batch, tokens, heads · size], and may be a slice of wider rows."""
    (batch, m, width), n, (rows, columns, warps, stages) = q.shape, k.shape[1], tile
    y, size = q.new_empty(q.shape), width // heads
    _attention[(batch * tiles(m, rows) * heads,)](
        q, k, v, y, m, n, q.stride(1), k.stride(1), LOG2_E * size**-0.5,
        heads, size, 1 << (size.bit_length() - 1), rows, columns, n % columns == 0, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return y
