"""The score: how clearly a clip's subject turns into something else, rather than moves.

Movement only rearranges a picture's colours, while growing, melting and ripening make new ones. Sorting each frame's
pixels removes the arrangement. So the distance between two sorted frames (the Wasserstein distance) is a part of their
difference that no movement explains. Amounts are taken per changing pixel, so that a plain ground drops out.
"""

import numpy as np

from .camera import blur, fill_uncovered, level_exposure, without_blips

FLOW_WINDOW, SURROUNDINGS = 8, 32  # rounds of blurring, for deviations of 2 and 4 pixels
NOISE = 0.02  # the least contrast that a change is measured against; from black to white is 1
MOTION_FREE, MOTION_PER_GAIN = 0.01, 0.25  # growth moves things too: the motion per frame that halves the score
EXTENT_POWER = 0.1  # a whole tower beats its first floor, yet a speck in a busy picture keeps most of its score
CROSS_FADE = (0.4, 0.7)  # the evidence at which the score starts to fall, and at which it is gone
OPPONENTS = np.array([[1 / 3, 1 / 3, 1 / 3], [1, -1, 0], [-0.5, -0.5, 1]], np.float32)  # grey, red-green, blue-yellow
TINY = 1e-6


def transformation(pictures: np.ndarray, steadied: np.ndarray, covered: np.ndarray) -> float:
    """From 0 to 1, given small pictures [frames, 3, height, width] and what `camera.steady` makes of them."""
    levelled = fill_uncovered(level_exposure(steadied, covered), covered)
    # Sorted one by one, red, green and blue would all say much the same as brightness.
    scene = without_blips(np.einsum("oc,tchw->tohw", OPPONENTS, levelled))
    palettes = np.sort(scene.reshape(len(scene), 3, -1))
    # The two frames that differ most need not be the clip's ends: dough rises and sinks again.
    first, last = sorted(divmod(int(squared_distances(palettes).argmax()), len(scene)))
    ends = scene[[first, last]]
    change, steps = scene[last] - scene[first], np.diff(scene, axis=0)
    new, new_steps = palettes[last] - palettes[first], np.diff(palettes, axis=0)

    # A flower brings new colours. A house that is built brings few, but no flow of its pixels explains it.
    gain = _depth(change) * max(_share(new, change), _share(_not_flow(scene[first : last + 1]), change))
    extent = _share(change, (ends - np.median(ends, axis=(2, 3), keepdims=True)) / 2)
    strength = gain**2 / (gain**2 + (NOISE + _contrast(ends, change)) ** 2) * extent**EXTENT_POWER

    directness = max(_share(change, steps), _share(new, new_steps))
    motion = _depth(steps) * (1 - _share(new_steps, steps))
    calm = 1 / (1 + (motion / (MOTION_FREE + MOTION_PER_GAIN * gain * _share(change, steps))) ** 4)
    one_scene = (1 - _largest_step(scene)) * np.interp(_cross_fade(pictures), CROSS_FADE, (1, 0))
    return float(strength * directness * calm * one_scene)


def squared_distances(frames: np.ndarray) -> np.ndarray:
    """Between every two frames."""
    products = _products(frames)
    return np.maximum(0, products.diagonal() + products.diagonal()[:, None] - 2 * products)


def _products(frames: np.ndarray) -> np.ndarray:
    points = frames.reshape(len(frames), -1).astype(np.float64)
    return points @ points.T


def _depth(differences: np.ndarray) -> float:
    """How much a changing pixel changes: a mean in which each has the weight of its own change."""
    sizes = np.abs(differences).sum(axis=-3)
    return float(np.square(sizes).sum() / (sizes.sum() + TINY))


def _share(part: np.ndarray, whole: np.ndarray) -> float:
    return min(1, float(np.abs(part).sum() / (np.abs(whole).sum() + TINY)))


def _contrast(ends: np.ndarray, change: np.ndarray) -> float:
    """Around the changing pixels, in the plainer of the two frames. A bold edge need only slip to change a lot."""
    contrast = blur(np.abs(ends - blur(ends, SURROUNDINGS)).sum(axis=1).min(axis=0), SURROUNDINGS)
    return float((contrast * np.abs(change)).sum() / (np.abs(change).sum() + TINY))


def _not_flow(frames: np.ndarray) -> np.ndarray:
    """The change that is left when each step is explained, as far as it can be, by Lucas-Kanade optical flow."""
    steps = np.diff(frames, axis=0)
    dy, dx = np.gradient((frames[1:] + frames[:-1]) / 2, axis=(2, 3))
    terms = np.stack([dx * dx, dx * dy, dy * dy, dx * steps, dy * steps]).sum(axis=2, keepdims=True)
    xx, xy, yy, xt, yt = blur(terms, FLOW_WINDOW)
    xx, yy = xx + 10 * TINY, yy + 10 * TINY  # flat ground stays where it is
    flowed = (dx * (yy * xt - xy * yt) + dy * (xx * yt - xy * xt)) / (xx * yy - xy * xy)
    return (steps - flowed).sum(axis=0)


def _largest_step(frames: np.ndarray) -> float:
    """As a share of the whole change. It is 1 for a cut."""
    distances = squared_distances(frames)
    return distances.diagonal(1).max() / (distances.max() + TINY)


def _cross_fade(pictures: np.ndarray) -> float:
    """Near 1 if two frames share no detail, and the frame midway is their mean, with the faint detail of a mean."""
    first, last = np.triu_indices(len(pictures), 2)
    first, last = (ends[(last - first) % 2 == 0] for ends in (first, last))
    middle = (first + last) // 2

    apart = squared_distances(pictures)
    mixed = 2 - 2 * (apart[first, middle] + apart[middle, last]) / (apart[first, last] + TINY)

    grey = pictures.mean(axis=1)
    products = _products(grey - blur(grey, 2))
    contrast = np.sqrt(products.diagonal())
    most_in_common = contrast[first] * contrast[last]
    not_in_common = most_in_common - products[first, last]
    lost = np.square((contrast[first] + contrast[last]) / 2) - np.square(contrast[middle])
    unrelated, faint = not_in_common / (most_in_common + TINY), 2 * lost / (not_in_common + TINY)
    return np.minimum.reduce([mixed, unrelated, faint]).max(initial=0)
