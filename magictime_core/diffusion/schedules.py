"""Noise schedules, which training and sampling share.

Sampling always works on `x = latents + sigma · noise`, so one solver serves every model. A schedule translates to what
its network was trained on. Importing this does not import torch.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate
from operator import mul
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import torch
    from torch import Tensor

TRAINING_STEPS = 1000
LCM_STEPS = 50  # latent consistency models are distilled on so many timesteps

Spacing = Literal["own", "trailing", "lcm"]


class Schedule(ABC):
    @abstractmethod
    def sigmas(self, steps: int, spacing: Spacing = "own") -> list[float]:
        """The sigma of each step, falling, and a final zero."""

    def steps_kept(self, sigmas: list[float], strength: float) -> int:
        """How many of the last steps img2img takes."""
        return round(strength * (len(sigmas) - 1))

    @abstractmethod
    def input_scale(self, sigma: float) -> float:
        """What to multiply `x` by, for the network."""

    @abstractmethod
    def timestep(self, sigma: float) -> int:
        """What to tell the network."""

    @abstractmethod
    def denoised(self, x: Tensor, prediction: Tensor, sigma: float) -> Tensor:
        """What the network's prediction says that `x` is without its noise."""

    @abstractmethod
    def add_noise(self, latents: Tensor, noise: Tensor, draws: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The network's input, timesteps and target in training (eq. 3), from one draw in [0, 1) for each clip."""

    @abstractmethod
    def noisier(self, draws: Tensor, power: float) -> Tensor:
        """Draws for `add_noise`, moved towards high noise by a `power` above 1."""

    def loss_weights(self, timesteps: Tensor) -> Tensor:
        """How much the error at each of those timesteps counts in the default recipe."""
        return timesteps.new_ones(timesteps.shape)


@dataclass(frozen=True)
class Discrete(Schedule):
    """DDPM's schedule. The defaults are AnimateDiff's, whose betas are evenly spaced, unlike stock SD1.5's."""

    prediction: Literal["epsilon", "v_prediction"] = "epsilon"  # v-prediction comes with zero terminal SNR
    betas: tuple[float, float] = (0.00085, 0.012)
    beta_power: int = 1  # 2 spaces their square roots evenly: diffusers' "scaled_linear"
    snr_shift: float = 1.0  # divides the signal-to-noise ratio
    least_alpha: float = 4.9e-8  # for sampling: with no signal at all, sigma would be infinite
    trailing: bool = False  # start from the last timestep, as v-prediction always does
    noise_emphasis: float = 1.0  # above 1, training draws more of the noisy timesteps
    max_loss_weight: float = 1.0  # for predicting noise: see `loss_weights`

    @cached_property
    def alphas_cumprod(self) -> list[float]:
        first, last = (beta ** (1 / self.beta_power) for beta in self.betas)
        betas = [(first + (last - first) * t / (TRAINING_STEPS - 1)) ** self.beta_power for t in range(TRAINING_STEPS)]
        alphas = [a / (self.snr_shift + (1 - self.snr_shift) * a) for a in accumulate((1 - b for b in betas), mul)]
        if self.prediction == "epsilon":
            return alphas
        top, bottom = math.sqrt(alphas[0]), math.sqrt(alphas[-1])  # Lin et al. 2023, algorithm 1
        return [((math.sqrt(alpha) - bottom) * top / (top - bottom)) ** 2 for alpha in alphas]

    @cached_property
    def all_sigmas(self) -> list[float]:
        return [math.sqrt(1 / max(alpha, self.least_alpha) - 1) for alpha in self.alphas_cumprod]

    def timesteps(self, steps: int, spacing: Spacing = "own") -> list[int]:
        if spacing == "lcm" and steps <= LCM_STEPS:
            return [TRAINING_STEPS - 1 - n * LCM_STEPS // steps * (TRAINING_STEPS // LCM_STEPS) for n in range(steps)]
        if spacing != "own" or self.trailing or self.prediction == "v_prediction":
            return [n * TRAINING_STEPS // steps - 1 for n in range(steps, 0, -1)]
        return [n * (TRAINING_STEPS // steps) + 1 for n in reversed(range(steps))]  # the official code's

    def sigmas(self, steps: int, spacing: Spacing = "own") -> list[float]:
        return [*(self.all_sigmas[timestep] for timestep in self.timesteps(steps, spacing)), 0.0]

    def input_scale(self, sigma: float) -> float:
        return 1 / math.hypot(1, sigma)

    def timestep(self, sigma: float) -> int:
        return min(range(TRAINING_STEPS), key=lambda timestep: abs(self.all_sigmas[timestep] - sigma))

    def denoised(self, x: Tensor, prediction: Tensor, sigma: float) -> Tensor:
        if self.prediction == "epsilon":
            return x - sigma * prediction
        return x / (1 + sigma**2) - prediction * (sigma * self.input_scale(sigma))

    def add_noise(self, latents: Tensor, noise: Tensor, draws: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        timesteps = (1 - draws**self.noise_emphasis) * TRAINING_STEPS
        timesteps = timesteps.to(latents.device).long().clamp(max=TRAINING_STEPS - 1)
        signal, spread = _coefficients(self, latents.device)[:, timesteps].view(2, -1, *[1] * (latents.ndim - 1))
        target = noise if self.prediction == "epsilon" else signal * noise - spread * latents
        return signal * latents + spread * noise, timesteps, target

    def noisier(self, draws: Tensor, power: float) -> Tensor:
        return draws**power

    def loss_weights(self, timesteps: Tensor) -> Tensor:
        """A wrong picture shows in predicted noise only 1 / sigma as much, so the timesteps that decide what it shows
        hardly count. A weight of 1 + sigma² gives the loss of v-prediction (Salimans and Ho 2022, section 4)."""
        signal = _coefficients(self, timesteps.device)[0, timesteps]
        return signal.pow(-2).clamp(max=self.max_loss_weight)


_SD15 = Discrete()


@cache  # a copy to the GPU in each step would make the trainer wait for it
def _coefficients(schedule: Discrete, device: torch.device) -> Tensor:
    import torch

    return torch.tensor([[math.sqrt(a), math.sqrt(1 - a)] for a in schedule.alphas_cumprod], device=device).T


@dataclass(frozen=True)
class Flow(Schedule):
    """Flow matching: at time t the network sees (1 - t) · latents + t · noise, so sigma is t / (1 - t)."""

    shift: float = 1.0  # above 1, more of the steps are spent on high noise

    def sigmas(self, steps: int, spacing: Spacing = "own") -> list[float]:
        span = 1 - 1 / TRAINING_STEPS if spacing == "own" else 1
        even = [1 - span * step / steps for step in range(steps)]
        return [*(self.shift * t / (1 - t) if t < 1 else 1e6 for t in even), 0.0]

    def steps_kept(self, sigmas: list[float], strength: float) -> int:
        """A strength adds as much noise as on SD1.5. That share of shifted steps would add up to six times more."""
        return sum(0 < sigma <= _SD15.all_sigmas[int(strength * TRAINING_STEPS)] for sigma in sigmas)

    def input_scale(self, sigma: float) -> float:
        return 1 / (1 + sigma)

    def timestep(self, sigma: float) -> int:
        """Rounded down, as by the authors. The small term keeps a whole number from falling just short."""
        return int(TRAINING_STEPS * sigma / (1 + sigma) + 1e-9)

    def denoised(self, x: Tensor, prediction: Tensor, sigma: float) -> Tensor:
        return (x - sigma * prediction) / (1 + sigma)

    def add_noise(self, latents: Tensor, noise: Tensor, draws: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        times = self.shift * draws / (1 + (self.shift - 1) * draws)
        noisy = latents.lerp(noise, times.view(-1, *[1] * (latents.ndim - 1)).to(latents.dtype))
        return noisy, times * TRAINING_STEPS, noise - latents

    def noisier(self, draws: Tensor, power: float) -> Tensor:
        return draws ** (1 / power)
