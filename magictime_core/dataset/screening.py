"""Tests on a few thumbnails of a shot, as uint8 [frames, height, width, 3]: black bars, blank, frozen, duplicate."""

import base64
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from ..video.clips import Box

BLACK = 20  # levels, of 255, that compression leaves in a black bar
LIT_LINE = 0.1  # more than a logo in a bar covers
STRAIGHT = 0.6  # the share of the line beside a bar that must be lit
BLANK_DEVIATION = 2.0
NOISE = 8  # how far compression moves a pixel of a thumbnail
MOVING_SHARE = 0.001
PRINT_SIDE, PRINT_PARTS = 12, 4
FEW_PRINTS = 400  # comparing every pair of so many takes less time than importing scipy
RIM = 0.05
COPY_WORST, COPY_MEAN = 16, 3  # how far resizing and heavy compression move the levels of a fingerprint


def is_blank(samples: np.ndarray) -> bool:
    """Whether most frames are one flat colour."""
    planes = np.ascontiguousarray(samples[:, ::2, ::2].transpose(0, 3, 1, 2), np.float32)
    return bool(np.median(planes.std(axis=(2, 3)).max(axis=1)) < BLANK_DEVIATION)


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


def fingerprint(samples: np.ndarray, bars: tuple[float, float] = (0, 0)) -> str:
    """The mean picture of each quarter of the shot, very small. It survives resizing and re-encoding.

    `bars` are shares of the width and height. They are left out exactly, with the rim that they darken.
    """
    height, width = samples.shape[1:3]
    across, down = (bar + RIM * (1 - 2 * bar) for bar in bars)
    box = across * width, down * height, (1 - across) * width, (1 - down) * height
    parts = np.array_split(samples.repeat(PRINT_PARTS, axis=0) if len(samples) < PRINT_PARTS else samples, PRINT_PARTS)
    means = (Image.fromarray((part.sum(axis=0, dtype=np.uint32) // len(part)).astype(np.uint8)) for part in parts)
    small = (mean.resize((PRINT_SIDE, PRINT_SIDE), Image.Resampling.HAMMING, box).tobytes() for mean in means)
    return base64.b64encode(b"".join(small)).decode()


def find_duplicates(fingerprints: Sequence[str]) -> dict[int, int]:
    """For each shot that repeats an earlier one, that earlier one."""
    if len(fingerprints) < 2:
        return {}
    prints = np.stack([np.frombuffer(base64.b64decode(each), np.uint8) for each in fingerprints])
    neighbours, originals = _neighbours(prints), dict[int, int]()
    for first in range(len(prints)):
        if first not in originals:
            near = np.array(neighbours(first))
            near = near[near > first]
            apart = np.abs(prints[near].astype(np.int16) - prints[first])
            same = (apart.max(axis=1) <= COPY_WORST) & (apart.mean(axis=1) <= COPY_MEAN)
            originals |= {later: first for later in near[same].tolist() if later not in originals}
    return originals


def _neighbours(prints: np.ndarray) -> Callable[[int], Sequence[int]]:
    """Prints that match everywhere also match in their quadrants' means, so a tree of those finds every candidate."""
    if len(prints) <= FEW_PRINTS:
        return lambda _: range(len(prints))
    from scipy.spatial import KDTree

    half = PRINT_SIDE // 2
    quadrants = prints.reshape(len(prints), PRINT_PARTS, 2, half, 2, half, 3).mean(axis=(3, 5)).reshape(len(prints), -1)
    tree = KDTree(quadrants)
    return lambda number: tree.query_ball_point(quadrants[number], COPY_WORST, p=np.inf)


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
