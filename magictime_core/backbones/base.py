"""The seam: what a model must do to generate. Every way of directing a clip is built on this, once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from ..diffusion.curves import Curve
from ..diffusion.solvers import Denoiser
from ..diffusion.stages import Stage
from ..diffusion.steps import Step
from .spec import ModelSpec

Images = dict[str, Tensor]  # what a model is told of pictures, under the names that `Conditioning` has for it


def as_bytes(pictures: Tensor) -> Tensor:
    """-1..1 to 0..255."""
    return torch.cat([part.float().add(1).mul_(127.5).clamp_(0, 255).round_().byte() for part in pictures.split(4)])


class Prompts(NamedTuple):
    stages: Sequence[Stage]  # with their tags; a plain prompt is one stage
    negative: str | None  # None where there is no guidance
    official: bool  # read them as the authors' code does: as plain text, and cut if they are long
    progress: Curve | None = None  # for adapters that learned it; None for an ordinary clip


class Backbone(ABC):
    """Pixels are [frames, 3, height, width] in -1..1. Latents are [channels, frames, height, width], in model scale."""

    tags = ""  # what its adapters learned to see in front of a prompt

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        self.spec, self.device = spec, device

    @abstractmethod
    def encode(self, pixels: Tensor) -> Tensor:
        """Pixels to latents."""

    @abstractmethod
    def decode(self, latents: Tensor) -> Tensor:
        """Latents to pixels."""

    @abstractmethod
    def condition(self, prompts: Prompts, images: Images, latent_frames: int) -> Any:
        """Whatever `with_denoiser` needs to know of the text and the pictures."""

    @abstractmethod
    def with_denoiser(
        self, conditions: Any, x: Tensor, steps: Sequence[Step], solve: Callable[[Denoiser], Tensor]
    ) -> Tensor:
        """Call `solve` with a denoiser for these steps, all of one expert. A host loads its models around it."""

    def encode_images(self, start: Tensor, end: Tensor | None, frames: int) -> Images:
        """A start and perhaps an end picture [3, height, width], as a model with an `image_input` learned them."""
        if self.spec.image_input == "first_frame":
            return {"first_frame": self.encode(start[None])[None]}
        pixels, known, ratio = start.new_zeros(frames, *start.shape), torch.zeros(frames), self.spec.temporal_ratio
        pixels[0], known[0] = start, 1
        if end is not None:
            pixels[-1], known[-1] = end, 1
        latents = self.encode(pixels)
        # Each latent frame gets a channel for each of its frames. The first stands for one frame alone.
        mask = rearrange(torch.cat([known[:1].repeat(ratio - 1), known]), "(f c) -> c f 1 1", c=ratio)
        return {"image_latents": torch.cat([mask.to(latents).expand(-1, *latents.shape[1:]), latents])[None]}
