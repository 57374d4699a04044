"""Pace: how far a clip changes between its frames, and so where in it each frame of a film lies."""

from collections.abc import Iterable, Mapping
from itertools import pairwise

import numpy as np

from .pictures import at_most, fit_frame

SIDE = 128  # of the pictures on which change is measured
FASTEST = 1.5  # times the mean speed, at which a recording may visibly change
LEAST_STEP = 1e-4  # levels; so that a clip in which nothing changes plays evenly


def path_lengths(frames: Iterable[np.ndarray]) -> np.ndarray:
    """For each frame, how much the clip has changed on its way there: the sum of its steps, in levels of 255."""
    pictures = (fit_frame(frame, *at_most((frame.shape[1], frame.shape[0]), SIDE)).astype(np.int16) for frame in frames)
    return np.cumsum([0, *(LEAST_STEP + np.abs(later - earlier).mean() for earlier, later in pairwise(pictures))])


def paced(lengths: np.ndarray, moments: Mapping[float, float], wanted: np.ndarray) -> np.ndarray:
    """The place, in frames, of each `wanted` progress. `moments` fixes the progress at some places.

    Between those the clip changes evenly, by its `lengths`, and its speed never jumps.
    """
    numbers = np.arange(len(lengths))
    if len(lengths) == 1:
        return np.zeros(len(wanted))
    places, progress = zip(*sorted({**moments, 0: 0.0, len(lengths) - 1: 1.0}.items()))
    # The film eases into a keyframe that it would rush past, unless every frame has its moment.
    fastest = np.ptp(lengths) if len(places) < len(lengths) else np.inf
    reached = smooth_rise(np.array(progress), np.interp(places, numbers, lengths), wanted, fastest)
    return np.interp(reached, lengths, numbers).round(6)


def smooth_rise(points: np.ndarray, values: np.ndarray, at: np.ndarray, fastest: float = np.inf) -> np.ndarray:
    """A cubic through rising values, which never falls (Fritsch and Butland 1984).

    Unlike SciPy's, it starts and ends at the speed of its segment, and passes no point faster than `fastest`.
    """
    widths, rises = np.diff(points), np.diff(values)
    speeds = np.pad(rises / widths, 1, "edge")
    slopes = np.minimum(fastest, 2 / (1 / speeds[:-1] + 1 / speeds[1:]))
    part = (np.searchsorted(points, at) - 1).clip(0, len(widths) - 1)
    t = (at - points[part]) / widths[part]
    bend = widths[part] * t * (1 - t) * ((1 - t) * slopes[part] - t * slopes[part + 1])
    return values[part] + rises[part] * t * t * (3 - 2 * t) + bend


def needed_frames(progress: np.ndarray, doubts: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of a recording's frames, the best for each `wanted` progress that has any near it, and the progress of those.

    Where a recording has frames to spare, each counts as exactly what was wanted, so none need be interpolated.
    """
    levels = np.unique(np.append(wanted, [0, 1]).round(9))
    exact = np.interp(progress, levels, np.arange(len(levels)))
    nearest = exact.round().astype(int)
    order = np.lexsort((np.abs(exact - nearest) + doubts / 2, nearest))
    filled, firsts = np.unique(nearest[order], return_index=True)
    crowded = (np.diff(filled, prepend=-1) == 1) & (np.diff(filled, append=len(levels)) == 1)
    crowded[[0, -1]] = True
    return order[firsts], np.where(crowded, levels[filled], progress[order[firsts]])


def without_jolts(progress: np.ndarray, lengths: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """`progress`, with more time for the gaps in which much changes that is no progress, such as a patch of sun."""
    shown = (progress[1:] > wanted.min()) & (progress[:-1] < wanted.max())
    times, steps = np.diff(progress), np.diff(lengths)[shown]
    shares = np.maximum(times[shown] / times[shown].sum(), steps / steps.sum() / FASTEST)
    times[shown] = shares / shares.sum() * times[shown].sum()
    return np.append(0, times.cumsum())
