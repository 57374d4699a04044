"""The paper's backbone: Stable Diffusion 1.5 with AnimateDiff's motion modules."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn

from .. import sampling, schedule
from ..devices import spare_memory
from ..directing import Given, GuidedDenoiser, check_pictures, direct
from ..errors import MagicTimeError
from ..model import pictures, text
from ..model.autoencoder import Autoencoder
from ..model.forward import Forward
from ..model.layers import Layer, group, weighted_layers
from ..model.motion import MAX_FRAMES, MotionNetwork
from ..model.predictor import Predictor, activation_bytes
from ..model.tuning import best_ops
from ..model.unet import UNet
from ..model.weights import Weights
from ..presets import Plan, plan_steps
from ..stages import blend, stack_stages
from ..video.pictures import fit_frame
from ..weights.adapter import Adapter
from ..weights.adapter_files import read_adapter
from ..weights.checkpoint import read_checkpoint
from ..weights.kinds import AdapterKind
from ..weights.models import ModelFiles, locate
from ..weights.motion_files import MotionModule, read_motion_module, require_no_temporal
from .base import Backbone, Part, Request, Take

TEXT_PREFIX = "text_encoders.clip_l.transformer.text_model"


class SD15(Backbone):
    name = "sd15"
    replayable = True
    size_step = sampling.SIDE_STEP

    def __init__(self, files: ModelFiles, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.files, self.card, self.defaults = files, files.card, files.card.defaults
        self.recompute = False
        self.kept: tuple[object, Predictor] | None = None

    @cached_property
    def motion_file(self) -> MotionModule:
        return read_motion_module(self.files.motion_module)

    def load(self, part: Part) -> nn.Module:
        sizes, checkpoint = self.card.architecture, self.files.checkpoint
        tensors = {name.removeprefix("text_model."): value for name, value in read_checkpoint(checkpoint, part).items()}
        with torch.device("meta"):
            module = {"denoiser": UNet, "vae": Autoencoder, "text_encoder": text.text_encoder}[part](sizes)
        self.fill(module, tensors, str(checkpoint))
        if part != "denoiser":
            return module
        with torch.device("meta"):
            motion = MotionNetwork.shaped_for(self.motion_file.tensors, sizes)
        self.fill(motion, self.motion_file.tensors, self.motion_file.source)
        return group(diffusion_model=module, motion_module=motion)

    def fill(self, module: nn.Module, tensors: Mapping[str, Tensor], source: str) -> None:
        def placed(tensor: Tensor) -> Tensor:
            layout = torch.channels_last if tensor.ndim == 4 else torch.contiguous_format
            return tensor.to(self.device).to(self.dtype, memory_format=layout, copy=tensor.is_cpu)

        wanted = {name: tensor.shape for name, tensor in module.state_dict().items()}
        for name in sorted(wanted.keys() | tensors.keys()):
            if name not in tensors or wanted.get(name) != tensors[name].shape:
                raise MagicTimeError(f"{source} does not fit the model {self.files.name}: see its tensor {name}.")
        module.load_state_dict({name: placed(tensor) for name, tensor in tensors.items()}, assign=True)
        module.to(self.device)

    def unload(self, part: Part) -> None:
        super().unload(part)
        self.kept = None

    def own_adapters(self, kinds: Collection[AdapterKind]) -> dict[AdapterKind, Path]:
        return locate(self.files.name, None, self.files.checkpoint, self.files.motion_module, kinds=kinds).adapters

    def read_adapter(
        self, path: Path, kind: AdapterKind, scale: float | None = None, has_temporal: bool | None = None
    ) -> Adapter:
        if kind == "temporal":
            require_no_temporal(self.motion_file, has_temporal)
        return read_adapter(path, kind, self.card.architecture, scale)

    def check_shape(self, frames: int, width: int, height: int) -> None:
        sampling.check_shape(frames, width, height, MAX_FRAMES)

    def layers(self, part: Part) -> dict[str, nn.Module]:
        return weighted_layers(getattr(self, part), TEXT_PREFIX if part == "text_encoder" else "")

    def targets(self, kind: AdapterKind) -> dict[str, nn.Module]:
        """As in the release: S on spatial attention, T on the motion modules, the text adapter on all of CLIP."""
        if kind == "text":
            return self.layers("text_encoder")
        marks = (".attn1.", ".attn2.") if kind == "spatial" else ("motion_module.",)
        return {name: layer for name, layer in self.layers("denoiser").items() if any(mark in name for mark in marks)}

    def encode_text(self, prompts: Sequence[str], official: bool = False) -> Tensor:
        return text.encode(self.text_encoder, prompts, official)

    def encode_video(self, pixels: Tensor) -> Tensor:
        return self.through_vae(pictures.encode, pixels).transpose(0, 1) * self.card.latent_scale

    def decode(self, latents: Tensor) -> Tensor:
        """Model-space latents [frames, 4, height, width] to pictures [frames, height, width, 3] in -1..1."""
        return self.through_vae(pictures.decode, latents / self.card.latent_scale)

    def through_vae(self, convert: Callable[[Forward, Layer, Tensor], Tensor], x: Tensor) -> Tensor:
        """Some checkpoints' VAEs overflow in half precision; those move to float32 for good."""
        dtype = next(self.vae.parameters()).dtype
        result = convert(Forward(best_ops(self.device, dtype), Weights(keep=True)), self.vae, x.to(self.device, dtype))
        if dtype != torch.float32 and not result.isfinite().all():
            self.vae.float()
            return self.through_vae(convert, x)
        return sampling.finite(result, "The VAE")

    def noised(self, latents: Tensor, noise: Tensor, level: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        steps = (1 - level**self.card.noise_emphasis) * schedule.TRAINING_STEPS
        steps = steps.to(latents.device).long().clamp(max=schedule.TRAINING_STEPS - 1)
        noisy, target = schedule.noised(latents, noise, steps, self.card.objective)
        return noisy, steps, target

    def predict(self, noisy: Tensor, timesteps: Tensor, text: Tensor, temporal: bool = True) -> Tensor:
        net: Layer = self.denoiser
        forward = Forward(best_ops(self.device, self.dtype), gradient_checkpointing=self.recompute)
        latents = rearrange(noisy, "clip c f h w -> (clip f) c h w").to(self.dtype)
        motion = net.motion_module if temporal else None
        prediction = forward.unet(net.diffusion_model, motion, latents, timesteps, text.to(self.dtype), noisy.shape[2])
        return rearrange(prediction, "(clip f) c h w -> clip c f h w", clip=len(noisy))

    def save_memory(self) -> None:
        self.recompute = True

    def predictor(self, keep: bool) -> Predictor:
        """The last clip's predictor serves again, unless the weights have changed since or are being trained."""
        net: Layer = self.denoiser
        state = keep, [object() if p.requires_grad else (p.data_ptr(), p._version) for p in net.parameters()]
        if self.kept is None or self.kept[0] != state:
            self.kept = state, Predictor(net.diffusion_model, net.motion_module, Weights(keep))
        return self.kept[1]

    def guided_denoiser(self, texts: Tensor, like: Tensor) -> GuidedDenoiser:
        """`texts` is [negative and positive, or positive alone; 1 or frames; tokens; width]."""
        objective, frames = self.card.objective, len(like)
        needed = activation_bytes(self.card.architecture.widths[0], like.shape, self.dtype) * len(texts)
        ample = spare_memory(self.device) > 1.5 * needed
        predictor = self.predictor(keep=ample)

        def denoise(x: Tensor, sigma: float, cfg: float) -> Tensor:
            read = texts if cfg > 1 else texts[-1:]
            batches = [read] if ample else read.split(1)
            scaled = (x / (1 + sigma**2) ** 0.5).to(self.dtype)
            step = torch.full((1,), schedule.timestep_at(sigma, objective), device=self.device)
            passes = [predictor(scaled, step, batch.flatten(0, 1), frames, len(batch)) for batch in batches]
            predictions = torch.cat(passes).float().split(frames)
            prediction = sampling.guided(predictions[0], predictions[-1], cfg)
            return schedule.clean_estimate(x, prediction, sigma, objective)

        return denoise

    def texts(self, request: Request) -> Tensor:
        negative = [request.negative] if request.cfg > 1 else []
        if not request.stages:
            return self.encode_text([*negative, request.prompt], request.official)[:, None].to(self.dtype)
        prompts, points = zip(*request.stages)
        rows = blend(stack_stages([self.encode_text([prompt]) for prompt in prompts]), points, request.frames)
        negatives = [self.encode_text([prompt]).expand(request.frames, -1, -1) for prompt in negative]
        return text.stack_texts([*negatives, rows]).to(self.dtype)

    def given(self, request: Request, after: Take | None = None) -> Given:
        def latents(frames: np.ndarray | None) -> Tensor | None:
            if frames is None:
                return None
            fitted = [
                fit_frame(frame, request.width, request.height) for frame in frames.reshape(-1, *frames.shape[-3:])
            ]
            return self.encode_video(torch.from_numpy(np.stack(fitted)).movedim(-1, 1) / 127.5 - 1).transpose(0, 1)

        start = after.last_latent if after else latents(request.start_image)
        return Given(start, latents(request.end_image), latents(request.footage))

    def plan(self, request: Request) -> Plan:
        strength = 1.0 if request.footage is None else request.strength
        return plan_steps(request.steps, self.card.objective, request.preset, strength)

    def step_count(self, request: Request) -> int:
        return self.plan(request).steps

    def check(self, request: Request) -> None:
        super().check(request)
        check_pictures(request.frames, request.start_image is not None, request.end_image is not None)
        self.plan(request)

    @torch.no_grad()
    def sample(
        self, request: Request, noise: Tensor, observe: sampling.Observer | None = None, after: Take | None = None
    ) -> Tensor:
        """Model-space latents [frames, 4, height, width]."""
        noise, given = noise.to(self.device), self.given(request, after)
        denoise = self.guided_denoiser(self.texts(request), noise)
        return direct(denoise, noise, self.plan(request), request.cfg, given, observe)

    def take(self, request: Request, on_step: Callable[[], None], after: Take | None = None) -> Take:
        self.check(request)
        noise = sampling.draw_noise(request.seed, request.frames, request.width, request.height)
        latents = self.sample(request, noise, lambda *_: on_step(), after)
        return Take(pictures.as_bytes(self.decode(latents)).cpu().numpy(), latents[-1:])
