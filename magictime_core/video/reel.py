"""From a clip's own frames to a film of any length, pace and size. Generating, `retime` and the nodes all end here."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image, ImageChops, ImageFilter

from ..util.threads import ahead, frame_threads
from .clips import Size
from .pace import paced, path_lengths
from .pictures import middle_of, shares_shown
from .retime import resample
from .spool import Spool

FEATHER = 0.004  # of the picture's longer side
FRAMES_TO_LAND = 8  # with so many of the film's frames to each fixed moment, moving it onto one does not show


class Frames(Protocol):
    """uint8 RGB frames of one size, which can be read more than once."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[np.ndarray]: ...


class Kept(NamedTuple):
    """What stays as it was photographed. Both have the shape of the film, at any resolution."""

    picture: np.ndarray
    mask: np.ndarray  # bytes, of which 255 keeps the picture


@dataclass(frozen=True, eq=False)
class Reel:
    """Frames that show a change from progress 0 to 1, and what is known of how to show them."""

    frames: Frames
    size: Size  # of the film. The frames are scaled to cover it, and cropped in the centre.
    moments: Mapping[float, float] = field(default_factory=dict)  # the progress at some places, such as keyframes
    progress: np.ndarray | None = None  # of every frame, where the extractor has measured it
    kept: Kept | None = None

    @cached_property
    def lengths(self) -> np.ndarray:
        return path_lengths(self.frames) if self.progress is None else self.progress

    def places(self, wanted: np.ndarray) -> np.ndarray:
        """Where among the frames each progress lies."""
        moments = self.moments
        if len(wanted) >= FRAMES_TO_LAND * (len(moments) + 1):
            landed = {place: float(wanted[np.abs(wanted - moment).argmin()]) for place, moment in moments.items()}
            near = all(abs(landed[place] - moment) < 1 / len(wanted) for place, moment in moments.items())
            moments = landed if near and len({0, 1, *landed.values()}) == len({0, 1, *moments.values()}) else moments
        return paced(self.lengths, moments, wanted)

    def progress_of_frames(self) -> np.ndarray:
        fine = np.linspace(0, 1, 4097)
        known = {place: moment for place, moment in self.moments.items() if place == int(place)}
        found = np.interp(range(len(self.frames)), paced(self.lengths, self.moments, fine), fine)
        return np.array([known.get(number, each) for number, each in enumerate(found)])

    def resampled(self, wanted: np.ndarray) -> "Reel":
        """The frames of that film as a reel, which keeps their timing."""
        return replace(self, frames=Spool(resample(self.frames, self.places(wanted))), progress=None).as_timed()

    def as_timed(self) -> "Reel":
        """The same, with each frame held to its own moment, and so not evened out."""
        return replace(self, moments=dict(enumerate(np.linspace(0, 1, len(self.frames)).tolist())))

    def film(self, wanted: np.ndarray | None = None, size: Size | None = None) -> Iterator[np.ndarray]:
        """A frame for each `wanted` progress, or else the reel's own. Each is made when it is asked for."""
        frames = self.frames if wanted is None else resample(self.frames, self.places(wanted))
        return ahead(self.finisher(size or self.size), frames, frame_threads())

    def finisher(self, size: Size) -> Callable[[np.ndarray], np.ndarray]:
        shares, kept = shares_shown(size, self.size), None
        if self.kept:
            picture, mask = self.kept
            kept = middle_of(picture, shares, size), feathered(middle_of(mask, shares, size, smooth=True))

        def finish(frame: np.ndarray) -> np.ndarray:
            image = middle_of(frame, shares * shares_shown(self.size, (frame.shape[1], frame.shape[0])), size)
            return np.array(Image.composite(kept[0], image, kept[1]) if kept else image)

        return finish


def feathered(mask: Image.Image) -> Image.Image:
    """A soft edge, outside what is kept."""
    whole = mask.point(lambda level: 255 * (level == 255))
    soft = whole.filter(ImageFilter.GaussianBlur(FEATHER * max(mask.size)))
    return ImageChops.lighter(mask, ImageChops.add(soft, soft))
