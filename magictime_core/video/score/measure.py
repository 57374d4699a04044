"""A clip's score, with its amplitude and coherence. They need no model and no reference."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ...errors import MagicTimeError
from ..choice import even_frames
from .camera import blur, fill_uncovered, halve, match_exposure, steady, without_blips
from .transformation import squared_distances, transformation

FRAMES = 16  # longer clips are sampled evenly, so that length and frame rate do not matter
SIDE = 40  # pictures are shrunk to about SIDE x SIDE pixels, so that resolution does not matter
SLACK = 0.5  # pixels by which an edge may be out of place without having changed
UNCHANGED, CHANGED = 0.02, 0.12  # a lasting change of colour starts to count, and counts in full; white is 1
STILLNESS = 0.01  # variance between frames, as a share of that within them, below which nothing is happening


class Change(NamedTuple):
    amplitude: float
    """The share of the picture that changed for good, once camera movement and exposure are undone. From 0 to 1."""
    coherence: float
    """Near 1 when the change is spread over the clip, near 0 when a single step is as large as the whole of it."""
    score: float
    """The one number that ranks clips, from 0 to 1: how clearly the subject transforms, rather than moves."""


def measure(frames: np.ndarray) -> Change:
    """Score one clip, given as bytes [frames, height, width, 3]."""
    if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[-1] != 3:
        raise ValueError(f"Expected bytes shaped [frames, height, width, 3], not {frames.dtype} {frames.shape}.")
    if len(frames) < 2:
        raise MagicTimeError(f"A clip needs at least 2 frames to change; this one has {len(frames)}.")
    pictures = blur(np.stack([_shrink(frames[index]) for index in chosen_frames(len(frames))]))
    steadied, covered = steady(pictures)
    return Change(_amplitude(steadied, covered), _coherence(pictures), transformation(pictures, steadied, covered))


def best(changes: Sequence[Change]) -> int:
    """The index of the clip that transforms best."""
    return max(range(len(changes)), key=lambda index: changes[index].score)


def chosen_frames(length: int) -> list[int]:
    return even_frames(np.arange(length), min(FRAMES, length))


def _thumbnail_size(height: int, width: int) -> tuple[int, int]:
    """The height and width at which a clip is measured: multiples of four, so that they can be halved."""
    aspect = np.clip(width / height, 1 / 4, 4) ** 0.5
    return 4 * round(SIDE / aspect / 4), 4 * round(SIDE * aspect / 4)


def _shrink(frame: np.ndarray) -> np.ndarray:
    """[3, height, width] from 0 to 1. Each pixel averages at least 4 x 4 of a large frame's, which is enough."""
    height, width = _thumbnail_size(*frame.shape[:2])
    stride = max(1, min(frame.shape[0] // height, frame.shape[1] // width) // 4)
    pixels = frame[::stride, ::stride].astype(np.float32)
    rows = (_averages(len(pixels), height) @ pixels.reshape(len(pixels), -1)).reshape(height, -1, 3)
    return np.ascontiguousarray(rows.transpose(2, 0, 1)) @ _averages(pixels.shape[1], width).T / 255


@lru_cache(maxsize=16)
def _averages(old: int, new: int) -> np.ndarray:
    """The matrix that resizes an axis with a triangular filter."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.maximum(0, 1 - np.abs(np.arange(old) - centres) / max(1, old / new))
    return (taps / taps.sum(axis=1, keepdims=True)).astype(np.float32)


def _amplitude(steadied: np.ndarray, covered: np.ndarray) -> float:
    pictures = match_exposure(steadied, covered)
    history = fill_uncovered(pictures, covered)
    reach = np.linalg.norm(np.ptp(without_blips(history), axis=0), axis=0)
    travel = np.linalg.norm(np.abs(np.diff(history, axis=0)).sum(axis=0), axis=0)
    # Flicker, ripples and passers-by travel far and get nowhere. There and back again still counts in full.
    lasting = reach * np.minimum(1, 2 * reach / (travel + 1e-6)) ** 2
    edges = np.sqrt(np.square(np.gradient(pictures[len(pictures) // 2], axis=(1, 2))).sum(axis=(0, 1)))
    changed = ((lasting - SLACK * edges) / 3**0.5 - UNCHANGED) / (CHANGED - UNCHANGED)
    return float(changed.clip(0, 1).mean())


def _coherence(pictures: np.ndarray) -> float:
    """One less the largest step's share of the whole change, by squared distance between normalised frames."""
    coarse = halve(pictures).reshape(len(pictures), 3, -1)
    coarse = coarse - coarse.mean(axis=2, keepdims=True)
    points = coarse.reshape(len(pictures), -1).astype(np.float64)
    points /= np.sqrt(np.square(points).sum(axis=1, keepdims=True) + 1e-4 * points.shape[1])
    distances = squared_distances(points)
    steps = distances.diagonal(1)
    whole = min(distances.max(), steps.sum())  # a shuffle's steps rival the first, and a cut is most of the second
    return float(np.clip(1 - steps.max() / max(whole, STILLNESS), 0, 1))
