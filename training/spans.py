"""The default recipe's samples: any stretch of a change, either way round, with each frame's progress."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from magictime_core.diffusion.curves import EVEN, NAMED, Curve, through
from magictime_core.video.choice import likelier_strategy

from .footage import Clip, View
from .samples import Sample, Sampler, clip_views, random_for, whole_clip

WHOLE_SHARE, BACKWARDS_SHARE = 0.45, 0.3
ORDINARY_CHANGE = 0.05  # of the whole; a window that shows more is no ordinary clip


class Labelled(NamedTuple):
    """Frames of a time-lapse, at about equal steps of progress from 0 to 1."""

    frames: np.ndarray
    progress: np.ndarray

    def nearest(self, wanted: np.ndarray) -> "Labelled":
        places = np.abs(wanted[:, None] - self.progress).argmin(1)
        return Labelled(self.frames[places], self.progress[places])


def progress_of(clip: Clip, frames: Sequence[int]) -> np.ndarray:
    """As the extractor measured it, or else by the time."""
    if clip.analysis:
        return clip.analysis.progress_at(frames)
    times = np.arange(clip.frames) if clip.times is None else clip.times
    return (times[list(frames)] - times[0]) / max(times[-1] - times[0], 1e-9)


def labelled(clip: Clip, count: int) -> Labelled:
    frames = list(dict.fromkeys(whole_clip(clip, count)))
    progress = progress_of(clip, frames)
    return Labelled(np.array(frames), (progress - progress.min()) / max(np.ptp(progress), 1e-9))


def shows_one_change(clip: Clip) -> bool:
    return clip.timelapse and likelier_strategy(len(clip.cuts)) == "uniform"


def draw_part(rng: np.random.Generator) -> Curve:
    """A stretch, a moment held, there and back, or the whole change at an uneven pace."""
    low, high = sorted(rng.uniform(-0.25, 1.25, 2).clip(0, 1).tolist())
    uneven = Curve((0, rng.uniform(0.2, 0.8), 1), (0, rng.choice([low, high]), 1))
    curves = [through(low, high), through(rng.choice([low, high])), through(low, high, low), NAMED["loop"], uneven]
    return curves[rng.choice(len(curves), p=[0.4, 0.2, 0.1, 0.1, 0.2])]


@dataclass(frozen=True)
class SpanSampler(Sampler):
    """A sample with a token shows what the token says. One without is an ordinary clip, in which nothing transforms."""

    temporal_ratio: int = 1  # above 1 frames are encoded together, so a clip has only a few curves
    rehearsed: Sequence[int] = ()  # the numbers of the clips that the starting adapters made

    @cached_property
    def used(self) -> list[int]:
        return sorted({*self.pools[0], *self.pools[1], *self.rehearsed})

    @cached_property
    def labels(self) -> dict[int, Labelled]:
        count = self.config.keyframes if self.frames == 1 else 2 * self.frames - 1
        return {n: labelled(self.clips[n], count) for n in self.used if shows_one_change(self.clips[n])}

    @cached_property
    def ordinary(self) -> dict[int, list[View]]:
        return {number: self.ordinary_views(number) for number in self.used}

    def ordinary_views(self, number: int) -> list[View]:
        """Where even a short window of a time-lapse shows a change, one of its frames is held."""
        clip = self.clips[number]
        views = clip_views(number, clip, "window", self.config, self.frames)
        if number not in self.labels:
            return views
        moments = random_for(self.config.seed, clip.name).choice(self.labels[number].frames, len(views)).tolist()
        return [
            view if np.ptp(progress_of(clip, view.frames)) <= ORDINARY_CHANGE else View(number, (moment,) * self.frames)
            for view, moment in zip(views, moments)
        ]

    def fixed_curves(self, number: int) -> list[Curve]:
        rng = random_for(self.config.seed, self.clips[number].name)
        parts = [draw_part(rng) for _ in range(self.config.windows)]
        return [EVEN, NAMED["reverse"], *(turned(part) if place % 2 else part for place, part in enumerate(parts))]

    def unmirrored_views(self) -> list[View]:
        wanted = [n for n in self.used if n not in self.labels or self.stage.untagged_share]
        views = [view for number in wanted for view in self.ordinary[number]]
        for number, labels in self.labels.items():
            if self.frames == 1 or self.temporal_ratio == 1:
                views += [View(number, (frame,)) for frame in labels.frames.tolist()]
            else:
                shown = (labels.nearest(curve.sample(self.frames)) for curve in self.fixed_curves(number))
                views += [View(number, tuple(each.frames.tolist())) for each in shown]
        return views

    def draw_frames(self, number: int, rng: np.random.Generator) -> Labelled:
        if self.frames == 1:  # the ends come up more often, as every whole clip needs them
            return self.labels[number].nearest(rng.uniform(-0.05, 1.05, 1))
        whole, backwards = rng.random(2) < (WHOLE_SHARE, BACKWARDS_SHARE)
        if self.temporal_ratio > 1:
            curves = self.fixed_curves(number)
            curve = curves[int(backwards) if whole else rng.integers(2, len(curves))]
        else:
            curve = EVEN if whole else draw_part(rng)
            curve = turned(curve) if backwards else curve
        return self.labels[number].nearest(curve.sample(self.frames))

    def sample(self, step: int, index: int) -> Sample:
        rng = random_for(self.config.seed, self.name, step, index)
        rehearse, sort, which, contrast, drop, level = rng.random(6).tolist()
        pool: Sequence[int] = self.pools[sort < self.stage.ordinary_share]
        pool = self.rehearsed if self.rehearsed and rehearse < self.config.rehearsal_share else pool
        number, progress = self.pick(pool, which), None
        if number in self.labels and contrast >= self.stage.untagged_share:
            shown = self.draw_frames(number, rng)
            view = View(number, tuple(shown.frames.tolist()))
            progress = tuple(shown.progress[:: self.temporal_ratio].tolist())
        else:
            view = self.ordinary[number][rng.integers(len(self.ordinary[number]))]
        # Guidance gives the negative prompt the token too, so a dropped caption keeps it.
        caption = "" if drop < self.stage.caption_dropout else self.caption(view, progress is not None)
        return Sample(view, caption, level, int(rng.integers(2**63)), progress)

    def captions(self) -> list[str]:
        return sorted({"", *(self.caption(view, tagged) for view in self.views() for tagged in (True, False))})

    def tester(self, numbers: Sequence[int]) -> Sampler:
        tester = super().tester(numbers)
        assert isinstance(tester, SpanSampler)
        return replace(tester, rehearsed=())


def turned(curve: Curve) -> Curve:
    return curve._replace(values=tuple(1 - value for value in curve.values))
