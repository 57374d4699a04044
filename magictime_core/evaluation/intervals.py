"""Confidence intervals. They are seeded, so that the same data always gives the same interval."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

LEVEL = 0.95
RESAMPLES = 1000


class Estimate(NamedTuple):
    """A value with its 95% interval, from so many independent samples. One sample gives no interval."""

    value: float
    low: float | None
    high: float | None
    samples: int

    def __format__(self, spec: str) -> str:
        interval = "" if self.low is None else f" [{self.low:{spec}}, {self.high:{spec}}]"
        return f"{self.value:{spec}}{interval}"


def bootstrap(
    values: Sequence[float] | np.ndarray, statistic: Callable[[np.ndarray], float] = np.mean, resamples: int = RESAMPLES
) -> Estimate:
    """The percentile bootstrap over the first axis. For a paired comparison, pass the differences."""
    samples = np.asarray(values, dtype=np.float64)
    value = float(statistic(samples))
    if len(samples) < 2:
        return Estimate(value, None, None, len(samples))
    random = np.random.default_rng(0)
    draws = [statistic(samples[random.integers(len(samples), size=len(samples))]) for _ in range(resamples)]
    low, high = np.quantile(draws, [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
    return Estimate(value, float(low), float(high), len(samples))
