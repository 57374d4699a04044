"""Lasting changes of the picture that are no cuts. A raw recording has them all, and is cleaned as one shot."""

from typing import Literal

import numpy as np

from .align import correlation, register
from .resemblance import BLACK, LUMA, SIDE, Looks, products

ALIGNED = 0.6  # the correlation that undoing a bump restores
MOST_ZOOM = 0.1  # a bump turns and shifts the view; a closer framing is an edit
BRIEF, LONG = 12, 200  # frames for which a scene may be hidden wholly, and partly or by night
COVERED = 0.75  # the share of the picture that something in the way may hide for long
UNCHANGED = 0.1  # the share by which flicker changes a pixel
NIGHT = 0.2  # of the day's brightness
SAME_COLOURS = 16  # mean difference in levels
GREY = 4  # levels between the channels of a picture that has no colour


def is_bump(looks: Looks, last: int, first: int) -> bool:
    """Whether the camera was knocked: the picture has moved, and moving it back restores it."""
    before, after = looks.thumbnails[[last, first]] @ LUMA
    pose = register(before, after[None])[0]
    moved = abs(pose[1]) + abs(pose[0] - 1) / 2 > 0.5 / SIDE
    return moved and abs(abs(pose[0]) - 1) < MOST_ZOOM and correlation(before, after, pose) > ALIGNED


def is_interruption(looks: Looks, last: int, first: int, similarity: float) -> bool:
    """Whether a scene is hidden here and comes back, or comes back here: a hand, fog on the lens, an infrared night.

    A film also returns to a shot, but what it shows in between is another picture throughout, and lasts.
    """
    later = np.arange(first + 1, min(first + LONG + 1, len(looks.blank)))
    earlier = np.arange(last - 1, max(last - LONG - 1, -1), -1)
    ways = _way_back(looks, last, first, later, similarity), _way_back(looks, first, last, earlier, similarity)
    looped = ways == ("gradual", "gradual")  # a time-lapse that plays again grows back into the same picture
    return any(ways) and not looped


def _way_back(
    looks: Looks, scene: int, hidden: int, beyond: np.ndarray, similarity: float
) -> Literal["abrupt", "gradual"] | None:
    """How the frame `scene` comes back among those `beyond` the frame that hides it, if it was merely hidden."""
    alike, like_hidden = (products(looks.structure[beyond], looks.structure[each]) for each in (scene, hidden))
    # Where the detail changes quickly, only the colours come back.
    colours = looks.thumbnails[[scene, hidden, *beyond], ::4, ::4].astype(np.int16)
    distances = np.abs(colours[1:] - colours[0]).mean((1, 2, 3))
    back = ((alike > similarity) & (alike > like_hidden + 0.1)) | (distances[1:] < min(SAME_COLOURS, distances[0] / 4))
    found = np.flatnonzero(back & ~looks.blank[beyond])
    if not len(found):
        return None
    if found[0] < BRIEF or _is_night(looks, scene, hidden):
        return "abrupt"
    if not _partly_seen(looks, scene, hidden, similarity):
        return None
    return "abrupt" if np.diff(alike[: found[0] + 1]).max() > 0.1 else "gradual"


def _is_night(looks: Looks, scene: int, hidden: int) -> bool:
    """By a lamp, or in infrared."""
    scene_is_grey, is_grey = np.ptp(looks.thumbnails[[scene, hidden]], axis=-1).mean((1, 2)) < GREY
    return bool(looks.brightness[hidden] < NIGHT * looks.brightness[scene] or (is_grey and not scene_is_grey))


def _partly_seen(looks: Looks, scene: int, hidden: int, similarity: float) -> bool:
    """Whether all of the scene shows dimly, or a part of it as before. Any two shots may share their shadows."""
    one, other = looks.thumbnails[[scene, hidden]].astype(np.int16)
    unchanged = (np.abs(one - other).max(-1) < UNCHANGED * one.max(-1)) & (one.max(-1) > BLACK)
    return bool(unchanged.mean() > 1 - COVERED) or looks.same_scene(scene, hidden, similarity)
