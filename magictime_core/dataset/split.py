"""From a video to its shots, in one pass over its frames."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from ..errors import MagicTimeError
from ..hashing import digest
from ..video.clips import Box, Clip, ClipInfo
from ..video.cuts import THUMBNAIL, Scan
from ..video.extract import Cascade
from ..video.pictures import fit_frame
from ..video.read import probe, read_frames, size_within
from .location import without_paths
from .previews import STRIP_FRAMES, Preview, film_strip
from .screening import exact_crop, find_bars, fingerprint, is_blank, is_frozen
from .store import Store, clip_key

MAX_HELD = 2048  # thumbnails of one video, however long it is
MAX_SAMPLES = 32  # thumbnails by which one shot is judged
NEARBY_CUTS = 20  # on each side of a shot, for its preview


class Shot(BaseModel):
    start: int
    stop: int
    crop: Box | None
    width: int
    height: int
    fault: str  # "blank", "frozen" or nothing
    fingerprint: str

    def of(self, path: Path) -> Clip:
        return Clip(path, self.start, self.stop, self.crop)


class Split(BaseModel):
    shots: list[Shot] = []
    failure: str = ""


def split(path: Path, cascade: Cascade, store: Store, retry_failed: bool = False) -> Split:
    """The video's shots, or why it cannot be read. Either outcome is kept for as long as the file stays the same."""
    try:
        key = digest(clip_key(Clip(path)), astuple(cascade))
    except OSError as error:
        return Split(failure=f"{path}: {error.strerror}.")
    found = store.load(Split, key)
    if found and not (found.failure and retry_failed):
        return found
    cascade.scan([])  # a model that fails to load is no fault of this video
    try:
        shots = _read_shots(path, cascade)
    except (MagicTimeError, OSError) as error:
        found = Split(failure=without_paths(str(error), path.parent))
    else:
        found = Split(shots=[shot for shot, _ in shots])
        for shot, preview in shots:
            store.save(clip_key(shot.of(path)), preview)
    store.save(key, found)
    return found


def _read_shots(path: Path, cascade: Cascade) -> list[tuple[Shot, Preview]]:
    info = probe(Clip(path))
    size, stride = size_within(info, THUMBNAIL), math.ceil(info.frames / MAX_HELD)
    held: dict[int, np.ndarray] = {}

    def frames() -> Iterator[np.ndarray]:
        for number, frame in enumerate(cascade.frames(Clip(path))):
            if number % stride == 0:
                held[number] = frame if frame.shape[1::-1] == size else fit_frame(frame, *size)
            yield frame

    def samples(shot: range) -> np.ndarray:
        numbers = _spread([number for number in shot if number in held], MAX_SAMPLES)
        if len(numbers) < min(len(shot), STRIP_FRAMES):  # a short shot in a long video falls between those held
            return read_frames(Clip(path), _spread(list(shot), MAX_SAMPLES), size)
        return np.stack([held[number] for number in numbers])

    scan = cascade.scan(frames())
    return [_examine(path, info, scan, shot, samples(shot)) for shot in scan.shots()]


def _examine(path: Path, info: ClipInfo, scan: Scan, frames: range, samples: np.ndarray) -> tuple[Shot, Preview]:
    crop = _crop(path, frames.start, samples)
    left, top, right, bottom = crop or (0, 0, info.width, info.height)
    bars = left / info.width, top / info.height
    rows, columns = samples.shape[1:3]
    across, down = (min(math.ceil(bar * side), (side - 1) // 2) for bar, side in zip(bars, (columns, rows)))
    inside = samples[:, down : rows - down, across : columns - across]
    width, height = right - left, bottom - top
    shot = Shot(
        start=frames.start,
        stop=frames.stop,
        crop=crop,
        width=width,
        height=height,
        fault="blank" if is_blank(inside) else "frozen" if is_frozen(inside) else "",
        fingerprint=fingerprint(samples, bars),
    )
    here = bisect_left(scan.cuts, frames.start)
    return shot, Preview(
        strip=film_strip(inside),
        width=width,
        height=height,
        frames=len(frames),
        seconds=info.times[frames[-1]] - info.times[frames[0]] + 1 / info.fps,
        source_frames=info.frames,
        cuts=scan.cuts[max(0, here - NEARBY_CUTS) : here + NEARBY_CUTS],
    )


def _crop(path: Path, number: int, samples: np.ndarray) -> Box | None:
    if not any(bars := find_bars(samples)):
        return None
    left, top, right, bottom = crop = exact_crop(read_frames(Clip(path), [number])[0], bars, samples.shape[1:3])
    return crop if (left or top) and left < right and top < bottom else None


def _spread(numbers: list[int], count: int) -> list[int]:
    positions = np.linspace(0, len(numbers) - 1, min(count, len(numbers))).round().astype(int)
    return [numbers[position] for position in positions]
