"""Read subject, colour and progress from pixels, by matching each frame's silhouette against drawn ones.

The judge has no learnt weights, and never sees the prompt.
"""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .scenes import COLOURS, SIZE, SUBJECTS, Scenes, draw, drawn_in_batches, random_scenes
from .shapes import shade

PROGRESS = torch.linspace(0, 1, 41)
SIZES = torch.tensor([0.94, 0.99, 1.04])
COLOUR_TOLERANCE = 0.17  # no colour of any landscape is this near to a shade of a subject
DUSK_TOLERANCE = 0.08
SUBJECT_MARGIN = 10  # pixels; this covers stems and leaves, which have no subject's colour


@dataclass(frozen=True)
class Verdict:
    subject: str
    colour: str  # "mixed" unless every frame agrees
    progress: tuple[float, ...]  # of each frame
    fit: float  # overlap of the silhouettes with their best matches: 1 is a perfectly drawn subject
    dusk: bool  # whether the landscape has the look that stage S teaches

    @property
    def change(self) -> float:
        """1 for the whole true change, 0 for none, and negative if it runs backwards."""
        return self.progress[-1] - self.progress[0]


def painted(pictures: Tensor) -> Tensor:
    """[n, colours, height, width]: where pictures in 0..1 show a shade of each subject colour."""
    shades = shade(torch.tensor(list(COLOURS.values()))[:, None], torch.linspace(-0.36, 0.36, 7)[:, None])
    distances = torch.cdist(pictures.movedim(1, -1).flatten(0, 2), shades.flatten(0, 1))
    nearest, index = distances.min(dim=1)
    masks = functional.one_hot(index // shades.shape[1], len(COLOURS)) * (nearest < COLOUR_TOLERANCE)[:, None]
    return masks.view(len(pictures), SIZE, SIZE, -1).movedim(-1, 1).float()


def silhouettes(masks: Tensor) -> Tensor:
    """Masks [n, height, width], centred sideways, halved and flattened."""
    columns = torch.arange(SIZE)
    centres = (masks.sum(1) * columns).sum(1) / masks.sum((1, 2)).clamp(min=1)
    source = (columns + (centres - (SIZE - 1) / 2).round().long()[:, None]) % SIZE
    return functional.avg_pool2d(masks.gather(2, source[:, None].expand_as(masks)), 2).flatten(1)


def reference_scenes(count: int) -> Scenes:
    return random_scenes(count, torch.Generator().manual_seed(0))


@cache
def templates() -> Tensor:
    """The silhouettes of every subject, at every progress and size."""
    subject, progress, size = torch.cartesian_prod(torch.arange(float(len(SUBJECTS))), PROGRESS, SIZES).T
    scenes = reference_scenes(len(subject))
    scenes = replace(scenes, subject=subject.long(), progress=progress, size=size, position=torch.zeros_like(size))
    batches = drawn_in_batches(scenes, torch.device("cpu"))
    return torch.cat([silhouettes(painted(pictures / 2 + 0.5).sum(1)) for pictures in batches])


@cache
def dusk_landscape() -> Tensor:
    return (draw(reference_scenes(32)) / 2 + 0.5).median(dim=0).values


def background_motion(frames: np.ndarray) -> float:
    """How far the pixels that the subject never comes near stray from their mean, in levels of 255."""
    pictures = torch.tensor(np.ascontiguousarray(frames)).movedim(-1, 1) / 255
    pictures = functional.interpolate(pictures, (SIZE, SIZE), mode="area")
    near = functional.max_pool2d(painted(pictures).amax((0, 1))[None], 2 * SUBJECT_MARGIN + 1, 1, SUBJECT_MARGIN)[0]
    return 255 * float((pictures - pictures.mean(0)).abs().mean((0, 1))[near == 0].mean())


def judge(frames: np.ndarray) -> Verdict:
    """Judge bytes [frames, height, width, 3]."""
    pictures = torch.tensor(np.ascontiguousarray(frames)).movedim(-1, 1) / 255
    pictures = functional.interpolate(pictures, (SIZE, SIZE), mode="area")
    masks = painted(pictures)
    seen, known = silhouettes(masks.sum(1)), templates()
    overlap = 2 * seen @ known.T / (seen.square().sum(1, keepdim=True) + known.square().sum(1))
    fits, steps = overlap.view(len(seen), len(SUBJECTS), len(PROGRESS), -1).amax(dim=3).max(dim=2)
    subject = int(fits.mean(0).argmax())
    colours = masks.sum((2, 3)).argmax(dim=1).unique()
    return Verdict(
        subject=SUBJECTS[subject],
        colour=list(COLOURS)[int(colours)] if len(colours) == 1 else "mixed",
        progress=tuple(PROGRESS[steps[:, subject]].tolist()),
        fit=float(fits[:, subject].mean()),
        dusk=bool((pictures - dusk_landscape()).norm(dim=1).median() < DUSK_TOLERANCE),
    )
