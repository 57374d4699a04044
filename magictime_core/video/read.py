"""Reading clips as uint8 RGB frames. Frame numbers count from the clip's start.

PyAV is imported only for video files, so folders of photos can be read without it.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Literal

import numpy as np

from ..errors import MagicTimeError
from .animations import animation_frames, animation_info
from .clips import NOMINAL_FPS, Clip, ClipInfo, OnDamage, Size, chapters
from .photos import photo_frames, read_folder

Reader = Literal["pyav", "decord"]

log = logging.getLogger(__name__)


def probe(clip: Clip) -> ClipInfo:
    """The frames that really decode, whatever the header claims, and their displayed size."""
    whole = _probe_whole(clip.path)
    times = whole.times[clip.start : clip.stop]
    if clip.start < 0 or not len(times) or not 0 <= (clip.stop or 0) <= whole.frames:
        raise MagicTimeError(f"{clip} is not a range of frames in this clip, which has {whole.frames}.")
    left, top, right, bottom = clip.crop or (0, 0, whole.width, whole.height)
    if not (0 <= left < right <= whole.width and 0 <= top < bottom <= whole.height):
        raise MagicTimeError(f"{clip}: the crop {clip.crop} is not inside its {whole.width}x{whole.height} frames.")
    return ClipInfo(right - left, bottom - top, times - times[0], whole.warnings)


def stream_frames(
    clip: Clip,
    size: Size | None = None,
    indices: Sequence[int] | None = None,
    reader: Reader = "pyav",
    rough: bool = False,
    damaged: dict[int, str] | None = None,
) -> Iterator[np.ndarray]:
    """Every frame, or those at rising `indices`, one at a time, covering `size` and cropped in the centre.

    `rough` trades the last few levels of accuracy for speed. It is meant for thumbnails.

    A damaged frame keeps its index, and a neighbour stands in for it. Before that is yielded, its index and the reason
    are put into `damaged`, or else logged.
    """

    def on_damage(number: int, reason: str) -> None:
        if damaged is None:
            log.warning("%s, so frame %d of %s is not as it was shot.", reason, number, clip.path)
        else:
            damaged[number - clip.start] = reason

    info = probe(clip)
    size = size or (info.width, info.height)
    numbers = np.arange(info.frames) if indices is None else np.asarray(indices, int)
    if len(numbers) and (numbers[0] < 0 or numbers[-1] >= info.frames or (np.diff(numbers) < 0).any()):
        raise MagicTimeError(f"{clip} has frames 0 to {info.frames - 1}; ask for some of those, in order.")
    numbers = numbers + clip.start
    if reader == "decord" and (clip.path.is_dir() or animation_info(clip.path)):
        log.warning("decord reads only video files, so Pillow reads %s.", clip.path)
    if clip.path.is_dir():
        return photo_frames(clip, numbers, size, rough, on_damage)
    if animation_info(clip.path):
        return animation_frames(clip, numbers, size, rough)
    return _chapter_frames(clip, numbers, size, reader, rough, on_damage)


def read_frames(
    clip: Clip,
    indices: Sequence[int],
    size: Size | None = None,
    reader: Reader = "pyav",
    damaged: dict[int, str] | None = None,
) -> np.ndarray:
    """The frames at `indices`, which may repeat and come in any order, as [frames, height, width, 3]."""
    distinct, order = np.unique(indices, return_inverse=True)
    return np.stack(list(stream_frames(clip, size, distinct.tolist(), reader, damaged=damaged)))[order]


def size_within(info: ClipInfo, longest: int) -> Size:
    """The clip's own shape, shrunk until neither side exceeds `longest`."""
    scale = min(1, longest / max(info.width, info.height))
    return max(1, round(info.width * scale)), max(1, round(info.height * scale))


def _probe_whole(path: Path) -> ClipInfo:
    if not path.is_dir():
        return animation_info(path) or _joined(path)[0]
    folder = read_folder(path)
    if not folder.photos:
        first = next((f" ({each.path.name}: {each.reason})" for each in folder.left_out.values()), "")
        raise MagicTimeError(f"{path} holds no numbered photos, such as 001.jpg{first}. Name a video or such a folder.")
    return ClipInfo(*folder.size, np.arange(len(folder.photos)) / NOMINAL_FPS)


def _joined(video: Path) -> tuple[ClipInfo, dict[Path, range]]:
    """A video's chapters as one recording, and the frames that each holds. A dying battery breaks the last."""
    from .timeline import read_timeline

    whole = read_timeline(video).info
    parts = {video: range(whole.frames)}
    for path in chapters(video)[1:]:
        try:
            part = read_timeline(path).info
        except MagicTimeError:
            whole = replace(whole, warnings=(*whole.warnings, _skipped_chapter(path)))
            continue
        parts[path] = range(whole.frames, whole.frames + part.frames)
        times = np.concatenate([whole.times, whole.seconds + part.times])
        whole = replace(whole, times=times, warnings=whole.warnings + part.warnings)
    return whole, parts


@lru_cache(maxsize=32)  # to warn once
def _skipped_chapter(path: Path) -> str:
    log.warning(warning := f"The chapter {path.name} cannot be read, and is left out.")
    return warning


def _chapter_frames(
    clip: Clip, numbers: np.ndarray, size: Size, reader: Reader, rough: bool, on_damage: OnDamage
) -> Iterator[np.ndarray]:
    from .decode import video_frames
    from .decord_reader import decord_frames

    for path, frames in _joined(clip.path)[1].items():
        part, own = Clip(path, crop=clip.crop), numbers[(frames.start <= numbers) & (numbers < frames.stop)]
        if len(own) and reader == "decord":
            yield from decord_frames(part, own - frames.start, size)
        elif len(own):
            for number, (frame, fault) in zip(own.tolist(), video_frames(part, own - frames.start, size, rough)):
                if fault:
                    on_damage(number, fault)
                yield frame
