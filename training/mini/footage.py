"""The built-in footage: long clips that are drawn on demand, so that their true change is known."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from . import captions
from .scenes import COLOURS, FRAMES, SIZE, SUBJECTS, Scenes, as_bytes, draw, random_scenes

LENGTH = 960  # so long that a window of it shows almost no change
DRIFT = 0.1  # how far the camera of an ordinary clip strays
DRIFT_PERIOD = 240


@dataclass(frozen=True)
class Clip:
    shots: Scenes  # of equal length, with a cut between each and the next
    span: tuple[float, float]  # progress at the first and last frame
    drift: float
    caption: str = ""
    title: str = ""

    @property
    def time_lapse(self) -> bool:
        return self.span[0] != self.span[1]

    @property
    def cuts(self) -> list[int]:
        return [math.ceil(shot * LENGTH / len(self.shots)) for shot in range(1, len(self.shots))]

    def scenes(self, indices: Sequence[int]) -> Scenes:
        """The truth about some frames, ready to be drawn."""
        time = torch.tensor(list(indices))
        shots = self.shots[time * len(self.shots) // LENGTH]
        start, end = self.span
        pan = self.drift * torch.sin(2 * math.pi * time / DRIFT_PERIOD)
        progress = start + (end - start) * time / (LENGTH - 1)
        return replace(shots, progress=progress).panned(pan)

    def frames(self, indices: Sequence[int], size: int = SIZE) -> np.ndarray:
        """Bytes [frames, size, size, 3]."""
        return as_bytes(draw(self.scenes(indices), size)).numpy()


def names(scenes: Scenes) -> tuple[str, str]:
    """The subject and colour of the first scene."""
    return SUBJECTS[int(scenes.subject[0])], list(COLOURS)[int(scenes.colour[0])]


def time_lapse(seed: int) -> Clip:
    """A change filmed from a tripod. One in five shows half of it, and its caption says which."""
    chance, scene = random.Random(seed), random_scenes(1, torch.Generator().manual_seed(seed))
    subject, colour = names(scene)
    clip = Clip(scene, (0, 1), 0, captions.paraphrase(subject, colour, chance), captions.title(subject, chance))
    if chance.random() < 0.8:
        return clip
    half = chance.randrange(2)
    return replace(clip, span=(half / 2, half / 2 + 0.5), caption=captions.half_caption(subject, colour, half, chance))


def ordinary(seed: int, dusk: float = 1.0) -> Clip:
    """A moment filmed by a drifting camera. One in three cuts between views of it.

    Most have the very captions that time-lapses have, so that only the tags tell the two kinds apart.
    """
    chance = random.Random(seed)
    shots = random_scenes(chance.choice([1, 1, 5]), torch.Generator().manual_seed(seed), dusk)
    first = shots[torch.zeros(len(shots), dtype=torch.long)]
    shots = replace(shots, subject=first.subject, colour=first.colour)
    subject, colour = names(shots)
    progress, caption = float(shots.progress[0]), captions.paraphrase(subject, colour, chance)
    if chance.random() < 0.15:
        stage = chance.randrange(3)
        progress, caption = stage / 2, captions.stage_captions(subject, colour, chance)[stage]
    return Clip(shots, (progress, progress), DRIFT * chance.uniform(-1, 1), caption, captions.title(subject, chance))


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
