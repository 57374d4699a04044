"""One scene, from raw thumbnails to which of them are usable, how to correct them and how far along each is."""

import numpy as np

from . import exposure, usable
from .align import (
    IDENTITY,
    LUMA,
    MOST_CROP,
    RADIUS,
    blur,
    border,
    correlation,
    crop_to_common,
    grid,
    register,
    sample,
    stabilise,
    track,
)
from .progress import LEAST_CHANGED, measure_progress, moving_span
from .series import chunks, running_median, runs

CELLS = 40  # along the longer side of the pictures in which light and change are measured
BURNT_OUT = 0.87  # a frame that needs less gain than this, and stands out even then, has lost its highlights
MOVED = 0.02  # of the picture
SLIDE = 0.12  # of the picture: a camera that travels further does so on purpose
GROSS, FINE = 16, 3  # the faintest jolt that counts as a visitor, in levels, before and after cleaning

# What is known of a frame. `reason` is a key of `analysis.REASONS`, or empty. `doubt`, from 0 to 1, is how unlike its
# neighbours it is. `gains` and `whites` are for `exposure.relight`, and `pose` is for `align.warp`.
ROW = np.dtype(
    [("reason", "U8"), ("progress", "f8"), ("doubt", "f4"), ("gains", "f4", 3), ("whites", "f4", 3), ("pose", "c8", 2)]
)


def clean_scene(thumbnails: np.ndarray, times: np.ndarray, reasons: np.ndarray) -> tuple[np.ndarray, float]:
    """A `ROW` for each uint8 thumbnail, and the share of the picture that changes. `reasons` are known already."""
    rows = np.zeros(len(thumbnails), ROW)
    rows["reason"], rows["gains"], rows["whites"], rows["pose"] = reasons, 1, 255, IDENTITY
    grey, cells, detail = _measure(thumbnails)
    _screen(rows["reason"], grey, cells, detail)
    kept = np.flatnonzero(rows["reason"] == "")
    if len(kept) < 2:
        return rows, 0.0

    tracked = track(grey[kept])
    rows["pose"][kept] = poses = stabilise(grey[kept], times[kept], tracked)
    travels = (np.abs(tracked - poses) @ [RADIUS, 1]).max() > SLIDE
    offsets = np.zeros(len(rows), complex)  # how far each frame's cells are from being aligned
    offsets[kept] = tracked[:, 1]
    if (poses != IDENTITY).any():
        size = grey.shape[:0:-1]
        # Light and change are best measured where nothing moves at all, not even smoothly.
        locked = crop_to_common(poses if travels else tracked, *size)
        cells[kept], offsets[kept] = _aligned_cells(thumbnails, kept, locked), offsets[kept] - locked[:, 1]
        if not all(_is_plain(border(thumbnails[frame])) for frame in kept[:: len(kept) // 8 + 1]):
            poses = crop_to_common(poses, *size)
            rows["pose"][kept] = poses if np.median(np.abs(poses[:, 0])) > 1.05 * MOST_CROP else IDENTITY

    kept, cells = _level(rows, cells, times, offsets, travels)
    progress, changed = measure_progress(exposure.discount_light(cells))
    rows["progress"] = np.interp(times, times[kept], progress)
    rows["doubt"][kept] = _doubts(cells, rows["gains"][kept])
    if changed >= LEAST_CHANGED:
        rows["reason"][np.setdiff1d(kept, kept[moving_span(progress)])] = "still"
    return rows, changed


def _level(
    rows: np.ndarray, cells: np.ndarray, times: np.ndarray, offsets: np.ndarray, travels: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Fill in the gains, and drop the frames that stand out even with theirs. Returns the rest, and their new cells.

    Such frames also spoil the gains of others, so those are measured once more without them.
    """
    for last_round in False, True:
        kept = np.flatnonzero(rows["reason"] == "")
        light = exposure.track_light(cells[kept])
        flash = usable.find_flashes(light @ LUMA)
        rows["reason"][kept[flash]] = "flash"
        kept, light = kept[~flash], light[~flash]
        if flash.any() and not last_round:
            light = exposure.track_light(cells[kept])
        rows["gains"][kept] = gains = exposure.level(cells[kept], times[kept], light, travels)
        rows["whites"][kept] = exposure.white_points(cells[kept], gains)
        levelled = exposure.relight(cells[kept], rows["gains"][kept, :, None], rows["whites"][kept, :, None])
        blocked = usable.find_blocked(levelled, FINE)
        for start, stop in runs(blocked):  # a frame that merely could not be aligned shows the scene
            beside = offsets[kept[[max(0, start - 1), min(stop, len(kept) - 1)]]]
            blocked[start:stop] = (np.abs(offsets[kept[start:stop], None] - beside) < MOVED).any(axis=1)
        rows["reason"][kept[blocked]] = np.where(gains[blocked].max(axis=1) < BURNT_OUT, "flash", "blocked")
        if not blocked.any():
            break
    return kept[~blocked], levelled[~blocked]


def _screen(reasons: np.ndarray, grey: np.ndarray, cells: np.ndarray, detail: np.ndarray) -> None:
    """Give their reasons to the frames that would lead alignment and levelling astray."""
    whole = np.flatnonzero(reasons == "")
    if not len(whole):
        return
    light = usable.brightness(cells[whole])
    dark, infrared = usable.find_nights(cells[whole], light)
    reasons[whole[dark | usable.find_twilight(light, dark | infrared)]] = "night"
    reasons[whole[infrared]] = np.where(light[infrared] > exposure.KNEE[0], "flash", "infrared")

    lit = np.flatnonzero(reasons == "")
    if len(lit) < 4:
        return
    light = light[np.searchsorted(whole, lit)]
    blocked = usable.find_blocked(cells[lit] * (np.median(light) / light)[:, None, None], GROSS, tolerance=12)
    reasons[lit[usable.find_fog(detail[lit] / light)]] = "fog"
    for start, stop in runs(blocked):
        blocked[start:stop] = ~_only_moved(grey[lit[start - 1 if start else stop]], grey[lit[start:stop]])
    reasons[lit[blocked]] = "blocked"
    reasons[lit[usable.find_flashes(np.log(light))]] = "flash"


def _only_moved(clear: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Which grey thumbnails show the same as `clear` from another place, as when a camera is knocked and put back."""
    fixed, moving = clear.astype(np.float32), others.astype(np.float32)
    poses = np.concatenate([register(fixed, moving[part]) for part in chunks(len(moving))])
    return np.array(
        [abs(pose[1]) > MOVED and correlation(fixed, each, pose) > 0.6 for each, pose in zip(moving, poses)]
    )


def _is_plain(pixels: np.ndarray) -> bool:
    """A plain backdrop can be extended. A crop might cut the subject."""
    return bool(np.abs(pixels - np.median(pixels, axis=0)).max() < 8)


def _cell_shape(height: int, width: int) -> tuple[int, int]:
    return max(2, round(height * CELLS / max(height, width))), max(2, round(width * CELLS / max(height, width)))


def _planes(thumbnails: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(thumbnails.transpose(0, 3, 1, 2), np.float32)


def cells_of(thumbnails: np.ndarray) -> np.ndarray:
    return _measure(thumbnails)[1]


def _measure(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each thumbnail in grey, as cells, and the strength of its detail.

    Detail counts in the channel that has most: yellow on white has little in grey, but is no fog.
    """
    count, height, width = thumbnails.shape[:3]
    shape = _cell_shape(height, width)
    grey, detail = np.empty((count, height, width), np.uint8), np.empty(count, np.float32)
    cells = np.empty((count, 3, shape[0] * shape[1]), np.float32)
    for part in chunks(count):
        planes = _planes(thumbnails[part])
        grey[part] = (LUMA @ planes.reshape(len(planes), 3, -1)).reshape(-1, height, width) + 0.5
        cells[part] = blur(planes, max(height, width) / CELLS / 2, shape).reshape(len(planes), 3, -1)
        detail[part] = (planes[..., 2::2, 2::2] - planes[..., :-2:2, :-2:2]).std((2, 3)).max(axis=1)
    return grey, cells, detail


def _aligned_cells(thumbnails: np.ndarray, frames: np.ndarray, poses: np.ndarray) -> np.ndarray:
    height, width = thumbnails.shape[1:3]
    points, parts = grid(*_cell_shape(height, width)), []
    for part in chunks(len(frames)):
        blurred = blur(_planes(thumbnails[frames[part]]), max(height, width) / CELLS / 2)
        parts.append(sample(blurred, poses[part], points)[0].reshape(len(blurred), 3, -1))
    return np.concatenate(parts)


def _doubts(cells: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Of two frames that are equally far along, the better is more like its neighbours and needs less correction."""
    steps = np.sqrt(np.square(np.diff(cells, axis=0)).mean((1, 2)))
    if not len(steps):
        return np.zeros(len(cells))
    nearer = np.minimum(np.append(steps[0], steps), np.append(steps, steps[-1]))
    oddness = nearer / (running_median(nearer, min(8, len(steps)), "reflect") + 1) - 1.5
    return (oddness.clip(0) + np.abs(np.log(gains)).max(axis=1)).clip(max=1)
