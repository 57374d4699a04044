"""The work of MagicTime Sampler: a request through the pipeline, with the host's progress bar and previews."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

import comfy.utils
import latent_preview
import numpy as np
from torch import Tensor
from tqdm.auto import tqdm

from ..diffusion.solvers import Observer
from ..errors import MagicTimeError
from ..pipeline.clips import Generated, sample
from ..pipeline.options import Request
from ..pipeline.settings import check_pictures, check_settings, settings_for, steps_for
from . import pictures
from .backbone import HostBackbone


def generate(backbone: HostBackbone, request: Request, previous_chapter: Tensor | None) -> tuple[Tensor, Tensor]:
    """An IMAGE, and the samples of a LATENT."""
    check_settings(request, backbone.spec)
    pictures.check_vae(backbone.vae, backbone.model)
    previous = None if previous_chapter is None else chapter_before(backbone, request, previous_chapter)
    with progress(backbone, sum(map(len, steps_for(request, backbone.spec)))) as observe:
        latents = sample(backbone, request, previous, observe)
    samples = backbone.to_samples(latents[:, 1:] if previous else latents)  # the chapter before has that frame
    return pictures.decode(backbone.vae, samples), samples


def chapter_before(backbone: HostBackbone, request: Request, samples: Tensor) -> Generated:
    own = settings_for(request, backbone.spec)
    if request.start_image is not None:
        raise MagicTimeError("A clip has one start. Connect either start_image or previous_chapter.")
    if samples.shape[1:] != (4, own.height // 8, own.width // 8):
        raise MagicTimeError(
            f"previous_chapter is not a clip of {own.width}x{own.height}. Give every chapter the same size."
        )
    check_pictures(backbone.spec, own.frames, True, request.end_image is not None, chapter=True)
    return Generated(backbone.from_samples(samples), np.empty(0))


@contextmanager
def progress(backbone: HostBackbone, total: int) -> Iterator[Observer]:
    callback, steps = latent_preview.prepare_callback(backbone.model, total), count()

    def observe(x: Tensor, denoised: Tensor) -> None:
        console.update()
        last = backbone.to_host(denoised[:, -1:])  # it shows whether the change is happening
        callback(next(steps), last, backbone.to_host(x), total)

    with tqdm(total=total, disable=not comfy.utils.PROGRESS_BAR_ENABLED) as console:
        yield observe
