"""Progress curves: how far the change has come at each moment of a clip, as in "0 -> 1 @80% -> 1". Needs no torch."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..errors import MagicTimeError

ARROW = re.compile(r"--?>|→")
POINT = re.compile(r"@\s*(-?\d+(?:[.,]\d+)?)\s*(%?)[\s.,]*$")
NUMBER = re.compile(r"\d+(?:[.,]\d*)?|[.,]\d+")
MAX_CURVE_LENGTH = 2000


class Curve(NamedTuple):
    """Straight lines that join each of `values` at its one of `points`. Both run from 0 to 1."""

    points: tuple[float, ...]
    values: tuple[float, ...]

    def sample(self, frames: int) -> np.ndarray:
        """The progress of each frame."""
        return np.interp(np.linspace(0, 1, frames), self.points, self.values)

    def film(self, frames: int) -> np.ndarray:
        """`sample`, but a loop leaves out its last frame, which is its first again."""
        return self.sample(frames + 1)[:-1] if self.values[0] == self.values[-1] else self.sample(frames)

    def within(self, low: float, high: float) -> "Curve":
        """The same curve, for a clip that shows only the change from `low` to `high`."""
        return self._replace(values=tuple((value - low) / (high - low) for value in self.values))


def span_text(start: float, end: float) -> str:
    return f"{start:.6f} -> {end:.6f}"


def through(*values: float) -> Curve:
    """A curve that passes the values at equal steps of time."""
    return Curve(tuple(np.linspace(0, 1, len(values)).tolist()), values)


EVEN = through(0, 1)
NAMED = {
    "even": EVEN,
    "ease": through(*(3 * t**2 - 2 * t**3 for t in np.linspace(0, 1, 65).tolist())),  # smoothstep
    "reverse": through(1, 0),
    "loop": through(0, 1, 0),
}


def parse_curve(text: str) -> Curve:
    """A name, one value to hold, or values joined by arrows, each with a point in time if wanted."""
    if len(text) > MAX_CURVE_LENGTH:
        raise MagicTimeError(f"--progress may have {MAX_CURVE_LENGTH:,} characters; this has {len(text):,}.")
    if named := NAMED.get(text.strip().lower()):
        return named
    words, points = zip(*map(text_and_point, ARROW.split(text)))
    values = tuple(float(word.replace(",", ".")) for word in words if NUMBER.fullmatch(word))
    if len(values) < len(words) or max(values) > 1:
        raise MagicTimeError(
            f'--progress takes {", ".join(NAMED)}, or values from 0 to 1 such as "0 -> 1 @80% -> 1", not "{text[:60]}".'
        )
    return Curve(tuple(spread(points)), values)


def parse_moments(text: str, count: int) -> Sequence[float | None]:
    """Percentages for `count` keyframes, as in "0%, 30%, 100%". An empty text gives none of them a moment."""
    words = re.findall(r"[^\s,;%@]+", ARROW.sub(" ", text))
    if not words:
        return [None] * count
    if len(words) != count or not all(NUMBER.fullmatch(word) and float(word) <= 100 for word in words):
        raise MagicTimeError(f'moments needs a percentage for each of the {count} keyframes, not "{text[:60]}".')
    if "%" not in text and 0 < max(map(float, words)) <= 1:
        raise MagicTimeError(f'moments takes percentages, such as "0%, 50%, 100%", not fractions: "{text[:60]}".')
    return [float(word) / 100 for word in words]


def text_and_point(stage: str) -> tuple[str, float | None]:
    match = POINT.search(stage)
    if not match:
        return stage.strip(), None
    text, percent = stage[: match.start()].strip(), float(match[1].replace(",", "."))
    if not match[2] or not 0 <= percent <= 100:
        raise MagicTimeError(f'The stage "{text[:40]}" needs a point from @0% to @100%, not {match[0].strip()[:20]}.')
    return text, percent / 100


def spread(given: Sequence[float | None], noun: str = "stage") -> list[float]:
    """Stages without a point share the time between their neighbours evenly."""
    known = {len(given) - 1: 1.0, 0: 0.0} | {number: point for number, point in enumerate(given) if point is not None}
    numbers, places = zip(*sorted(known.items()))
    points = np.interp(range(len(given)), numbers, places).tolist()
    if any(later <= earlier for earlier, later in pairwise(points)):
        found = ", ".join(f"{100 * point:.4g}%" for point in points)
        raise MagicTimeError(f"Each {noun} must come later than the one before, but these are at {found}.")
    return points
