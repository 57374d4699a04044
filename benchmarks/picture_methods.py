"""Ways to make a clip pass through given frames, to compare with the one in `magictime_core.directing`."""

from collections.abc import Callable

import torch
from torch import Tensor

from magictime_core import directing
from magictime_core.sampling import Denoiser, sample

Pins = dict[int, Tensor]
Method = Callable[[Denoiser, Tensor, Tensor, Pins], Tensor]  # (denoiser, noise, sigmas, pins) to latents


def replaced(clean: Tensor, pins: Pins) -> Tensor:
    return torch.stack([pins.get(number, frame) for number, frame in enumerate(clean)])


def pinning(denoise: Denoiser, noise: Tensor, sigmas: Tensor, pins: Pins) -> Tensor:
    """Only the pinned frames are touched."""
    x = replaced(torch.zeros_like(noise), pins) + sigmas[0] * noise
    return sample(lambda x, sigma: replaced(denoise(x, sigma), pins), x, sigmas)


def resampling(denoise: Denoiser, noise: Tensor, sigmas: Tensor, pins: Pins) -> Tensor:
    """Each step is undone with fresh noise and taken again (RePaint, Lugmayr et al. 2022). Twice the work."""
    chance = torch.Generator().manual_seed(0)
    x = replaced(torch.zeros_like(noise), pins) + sigmas[0] * noise
    for pair in sigmas.unfold(0, 2, 1):
        x = sample(lambda x, sigma: replaced(denoise(x, sigma), pins), x, pair)
        x = x + (pair[0] ** 2 - pair[1] ** 2).sqrt() * torch.randn(x.shape, generator=chance).to(x)
        x = sample(lambda x, sigma: replaced(denoise(x, sigma), pins), x, pair)
    return x


def from_the_picture(denoise: Denoiser, noise: Tensor, sigmas: Tensor, pins: Pins) -> Tensor:
    """Every frame starts as the nearest picture, and the first fifth of the steps is skipped (SDEdit)."""
    sigmas = sigmas[len(sigmas) // 5 :]
    still = torch.stack([pins[min(pins, key=lambda pin: abs(pin - number))] for number in range(len(noise))])
    return sample(lambda x, sigma: replaced(denoise(x, sigma), pins), still + sigmas[0] * noise, sigmas)


def gated_shift(denoise: Denoiser, noise: Tensor, sigmas: Tensor, pins: Pins) -> Tensor:
    """A pinned frame's error is taken off the others in full, but only where the model expects no change."""

    def shifted(x: Tensor, sigma: float) -> Tensor:
        clean = denoise(x, sigma)
        alike = {pin: (-4 * (clean - clean[pin]).square().mean(1, keepdim=True)).exp() for pin in pins}
        return clean + sum(alike[pin] * (latent - clean[pin]) for pin, latent in pins.items())

    return sample(shifted, replaced(torch.zeros_like(noise), pins) + sigmas[0] * noise, sigmas)


def ours(denoise: Denoiser, noise: Tensor, sigmas: Tensor, pins: Pins) -> Tensor:
    x = directing.corrected(torch.zeros_like(noise), pins) + sigmas[0] * noise
    return sample(directing.pinned(denoise, pins), x, sigmas)


METHODS: dict[str, Method] = {
    "pinning": pinning,
    "pinning with resampling": resampling,
    "starting from the picture": from_the_picture,
    "gated shift": gated_shift,
    "ours": ours,
}
