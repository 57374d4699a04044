"""Scoring sets of clips, and the report to which the paper's metrics are added."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..errors import MagicTimeError
from ..util.threads import ahead, frame_threads
from ..video.clips import Clip
from ..video.score.measure import FRAMES, SIDE, Change, measure
from .intervals import Estimate, student
from .sets import ClipSet, sample_frames, subject

FORMAT_VERSION = 1
DECODED_SIDE = 96  # FFmpeg does most of the shrinking, as it is quicker at it
MEASURES = "score", "amplitude", "coherence"  # the fields of `Change`, in the order in which they are shown
MEAN_INTERVAL = "95%, from Student's t; the runs of one prompt are one sample"

Track = Callable[[Sequence[Any], str], Iterable[Any]]  # yields the items, showing progress under a label


@dataclass
class Scored:
    """`clips` holds only those that could be read."""

    name: str
    clips: dict[str, Clip]
    unreadable: dict[str, str]  # path -> reason
    values: dict[str, dict[str, float]] = field(default_factory=dict)  # by metric, then clip
    scores: dict[str, Estimate] = field(default_factory=dict)
    differences: dict[str, Estimate] = field(default_factory=dict)  # from the first set, paired by clip name


@dataclass
class Report:
    sets: list[Scored]
    reference: Scored | None = None
    protocol: dict[str, dict[str, Any]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def add(self, metric: str, values: Sequence[dict[str, float]], protocol: dict[str, Any], lowest: float = 0) -> None:
        """Record a metric that has a value for each clip, from `lowest` to 1, given those values for each set."""
        self.protocol[metric] = protocol | {"interval": MEAN_INTERVAL}
        for scored, own in zip(self.sets, values):
            scored.values[metric], scored.scores[metric] = own, _mean(own, lowest, 1)
            paired = {name: value - values[0][name] for name, value in own.items() if name in values[0]}
            if paired and own is not values[0]:
                scored.differences[metric] = _mean(paired, lowest - 1, 1 - lowest)

    def document(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "sets": [_document(scored) for scored in self.sets],
            "reference": self.reference and _document(self.reference),
            "protocol": self.protocol,
            "skipped": self.skipped,
        }


def score_changes(sets: Sequence[ClipSet], reference: ClipSet | None, track: Track) -> Report:
    report = Report([_score(clips, track) for clips in sets], _score(reference, track) if reference else None)
    protocol = {"frames": f"up to {FRAMES}, evenly spaced over the whole clip", "size": f"about {SIDE}x{SIDE}"}
    for metric in MEASURES:
        report.add(metric, [scored.values[metric] for scored in report.sets], protocol)
    return report


def _score(clips: ClipSet, track: Track) -> Scored:
    scored = Scored(clips.name, {}, {}, {metric: {} for metric in MEASURES})
    results = ahead(_measure, clips.clips.values(), frame_threads())
    for (name, clip), result in zip(track(list(clips.clips.items()), f"Measuring {clips.name}"), results):
        if isinstance(result, str):
            scored.unreadable[str(clip.path)] = result
            continue
        scored.clips[name] = clip
        for metric, value in result._asdict().items():
            scored.values[metric][name] = value
    if not scored.clips:
        first, others = next(iter(scored.unreadable.values())), len(scored.unreadable) - 1
        raise MagicTimeError(first + (f" Nor can any other clip in {clips.name} be read." if others else ""))
    return scored


def _measure(clip: Clip) -> Change | str:
    """The clip's scores, or why it has none."""
    try:
        return measure(sample_frames(clip, DECODED_SIDE))
    except (MagicTimeError, OSError) as error:
        return str(error)


def _mean(values: Mapping[str, float], lowest: float, highest: float) -> Estimate:
    runs = defaultdict(list)
    for name, value in values.items():
        runs[subject(name)].append(value)
    return student([float(np.mean(each)) for each in runs.values()], lowest, highest)


def _document(scored: Scored) -> dict[str, Any]:
    return {
        "name": scored.name,
        "scores": {metric: estimate._asdict() for metric, estimate in scored.scores.items()},
        "differences": {metric: estimate._asdict() for metric, estimate in scored.differences.items()},
        "clips": [
            {"name": name, "path": str(clip.path)} | {metric: values[name] for metric, values in scored.values.items()}
            for name, clip in scored.clips.items()
        ],
        "unreadable": [{"path": path, "reason": reason} for path, reason in scored.unreadable.items()],
    }
