"""What a clip is, and which files it is made of."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Literal

import numpy as np

VIDEO_SUFFIXES = frozenset(
    {".3g2", ".3gp", ".apng", ".asf", ".avi", ".divx", ".dv", ".f4v", ".flv", ".gif", ".m4v", ".mkv", ".mov", ".mp4"}
    | {".m2t", ".m2ts", ".mod", ".mpeg", ".mpg", ".mts", ".mxf", ".nut", ".ogv", ".qt", ".tod", ".ts", ".vob", ".webm"}
    | {".264", ".265", ".h264", ".h265", ".hevc", ".ivf", ".m2v", ".mjpeg", ".mjpg", ".wmv", ".y4m"}
)
# Of a photo that was saved in several formats, the first in this order is read.
PHOTO_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".tif", ".tiff", ".bmp", ".avif", ".heic", ".heif", ".hif")
# Cameras that split a long recording and say so in the names: the first file, and the name of the nth after it.
CHAPTER_NAMES: dict[str, Callable[[str, int], str]] = {
    r"GOPR\d{4}": lambda first, n: f"{first[0]}{first[2]}{n:02}{first[4:]}",  # GOPR0042, GP010042
    r"G[HX]01\d{4}": lambda first, n: f"{first[:2]}{n + 1:02}{first[4:]}",  # GX010042, GX020042
    r"DJI_\d{4}_001": lambda first, n: f"{first[:-3]}{n + 1:03}",
    r"VTS_\d\d_1": lambda first, n: f"{first[:-1]}{n + 1}",  # DVD
}
WRITTEN_SUFFIXES = ".mp4", ".mov", ".webm", ".gif"
NOMINAL_FPS = 24  # for photos, which have no frame rate
MAX_FRAMES = 2_000_000
MAX_VIDEO_PIXELS = 8192 * 8192

Quality = Literal["small", "standard", "best"]
Size = tuple[int, int]  # width, height
Box = tuple[int, int, int, int]  # left, top, right, bottom, as in Pillow
OnDamage = Callable[[int, str], None]  # is told the number of a frame that cannot be read, and why


@dataclass(frozen=True)
class Clip:
    """Frames `start` up to `stop` of a video or a folder of photos, cropped in displayed pixels."""

    path: Path
    start: int = 0
    stop: int | None = None
    crop: Box | None = None

    def __str__(self) -> str:
        whole = self.start == 0 and self.stop is None
        return str(self.path) if whole else f"{self.path}[{self.start}:{self.stop or ''}]"

    def files(self) -> list[Path]:
        """In the order of shooting: the photos of this range, or a video's chapter files."""
        from .photos import read_folder  # which builds on this module

        return (
            list(read_folder(self.path).photos[self.start : self.stop]) if self.path.is_dir() else chapters(self.path)
        )


@dataclass(frozen=True, eq=False)
class ClipInfo:
    """The size a player shows, and the time in seconds at which each frame appears, starting from 0.

    `warnings` are sentences on the whole recording, such as that its file is cut short. They hold no paths.
    """

    width: int
    height: int
    times: np.ndarray
    warnings: tuple[str, ...] = ()

    @property
    def frames(self) -> int:
        return len(self.times)

    @property
    def fps(self) -> float:
        """The mean frame rate."""
        return (self.frames - 1) / float(self.times[-1]) if self.times[-1] > 0 else NOMINAL_FPS

    @property
    def seconds(self) -> float:
        return self.frames / self.fps


@dataclass(frozen=True)
class LeftOut:
    """A file or folder that is in no clip. A `sidecar` only accompanies footage, so nobody will miss it."""

    path: Path
    reason: str  # holds no path, as it gets shared
    sidecar: bool = False


def natural_order(path: Path) -> list[str | int]:
    """A sorting key that puts 2.jpg before 10.jpg."""
    parts = re.split(r"(\d+)", path.name.casefold())
    return [int(part) if position % 2 else part for position, part in enumerate(parts)]


def chapters(video: Path) -> list[Path]:
    """A video file and, if it is the first chapter of a recording, those that carry on from it."""
    for pattern, name in CHAPTER_NAMES.items():
        if re.fullmatch(pattern, video.stem, re.IGNORECASE):
            return [video, *takewhile(Path.is_file, (video.with_stem(name(video.stem, n)) for n in count(1)))]
    return [video]
