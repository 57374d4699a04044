"""How alike two thumbnails are in what they show, whatever the light. This is the default cascade's second vote."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .align import LUMA, blur_matrix

SIDE = 48  # thumbnails are square: a frame's shape does not matter for comparing it with its neighbours
FLAT = 1.0  # grey levels of detail that noise and compression leave in an empty frame
BLACK, WHITE = 32, 224
STILL = 12  # levels by which compression moves a border or banner
FILLED = 0.85  # more of its box than a round subject covers
REACH = 3  # thumbnail pixels that the camera may move between two frames of a shot
FINE, COARSE = blur_matrix(SIDE, 0.6), blur_matrix(SIDE, 2)


class Looks:
    """What the cascade compares, for a run of thumbnails.

    `detail` is edges and texture, without the broad shading that light changes. `structure` is detail with its
    contrast evened out, so that one lamp or caption cannot outvote the rest of the picture.
    """

    def __init__(self, thumbnails: np.ndarray) -> None:
        self.thumbnails = thumbnails = _without_bars(thumbnails)
        grey = thumbnails @ LUMA
        self.colour = np.einsum("fyxc->fc", thumbnails, dtype=np.float32) / SIDE**2 + 1
        self.brightness = self.colour @ LUMA
        self.detail = FINE @ grey @ FINE.T - COARSE @ grey @ COARSE.T
        self.strength = np.sqrt(products(self.detail, self.detail))
        contrast = np.sqrt(COARSE @ np.square(self.detail) @ COARSE.T)
        evened = self.detail / (contrast + FLAT / 2 + self.strength[:, None, None] / 4)
        self.structure = evened / (np.sqrt(products(evened, evened))[:, None, None] + 1e-3)
        self.flat = self.strength < FLAT
        unlit = (grey > BLACK / 2).mean((1, 2)) < 0.03  # but for a lamp or a time stamp
        self.blank = unlit | (self.flat & ((self.colour.max(1) < BLACK) | (self.colour.min(1) > WHITE)))

    def resemblance(self, first: int, second: int) -> float:
        """1 for the same picture and near 0 for unrelated ones, at the shift of the camera that suits them best."""
        if self.flat[first] and self.flat[second]:  # only their hue tells two plain frames apart
            hues = self.colour[[first, second]] / self.colour[[first, second]].sum(1, keepdims=True)
            return float(np.abs(hues[0] - hues[1]).sum() < 0.2)
        middle = self.structure[first, REACH:-REACH, REACH:-REACH]
        shifted = sliding_window_view(self.structure[second], middle.shape).reshape(-1, middle.size)
        energy = np.einsum("si,si->s", shifted, shifted) * np.square(middle).sum()
        return float((shifted @ middle.ravel() / np.sqrt(energy + 1e-6)).max())

    def same_layout(self, first: int, second: int) -> bool:
        """Whether broad patches of colour lie in the same places."""
        patches = self.thumbnails[[first, second]].reshape(2, 6, SIDE // 6, 6, SIDE // 6, 3).mean((2, 4))
        one, other = (patches - patches.mean((1, 2), keepdims=True)).reshape(2, -1)
        return bool(one @ other > np.linalg.norm(one) * np.linalg.norm(other) / 2)

    def relighting(self, first: int, second: int) -> float:
        """How many times brighter one frame is than the other."""
        return float(self.brightness[[first, second]].max() / self.brightness[[first, second]].min())

    def unrelated(self, first: int, second: int, similarity: float) -> bool:
        """At dusk a bright window turns dark against its wall. Its edges stay put, so they have a say too."""
        same_edges = np.vdot(_edges(self.detail[first]), _edges(self.detail[second])).real
        return self.resemblance(first, second) < similarity and same_edges < similarity / 2

    def same_scene(self, first: int, second: int, similarity: float) -> bool:
        """The most lenient vote: either the detail or the patches of colour are still in place."""
        return self.same_layout(first, second) or not self.unrelated(first, second, similarity)


def products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The mean product of each pair of pictures. For structures, that is their correlation."""
    return np.einsum("...yx,...yx->...", first, second) / SIDE**2


def _edges(detail: np.ndarray) -> np.ndarray:
    """The direction of each edge, scaled for correlating. Squaring a gradient forgets which side is the brighter."""
    down, across = np.gradient(detail)
    directions = (across + 1j * down) ** 2
    directions /= np.abs(directions) + np.median(np.abs(directions)) + FLAT
    directions -= directions.mean()
    return directions / (np.linalg.norm(directions) + 1)


def _without_bars(thumbnails: np.ndarray) -> np.ndarray:
    """Black bars, borders and banners are the same in every shot, and would make all shots alike."""
    highest = thumbnails.max(0)
    changing = (highest - thumbnails.min(0)).max(-1) > STILL
    box = changing[changing.any(1)][:, changing.any(0)]
    # Inside a border the whole picture changes. Before a still background, only the subject's own shape does.
    used = highest.max(-1) > BLACK
    if 0 < box.size < changing.size and box.mean() > FILLED:
        used &= changing
    for axis, lines in (1, np.flatnonzero(used.any(1))), (2, np.flatnonzero(used.any(0))):
        if SIDE // 4 < len(lines) < SIDE:
            thumbnails = thumbnails.take(np.linspace(lines[1], lines[-2], SIDE).round().astype(int), axis)
    return thumbnails
