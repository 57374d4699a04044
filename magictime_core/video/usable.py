"""Which frames do not show the scene. Each test returns a flag for each frame.

A change goes somewhere and stays. Nights, fog and visitors come and go again. Pictures here are small:
float [frames, 3, cells], in levels of 255.
"""

import math

import numpy as np

from .align import LUMA
from .series import chunks, jitter, running_median, runs

BLACK = 20
NIGHT, TWILIGHT = 0.4, 0.85  # of the day's brightness
MONOCHROME = 0.02
FLASH = 0.35  # as a logarithm of the light
FAINT = 14  # levels
RETURN = 2.5  # how many times more a skip costs than a step between the same two frames
FOG, MIST = 0.62, 0.92  # of the usual detail


def brightness(cells: np.ndarray) -> np.ndarray:
    """The mean level, or on a black ground the subject's own, which does not depend on its size."""
    grey = LUMA @ cells
    on_black = np.quantile(np.median(grey, axis=1), 0.85) < BLACK
    return np.maximum(grey.max(axis=1) if on_black else grey.mean(axis=1), 1)


def find_dark(light: np.ndarray) -> np.ndarray:
    """Frames that are much darker than some before them and some after, and the like of those at either end."""
    day, steady = np.quantile(light, 0.85), running_median(light, 1)
    around = np.minimum(np.maximum.accumulate(steady), np.maximum.accumulate(steady[::-1])[::-1])
    between_days = light < NIGHT * np.minimum(around, day)
    black = max(BLACK, 1.5 * np.median(light[between_days])) if between_days.any() else BLACK
    return between_days | (light < min(black, NIGHT * day)) | (light < BLACK / 4)


def find_infrared(cells: np.ndarray) -> np.ndarray:
    """Stretches in which a colour camera switches to shades of one colour. A subject loses its colour gradually."""
    moments = np.linalg.eigvalsh((cells @ cells.transpose(0, 2, 1)).astype(float))
    spread, level = np.sqrt(np.stack([moments[:, :2].sum(axis=1), moments[:, 2]]).clip(0) / cells.shape[-1])
    colour = spread / (level + 1) + 0.002
    beyond_noise = (spread - 1).clip(0) / (level + 1) + 0.002
    infrared = np.zeros(len(cells), bool)
    for start, stop in runs(beyond_noise < min(MONOCHROME, np.quantile(beyond_noise, 0.7) / 2.5)):
        edges = [(start - 1, start)] * (start > 0) + [(stop, stop - 1)] * (stop < len(cells))
        infrared[start:stop] = any(colour[outside] > 2.5 * colour[inside] for outside, inside in edges)
    return infrared


def find_nights(cells: np.ndarray, light: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Dark frames, and infrared ones. Those come first, as they may be brighter than the day."""
    dark, infrared, visible = np.zeros(len(light), bool), np.zeros(len(light), bool), light > BLACK
    if visible.any():
        infrared[visible] = find_infrared(cells[visible])
    dark[~infrared] = find_dark(light[~infrared])
    return dark, infrared


def find_twilight(light: np.ndarray, night: np.ndarray) -> np.ndarray:
    """The dim frames beside each night. Flicker hides where they end, so half as many again are left out."""
    twilight, recurring = np.zeros(len(light), bool), len(runs(~night)) > 1
    for start, stop in runs(~night):
        day = np.arange(start, stop)
        for frames in [day] * (recurring or start > 0) + [day[::-1]] * (recurring or stop < len(light)):
            nearer = frames[: len(frames) // 2 + 1]
            dim = int(np.argmax(light[nearer] >= TWILIGHT * np.quantile(light[nearer], 0.6)))
            if recurring or dim <= len(light) / 8:  # else the one long sunset is what was filmed
                twilight[frames[: dim + min(math.ceil(dim / 2) + (dim > 0), len(frames) // 8)]] = True
    return twilight


def find_flashes(light: np.ndarray) -> np.ndarray:
    """Frames with far more light than their neighbours, given its logarithm."""
    return light - running_median(light, min(5, len(light) - 1), "reflect") > max(FLASH, 4 * jitter(light))


def find_fog(detail: np.ndarray) -> np.ndarray:
    """Stretches that lose much of their detail for a while, from where the loss begins to where it ends."""
    clarity = detail / (running_median(detail, max(2, len(detail) // 5)) + 1e-6)
    fog = np.zeros(len(detail), bool)
    for start, stop in runs(clarity < MIST):
        if clarity[start:stop].min() < FOG:
            margin = (stop - start) // 8
            fog[max(0, start - margin) : stop + margin] = True
    return fog


def find_blocked(cells: np.ndarray, least: float, tolerance: float = 4) -> np.ndarray:
    """Stretches that begin with a jolt, and after which the scene is back. `least` is the faintest jolt, in levels.

    They are what the cheapest path through the frames skips. A step costs the squared difference that it has beyond
    the usual, and a skip costs more than a step, so it pays only if the scene returns.
    """
    count = len(cells)
    if count < 4:
        return np.zeros(count, bool)
    steps = np.concatenate([_differences(cells[1:][part], cells[:-1][part]).mean(axis=1) for part in chunks(count - 1)])
    pace = np.convolve(steps, np.ones(3) / 3, "same")  # where pictures are repeated, most single steps are zero
    usual = running_median(pace, min(max(15, count // 6), count - 2), "reflect")
    allowed = np.append(0, tolerance * usual + least**2)
    longest, tolls = max(2, count // 4), allowed / max(6, count // 32)
    costs, previous = np.zeros(count), np.arange(count) - 1
    jolts = np.flatnonzero(steps > allowed[1:])  # the frames after which a skip may begin
    firsts = jolts[np.diff(jolts, prepend=-9) > 3]  # of each burst of jolts, as from someone who moves about
    for frame in range(1, count):
        costs[frame] = costs[frame - 1] + max(0, steps[frame - 1] - allowed[frame])
        if steps[frame - 1] > allowed[frame] / 2:
            starts = np.union1d(*(each[each < frame - 1][-8:] for each in (jolts, firsts)))
            starts = starts[starts >= frame - 1 - longest]
            apart = _skip_costs(cells[starts], cells[starts + 1], cells[frame])
            skips = costs[starts] + (apart - allowed[frame]).clip(0) + tolls[frame] * (frame - starts - 1)
            if len(starts) and skips.min() < costs[frame]:
                costs[frame], previous[frame] = skips.min(), starts[skips.argmin()]
    blocked, frame = np.ones(count, bool), count - 1
    while frame >= 0:
        blocked[frame], frame = False, previous[frame]
    ends = _blocked_ends(steps, ~blocked[1:] & ~blocked[:-1], allowed[1:])
    for start, stop in runs(blocked):  # one skip may span two visits, and the clear frames between them
        sides = [_differences(cells[start:stop], cells[clear]).mean(axis=1) for clear in (start - 1, stop)]
        blocked[start:stop] = np.minimum(*sides) > allowed[start:stop] / 4
    return blocked | ends


def _differences(cells: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Each cell's squared difference, without the faint part that light and noise cause."""
    return np.square((np.abs(cells - others) - FAINT).clip(0)).mean(axis=-2)


def _skip_costs(before: np.ndarray, hidden: np.ndarray, after: np.ndarray) -> np.ndarray:
    """There is no surcharge if the very cells that were hidden are back, however the rest has changed meanwhile."""
    jolt, apart = _differences(before, hidden), _differences(before, after)
    is_back = (apart * (jolt > FAINT**2)).sum(axis=-1) < (jolt * (jolt > FAINT**2)).sum(axis=-1) / 4
    return apart.mean(axis=-1) * np.where(is_back, 1, RETURN)


def _blocked_ends(steps: np.ndarray, clear: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """Whoever sets the camera up or fetches it is in the first or last frames, behind a jolt unlike any other."""
    blocked, rim = np.zeros(len(steps) + 1, bool), max(1, len(steps) // 20)
    others = steps[rim:-rim][clear[rim:-rim]]
    if len(others) >= 8:
        for jolt in np.flatnonzero(clear & (steps > np.maximum(6 * allowed, 3 * np.quantile(others, 0.97)))):
            calm = steps[jolt] / 20  # a change that begins fast slows down gradually
            blocked[: jolt + 1] |= jolt < rim and steps[jolt + 1 : jolt + 4].mean() < calm
            blocked[jolt + 1 :] |= jolt >= len(steps) - rim and steps[jolt - 3 : jolt].mean() < calm
    return blocked
