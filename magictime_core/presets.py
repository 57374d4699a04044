"""Which steps a run takes: the paper's, or a draft's."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from . import schedule
from .errors import MagicTimeError
from .model.card import Objective

Preset = Literal["standard", "draft"]

DRAFT_SHARE = 0.4  # of the steps: 25 become 10
DRAFT_GUIDED_SHARE = 0.6  # of those; the layout is settled by then


@dataclass(frozen=True)
class Plan:
    sigmas: Tensor  # one for each step, and a final zero
    guided: int  # so many steps, from the first, also read the negative prompt
    second_order: frozenset[int] = frozenset()  # the steps that look back at the one before

    @property
    def steps(self) -> int:
        return len(self.sigmas) - 1


def plan_steps(steps: int, objective: Objective = "noise", preset: Preset = "standard", strength: float = 1.0) -> Plan:
    """Below a `strength` of 1, only that share of the steps is left, from the quiet end."""
    if not 0 < strength <= 1:
        raise MagicTimeError(f"The restyling strength must be above 0 and at most 1, not {strength:g}.")
    sigmas = schedule.sigmas(steps, objective)
    if preset == "draft":
        sigmas = draft_sigmas(max(1, round(DRAFT_SHARE * steps)), objective)
    count = max(1, round(strength * (len(sigmas) - 1)))
    sigmas = sigmas[-count - 1 :]
    if preset == "standard":
        return Plan(sigmas, count)
    guided = round(DRAFT_GUIDED_SHARE * count)
    # Where guidance ends the estimates jump, and a line through the last two would overshoot.
    return Plan(sigmas, guided, frozenset(range(1, count - 1)) - {guided})


def draft_sigmas(steps: int, objective: Objective) -> Tensor:
    """Spaced from the last timestep. The official spacing ends with a step that does next to nothing."""
    timesteps = schedule.timesteps(steps, "velocity")
    return torch.cat([schedule.all_sigmas(objective)[timesteps], torch.zeros(1)])
