"""Which cuts begin another scene. To a cut detector, a bump, a visitor or an infrared night can look like one."""

from itertools import pairwise

import numpy as np

from .align import LUMA, blur, correlation, register
from .series import runs
from .usable import brightness, find_nights

SAME_TEXTURE = 0.4  # as a correlation
SAME_SHADING = 0.1  # the deviation, as a share of the brightness
MOST_INTERRUPTIONS = 4  # shots in a row


def scene_starts(thumbnails: np.ndarray, cuts: np.ndarray, mixed: np.ndarray) -> list[int]:
    """The cuts after which the view neither goes on nor soon returns. Cross-fades have `mixed` frames."""
    if not len(cuts):
        return []
    night = _nights(thumbnails)
    usual = _usual_nights(thumbnails, night)  # the view may change a lot overnight, but nobody cut it
    cuts = np.array([cut for cut in cuts if not usual[max(0, cut - 3) : cut + 3].any()], int)
    shots = [range(*edges) for edges in pairwise(np.unique([0, *cuts, len(thumbnails)]).tolist())]
    pure = [[frame for frame in shot if not (mixed[frame] or night[frame])] or [*shot] for shot in shots]
    starts, shot = [0], 0
    while shot < len(shots) - 1:
        for later in range(shot + 1, min(shot + MOST_INTERRUPTIONS + 2, len(shots))):
            brief = shots[later].start - shots[shot].stop <= (shots[later].stop - starts[-1]) / 4
            if brief and _same_view(thumbnails, pure[shot], pure[later]):
                shot = later
                break
        else:
            shot += 1
            starts.append(shots[shot].start)
    rim = len(thumbnails) // 40  # at either end there is no return to go by, but so short a shot is no scene
    return [start for start in starts if rim < start < len(thumbnails) - rim]


def _usual_nights(thumbnails: np.ndarray, night: np.ndarray) -> np.ndarray:
    """The nights after which the same view is back, and others about as long. The rest are dark or grey shots."""
    days = [list(range(*day)) for day in runs(~night)][:8]
    lengths = [later[0] - earlier[-1] for earlier, later in pairwise(days) if _same_view(thumbnails, earlier, later)]
    usual = night.copy()
    for start, stop in runs(night):
        usual[start:stop] = stop - start < 4 * max(lengths, default=0)
    return usual


def _nights(thumbnails: np.ndarray) -> np.ndarray:
    cells = thumbnails[:, 2::4, 2::4].reshape(len(thumbnails), -1, 3).transpose(0, 2, 1).astype(np.float32)
    return np.logical_or(*find_nights(cells, brightness(cells)))


def _same_view(thumbnails: np.ndarray, earlier: list[int], later: list[int]) -> bool:
    """Compare the frames nearest each other, then pairs further in, clear of any dusk, fog or visitor."""
    for depth in 0, 8, 32:
        frames = earlier[-1 - min(depth, len(earlier) // 2)], later[min(depth, len(later) // 2)]
        colours = thumbnails[list(frames)] + np.float32(1)
        one, other = colours @ LUMA
        if correlation(one, other, register(one, other[None])[0]) > SAME_TEXTURE:
            return True
        shading = blur(colours.transpose(0, 3, 1, 2), 3) / colours.mean((1, 2, 3), keepdims=True)
        if (shading[0] - shading[1]).std() < SAME_SHADING:  # a scene with too little texture to go by
            return True
    return False
