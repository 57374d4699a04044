"""Which shots are copies of each other, whatever their size, compression and speed.

A coarse fingerprint finds shots of the same scene. A finer signature then tells whether the same thing happens in them.
"""

import base64
import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

PARTS = 4
COARSE_SIDE, FINE_SIDE = 12, 48
LANDMARKS = 8
RIM = 0.05
FEW_PRINTS = 400  # comparing every pair of so many takes less time than importing scipy
COPY_WORST, COPY_MEAN = 24, 4  # how far resizing and heavy compression move the levels of a fingerprint
UNSHARED = 0.25  # the share of two copies' change in which they may differ
BLURRED = 0.05  # the share of the change in one spot that resizing and compression alter
OUTSTANDING = 2.5  # how many times the expected difference between two copies their worst spot may have
ROUNDING = 0.25  # squared levels by which even perfect copies differ
COMPRESSION = 2  # and by which compression alters a picture in which little moves

Region = tuple[float, float, float, float]
Bars = tuple[float, float]  # black bars, as shares of the width and height


@dataclass(frozen=True, eq=False)
class Signature:
    """A shot's mean picture in each quarter, and some single frames by which to find it again in a trimmed video."""

    parts: np.ndarray
    landmarks: np.ndarray
    numbers: np.ndarray  # of the landmarks, in the video

    @classmethod
    def of(cls, samples: np.ndarray, numbers: Sequence[int], bars: Bars = (0, 0)) -> "Signature":
        chosen = np.unique(np.linspace(0, len(samples) - 1, LANDMARKS).round().astype(int))
        return cls(_part_means(samples, FINE_SIDE, bars), shrink(samples[chosen]), np.asarray(numbers)[chosen])

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        np.savez(buffer, **vars(self))
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Signature":
        return cls(**np.load(io.BytesIO(data), allow_pickle=False))


def fingerprint(samples: np.ndarray, bars: Bars = (0, 0)) -> str:
    return base64.b64encode(_part_means(samples, COARSE_SIDE, bars).tobytes()).decode()


def shrink(frames: Iterable[np.ndarray], side: int = FINE_SIDE, box: Region | None = None) -> np.ndarray:
    small = (Image.fromarray(frame).resize((side, side), Image.Resampling.HAMMING, box) for frame in frames)
    return np.stack([*map(np.asarray, small)])


def same_scene(first: str, second: str) -> bool:
    return bool(_are_close(_decode([first]), _decode([second])[0])[0])


def same_change(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two runs of pictures change alike. The background, which one rig gives to all its shots, is left out.

    Compression differs a little everywhere. Another subject differs much in one place, however small that is.
    """
    one, other = _change(first), _change(second)
    apart, moving = _by_spot(np.square(one - other)), _by_spot(np.square(one) + np.square(other))
    if apart.mean() > UNSHARED * moving.mean() + COMPRESSION:
        return False
    return bool((apart <= OUTSTANDING**2 * (np.percentile(apart, 90) + ROUNDING + BLURRED * moving)).all())


def find_duplicates(fingerprints: Sequence[str], parts_of: Callable[[int], np.ndarray | None]) -> dict[int, int]:
    """For each shot that repeats an earlier one, that earlier one. `parts_of` fetches a signature's parts."""
    if len(fingerprints) < 2:
        return {}
    prints, parts_of = _decode(fingerprints), lru_cache(maxsize=2048)(parts_of)
    neighbours, originals = _neighbours(prints), dict[int, int]()
    for first in range(len(prints)):
        if first not in originals:
            near = np.array(neighbours(first))
            near = near[near > first]
            for later in near[_are_close(prints[near], prints[first])].tolist():
                one, other = parts_of(first), parts_of(later)
                if later not in originals and one is not None and other is not None and same_change(one, other):
                    originals[later] = first
    return originals


def _change(pictures: np.ndarray) -> np.ndarray:
    """How each picture differs from their mean, at equal exposure: subjects on one table share its daylight."""
    levels = pictures.astype(np.float32) + 8  # black has no exposure to measure
    levels /= np.median((levels / levels.mean(axis=0))[:, ::3, ::3], axis=(1, 2), keepdims=True)
    return levels - levels.mean(axis=0)


def _by_spot(squares: np.ndarray) -> np.ndarray:
    return sliding_window_view(squares.mean(axis=(0, 3)), (3, 3)).mean(axis=(2, 3))


def _part_means(samples: np.ndarray, side: int, bars: Bars) -> np.ndarray:
    """Bars are left out exactly, with the rim that they darken."""
    height, width = samples.shape[1:3]
    across, down = (bar + RIM * (1 - 2 * bar) for bar in bars)
    box = across * width, down * height, (1 - across) * width, (1 - down) * height
    parts = np.array_split(samples.repeat(PARTS, axis=0) if len(samples) < PARTS else samples, PARTS)
    return shrink(((part.sum(axis=0, dtype=np.uint32) // len(part)).astype(np.uint8) for part in parts), side, box)


def _decode(fingerprints: Sequence[str]) -> np.ndarray:
    return np.stack([np.frombuffer(base64.b64decode(each), np.uint8) for each in fingerprints])


def _are_close(prints: np.ndarray, one: np.ndarray) -> np.ndarray:
    apart = np.abs(prints.astype(np.int16) - one)
    return (apart.max(axis=1) <= COPY_WORST) & (apart.mean(axis=1) <= COPY_MEAN)


def _neighbours(prints: np.ndarray) -> Callable[[int], Sequence[int]]:
    """Prints that are close are also close in their quadrants' means, so a tree of those finds every candidate."""
    if len(prints) <= FEW_PRINTS:
        return lambda _: range(len(prints))
    from scipy.spatial import KDTree

    half = COARSE_SIDE // 2
    quadrants = prints.reshape(len(prints), PARTS, 2, half, 2, half, 3).mean(axis=(3, 5)).reshape(len(prints), -1)
    tree = KDTree(quadrants)
    return lambda number: tree.query_ball_point(quadrants[number], COPY_MEAN * quadrants.shape[1], p=1)
