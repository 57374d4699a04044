"""decord as an optional reader. It can be silently wrong, so it is checked against PyAV on every file."""

from collections.abc import Iterator

import numpy as np

from ..errors import MagicTimeError
from .clips import Clip, Size
from .decode import video_frames
from .pictures import fit_frame
from .timeline import read_timeline

TOLERANCE = 3  # mean difference in levels; the two readers' rounding stays under it


def decord_frames(clip: Clip, numbers: np.ndarray, size: Size) -> Iterator[np.ndarray]:
    try:
        import decord
    except ImportError as error:
        raise MagicTimeError("The decord reader needs decord. Run `pip install decord`, or use pyav.") from error

    def refusal(cause: str) -> MagicTimeError:
        return MagicTimeError(f"decord cannot be trusted with {clip.path}: {cause}. Use the pyav reader.")

    info = read_timeline(clip.path).info
    left, top, right, bottom = clip.crop or (0, 0, info.width, info.height)
    try:
        video = decord.VideoReader(str(clip.path.absolute()))
        if len(video) != info.frames:
            raise refusal(f"it counts {len(video)} frames where {info.frames} decode")
        checked = np.unique([*numbers[:1], *numbers[-1:]])
        by_pyav = video_frames(Clip(clip.path), checked, (info.width, info.height), False)
        for number, (expected, _) in zip(checked, by_pyav):
            frame = video[int(number)].asnumpy()
            if frame.shape != expected.shape or np.abs(frame.astype(np.int16) - expected).mean() > TOLERANCE:
                raise refusal(f"its frame {number} differs from PyAV's in shape, colour or content")
        for number in numbers:
            yield fit_frame(video[int(number)].asnumpy()[top:bottom, left:right], *size)
    except (decord.DECORDError, RuntimeError) as error:
        raise refusal("it fails to decode the file") from error
