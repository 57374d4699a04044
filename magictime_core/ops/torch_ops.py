"""The forward pass's operations in plain torch: for any device, and differentiable.

Activations are [frames, ..., channels]. `triton_ops.py` has a faster twin of each.
"""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from . import winograd
from .linear import linear, takes_onednn
from .weights import NORM_GROUPS, Affine, Norm

MAX_HEADS = 2**15  # CUDA's attention kernels fail from 65,536
MAX_SCORES = 2**28  # attention scores in memory at once, on a device that has no fused kernel


def convolve(x: Tensor, weight: Tensor) -> Tensor:
    """A 3×3 convolution that keeps the size, without a bias."""
    wide = min(weight.shape[:2]) >= winograd.MIN_CHANNELS
    if not (wide and x.is_cpu and x.dtype == torch.float32) or weight.requires_grad:
        return F.conv2d(x.permute(0, 3, 1, 2), weight, padding=1).permute(0, 2, 3, 1).contiguous()
    if x[..., 0].numel() >= winograd.MIN_PIXELS:
        return winograd.Convolution.apply(x, weight)
    # On so few pixels, torch would spend longer repacking the weights than multiplying by them.
    # So the convolution is written as one matrix product over 3×3 patches (im2col).
    patches = rearrange(F.pad(x, (0, 0, 1, 1, 1, 1)).unfold(1, 3, 1).unfold(2, 3, 1), "f y x c i j -> f y x (i j c)")
    return linear(patches, rearrange(weight, "out c i j -> out (i j c)"))


def group_norm(x: Tensor, norm: Norm, silu: bool = False, add: Tensor | None = None) -> Tensor:
    """GroupNorm of each frame of `x + add`. The frames are divided evenly, in order, among the rows of `add`."""
    if x.is_cuda and x.element_size() == 2 and not torch.is_grad_enabled():
        return group_norm_by_sums(x, norm, silu, add)
    shape, width = x.shape, x.shape[-1]
    if add is not None:
        x = x.reshape(len(add), -1, width) + add[:, None]
    y = F.group_norm(x.reshape(shape[0], 1, -1, width).permute(0, 3, 1, 2), NORM_GROUPS, *norm)
    return (F.silu(y, inplace=not y.requires_grad) if silu else y).permute(0, 2, 3, 1).reshape(shape).contiguous()


def group_norm_by_sums(x: Tensor, norm: Norm, silu: bool, add: Tensor | None) -> Tensor:
    """GroupNorm from sums in float32. torch's CUDA kernel would copy `x` to channels-first layout and back."""
    rows = x.view(len(x), -1, x.shape[-1])
    means = rows.mean(1, dtype=torch.float32)
    variances = (
        torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32).square_().div_(rows.shape[1]) - means.square()
    )
    shifted = means if add is None else (means.view(len(add), -1, add.shape[1]) + add[:, None]).flatten(0, 1)
    grouped = shifted.view(len(x), NORM_GROUPS, -1)
    offsets = grouped - grouped.mean(2, keepdim=True)
    variance = torch.addcmul(variances.view_as(offsets), offsets, offsets).mean(2, keepdim=True).clamp_(min=0)
    scale = (variance.add_(norm.eps).rsqrt_() * norm.weight.view(NORM_GROUPS, -1)).flatten(1)
    shift = torch.addcmul(norm.bias, offsets.flatten(1) - means, scale)
    y = torch.addcmul(shift[:, None], rows, scale[:, None], out=torch.empty_like(rows)).view_as(x)
    return F.silu(y, inplace=True) if silu else y


def layer_norm(x: Tensor, norm: Norm, add: Tensor | None = None, positions: Tensor | None = None) -> Tensor:
    """LayerNorm of `x + add`, plus the row of `positions` that belongs to each frame."""
    y = F.layer_norm(x if add is None else x + add, x.shape[-1:], *norm)
    return y if positions is None else (y.unflatten(0, (-1, len(positions))) + positions[:, None]).flatten(0, 1)


def attention(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    q, k, v = (t.unflatten(-1, (heads, -1)).transpose(1, 2) for t in (q, k, v))
    if q.is_cpu and torch.is_autocast_enabled("cpu") and q.shape[2] * k.shape[:3].numel() <= MAX_SCORES:
        y = (q * q.shape[-1] ** -0.5 @ k.mT).softmax(-1) @ v  # in bfloat16, torch's fused kernel is far slower
    else:
        y = attention_in_slices(q, k, v) if q.is_mps else F.scaled_dot_product_attention(q, k, v)
    return y.transpose(1, 2).flatten(2)


def attention_in_slices(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """On Apple's GPUs torch can hold every score at once: 16 GiB for a guided clip of 16 × 512 × 512."""
    queries = max(1, MAX_SCORES // k.shape[:3].numel())
    return torch.cat([F.scaled_dot_product_attention(part, k, v) for part in q.split(queries, 2)], 2)


def frame_attention(qkv: Tensor, frames: int, heads: int) -> Tensor:
    """Attention along the frames of each pixel."""
    # Treating each pixel as further heads makes the frames the sequence, with no transposed copy of q, k and v.
    q, k, v = rearrange(qkv, "(clip f) p (part h d) -> part clip f (p h d)", f=frames, part=3, h=heads)
    size = q.shape[-1] // (qkv.shape[1] * heads)
    pieces = zip(*(t.split(MAX_HEADS * size, -1) for t in (q, k, v)))
    parts = [attention(q, k, v, q.shape[-1] // size) for q, k, v in pieces]
    return (parts[0] if len(parts) == 1 else torch.cat(parts, -1)).reshape(*qkv.shape[:2], -1)


def geglu(x: Tensor, layer: Affine) -> Tensor:
    value, gate = map(Affine, layer.weight.chunk(2), layer.bias.chunk(2))
    if torch.is_grad_enabled():
        return linear(x, *value) * F.gelu(linear(x, *gate))
    return linear(x, *value).mul_(torch.ops.aten.gelu_(linear(x, *gate)))


def add_bias(x: Tensor, residual: Tensor, bias: Tensor) -> Tensor:
    """x + residual + bias. May reuse x's memory."""
    return x + residual + bias if torch.is_grad_enabled() else x.add_(residual).add_(bias)


def accumulate(stream: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """The residual `stream` + x · weightᵀ, in one matrix product. May reuse the stream's memory."""
    if takes_onednn(x, weight):
        return stream + linear(x, weight).view_as(stream)
    rows, x = stream.flatten(0, -2), x.flatten(0, -2)
    add = rows.addmm if torch.is_grad_enabled() or weight.dtype != stream.dtype else rows.addmm_
    return add(x, weight.T).view(stream.shape)
