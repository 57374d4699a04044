"""A report as tables, and as one self-contained page with the clips side by side."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..pages import write_page
from ..prompt_lists import Prompt
from ..video.pictures import encode_picture
from .intervals import Estimate
from .scores import Report, Scored
from .sets import ClipSet, prompts_of, sample_frames

MAX_SHOWN = 300  # clips on the page, each of which adds about 0.2 MB
LONGEST = 320


def summary_table(report: Report) -> list[list[str]]:
    """A heading, then a row for each metric, with a column for each set."""
    rows = [["", *(scored.name for scored in report.sets)], ["clips", *(str(len(s.clips)) for s in report.sets)]]
    prompts = [str(scored.scores["amplitude"].samples) for scored in report.sets]
    if prompts != rows[-1][1:]:
        rows.append(["prompts", *prompts])
    for metric in report.protocol:
        rows.append([metric, *(_figure(scored.scores[metric]) for scored in report.sets)])
        differences = [scored.differences.get(metric) for scored in report.sets]
        if any(differences):
            rows.append([f"  difference from {report.sets[0].name}", *(f"{d:+.3f}" if d else "" for d in differences)])
    return rows


def clip_table(scored: Scored) -> list[list[str]]:
    rows = [[name, *(f"{values[name]:.3f}" for values in scored.values.values())] for name in scored.clips]
    return [[scored.name, *scored.values], *rows]


def notes(report: Report) -> list[str]:
    sets = filter(None, [*report.sets, report.reference])
    networks = {metric: protocol for metric, protocol in report.protocol.items() if "network" in protocol}
    return [
        *(["Brackets hold 95% intervals."] if any(s.scores["amplitude"].samples > 1 for s in report.sets) else []),
        *(f"{metric}: {'; '.join(f'{k} {v}' for k, v in each.items())}." for metric, each in networks.items()),
        *_mismatches(report),
        *(f"{metric} was not measured. {reason}" for metric, reason in report.skipped.items()),
        *(f"Not scored: {reason}" for scored in sets for reason in scored.unreadable.values()),
    ]


def write_comparison(path: Path, report: Report, prompts: Sequence[Prompt]) -> None:
    first, limit = report.sets[0], max(1, MAX_SHOWN // len(report.sets))
    shared = [name for name in first.clips if all(name in scored.clips for scored in report.sets)]
    if len(report.sets) > 1 and shared:
        texts = prompts_of(ClipSet(first.name, {name: first.clips[name] for name in shared[:limit]}), prompts)
        groups = {
            f"{name}: {texts[name]}" if name in texts else name: [(scored.name, scored, name) for scored in report.sets]
            for name in shared[:limit]
        }
    else:
        groups = {scored.name: [(name, scored, name) for name in list(scored.clips)[:limit]] for scored in report.sets}
    shown, total = sum(map(len, groups.values())), sum(len(scored.clips) for scored in report.sets)
    remarks = notes(report) + [f"This page shows {shown} of the {total} clips."] * (shown < total)
    rows = ((heading, (_cell(*cell) for cell in cells)) for heading, cells in groups.items())
    write_page(path, "comparison.html", title="Clips compared", summary=summary_table(report), notes=remarks, rows=rows)


def _mismatches(report: Report) -> Iterator[str]:
    """The table sets the means side by side, which misleads where the sets hold different clips."""
    first, *others = report.sets
    for other in others:
        if first.clips.keys() != other.clips.keys():
            pairs = len(first.clips.keys() & other.clips.keys())
            yield f"{other.name} and {first.name} hold different clips. Their differences use only the {pairs} in both."


def _figure(estimate: Estimate) -> str:
    return format(estimate, ".3f" if estimate.value < 10 else ".1f")


def _cell(label: str, scored: Scored, name: str) -> dict[str, Any]:
    """The frames go in one tall JPEG that the page steps through: any source plays, and all play in time."""
    frames = sample_frames(scored.clips[name], LONGEST)
    return {
        "label": label,
        "scores": ", ".join(f"{metric} {values[name]:.3f}" for metric, values in scored.values.items()),
        "frames": len(frames),
        "aspect": frames.shape[2] / frames.shape[1],
        "jpeg": encode_picture(np.concatenate(list(frames)), "JPEG", quality=80),
    }
