"""Any number of frames from a few, by FFmpeg's motion-compensated interpolation (the paper's appendix A.8)."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fractions import Fraction
from itertools import chain, islice, repeat

import av
import numpy as np

from .filters import FilterChain

# Two searches for motion, averaged: they agree on real motion, and their mistakes differ.
SEARCHES = ("me_mode=bidir:mb_size=8:search_param=8", "me_mode=bilat:mb_size=16:search_param=32")
# FFmpeg moves blocks by whole pixels. Smaller frames are enlarged to about this size, which makes its steps finer.
WORKING_SIDE = 384
# FFmpeg holds all the frames between two originals at once. Past this many, frames are shown more than once.
MAX_STEPS = 32
MIN_SIDE = 32  # two of the larger blocks
GREEN_FIRST = [1, 0, 2]  # motion is sought in the first plane; passing RGB off as YUV spares two lossy conversions


def retime(frames: Iterable[np.ndarray], length: int, count: int) -> Iterator[np.ndarray]:
    """Turn `length` uint8 RGB frames into `count`, which is 2 or more, as they come.

    A frame that falls on an original is that original exactly, and the first and last always do.
    """
    if count == length:
        return iter(frames)
    made = min(count, MAX_STEPS * (length - 1) + 1)
    frames = _interpolate(iter(frames), length, made) if length > 1 else frames
    showings = np.bincount(np.linspace(0, made - 1, count).round().astype(int))
    return chain.from_iterable(map(repeat, frames, showings))


def _interpolate(frames: Iterator[np.ndarray], length: int, count: int) -> Iterator[np.ndarray]:
    rate = Fraction(count - 1, length - 1)
    originals: dict[Fraction, np.ndarray] = {}

    def remembered() -> Iterator[np.ndarray]:
        for number, frame in enumerate(frames):
            if (number * rate).denominator == 1:
                originals[number * rate] = frame
            yield frame
        yield from (frame, frame)  # the filter stays two frames behind its input

    for number, frame in enumerate(islice(_between(remembered(), rate), count)):
        yield originals.pop(Fraction(number), frame)


def _between(frames: Iterator[np.ndarray], rate: Fraction) -> Iterator[np.ndarray]:
    """`rate` frames for each one that comes in."""
    first = next(frames)
    graphs = [FilterChain(_picture(first, 0), _filters(first, rate, search)) for search in SEARCHES]
    with ThreadPoolExecutor(len(graphs)) as threads:
        for number, frame in enumerate(chain([first], frames)):
            for one, other in zip(*threads.map(_step, graphs, repeat(frame), repeat(number)), strict=True):
                mean = (one.astype(np.uint16) + other + 1) // 2
                yield mean[GREEN_FIRST].transpose(1, 2, 0).astype(np.uint8, order="C")


def _filters(frame: np.ndarray, rate: Fraction, search: str) -> list[str]:
    height, width = frame.shape[:2]
    zoom = max(1, min(4, round(WORKING_SIDE / max(height, width))), -(-MIN_SIDE // min(height, width)))
    return [
        f"scale={width * zoom}:{height * zoom}:flags=neighbor+accurate_rnd",  # with "area" below, loses nothing
        f"minterpolate=fps={rate}:scd=none:{search}",
        f"scale={width}:{height}:flags=area+accurate_rnd",
        "format=yuv444p",
    ]


def _picture(frame: np.ndarray, number: int) -> av.VideoFrame:
    picture = av.VideoFrame.from_ndarray(np.ascontiguousarray(frame.transpose(2, 0, 1)[GREEN_FIRST]), format="yuv444p")
    picture.pts = number
    return picture


def _step(graph: FilterChain, frame: np.ndarray, number: int) -> list[np.ndarray]:
    """The frames that are ready once this one has gone in."""
    graph.push(_picture(frame, number))
    ready = []
    with suppress(BlockingIOError):
        while True:
            ready.append(graph.pull().to_ndarray())
    return ready
