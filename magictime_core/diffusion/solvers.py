"""The sampling loop and its solvers, as functions of a denoiser."""

import math
from collections.abc import Callable, Iterable

from torch import Tensor

from ..errors import MagicTimeError
from .steps import SolverName, Step

Denoiser = Callable[[Tensor, Step], Tensor]  # noisy latents to the guided estimate of the clean ones
Observer = Callable[[Tensor, Tensor], object]  # told the latents after each step, and that estimate


class Euler:
    """Euler's method in sigma, which is also DDIM with eta 0 (Song et al. 2021)."""

    def __init__(self, draw_noise: Callable[[], Tensor]) -> None:
        self.draw_noise = draw_noise
        self.history: list[tuple[float, Tensor]] = []  # the latest sigmas and estimates, for multistep solvers

    def step(self, x: Tensor, denoised: Tensor, step: Step) -> Tensor:
        return denoised.lerp(x, step.next_sigma / step.sigma)


class DPMSolver(Euler):
    """DPM-Solver++(2M) (Lu et al. 2022): aim along the line through the last two estimates."""

    def step(self, x: Tensor, denoised: Tensor, step: Step) -> Tensor:
        self.history = [*self.history[-1:], (step.sigma, denoised)]
        if len(self.history) == 1 or step.next_sigma == 0:
            return super().step(x, denoised, step)
        slope, _ = self.slope(step.next_sigma)
        return super().step(x, denoised + slope / 2, step)

    def slope(self, next_sigma: float) -> tuple[Tensor, float]:
        """How the estimate would move over the next step, and the length of the step before in units of it."""
        (earlier_sigma, earlier), (sigma, latest) = self.history
        ratio = math.log(earlier_sigma / sigma) / math.log(sigma / next_sigma)
        return (latest - earlier) / ratio, ratio


class UniPC(DPMSolver):
    """UniPC of order 2 with B(h) = e^h - 1 (Zhao et al. 2023): DPM-Solver++, each step redone once its end is seen."""

    before: Tensor  # the latents that the last step started from

    def step(self, x: Tensor, denoised: Tensor, step: Step) -> Tensor:
        self.before = self.corrected(denoised, step.sigma) if self.history else x
        return super().step(self.before, denoised, step)

    def corrected(self, denoised: Tensor, sigma: float) -> Tensor:
        last_sigma, last = self.history[-1]
        aim = last.lerp(denoised, 0.5)
        if len(self.history) == 2:
            h, phi = math.log(sigma / last_sigma), sigma / last_sigma - 1
            first = phi / h - 1
            b1, b2 = first / phi, (2 * first / h - 1) / phi
            slope, ratio = self.slope(sigma)
            rho = (b1 - b2) / (1 + ratio)
            aim = last.lerp(denoised, b1 - rho) + rho * slope
        return aim.lerp(self.before, sigma / last_sigma)


class Ancestral(Euler):
    """DDPM, or DDIM with eta 1: each step replaces some of the noise, and with it any error that the noise carries."""

    def step(self, x: Tensor, denoised: Tensor, step: Step) -> Tensor:
        kept = step.next_sigma / step.sigma
        return denoised.lerp(x, kept**2) + step.next_sigma * math.sqrt(1 - kept**2) * self.draw_noise()


class LCM(Euler):
    """A latent consistency model (Luo et al. 2023) goes to the end at once, and is then given new noise."""

    def step(self, x: Tensor, denoised: Tensor, step: Step) -> Tensor:
        return denoised + step.next_sigma * self.draw_noise()


SOLVERS: dict[SolverName, type[Euler]] = {
    "ddim": Euler,
    "euler": Euler,
    "dpmpp_2m": DPMSolver,
    "unipc": UniPC,
    "lcm": LCM,
    "ddpm": Ancestral,
}


def solve(denoise: Denoiser, x: Tensor, steps: Iterable[Step], solver: Euler, observe: Observer) -> Tensor:
    for step in steps:
        if step.restart:
            solver.history.clear()
        denoised = denoise(x, step)
        x = solver.step(x, denoised, step)
        observe(x, denoised)
    return finite(x, "Sampling")


def finite(x: Tensor, stage: str) -> Tensor:
    """Non-finite values would be saved as black frames."""
    if not x.isfinite().all():
        raise MagicTimeError(
            f"{stage} gave non-finite values. Lower the adapters' strengths, or run in float32: --precision float32 "
            "on the command line, or start ComfyUI with --fp32-unet --fp32-vae."
        )
    return x
