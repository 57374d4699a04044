"""The options of `magictime generate` that direct a video. They are checked before any model is loaded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import MagicTimeError
from ..video.choice import even_frames
from ..video.clips import MAX_FRAMES, Clip
from ..video.pictures import picture_size, read_picture
from ..video.read import probe, read_frames

SMOOTH_FPS = 24.0


@dataclass(frozen=True)
class Direction:
    start_image: Path | None
    end_image: Path | None
    then: Sequence[str]
    restyle: Path | None
    restyle_strength: float | None
    seconds: float | None
    fps: float | None
    best_of: int

    def frame_rate(self, native: float) -> float:
        if self.fps is not None:
            return self.fps
        return native if self.seconds is None else SMOOTH_FPS

    def frame_count(self) -> int | None:
        """How many frames to deliver, if not those that are generated."""
        if self.seconds is None:
            return None
        fps = self.frame_rate(SMOOTH_FPS)
        count = round(self.seconds * fps) if math.isfinite(self.seconds * fps) else 0
        if not 2 <= count <= MAX_FRAMES:
            raise MagicTimeError(f"--seconds {self.seconds:g} at --fps {fps:g} must make 2 to {MAX_FRAMES:,} frames.")
        return count

    def check(self) -> None:
        self.frame_count()
        if self.restyle and self.then:
            raise MagicTimeError("Footage is restyled as one clip. Give either --restyle or --then.")
        if self.restyle_strength is not None and not self.restyle:
            raise MagicTimeError("--restyle-strength needs a time-lapse to redraw. Give one with --restyle.")
        if self.restyle:
            probe(Clip(self.restyle))
        for path in filter(None, (self.start_image, self.end_image)):
            picture_size(path)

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
        given = {name: value for name, value in vars(self).items() if value and name != "best_of"}
        return {name: value.name if isinstance(value, Path) else value for name, value in given.items()}
