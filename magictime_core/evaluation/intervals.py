"""Confidence intervals of means. The same data always gives the same interval."""

from collections.abc import Sequence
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


def student(values: Sequence[float] | np.ndarray, lowest: float, highest: float) -> Estimate:
    """Student's interval, which holds for few samples too, cut to what the mean can be. Pair by passing differences."""
    mean, count = float(np.mean(values)), len(values)
    if np.ptp(values) < 1e-12:  # samples that happen to agree are no proof that all would
        return Estimate(mean, None, None, count)
    from scipy.special import stdtrit  # only now, so that scoring one clip starts quickly

    reach = float(stdtrit(count - 1, (1 + LEVEL) / 2) * np.std(values, ddof=1) / np.sqrt(count))
    return Estimate(mean, max(lowest, mean - reach), min(highest, mean + reach), count)


def bootstrap(values: Sequence[float] | np.ndarray) -> Estimate:
    """The percentile bootstrap, which follows a skewed sample but is too narrow for a small one."""
    samples = np.asarray(values, dtype=np.float64)
    if len(samples) < 2:
        return Estimate(float(samples.mean()), None, None, len(samples))
    random = np.random.default_rng(0)
    draws = [samples[random.integers(len(samples), size=len(samples))].mean() for _ in range(RESAMPLES)]
    low, high = np.quantile(draws, [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
    return Estimate(float(samples.mean()), float(low), float(high), len(samples))
