"""ComfyUI's MODEL and VAE as one more backbone. The host still applies guidance and other nodes' patches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import comfy.sample
import comfy.samplers
import torch
from comfy.clip_vision import ClipVisionModel, Output
from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE
from torch import Tensor

from ..backbones.base import Backbone, Images, Prompts
from ..diffusion.keyframes import Keyframes, with_keyframes
from ..diffusion.prompts import TAGS
from ..diffusion.schedules import TRAINING_STEPS, Flow
from ..diffusion.solvers import Denoiser, finite
from ..diffusion.steps import Step
from ..errors import MagicTimeError
from ..pipeline.options import Request
from . import checks, motion, pictures, progress, stages
from .models import backbone_of, sees_through_clip, spec_of
from .schedule import set_cogvideox_schedule

HostConditioning = list[Any]


class Conditions(NamedTuple):
    prompts: list[HostConditioning]  # positive and negative, with any pictures
    clean: Keyframes  # latent frames that the network is given without noise


class HostBackbone(Backbone):
    """The prompts come already encoded, by whichever nodes the user chose."""

    def __init__(
        self,
        model: ModelPatcher,
        vae: VAE,
        positive: HostConditioning,
        negative: HostConditioning,
        low_noise_model: ModelPatcher | None = None,
        clip_vision: ClipVisionModel | None = None,
    ) -> None:
        super().__init__(spec_of(model, low_noise_model), model.load_device)
        self.model, self.low_noise_model = prepared(model), low_noise_model and prepared(low_noise_model)
        self.vae, self.clip_vision, self.prompts = vae, clip_vision, (positive, negative)
        self.seed = 0  # for other nodes' patches
        self.asked: progress.Asked = self.carried(progress.KEY) or progress.Asked()
        self.tags = TAGS if self.asked.tagged else ""
        if (given := self.given_pictures()) is not None:  # they settle the size, and leave no picture missing
            frames, width, height = self.spec.clip_shape(given.shape[2:])
            defaults = replace(self.spec.defaults, frames=frames, width=width, height=height)
            self.spec = replace(self.spec, defaults=defaults, start_image="optional", end_image="optional")

    def carried(self, key: str) -> Any:
        """What another node has put into the positive conditioning."""
        return next((extras[key] for _, extras in self.prompts[0] if key in extras), None)

    @property
    def steerable(self) -> bool:
        return bool(self.tags and progress.learned_by(self.model).token)

    def directed(self, request: Request) -> Request:
        """With what Magic Text Encode was asked for. The words are encoded already, so only stages' points count."""
        staged = " -> ".join(f"stage @{100 * point:.6f}%" for point in self.carried(stages.POINTS_KEY) or ())
        return replace(request, prompt=staged, progress=self.asked.written)

    def given_pictures(self) -> Tensor | None:
        """The latents from one of ComfyUI's own Wan nodes."""
        return self.carried("concat_latent_image") if self.spec.family == "wan" else None

    def to_host(self, latents: Tensor) -> Tensor:
        """To the host, an SD1.5 clip is a batch of pictures, and any other is a batch of one."""
        return latents.transpose(0, 1) if self.spec.family == "sd15" else latents[None]

    def from_host(self, samples: Tensor) -> Tensor:
        return samples.transpose(0, 1) if self.spec.family == "sd15" else samples[0]

    def to_samples(self, latents: Tensor) -> Tensor:
        """As in a LATENT, which is in the VAE's scale."""
        return self.model.model.process_latent_out(self.to_host(latents)).to(self.vae.output_device).contiguous()

    def from_samples(self, samples: Tensor) -> Tensor:
        return self.from_host(self.model.model.process_latent_in(samples.float()))

    def encode(self, pixels: Tensor) -> Tensor:
        return self.from_samples(finite(self.vae.encode(pictures.as_image(pixels)), "The VAE"))

    def decode(self, latents: Tensor) -> Tensor:
        return pictures.as_pixels(pictures.decode(self.vae, self.to_samples(latents)))

    def encode_images(self, start: Tensor, end: Tensor | None, frames: int) -> Images:
        images = super().encode_images(start, end, frames)
        if self.clip_vision and sees_through_clip(self.model):
            shown = pictures.as_image(torch.stack([start] if end is None else [start, end]))
            images["image_features"] = self.clip_vision.encode_image(shown, crop=False).penultimate_hidden_states[None]
        return images

    def condition(self, prompts: Prompts, images: Images, latent_frames: int) -> Conditions:
        added: dict[str, Any] = {}
        if "image_latents" in images:
            known, latents = images["image_latents"].tensor_split([self.spec.temporal_ratio], 1)
            added |= {"concat_mask": 1 - known, "concat_latent_image": self.to_samples(latents[0])}
        if "image_features" in images:
            features = added["clip_vision_output"] = Output()
            features.penultimate_hidden_states = images["image_features"].flatten(1, 2)
        clean = {0: images["first_frame"][0, :, 0].to(self.device)} if "first_frame" in images else {}
        positive, negative = ([[text, extras | added] for text, extras in each] for each in self.prompts)
        for _, extras in positive:
            extras[progress.KEY] = progress.Asked(prompts.progress, tagged=self.asked.tagged)
            if len(prompts.stages) > 1 and extras.get(stages.POINTS_KEY) == self.carried(stages.POINTS_KEY):
                extras[stages.POINTS_KEY] = [stage.point for stage in prompts.stages]
        return Conditions([positive, negative], clean)

    def host_sigma(self, sigma: float) -> float:
        """A flow model takes the time. It gets a whole timestep, as from its authors' code, and never quite 0."""
        schedule = self.spec.schedule
        return max(schedule.timestep(sigma), 0.01) / TRAINING_STEPS if isinstance(schedule, Flow) and sigma else sigma

    def with_denoiser(
        self, conditions: Conditions, x: Tensor, steps: Sequence[Step], solve: Callable[[Denoiser], Tensor]
    ) -> Tensor:
        schedule, (prompts, clean) = self.spec.schedule, conditions

        def run(guider: comfy.samplers.CFGGuider, extra: dict[str, Any]) -> Tensor:
            def guided(x: Tensor, sigma: float) -> Tensor:
                batch = self.to_host(x).contiguous()
                return self.from_host(guider(batch, batch.new_full([len(batch)], sigma), **extra))

            def denoise(x: Tensor, step: Step) -> Tensor:
                guider.set_cfg(max(step.cfg, 1.0))  # at 1, the host skips the negative prompt
                if not isinstance(schedule, Flow):
                    return guided(x, step.sigma)
                noisy, time = with_keyframes(x * schedule.input_scale(step.sigma), clean), self.host_sigma(step.sigma)
                return schedule.denoised(x, (noisy - guided(noisy, time)) / time, step.sigma)

            return self.to_host(solve(denoise))

        model = self.model if self.spec.is_high_noise(steps[0].sigma) else self.low_noise_model or self.model
        sigmas = torch.tensor([*(self.host_sigma(step.sigma) for step in steps), self.host_sigma(steps[-1].next_sigma)])
        noise, empty = self.to_host(x), self.to_host(torch.zeros_like(x))
        noisy_frames = with_keyframes(torch.ones_like(x), dict.fromkeys(clean, x.new_zeros(())))
        mask = self.to_host(noisy_frames) if clean else None
        samples = comfy.sample.sample_custom(  # the mask gives the clean frames a timestep of 0
            model, noise, steps[0].cfg, Sampler(run), sigmas, *prompts, empty, noise_mask=mask, seed=self.seed
        )
        return self.from_samples(samples).to(self.device)


def prepared(model: ModelPatcher) -> ModelPatcher:
    """A transformer with no adapters need not have been through MagicAdapter Loader."""
    family = backbone_of(model)
    if family == "sd15":
        if motion.attached(model) is None:
            raise MagicTimeError(
                "This model has no motion module, so its frames would be unrelated pictures. Pass it through "
                "MagicAdapter Loader, and choose a motion_module there."
            )
        return model
    model = model.clone()
    if family == "wan":
        stages.attach(model)
    elif "model_sampling" not in model.object_patches:
        set_cogvideox_schedule(model)
    checks.attach(model)
    return model


@dataclass(frozen=True)
class Sampler(comfy.samplers.Sampler):
    """The host calls this once it has loaded the model and prepared the conditioning."""

    run: Callable[[comfy.samplers.CFGGuider, dict[str, Any]], Tensor]

    def sample(self, guider: comfy.samplers.CFGGuider, sigmas: Tensor, extra: dict[str, Any], *_: Any) -> Tensor:
        return self.run(guider, extra)
