"""A linear layer. On AMD's CPUs torch's usual library leaves AVX-512 unused, and oneDNN is twice as fast."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
LEAST_PRODUCTS = 2**22  # for fewer, the call costs more than it saves


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not takes_onednn(x, weight) or (bias is not None and bias.requires_grad):
        return F.linear(x, weight, bias)
    return FrozenLinear.apply(x, weight, bias) if x.requires_grad else onednn(x, weight, bias)


def takes_onednn(x: Tensor, weight: Tensor) -> bool:
    is_plain = x.is_cpu and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return HAS_ONEDNN and is_plain and not weight.requires_grad and x.numel() * len(weight) >= LEAST_PRODUCTS


def onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")  # as torch.compile calls it


class FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return onednn(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return onednn(dy, ctx.saved_tensors[0].T), None, None
