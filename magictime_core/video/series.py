"""Robust statistics of values over time. The first axis is always time."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

PIECES = 0, 1, 2, 3, 5, 8, 13, 21  # of the broken lines that are tried as a trend
FRAMES_PER_PIECE = 5


def chunks(count: int, size: int = 32) -> list[slice]:
    """For working on a few frames at a time, which keeps memory low and the work in the processor's cache."""
    return [slice(start, start + size) for start in range(0, count, size)]


def runs(flags: np.ndarray) -> list[tuple[int, int]]:
    """The start and stop of each stretch of true values."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2]))


def running_median(values: np.ndarray, reach: int, padding: str = "edge") -> np.ndarray:
    """Removes whatever lasts `reach` frames or fewer. Padded with its edges, a steady rise or fall comes out exact."""
    padded = np.pad(values, [(reach, reach)] + [(0, 0)] * (values.ndim - 1), padding)  # type: ignore[call-overload]
    return np.partition(sliding_window_view(padded, 2 * reach + 1, axis=0), reach)[..., reach]


def masked_median(values: np.ndarray, valid: np.ndarray, axis: int) -> np.ndarray:
    """The median of the valid values, or NaN where there are none. `np.nanmedian` is many times slower."""
    counts = valid.sum(axis, keepdims=True)
    ordered = np.sort(np.where(valid, values, np.nan), axis)
    low, high = (np.take_along_axis(ordered, middle, axis) for middle in ((counts - 1) // 2, counts // 2))
    return ((low + high) / 2).squeeze(axis)


def jitter(values: np.ndarray) -> float:
    """The deviation of the noise from frame to frame, whatever the trend. A few jumps do not raise it."""
    if len(values) < 3:
        return 0.0
    bends = np.abs(np.diff(values, 2, axis=0))
    return float(np.median(bends) / 0.6745 / np.sqrt(6))


def trend(
    times: np.ndarray, values: np.ndarray, jumps: np.ndarray, most_pieces: int = PIECES[-1], hidden: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Split [frames, columns] into a slow trend and the levels between jumps. What is left over is noise.

    `jumps` is true for the first frame of each new level, and up to `hidden` more are looked for in the noise.
    The trend is the simplest broken line that the noise allows, so for a camera on a tripod it is flat.
    """
    allowed = min(most_pieces, max(len(times) > 2, (len(times) - jumps.sum() - 1) // FRAMES_PER_PIECE))
    fits = []
    for pieces in (count for count in PIECES if count <= allowed):
        knots = np.quantile(times, np.linspace(0, 1, pieces + 1))
        ramps, found = ((times[:, None] - knots[:-1]) / np.diff(knots)).clip(0, 1), jumps.copy()
        for added in range(1 + (min(hidden, allowed) if pieces <= 3 else 0)):
            centred = ramps - _levels(ramps, found)
            inverse = np.linalg.pinv(centred, 1e-3)
            line = ramps @ (inverse @ values)
            levels = _levels(values - line, found)
            noise = values - line - levels
            # The Bayesian information criterion, with some reluctance to add a part.
            cost = len(times) * np.log(np.square(noise).mean() + 1e-12) + 1.5 * (pieces + added) * np.log(len(times))
            fits.append((cost, line, levels))
            found[_likeliest_jump(noise, centred, inverse, found)] = True
    return min(fits, key=lambda fit: fit[0])[1:]


def _levels(columns: np.ndarray, jumps: np.ndarray) -> np.ndarray:
    """Each frame's mean over its stretch between jumps."""
    starts = np.union1d(0, np.flatnonzero(jumps))
    counts = np.diff(starts, append=len(jumps))
    return np.repeat(np.add.reduceat(columns, starts) / counts[:, None], counts, axis=0)


def _likeliest_jump(noise: np.ndarray, basis: np.ndarray, inverse: np.ndarray, jumps: np.ndarray) -> int:
    """The frame at which one more jump would explain most of the noise, once the trend is fitted again."""
    frames = np.arange(len(jumps))
    before = frames + 1 - np.maximum.accumulate(frames * jumps)  # frames of the stretch, up to this one
    length = 2 * _levels(before[:, None], jumps)[:, 0] - 1
    freedom = before * (1 - before / length) - (basis.cumsum(axis=0) * inverse.T.cumsum(axis=0)).sum(axis=1)
    return int((np.square(noise.cumsum(axis=0)).sum(axis=1) / (freedom + 0.1))[:-1].argmax()) + 1


def key_blocks(count: int, longest: int = 16) -> list[tuple[int, slice]]:
    """Key frames, each with the frames that are compared with it. The last of those is the next key.

    Errors add up along a chain of comparisons, so it has few links. But each must span little of the change.
    """
    size = min(longest, max(1, count // 32))
    return [(key, slice(key + 1, key + 1 + size)) for key in range(0, count - 1, size)]
