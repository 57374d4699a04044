"""Finding how the camera moved, and undoing its bumps and shake.

A pose is two complex numbers, `scale` and `shift`. What belongs at `z` lies at `scale * z + shift` in the frame, where
`z` is x + iy from the centre, in units of the longer side. So one pose serves a frame at any size.
"""

from functools import lru_cache

import numpy as np
from PIL import Image

from .clips import Size
from .series import jitter, key_blocks, running_median, trend

IDENTITY = np.array([1, 0], complex)
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
RADIUS = 0.35  # a typical pixel's distance from the centre, which makes a turn comparable with a shift
LEAST_SHAKE, LEAST_BUMP = 0.25 / 512, 1.5 / 512
MOST_CROP = 0.65  # of each side is always kept
MATCH = 0.3  # the correlation of textures below which two pictures have nothing to be aligned by
# Undoing a true move of the camera leaves at most this much of the difference between two frames: with a background,
# and without one.
EXPLAINED = 0.7, 0.5
MOST_ZOOM = 0.04  # a bump does not bring the camera nearer, but a subject grows


@lru_cache(64)
def blur_matrix(size: int, sigma: float, samples: int = 0) -> np.ndarray:
    """Blurs along one axis, and shrinks it to `samples`. On thumbnails this is far quicker than a convolution."""
    centres = (np.arange(samples or size) + 0.5) * size / (samples or size) - 0.5
    weights = np.exp(-0.5 * (np.subtract.outer(centres, range(size)) / sigma) ** 2).round(4)  # tiny weights are slow
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def blur(pictures: np.ndarray, sigma: float, shape: tuple[int, int] = (0, 0)) -> np.ndarray:
    """Blur the last two axes, and shrink them to `shape`."""
    height, width = pictures.shape[-2:]
    across = pictures.reshape(-1, width) @ blur_matrix(width, sigma, shape[1]).T
    return blur_matrix(height, sigma, shape[0]) @ across.reshape(*pictures.shape[:-1], -1)


def compose(outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
    """The pose that applies `inner`, then `outer`."""
    return np.stack([outer[..., 0] * inner[..., 0], outer[..., 0] * inner[..., 1] + outer[..., 1]], -1)


def invert(poses: np.ndarray) -> np.ndarray:
    return np.stack([1 / poses[..., 0], -poses[..., 1] / poses[..., 0]], -1)


def grid(height: int, width: int) -> np.ndarray:
    """Each pixel's `z`."""
    points = np.arange(width) - (width - 1) / 2 + 1j * (np.arange(height)[:, None] - (height - 1) / 2)
    return (points / max(height, width)).astype(np.complex64)


def sample(pictures: np.ndarray, poses: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[frames, channels, height, width] at a grid of points, bilinearly, and which points fell inside each frame."""
    count, channels, height, width = pictures.shape
    scale, shift = (poses * max(height, width)).astype(np.complex64).T[..., None, None]
    places = scale * points + shift
    x, y = places.real + (width - 1) / 2, places.imag + (height - 1) / 2
    inner_x, inner_y = x.clip(0, width - 1.001), y.clip(0, height - 1.001)
    left, top = np.floor(inner_x), np.floor(inner_y)
    planes = np.arange(0, pictures.size, height * width).reshape(count, channels, 1, 1)
    corners, flat = planes + (top * width + left).astype(np.intp)[:, None], pictures.ravel()
    a, b, c, d = (flat[offset:].take(corners) for offset in (0, 1, width, width + 1))
    right, down = (inner_x - left)[:, None], (inner_y - top)[:, None]
    upper = a + (b - a) * right
    return upper + (c + (d - c) * right - upper) * down, np.abs(x - inner_x) + np.abs(y - inner_y) < 0.1


def warp(frame: np.ndarray, pose: np.ndarray, size: Size) -> np.ndarray:
    """A uint8 frame as the pose shows it, covering `size` and cropped in the centre. It should be about that large."""
    height, width = frame.shape[:2]
    step = pose[0] * min(width / size[0], height / size[1])
    corner = complex(width, height) / 2 + pose[1] * max(width, height) - step * complex(*size) / 2
    matrix = step.real, -step.imag, corner.real, step.imag, step.real, corner.imag
    ground = tuple(np.median(border(frame), axis=0).astype(int).tolist())
    picture = Image.fromarray(frame)
    return np.array(picture.transform(size, Image.Transform.AFFINE, matrix, Image.Resampling.BICUBIC, fillcolor=ground))


def border(picture: np.ndarray) -> np.ndarray:
    return np.concatenate([picture[0], picture[-1], picture[:, 0], picture[:, -1]])


def texture(grey: np.ndarray) -> np.ndarray:
    """Detail over local contrast. Light drops out, and a faint background counts as much as a bold subject."""
    detail = blur(grey, 1) - blur(grey, 3)
    noise = 0.01 * grey.mean((-2, -1), keepdims=True) + 0.5
    return detail / (blur(np.abs(detail), 4) + noise)


def register(fixed: np.ndarray, moving: np.ndarray) -> np.ndarray:
    """The pose at which each of the grey thumbnails `moving` shows `fixed`. Where none does, it is the identity."""
    both = np.concatenate([fixed[None], moving])
    coarse, fine = texture(blur(both, 0.8, (len(fixed) // 2, fixed.shape[1] // 2))), texture(both)
    poses = np.stack([np.ones(len(moving)), _whole_shifts(coarse[0], coarse[1:])], -1)
    poses, _ = _refine(coarse[0], coarse[1:], poses, rounds=8)
    poses, match = _refine(fine[0], fine[1:], poses, rounds=4)
    return np.where(((match > MATCH) & (np.abs(poses[:, 0] - 1) < 0.3))[:, None], poses, IDENTITY)


def correlation(fixed: np.ndarray, moving: np.ndarray, pose: np.ndarray) -> float:
    """How well the textures of two grey thumbnails agree at a pose: 1 for the same picture, 0 for unrelated ones."""
    return float(_refine(texture(fixed), texture(moving[None]), pose[None], rounds=0)[1][0])


def _whole_shifts(fixed: np.ndarray, moving: np.ndarray) -> np.ndarray:
    """The shift in whole pixels that correlates best. It catches bumps that are too large for `_refine`."""
    height, width = fixed.shape
    scores = np.fft.irfft2(np.fft.rfft2(moving) * np.fft.rfft2(fixed).conj(), fixed.shape).reshape(len(moving), -1)
    shifts = (np.fft.fftfreq(width) * width + 1j * np.fft.fftfreq(height)[:, None] * height).ravel() / max(fixed.shape)
    return shifts[(scores * (1 - 2 * np.abs(shifts))).argmax(1)]  # in a repeating pattern, the nearest match


def _refine(fixed: np.ndarray, moving: np.ndarray, poses: np.ndarray, rounds: int) -> tuple[np.ndarray, np.ndarray]:
    """Better poses, and the correlation at each. Regions that have changed lose their say.

    This is inverse-compositional Lucas-Kanade (Baker and Matthews 2004), with Geman-McClure weights.
    """
    side, inner = max(fixed.shape), np.s_[2:-2:2, 2:-2:2]
    points, target = grid(*fixed.shape)[inner], fixed[inner]
    down, across = (slope[inner] for slope in np.gradient(fixed))
    x, y = points.real / RADIUS, points.imag / RADIUS
    jacobian = np.stack([across * x + down * y, down * x - across * y, across, down]).reshape(4, -1)
    squares = (jacobian[:, None] * jacobian).reshape(16, -1).T
    steep = np.square(across) + np.square(down) + 1e-9
    moved, inside = sample(moving[:, None], poses, points)
    for _ in range(rounds):
        errors = (moved[:, 0] - target) * inside
        local = blur(np.square(errors), 1)
        typical = 1 / np.average(1 / (local + 1e-3), (1, 2), np.broadcast_to(steep, local.shape), keepdims=True)
        weights = (inside / np.square(1 + local / (3 * typical))).reshape(len(moving), -1)
        normal = (weights @ squares).reshape(-1, 4, 4) + 1e-5 * target.size * np.eye(4)
        step = np.linalg.solve(normal, ((weights * errors.reshape(weights.shape)) @ jacobian.T)[..., None])[..., 0]
        growth, shift = np.ascontiguousarray(step.clip(-1, 1) / side).view(complex).T
        poses = compose(poses, invert(np.stack([1 + growth / RADIUS, shift], -1)))
        if np.abs(step).max() < 0.03:
            break
        moved, inside = sample(moving[:, None], poses, points)
    one, other = moved[:, 0] * inside, target * inside
    energy = np.square(one).sum((1, 2)) * np.square(other).sum((1, 2))
    return poses, (one * other).sum((1, 2)) / np.sqrt(energy + 1e-6)


def track(grey: np.ndarray) -> np.ndarray:
    """Each uint8 thumbnail's pose against the first. A subject that grows or leans makes it drift."""
    poses = np.tile(IDENTITY, (len(grey), 1))
    for key, block in key_blocks(len(grey)):
        poses[block] = compose(register(grey[key].astype(np.float32), grey[block].astype(np.float32)), poses[key])
    return poses


def stabilise(grey: np.ndarray, times: np.ndarray, tracked: np.ndarray) -> np.ndarray:
    """Poses that undo bumps and shake, given `track(grey)`. Smooth moves stay: they are a slider's or the subject's."""
    still = np.tile(IDENTITY, (len(grey), 1))
    if len(grey) < 3:
        return still

    def is_camera(frame: int) -> bool:
        move = compose(tracked[frame], invert(tracked[frame - 1]))
        return is_explained(grey[frame - 1].astype(np.float32), grey[frame].astype(np.float32), move)

    scale, shift = tracked.T
    path = np.stack([RADIUS * np.log(np.abs(scale)), RADIUS * np.unwrap(np.angle(scale)), shift.real, shift.imag], -1)
    steps, gaps = np.diff(path, axis=0), np.diff(times)[:, None] / np.diff(times).min()
    velocity = running_median(steps / gaps, min(7, len(steps) - 1), "reflect")
    speed, shake = np.linalg.norm(velocity, axis=1), max(map(jitter, path.T))
    trials = np.unique(np.linspace(1, len(grey) - 1, 12).astype(int))
    shaky = shake > max(LEAST_SHAKE, np.median(speed) / 2) and np.mean(list(map(is_camera, trials))) > 1 / 3

    # Over a night, where the camera would have got to is less certain.
    least = LEAST_BUMP + (4 * shake + 2 * speed) * np.sqrt(gaps[:, 0]) + shake * gaps[:, 0]
    jumps = np.append(False, np.linalg.norm(steps - velocity * gaps, axis=1) > least)
    line, levels = trend(times, path, jumps, hidden=5 if shaky else 0)
    bumps = np.diff(levels, axis=0, prepend=levels[:1])
    bumps[[frame for frame in np.flatnonzero(jumps).tolist() if not is_camera(frame)]] = 0
    bumps[_slider_steps(bumps)] = 0
    unwanted = np.cumsum(bumps, axis=0) + (path - line - levels) * shaky
    if not unwanted.any():
        return still
    kept = np.ascontiguousarray(path - unwanted + np.median(unwanted, axis=0)).view(complex)
    return compose(tracked, invert(np.stack([np.exp(kept[:, 0] / RADIUS), kept[:, 1]], -1)))


def is_explained(first: np.ndarray, second: np.ndarray, move: np.ndarray, most_zoom: float = MOST_ZOOM) -> bool:
    """Whether the whole picture made that move. A subject that changes can pass for one, but not throughout."""
    points, (one, other) = grid(*first.shape)[3:-3, 3:-3], texture(np.stack([first, second]))
    moved, inside = sample(other[None, None], move[None], points)
    after, before = (np.abs(each - one[3:-3, 3:-3])[inside[0]].sum() for each in (moved[0, 0], other[3:-3, 3:-3]))
    alone = (np.abs(one) > 0.2).mean() < 0.4  # on a plain ground, nothing can contradict the subject
    return bool(after < EXPLAINED[alone.item()] * before and abs(abs(move[0]) - 1) < most_zoom)


def _slider_steps(bumps: np.ndarray) -> np.ndarray:
    """A slider that stops for several photos moves in jumps too, but they are alike and all go the same way."""
    sizes = np.linalg.norm(bumps, axis=1)
    if np.count_nonzero(sizes) < 5:
        return np.zeros(len(bumps), bool)
    usual = np.median(bumps[sizes > 0], axis=0)
    along = bumps @ usual > 0.7 * sizes * np.linalg.norm(usual)
    return along & (along.sum() > 0.7 * np.count_nonzero(sizes))


def crop_to_common(poses: np.ndarray, width: int, height: int) -> np.ndarray:
    """Zoom in until no frame shows an empty edge. A frame that would cost too much is moved less than it needs."""
    half = np.array([width, height]) / max(width, height) / 2
    corners = np.array([1 + 1j, 1 - 1j, -1 + 1j, -1 - 1j])
    corners = corners.real * half[0] + 1j * corners.imag * half[1]
    centres = invert(poses)[:, 1]
    centre = complex(centres.real.min() + centres.real.max(), centres.imag.min() + centres.imag.max()) / 2
    reach, middles = _pairs(poses[:, :1] * corners), _pairs(poses[:, 0] * centre + poses[:, 1])
    reach = np.abs(reach).max(axis=1)
    zoom = min(np.clip(((half - np.abs(middles)) / reach).min(), MOST_CROP, 1), (half / reach).min())
    room = half - zoom * reach
    return np.stack([poses[:, 0] * zoom, middles.clip(-room, room) @ [1, 1j]], -1)


def _pairs(points: np.ndarray) -> np.ndarray:
    return np.stack([points.real, points.imag], -1)
