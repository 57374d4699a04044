"""Tests on a few thumbnails of a shot, as uint8 [frames, height, width, 3]: black bars, blank, frozen."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from ..video.clips import Box

BLACK = 20  # levels, of 255, that compression leaves in a black bar
LIT_LINE = 0.1  # more than a logo in a bar covers
STRAIGHT = 0.6  # the share of the line beside a bar that must be lit
BLANK_DEVIATION = 2.0
NOISE = 8  # how far compression moves a pixel of a thumbnail
MOVING_SHARE = 0.001
SHOWN_SHARE = 0.2  # of a recording's frames; the rest may be winter nights


def is_blank(samples: np.ndarray) -> bool:
    """Whether nearly all frames are one flat colour, without even a small subject on it."""
    planes = np.ascontiguousarray(samples.transpose(0, 3, 1, 2), np.float32)
    flat = (planes.std(axis=(2, 3)) < BLANK_DEVIATION) & (np.ptp(planes, axis=(2, 3)) < 3 * NOISE)
    return bool(flat.all(axis=1).mean() > 1 - SHOWN_SHARE)


def is_frozen(samples: np.ndarray) -> bool:
    return bool((np.ptp(samples, axis=0) > NOISE).mean() < MOVING_SHARE)


def find_bars(samples: np.ndarray) -> tuple[int, int]:
    """The width of the black bars at the sides, and the height of those above and below.

    Bars come in pairs and end in a straight edge. The black behind a flower in a studio does neither.
    """
    lit = _lit(samples.max(axis=0))
    if lit.mean() <= LIT_LINE:
        return 0, 0
    (across, column), (down, row) = _margin(lit.T), _margin(lit)
    height, width = lit.shape
    straight_sides = lit[:, column].sum() > STRAIGHT * (height - 2 * down)
    straight_top = lit[row].sum() > STRAIGHT * (width - 2 * across)
    return across if straight_sides else 0, down if straight_top else 0


def exact_crop(frame: np.ndarray, bars: tuple[int, int], thumbnail_shape: Sequence[int]) -> Box:
    """Place on a full-size frame the bars that thumbnails showed, to within one of their pixels."""
    lit = _lit(frame)
    height, width = lit.shape
    across = min(_margin(lit.T)[0], (bars[0] + 1) * width // thumbnail_shape[1]) if bars[0] else 0
    down = min(_margin(lit)[0], (bars[1] + 1) * height // thumbnail_shape[0]) if bars[1] else 0
    across, down = across + across % 2, down + down % 2  # a line at the edge may be half black
    return across, down, width - across, height - down


def _lit(frame: np.ndarray) -> np.ndarray:
    """By brightness, since video stores colour at half size and so spills it into the bars."""
    return np.asarray(Image.fromarray(frame).convert("L")) > BLACK


def _margin(lit: np.ndarray) -> tuple[int, int]:
    """How many rows are dark at both ends, and a row just inside the nearer edge."""
    rows = np.flatnonzero(lit.mean(axis=1) > LIT_LINE)
    if not len(rows):
        return len(lit) // 2, len(lit) // 2
    first, last = int(rows[0]), int(rows[-1])
    above, below = first, len(lit) - 1 - last
    return (above, min(first + 1, last)) if above <= below else (below, max(last - 1, first))
