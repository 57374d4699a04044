"""The operations of `torch_ops.py` as Triton kernels.

Gradients reach the activations. Where a norm or bias is itself being trained, the torch twin takes over.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from . import torch_ops
from .kernels import frame_attention as frame_attention_kernel
from .kernels import gating
from .kernels import group_norm as group_norm_kernel
from .kernels import layer_norm as layer_norm_kernel
from .kernels import residual as residual_kernel
from .weights import Affine, Norm

CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

accumulate, convolve = torch_ops.accumulate, torch_ops.convolve


class Differentiable(torch.autograd.Function):
    """Gives autograd a kernel that returns its result for `x`, or its gradient at `x` when also given `dy`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Callable[..., Tensor]) -> Tensor:
        ctx.save_for_backward(x)
        ctx.kernel = kernel
        return kernel(x, None)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return ctx.kernel(*ctx.saved_tensors, dy.contiguous()), None


def learning(*tensors: Tensor | None) -> bool:
    """Whether any of these needs a gradient."""
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def launch(x: Tensor, kernel: Callable[[Tensor, Tensor | None], Tensor]) -> Tensor:
    return Differentiable.apply(x, kernel) if learning(x) else kernel(x, None)


@cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def group_norm(x: Tensor, norm: Norm, silu: bool = False, add: Tensor | None = None) -> Tensor:
    if learning(norm.weight, norm.bias, add):
        return torch_ops.group_norm(x, norm, silu, add)
    stats: Tensor

    def kernel(x: Tensor, dy: Tensor | None) -> Tensor:
        nonlocal stats
        if dy is not None:
            return group_norm_kernel.backward(dy, x, stats, silu)
        y, stats = group_norm_kernel.forward(x, norm, silu, add)
        return y

    return launch(x, kernel)


def layer_norm(x: Tensor, norm: Norm, add: Tensor | None = None, positions: Tensor | None = None) -> Tensor:
    if learning(norm.weight, norm.bias, add):
        return torch_ops.layer_norm(x, norm, add, positions)
    return launch(x, lambda x, dy: layer_norm_kernel.run(x, norm, add, positions, dy))


def attention(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    if not is_hopper(q.device):  # cuDNN's attention is known to be the fastest only there
        return torch_ops.attention(q, k, v, heads)
    with sdpa_kernel(CUDNN_FIRST, set_priority=True):
        return torch_ops.attention(q, k, v, heads)


def frame_attention(qkv: Tensor, frames: int, heads: int) -> Tensor:
    return launch(qkv, lambda qkv, dy: frame_attention_kernel.run(qkv, frames, heads, dy))


def geglu(x: Tensor, layer: Affine) -> Tensor:
    if learning(x, *layer):
        return launch(F.linear(x, *layer), gating.run)
    if not is_hopper(x.device):
        return gating.project(x, layer)
    from .kernels import hopper  # it needs Triton 3.4, which other cards need not have

    return hopper.project(x, layer)


def add_bias(x: Tensor, residual: Tensor, bias: Tensor) -> Tensor:
    return (torch_ops if learning(x, residual, bias) else residual_kernel).add_bias(x, residual, bias)
