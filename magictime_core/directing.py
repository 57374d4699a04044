"""Sampling a clip that starts or ends on a picture, or follows footage, with a model that learned none of this."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .errors import MagicTimeError
from .presets import Plan
from .sampling import Denoiser, Observer, sample, starting_point

GuidedDenoiser = Callable[[Tensor, float, float], Tensor]  # a `Denoiser` that is also told the guidance scale

RESTYLE_STRENGTH = 0.4


@dataclass(frozen=True)
class Given:
    """What is known of a clip beforehand, as latents [frames, 4, height, width] in the model's scale."""

    start: Tensor | None = None
    end: Tensor | None = None
    footage: Tensor | None = None

    def pins(self, like: Tensor) -> dict[int, Tensor]:
        """The frames that are fixed, by their number."""
        check_pictures(len(like), self.start is not None, self.end is not None)
        ends = (0, self.start), (len(like) - 1, self.end)
        return {number: latents[0].to(like) for number, latents in ends if latents is not None}


def check_pictures(frames: int, start: bool, end: bool) -> None:
    if frames <= start + end:
        raise MagicTimeError(f"The pictures would fill the whole clip. Ask for more frames than {frames}.")


def direct(
    denoise: GuidedDenoiser, noise: Tensor, plan: Plan, cfg: float, given: Given, observe: Observer | None = None
) -> Tensor:
    """A clip's latents. With nothing given and the standard plan, this is the paper's sampler."""
    first, last_guided = plan.sigmas[0].item(), plan.sigmas[plan.guided - 1].item()

    def guided(x: Tensor, sigma: float) -> Tensor:
        return denoise(x, sigma, cfg if sigma >= last_guided else 1.0)

    pins = given.pins(noise)
    if given.footage is None and not pins:
        return sample(guided, starting_point(noise, first), plan.sigmas, observe, plan.second_order)
    guess = torch.zeros_like(noise) if given.footage is None else given.footage.to(noise)
    x = corrected(guess, pins) + first * noise
    return sample(pinned(guided, pins), x, plan.sigmas, observe, plan.second_order)


def pinned(denoise: Denoiser, pins: dict[int, Tensor]) -> Denoiser:
    return lambda x, sigma: corrected(denoise(x, sigma), pins)


def corrected(clean: Tensor, pins: dict[int, Tensor]) -> Tensor:
    """An estimate of the clip, with its pinned frames put right and the others moved along with them.

    The model is wrong about neighbouring frames in much the same way. The correction fades to nothing at the far
    end, which is left to the model: so the change survives, and no error is handed on from chapter to chapter.
    """
    numbers, result = torch.arange(len(clean)).to(clean).view(-1, 1, 1, 1), clean
    for number, latent in pins.items():
        nearness = 1 - (numbers - number).abs() / (len(clean) - 1)
        result = result + nearness * (latent - clean[number])
    for number, latent in pins.items():
        result[number] = latent  # exactly, whatever the rounding
    return result
