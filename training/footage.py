"""What the trainer needs from its footage, be it video files or pictures drawn on demand."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from einops import rearrange
from torch import Tensor

from magictime_core.backbones.base import Images
from magictime_core.backbones.local import LocalBackbone
from magictime_core.video.analysis import Analysis


@dataclass(frozen=True)
class Clip:
    name: str
    caption: str
    frames: int
    size: tuple[int, int]  # the width and height that it trains at; clips of one size share batches
    timelapse: bool = True
    cuts: tuple[int, ...] = ()
    title: str = ""
    frame_captions: Sequence[str] = ()  # one for each frame, where a still has a caption of its own
    stamp: str = ""  # changes whenever the pictures do
    selection: str = ""  # changes with the range, the crop or the files, but not with their dates
    times: np.ndarray | None = field(default=None, repr=False, compare=False)  # of each frame, if the rate may vary
    analysis: Analysis | None = field(default=None, repr=False, compare=False)  # of a time-lapse, for "change"
    weight: float = 1.0  # how often it is drawn, beside other clips of its kind
    mirror: bool = False  # whether half of its samples are flipped from left to right


class View(NamedTuple):
    """Some frames of a clip, which are encoded together: a keyframe, a window, or some from all of it."""

    clip: int
    frames: tuple[int, ...]
    mirrored: bool = False


class Footage(Protocol):
    @property
    def clips(self) -> Sequence[Clip]: ...

    def prepare(self, backbone: LocalBackbone, views: Sequence[View]) -> None:
        """Encode ahead of training. These are all the views that will be asked for, and the VAE is unloaded next."""

    def latents(self, views: Sequence[View]) -> Tensor:
        """[views, channels, frames, height, width] on any device, for views of one shape. Called from a thread."""

    def images(self, views: Sequence[View]) -> Images:
        """The backbone's `training_images` of those views, joined. Asked only for a model that needs pictures."""


class FrameByFrame:
    """Where each frame has a latent of its own, any view is put together from stills that are encoded once."""

    def __init__(self, footage: Footage) -> None:
        self.footage, self.clips, self.images = footage, footage.clips, footage.images

    def prepare(self, backbone: LocalBackbone, views: Sequence[View]) -> None:
        self.footage.prepare(backbone, list(dict.fromkeys(stills_of(views))))

    def latents(self, views: Sequence[View]) -> Tensor:
        return rearrange(self.footage.latents(stills_of(views)), "(view f) c 1 h w -> view c f h w", view=len(views))


def stills_of(views: Sequence[View]) -> list[View]:
    return [view._replace(frames=(frame,)) for view in views for frame in view.frames]
