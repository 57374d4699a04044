"""Which shots are copies of each other, whatever their size, compression and speed.

A coarse fingerprint finds shots of the same scene. A finer signature then tells whether the same thing happens in them.
"""

import base64
import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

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
BLURRED, SPILLED = 0.03, 0.01  # shares of the squared change in a spot, and beside it
OUTSTANDING = 3  # how many times the expected difference between two copies their worst spot may have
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
    return bool((apart <= OUTSTANDING**2 * (np.percentile(apart, 60) + ROUNDING + _altered(moving))).all())


def find_duplicates(fingerprints: Sequence[str], parts_of: Callable[[int], np.ndarray]) -> dict[int, int]:
    """For each shot that repeats an earlier one, that earlier one. `parts_of` fetches a signature's parts."""
    if len(fingerprints) < 2:
        return {}
    prints, originals = _decode(fingerprints), dict[int, int]()
    neighbours, activity = _neighbours(prints), cache(lambda number: _activity(parts_of(number)))
    for first in (number for number in range(len(prints)) if number not in originals):
        near = np.array(neighbours(first))
        near = near[near > first]
        near = near[_are_close(prints[near], prints[first])]
        if len(near):  # one rig may have shot thousands, so most are ruled out together
            near = near[_may_change_alike(np.stack([*map(activity, near.tolist())]), activity(first))]
        for later in near.tolist():
            if later not in originals and same_change(parts_of(first), parts_of(later)):
                originals[later] = first
    return originals


def _altered(moving: np.ndarray) -> np.ndarray:
    """How much of the change in each spot resizing and compression may alter. Some spills over from its neighbours."""
    return BLURRED * moving + SPILLED * sliding_window_view(np.pad(moving, 1), (3, 3)).max(axis=(2, 3))


def _activity(pictures: np.ndarray) -> np.ndarray:
    """For every other spot: the size of its change, and the most that this adds to the difference allowed there."""
    moving = _by_spot(np.square(_change(pictures)))
    return np.stack([np.sqrt(moving), _altered(moving) + 2 * np.percentile(moving, 80)])[:, ::2, ::2].copy()


def _may_change_alike(others: np.ndarray, one: np.ndarray) -> np.ndarray:
    """`same_change`'s test of each spot, on bounds: two changes differ by at least the difference of their sizes."""
    least_apart, most_allowed = np.square(others[:, 0] - one[0]), others[:, 1] + one[1] + ROUNDING
    return (least_apart <= OUTSTANDING**2 * most_allowed).all(axis=(1, 2))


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
