"""Our sampling loop as a ComfyUI sampler. The host still applies conditioning, guidance and other nodes' patches."""

from collections.abc import Callable
from typing import Any

import comfy.sample
import comfy.samplers
import comfy.utils
import latent_preview
import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor
from tqdm.auto import tqdm

from .. import sampling, schedule
from ..errors import MagicTimeError
from . import motion
from .models import backbone_of, card_of
from .schedule import objective_of

Conditioning = list[Any]


def sample(
    model: ModelPatcher,
    positive: Conditioning,
    negative: Conditioning,
    noise: Tensor,
    seed: int,
    steps: int,
    cfg: float,
) -> Tensor:
    """A clip's latents [frames, 4, height, width], in the VAE's scale as ComfyUI passes them between nodes."""
    sigmas = schedule.sigmas(steps, objective_of(model))
    noise = sampling.starting_point(noise, sigmas[0].item())
    progress = latent_preview.prepare_callback(model, steps)
    return comfy.sample.sample_custom(
        model, noise, cfg, Ddim(), sigmas, positive, negative, torch.zeros_like(noise), callback=progress, seed=seed
    )


def check_model(model: ModelPatcher, frames: int, width: int, height: int) -> None:
    if (backbone := backbone_of(model)) != "sd15":
        raise MagicTimeError(f"MagicTime Sampler runs SD1.5 models. For {backbone}, use ComfyUI's own KSampler.")
    if (network := motion.attached(model)) is None:
        raise MagicTimeError(
            "This model has no motion module, so its frames would be unrelated pictures. Pass it through MagicAdapter "
            "Loader, and choose a motion_module there."
        )
    sampling.check_shape(frames, width, height, network.model.max_frames)
    sampling.warn_if_untrained(card_of(model).defaults, frames, width, height)


class Ddim(comfy.samplers.Sampler):
    """Starts from `noise` as it is given, where the host's samplers scale it by the first sigma."""

    def sample(
        self,
        guider: comfy.samplers.CFGGuider,
        sigmas: Tensor,
        extra: dict[str, Any],
        callback: Callable[[int, Tensor, Tensor, int], None],
        noise: Tensor,
        *_: Any,
    ) -> Tensor:
        steps = len(sigmas) - 1
        with tqdm(total=steps, disable=not comfy.utils.PROGRESS_BAR_ENABLED) as console:

            def observe(step: int, x: Tensor, clean: Tensor) -> None:
                console.update()
                callback(step, clean[-1:], x, steps)  # the last frame shows whether the change is happening

            return sampling.sample(
                lambda x, sigma: guider(x, x.new_full([len(x)], sigma), **extra), noise, sigmas, observe
            )
