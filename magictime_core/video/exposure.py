"""Levelling exposure and white balance, while a change of the subject's own colour stays.

Light scales every pixel alike, so it is measured as one logarithm for each frame and channel. Pictures here are
aligned and small: float [frames, 3, cells], in levels of 255.
"""

import numpy as np
from PIL import Image

from .series import chunks, jitter, key_blocks, masked_median, trend

DARKEST, BRIGHTEST = 20, 246  # levels between which a pixel follows the light
KNEE = 236, 252  # over these levels a pixel passes for burnt out
LEAST_FLICKER, STRONG_FLICKER = 0.01, 0.025
STEADY, ALIKE = 0.015, 0.04  # how closely a steady cell keeps its colour, and two of a background their ratio
BACKGROUND, SMALL_BACKGROUND = 0.2, 0.07  # of the picture
SWITCH = 0.3  # a lasting step of this size is a lamp or a setting
# A slow change of the whole picture beyond these is the subject's. They are in brightness, from blue to amber, and
# from magenta to green. Daylight and white balance hardly move along the last; leaves and fruit do.
COLOUR_AXES = np.array([[0.3, 0.6, 0.1], [1, 0, -1], [-0.5, 1, -0.5]])
MOST_DRIFT = np.array([0.5, 0.65, 0.18])
LEAST_DRIFT = np.array([0.1, 0.1, 0.05])  # a clean clip has this much


def logarithms(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The cells' logarithms, and which of them are neither black nor burnt out."""
    return np.log(np.maximum(cells, 1)), (cells > DARKEST) & (cells < BRIGHTEST)


def relative_light(reference: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """How much more light each frame has than the reference, by the median cell, as logarithms [frames, 3]."""
    (base, base_valid), (logs, valid) = logarithms(reference), logarithms(cells)
    return np.nan_to_num(masked_median(logs - base, valid & base_valid, -1))


def track_light(cells: np.ndarray) -> np.ndarray:
    """Each frame's light against the first. A subject that fills the picture and changes colour makes it drift."""
    light = np.zeros((len(cells), 3))
    for key, block in key_blocks(len(cells)):
        light[block] = light[key] + relative_light(cells[key], cells[block])
    return light


def level(cells: np.ndarray, times: np.ndarray, light: np.ndarray, travels: bool = False) -> np.ndarray:
    """Gains [frames, 3] that undo flicker, and any drift that a background shows. `light` is from `track_light`.

    A camera that `travels` sees other things as it goes, so it has no background.
    """
    if len(cells) < 3:
        return np.ones((len(cells), 3))
    flicker = light - _slow_part(times, light)
    logs, valid = logarithms(cells)
    lit = valid.mean() > 0.6  # else the ground is black or burnt out, and what can be measured may be the subject
    background = _find_background(logs - flicker[..., None].astype(np.float32), valid)
    if not travels and background.mean() > (SMALL_BACKGROUND if lit and _keeps_layout(logs) else BACKGROUND):
        unwanted = _background_light(logs[..., background], valid[..., background], times, flicker)
        if _exceeds(_slow_part(times, unwanted, most_pieces=3), MOST_DRIFT):
            unwanted = (unwanted - _slow_part(times, unwanted)) * (jitter(unwanted) > LEAST_FLICKER)
    else:
        unwanted = flicker * (jitter(light) > LEAST_FLICKER and _is_flicker(cells, light, lit))
    unwanted = unwanted - np.median(unwanted, axis=0)
    steady = jitter(unwanted) < LEAST_FLICKER and not _exceeds(unwanted, LEAST_DRIFT)
    return np.exp(-unwanted * (not steady))


def light_on_background(pair: np.ndarray) -> np.ndarray:
    """How much more light the second of two pictures has, as logarithms. Zeros, unless a background shows it."""
    logs, valid = logarithms(pair)
    background = _find_background(logs, valid) & valid.all((0, 1))
    if background.mean() < BACKGROUND or not _keeps_layout(logs):
        return np.zeros(3)
    light = np.median((logs - logs[0])[..., background], axis=-1)
    return light[1] * (np.abs(light).max() > LEAST_FLICKER and not _exceeds(light, MOST_DRIFT))


def _slow_part(times: np.ndarray, light: np.ndarray, most_pieces: int = 21) -> np.ndarray:
    steps = np.abs(np.diff(light, axis=0, prepend=light[:1])).max(axis=1)
    switches = (steps > max(SWITCH, 6 * jitter(light))) & (np.diff(times, prepend=0) <= 2 * np.diff(times).min())
    return trend(times, light, switches, most_pieces)[0]


def _keeps_layout(logs: np.ndarray) -> bool:
    """Whether things are where they were. On a surface that changes all over, a few cells agree by chance."""
    first, last = np.diff(logs[[0, -1]])  # detail, as a lamp's or a lens's shading stays whatever lies under it
    return bool(np.vdot(first, last) > 0.5 * max(np.vdot(first, first), np.vdot(last, last)))


def _exceeds(light: np.ndarray, limits: np.ndarray) -> bool:
    return bool((np.ptp(light @ COLOUR_AXES.T, axis=0) > limits).any())


def _is_flicker(cells: np.ndarray, light: np.ndarray, lit: bool) -> bool:
    """Whether the light is what usually differs between neighbours. If not, the subject only changes unevenly."""
    frames = np.unique(np.linspace(1, len(cells) - 1, 32).astype(int))
    earlier, later = cells[frames - 1], cells[frames]
    relit = np.where(earlier < BRIGHTEST, earlier * np.exp(light[frames] - light[frames - 1])[..., None], later)
    left, whole = (np.abs(later - each).sum((1, 2)) for each in (relit.clip(max=255), earlier))
    return bool(np.median(left / (whole + 1)) < 0.75) or (lit and jitter(light) > STRONG_FLICKER)


def _find_background(logs: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """The largest set of cells whose colours keep their ratios throughout. Steady cells count thrice."""
    parts = [part[:: len(part) // 16 + 1] for part in np.array_split(np.arange(len(logs)), min(12, len(logs)))]
    courses = np.stack([masked_median(logs[part], valid[part], 0) for part in parts])
    candidates = np.flatnonzero(np.isfinite(courses).mean((0, 1)) > 0.1)
    background = np.zeros(logs.shape[-1], bool)
    if not len(candidates):
        return background
    courses = courses[..., candidates]
    seeds = courses[..., :: len(candidates) // 48 + 1]
    contrast = np.abs(np.diff(logs[len(logs) // 2])).mean()  # where detail is faint, so is the subject's change
    alike = _spread(courses[:, :, None] - seeds[..., None]) < np.clip(contrast, STEADY, ALIKE)
    support = alike.sum(axis=1) * np.where(_spread(seeds) < STEADY, 3, 1)
    background[candidates[alike[support.argmax()]]] = True
    return background


def _spread(courses: np.ndarray) -> np.ndarray:
    """The deviation over time of [time, 3, ...], over all channels and without the NaNs."""
    known = np.isfinite(courses)
    values = np.where(known, courses, 0)
    deviations = (values - values.sum(axis=0) / np.maximum(known.sum(axis=0), 1).astype(np.float32)) * known
    return np.sqrt(np.square(deviations).sum((0, 1)) / np.maximum(known.sum((0, 1)), 1))


def _background_light(logs: np.ndarray, valid: np.ndarray, times: np.ndarray, flicker: np.ndarray) -> np.ndarray:
    """The light on these cells. Where they are burnt out, it is the flicker on top of the drift nearby."""
    light, some = flicker, np.s_[:: len(logs) // 128 + 1]
    for _ in range(2):
        colours = masked_median(logs[some] - light[some, :, None].astype(np.float32), valid[some], 0)
        seen = valid & np.isfinite(colours)
        drift = masked_median(logs - colours, seen, -1) - flicker
        known = seen.mean(axis=-1) > 0.1
        filled = [
            np.interp(times, times[at], each[at]) if at.any() else 0 * times for each, at in zip(drift.T, known.T)
        ]
        light = flicker + np.stack(filled, -1)
    return light


def discount_light(cells: np.ndarray) -> np.ndarray:
    """Turn down any change of colour that all cells share. It may be the change, but would drown every other."""
    logs = np.log(cells + DARKEST)
    logs -= 0.75 * np.median(logs - logs[len(logs) // 2], axis=-1, keepdims=True)
    return np.exp(logs, out=logs) - DARKEST


def white_points(cells: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """What each frame's burnt-out pixels should become: the level that frames with less light show there.

    A gain below 1 would turn a white backdrop grey.
    """
    some, burnt = np.s_[:: len(cells) // 64 + 1], cells >= KNEE[1]
    levelled = cells[some] * gains[some, :, None].astype(np.float32)
    shown = np.nan_to_num(masked_median(levelled, ~burnt[some] & (levelled > 190), 0), nan=255)
    whites = 255 * gains
    for part in chunks(len(cells)):
        if burnt[part].any():
            whites[part] = np.fmax(whites[part], masked_median(shown, burnt[part], -1))
    return whites.clip(max=255)


def relight(pictures: np.ndarray, gains: np.ndarray, whites: np.ndarray) -> np.ndarray:
    """Float levels with their gains. The three arrays broadcast together."""
    burnt = ((pictures - KNEE[0]) / (KNEE[1] - KNEE[0])).clip(0, 1)
    return (pictures * gains + burnt * (whites - 255 * gains).clip(min=0)).clip(max=255)


def relit(frame: np.ndarray, gains: np.ndarray, whites: np.ndarray) -> np.ndarray:
    """`relight` for one uint8 frame."""
    curves = relight(np.arange(256), gains[:, None], whites[:, None])
    return np.array(Image.fromarray(frame).point(curves.round().astype(int).ravel().tolist()))
