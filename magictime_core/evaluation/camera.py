"""Undoing what the camera did to a clip: its pans, zooms and rolls, and its changes of exposure.

Pictures are small float arrays, [frames, ..., height, width]. A camera pose is the similarity `z -> scale * z + shift`
on the complex plane, with `z` in pixels from the picture's centre. Every function works on all frames at once.
"""

from typing import NamedTuple

import numpy as np

FAINTEST_TEXTURE = 0.01  # of the mean brightness; anything fainter is taken for noise
MISMATCH = 0.25  # the difference in normalised texture at which a pixel has lost most of its vote
MAX_TINT = 1.3  # white balance scales a channel by no more; beyond it, the subject has changed colour
DAMPING = np.array([2e-4, 2e-4, 8e-4, 8e-4], np.float32)  # of pan, tilt, zoom and roll, where little can be followed
NO_ZOOM = np.array([1, 1, 1e6, 1], np.float32)


class Poses(NamedTuple):
    scale: np.ndarray
    shift: np.ndarray


def blur(pictures: np.ndarray) -> np.ndarray:
    rows, columns = (_binomial(size) for size in pictures.shape[-2:])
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


def _moments(samples: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Weighted mean and spread. A little of the mean is left in the spread, so that flat pictures have a gain too."""
    mean = samples @ weights
    return mean, np.sqrt(np.square(samples) @ weights - 0.99 * np.square(mean) + 1e-5)


def _binomial(size: int) -> np.ndarray:
    taps = np.maximum(0, 2 - np.abs(np.arange(size) - np.arange(size)[:, None])).astype(np.float32)
    return taps / taps.sum(axis=1, keepdims=True)


def _texture(grey: np.ndarray) -> np.ndarray:
    """Detail over local contrast: exposure drops out, and a faint background counts as much as a bold subject."""
    rows, columns = (np.linalg.matrix_power(_binomial(size), 4) for size in grey.shape[-2:])
    detail = grey - rows @ grey @ columns.T
    floor = FAINTEST_TEXTURE * grey.mean(axis=(1, 2), keepdims=True) + 1e-3
    return detail / (rows @ np.abs(detail) @ columns.T + floor)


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


def _grid(height: int, width: int) -> np.ndarray:
    return (np.arange(width) - (width - 1) / 2 + 1j * (np.arange(height)[:, None] - (height - 1) / 2)).astype("c8")


def _refine(fixed: np.ndarray, moving: np.ndarray, poses: Poses, damping: np.ndarray, rounds: int) -> Poses:
    """Inverse-compositional Lucas-Kanade (Baker and Matthews 2004), reweighted so that what changed has no say."""
    count, height, width = moving.shape
    radius = max(height, width) / 2
    grid = _grid(height, width) / radius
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
    points = poses.scale[:, None, None] * _grid(height, width) + poses.shift[:, None, None]
    x, y = points.real + (width - 1) / 2, points.imag + (height - 1) / 2
    inside_x, inside_y = x.clip(0, width - 1.001), y.clip(0, height - 1.001)
    covered = np.abs(x - inside_x) + np.abs(y - inside_y) < 0.25
    left, top = np.floor(inside_x), np.floor(inside_y)
    planes = np.arange(pictures.size, step=height * width).reshape(count, -1, 1, 1)
    corner = planes + (top * width + left).astype(np.intp)[:, None]
    flat, right, lower = pictures.ravel(), (inside_x - left)[:, None], (inside_y - top)[:, None]
    a, b, c, d = (flat[offset:].take(corner) for offset in (0, 1, width, width + 1))
    upper = a + (b - a) * right
    return (upper + (c + (d - c) * right - upper) * lower).reshape(pictures.shape), covered
