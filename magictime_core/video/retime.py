"""Any number of frames from a few, by motion-compensated interpolation (the paper's appendix A.8)."""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch

from ..util.threads import ahead, frame_threads
from .flow import Passage

Moment = tuple[np.ndarray, Passage | None, float]  # an original frame, the way to the next, and how far along it


def retime(frames: Iterable[np.ndarray], length: int, count: int) -> Iterator[np.ndarray]:
    """Turn `length` uint8 RGB frames into `count`, which is 2 or more, as they come.

    A frame that falls on an original is that original exactly, and the first and last always do.
    """
    return ahead(_draw, _moments(frames, length, count), frame_threads())


def _moments(frames: Iterable[np.ndarray], length: int, count: int) -> Iterator[Moment]:
    origins, parts = np.divmod(np.arange(count) * (length - 1), count - 1)
    bounds = np.searchsorted(origins, range(length + 1))
    pairs: Iterable[tuple[Any, Any]] = pairwise(chain(frames, [None]))  # no moment lies past the last frame
    for (frame, following), (start, stop) in zip(pairs, pairwise(bounds)):
        shares = parts[start:stop] / (count - 1)
        passage = Passage(_picture(frame), _picture(following)) if shares.any() else None
        yield from ((frame, passage, share) for share in shares.tolist())


def _picture(frame: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(frame.transpose(2, 0, 1).astype(np.float32, order="C"))[None]


def _draw(moment: Moment) -> np.ndarray:
    frame, passage, share = moment
    if passage is None or share == 0:
        return frame
    return passage.at(share)[0].round_().clamp_(0, 255).byte().permute(1, 2, 0).contiguous().numpy()
