"""The reel that a plan gives: the model's clips, chapter on chapter, or the keyframes themselves."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..backbones.spec import ModelSpec
from ..diffusion.curves import parse_curve
from ..video.clips import Size
from ..video.matching import matched
from ..video.pictures import at_most
from ..video.reel import Kept, Reel
from ..video.spool import Spool
from .clips import Generated, numbered
from .infill import LARGEST_LINK
from .inputs import fitted, framed, kept_in, mask_of, size_of
from .options import Request, chapters_of, keyframes_of, with_pictures
from .plan import Plan
from .settings import settings_for, stage_points


def keyframe_reel(plan: Plan) -> Reel:
    size = at_most(plan.size, LARGEST_LINK)
    pictures = matched_pictures(plan, lambda picture: fitted(picture, size))
    moments: dict[float, float] = {number: each.moment for number, each in enumerate(keyframes_of(plan.clip))}
    return Reel(Spool(pictures), plan.size, moments, kept=kept_by(plan))


def clip_reel(plan: Plan, spec: ModelSpec, generate: Callable[[Request, Generated | None], Generated]) -> Reel:
    own = settings_for(plan.clip, spec)
    largest = spec.upscaled(own.width, own.height, plan.clip.upscale or 1)
    chapters = list(chapters_of(with_framing(plan, largest)))

    def frames() -> Iterator[np.ndarray]:
        clip = None
        for number, chapter in enumerate(chapters):
            clip = generate(chapter, clip)
            yield from clip.frames[min(1, number) :]  # the first is the last of the chapter before

    moments = {
        number * (own.frames - 1) + place: (number + moment) / len(chapters)
        for number, chapter in enumerate(chapters)
        for place, moment in directed_moments(chapter, own.frames).items()
    }
    return Reel(Spool(frames()), plan.size, moments, kept=kept_by(plan))


def directed_moments(clip: Request, frames: int) -> dict[float, float]:
    """The places whose timing the user chose, and which evening out the pace must therefore leave where they are."""
    if clip.keyframe:
        return {0: 0, **{number: each.moment for number, each in numbered(clip, frames).items()}}
    values = parse_curve(clip.progress or "even").values
    is_even = len(values) == 2 and values[0] != values[1]
    return {
        point * (frames - 1): point for point in ([0, *stage_points(clip)] if is_even else np.linspace(0, 1, frames))
    }


def with_framing(plan: Plan, size: Size) -> Request:
    """The plan's clip, with its pictures matched to each other, and framed for the film at the model's `size`."""
    clip, pictures = plan.clip, matched_pictures(plan, lambda picture: framed(picture, plan.size, size))
    mask = None if clip.keep is None else framed(mask_of(clip.keep, size_of(clip.keep)), plan.size, size)
    keyframes = [each._replace(picture=picture) for each, picture in zip(keyframes_of(clip), pictures)]
    return with_pictures(replace(clip, keep=mask), keyframes)


def matched_pictures(plan: Plan, read: Callable[[Any], np.ndarray]) -> Iterator[np.ndarray]:
    """They are matched from the start picture on, wherever in the clip that is."""
    order = -1 if plan.backwards else 1
    pictures = (read(each.picture) for each in keyframes_of(plan.clip)[::order])
    spool = Spool(pictures if plan.clip.clean is False else matched(pictures))
    return map(spool.__getitem__, range(len(spool))[::order])


def kept_by(plan: Plan) -> Kept | None:
    if plan.clip.keep is None:
        return None
    return kept_in(keyframes_of(plan.clip)[-plan.backwards].picture, plan.clip.keep, plan.size)
