"""SD1.5's UNet as a module tree, named as in a single-file checkpoint and so as in ComfyUI."""

from torch import nn

from ...ops.weights import NORM_GROUPS, Layer
from ...weights.card import Architecture
from .layers import attention, conv3x3, feed_forward, group


def resnet(inputs: int, outputs: int, time_width: int) -> Layer:
    return group(
        in_layers=nn.Sequential(nn.GroupNorm(NORM_GROUPS, inputs), nn.SiLU(), conv3x3(inputs, outputs)),
        emb_layers=nn.Sequential(nn.SiLU(), nn.Linear(time_width, outputs)),
        out_layers=nn.Sequential(
            nn.GroupNorm(NORM_GROUPS, outputs), nn.SiLU(), nn.Identity(), conv3x3(outputs, outputs)
        ),
        skip_connection=nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1),
    )


def transformer(width: int, text_width: int, heads: int) -> Layer:
    block = group(
        attn1=attention(width, width, heads),
        attn2=attention(width, text_width, heads),
        ff=feed_forward(width),
        **{f"norm{i}": nn.LayerNorm(width) for i in (1, 2, 3)},
    )
    return group(
        norm=nn.GroupNorm(NORM_GROUPS, width, eps=1e-6),
        proj_in=nn.Conv2d(width, width, 1),
        transformer_blocks=nn.ModuleList([block]),
        proj_out=nn.Conv2d(width, width, 1),
    )


class UNet(nn.Module):
    def __init__(self, sizes: Architecture) -> None:
        super().__init__()
        first, last, time_width = sizes.widths[0], sizes.widths[-1], 4 * sizes.widths[0]

        def block(inputs: int, level: int) -> nn.ModuleList:
            width = sizes.widths[level]
            layers = nn.ModuleList([resnet(inputs, width, time_width)])
            if level < sizes.attention_levels:
                layers.append(transformer(width, sizes.text_width, sizes.heads))
            return layers

        self.model_channels = first
        self.time_embed = nn.Sequential(nn.Linear(first, time_width), nn.SiLU(), nn.Linear(time_width, time_width))
        self.input_blocks = nn.ModuleList([nn.ModuleList([conv3x3(4, first)])])
        skips = [first]
        for level, width in enumerate(sizes.widths):
            for _ in range(sizes.blocks_per_level):
                self.input_blocks.append(block(skips[-1], level))
                skips.append(width)
            if level < len(sizes.widths) - 1:
                self.input_blocks.append(nn.ModuleList([group(op=conv3x3(width, width, stride=2))]))
                skips.append(width)

        middle = transformer(last, sizes.text_width, sizes.heads)
        self.middle_block = nn.ModuleList([resnet(last, last, time_width), middle, resnet(last, last, time_width)])

        self.output_blocks = nn.ModuleList()
        inputs = last
        for level, width in reversed(list(enumerate(sizes.widths))):
            for _ in range(sizes.blocks_per_level + 1):
                self.output_blocks.append(layers := block(inputs + skips.pop(), level))
                inputs = width
            if level > 0:
                layers.append(group(conv=conv3x3(width, width)))
        self.out = nn.Sequential(nn.GroupNorm(NORM_GROUPS, first), nn.SiLU(), conv3x3(first, 4))
