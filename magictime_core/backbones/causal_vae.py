"""Open-Sora-Plan v1.0.0's video VAE: 4k + 1 frames to k + 1 latent frames, at an eighth of the size.

Layers and settings are named as in the authors' files. Tensors are [clips, channels, frames, height, width].
"""

from collections.abc import Callable, Sequence
from itertools import product

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.models.autoencoders.vae import DecoderOutput, DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from torch import Tensor, nn
from torch.nn import functional as F

RATIO = 8
TILE, TILE_STRIDE = 32, 24  # in latent pixels; the authors train and sample with tiles of this size


def lead_in(x: Tensor, frames: int) -> Tensor:
    """Repeat the first frame in front, so that a window over time never needs a later frame."""
    return torch.cat([x[:, :, :1]] * frames + [x], dim=2) if frames else x


def group_norm(width: int) -> nn.GroupNorm:
    return nn.GroupNorm(32, width, eps=1e-6)


class CausalConv(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: tuple[int, int, int] = (3, 3, 3), stride: int = 1) -> None:
        super().__init__()
        padding = kernel[1] // 2 if stride == 1 else 0
        self.conv = nn.Conv3d(inputs, outputs, kernel, (1, stride, stride), (0, padding, padding))

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(lead_in(x, self.conv.kernel_size[0] - 1))


def pointwise(inputs: int, outputs: int) -> CausalConv:
    return CausalConv(inputs, outputs, (1, 1, 1))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = group_norm(inputs), CausalConv(inputs, outputs)
        self.norm2, self.conv2 = group_norm(outputs), CausalConv(outputs, outputs)
        self.nin_shortcut = nn.Identity() if inputs == outputs else pointwise(inputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.conv1(F.silu(self.norm1(x)))
        return self.nin_shortcut(x) + self.conv2(F.silu(self.norm2(hidden)))


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = group_norm(width)
        self.q, self.k, self.v, self.proj_out = (pointwise(width, width) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        clips, channels, frames = x.shape[:3]
        normed = self.norm(x)
        # Channels and frames are not swapped before this reshape, which mixes them. The weights were trained so.
        q, k, v = (layer(normed).reshape(clips * frames, channels, -1).mT for layer in (self.q, self.k, self.v))
        return x + self.proj_out(F.scaled_dot_product_attention(q, k, v).mT.reshape(x.shape))


class HalveSize(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = CausalConv(width, width, (1, 3, 3), stride=2)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(F.pad(x, (0, 1, 0, 1)))


class DoubleSize(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = CausalConv(width, width, (1, 3, 3))

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(F.interpolate(x, scale_factor=(1, 2, 2)))


class HalveTime(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return lead_in(x, 2).unfold(2, size=3, step=2).mean(dim=-1)


class DoubleTime(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        if x.shape[2] == 1:
            return x
        return torch.cat([x[:, :, :1], F.interpolate(x[:, :, 1:], scale_factor=(2, 1, 1), mode="trilinear")], dim=2)


def chain(**layers: nn.Module | None) -> nn.Sequential:
    """The layers that are present, in order, under their names."""
    sequence = nn.Sequential()
    for name, layer in layers.items():
        if layer is not None:
            sequence.add_module(name, layer)
    return sequence


def residuals(inputs: int, outputs: int, count: int) -> nn.Sequential:
    return nn.Sequential(*(Residual(outputs if index else inputs, outputs) for index in range(count)))


def middle(width: int) -> nn.Sequential:
    return chain(block_1=Residual(width, width), attn_1=Attention(width), block_2=Residual(width, width))


def encoder(widths: list[int], blocks: int, halve_time: Sequence[str], outputs: int) -> nn.Sequential:
    levels = [
        chain(
            block=residuals(widths[max(level - 1, 0)], width, blocks),
            downsample=HalveSize(width) if level < len(widths) - 1 else None,
            time_downsample=HalveTime() if halve_time[level] else None,
        )
        for level, width in enumerate(widths)
    ]
    return chain(
        conv_in=CausalConv(3, widths[0]),
        down=nn.Sequential(*levels),
        mid=middle(widths[-1]),
        norm_out=group_norm(widths[-1]),
        activation=nn.SiLU(),
        conv_out=CausalConv(widths[-1], outputs),
    )


def decoder(widths: list[int], blocks: int, double_time: Sequence[str], inputs: int) -> nn.Sequential:
    levels = {
        str(level): chain(
            block=residuals(widths[min(level + 1, len(widths) - 1)], widths[level], blocks + 1),
            upsample=DoubleSize(widths[level]) if level else None,
            time_upsample=DoubleTime() if double_time[level] else None,
        )
        for level in reversed(range(len(widths)))
    }
    return chain(
        conv_in=CausalConv(inputs, widths[-1]),
        mid=middle(widths[-1]),
        up=chain(**levels),
        norm_out=group_norm(widths[0]),
        activation=nn.SiLU(),
        conv_out=CausalConv(widths[0], 3),
    )


def tiled(function: Callable[[Tensor], Tensor], x: Tensor, scale_in: int, scale_out: int) -> Tensor:
    """Apply `function` to overlapping tiles, fading each in from the one above and the one to its left.

    The scales say how many pixels of its input and of its output make one latent pixel.
    """
    size, stride = TILE * scale_in, TILE_STRIDE * scale_in
    if max(x.shape[-2:]) <= size:
        return function(x)
    tops, lefts = (range(0, side, stride) for side in x.shape[-2:])
    overlap, kept = (TILE - TILE_STRIDE) * scale_out, TILE_STRIDE * scale_out
    tiles: dict[tuple[int, int], Tensor] = {}
    for top, left in product(tops, lefts):
        tile = tiles[top, left] = function(x[..., top : top + size, left : left + size])
        if top:
            fade_in(tile.mT, tiles[top - stride, left].mT, overlap)
        if left:
            fade_in(tile, tiles[top, left - stride], overlap)
    rows = [torch.cat([tiles[top, left][..., :kept, :kept] for left in lefts], dim=-1) for top in tops]
    return torch.cat(rows, dim=-2)


def fade_in(tile: Tensor, previous: Tensor, overlap: int) -> None:
    overlap = min(overlap, tile.shape[-1], previous.shape[-1])
    share = (torch.arange(overlap) / overlap).to(tile)
    tile[..., :overlap] = torch.lerp(previous[..., -overlap:], tile[..., :overlap], share)


class CausalVAE(ModelMixin, ConfigMixin):
    @register_to_config
    def __init__(
        self,
        hidden_size: int = 128,
        hidden_size_mult: Sequence[int] = (1, 2, 4, 4),
        num_res_blocks: int = 2,
        z_channels: int = 4,
        embed_dim: int = 4,
        encoder_temporal_downsample: Sequence[str] = ("TimeDownsample2x", "TimeDownsample2x", "", ""),
        decoder_temporal_upsample: Sequence[str] = ("", "", "TimeUpsample2x", "TimeUpsample2x"),
        scaling_factor: float = 0.18215,
    ) -> None:
        super().__init__()
        if {*encoder_temporal_downsample, *decoder_temporal_upsample} - {"", "TimeDownsample2x", "TimeUpsample2x"}:
            raise ValueError("this is the VAE of a later Open-Sora-Plan than v1.0.0.")
        widths = [hidden_size * factor for factor in hidden_size_mult]
        self.encoder = encoder(widths, num_res_blocks, encoder_temporal_downsample, 2 * z_channels)
        self.decoder = decoder(widths, num_res_blocks, decoder_temporal_upsample, z_channels)
        self.quant_conv = pointwise(2 * z_channels, 2 * embed_dim)
        self.post_quant_conv = pointwise(embed_dim, z_channels)

    def encode(self, video: Tensor) -> AutoencoderKLOutput:
        moments = tiled(lambda tile: self.quant_conv(self.encoder(tile)), video, RATIO, 1)
        return AutoencoderKLOutput(DiagonalGaussianDistribution(moments))

    def decode(self, latents: Tensor) -> DecoderOutput:
        return DecoderOutput(tiled(lambda tile: self.decoder(self.post_quant_conv(tile)), latents, 1, RATIO))
