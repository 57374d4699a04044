"""What each step learns from.

A sample is a function of (seed, stage, step, index) alone. So a resumed run, or a run on any number of processes,
sees exactly the same data.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from magictime_core.diffusion.prompts import with_tags
from magictime_core.video.choice import STRIDE, Strategy, choose_frames, draw_strategy, even_frames

from .config import Config, Stage
from .footage import Clip, View

HELD_OUT_SHARE, MAX_HELD_OUT = 0.05, 32
ONE_TO_SPARE = 10  # time-lapses
TEST_SAMPLES = 16


def random_for(seed: int, name: str, *numbers: int) -> np.random.Generator:
    return np.random.default_rng([zlib.crc32(name.encode(errors="replace")), *numbers, seed])


@dataclass(frozen=True)
class Sample:
    view: View
    caption: str
    level: float  # of noise: uniform in [0, 1)
    noise_seed: int
    progress: tuple[float, ...] | None = None  # of each latent frame, if the sample has a token


@dataclass(frozen=True)
class Batch:
    """Samples of one size that go through the model together. The step's loss is Σ weight · mean loss."""

    samples: Sequence[Sample]
    weight: float


def held_out_clips(clips: Sequence[Clip], config: Config) -> set[int]:
    """By default a small dataset gives up one time-lapse, if it can spare one. Clips of extra weight go last."""
    order = random_for(config.seed, "held out").permutation(len(clips)).tolist()
    order.sort(key=lambda number: clips[number].weight > 1)
    count = min(MAX_HELD_OUT, int((HELD_OUT_SHARE if config.held_out is None else config.held_out) * len(clips)))
    timelapses = [number for number in order if clips[number].timelapse]
    if config.held_out is None and not count and len(timelapses) >= ONE_TO_SPARE:
        return {timelapses[0]}
    return set(order[:count])


def unseen_frames(clips: Sequence[Clip], views: Sequence[View]) -> dict[int, np.ndarray]:
    """The usable frames that none of the views has, for each of their clips that has any."""
    seen: dict[int, list[int]] = defaultdict(list)
    for view in views:
        seen[view.clip] += view.frames
    unseen = {number: np.setdiff1d(usable_frames(clips[number], 1), frames) for number, frames in seen.items()}
    return {number: frames for number, frames in unseen.items() if len(frames)}


def usable_frames(clip: Clip, at_least: int) -> np.ndarray:
    return clip.analysis.numbers[clip.analysis.candidates(at_least)] if clip.analysis else np.arange(clip.frames)


def clip_views(number: int, clip: Clip, strategy: Strategy, config: Config, frames: int) -> list[View]:
    """The choices that a strategy has in a clip. They are few and fixed, so that their latents can be cached."""
    if frames == 1:
        return [View(number, (frame,)) for frame in dict.fromkeys(whole_clip(clip, config.keyframes))]
    if strategy == "uniform":
        return [View(number, tuple(whole_clip(clip, frames)))]
    # A time-lapse is sped up already: its window has to be short if it is to show little change.
    rng, stride = random_for(config.seed, clip.name), 1 if clip.timelapse else STRIDE
    usable = usable_frames(clip, frames)
    cuts = np.searchsorted(usable, clip.cuts).tolist()
    windows = (choose_frames(usable, frames, "window", rng, cuts, stride) for _ in range(config.windows))
    return [View(number, tuple(usable[window].tolist())) for window in windows]


def whole_clip(clip: Clip, count: int) -> list[int]:
    """Frames at equal steps of change where that was measured, and else at equal steps of time."""
    if clip.analysis:
        return clip.analysis.choose(count)
    return even_frames(np.arange(clip.frames) if clip.times is None else clip.times, count)


@dataclass(frozen=True)
class Sampler:
    """Draws one stage's samples from some of the clips. With `frames` at 1, the samples are keyframes."""

    name: str
    clips: Sequence[Clip]
    numbers: Sequence[int]
    config: Config
    stage: Stage
    frames: int
    tags: str
    unseen: dict[int, np.ndarray] | None = None  # for a test on training clips: the frames that it must keep to

    @cached_property
    def pools(self) -> tuple[list[int], list[int]]:
        """Time-lapses and ordinary clips. Where one sort is missing, or not wanted, the other stands in."""
        timelapses = [number for number in self.numbers if self.clips[number].timelapse]
        ordinary = [number for number in self.numbers if not self.clips[number].timelapse]
        return timelapses or ordinary, (ordinary if self.stage.ordinary_share else []) or timelapses or ordinary

    @cached_property
    def choices(self) -> dict[tuple[int, Strategy], list[View]]:
        return {
            (number, strategy): clip_views(number, self.clips[number], strategy, self.config, self.frames)
            for number in sorted({*self.pools[0], *self.pools[1]})
            for strategy in self.strategies(self.clips[number])
        }

    def strategies(self, clip: Clip) -> list[Strategy]:
        if self.frames == 1:
            return ["uniform"]
        if self.config.frame_choice == "uniform" or self.config.frame_choice == "window":
            return [self.config.frame_choice]
        return ["uniform", "window"] if clip.timelapse else ["window"]

    def views(self) -> list[View]:
        views = list(dict.fromkeys(self.unmirrored_views()))
        return views + [view._replace(mirrored=True) for view in views if self.clips[view.clip].mirror]

    def unmirrored_views(self) -> list[View]:
        return [view for views in self.choices.values() for view in views]

    def captions(self) -> list[str]:
        """Every caption that a sample can have."""
        forms = (True, False) if self.stage.untagged_share else (True,)
        return sorted({"", *(self.caption(view, tagged) for view in self.views() for tagged in forms)})

    def caption(self, view: View, tagged: bool) -> str:
        clip = self.clips[view.clip]
        caption = clip.frame_captions[view.frames[0]] if self.frames == 1 and clip.frame_captions else clip.caption
        caption = clip.title if self.config.captions == "title" else caption
        return with_tags(caption, self.tags) if tagged and clip.timelapse else caption

    def sample(self, step: int, index: int) -> Sample:
        rng = random_for(self.config.seed, self.name, step, index)
        sort, which, contrast, where, drop, level = rng.random(6).tolist()
        pool = self.pools[sort < self.stage.ordinary_share]
        number = self.pick(pool, which)
        clip = self.clips[number]
        # The tags come to mean "show the whole change" only if the same caption without them does not.
        untagged = bool(self.tags) and contrast < self.stage.untagged_share
        strategy = draw_strategy(len(clip.cuts), rng, timelapse=clip.timelapse and not untagged)
        views = self.choices.get((number, strategy)) or self.choices[number, self.strategies(clip)[0]]
        view = views[int(where * len(views))]
        caption = "" if drop < self.stage.caption_dropout else self.caption(view, not untagged)
        return Sample(view, caption, level, int(rng.integers(2**63)))

    def samples(self, step: int) -> list[Sample]:
        coins = random_for(self.config.seed, f"{self.name} mirror", step).random(self.stage.batch) < 0.5
        samples = (self.sample(step, index) for index in range(self.stage.batch))
        return [
            replace(sample, view=sample.view._replace(mirrored=True))
            if coin and self.clips[sample.view.clip].mirror
            else sample
            for sample, coin in zip(samples, coins)
        ]

    @cached_property
    def weights(self) -> np.ndarray:
        return np.array([clip.weight for clip in self.clips])

    def pick(self, pool: Sequence[int], which: float) -> int:
        """The clip at `which`, in [0, 1), of the way through the pool's weight."""
        ends = self.weights[list(pool)].cumsum()
        return pool[int(np.searchsorted(ends, which * ends[-1], "right"))]

    def tester(self, numbers: Sequence[int]) -> "Sampler":
        """Draws from held-out clips by the default recipe, whatever this one's is, so that runs' losses compare."""
        share = Stage().ordinary_share if self.frames > 1 else 0
        stage = Stage(batch=TEST_SAMPLES, micro_batch=self.stage.micro_batch, caption_dropout=0, ordinary_share=share)
        tester = replace(self, name="held out", numbers=numbers, config=Config(seed=self.config.seed), stage=stage)
        if numbers or self.config.held_out == 0 or not self.config.evaluate_every:
            return tester
        unseen = unseen_frames(self.clips, self.views())  # no clip can be spared
        return replace(tester, numbers=list(unseen), unseen=unseen)

    @cached_property
    def test_samples(self) -> list[Sample]:
        """Always the same ones, evenly spread over the noise levels."""
        samples = [self.on_unseen(self.sample(0, index)) for index in range(TEST_SAMPLES)] if self.numbers else []
        return [replace(sample, level=(index + 0.5) / len(samples)) for index, sample in enumerate(samples)]

    def on_unseen(self, sample: Sample) -> Sample:
        if self.unseen is None:
            return sample
        unseen = self.unseen[sample.view.clip]
        nearest = unseen[np.abs(unseen[:, None] - sample.view.frames).argmin(0)]
        return replace(sample, view=sample.view._replace(frames=tuple(nearest.tolist())))

    def batches(self, samples: Sequence[Sample], process: int, processes: int) -> list[Batch]:
        """One process's share. All get equally many batches, as FSDP needs; a filler weighs nothing."""
        by_size = defaultdict(list)
        for sample in samples:
            by_size[self.clips[sample.view.clip].size].append(sample)
        most = min(self.stage.micro_batch, math.ceil(len(samples) / processes))
        parts = [group[start : start + most] for group in by_size.values() for start in range(0, len(group), most)]
        batches = [Batch(part, len(part) / len(samples)) for part in parts]
        batches += [Batch(samples[:1], 0.0)] * (-len(batches) % processes)
        return batches[process::processes]
