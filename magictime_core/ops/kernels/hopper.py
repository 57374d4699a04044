"""GEGLU with the Tensor Memory Accelerator (TMA) of Hopper GPUs, on which this is faster than `gating.project`."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..weights import Affine
from .gating import gelu
from .launch import tiles


@triton.jit(do_not_specialize=["M"])
def _project(X, W, B, Y, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    # A persistent kernel: each program works through many tiles, loading the next while it computes the last.
    columns = tl.cdiv(N, BN)
    for tile in tl.range(tl.program_id(0), tl.cdiv(M, BM) * columns, tl.num_programs(0), flatten=True):
        m, n = tile // columns * BM, tile % columns * BN
        y = tl.zeros([BM, 2 * BN], tl.float32)
        for k in range(0, K, BK):
            y = tl.dot(X.load([m, k]), W.load([0, n, k]).reshape(2 * BN, BK).T, y)
        value, gate = tl.split(y.reshape(BM, 2, BN).permute(0, 2, 1))
        c = n + tl.arange(0, BN)
        value, gate = value + tl.load(B + c).to(tl.float32), gate + tl.load(B + N + c).to(tl.float32)
        Y.store([m, n], (value * gelu(gate)).to(Y.dtype))


def project(x: Tensor, layer: Affine) -> Tensor:
    """The same result as `gating.project`."""
    k, n = x.shape[-1], layer.weight.shape[0] // 2
    m, y = x.numel() // k, x.new_empty(*x.shape[:-1], n)
    inputs = TensorDescriptor.from_tensor(x.view(m, k), [128, 64])
    weights = TensorDescriptor.from_tensor(layer.weight.view(2, n, k), [2, 64, 64])
    outputs = TensorDescriptor.from_tensor(y.view(m, n), [128, 64])
    programs = min(tiles(m, 128) * (n // 64), 2 * processors(x.device))
    _project[(programs,)](inputs, weights, layer.bias, outputs, m, n, k, 128, 64, 64, num_warps=4, num_stages=3)
    return y


@cache
def processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
