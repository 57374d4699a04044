"""Reading clips as uint8 RGB frames. Frame numbers count from the clip's start.

PyAV is imported only for video files, so folders of photos can be read without it.
"""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from ..errors import MagicTimeError
from .clips import NOMINAL_FPS, Clip, ClipInfo, Size, list_photos
from .pictures import picture_size, read_picture

Reader = Literal["pyav", "decord"]


def probe(clip: Clip) -> ClipInfo:
    """The frames that really decode, whatever the header claims, and their displayed size."""
    whole = _probe_whole(clip)
    times = whole.times[clip.start : clip.stop]
    if clip.start < 0 or not len(times) or not 0 <= (clip.stop or 0) <= whole.frames:
        raise MagicTimeError(f"{clip} is not a range of frames in this clip, which has {whole.frames}.")
    left, top, right, bottom = clip.crop or (0, 0, whole.width, whole.height)
    if not (0 <= left < right <= whole.width and 0 <= top < bottom <= whole.height):
        raise MagicTimeError(f"{clip}: the crop {clip.crop} is not inside its {whole.width}x{whole.height} frames.")
    return ClipInfo(right - left, bottom - top, times - times[0])


def stream_frames(
    clip: Clip,
    size: Size | None = None,
    indices: Sequence[int] | None = None,
    reader: Reader = "pyav",
    rough: bool = False,
) -> Iterator[np.ndarray]:
    """Every frame, or those at rising `indices`, one at a time, covering `size` and cropped in the centre.

    `rough` trades the last few levels of accuracy for speed. It is meant for thumbnails.
    """
    info = probe(clip)
    size = size or (info.width, info.height)
    numbers = np.arange(info.frames) if indices is None else np.asarray(indices, int)
    if len(numbers) and (numbers[0] < 0 or numbers[-1] >= info.frames or (np.diff(numbers) < 0).any()):
        raise MagicTimeError(f"{clip} has frames 0 to {info.frames - 1}; ask for some of those, in order.")
    numbers = numbers + clip.start
    if clip.path.is_dir():
        photos = list_photos(clip.path)
        return (read_picture(photos[number], *size, clip.crop) for number in numbers)
    if reader == "decord":
        from .decord_reader import decord_frames

        return decord_frames(clip, numbers, size)
    from .decode import video_frames

    return video_frames(clip, numbers, size, rough)


def read_frames(clip: Clip, indices: Sequence[int], size: Size | None = None, reader: Reader = "pyav") -> np.ndarray:
    """The frames at `indices`, which may repeat and come in any order, as [frames, height, width, 3]."""
    distinct, order = np.unique(indices, return_inverse=True)
    return np.stack(list(stream_frames(clip, size, distinct.tolist(), reader)))[order]


def size_within(info: ClipInfo, longest: int) -> Size:
    """The clip's own shape, shrunk until neither side exceeds `longest`."""
    scale = min(1, longest / max(info.width, info.height))
    return max(1, round(info.width * scale)), max(1, round(info.height * scale))


def _probe_whole(clip: Clip) -> ClipInfo:
    if not clip.path.is_dir():
        from .timeline import read_timeline

        return read_timeline(clip.path).info
    photos = list_photos(clip.path)
    if not photos:
        raise MagicTimeError(f"{clip.path} holds no numbered photos, such as 001.jpg. Name a video or such a folder.")
    return ClipInfo(*picture_size(photos[0]), np.arange(len(photos)) / NOMINAL_FPS)
