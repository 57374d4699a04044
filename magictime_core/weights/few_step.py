"""What the name of a motion module or LoRA says about sampling with it. Its tensors say none of this."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from .container import open_weights
from .provenance import title_of
from .recognise import weights_in

Expert = Literal["high", "low"]


@dataclass(frozen=True)
class FewStep:
    """The settings that a distilled model's authors give for it."""

    name: str
    solver: Literal["euler", "lcm"]
    steps: int
    cfg: float
    shift: float | None = None  # of a flow model's sigmas


# Patterns for `title_of`, which gives lower-case words. The first match counts.
RECIPES = {
    r"animatediff lightning": FewStep("AnimateDiff-Lightning", "euler", 4, 1.0),
    r"animate ?lcm|sd15 t2v beta|sd15 lora beta": FewStep("AnimateLCM", "lcm", 6, 2.0),
    r"\blcm\b|lcmlora": FewStep("LCM-LoRA", "lcm", 4, 1.0),
    r"lightx2v|\bwan ?2 ?2 lightning|\bwan.*\b[1-8] ?steps?\b": FewStep(
        "Wan's step distillation", "euler", 4, 1.0, shift=5.0
    ),
}
STEPS = re.compile(r"\b([1-9]\d?) ?steps?\b")
# "high" alone may be a style, as in "high contrast". It names an expert before "noise", or among the last words.
EXPERT = re.compile(r"\b(high|low) ?noise\b|\b(high|low)(?= ?((fp|bf|rank|epoch|[ver])? ?\d+ ?|lora ?|model ?)*(\||$))")
MAX_DISTILLED_STEPS = 16  # a larger count in a name is that of its training


def few_step_sampling(paths: Iterable[Path]) -> FewStep | None:
    """The settings for the first of these files that is known to be distilled."""
    for path in paths:
        title = title_of(open_weights(weights_in(path)))
        if recipe := next((recipe for pattern, recipe in RECIPES.items() if re.search(pattern, title)), None):
            counts = [int(count) for count in STEPS.findall(title) if int(count) <= MAX_DISTILLED_STEPS]
            return replace(recipe, steps=counts[0]) if counts else recipe
    return None


def expert_of(path: Path) -> Expert | None:
    """Which of Wan 2.2's two transformers a LoRA says that it is for."""
    named = {match[1] or match[2] for match in EXPERT.finditer(title_of(open_weights(weights_in(path))))}
    return "high" if named == {"high"} else "low" if named == {"low"} else None
