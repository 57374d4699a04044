"""Undoing what the camera did to a clip: its pans, zooms and rolls, and its changes of exposure.

Pictures are small float arrays, [frames, ..., height, width]. A camera pose is the similarity `z -> scale * z + shift`
on the complex plane, with `z` in pixels from the picture's centre. Every function works on all frames at once.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from .. import align

FAINTEST_TEXTURE = 0.01  # of the mean brightness; anything fainter is taken for noise
MISMATCH = 0.25  # the difference in normalised texture at which a pixel has lost most of its vote
MAX_TINT = 1.3  # white balance scales a channel by no more; beyond it, the subject has changed colour
BLACK_VOTE = 0.03  # on exposure, where a white pixel has 1
DAMPING = np.array([2e-4, 2e-4, 8e-4, 8e-4], np.float32)  # of pan, tilt, zoom and roll, where little can be followed
NO_ZOOM = np.array([1, 1, 1e6, 1], np.float32)


class Poses(NamedTuple):
    scale: np.ndarray
    shift: np.ndarray


def blur(pictures: np.ndarray, rounds: int = 1) -> np.ndarray:
    rows, columns = (_binomial(size, rounds) for size in pictures.shape[-2:])
    return rows @ pictures @ columns.T


def halve(pictures: np.ndarray) -> np.ndarray:
    rows = pictures[..., 0::2, :] + pictures[..., 1::2, :]
    return (rows[..., 0::2] + rows[..., 1::2]) / 4


def steady(pictures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Colour pictures as the middle frame's camera would have seen them, and where each one covers that view."""
    grey = pictures.mean(axis=1)
    texture, middle = _texture(grey), len(grey) // 2
    damping = DAMPING if _has_background(grey[middle]) else DAMPING * NO_ZOOM
    poses = _chain(_steps(grey, texture, damping), middle)
    poses = _refine(texture[middle, None], texture, poses, damping, rounds=2)
    # A subject that grows or falls can pass for a moving camera. The background settles it, by outvoting the subject.
    moved, covered = _warp(texture, poses)
    if (_votes(moved - texture[middle]) - _votes(texture - texture[middle]))[covered].sum() <= 0:
        return pictures, np.ones_like(covered)
    return _warp(pictures, poses)


def match_exposure(pictures: np.ndarray, covered: np.ndarray) -> np.ndarray:
    """Give each frame and channel the gain and offset at which most of it agrees with the middle frame."""
    count = len(pictures)
    samples = pictures[..., ::2, ::2].reshape(count, 3, -1)
    seen = covered[:, ::2, ::2].reshape(count, -1, 1).astype(np.float32)
    target, weights = samples[count // 2], seen
    for _ in range(4):
        weights = weights / (weights.sum(axis=1, keepdims=True) + 1e-9)
        (mean, spread), (target_mean, target_spread) = _moments(samples, weights), _moments(target, weights)
        gain = target_spread / spread
        overall = target_spread.sum(axis=1, keepdims=True) / spread.sum(axis=1, keepdims=True)
        gain = gain.clip(overall / MAX_TINT, overall * MAX_TINT)
        offset = target_mean - gain * mean
        errors = np.square(gain * samples + offset - target).sum(axis=1)[..., None]
        typical = np.sort(errors, axis=1)[:, errors.shape[1] // 2, None]
        weights = seen / np.square(1 + errors / (typical + 1e-4))
    # Highlights that burn out in the brighter frames are cut from all. One frame may be a flash, and has no say.
    white = np.sort(gain + offset, axis=0)[1]
    return np.minimum(gain[..., None] * pictures + offset[..., None], white[..., None])


def level_exposure(pictures: np.ndarray, covered: np.ndarray) -> np.ndarray:
    """Undo each frame's gain alone. Unlike `match_exposure`, this lets a whole forest turn red."""
    count = len(pictures)
    grey = pictures[..., ::2, ::2].mean(axis=1).reshape(count, -1) + 1e-3
    middle = grey[count // 2]
    # Dark pixels say little about gain. They keep a small vote, or a subject on black would set the exposure alone.
    weights = (np.minimum(grey, middle) + BLACK_VOTE) * covered[:, ::2, ::2].reshape(count, -1)
    gain = _weighted_median(middle / grey, weights)
    gain /= np.median(gain)
    # Highlights that burn out in the brighter frames are cut from all.
    return np.minimum(gain[:, None, None, None] * pictures, without_blips(gain).min())


def fill_uncovered(pictures: np.ndarray, covered: np.ndarray) -> np.ndarray:
    """What the camera has left, or not yet reached, stays as it is in the nearest frame that shows it."""
    steps = np.diff(pictures, axis=0) * (covered[1:] & covered[:-1])[:, None]
    history, middle = np.concatenate([np.zeros_like(steps[:1]), steps]).cumsum(axis=0), len(pictures) // 2
    return pictures[middle] + history - history[middle]


def without_blips(history: np.ndarray) -> np.ndarray:
    """The median of each three frames in a row."""
    if len(history) < 5:
        return history
    before, now, after = history[:-2], history[1:-1], history[2:]
    return np.maximum(np.minimum(before, now), np.minimum(np.maximum(before, now), after))


def _weighted_median(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    order = values.argsort(axis=-1)
    totals = np.take_along_axis(weights, order, axis=-1).cumsum(axis=-1)
    half = (totals >= totals[..., -1:] / 2).argmax(axis=-1, keepdims=True)
    return np.take_along_axis(values, np.take_along_axis(order, half, axis=-1), axis=-1)[..., 0]


def _moments(samples: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Weighted mean and spread. A little of the mean is left in the spread, so that flat pictures have a gain too."""
    mean = samples @ weights
    return mean, np.sqrt(np.square(samples) @ weights - 0.99 * np.square(mean) + 1e-5)


@cache
def _binomial(size: int, rounds: int) -> np.ndarray:
    """The matrix that blurs an axis `rounds` times with the taps 1, 2, 1."""
    taps = np.maximum(0, 2 - np.abs(np.arange(size) - np.arange(size)[:, None])).astype(np.float32)
    return np.linalg.matrix_power(taps / taps.sum(axis=1, keepdims=True), rounds)


def _texture(grey: np.ndarray) -> np.ndarray:
    """Detail over local contrast: exposure drops out, and a faint background counts as much as a bold subject."""
    detail = grey - blur(grey, 4)
    floor = FAINTEST_TEXTURE * grey.mean(axis=(1, 2), keepdims=True) + 1e-3
    return detail / (blur(np.abs(detail), 4) + floor)


def _has_background(grey: np.ndarray) -> bool:
    """Whether there is detail around the border. Without any, a zoom and a growing subject look the same."""
    borders = grey[0], grey[-1], grey[:, 0], grey[:, -1]
    bends = np.concatenate([np.diff(border[::2], n=2) for border in borders])
    return bool((np.abs(bends) > FAINTEST_TEXTURE / 2).mean() > 0.2)


def _votes(errors: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.square(errors / MISMATCH))


def _steps(grey: np.ndarray, texture: np.ndarray, damping: np.ndarray) -> Poses:
    """The camera's move from each frame to the next, found coarse to fine."""
    coarse = _texture(halve(grey))
    poses = Poses(np.ones(len(grey) - 1, np.complex64), _whole_shifts(coarse))
    poses = _refine(coarse[:-1], coarse[1:], poses, damping, rounds=3)
    return _refine(texture[:-1], texture[1:], Poses(poses.scale, 2 * poses.shift), damping, rounds=2)


def _whole_shifts(texture: np.ndarray) -> np.ndarray:
    """The shift in whole pixels at which each frame correlates best with the next. It catches fast pans."""
    height, width = (size * 3 // 2 for size in texture.shape[1:])
    spectra = np.fft.rfft2(texture, (height, width))
    correlation = np.fft.irfft2(spectra[1:] * spectra[:-1].conj(), (height, width)).reshape(len(texture) - 1, -1)
    shifts = (np.fft.fftfreq(width, 1 / width) + 1j * np.fft.fftfreq(height, 1 / height)[:, None]).astype(np.complex64)
    beyond_chance = correlation.max(axis=1) > 0.4 * np.square(texture[1:]).sum(axis=(1, 2))
    return shifts.ravel()[correlation.argmax(axis=1)] * beyond_chance


def _chain(steps: Poses, origin: int) -> Poses:
    scale = np.cumprod(np.insert(steps.scale, 0, 1))
    drift = np.cumsum(np.insert(steps.shift, 0, 0) / scale)
    return Poses(scale / scale[origin], scale * (drift - drift[origin]))


def _refine(fixed: np.ndarray, moving: np.ndarray, poses: Poses, damping: np.ndarray, rounds: int) -> Poses:
    """Inverse-compositional Lucas-Kanade (Baker and Matthews 2004), reweighted so that what changed has no say."""
    count, height, width = moving.shape
    radius = max(height, width) / 2
    grid = 2 * align.grid(height, width)
    down, across = np.gradient(fixed, axis=(1, 2))
    slopes = [across, down, across * grid.real + down * grid.imag, down * grid.real - across * grid.imag]
    jacobian = np.stack(slopes, axis=1).reshape(len(fixed), 4, -1)
    for _ in range(rounds):
        moved, covered = _warp(moving, poses)
        errors = moved - fixed
        weighted = jacobian * (covered * _votes(errors)).reshape(count, 1, -1)
        step = np.linalg.solve(
            weighted @ jacobian.transpose(0, 2, 1) + np.diag(damping * height * width),
            weighted @ errors.reshape(count, -1, 1),
        )
        shift, growth = np.ascontiguousarray(step[..., 0].clip(-1, 1)).view(np.complex64).T
        scale = poses.scale / (1 + growth / radius)
        poses = Poses(scale, poses.shift - scale * shift)
    return poses


def _warp(pictures: np.ndarray, poses: Poses) -> tuple[np.ndarray, np.ndarray]:
    """Bilinear samples at each pose, and which of them fell inside the picture."""
    count, (height, width) = len(pictures), pictures.shape[-2:]
    in_sides = np.stack([poses.scale, poses.shift / max(height, width)], axis=-1)
    samples, covered = align.sample(pictures.reshape(count, -1, height, width), in_sides, align.grid(height, width))
    return samples.reshape(pictures.shape), covered
