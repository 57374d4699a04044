"""Telling a sequence of one scene from a folder of unrelated pictures, by a sample of them."""

from itertools import pairwise

import numpy as np

from ..errors import MagicTimeError
from .clips import Clip
from .cuts import SIMILARITY, THUMBNAIL, square_thumbnail
from .read import probe, size_within, stream_frames
from .resemblance import Looks

RUNS, RUN_LENGTH = 12, 9  # the sample: runs of neighbouring photos, spread over the folder


def shows_one_scene(clip: Clip) -> bool:
    """Whether most photos resemble the next, or a whole run does, as a time-lapse among snapshots would.

    Cuts may still divide it. Dark and damaged photos are no evidence, and without evidence the answer is yes.
    """
    frames = len(clip.files())
    starts = np.linspace(0, max(0, frames - RUN_LENGTH), min(RUNS, 1 + frames // RUN_LENGTH)).astype(int)
    steps: list[bool] = []
    for start in starts:
        run = _alike_steps(clip, range(start, min(frames, start + RUN_LENGTH)))
        if sum(run) == RUN_LENGTH - 1:
            return True
        steps += run
    return 2 * sum(steps) >= len(steps)


def _alike_steps(clip: Clip, indices: range) -> list[bool]:
    damaged: dict[int, str] = {}
    try:
        frames = stream_frames(clip, size_within(probe(clip), THUMBNAIL), indices, rough=True, damaged=damaged)
        looks = Looks(np.stack([square_thumbnail(frame) for frame in frames]))
    except MagicTimeError:  # reading the clip will say so
        return []
    shown = [place for place, index in enumerate(indices) if index not in damaged and not looks.blank[place]]
    return [looks.same_scene(*step, SIMILARITY) for step in pairwise(shown)]
