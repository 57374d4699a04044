"""The Fréchet distance between two sets of features (Heusel et al. 2017), as FID and FVD use it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .intervals import Estimate

RESAMPLES = 50  # enough for a standard error; each one costs a 2048 x 2048 eigenproblem
BLOCK = 4096  # rows held in memory at a time


class Gaussian(NamedTuple):
    mean: np.ndarray
    factor: np.ndarray  # the covariance is factor.T @ factor


def fit(clips: Iterable[np.ndarray]) -> Gaussian:
    """Fit to the rows of each clip's [rows, features], in one pass and bounded memory."""
    blocks = _blocks(clips)
    rows = next(blocks)
    origin = rows.mean(axis=0)  # sums about a point near the mean keep their precision
    rows -= origin
    if len(rows) <= min(rows.shape[1], BLOCK - 1):
        return Gaussian(origin, rows / np.sqrt(len(rows) - 1))  # few rows are their own factor, and a smaller one
    count, total, products = len(rows), rows.sum(axis=0), rows.T @ rows
    for rows in blocks:
        rows -= origin
        count, total, products = count + len(rows), total + rows.sum(axis=0), products + rows.T @ rows
    variances, axes = np.linalg.eigh((products - np.outer(total, total) / count) / (count - 1))
    return Gaussian(origin + total / count, (axes * np.sqrt(variances.clip(0))).T)


def distance(a: Gaussian, b: Gaussian) -> float:
    """The trace of the root of the covariances' product is the nuclear norm of the factors' product."""
    shared = np.linalg.norm(a.factor @ b.factor.T, "nuc")
    spread = np.square(a.factor).sum() + np.square(b.factor).sum() - 2 * shared
    return max(0.0, float(np.square(a.mean - b.mean).sum() + spread))


def frechet(clips: Sequence[np.ndarray], reference: Sequence[np.ndarray]) -> Estimate:
    """The distance, give or take 1.96 bootstrap standard errors. Whole clips are resampled, on both sides.

    Percentiles would not do: a resample repeats clips, which raises the distance, so they would miss the value.
    """
    random = np.random.default_rng(0)

    def resampled(side: Sequence[np.ndarray]) -> Gaussian:
        return fit(side[index] for index in random.integers(len(side), size=len(side)))

    value = distance(fit(clips), fit(reference))
    error = float(np.std([distance(resampled(clips), resampled(reference)) for _ in range(RESAMPLES)], ddof=1))
    return Estimate(value, max(0.0, value - 1.96 * error), value + 1.96 * error, len(clips))


def _blocks(clips: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    held, rows = [], 0
    for clip in clips:
        held.append(clip)
        rows += len(clip)
        if rows >= BLOCK:
            yield np.concatenate(held, dtype=np.float64)
            held, rows = [], 0
    if held:
        yield np.concatenate(held, dtype=np.float64)
