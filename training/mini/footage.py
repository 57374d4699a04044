"""The built-in footage: long clips that are drawn on demand, so that their true change is known."""

import math
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from magictime_core.backbones.base import Images
from magictime_core.backbones.local import LocalBackbone

from .. import footage
from . import captions
from .scenes import COLOURS, FRAMES, SIZE, SUBJECTS, Scenes, as_bytes, draw, drawn_in_batches, joined, random_scenes

LENGTH = 960  # so long that a window of it shows almost no change
DRIFT = 0.1  # how far the camera of an ordinary clip strays
DRIFT_PERIOD = 240
STAGE_REACH = 40  # frames to either side of a stage that go by its name


@dataclass(frozen=True)
class Clip:
    shots: Scenes  # of equal length, with a cut between each and the next
    span: tuple[float, float]  # progress at the first and last frame
    drift: float
    caption: str = ""
    title: str = ""

    @property
    def time_lapse(self) -> bool:
        return self.drift == 0

    @property
    def cuts(self) -> list[int]:
        return [math.ceil(shot * LENGTH / len(self.shots)) for shot in range(1, len(self.shots))]

    def scenes(self, indices: Sequence[int]) -> Scenes:
        """The truth about some frames, ready to be drawn."""
        moments = torch.tensor(list(indices))
        shots = self.shots[moments * len(self.shots) // LENGTH]
        start, end = self.span
        pan = self.drift * torch.sin(2 * math.pi * moments / DRIFT_PERIOD)
        progress = start + (end - start) * moments / (LENGTH - 1)
        return replace(shots, progress=progress).panned(pan)

    def frames(self, indices: Sequence[int], size: int = SIZE) -> np.ndarray:
        """Bytes [frames, size, size, 3]."""
        return as_bytes(draw(self.scenes(indices), size)).numpy()


def names(scenes: Scenes) -> tuple[str, str]:
    """The subject and colour of the first scene."""
    return SUBJECTS[int(scenes.subject[0])], list(COLOURS)[int(scenes.colour[0])]


def time_lapse(seed: int, rests: bool = False) -> Clip:
    """A change filmed from a tripod. Some show half of it or, with `rests`, one stage; their captions say so."""
    chance, scene = random.Random(seed), random_scenes(1, torch.Generator().manual_seed(seed))
    subject, colour = names(scene)
    span, caption = (0.0, 1.0), captions.flourished(captions.paraphrase(subject, colour, chance), chance)
    if (sort := chance.random()) < 0.2:
        half = chance.randrange(2)
        span, caption = (half / 2, half / 2 + 0.5), captions.half_caption(subject, colour, half, chance)
    elif rests and sort < 0.28:
        stage = chance.randrange(3)
        span, caption = (stage / 2, stage / 2), captions.stage_captions(subject, colour, chance)[stage]
    return Clip(scene, span, 0, caption, captions.title(subject, chance))


def ordinary(seed: int, dusk: float = 1.0) -> Clip:
    """A moment filmed by a drifting camera. One in three cuts to other specimens of its subject.

    Most have the very captions that time-lapses have, so that only the tags tell the two kinds apart.
    """
    chance = random.Random(seed)
    shots = random_scenes(chance.choice([1, 1, 5]), torch.Generator().manual_seed(seed), dusk)
    first = shots[torch.zeros(len(shots), dtype=torch.long)]
    shots = replace(shots, subject=first.subject, colour=first.colour)
    subject, colour = names(shots)
    progress = float(shots.progress[0])
    caption = captions.flourished(captions.paraphrase(subject, colour, chance), chance)
    if chance.random() < 0.15:
        stage = chance.randrange(3)
        progress, caption = stage / 2, captions.stage_captions(subject, colour, chance)[stage]
    return Clip(shots, (progress, progress), DRIFT * chance.uniform(-1, 1), caption, captions.title(subject, chance))


def described(clip: Clip, number: int) -> footage.Clip:
    """What the trainer is told. A time-lapse's frames name their stage where they are at one."""
    frame_captions = [clip.caption] * LENGTH if clip.time_lapse else []
    if clip.span == (0, 1) and number % 2:
        for stage, caption in enumerate(captions.stage_captions(*names(clip.shots), random.Random(number))):
            middle = stage * (LENGTH - 1) // 2
            for frame in range(max(0, middle - STAGE_REACH), min(LENGTH, middle + STAGE_REACH)):
                frame_captions[frame] = caption
    size, cuts = (SIZE, SIZE), tuple(clip.cuts)
    return footage.Clip(f"clip-{number}", clip.caption, LENGTH, size, clip.time_lapse, cuts, clip.title, frame_captions)


class DrawnFootage:
    """Clips as the trainer wants them. A CPU encodes each frame when it is first needed, a GPU all of them at once."""

    def __init__(self, drawn: Sequence[Clip]) -> None:
        self.drawn = drawn
        self.clips = [described(clip, number) for number, clip in enumerate(drawn)]
        self.encoded: dict[footage.View, torch.Tensor] = {}
        self.encoding_seconds = 0.0  # of CPU time, for benchmarks to leave out

    def prepare(self, backbone: LocalBackbone, views: Sequence[footage.View]) -> None:
        self.backbone = backbone
        if backbone.device.type != "cpu":
            self.encode(views)

    def latents(self, views: Sequence[footage.View]) -> torch.Tensor:
        self.encode(views)
        return torch.stack([torch.cat([self.encoded[each] for each in footage.stills_of([view])], 1) for view in views])

    def images(self, views: Sequence[footage.View]) -> Images:
        return {}

    def encode(self, views: Sequence[footage.View]) -> None:
        if missing := [still for still in dict.fromkeys(footage.stills_of(views)) if still not in self.encoded]:
            started = time.thread_time()
            scenes = joined([self.drawn[still.clip].scenes(still.frames) for still in missing])
            batches = drawn_in_batches(scenes, self.backbone.device)
            latents = torch.cat([self.backbone.encode(pictures) for pictures in batches], dim=1)
            self.encoded.update(zip(missing, latents.split(1, dim=1)))
            self.encoding_seconds += time.thread_time() - started


def built_in_footage(time_lapses: int = 256, rests: bool = False) -> DrawnFootage:
    """Time-lapses, and half as many ordinary clips."""
    others = range(time_lapses, time_lapses * 3 // 2)
    return DrawnFootage([*(time_lapse(seed, rests) for seed in range(time_lapses)), *map(ordinary, others)])


def example(
    subject: str, colour: str, span: tuple[float, float] = (0, 1), drift: float = 0, seed: int = 0, size: int = SIZE
) -> np.ndarray:
    """A whole clip as a model would deliver it: bytes [16, size, size, 3]. `drift` pans steadily; 2 is the width."""
    scene = random_scenes(1, torch.Generator().manual_seed(seed))[torch.zeros(FRAMES, dtype=torch.long)]
    pan = drift * torch.linspace(-0.5, 0.5, FRAMES)
    scenes = replace(
        scene,
        subject=torch.full((FRAMES,), SUBJECTS.index(subject)),
        colour=torch.full((FRAMES,), list(COLOURS).index(colour)),
        progress=torch.linspace(*span, FRAMES),
    )
    return as_bytes(draw(scenes.panned(pan), size)).numpy()
