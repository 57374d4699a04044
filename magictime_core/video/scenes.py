"""Which cuts begin another scene. To a cut detector, a bump, a visitor or an infrared night can look like one."""

from itertools import pairwise

import numpy as np

from .align import LUMA, blur, correlation, register
from .usable import brightness, find_dark, find_infrared

SAME_TEXTURE = 0.5  # as a correlation
SAME_SHADING = 0.1  # the deviation, as a share of the brightness
MOST_INTERRUPTIONS = 4  # shots in a row


def scene_starts(thumbnails: np.ndarray, cuts: np.ndarray, mixed: np.ndarray) -> list[int]:
    """The cuts after which the view neither goes on nor soon returns. Cross-fades have `mixed` frames."""
    edges = np.unique([0, *cuts, len(thumbnails)]).tolist()
    shots = [range(start, stop) for start, stop in pairwise(edges)]
    if len(shots) == 1:
        return []
    night, pure = _nights(thumbnails), [[frame for frame in shot if not mixed[frame]] or [*shot] for shot in shots]
    starts, shot, has_nights = [0], 0, False
    while shot < len(shots) - 1:
        for later in range(shot + 1, min(shot + MOST_INTERRUPTIONS + 2, len(shots))):
            away = night[shots[shot].stop : shots[later].start]
            brief = (~away).sum() <= (shots[later].stop - starts[-1]) / 4
            if brief and _same_view(thumbnails, pure[shot], pure[later]):
                shot, has_nights = later, has_nights or away.any()
                break
        else:
            shot += 1
            starts.append(shots[shot].start)

    # At either end there is no return to go by.
    def is_interruption(frames: np.ndarray) -> bool:
        return len(frames) <= len(night) // 40 or (has_nights and frames.mean() > 0.8)

    return [start for start in starts[1:] if not (is_interruption(night[:start]) or is_interruption(night[start:]))]


def _nights(thumbnails: np.ndarray) -> np.ndarray:
    cells = thumbnails[:, 2::4, 2::4].reshape(len(thumbnails), -1, 3).transpose(0, 2, 1).astype(np.float32)
    night = find_dark(brightness(cells))
    if not night.all():
        night[~night] = find_infrared(cells[~night])
    return night


def _same_view(thumbnails: np.ndarray, earlier: list[int], later: list[int]) -> bool:
    """Compare the frames nearest each other, then a pair further in, clear of any dusk or fog."""
    for depth in 0, 8:
        frames = earlier[-1 - min(depth, len(earlier) // 2)], later[min(depth, len(later) // 2)]
        colours = thumbnails[list(frames)] + np.float32(1)
        one, other = colours @ LUMA
        if correlation(one, other, register(one, other[None])[0]) > SAME_TEXTURE:
            return True
        shading = blur(colours.transpose(0, 3, 1, 2), 3) / colours.mean((1, 2, 3), keepdims=True)
        if (shading[0] - shading[1]).std() < SAME_SHADING:  # a scene with too little texture to go by
            return True
    return False
