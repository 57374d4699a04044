"""What differs between video models. Trainer, commands and evaluation see nothing else of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from ..directing import RESTYLE_STRENGTH
from ..errors import MagicTimeError
from ..model.card import Defaults
from ..presets import Preset
from ..stages import Stage
from ..weights.adapter import Adapter, merge
from ..weights.adapter_files import read_adapter
from ..weights.kinds import AdapterKind

Part = Literal["denoiser", "text_encoder", "vae"]


@dataclass(frozen=True)
class Request:
    """One clip to generate. `prompt` already carries its tags."""

    prompt: str
    negative: str
    seed: int
    steps: int
    cfg: float
    frames: int
    width: int
    height: int
    official: bool = False  # cut prompts at the text encoder's length, as the authors' code does
    start_image: np.ndarray | None = None  # bytes [height, width, 3]
    end_image: np.ndarray | None = None
    stages: tuple[Stage, ...] = ()  # if there are any, they are read in place of `prompt`
    footage: np.ndarray | None = None  # bytes [frames, height, width, 3] to restyle
    strength: float = RESTYLE_STRENGTH  # how far the clip may stray from the footage
    preset: Preset = "standard"


@dataclass(frozen=True)
class Take:
    """A generated clip, as the next chapter needs it."""

    frames: np.ndarray  # bytes [frames, height, width, 3]
    last_latent: Tensor | None = None  # where a frame has a latent of its own; spares a round trip through the VAE


class Backbone(ABC):
    """A frozen video model. Its three parts load on first use, so that each needs memory only while it works."""

    name: ClassVar[str]  # as in adapters' metadata
    replayable = False  # whether `predict` can be recorded as a CUDA graph
    takes_turns = False  # whether parts too large to share a GPU wait in main memory; for generating alone
    size_step: int  # width and height are multiples of this
    defaults: Defaults

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype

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

    def own_adapters(self, kinds: Collection[AdapterKind]) -> dict[AdapterKind, Path]:
        """The files of the adapters that come with this model, of the given kinds."""
        return {}

    def read_adapter(
        self, path: Path, kind: AdapterKind, scale: float | None = None, has_temporal: bool | None = None
    ) -> Adapter:
        """An adapter that is about to be applied. The last two are the user's word on what files leave open."""
        return read_adapter(path, kind, scale=scale)

    def apply(self, adapter: Adapter, strength: float = 1.0) -> None:
        if adapter.backbone != self.name:
            raise MagicTimeError(f"{adapter.source} was trained on {adapter.backbone}, but this model is {self.name}.")
        layers = self.layers("text_encoder" if adapter.kind == "text" else "denoiser")
        for copy in zip(*map(self.copies, layers.values())):
            merge(adapter, dict(zip(layers, copy)), strength)

    def copies(self, layer: nn.Module) -> list[nn.Module]:
        """The layers that share `layer`'s adapter, itself first. Only a model with several experts has others."""
        return [layer]

    def check(self, request: Request) -> None:
        """Refuse what this model cannot do. Loads no weights."""
        self.check_shape(request.frames, request.width, request.height)

    def unread_tokens(self, prompt: str) -> int:
        """How many tokens lie past the end of what the text encoder reads."""
        return 0

    def step_count(self, request: Request) -> int:
        """How often generating calls `on_step`."""
        return request.steps

    def generate(self, request: Request, on_step: Callable[[], None] = lambda: None) -> np.ndarray:
        """Bytes [frames, height, width, 3]."""
        return self.take(request, on_step).frames

    @abstractmethod
    def load(self, part: Part) -> nn.Module:
        """Read one part from disk onto the device."""

    @abstractmethod
    def check_shape(self, frames: int, width: int, height: int) -> None:
        """Refuse a clip that this model cannot make, saying what it can. Loads no weights."""

    @abstractmethod
    def layers(self, part: Part) -> dict[str, nn.Module]:
        """Every linear and convolution layer of a part, under the name that adapter files use."""

    @abstractmethod
    def targets(self, kind: AdapterKind) -> dict[str, nn.Module]:
        """The layers on which one stage of the recipe trains its adapter."""

    @abstractmethod
    def encode_text(self, prompts: Sequence[str]) -> Tensor:
        """[prompts, tokens, width]. Gradients flow, for the text stage."""

    @abstractmethod
    def encode_video(self, pixels: Tensor) -> Tensor:
        """Frames [frames, 3, height, width] in -1..1 to latents [channels, frames, height, width], in model scale."""

    @abstractmethod
    def noised(self, latents: Tensor, noise: Tensor, level: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The objective: (input, timesteps, target) for [clips, channels, frames, height, width].

        `level` holds one uniform draw from [0, 1) per clip; the backbone shapes it into its own timesteps.
        """

    @abstractmethod
    def predict(self, noisy: Tensor, timesteps: Tensor, text: Tensor, temporal: bool = True) -> Tensor:
        """The denoiser's estimate of the target. Without `temporal`, the temporal layers are left out (stage S)."""

    @abstractmethod
    def save_memory(self) -> None:
        """Recompute activations in the backward pass."""

    @abstractmethod
    def take(self, request: Request, on_step: Callable[[], None], after: Take | None = None) -> Take:
        """A clip that starts on the last frame of `after`, if there is one."""
