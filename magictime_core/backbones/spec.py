"""What is known of a model without downloading it. Importing this does not import torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ..diffusion.schedules import TRAINING_STEPS, Schedule
from ..diffusion.steps import SolverName
from ..errors import MagicTimeError
from ..weights.card import Defaults

MAX_SIDE = 2048
MOST_AREA = 2.5  # of the default size, past which a model draws its subject twice


@dataclass(frozen=True)
class Settings(Defaults):
    """Everything that has a default of the model's own."""

    solver: SolverName = "ddim"
    shift: float | None = None  # for flow matching
    high_noise_cfg: float | None = None  # for the first of two experts


@dataclass(frozen=True)
class ModelSpec:
    """One row of the catalogue. The defaults are those of most video transformers."""

    name: str
    family: str  # as in adapters' metadata
    backbone: str  # the module and class that run it
    defaults: Settings
    schedule: Schedule
    source: str = ""  # a hub repository or a folder
    marks: Mapping[str, object] = field(default_factory=dict)  # how its configuration tells it from its relatives

    latent_channels: int = 16
    spatial_ratio: int = 8  # pixels to a latent's side
    temporal_ratio: int = 4  # frames to a latent frame, after the first
    noise_by_frame: bool = False  # the order in which the authors' code draws noise, so that a seed means the same
    frame_step: int = 4  # a clip has one frame more than a multiple of this
    max_frames: int = 1025
    size_step: int = 16
    min_side: int = 16
    least_area: float = 1 / 4  # of the default size, below which the model has seen nothing
    other_shapes: Sequence[tuple[int, int]] = ()  # that it knows, beside its default size
    text_tokens: int | None = None  # None for any length
    expert_boundary: float | None = None  # with two experts, the first takes the timesteps from this share up

    stages: bool = True
    start_image: Literal["optional", "required"] = "optional"
    end_image: Literal["no", "optional", "required"] = "no"
    # How it learned to take pictures: beside the noise, or as a clean first frame. Otherwise they are keyframes.
    image_input: Literal["channels", "first_frame"] | None = None

    def latent_shape(self, frames: int, width: int, height: int) -> tuple[int, int, int, int]:
        length = (frames - 1) // self.temporal_ratio + 1
        return self.latent_channels, length, height // self.spatial_ratio, width // self.spatial_ratio

    def clip_shape(self, latent_sides: Sequence[int]) -> tuple[int, int, int]:
        """The frames, width and height that a latent's last three axes stand for."""
        length, height, width = latent_sides
        return (length - 1) * self.temporal_ratio + 1, width * self.spatial_ratio, height * self.spatial_ratio

    def is_high_noise(self, sigma: float) -> bool:
        """Whether a step is for the first of two experts."""
        boundary = self.expert_boundary
        return boundary is not None and self.schedule.timestep(sigma) >= boundary * TRAINING_STEPS

    def check_shape(self, frames: int, width: int, height: int) -> None:
        step = self.frame_step
        if not 1 <= frames <= self.max_frames or (frames - 1) % step:
            counts = f"1, {step + 1}, {2 * step + 1} and so on up" if step > 1 else "1"
            raise MagicTimeError(
                f"{self.name} makes {counts} to {self.max_frames} frames, not {frames}. "
                f"For a longer video keep {self.defaults.frames}, and set --seconds."
            )
        if not self.can_make(width, height):
            raise MagicTimeError(
                f"{self.name} cannot make {width}x{height}. "
                f"Width and height must be multiples of {self.size_step} from {self.min_side} to {MAX_SIDE}."
            )

    def can_make(self, width: int, height: int) -> bool:
        return all(self.min_side <= side <= MAX_SIDE and side % self.size_step == 0 for side in (width, height))

    def makes(self, width: int, height: int) -> bool:
        """Whether a film of this size is generated as it is, and not scaled from one that the model knows."""
        return self.can_make(width, height) and width * height <= MOST_AREA * self.defaults.width * self.defaults.height

    def nearest_shape(self, width: int, height: int) -> tuple[int, int]:
        """Of those that it knows, the one that loses least by a crop."""
        shapes = (self.defaults.width, self.defaults.height), *self.other_shapes
        return min(shapes, key=lambda shape: abs(math.log(shape[0] * height / (shape[1] * width))))

    def upscaled(self, width: int, height: int, factor: float) -> tuple[int, int]:
        step = 1 if factor == 1 else self.size_step
        return round(width * factor / step) * step, round(height * factor / step) * step

    def untrained(self, frames: int, width: int, height: int, cfg: float = 1.0) -> list[str]:
        """A warning for each way in which a clip lies outside what the model learned."""
        own, warnings = self.defaults, []
        if frames > own.frames:
            warnings.append(
                f"This model learned clips of {own.frames} frames, and {frames} may come out washed out or repeat the "
                f"change. For a longer video keep {own.frames} and interpolate."
            )
        if not self.least_area <= width * height / (own.width * own.height) <= 4:
            warnings.append(f"This model learned at {own.width}x{own.height}, and {width}x{height} is far from that.")
        if cfg > 3 * own.cfg:
            warnings.append(
                f"This model does best at a cfg of {own.cfg:g}, and {cfg:g} may burn or blotch its colours."
            )
        return warnings
