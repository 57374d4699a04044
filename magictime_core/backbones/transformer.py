"""What Open-Sora-Plan, CogVideoX and Wan share: a T5 encoder, a causal VAE, and a diffusers pipeline to sample."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn
from transformers import AutoTokenizer, T5EncoderModel

from ..errors import MagicTimeError
from ..model.layers import weighted_layers
from ..sampling import MAX_SIDE, finite
from ..schedule import TRAINING_STEPS
from ..weights.kinds import AdapterKind
from .base import Backbone, Part, Request, Take
from .repository import Repository


class VideoTransformer(Backbone):
    denoiser: Any  # diffusers' and transformers' models are not typed
    text_encoder: Any
    vae: Any

    text_tokens: ClassVar[int]
    text_class: ClassVar[Any] = T5EncoderModel
    text_name: ClassVar[str] = "t5xxl"  # ComfyUI's name for the encoder
    renames: ClassVar[dict[str, str]] = {}  # pieces of diffusers' layer names, and ComfyUI's for them
    frame_step: ClassVar[int] = 4
    max_frames = 1025
    size_step = 16

    def __init__(self, repository: Repository, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.repository = repository
        self.checkpointing = False

    def load(self, part: Part) -> nn.Module:
        read = {"denoiser": self.read_denoiser, "text_encoder": self.read_text_encoder, "vae": self.read_vae}[part]
        return nn.Module.to(read(), "cpu" if self.takes_turns else self.device)

    @contextmanager
    def turn_of(self, *parts: Part) -> Iterator[None]:
        """Have parts on the device while they work."""
        waiting = [getattr(self, part) for part in parts] if self.takes_turns else []
        try:
            for network in waiting:
                nn.Module.to(network, self.device)
            yield
        finally:
            for network in waiting:
                nn.Module.to(network, "cpu")

    @abstractmethod
    def read_denoiser(self) -> nn.Module: ...

    @abstractmethod
    def read_vae(self) -> nn.Module: ...

    def read_text_encoder(self) -> nn.Module:
        repository, folder = self.text_source("text_encoder")
        return repository.network(self.text_class, folder, dtype=self.dtype, dropout_rate=0.0)

    @cached_property
    def tokenizer(self) -> Any:
        repository, folder = self.text_source("tokenizer")
        return repository.preprocessor(AutoTokenizer, folder)

    def text_source(self, folder: str) -> tuple[Repository, str]:
        return self.repository, folder

    def transformers(self) -> list[Any]:
        """The diffusers models inside the denoiser."""
        return [self.denoiser]

    def save_memory(self) -> None:
        self.checkpointing = True  # the text encoder may not be loaded yet
        for transformer in self.transformers():
            transformer.enable_gradient_checkpointing()

    def check_shape(self, frames: int, width: int, height: int) -> None:
        step = self.frame_step
        if not 1 <= frames <= self.max_frames or (frames - 1) % step:
            raise MagicTimeError(
                f"{self.name} cannot make {frames} frames. "
                f"Choose one of 1, {step + 1}, {2 * step + 1} and so on, up to {self.max_frames}."
            )
        if any(not 0 < side <= MAX_SIDE or side % self.size_step for side in (width, height)):
            raise MagicTimeError(
                f"{self.name} cannot make {width}x{height}. "
                f"Width and height must be multiples of {self.size_step}, up to {MAX_SIDE}."
            )

    def layers(self, part: Part) -> dict[str, nn.Module]:
        if part == "text_encoder":
            return weighted_layers(self.text_encoder, f"text_encoders.{self.text_name}.transformer")
        if part == "vae":
            return weighted_layers(self.vae, "vae")
        found = weighted_layers(self.transformers()[0], "diffusion_model")
        return {self.export_name(name): layer for name, layer in found.items()}

    @classmethod
    def export_name(cls, name: str) -> str:
        for ours, theirs in cls.renames.items():
            name = name.replace(ours, theirs)
        return name

    def targets(self, kind: AdapterKind) -> dict[str, nn.Module]:
        if kind == "text":
            return {name: layer for name, layer in self.layers("text_encoder").items() if ".SelfAttention." in name}
        pattern = re.compile(self.target_pattern(kind))
        return {name: layer for name, layer in self.layers("denoiser").items() if pattern.search(name)}

    @abstractmethod
    def target_pattern(self, kind: AdapterKind) -> str:
        """A regular expression for the exported names of the layers that adapter S or T changes."""

    def encode_text(self, prompts: Sequence[str]) -> Tensor:
        """Padding comes out as zeros, so it need not pass through the encoder."""
        tokens = self.tokenize(prompts, padding="longest")
        states = self.run_text_encoder(tokens.input_ids, tokens.attention_mask) * tokens.attention_mask[..., None]
        return nn.functional.pad(states, (0, 0, 0, self.text_tokens - states.shape[1]))

    def tokenize(self, prompts: Sequence[str], padding: str) -> Any:
        texts = [self.cleaned(prompt) for prompt in prompts]
        tokens = self.tokenizer(texts, padding=padding, max_length=self.text_tokens, truncation=True)
        return tokens.convert_to_tensors("pt").to(self.device)

    def cleaned(self, prompt: str) -> str:
        return " ".join(prompt.split())

    def run_text_encoder(self, ids: Tensor, mask: Tensor | None) -> Tensor:
        # transformers recomputes activations only in training mode. Dropout, its other effect, is zero.
        encoder = self.text_encoder
        if self.checkpointing and not encoder.training:
            enable = getattr(encoder, "activation_checkpointing_enable", None) or encoder.gradient_checkpointing_enable
            enable()  # its name changed within transformers 5
            encoder.train().disable_input_require_grads()
        return encoder(input_ids=ids, attention_mask=mask).last_hidden_state.to(self.dtype)

    @torch.no_grad()
    def encode_video(self, pixels: Tensor) -> Tensor:
        video = rearrange(pixels, "f c h w -> 1 c f h w").to(self.device, self.vae.dtype)
        latents = self.vae.encode(video).latent_dist.mode()[0].float()
        mean, deviation = self.latent_statistics()
        return (latents - mean) / deviation

    @torch.no_grad()
    def decode_video(self, latents: Tensor) -> np.ndarray:
        """Latents [channels, frames, height, width] to bytes [frames, height, width, 3]."""
        mean, deviation = self.latent_statistics()
        video = self.vae.decode((latents.float() * deviation + mean)[None].to(self.vae.dtype)).sample[0]
        video = ((finite(video, "Generating").float().clamp(-1, 1) + 1) * 127.5).round().byte()
        return rearrange(video, "c f h w -> f h w c").contiguous().cpu().numpy()

    def latent_statistics(self) -> tuple[Tensor | float, Tensor | float]:
        """The mean and deviation of the VAE's latents."""
        return 0.0, 1 / self.vae.config.scaling_factor

    @torch.no_grad()
    def take(self, request: Request, on_step: Callable[[], None], after: Take | None = None) -> Take:
        request = replace(request, start_image=after.frames[-1]) if after else request
        self.check(request)
        with self.turn_of("text_encoder"):
            prompt, negative = self.encode_text([request.prompt, request.negative]).chunk(2)

        def step_ended(*_: object) -> dict[str, Tensor]:
            on_step()
            return {}

        with self.turn_of("denoiser", "vae"):  # the VAE encodes any start image
            latents = self.sample(
                request,
                prompt_embeds=prompt,
                negative_prompt_embeds=negative,
                negative_prompt=None,
                width=request.width,
                height=request.height,
                num_inference_steps=request.steps,
                guidance_scale=request.cfg,
                generator=torch.Generator().manual_seed(request.seed),
                callback_on_step_end=step_ended,
            )
        with self.turn_of("vae"):
            return Take(self.decode_video(latents))

    def check(self, request: Request) -> None:
        super().check(request)
        asked = {
            "stages in a prompt (->)": request.stages,
            "--restyle": request.footage is not None,
            "--preset draft": request.preset == "draft",
        }
        if refused := [name for name, wanted in asked.items() if wanted]:
            raise MagicTimeError(f"{self.repository.name} cannot use {' or '.join(refused)}. Only SD1.5 models can.")
        self.check_images(request)
        self.check_prompts(request)

    def check_images(self, request: Request) -> None:
        if request.start_image is not None or request.end_image is not None:
            raise MagicTimeError(
                f"{self.repository.name} makes clips from text alone. "
                "For a start or end image, or chapters, use an image-to-video model such as wan2.2-i2v-a14b."
            )

    def check_prompts(self, request: Request) -> None:
        for text in (request.prompt, request.negative):
            if (unread := self.unread_tokens(text)) and not request.official:
                length = self.text_tokens + unread
                raise MagicTimeError(
                    f'The prompt "{text[:40]}..." has {length} tokens, and {self.name} reads {self.text_tokens}. '
                    "Shorten it, or pass --official to cut it there."
                )

    def unread_tokens(self, prompt: str) -> int:
        return max(0, len(self.tokenizer(self.cleaned(prompt), verbose=False).input_ids) - self.text_tokens)

    @abstractmethod
    def sample(self, request: Request, **arguments: Any) -> Tensor:
        """Latents [channels, frames, height, width]. `arguments` are those that every pipeline takes."""


def run_pipeline(pipeline: Any, **arguments: Any) -> Tensor:
    pipeline.set_progress_bar_config(disable=True)
    return pipeline(output_type="latent", **arguments).frames[0]


def split_blocks(count: int, split: float) -> dict[AdapterKind, str]:
    """Patterns for the blocks of T, which come first, and those of S (the paper's appendix A.4)."""
    first = round(count * split) if 0 < split < 1 else 0
    if not 0 < first < count:
        raise MagicTimeError(f"A split of {split} leaves adapter S or T with none of the model's {count} layers.")
    temporal, spatial = ("|".join(map(str, blocks)) for blocks in (range(first), range(first, count)))
    return {"temporal": rf"\.blocks\.({temporal})\.", "spatial": rf"\.blocks\.({spatial})\."}


def timesteps_at(level: Tensor) -> Tensor:
    return (level * TRAINING_STEPS).long().clamp(max=TRAINING_STEPS - 1)
