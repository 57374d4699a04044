"""Progress: how far the change has come in each frame, from 0 to 1.

Each picture is a point, and a recording is a path. Adding up its steps would count noise and every sway of a leaf.
So the path is reduced to a few straight legs, and each frame is projected on its leg.
"""

from itertools import pairwise

import numpy as np

from .series import running_median

MOMENTS = 64  # the path is first reduced to this many medians of neighbouring frames
BEND = 0.08, 0.2  # of the path's extent, on a smooth and on a rough path: a smaller detour is no leg of its own
MOST_TURNS = 3  # times that a cell may cross its own range before it loses its say
PATTERNS = 12
VISIBLE = 10  # levels by which a cell must change
LEAST_CHANGED = 0.004  # the share of cells that change in the smallest change worth the name
STILL = 0.15  # of the mean speed of the change


def measure_progress(cells: np.ndarray) -> tuple[np.ndarray, float]:
    """Rising progress for cleaned pictures [frames, 3, cells], and the share of the picture that changes for good."""
    if len(cells) < 2:
        return np.zeros(len(cells)), 0.0
    parts = np.array_split(np.arange(len(cells)), min(MOMENTS, len(cells)))
    moments = np.stack([np.median(cells[part], axis=0) for part in parts])
    if len(moments) == MOMENTS:
        cycles = _cycles(moments.reshape(MOMENTS, -1))
        cells, moments = (each - _along(each - moments.mean(axis=0), cycles) for each in (cells, moments))
    weights = np.square((MOST_TURNS / _turns(moments)).clip(max=1))
    lasting = running_median(moments, len(moments) // 12)
    changed = float(((np.ptp(lasting, axis=0).max(axis=0) > VISIBLE) & (weights > 0.5)).mean())
    if changed < LEAST_CHANGED:
        return np.linspace(0, 1, len(cells)), changed
    points = (running_median(moments, len(moments) // 24) * weights).reshape(len(moments), -1)
    corners, along, start = _corners(points), np.zeros(len(cells)), 0.0
    middles = [0, *(parts[corner][len(parts[corner]) // 2] for corner in corners[1:-1]), len(cells)]
    for (first, last), frames in zip(pairwise(corners), pairwise(middles)):
        leg, pictures = points[last] - points[first], cells[slice(*frames)] * weights
        length = float(np.linalg.norm(leg)) + 1e-6
        along[slice(*frames)] = start + (pictures.reshape(len(pictures), -1) - points[first]) @ leg / length
        start += length
    along = _rising(running_median(along, min(2, len(cells) // 24)))
    return (along - along[0]) / (along[-1] - along[0] + 1e-9), changed


def _turns(values: np.ndarray) -> np.ndarray:
    """How often each column of [time, channels, columns] crosses its own range.

    A change goes somewhere, or there and back. Noise and each day's shadows go to and fro.
    """
    return (np.abs(np.diff(values, axis=0)).sum((0, 1)) + 1) / (np.ptp(values, axis=0).sum(axis=0) + 1e-3)


def _cycles(points: np.ndarray) -> np.ndarray:
    """Patterns that keep coming and going, as orthonormal rows: the principal components of what does not last."""
    passing = points - running_median(points, len(points) // 6)
    patterns = np.linalg.eigh(passing @ passing.T)[1][:, -PATTERNS:].T @ passing
    patterns /= np.linalg.norm(patterns, axis=1, keepdims=True) + 1e-6
    return patterns[_turns((points @ patterns.T)[:, None]) > 1.5 * MOST_TURNS]


def _along(pictures: np.ndarray, patterns: np.ndarray) -> np.ndarray:
    return (pictures.reshape(len(pictures), -1) @ patterns.T @ patterns).reshape(pictures.shape)


def _corners(points: np.ndarray) -> list[int]:
    """Douglas and Peucker's simplification: split each leg at the point that lies farthest from it."""
    extent = max(np.linalg.norm(points - end, axis=1).max() for end in points[[0, -1]])
    roughness = np.median(np.linalg.norm(np.diff(points, axis=0), axis=1))
    tolerance = np.clip(3 * roughness, BEND[0] * extent, BEND[1] * extent)

    def between(first: int, last: int) -> list[int]:
        offsets, leg = points[first : last + 1] - points[first], points[last] - points[first]
        shares = (offsets @ leg / (leg @ leg + 1e-6)).clip(0, 1)
        distances = np.linalg.norm(offsets - shares[:, None] * leg, axis=1)
        corner = first + int(distances.argmax())
        if distances.max() <= tolerance or corner in (first, last):
            return []
        return [*between(first, corner), corner, *between(corner, last)]

    return [0, *between(0, len(points) - 1), len(points) - 1]


def _rising(values: np.ndarray) -> np.ndarray:
    """The nearest values that never fall: isotonic regression, by pooling adjacent violators."""
    pools: list[tuple[float, int]] = []
    for total in values.tolist():
        count = 1
        while pools and pools[-1][0] * count >= total * pools[-1][1]:
            earlier, more = pools.pop()
            total, count = total + earlier, count + more
        pools.append((total, count))
    return np.repeat([total / count for total, count in pools], [count for _, count in pools])


def moving_span(progress: np.ndarray) -> slice:
    """The frames from the last of a still start to the first of a still end. A slow start is not a still one."""
    steady = np.append(0, np.diff(progress).clip(max=0.05).cumsum())  # a few leaps must not make the rest look still
    ahead = steady - steady[-1] * STILL * np.linspace(0, 1, len(progress))
    first, last, least = int(ahead.argmin()), int(ahead.argmax()), max(5, len(progress) // 16)
    if first >= last:
        return slice(None)
    return slice(first if first > least else 0, last + 1 if last + least < len(progress) - 1 else None)
