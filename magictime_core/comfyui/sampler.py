"""The work of MagicTime Sampler and Magic Infill: the pipeline, with the host's progress bar and previews."""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, NamedTuple

import comfy.utils
import latent_preview
from torch import Tensor
from tqdm.auto import tqdm

from ..diffusion.solvers import Observer
from ..errors import MagicTimeError
from ..pipeline.clips import Generated, as_frames, best_clip, sample
from ..pipeline.infill import SavedLinks, as_link, infilled, link_requests, link_size, require_both_ends, steps_left
from ..pipeline.inputs import check_inputs
from ..pipeline.options import Request
from ..pipeline.plan import plan_for
from ..pipeline.reels import clip_reel
from ..pipeline.settings import check_pictures, check_settings, check_values, is_guided, settings_for, step_count
from ..video.reel import Reel
from . import pictures
from .backbone import HostBackbone
from .models import sees_through_clip
from .progress import for_links
from .schedule import shift_of
from .text import is_written

log = logging.getLogger(__name__)

LAST_FRAME = "magictime_last_frame"  # on the samples themselves, so that any node that changes them drops it
RESAMPLED = "magictime_resampled"  # likewise: the last frame is then not that of the last latent


@dataclass(frozen=True)
class HostClip(Generated):
    images: Tensor  # an IMAGE: the frames, not yet rounded to bytes


class Sampled(NamedTuple):
    reel: Reel  # of the frames to deliver
    images: Tensor | None  # the same, not yet rounded to bytes, where they are the model's own
    samples: Tensor  # of a LATENT
    scores: dict[int, float]  # each seed's, if there was a choice


def generate(backbone: HostBackbone, request: Request, previous_chapter: Tensor | None) -> Sampled:
    spec, request = backbone.spec, backbone.directed(request)
    check_values(request)
    check_inputs(request)
    plan, previous = plan_for(request, spec, backbone.steerable), None
    if plan.linked:
        raise MagicTimeError(f"One clip of {spec.name} cannot pass through so many keyframes. Use Magic Infill.")
    if previous_chapter is not None:
        following_on, previous = following(backbone, plan.clip, previous_chapter)
        plan = replace(plan, clip=following_on)
    check(backbone, plan.clip)
    results = []

    def chapter(request: Request, _: Generated | None) -> Generated:
        results.append(best_clip(backbone, request, previous, observe, generate_clip))
        return results[0][0]

    with progress(backbone, step_count(plan.clip, spec)) as observe:
        reel = clip_reel(plan, spec, chapter)
    ((clip, scores),) = results
    if plan.curve:
        reel = reel.resampled(plan.curve.film(len(clip.frames)))
    # The chapter before has the first frame. A causal VAE cannot decode the others without that frame's latent.
    samples = backbone.to_samples(clip.latents[:, 1:] if previous else clip.latents)
    vars(samples)[LAST_FRAME] = deque(reel.frames, 1).pop()
    vars(samples)[RESAMPLED] = plan.curve is not None
    unchanged = not (plan.curve or reel.kept) and clip.frames.shape[2:0:-1] == reel.size
    return Sampled(reel, clip.images if unchanged and isinstance(clip, HostClip) else None, samples, scores)


def infill(backbone: HostBackbone, reel: Reel, request: Request, saved: SavedLinks) -> Reel:
    spec, request = backbone.spec, backbone.directed(request)
    require_both_ends(spec)
    request = replace(request, size=link_size(spec, reel.size, request))
    check(backbone, as_link(request))
    backbone.model = for_links(backbone.model)
    backbone.low_noise_model = backbone.low_noise_model and for_links(backbone.low_noise_model)
    links = link_requests(reel, request, spec, None, None)
    with progress(backbone, steps_left(links, spec, saved)) as observe:
        return infilled(
            reel, links, spec, lambda link: best_clip(backbone, link, None, observe, generate_clip)[0].frames, saved
        )


def check(backbone: HostBackbone, request: Request) -> None:
    pictures.check_vae(backbone.vae, backbone.model, backbone.spec)
    check_settings(request, backbone.spec)
    check_picture_inputs(backbone, request)
    for warning in warnings_for(backbone, request):
        log.warning(warning)


def generate_clip(backbone: Any, request: Request, previous: Generated | None, observe: Observer) -> HostClip:
    backbone.seed = request.seed
    latents = sample(backbone, request, previous, observe)
    images = pictures.decode(backbone.vae, backbone.to_samples(latents))
    return HostClip(latents, as_frames(pictures.as_pixels(images)), images)


def following(backbone: HostBackbone, request: Request, samples: Tensor) -> tuple[Request, Generated | None]:
    """A chapter starts on the last latent of the one before, or on its last picture where frames share latents."""
    spec, own = backbone.spec, settings_for(request, backbone.spec)
    if request.start_image is not None:
        raise MagicTimeError("A clip has one start. Connect either start_image or previous_chapter.")
    channels, _, *sides = spec.latent_shape(1, own.width, own.height)
    if [samples.shape[1], *samples.shape[-2:]] != [channels, *sides] or (samples.ndim == 4) != (spec.family == "sd15"):
        raise MagicTimeError(
            f"previous_chapter is not this model's clip of {own.width}x{own.height}. Give every chapter the same size."
        )
    check_pictures(spec, own.frames, True, request.end_image is not None, chapter=spec.end_image != "required")
    latents = backbone.from_samples(samples)
    last = vars(samples).get(LAST_FRAME)
    if last is None:
        last = as_frames(backbone.decode(latents if spec.temporal_ratio > 1 else latents[:, -1:]))[-1]
    if spec.temporal_ratio == 1 and not vars(samples).get(RESAMPLED):
        return request, Generated(latents, last[None])
    return replace(request, start_image=last), None


def check_picture_inputs(backbone: HostBackbone, request: Request) -> None:
    spec, own, given = backbone.spec, settings_for(request, backbone.spec), backbone.given_pictures()
    if given is None:
        if sees_through_clip(backbone.model) and not (backbone.clip_vision or backbone.carried("clip_vision_output")):
            raise MagicTimeError(f"{spec.name} also sees its pictures through CLIP. Connect clip_vision.")
    elif spec.image_input != "channels":
        raise MagicTimeError(f"The conditioning carries pictures, which {spec.name} cannot read. Use start_image.")
    elif request.start_image is not None or request.end_image is not None:
        raise MagicTimeError(
            "The conditioning carries pictures already. Disconnect start_image, end_image and previous_chapter."
        )
    elif request.upscale not in (None, 1):
        raise MagicTimeError(
            "The conditioning carries pictures of one size, so upscale cannot be used. Use start_image."
        )
    elif given.shape[2:] != spec.latent_shape(own.frames, own.width, own.height)[1:]:
        frames, width, height = spec.clip_shape(given.shape[2:])
        raise MagicTimeError(
            f"The conditioning is for {frames} frames of {width}x{height}. Set width, height and frames to 0."
        )


def warnings_for(backbone: HostBackbone, request: Request) -> Iterator[str]:
    own = settings_for(request, backbone.spec)
    cfgs = own.cfg, own.high_noise_cfg or own.cfg
    yield from backbone.spec.untrained(own.frames, own.width, own.height, max(cfgs))
    if min(cfgs) < 1:
        yield "A cfg below 1 acts as 1, which is no guidance. For the model's own, use 0."
    if not is_guided(own) and is_written(backbone.prompts[1]):
        yield "The negative prompt has no effect at cfg 1."
    if backbone.clip_vision and (not sees_through_clip(backbone.model) or request.start_image is None):
        yield "clip_vision has no effect. Only Wan 2.1's picture models use it, on this node's own pictures."
    for model in filter(None, (backbone.model, backbone.low_noise_model)):
        if shift_of(model) not in (None, own.shift):
            yield f"The shift is {own.shift:g}, so a Model Sampling node's {shift_of(model):g} has no effect."


@contextmanager
def progress(backbone: HostBackbone, total: int) -> Iterator[Observer]:
    callback, steps = latent_preview.prepare_callback(backbone.model, total), count()

    def observe(x: Tensor, denoised: Tensor) -> None:
        console.update()
        last = backbone.to_host(denoised[:, -1:])  # it shows whether the change is happening
        callback(next(steps), last, backbone.to_host(x), total)

    with tqdm(total=total, disable=not comfy.utils.PROGRESS_BAR_ENABLED) as console:
        yield observe
