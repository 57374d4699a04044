"""A backbone that loads its own weights, for the command, for Python and for the trainer."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn

from ..diffusion.progress import Embed, ProgressToken, tokens_for
from ..diffusion.prompts import Segment, weighted_segments
from ..diffusion.solvers import Denoiser
from ..diffusion.steps import Step
from ..errors import MagicTimeError
from ..util.devices import Precision
from ..weights.adapter import Adapter, merge
from ..weights.adapter_files import read_adapter
from ..weights.few_step import Expert
from ..weights.kinds import AdapterKind
from ..weights.lora import read_lora
from .base import Backbone, Images, Prompts
from .spec import ModelSpec

Part = Literal["denoiser", "text_encoder", "vae"]


@dataclass(frozen=True)
class Conditioning:
    """What the network is told beside the noisy latents. The first axis counts clips, where it is not named."""

    text: Tensor  # [clips, tokens, width], or one clip's [frames, tokens, width]
    text_bias: Tensor | None = None  # [frames, tokens], added to the logits of attention to the text
    image_latents: Tensor | None = None  # further input channels: which frames are known, and their latents
    image_features: Tensor | None = None  # [clips, pictures, tokens, width], from CLIP
    first_frame: Tensor | None = None  # a latent frame that is given without noise
    progress: Tensor | None = None  # [clips, frames, width]: each latent frame's progress token


PredictEach = Callable[[Tensor, Tensor, Sequence[Conditioning]], Sequence[Tensor]]


@dataclass(frozen=True)
class Components:
    """Files that take the place of a model's own."""

    style: str | None = None
    checkpoint: Path | None = None
    motion_module: Path | None = None
    vae: str | Path | None = None
    text_encoder: str | Path | None = None


class LocalBackbone(Backbone):
    """A frozen model. Its three parts load on first use, so that each needs memory only while it works."""

    cuda_graphs = False  # whether `predict` can be recorded as one

    def __init__(
        self, spec: ModelSpec, device: torch.device, precision: Precision, components: Components, split: float
    ) -> None:
        """Where space and time share their layers, adapter T takes the first `split` of them."""
        super().__init__(spec, device)
        self.precision, self.dtype, self.components, self.split = precision, precision.denoiser, components, split
        self.cpu_offload = False  # whether parts may wait in main memory; for generating alone
        self.token = ProgressToken()  # of the adapters that are merged in
        self.learning_token: Embed | None = None  # the trainer's, which takes its place

    @cached_property
    def denoiser(self) -> nn.Module:
        return self.load("denoiser").requires_grad_(False).eval()

    @cached_property
    def text_encoder(self) -> nn.Module:
        return self.load("text_encoder").requires_grad_(False).eval()

    @cached_property
    def vae(self) -> nn.Module:
        return self.load("vae").requires_grad_(False).eval()

    def unload(self, part: Part) -> None:
        """Free a part, and with it any adapter merged into it."""
        vars(self).pop(part, None)
        if part == "denoiser":
            self.token, self.learning_token = ProgressToken(), None

    @abstractmethod
    def load(self, part: Part) -> nn.Module:
        """Read one part from disk."""

    @abstractmethod
    def hashes(self) -> dict[str, str]:
        """What identifies its weights, for a clip's record."""

    # Adapters

    def read_adapter(
        self, path: Path, kind: AdapterKind, scale: float | None = None, has_temporal: bool | None = None
    ) -> Adapter:
        """An adapter that is about to be applied. The last two are the user's word on what files leave open."""
        return read_adapter(path, kind, scale=scale)

    def read_lora(self, path: Path) -> list[Adapter]:
        return read_lora(path, self.spec.family, self.layers("denoiser"))

    def apply(self, adapter: Adapter, strength: float = 1.0, expert: Expert | None = None) -> None:
        if adapter.backbone != (family := self.spec.family):
            raise MagicTimeError(f"{adapter.source} was trained on {adapter.backbone}, but this model is {family}.")
        layers = self.layers("text_encoder" if adapter.kind == "text" else "denoiser")
        experts = list(zip(*map(self.copies, layers.values())))
        for copy in {"high": experts[:1], "low": experts[-1:], None: experts}[expert]:
            merge(adapter, dict(zip(layers, copy)), strength)
        if adapter.kind == "temporal" and adapter.progress is not None:
            adapter.check_token(self.token_width)
            self.token = self.token.joined(adapter.progress.to(self.device), strength)

    def copies(self, layer: nn.Module) -> list[nn.Module]:
        """A layer in each expert, from high noise to low."""
        return [layer]

    @abstractmethod
    def layers(self, part: Part) -> dict[str, nn.Module]:
        """Every layer of a part that has weights, under the name that adapter files use."""

    @abstractmethod
    def targets(self, kind: AdapterKind) -> dict[str, nn.Module]:
        """The layers on which one stage of the recipe trains its adapter."""

    @property
    @abstractmethod
    def token_width(self) -> int:
        """Of the progress token."""

    @property
    def embed_progress(self) -> Embed | None:
        return self.learning_token or (self.token if self.token else None)

    # Text

    @abstractmethod
    def encode_text(self, prompts: Sequence[str]) -> Tensor:
        """Plain texts to [prompts, tokens, width]. Gradients flow, for the text stage."""

    @abstractmethod
    def encode_segments(self, segments: Sequence[Segment], cut: bool) -> tuple[Tensor, Tensor]:
        """One text, in pieces, to [1, tokens, width] and each token's weight. With `cut`, a long one is cut short."""

    @abstractmethod
    def combine_stages(self, texts: Sequence[Tensor], points: Sequence[float], frames: int) -> dict[str, Tensor]:
        """The `text` of a `Conditioning`, and any `text_bias`."""

    def unread_tokens(self, prompt: str) -> int:
        """How many tokens lie past the end of what the text encoder reads."""
        return 0

    def encode_prompt(self, prompt: str, official: bool = False) -> Tensor:
        """As in ComfyUI, a token's weight scales how far its embedding lies from that of an empty prompt."""
        text, weights = self.encode_segments([(prompt, 1.0)] if official else weighted_segments(prompt), official)
        if (weights == 1).all():
            return text
        empty, _ = self.encode_segments([], official)
        return empty.repeat(1, text.shape[1] // empty.shape[1], 1).lerp(text, weights.to(text)[:, None])

    # Denoising

    @abstractmethod
    def predict(self, noisy: Tensor, timesteps: Tensor, conditioning: Conditioning, temporal: bool = True) -> Tensor:
        """The network's output for a batch of latents. Without `temporal`, temporal layers are left out (stage S)."""

    @abstractmethod
    def enable_gradient_checkpointing(self) -> None: ...

    def training_images(self, pixels: Tensor) -> Images:
        """A model that needs pictures trains on each clip's own ends. A still would then have nothing to teach."""
        if self.spec.start_image != "required":
            return {}
        images = self.encode_images(pixels[0], pixels[-1] if self.spec.end_image == "required" else None, len(pixels))
        return {name: tensor * (len(pixels) > 1) for name, tensor in images.items()}

    def condition(self, prompts: Prompts, images: Images, latent_frames: int) -> list[Conditioning]:
        """The negative prompt's, if there is one, then the positive's."""
        texts = [self.encode_prompt(stage.text, prompts.official) for stage in prompts.stages]
        points = [stage.point for stage in prompts.stages]
        named = [self.combine_stages(texts, points, latent_frames) if len(texts) > 1 else {"text": texts[0]}]
        if prompts.negative is not None:
            named.insert(0, {"text": self.encode_prompt(prompts.negative, prompts.official)})
        embed, curve = self.embed_progress, prompts.progress
        tokens = tokens_for(embed, curve, latent_frames, self.device) if embed and curve else None
        return [Conditioning(**text, **images, progress=tokens) for text in named]

    def prediction_function(self, x: Tensor, count: int) -> PredictEach:
        """How sampling predicts a clip like `x` under up to `count` conditions. A backbone may share work here."""
        return lambda noisy, timesteps, conditions: [self.predict(noisy[None], timesteps, c)[0] for c in conditions]

    def with_denoiser(
        self, conditions: list[Conditioning], x: Tensor, steps: Sequence[Step], solve: Callable[[Denoiser], Tensor]
    ) -> Tensor:
        schedule, predict_each = self.spec.schedule, self.prediction_function(x, len(conditions))

        def denoise(x: Tensor, step: Step) -> Tensor:
            timesteps = torch.full((1,), schedule.timestep(step.sigma), device=self.device)
            read = conditions if step.cfg > 1 else conditions[-1:]
            predictions = predict_each(x * schedule.input_scale(step.sigma), timesteps, read)
            guided = predictions[0].float().lerp(predictions[-1].float(), step.cfg)
            return schedule.denoised(x, guided, step.sigma)

        return solve(denoise)
