"""Which frames of a clip to learn from: at equal steps of change, or by the paper's eq. 10."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import numpy as np

from ..errors import MagicTimeError

Strategy = Literal["uniform", "window"]

MAX_CUTS = 3  # the paper's δ
PROBABILITY = 0.9  # the paper's P
STRIDE = 4
MAX_COUNT = 10_000
LEAST_STEP = 0.4  # of an even step: with less between them, frames would differ by noise alone


def likelier_strategy(cut_count: int, max_cuts: int = MAX_CUTS) -> Strategy:
    return "uniform" if cut_count <= max_cuts else "window"


def draw_strategy(
    cut_count: int,
    rng: np.random.Generator,
    timelapse: bool = True,
    probability: float = PROBABILITY,
    max_cuts: int = MAX_CUTS,
) -> Strategy:
    """Eq. 10 for a time-lapse. An ordinary clip always takes a window."""
    if not timelapse:
        return "window"
    likelier = likelier_strategy(cut_count, max_cuts)
    other: Strategy = "window" if likelier == "uniform" else "uniform"
    return likelier if rng.random() < probability else other


def choose_frames(
    times: np.ndarray,
    count: int,
    strategy: Strategy,
    rng: np.random.Generator,
    cuts: Sequence[int] = (),
    stride: int = STRIDE,
) -> list[int]:
    """`count` frame numbers in order, given each frame's time. Frames repeat only if the clip has too few."""
    check_count(count)
    if strategy == "uniform" or len(times) <= count:
        return even_frames(times, count)
    return window_frames(len(times), count, rng, cuts, stride)


def check_count(count: int) -> None:
    if not 1 <= count <= MAX_COUNT:
        raise MagicTimeError(f"The number of frames to choose must be from 1 to {MAX_COUNT:,}, not {count}.")


def even_frames(times: np.ndarray, count: int) -> list[int]:
    """Frames evenly spaced in time, from the first to the last."""
    numbers = np.arange(len(times))
    if len(times) <= count or _is_steady(times):
        return np.linspace(0, numbers[-1], count).round().astype(int).tolist()
    nearest = np.interp(np.linspace(times[0], times[-1], count), times, numbers).round().astype(int)
    nearest[0] = 0
    return distinct(nearest, len(times))


def progress_frames(progress: np.ndarray, count: int, doubts: np.ndarray) -> list[int]:
    """Frames at equal steps of rising `progress`. One with a doubt of 1 counts as half a step further off.

    A leap, as over a night, counts as one step. Else several frames would crowd at its edges.
    """
    if len(progress) <= count or count == 1:
        return even_frames(np.arange(len(progress)), count)
    rises = np.diff(progress) + 1e-6
    for _ in range(8):
        rises = rises.clip(max=max(rises.sum() / (count - 1), LEAST_STEP / count))
    steps = np.append(0, rises.cumsum()) * (count - 1) / rises.sum()
    return distinct(np.array([np.argmin(np.abs(steps - step) + doubts / 2) for step in range(count)]), len(progress))


def distinct(frames: np.ndarray, length: int) -> list[int]:
    """One frame may be the nearest to several targets. Push its repeats on to its neighbours."""
    rank = np.arange(len(frames))
    return (np.maximum.accumulate(frames - rank).clip(max=length - len(frames)) + rank).tolist()


def window_frames(
    length: int, count: int, rng: np.random.Generator, cuts: Sequence[int] = (), stride: int = STRIDE
) -> list[int]:
    """A random run of frames, inside one shot if any has `count` frames. The stride shrinks until the run fits."""
    edges = [0, *cuts, length]
    shots = [range(start, stop) for start, stop in pairwise(edges) if stop - start >= count] or [range(length)]
    stride = max(1, min(stride, (max(map(len, shots)) - 1) // max(count - 1, 1)))
    span = (count - 1) * stride
    start = int(rng.choice(np.concatenate([np.arange(shot.start, shot.stop - span) for shot in shots])))
    return list(range(start, start + span + 1, stride))


def _is_steady(times: np.ndarray) -> bool:
    """Whether no frame is half a frame off a constant rate. Containers round their timestamps."""
    steady, period = np.linspace(times[0], times[-1], len(times), retstep=True)
    return bool(np.abs(times - steady).max() <= period / 2)
