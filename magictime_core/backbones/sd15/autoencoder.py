"""SD1.5's VAE as a module tree, named as in a single-file checkpoint and so as in ComfyUI."""

from torch import nn

from ...ops.weights import NORM_GROUPS, Layer
from ...weights.card import Architecture
from .layers import conv3x3, group


def norm(width: int) -> nn.GroupNorm:
    return nn.GroupNorm(NORM_GROUPS, width, eps=1e-6)


def resnet(inputs: int, outputs: int) -> Layer:
    block = group(
        norm1=norm(inputs), conv1=conv3x3(inputs, outputs), norm2=norm(outputs), conv2=conv3x3(outputs, outputs)
    )
    if inputs != outputs:
        block.nin_shortcut = nn.Conv2d(inputs, outputs, 1)
    return block


def middle(width: int) -> Layer:
    projections = {name: nn.Conv2d(width, width, 1) for name in ("q", "k", "v", "proj_out")}
    return group(
        block_1=resnet(width, width), attn_1=group(norm=norm(width), **projections), block_2=resnet(width, width)
    )


def levels(widths: tuple[int, ...], blocks: int) -> list[Layer]:
    return [
        group(block=nn.ModuleList(resnet(width if i else inputs, width) for i in range(blocks)))
        for inputs, width in zip((widths[0], *widths), widths)
    ]


class Autoencoder(nn.Module):
    def __init__(self, sizes: Architecture) -> None:
        super().__init__()
        widths, blocks = sizes.vae_widths, sizes.vae_blocks_per_level
        down, up = levels(widths, blocks), levels(widths[::-1], blocks + 1)[::-1]
        for level, width in zip(down, widths[:-1]):
            level.downsample = group(conv=nn.Conv2d(width, width, 3, stride=2))
        for level, width in zip(up[1:], widths[1:]):
            level.upsample = group(conv=conv3x3(width, width))
        self.encoder = group(
            conv_in=conv3x3(3, widths[0]),
            down=nn.ModuleList(down),
            mid=middle(widths[-1]),
            norm_out=norm(widths[-1]),
            conv_out=conv3x3(widths[-1], 8),
        )
        self.decoder = group(
            conv_in=conv3x3(4, widths[-1]),
            mid=middle(widths[-1]),
            up=nn.ModuleList(up),
            norm_out=norm(widths[0]),
            conv_out=conv3x3(widths[0], 3),
        )
        self.quant_conv, self.post_quant_conv = nn.Conv2d(8, 8, 1), nn.Conv2d(4, 4, 1)
