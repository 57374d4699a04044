"""Keyframes, infill, upscaling and pace: on `mini` against drawn truth, and on real clips.

python -m benchmarks.films [ghosts|keyframes|infill|links|upscale]... [--clips 8] [--first 100] [--sheets FOLDER]
python -m benchmarks.films --footage FOLDER
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from PIL import Image

from magictime_core import Pipeline, retime
from magictime_core.diffusion.schedules import Discrete
from magictime_core.pipeline.clips import generate_clip
from magictime_core.pipeline.options import Request
from magictime_core.video.reel import Reel
from magictime_core.video.retime import resample
from magictime_core.weights.models import FIRST_MINI
from training.mini.captions import prompt
from training.mini.footage import example
from training.mini.judge import judge

from .directing import Case, Result, distance, mini, report

# The first release's adapters never learned progress, and so stand for the authors' own.
ADAPTERS = {"token": {}, "no token": {"adapters": FIRST_MINI}}


@cache
def pipeline(adapters: str, **options: Any) -> Pipeline:
    return Pipeline.from_pretrained("mini", **ADAPTERS[adapters], **options)


def truth(case: Case, parts: int = 1, size: int = 96) -> np.ndarray:
    """True footage in 15 · `parts` even steps."""
    spans = [example(*case.ask, (n / parts, (n + 1) / parts), seed=10_000 + case.seed, size=size) for n in range(parts)]
    return np.concatenate([spans[0], *(each[1:] for each in spans[1:])])


def steps_of(frames: np.ndarray) -> np.ndarray:
    return np.abs(np.diff(frames.astype(np.int16), axis=0)).mean((1, 2, 3))


def jump_beside(frames: np.ndarray, numbers: list[int]) -> float:
    """The largest step into or out of those frames, over the median step."""
    steps = steps_of(frames)
    return float(steps[np.clip([*numbers, *np.subtract(numbers, 1)], 0, len(steps) - 1)].max() / np.median(steps))


def ghost(frames: np.ndarray, true: np.ndarray) -> float:
    """How far a pixel is from every colour that it ever truly has. One that shows two things is far from all."""
    return float(np.mean([np.abs(frame.astype(np.int16) - true).mean(-1).min(0).mean() for frame in frames]))


class OnTheReleasesSchedule:
    """A backbone's network, asked at the noise levels of an epsilon model, whose first step already holds signal."""

    def __init__(self, backbone: Any) -> None:
        self.backbone, self.spec = backbone, replace(backbone.spec, schedule=Discrete())

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backbone, name)


def ghosts(case: Case) -> Iterator[Result]:
    """The same picture, from halfway, at both ends. The adapters want a whole change between them."""
    true, backbone = truth(case, 3), pipeline("no token").backbone
    picture = true[len(true) // 2]
    still = generate_clip(backbone, Request("", start_image=picture, frames=2, steps=1)).frames[:1].repeat(16, 0)
    yield "the picture, through the VAE", still, {"ghost": ghost(still, true), "step": 0}
    for schedule, own in {"mini's": backbone, "the release's": OnTheReleasesSchedule(backbone)}.items():
        for solver in "ddim", "ddpm":
            request = Request(prompt(*case.ask), seed=case.seed, solver=solver, start_image=picture, end_image=picture)
            frames = generate_clip(own, request).frames
            yield (
                f"{schedule} schedule, {solver}",
                frames,
                {"ghost": ghost(frames, true), "step": steps_of(frames).mean()},
            )


def keyframes(case: Case) -> Iterator[Result]:
    """Five true frames at their true moments, in one clip."""
    true, numbers = truth(case), [0, 3, 7, 12, 15]
    given = [(true[number], number / 15) for number in numbers]
    yield "true footage", true, {"jump": jump_beside(true, numbers), "in ten seconds": np.nan, "from truth": 0}
    for adapters in ADAPTERS:
        video = pipeline(adapters)(prompt(*case.ask), seed=case.seed, keyframe=given)
        film = np.stack(list(video.reel.film(np.linspace(0, 1, 241))))
        jumps = {
            "jump": jump_beside(video.frames, numbers),
            "in ten seconds": jump_beside(film, [16 * n for n in numbers]),
        }
        yield adapters, video.frames, jumps | {"from truth": distance(video.frames, true)}


def infill(case: Case) -> Iterator[Result]:
    """Three true frames. Each frame between them is compared with the nearest of 91 true ones, whatever its timing."""
    true = truth(case, 6)
    ends = true[::45]

    def figures(frames: np.ndarray) -> dict[str, float]:
        nearest = np.mean([min(distance(frame, each) for each in true) for frame in frames])
        return {"from truth": distance(frames, true[::3]), "from nearest": nearest, "fit": judge(frames).fit}

    frames = np.stack(list(resample(ends, np.linspace(0, 2, 31))))
    yield "flow", frames[::2], figures(frames)
    for adapters in ADAPTERS:
        frames = pipeline(adapters, infill="mini")(prompt(*case.ask), seed=case.seed, keyframe=list(ends)).frames
        yield adapters, frames[::2], figures(frames)


def links(case: Case) -> Iterator[Result]:
    """Fifteen links between a clip's own frames. Light is the mean of the top corners, where no subject reaches."""
    frames = pipeline("token", infill="mini")(prompt(*case.ask), seed=case.seed).frames
    light = np.concatenate([frames[:, :16, :16], frames[:, :16, -16:]], 1).mean((1, 2))
    figures = {"largest step": steps_of(frames).max() / np.median(steps_of(frames))}
    figures |= {"flash": np.abs(np.diff(light, axis=0)).max(), "drift": np.abs(light[-1] - light[0]).max()}
    yield "fifteen links", frames[::15], figures


def upscale(case: Case) -> Iterator[Result]:
    """Flicker is the mean second difference over time, and detail the mean step between neighbouring pixels."""
    video = mini()(prompt(*case.ask), seed=case.seed)
    rows = {"scaled": np.stack(list(video.reel.film(size=(192, 192)))), "--upscale 2": case.clip(upscale=2)}
    for name, frames in (rows | {"true footage": truth(case, size=192)}).items():
        levels = frames.astype(np.int16)
        figures = {"flicker": np.abs(np.diff(levels, 2, 0)).mean(), "detail": np.abs(np.diff(levels, 1, 1)).mean()}
        yield name, frames, {"true change": judge(frames).change, **figures}


def pace(path: Path) -> Iterator[Result]:
    """Ten seconds from a short clip. The jump is the largest ratio of the speeds on the two sides of a frame."""
    reel: Reel = retime(path, clean=False).reel
    for name, own in {"as generated": reel.as_timed(), "evened out": reel}.items():
        places = np.linspace(0, len(reel.frames) - 1, 240) if own is not reel else reel.places(np.linspace(0, 1, 240))
        frames = np.stack(list(resample(reel.frames, places)))
        ratios = (steps := steps_of(frames))[2:] / steps[:-2]
        figures = {"jump": np.maximum(ratios, 1 / ratios).max(), "fastest over slowest": steps.max() / steps.min()}
        yield name, np.stack([np.asarray(Image.fromarray(each).resize((192, 192))) for each in frames[::24]]), figures


STUDIES = {study.__name__: study for study in (ghosts, keyframes, infill, links, upscale)}


def main(
    studies: Annotated[list[str] | None, typer.Argument(help=f"Some of {', '.join(STUDIES)}.")] = None,
    clips: Annotated[int, typer.Option(help="For each row.", min=1)] = 8,
    first: Annotated[int, typer.Option(help="The first seed. Those below 100 were used in tuning.")] = 100,
    footage: Annotated[
        Path | None, typer.Option(help="A folder of short clips, to measure their pace instead.", exists=True)
    ] = None,
    sheets: Annotated[Path | None, typer.Option(help="A folder for the frames.", exists=True)] = None,
) -> None:
    if footage:
        return report("pace", [result for path in sorted(footage.glob("*.mp4")) for result in pace(path)], sheets)
    for name in studies or STUDIES:
        report(name, [result for seed in range(clips) for result in STUDIES[name](Case(first + seed))], sheets)


if __name__ == "__main__":
    typer.run(main)
