"""The work of MagicTime Sampler: a request through the pipeline, with the host's progress bar and previews."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count

import comfy.utils
import latent_preview
import numpy as np
from torch import Tensor
from tqdm.auto import tqdm

from ..diffusion.solvers import Observer
from ..errors import MagicTimeError
from ..pipeline.clips import Generated, as_frames, best_of, sample
from ..pipeline.options import Request
from ..pipeline.settings import check_pictures, check_settings, is_guided, settings_for, steps_for
from . import pictures
from .backbone import HostBackbone
from .models import sees_through_clip
from .progress import without_default_curve
from .schedule import shift_of
from .text import is_written

log = logging.getLogger(__name__)

LAST_FRAME = "magictime_last_frame"  # on the samples themselves, so that any node that changes them drops it


@dataclass(frozen=True)
class HostClip(Generated):
    images: Tensor  # an IMAGE: the frames, not yet rounded to bytes


def generate(
    backbone: HostBackbone, request: Request, previous_chapter: Tensor | None
) -> tuple[Tensor, Tensor, dict[int, float]]:
    """An IMAGE, the samples of a LATENT, and each seed's score if there was a choice."""
    pictures.check_vae(backbone.vae, backbone.model, backbone.spec)
    previous = None
    if previous_chapter is not None:
        request, previous = following(backbone, request, previous_chapter)
    check_settings(request, backbone.spec)
    check_picture_inputs(backbone, request)
    for warning in warnings_for(backbone, request):
        log.warning(warning)
    if request.restyle is not None:
        backbone.prompts = without_default_curve(backbone.prompts[0]), backbone.prompts[1]

    def generate_clip(request: Request) -> HostClip:
        backbone.seed = request.seed
        latents = sample(backbone, request, previous, observe)
        images = pictures.decode(backbone.vae, backbone.to_samples(latents))
        return HostClip(latents, as_frames(pictures.as_pixels(images)), images)

    with progress(backbone, request.best_of * sum(map(len, steps_for(request, backbone.spec)))) as observe:
        clip, scores = best_of(request, generate_clip)
    # The chapter before has the first frame. A causal VAE cannot decode the others without that frame's latent.
    samples = backbone.to_samples(clip.latents[:, 1:] if previous else clip.latents)
    vars(samples)[LAST_FRAME] = clip.frames[-1].copy()
    return clip.images if previous_chapter is None else clip.images[1:], samples, scores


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
    if spec.temporal_ratio == 1:
        return request, Generated(latents, np.empty(0))
    last = vars(samples).get(LAST_FRAME)
    return replace(request, start_image=as_frames(backbone.decode(latents))[-1] if last is None else last), None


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
