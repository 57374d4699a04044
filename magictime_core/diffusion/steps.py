"""Which steps a run takes: at what noise, and under how much guidance."""

from itertools import pairwise
from typing import Literal, NamedTuple

from .schedules import Schedule, Spacing

Preset = Literal["standard", "draft"]
SolverName = Literal["ddim", "euler", "dpmpp_2m", "unipc", "lcm", "ddpm"]

# DDIM and Euler's method take the same step, and differ in where they take it. SD1.5's official spacing never starts
# from the noisiest timestep, and ends with a step that does next to nothing: few steps cannot afford either.
SPACINGS: dict[SolverName, Spacing] = {
    "ddim": "own",
    "ddpm": "own",
    "unipc": "own",
    "euler": "trailing",
    "dpmpp_2m": "trailing",
    "lcm": "lcm",
}
DRAFT_SHARE = 0.4  # of the steps: 25 become 10
DRAFT_GUIDED_SHARE = 0.6  # of those; the layout is settled by then


class Step(NamedTuple):
    sigma: float
    next_sigma: float
    cfg: float  # at 1 or less, the negative prompt is not read
    restart: bool = False  # whether a multistep solver must forget the steps before


def choose_steps(
    schedule: Schedule, count: int, cfg: float, solver: SolverName, preset: Preset = "standard", strength: float = 1.0
) -> list[Step]:
    """Below a `strength` of 1, only the steps at the quiet end are left (img2img)."""
    count = max(1, round(DRAFT_SHARE * count)) if preset == "draft" else count
    sigmas = schedule.sigmas(count, SPACINGS[solver])
    kept = max(1, schedule.steps_kept(sigmas, strength)) if strength < 1 else count
    guided = round(DRAFT_GUIDED_SHARE * kept) if preset == "draft" else kept
    spans = pairwise(sigmas[-kept - 1 :])
    # Where guidance ends the estimates jump, and a line through the last two would overshoot.
    return [Step(*span, cfg if n < guided else 1.0, n == guided) for n, span in enumerate(spans)]
