"""Frames between a clip's own, by motion-compensated interpolation (the paper's appendix A.8)."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, groupby, pairwise, repeat

import numpy as np
import torch

from ..util.threads import ahead, frame_threads
from .flow import Passage, as_frame, as_picture
from .spool import Spool

Moment = tuple[np.ndarray, Passage | None, float, bool]  # a frame, the way to the next, how far along, and if slowly


def resample(frames: Iterable[np.ndarray], places: np.ndarray) -> Iterator[np.ndarray]:
    """The uint8 RGB frame at each of `places`, which are frame numbers with fractions. A whole number is an original.

    Rising places take the frames as they come. Any others need them all, and so keep them on disk.
    """
    starts = np.flatnonzero(np.diff(places, prepend=-1))  # a frame that is held is drawn once
    drawn = ahead(_draw, _moments(frames, places[starts]), frame_threads())
    return chain.from_iterable(map(repeat, drawn, np.diff(starts, append=len(places)).tolist()))


def _moments(frames: Iterable[np.ndarray], places: np.ndarray) -> Iterator[Moment]:
    gaps = [(origin, [place - origin for place in some]) for origin, some in groupby(places.tolist(), int)]
    for (_, shares), (frame, following) in zip(gaps, _pairs(frames, [origin for origin, _ in gaps])):
        passage = Passage(as_picture(frame), as_picture(following)) if any(shares) else None
        yield from ((frame, passage, share, len(shares) > 2) for share in shares)


def _pairs(frames: Iterable[np.ndarray], origins: Sequence[int]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The frame at each origin, and the one after it."""
    if list(origins) != sorted(origins):
        kept = frames if isinstance(frames, Spool) else Spool(frames)
        yield from ((kept[origin], kept[min(origin + 1, len(kept) - 1)]) for origin in origins)
        return
    wanted, past_the_end = set(origins), np.empty(0)
    yield from (pair for number, pair in enumerate(pairwise(chain(frames, [past_the_end]))) if number in wanted)


def _draw(moment: Moment) -> np.ndarray:
    frame, passage, share, slow = moment
    if passage is None or share == 0:
        return frame
    return as_frame(passage.at(share).add_(_dither(*frame.shape[:2]) if slow else 0))


@lru_cache(maxsize=1)
def _dither(height: int, width: int) -> torch.Tensor:
    """Under half a level, and the same in every frame. Without it, a slow change would tick in all pixels at once."""
    return 0.99 * (torch.rand(height, width, generator=torch.Generator().manual_seed(0)) - 0.5)
