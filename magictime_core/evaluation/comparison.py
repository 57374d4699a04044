"""A report as tables, and as one self-contained page with the clips side by side."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..pipeline.prompt_lists import Prompt
from ..util.pages import write_page
from ..video.pictures import encode_picture
from .intervals import Estimate
from .scores import Report, Scored
from .sets import ClipSet, prompts_of, sample_frames

MAX_SHOWN = 300  # clips on the page, each of which adds about 0.2 MB
LONGEST = 320


class Cell(NamedTuple):
    label: str
    scored: Scored
    name: str


def summary_table(report: Report) -> list[list[str]]:
    """A heading, then a row for each metric, with a column for each set."""
    rows = [["", *(scored.name for scored in report.sets)], ["clips", *(str(len(s.clips)) for s in report.sets)]]
    prompts = [str(scored.scores["score"].samples) for scored in report.sets]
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
    """For the terminal, with the reasons, which may hold paths."""
    return [
        *_remarks(report),
        *(f"{metric} was not measured. {reason}" for metric, reason in report.skipped.items()),
        *(f"Not scored: {reason}" for scored in _all_sets(report) for reason in scored.unreadable.values()),
    ]


def write_comparison(path: Path, report: Report, prompts: Sequence[Prompt]) -> None:
    """The page gets shared, so it names clips and sets but holds no path."""
    rows = _rows(report, prompts)
    shown, total = sum(len(cells) for _, cells in rows), sum(len(scored.clips) for scored in report.sets)
    unreadable = [(scored.name, Path(file).name) for scored in _all_sets(report) for file in scored.unreadable]
    write_page(
        path,
        "comparison.html",
        title="Clips compared",
        metrics=list(report.protocol),
        ranking=sorted(report.sets, key=lambda scored: -scored.scores["score"].value),
        first=report.sets[0].name,
        figure=_figure,
        notes=[
            *_remarks(report),
            *(f"{metric} was not measured." for metric in report.skipped),
            *(f"Not scored: {file} in {name} is unreadable, or a single picture." for name, file in unreadable),
            *([f"This page shows {shown} of the {total} clips."] if shown < total else []),
        ],
        rows=((heading, [_clip(*cell) for cell in cells]) for heading, cells in rows),
    )


def _rows(report: Report, prompts: Sequence[Prompt]) -> list[tuple[str, list[Cell]]]:
    """A row for each name that several sets hold, then one for each set's other clips, best first."""
    holders, texts = defaultdict(list), dict[str, str]()
    for scored in report.sets:
        texts = prompts_of(ClipSet(scored.name, scored.clips), prompts) | texts
        for name in scored.clips:
            holders[name].append(scored)
    rows, room = [], MAX_SHOWN
    for name, sets in holders.items():
        if 1 < len(sets) <= room:
            heading = f"{name}: {texts[name]}" if name in texts else name
            rows.append((heading, [Cell(each.name, each, name) for each in sets]))
            room -= len(sets)
    for scored in report.sets:
        own = sorted((name for name in scored.clips if len(holders[name]) == 1), key=scored.values["score"].__getitem__)
        if cells := [Cell(name, scored, name) for name in own[::-1][: room // len(report.sets)]]:
            rows.append((scored.name, cells))
    return rows


def _all_sets(report: Report) -> Iterator[Scored]:
    return filter(None, [*report.sets, report.reference])


def _remarks(report: Report) -> list[str]:
    networks = {metric: protocol for metric, protocol in report.protocol.items() if "network" in protocol}
    return [
        *(["Brackets hold 95% intervals."] if any(s.scores["score"].samples > 1 for s in report.sets) else []),
        *(f"{metric}: {'; '.join(f'{k} {v}' for k, v in each.items())}." for metric, each in networks.items()),
        *_mismatches(report),
    ]


def _mismatches(report: Report) -> Iterator[str]:
    """The table sets the means side by side, which misleads where the sets hold different clips."""
    first, *others = report.sets
    for other in others:
        if first.clips.keys() != other.clips.keys():
            pairs = len(first.clips.keys() & other.clips.keys())
            effect = f"Their differences use only the {pairs} in both." if pairs else "No name is in both."
            yield f"{other.name} and {first.name} hold different clips. {effect}"


def _figure(estimate: Estimate) -> str:
    return format(estimate, ".3f" if estimate.value < 10 else ".1f")


def _clip(label: str, scored: Scored, name: str) -> dict[str, Any]:
    """The frames go in one tall JPEG that the page steps through: any source plays, and all play in time."""
    frames = sample_frames(scored.clips[name], LONGEST)
    return {
        "label": label,
        "figures": {metric: values[name] for metric, values in scored.values.items()},
        "frames": len(frames),
        "aspect": frames.shape[2] / frames.shape[1],
        "jpeg": encode_picture(np.concatenate(list(frames)), "JPEG", quality=80),
    }
