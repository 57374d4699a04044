"""What a clip is, and how to find clips on disk."""

import logging
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import MagicTimeError

VIDEO_SUFFIXES = frozenset(
    {".3gp", ".avi", ".flv", ".gif", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv"}
    | {".ts", ".webm", ".wmv"}
)
PHOTO_SUFFIXES = frozenset({".avif", ".bmp", ".heic", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})
NOMINAL_FPS = 24  # for photos, which have no frame rate
MAX_FRAMES = 2_000_000
MAX_VIDEO_PIXELS = 8192 * 8192

Size = tuple[int, int]  # width, height
Box = tuple[int, int, int, int]  # left, top, right, bottom, as in Pillow

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Clip:
    """Frames `start` up to `stop` of a video file or a folder of numbered photos, cropped in displayed pixels."""

    path: Path
    start: int = 0
    stop: int | None = None
    crop: Box | None = None

    def __str__(self) -> str:
        whole = self.start == 0 and self.stop is None
        return str(self.path) if whole else f"{self.path}[{self.start}:{self.stop or ''}]"

    def files(self) -> list[Path]:
        return list_photos(self.path) if self.path.is_dir() else [self.path]


@dataclass(frozen=True, eq=False)
class ClipInfo:
    """The size a player shows, and the time in seconds at which each frame appears, starting from 0."""

    width: int
    height: int
    times: np.ndarray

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


def natural_order(path: Path) -> list[str | int]:
    """A sorting key that puts 2.jpg before 10.jpg."""
    parts = re.split(r"(\d+)", path.name.casefold())
    return [int(part) if position % 2 else part for position, part in enumerate(parts)]


def list_photos(folder: Path) -> list[Path]:
    """The numbered photos in a folder, in order."""
    return [path for path in _visible(folder, (file.name for file in folder.iterdir())) if _is_numbered_photo(path)]


def find_clips(source: Path) -> list[Clip]:
    """The file itself, or every video and every folder of numbered photos under a folder, in natural order.

    Pictures that lie beside videos are their thumbnails, not a clip.
    """
    if not source.exists():
        raise MagicTimeError(f"{source} does not exist.")
    if not source.is_dir():
        return [Clip(source)]
    clips, seen = [], set()
    for name, subfolders, names in os.walk(source, onerror=_unlisted, followlinks=True):
        folder = Path(name)
        seen.add(folder.resolve())
        subfolders[:] = [path.name for path in _visible(folder, subfolders) if path.resolve() not in seen]
        files = _visible(folder, names)
        videos = [Clip(path) for path in files if path.suffix.lower() in VIDEO_SUFFIXES]
        clips += videos or ([Clip(folder)] if sum(map(_is_numbered_photo, files)) > 1 else [])
    return clips


def _unlisted(error: OSError) -> None:
    """No cause to stop, as memory cards and disks have system folders that nobody may read."""
    log.warning("Any clips in %s are left out: %s.", error.filename, error.strerror)


def _visible(folder: Path, names: Iterable[str]) -> list[Path]:
    return sorted((folder / name for name in sorted(names) if not name.startswith(".")), key=natural_order)


def _is_numbered_photo(path: Path) -> bool:
    return path.suffix.lower() in PHOTO_SUFFIXES and any(map(str.isdecimal, path.stem))
