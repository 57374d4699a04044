"""From the film that is asked for to the clip that the model must make for it. Needs no weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..backbones.spec import ModelSpec
from ..diffusion.curves import Curve, parse_curve, span_text
from ..errors import MagicTimeError
from ..video.clips import Size
from ..video.pictures import at_most
from .inputs import size_of
from .options import Keyframe, Request, has_both_ends, keyframes_of, parse_size, with_pictures
from .settings import stage_points

LARGEST_FROM_PHOTOS = 1080  # the shorter side of a film that takes its size from its keyframes


@dataclass(frozen=True)
class Plan:
    clip: Request  # at a size that the model makes, with what it is told of progress, and its keyframes placed
    size: Size  # of the film
    curve: Curve | None = None  # along which the clip is resampled
    linked: bool = False  # whether the keyframes are joined by links, with no clip before
    backwards: bool = False  # whether the start picture has become the last keyframe


def plan_for(request: Request, spec: ModelSpec, steerable: bool, infills: bool = False) -> Plan:
    """`steerable` adapters can be told the progress. A model that `infills` makes the frames between keyframes too."""
    keyframes = keyframes_of(request)
    joinable = has_both_ends(keyframes) and request.restyle is None and spec.end_image != "no"
    linked = joinable and (infills or not fit_one_clip(keyframes, request, spec))
    first, size = sizes_for(request, spec, keyframes, linked)
    clip = replace(request, size=first)
    if request.progress is None:
        return Plan(with_pictures(clip, keyframes), size, None, linked)
    curve = parse_curve(request.progress)
    low, high = min(curve.values), max(curve.values)
    # Stages, chapters and footage say by themselves where each frame is.
    steerable &= not (stage_points(request) or request.then or request.restyle is not None)
    if steerable and not linked and (low == high or not (keyframes or infills or request.seconds is not None)):
        return Plan(with_pictures(clip, keyframes), size)
    # Otherwise all of the model's frames go to one pass of the change, and a hold or a loop is exact.
    ends_on_picture = any(each.moment for each in keyframes)  # the clip must then be the part that is shown
    if (steerable or ends_on_picture) and low < high:
        clip, curve = replace(clip, progress=span_text(low, high) if steerable else None), curve.within(low, high)
    else:
        clip = replace(clip, progress=None)
    start = curve.values[0]
    way = max(curve.values, key=lambda value: abs(value - start)) - start
    if way:  # 0% is where the curve starts, and 100% the farthest that it gets from there
        keyframes = [each._replace(moment=start + each.moment * way) for each in keyframes][:: int(np.sign(way))]
    if spec.temporal_ratio > 1 and keyframes and keyframes[0].moment:
        raise MagicTimeError(
            f"This --progress puts the first picture later in the change, and {spec.name} can only start on it. "
            "Generate the clip without the curve, and give that to `magictime retime` or Magic Video Length."
        )
    return Plan(with_pictures(clip, keyframes), size, curve, linked and has_both_ends(keyframes), way < 0)


def fit_one_clip(keyframes: Sequence[Keyframe], request: Request, spec: ModelSpec) -> bool:
    """Frames that share latents can be given only at the ends. Elsewhere, every other frame is left to the model."""
    if spec.temporal_ratio > 1:
        return len(keyframes) <= 2
    return len(keyframes) <= max(2, (1 + len(request.then)) * (request.frames or spec.defaults.frames) // 2 + 1)


def sizes_for(request: Request, spec: ModelSpec, keyframes: Sequence[Keyframe], linked: bool) -> tuple[Size, Size]:
    """The size of the first pass, and that of the film."""
    if request.size is not None:
        asked = parse_size(request.size)
        if request.upscale != 1 and not spec.makes(*asked):
            return spec.nearest_shape(*asked), asked
    elif request.keyframe or linked or request.keep is not None:
        own = size_of(keyframes[0].picture)
        first, film = spec.nearest_shape(*own), at_most(own, LARGEST_FROM_PHOTOS) if request.keep is None else own
        return first, film
    else:
        asked = spec.defaults.width, spec.defaults.height
    return asked, spec.upscaled(*asked, request.upscale or 1)
