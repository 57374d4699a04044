"""AnimateDiff's motion modules as a module tree, named as in its files, and where they sit in a UNet."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from ...errors import MagicTimeError
from ...ops.weights import NORM_GROUPS, Layer
from ...weights.card import Architecture
from ...weights.motion_files import position_table
from .layers import attention, feed_forward, group

MAX_FRAMES = 32  # rows in the table of frame positions


def check_frames(frames: int, max_frames: int) -> None:
    if not 1 <= frames <= max_frames:
        raise MagicTimeError(
            f"This motion module makes 1 to {max_frames} frames, not {frames}, and fits the whole change into 16. "
            "For a longer video keep 16, and set --seconds."
        )


class Positions(nn.Module):
    """Sines and cosines that tell each frame its place in the clip."""

    pe: Tensor

    def __init__(self, width: int, length: int) -> None:
        super().__init__()
        self.register_buffer("pe", position_table(width, length))


def motion_module(width: int, heads: int, max_frames: int, classes: Any) -> Layer:
    attentions = nn.ModuleList(attention(width, width, heads, classes) for _ in range(2))
    for layer in attentions:
        layer.pos_encoder = Positions(width, max_frames)
    block = group(
        attention_blocks=attentions,
        norms=nn.ModuleList(classes.LayerNorm(width) for _ in range(2)),
        ff=feed_forward(width, classes),
        ff_norm=classes.LayerNorm(width),
    )
    transformer = group(
        norm=classes.GroupNorm(NORM_GROUPS, width, eps=1e-6),
        proj_in=classes.Linear(width, width),
        transformer_blocks=nn.ModuleList([block]),
        proj_out=classes.Linear(width, width),
    )
    return group(temporal_transformer=transformer)


class MotionNetwork(nn.Module):
    """`classes` supplies Linear, LayerNorm and GroupNorm: `torch.nn`, or a host's offloadable layers."""

    def __init__(
        self, sizes: Architecture, middle: bool = False, max_frames: int = MAX_FRAMES, classes: Any = nn
    ) -> None:
        super().__init__()

        def stage(width: int, count: int) -> Layer:
            modules = (motion_module(width, sizes.heads, max_frames, classes) for _ in range(count))
            return group(motion_modules=nn.ModuleList(modules))

        self.max_frames = max_frames
        self.down_blocks = nn.ModuleList(stage(width, sizes.blocks_per_level) for width in sizes.widths)
        self.mid_block = stage(sizes.widths[-1], int(middle))  # only AnimateDiff v2 has one
        self.up_blocks = nn.ModuleList(stage(width, sizes.blocks_per_level + 1) for width in sizes.widths[::-1])

    @classmethod
    def shaped_for(cls, tensors: Mapping[str, Tensor], sizes: Architecture, classes: Any = nn) -> "MotionNetwork":
        """A network, not yet loaded, with the middle module and position table that a file's tensors have."""
        max_frames = next(tensor.shape[1] for name, tensor in tensors.items() if name.endswith(".pe"))
        return cls(sizes, any(name.startswith("mid_block") for name in tensors), max_frames, classes)

    def sites(self, unet: Layer) -> dict[nn.Module, Layer]:
        """For each UNet layer that a motion module follows, that module."""
        blocks = [block for block in (*unet.input_blocks, *unet.output_blocks) if hasattr(block[0], "in_layers")]
        layers = [block[1] if len(block) > 1 and hasattr(block[1], "proj_in") else block[0] for block in blocks]
        modules = modules_of([*self.down_blocks, *self.up_blocks])
        if len(layers) != len(modules):
            raise MagicTimeError(f"The motion module has {len(modules)} parts, but this model needs {len(layers)}.")
        return dict(zip([*layers, unet.middle_block[1]], modules + modules_of([self.mid_block])))


def modules_of(stages: Iterable[Layer]) -> list[Layer]:
    return [module.temporal_transformer for stage in stages for module in stage.motion_modules]
