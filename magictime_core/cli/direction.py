"""The options of `magictime generate` that direct a video."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import MagicTimeError
from ..video.choice import even_frames
from ..video.clips import Clip
from ..video.pictures import picture_size, read_picture
from ..video.read import probe, read_frames
from ..video.write import SMOOTH_FPS, frame_count

MAX_CHAPTERS = 100


@dataclass
class Direction:
    """Checked as it is made, which is before any model is loaded."""

    start_image: Path | None
    end_image: Path | None
    then: Sequence[str]
    restyle: Path | None
    restyle_strength: float | None
    seconds: float | None
    fps: float | None  # None leaves it to the model

    def __post_init__(self) -> None:
        if self.seconds is not None and self.fps is None:
            self.fps = SMOOTH_FPS
        self.frame_count()
        if len(self.then) >= MAX_CHAPTERS:
            raise MagicTimeError(f"A video may have {MAX_CHAPTERS} chapters; this one has {len(self.then) + 1:,}.")
        if self.restyle and self.then:
            raise MagicTimeError("Footage is restyled as one clip. Give either --restyle or --then.")
        if self.restyle_strength is not None and not self.restyle:
            raise MagicTimeError("--restyle-strength needs a time-lapse to redraw. Give one with --restyle.")
        if self.restyle:
            probe(Clip(self.restyle))
        for path in filter(None, (self.start_image, self.end_image)):
            picture_size(path)

    def frame_count(self) -> int | None:
        """How many frames to deliver, if not those that are generated."""
        return None if self.seconds is None or self.fps is None else frame_count(self.seconds, self.fps)

    def inputs(self, frames: int, width: int, height: int) -> dict[str, Any]:
        """The fields of a request that come from files."""
        paths = {"start_image": self.start_image, "end_image": self.end_image}
        fields: dict[str, Any] = {name: read_picture(path, width, height) for name, path in paths.items() if path}
        if self.restyle:
            clip = Clip(self.restyle)
            fields["footage"] = read_frames(clip, even_frames(probe(clip).times, frames), (width, height))
        if self.restyle_strength is not None:
            fields["strength"] = self.restyle_strength
        return fields

    def settings(self) -> dict[str, Any]:
        """What to record with the video. Files go by name alone."""
        return {name: value.name if isinstance(value, Path) else value for name, value in vars(self).items() if value}
