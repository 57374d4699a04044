"""The noise schedule, for training and sampling alike. Sigma is the noise's deviation beside a signal of 1."""

from functools import cache

import torch
from torch import Tensor

from .errors import MagicTimeError
from .model.card import Objective

TRAINING_STEPS = 1000
LAST_SIGNAL = 4.9e-8  # zero terminal SNR, short of an infinite sigma


@cache
def alphas_cumprod(objective: Objective = "noise") -> Tensor:
    """ᾱ at each timestep. The betas are evenly spaced, where stock SD1.5 spaces their square roots."""
    alphas = (1 - torch.linspace(0.00085, 0.012, TRAINING_STEPS, dtype=torch.float64, device="cpu")).cumprod(0)
    if objective == "noise":
        return alphas
    signal = alphas.sqrt()  # Lin et al. 2023, algorithm 1
    return ((signal - signal[-1]) * signal[0] / (signal[0] - signal[-1])).square().clamp(min=LAST_SIGNAL)


def all_sigmas(objective: Objective = "noise") -> Tensor:
    alphas = alphas_cumprod(objective)
    return ((1 - alphas) / alphas).sqrt().float()


def timesteps(steps: int, objective: Objective = "noise") -> Tensor:
    """The timesteps in sampling order: the official ones, or, with zero terminal SNR, from the very last."""
    if not 1 <= steps < TRAINING_STEPS:
        raise MagicTimeError(f"steps must be from 1 to {TRAINING_STEPS - 1}, not {steps}.")
    if objective == "noise":
        return (torch.arange(steps) * (TRAINING_STEPS // steps) + 1).flip(0)
    return torch.arange(steps, 0, -1) * TRAINING_STEPS // steps - 1


def sigmas(steps: int, objective: Objective = "noise") -> Tensor:
    """The sigma of each step, and a final zero."""
    return torch.cat([all_sigmas(objective)[timesteps(steps, objective)], torch.zeros(1)])


def timestep_at(sigma: float, objective: Objective = "noise") -> int:
    return int((all_sigmas(objective) / sigma).log().abs().argmin())


def clean_estimate(x: Tensor, prediction: Tensor, sigma: float, objective: Objective) -> Tensor:
    """What the network's prediction says that `x` is without its noise."""
    if objective == "noise":
        return x - sigma * prediction
    return x / (1 + sigma**2) - prediction * (sigma / (1 + sigma**2) ** 0.5)


@cache
def signal_and_noise(objective: Objective, device: torch.device) -> Tensor:
    alphas = alphas_cumprod(objective)
    return torch.stack([alphas, 1 - alphas]).sqrt().float().to(device)


def noised(clean: Tensor, noise: Tensor, steps: Tensor, objective: Objective) -> tuple[Tensor, Tensor]:
    """The network's input and target in training (eq. 3), with one timestep for each row of `clean`."""
    signal, spread = signal_and_noise(objective, clean.device)[:, steps].view(2, -1, *[1] * (clean.ndim - 1))
    return signal * clean + spread * noise, noise if objective == "noise" else signal * noise - spread * clean
