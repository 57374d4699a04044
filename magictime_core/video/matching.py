"""A handful of pictures of one scene, each aligned and lit as the first is. They are too few to show a trend."""

from collections.abc import Iterable, Iterator
from itertools import accumulate

import numpy as np
from PIL import Image, ImageFilter

from .align import IDENTITY, LEAST_BUMP, LUMA, RADIUS, is_explained, register, warp
from .analysis import thumbnail_size
from .cleaning import cells_of
from .exposure import light_on_background, relit, white_points

MOST_ZOOM = 0.2  # a camera in the hand is never as far away twice
EDGE = 1  # pixels of a thumbnail, over which a moved picture fades into the one before


def matched(pictures: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """uint8 RGB pictures of one size. The first stays as it is, and so does one that shows another scene."""
    return accumulate(pictures, matched_to)


def matched_to(earlier: np.ndarray, picture: np.ndarray) -> np.ndarray:
    """What a moved picture lacks at its edges is taken from the earlier one, so that nothing need be cropped."""
    fixed, moving = thumbnail(earlier), thumbnail(picture)
    pose = register(fixed @ LUMA, (moving @ LUMA)[None])[0]
    moved = np.abs(pose - IDENTITY) @ [RADIUS, 1] > LEAST_BUMP
    moved = moved and is_explained(fixed @ LUMA, moving @ LUMA, pose, MOST_ZOOM)
    cells = cells_of(np.stack([fixed, warp(moving, pose, fixed.shape[1::-1]) if moved else moving]))
    if (light := light_on_background(cells)).any():
        gains = np.exp([np.zeros(3), -light])
        picture = relit(picture, gains[1], white_points(cells, gains)[1])
    if not moved:
        return picture
    size = picture.shape[1], picture.shape[0]
    white = np.pad(np.full_like(fixed, 255)[2:-2, 2:-2], [(2, 2), (2, 2), (0, 0)])
    inside = Image.fromarray(warp(white, pose, fixed.shape[1::-1])[..., 0]).filter(ImageFilter.BoxBlur(EDGE))
    layers = Image.fromarray(warp(picture, pose, size)), Image.fromarray(earlier)
    return np.array(Image.composite(*layers, inside.resize(size, Image.Resampling.BILINEAR)))


def thumbnail(picture: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(picture).resize(thumbnail_size(picture), Image.Resampling.BOX))
