"""The forward pass of UNet, motion modules and VAE, over our module trees or ComfyUI's.

Activations stay [clips · frames, height, width, channels] from the first convolution to the last.

Adding a bias alone would cost a whole pass over memory, so biases and the time embedding are added inside the next
norm or residual sum. In a transformer block, the true residual stream is therefore `h + owed`, where `owed` is the sum
of the biases that have been put off.
"""

import math
from collections.abc import Mapping, Sequence
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...ops import torch_ops
from ...ops.linear import linear
from ...ops.weights import Layer, Weights, channels_last, stacked, upsampling
from .motion import MotionNetwork, check_frames

# ControlNet's residuals as ComfyUI passes them: lists under "input", "middle" and "output", each used last first.
Control = Mapping[str, Sequence[Tensor | None]]

# On a CPU, transformer blocks run on pieces of about this size, which stay in its cache and reuse freed memory.
# Smaller pieces would slow the matrix products.
PIECE_VALUES, PIECE_ROWS_PER_THREAD = 2**19, 768


def to_channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()


def to_channels_first(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def repeated(x: Tensor, count: int) -> Tensor:
    return x if len(x) == count else torch.cat([x] * (count // len(x)))


def through_factors(x: Tensor, layer: Layer) -> bool:
    """Whether to call a layer that is in training. A CPU is slow to merge its LoRA, and to take a whole gradient."""
    return x.is_cpu and torch.is_grad_enabled() and "forward" in vars(layer)


class Forward:
    """`ops` is `torch_ops` or `triton_ops`. Gradient checkpointing rebuilds each block's activations when needed."""

    def __init__(
        self, ops: ModuleType = torch_ops, weights: Weights | None = None, gradient_checkpointing: bool = False
    ) -> None:
        self.ops, self.weights, self.gradient_checkpointing = ops, weights or Weights(), gradient_checkpointing

    def unet(
        self,
        unet: Layer,
        motion: MotionNetwork | None,
        latents: Tensor,
        timesteps: Tensor,
        text: Tensor,
        frames: int,
        copies: int = 1,
        control: Control | None = None,
    ) -> Tensor:
        """The prediction for `latents` [clips · frames, 4, height, width], as if they were given `copies` times over.

        Guidance asks for two copies. They are equal until the first cross-attention, so that much is computed once.
        The latents' frames are divided evenly, in order, among the `timesteps`, and the result's frames among the rows
        of `text` [rows, tokens, width].
        """
        if motion:
            check_frames(frames, motion.max_frames)
        sites = self.weights.once((unet, motion), lambda: motion.sites(unet) if motion else {})
        time, total = self.time(unet, timesteps, latents.dtype), len(latents) * copies
        residuals = {name: list(tensors) for name, tensors in (control or {}).items()}

        def controlled(x: Tensor, name: str) -> Tensor:
            residual = residuals[name].pop() if residuals.get(name) else None
            return x if residual is None else repeated(x, total).add(residual.permute(0, 2, 3, 1).to(x)).contiguous()

        def run(block: Layer, x: Tensor, size: Sequence[int] = ()) -> Tensor:
            for layer in block:
                if hasattr(layer, "in_layers"):
                    x = self.timed_resnet(x, layer, repeated(time, len(time) * len(x) // len(latents)))
                elif hasattr(layer, "proj_in"):
                    x = self.spatial(x, layer, text, total)
                elif hasattr(layer, "conv"):
                    x = self.upsample(x, layer.conv, size)
                else:
                    x = self.conv(x, getattr(layer, "op", layer))
                if layer in sites:
                    x = self.temporal(x, sites[layer], frames)
            return x

        def step(block: Layer, x: Tensor, size: Sequence[int] = ()) -> Tensor:
            return (
                checkpoint(run, block, x, size, use_reentrant=False, preserve_rng_state=False)
                if self.gradient_checkpointing
                else run(block, x, size)
            )

        x, skips = to_channels_last(latents), []
        for block in unet.input_blocks:
            skips.append(x := controlled(step(block, x), "input"))
        x = controlled(step(unet.middle_block, x), "middle")
        for block in unet.output_blocks:
            x = torch.cat([x, repeated(controlled(skips.pop(), "output"), total)], -1)
            x = step(block, x, skips[-1].shape[1:3] if skips else ())
        return to_channels_first(self.conv(self.group_norm(x, unet.out[0], silu=True), unet.out[2]))

    def motion(self, x: Tensor, module: Layer, frames: int) -> Tensor:
        """One motion module on [clips · frames, channels, height, width], for a host's own forward pass."""
        return to_channels_first(self.temporal(to_channels_last(x), module, frames)).contiguous()

    def decode(self, vae: Layer, latents: Tensor) -> Tensor:
        """Unscaled latents [frames, 4, height, width] to pictures [frames, 3, 8 · height, 8 · width] in -1..1."""
        net = vae.decoder
        x = self.conv(self.linear(to_channels_last(latents), vae.post_quant_conv), net.conv_in)
        x = self.vae_middle(x, net.mid)
        for level in reversed(net.up):
            for block in level.block:
                x = self.vae_resnet(x, block)
            if hasattr(level, "upsample"):
                x = self.upsample(x, level.upsample.conv, (2 * x.shape[1], 2 * x.shape[2]))
        return to_channels_first(self.conv(self.group_norm(x, net.norm_out, silu=True), net.conv_out))

    def encode(self, vae: Layer, pictures: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and log variance of the unscaled latents of pictures [frames, 3, height, width] in -1..1."""
        net = vae.encoder
        x = self.conv(to_channels_last(pictures), net.conv_in)
        for level in net.down:
            for block in level.block:
                x = self.vae_resnet(x, block)
            if hasattr(level, "downsample"):
                x = self.conv(F.pad(x, (0, 0, 0, 1, 0, 1)), level.downsample.conv)
        x = self.conv(self.group_norm(self.vae_middle(x, net.mid), net.norm_out, silu=True), net.conv_out)
        mean, log_variance = to_channels_first(self.linear(x, vae.quant_conv)).chunk(2, 1)
        return mean, log_variance

    def linear(self, x: Tensor, layer: Layer) -> Tensor:
        return layer(x) if through_factors(x, layer) else linear(x, *self.weights.linear(layer))

    def projections(self, x: Tensor, *layers: Layer) -> Tensor:
        """Several of one input, side by side. A CPU would spend longer stacking their weights than using them once."""
        if x.is_cpu and not self.weights.keep:
            return torch.cat([self.linear(x, layer) for layer in layers], -1)
        return linear(x, self.weights.derived(stacked, *layers))

    def conv(self, x: Tensor, layer: Layer) -> Tensor:
        weight, bias = self.weights.derived(channels_last, layer)
        return to_channels_last(F.conv2d(to_channels_first(x), weight, bias, layer.stride, layer.padding))

    def upsample(self, x: Tensor, layer: Layer, size: Sequence[int]) -> Tensor:
        if tuple(size) == (2 * x.shape[1], 2 * x.shape[2]) and (self.weights.keep or not x.is_cpu):
            weight, bias = self.weights.derived(upsampling, layer)
            return to_channels_last(F.conv_transpose2d(to_channels_first(x), weight, bias, stride=2, padding=1))
        weight, bias = self.weights.derived(channels_last, layer)
        return self.ops.convolve(to_channels_last(F.interpolate(to_channels_first(x), tuple(size))), weight) + bias

    def group_norm(self, x: Tensor, layer: Layer, silu: bool = False, add: Tensor | None = None) -> Tensor:
        return self.ops.group_norm(x, self.weights.norm(layer), silu, add)

    def time(self, unet: Layer, timesteps: Tensor, dtype: torch.dtype) -> Tensor:
        half = unet.model_channels // 2
        angles = (
            timesteps.float()[:, None] * (torch.arange(half, device=timesteps.device) * (-math.log(1e4) / half)).exp()
        )
        x = self.linear(torch.cat([angles.cos(), angles.sin()], -1).to(dtype), unet.time_embed[0])
        return F.silu(self.linear(F.silu(x), unet.time_embed[2]))

    def resnet(self, x: Tensor, layers: Sequence[Layer], shortcut: Layer | None, time: Tensor | None = None) -> Tensor:
        norm1, conv1, norm2, conv2 = layers
        weight, bias = self.weights.derived(channels_last, conv1)
        h = self.ops.convolve(self.group_norm(x, norm1, silu=True), weight)
        h = self.group_norm(h, norm2, silu=True, add=bias[None] if time is None else time + bias)
        weight, bias = self.weights.derived(channels_last, conv2)
        h = self.ops.convolve(h, weight)
        return self.ops.add_bias(h, x if shortcut is None else self.linear(x, shortcut), bias)

    def timed_resnet(self, x: Tensor, block: Layer, time: Tensor) -> Tensor:
        layers = block.in_layers[0], block.in_layers[2], block.out_layers[0], block.out_layers[3]
        shortcut = None if isinstance(block.skip_connection, nn.Identity) else block.skip_connection
        return self.resnet(x, layers, shortcut, self.linear(time, block.emb_layers[1]))

    def vae_resnet(self, x: Tensor, block: Layer) -> Tensor:
        return self.resnet(
            x, (block.norm1, block.conv1, block.norm2, block.conv2), getattr(block, "nin_shortcut", None)
        )

    def vae_middle(self, x: Tensor, middle: Layer) -> Tensor:
        x, own = self.vae_resnet(x, middle.block_1), middle.attn_1
        h = self.group_norm(x, own.norm).flatten(1, 2)
        h = self.ops.attention(self.linear(h, own.q), self.linear(h, own.k), self.linear(h, own.v), 1)
        return self.vae_resnet(x + self.linear(h, own.proj_out).view(x.shape), middle.block_2)

    def at_once(self, x: Tensor, dim: int) -> int:
        """How much of axis `dim` makes one piece. Every piece needs the weights, so only split when they are cached."""
        values = max(PIECE_VALUES, PIECE_ROWS_PER_THREAD * torch.get_num_threads() * x.shape[-1])
        return max(1, values * x.shape[dim] // x.numel()) if x.is_cpu and self.weights.keep else x.shape[dim]

    def spatial(self, x: Tensor, module: Layer, text: Tensor, total: int) -> Tensor:
        """A spatial transformer. Before its cross-attention, `x` is repeated to `total` frames, for guidance."""
        if len(x) == total > (count := self.at_once(x, 0)):
            pieces = zip(x.split(count), text.repeat_interleave(total // len(text), 0).split(count))
            return torch.cat([self.spatial(piece, module, rows, len(piece)) for piece, rows in pieces])
        ops, weights, (block,) = self.ops, self.weights, module.transformer_blocks
        own, cross = block.attn1, block.attn2
        h = self.enter(x, module)
        qkv = self.projections(ops.layer_norm(h, weights.norm(block.norm1)), own.to_q, own.to_k, own.to_v)
        h, owed = self.project(h, None, ops.attention(*qkv.chunk(3, -1), own.heads), own.to_out[0])
        del qkv
        x, h = repeated(x, total), repeated(h, total)
        q = self.linear(ops.layer_norm(h, weights.norm(block.norm2), owed), cross.to_q).view(len(text), -1, h.shape[-1])
        k, v = self.projections(text, cross.to_k, cross.to_v).chunk(2, -1)
        h, owed = self.project(h, owed, ops.attention(q, k, v, cross.heads), cross.to_out[0])
        del q
        return self.leave(x, h, owed, module, block.norm3)

    def temporal(self, x: Tensor, module: Layer, frames: int) -> Tensor:
        """A motion module. After its group norm, pixels are independent, so a CPU can take them in pieces."""
        h = self.enter(x, module)
        if (count := self.at_once(h, 1)) >= h.shape[1]:
            return self.along_frames(x, h, module, frames)
        pieces = zip(x.view_as(h).split(count, 1), h.split(count, 1))
        return torch.cat([self.along_frames(a, b.contiguous(), module, frames) for a, b in pieces], 1).view_as(x)

    def along_frames(self, x: Tensor, h: Tensor, module: Layer, frames: int) -> Tensor:
        ops, weights, (block,), owed = self.ops, self.weights, module.transformer_blocks, None
        for norm, own in zip(block.norms, block.attention_blocks):
            qkv = ops.layer_norm(h, weights.norm(norm), owed, self.positions(own.pos_encoder, h)[:frames])
            qkv = self.projections(qkv, own.to_q, own.to_k, own.to_v)
            h, owed = self.project(h, owed, ops.frame_attention(qkv, frames, own.heads), own.to_out[0])
            del qkv
        return self.leave(x, h, owed, module, block.ff_norm)

    def positions(self, table: Layer, like: Tensor) -> Tensor:
        return self.weights.once(table, lambda: table.pe[0].to(like))

    def enter(self, x: Tensor, module: Layer) -> Tensor:
        """The start of either transformer: group norm and `proj_in`, to [frames, pixels, channels]."""
        return self.linear(self.group_norm(x, module.norm).flatten(1, 2), module.proj_in)

    def project(self, stream: Tensor, owed: Tensor | None, x: Tensor, layer: Layer) -> tuple[Tensor, Tensor | None]:
        """An output projection: its product is added to the residual stream, and its bias to `owed`."""
        if through_factors(x, layer):
            return stream + layer(x).view_as(stream), owed
        weight, bias = self.weights.linear(layer)
        owed = self.weights.once(("owed", layer), lambda: bias if owed is None else owed + bias)
        return self.ops.accumulate(stream, x, weight), owed

    def leave(self, x: Tensor, h: Tensor, owed: Tensor | None, module: Layer, norm: Layer) -> Tensor:
        """The end of either transformer: feed-forward, `proj_out` with `owed` folded into its bias, and adding `x`."""
        ops, weights, net = self.ops, self.weights, module.transformer_blocks[0].ff.net
        normed = ops.layer_norm(h, weights.norm(norm), owed)
        if through_factors(h, net[0].proj):
            value, gate = net[0].proj(normed).chunk(2, -1)
            gated = value * F.gelu(gate)
        else:
            gated = ops.geglu(normed, weights.linear(net[0].proj))
        del normed
        h, owed = self.project(h, owed, gated, net[2])
        if owed is None or through_factors(h, module.proj_out):
            return x + self.linear(h if owed is None else h + owed, module.proj_out).view_as(x)
        weight, bias = weights.linear(module.proj_out)
        bias = weights.once(("owed", module), lambda: linear(owed, weight, bias))
        return ops.add_bias(linear(h, weight).view(x.shape), x, bias)
