"""Robust statistics of values over time. The first axis is always time."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

PIECES = 0, 1, 2, 3, 5, 8, 13, 21  # of the broken lines that are tried as a trend
FRAMES_PER_PIECE = 5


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
    times: np.ndarray, values: np.ndarray, jumps: np.ndarray, most_pieces: int = PIECES[-1]
) -> tuple[np.ndarray, np.ndarray]:
    """Split [frames, columns] into a slow trend and the levels between jumps. What is left over is noise.

    `jumps` is true for the first frame of each new level. The trend is the simplest broken line that the noise allows,
    by the Bayesian information criterion, so for a camera on a tripod it is flat.
    """
    segments = np.cumsum(jumps) - jumps[0]
    starts, counts = np.flatnonzero(np.diff(segments, prepend=-1)), np.bincount(segments)[:, None]

    def levels(columns: np.ndarray) -> np.ndarray:
        return (np.add.reduceat(columns, starts) / counts)[segments]

    def fit(pieces: int) -> tuple[float, np.ndarray]:
        knots = np.quantile(times, np.linspace(0, 1, pieces + 1))
        ramps = ((times[:, None] - knots[:-1]) / np.diff(knots)).clip(0, 1)
        line = ramps @ np.linalg.lstsq(ramps - levels(ramps), values - levels(values), rcond=1e-3)[0]
        noise = np.square(values - line - levels(values - line)).mean()
        return len(times) * np.log(noise + 1e-12) + 1.5 * pieces * np.log(len(times)), line

    allowed = min(most_pieces, max(len(times) > 2, (len(times) - len(starts)) // FRAMES_PER_PIECE))
    line = min((fit(pieces) for pieces in PIECES if pieces <= allowed), key=lambda scored: scored[0])[1]
    return line, levels(values - line)


def key_blocks(count: int, longest: int = 16) -> list[tuple[int, slice]]:
    """Key frames, each with the frames that are compared with it. The last of those is the next key.

    Errors add up along a chain of comparisons, so it has few links. But each must span little of the change.
    """
    size = min(longest, max(1, count // 32))
    return [(key, slice(key + 1, key + 1 + size)) for key in range(0, count - 1, size)]
