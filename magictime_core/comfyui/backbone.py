"""ComfyUI's MODEL and VAE as one more backbone. The host still applies guidance and other nodes' patches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import comfy.sample
import comfy.samplers
import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE
from torch import Tensor

from ..backbones.base import Backbone, Images, Prompts
from ..diffusion.solvers import Denoiser, finite
from ..diffusion.steps import Step
from ..errors import MagicTimeError
from . import motion, pictures
from .models import spec_of

HostConditioning = list[Any]


class HostBackbone(Backbone):
    """The prompts come already encoded, by whichever nodes the user chose."""

    def __init__(
        self, model: ModelPatcher, vae: VAE, positive: HostConditioning, negative: HostConditioning, seed: int = 0
    ) -> None:
        super().__init__(spec_of(model), model.load_device)
        self.model, self.vae, self.prompts, self.seed = model, vae, (positive, negative), seed
        if self.spec.family != "sd15":
            raise MagicTimeError(f"MagicTime Sampler runs SD1.5 models. For {self.spec.family}, use KSampler.")
        if motion.attached(model) is None:
            raise MagicTimeError(
                "This model has no motion module, so its frames would be unrelated pictures. Pass it through "
                "MagicAdapter Loader, and choose a motion_module there."
            )

    def to_host(self, latents: Tensor) -> Tensor:
        """To the host, an SD1.5 clip is a batch of pictures."""
        return latents.transpose(0, 1)

    def from_host(self, samples: Tensor) -> Tensor:
        return samples.transpose(0, 1)

    def to_samples(self, latents: Tensor) -> Tensor:
        """As in a LATENT, which is in the VAE's scale."""
        return self.model.model.process_latent_out(self.to_host(latents)).to(self.vae.output_device).contiguous()

    def from_samples(self, samples: Tensor) -> Tensor:
        return self.from_host(self.model.model.process_latent_in(samples))

    def encode(self, pixels: Tensor) -> Tensor:
        return self.from_samples(finite(self.vae.encode((pixels.movedim(1, -1) + 1) / 2), "The VAE"))

    def decode(self, latents: Tensor) -> Tensor:
        return pictures.decode(self.vae, self.to_samples(latents)).movedim(-1, 1) * 2 - 1

    def condition(self, prompts: Prompts, images: Images, latent_frames: int) -> Sequence[HostConditioning]:
        return self.prompts

    def with_denoiser(
        self, conditions: Any, x: Tensor, steps: Sequence[Step], solve: Callable[[Denoiser], Tensor]
    ) -> Tensor:
        def run(guider: comfy.samplers.CFGGuider, extra: dict[str, Any]) -> Tensor:
            def denoise(x: Tensor, step: Step) -> Tensor:
                guider.set_cfg(max(step.cfg, 1.0))  # at 1, the host skips the negative prompt
                batch = self.to_host(x).contiguous()
                return self.from_host(guider(batch, batch.new_full([len(batch)], step.sigma), **extra))

            return self.to_host(solve(denoise))

        noise, sigmas = self.to_host(x), torch.tensor([*(step.sigma for step in steps), steps[-1].next_sigma])
        samples = comfy.sample.sample_custom(
            self.model, noise, steps[0].cfg, Sampler(run), sigmas, *conditions, torch.zeros_like(noise), seed=self.seed
        )
        return self.from_samples(samples).to(self.device)


@dataclass(frozen=True)
class Sampler(comfy.samplers.Sampler):
    """The host calls this once it has loaded the model and prepared the conditioning."""

    run: Callable[[comfy.samplers.CFGGuider, dict[str, Any]], Tensor]

    def sample(self, guider: comfy.samplers.CFGGuider, sigmas: Tensor, extra: dict[str, Any], *_: Any) -> Tensor:
        return self.run(guider, extra)
