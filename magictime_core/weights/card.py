"""What a model says about itself. The defaults describe the released model."""

from dataclasses import dataclass, field
from typing import Literal

# "noise" is the release's: predict the noise, on linear betas. "velocity" predicts v, with zero terminal SNR.
Objective = Literal["noise", "velocity"]


@dataclass(frozen=True)
class Architecture:
    """The sizes of an SD1.5-shaped UNet, VAE and CLIP text encoder. Widths are multiples of 32."""

    widths: tuple[int, ...] = (320, 640, 1280, 1280)
    attention_levels: int = 3  # this many levels, from the top, have spatial attention
    blocks_per_level: int = 2
    heads: int = 8
    vae_widths: tuple[int, ...] = (128, 256, 512, 512)
    vae_blocks_per_level: int = 2
    text_width: int = 768
    text_layers: int = 12
    text_heads: int = 12


@dataclass(frozen=True)
class Defaults:
    """The settings that a model samples best with."""

    width: int = 512
    height: int = 512
    frames: int = 16
    steps: int = 25
    cfg: float = 8.0
    negative: str = "worst quality, low quality, letterboxed"
    fps: float = 8.0


@dataclass(frozen=True)
class ModelCard:
    """The contents of a model folder's `model.json`."""

    architecture: Architecture = field(default_factory=Architecture)
    defaults: Defaults = field(default_factory=Defaults)
    objective: Objective = "noise"
    latent_scale: float = 0.18215
    noise_emphasis: float = 1.0  # training draws the noise level 1 - u ** noise_emphasis, for uniform u
