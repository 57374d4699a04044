"""Our sampling loop as a ComfyUI sampler. The host still applies conditioning, guidance and other nodes' patches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import comfy.sample
import comfy.samplers
import comfy.utils
import latent_preview
import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor
from tqdm.auto import tqdm

from .. import sampling
from ..directing import Given, direct
from ..errors import MagicTimeError
from ..presets import Plan, Preset, plan_steps
from . import motion
from .models import backbone_of
from .schedule import objective_of

Conditioning = list[Any]

NOTHING = Given()


def sample(
    model: ModelPatcher,
    positive: Conditioning,
    negative: Conditioning,
    noise: Tensor,
    seed: int,
    steps: int,
    cfg: float,
    preset: Preset = "standard",
    given: Given = NOTHING,
    strength: float = 1.0,
) -> Tensor:
    """A clip's latents [frames, 4, height, width]. They and `given` are in the VAE's scale, as between nodes."""
    plan = plan_steps(steps, objective_of(model), preset, strength)
    scaled = model.model.process_latent_in
    sampler = Sampler(plan, cfg, Given(*(None if part is None else scaled(part) for part in vars(given).values())))
    progress, empty = latent_preview.prepare_callback(model, plan.steps), torch.zeros_like(noise)
    return comfy.sample.sample_custom(
        model, noise, cfg, sampler, plan.sigmas, positive, negative, empty, callback=progress, seed=seed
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


@dataclass(frozen=True)
class Sampler(comfy.samplers.Sampler):
    plan: Plan
    cfg: float
    given: Given

    def sample(
        self,
        guider: comfy.samplers.CFGGuider,
        sigmas: Tensor,
        extra: dict[str, Any],
        callback: Callable[[int, Tensor, Tensor, int], None],
        noise: Tensor,
        *_: Any,
    ) -> Tensor:
        def denoise(x: Tensor, sigma: float, cfg: float) -> Tensor:
            guider.set_cfg(cfg)  # at 1, the host skips the negative prompt
            return guider(x, x.new_full([len(x)], sigma), **extra)

        def observe(step: int, x: Tensor, clean: Tensor) -> None:
            console.update()
            callback(step, clean[-1:], x, self.plan.steps)  # the last frame shows whether the change is happening

        with tqdm(total=self.plan.steps, disable=not comfy.utils.PROGRESS_BAR_ENABLED) as console:
            return direct(denoise, noise, self.plan, self.cfg, self.given, observe)
