"""Sampling a clip that starts or ends on a picture, or follows footage, with a model that learned none of this."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .errors import MagicTimeError
from .presets import Plan
from .sampling import Denoiser, Observer, sample, starting_point

GuidedDenoiser = Callable[[Tensor, float, float], Tensor]  # a `Denoiser` that is also told the guidance scale

RESTYLE_STRENGTH = 0.6
LIKENESS = 0.5  # the distance between two frames' latents at which one says little about the other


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

    Where the model expects a frame to look like a pinned one, it is wrong about both in the same way. Where it
    expects a change, the picture says nothing, and so the change survives.
    """
    result = clean.clone()
    for number, latent in pins.items():
        distance = (clean - clean[number]).square().mean(1, keepdim=True)
        share = (-distance / LIKENESS**2).exp()
        if len(pins) == 2:
            share *= torch.linspace(1, 0, len(clean)).to(clean).flip([0] if number else []).view(-1, 1, 1, 1)
        result += share * (latent - clean[number])
    for number, latent in pins.items():
        result[number] = latent
    return result
