"""The sampling loop, as a function of a denoiser: our own, or ComfyUI's."""

import logging
import math
from collections.abc import Callable, Container
from itertools import pairwise

import torch
from torch import Tensor

from .errors import MagicTimeError
from .model.card import Defaults

log = logging.getLogger(__name__)

Denoiser = Callable[[Tensor, float], Tensor]  # (noisy latents, sigma) to the guided estimate of the clean ones
Observer = Callable[[int, Tensor, Tensor], None]  # (step, latents after it, estimate of the clean ones)

MIN_SIDE, MAX_SIDE, SIDE_STEP = 64, 2048, 8
MAX_SEED = 2**64 - 1


def check_frames(frames: int, max_frames: int) -> None:
    if not 1 <= frames <= max_frames:
        raise MagicTimeError(
            f"This model makes 1 to {max_frames} frames, not {frames}, and fits the whole change into 16. For a longer "
            "video keep 16 and interpolate: --seconds on the command line, or ComfyUI's frame interpolation nodes."
        )


def check_shape(frames: int, width: int, height: int, max_frames: int) -> None:
    check_frames(frames, max_frames)
    if any(not MIN_SIDE <= side <= MAX_SIDE or side % SIDE_STEP for side in (width, height)):
        raise MagicTimeError(
            f"Width and height must be multiples of {SIDE_STEP} from {MIN_SIDE} to {MAX_SIDE}, not {width}x{height}."
        )


def warn_if_untrained(trained: Defaults, frames: int, width: int, height: int) -> None:
    if frames > trained.frames:
        log.warning(
            f"This model learned clips of {trained.frames} frames, and {frames} may come out washed out or repeat the "
            f"change. For a longer video keep {trained.frames} and interpolate."
        )
    if not 1 / 4 <= width * height / (trained.width * trained.height) <= 4:
        log.warning(f"This model learned at {trained.width}x{trained.height}, and {width}x{height} is far from that.")


def draw_noise(seed: int, frames: int, width: int, height: int) -> Tensor:
    """[frames, 4, height / 8, width / 8], drawn on the CPU as ComfyUI draws it, so a seed means the same anywhere."""
    return torch.randn(frames, 4, height // 8, width // 8, generator=torch.Generator().manual_seed(seed))


def starting_point(noise: Tensor, sigma: float) -> Tensor:
    """DDIM starts from unit variance, which in sigma space is √(1 + σ²), not σ."""
    return noise * (1 + sigma**2) ** 0.5


def guided(negative: Tensor, positive: Tensor, cfg: float) -> Tensor:
    return torch.lerp(negative, positive, cfg)


def sample(
    denoise: Denoiser, x: Tensor, sigmas: Tensor, observe: Observer | None = None, second_order: Container[int] = ()
) -> Tensor:
    """DDIM with eta 0 (Song et al. 2021), which in sigma space is Euler's method.

    The steps in `second_order`, never the first or last, are those of DPM-Solver++(2M) (Lu et al. 2022).
    """
    earlier, earlier_sigma = x, math.inf
    for step, (sigma, following) in enumerate(pairwise(sigmas.tolist())):
        clean = aim = denoise(x, sigma)
        if step in second_order:
            aim = clean + (clean - earlier) * (math.log(sigma / following) / math.log(earlier_sigma / sigma) / 2)
        x, earlier, earlier_sigma = torch.lerp(aim, x, following / sigma), clean, sigma
        if observe:
            observe(step, x, clean)
    return finite(x, "Sampling")


def finite(x: Tensor, stage: str) -> Tensor:
    """Non-finite values would be saved as black frames."""
    if not x.isfinite().all():
        raise MagicTimeError(
            f"{stage} gave non-finite values. Lower the adapters' strengths, or run in float32: --precision float32 "
            "on the command line, or start ComfyUI with --fp32-unet --fp32-vae."
        )
    return x
