"""A staged prompt as a CONDITIONING. It has a row for each stage until a sampler says how many frames there are."""

from collections.abc import Sequence
from typing import Any

from ..diffusion.stages import blend, stack_stages

POINTS_KEY = "magictime_stage_points"

Conds = dict[str, list[dict[str, Any]]]  # conditioning as the host's samplers hold it


def staged(conditionings: Sequence[list[Any]], points: Sequence[float]) -> list[Any]:
    """Each stage's conditioning has one entry, or several if the text encoder's weights are scheduled."""
    return [
        [stack_stages([embedding for embedding, _ in entries]), {**entries[0][1], POINTS_KEY: points}]
        for entries in zip(*conditionings)
    ]


def per_frame(conds: Conds, frames: int) -> Conds:
    def blended(cond: dict[str, Any]) -> dict[str, Any]:
        if len(cond.get(POINTS_KEY, ())) != len(cond.get("cross_attn", [None])):
            return cond  # not staged, or another node has replaced the rows
        return {**cond, "cross_attn": blend(cond["cross_attn"], cond[POINTS_KEY], frames)}

    return {name: list(map(blended, entries)) for name, entries in conds.items()}
