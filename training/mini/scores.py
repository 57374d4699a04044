"""Generating with a model made on mini's base, and judging what comes out."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from magictime_core import Pipeline
from magictime_core.diffusion.curves import EVEN, Curve, parse_curve
from magictime_core.diffusion.prompts import TagChoice
from magictime_core.evaluation.intervals import Estimate, bootstrap
from magictime_core.pipeline.inputs import as_pixels
from magictime_core.video.score.measure import Change, measure

from .captions import prompt
from .footage import example
from .judge import Verdict, background_motion, judge
from .scenes import COLOURS, SUBJECTS, as_bytes

# Any four in a row hold each subject and each colour once.
ASKS = [(SUBJECTS[n % 4], list(COLOURS)[(n + n // 4 + 3) % 4]) for n in range(16)]
CURVES = "reverse", "0.5", "0.25 -> 0.75", "loop"


@dataclass(frozen=True)
class Trial:
    subject: str
    colour: str
    frames: np.ndarray
    verdict: Verdict
    measured: Change
    asked: Curve = EVEN

    def scores(self) -> dict[str, float]:
        steps = np.diff(self.verdict.progress)
        return {
            "change": self.verdict.change,
            "any change": abs(self.verdict.change),
            "wobble": float(np.abs(steps).sum() - abs(steps.sum())) / 2,  # progress that was made and undone
            "off": float(np.abs(self.verdict.progress - self.asked.sample(len(self.frames))).mean()),
            "background": background_motion(self.frames),
            "right": (self.verdict.subject, self.verdict.colour) == (self.subject, self.colour),
            "fit": self.verdict.fit,
            "dusk": self.verdict.dusk,
            **self.measured._asdict(),
        }


def trials(pipeline: Pipeline, seeds: Iterable[int], tags: TagChoice, **settings: Any) -> list[Trial]:
    """One clip for each seed, asking for each subject and colour in turn."""
    results, asked = [], parse_curve(settings.get("progress", "even"))
    for seed, (subject, colour) in zip(seeds, itertools.cycle(ASKS)):
        frames = pipeline(prompt(subject, colour), seed=seed, tags=tags, **settings).frames
        results.append(Trial(subject, colour, frames, judge(frames), measure(frames), asked))
    return results


def footage_trials(pipeline: Pipeline, seeds: Iterable[int]) -> list[Trial]:
    """True clips through the model's VAE: the best that the model could score."""
    results = []
    for seed, (subject, colour) in zip(seeds, itertools.cycle(ASKS)):
        latents = pipeline.backbone.encode(as_pixels(example(subject, colour, seed=seed)))
        frames = as_bytes(pipeline.backbone.decode(latents)).numpy()
        results.append(Trial(subject, colour, frames, judge(frames), measure(frames)))
    return results


def summary(results: Sequence[Trial]) -> dict[str, Estimate]:
    scores = [trial.scores() for trial in results]
    return {name: bootstrap([score[name] for score in scores]) for name in scores[0]}


def table(rows: Mapping[str, Mapping[str, Estimate]], columns: Sequence[str]) -> str:
    """Markdown, with one row for each summary."""
    lines = [["", *columns], ["---"] * (len(columns) + 1)]
    lines += [[name, *(f"{row[column]:.2f}" for column in columns)] for name, row in rows.items()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
