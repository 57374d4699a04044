"""How well `mini` can be directed.

python -m benchmarks.directing [pictures|stages|chapters|restyle|draft]... [--clips 8] [--sheets FOLDER]
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from einops import rearrange
from PIL import Image

from magictime_core import Pipeline
from magictime_core.video.score.measure import measure
from training.mini.captions import STAGES, prompt
from training.mini.footage import example
from training.mini.judge import judge
from training.mini.scores import ASKS

Result = tuple[str, np.ndarray, dict[str, float]]  # a row's name, one clip, and its figures


@cache
def mini() -> Pipeline:
    return Pipeline.from_pretrained("mini")


@dataclass(frozen=True)
class Case:
    """One of mini's sixteen prompts, with true footage of it that was not trained on."""

    seed: int

    @property
    def ask(self) -> tuple[str, str]:
        return ASKS[self.seed % len(ASKS)]

    @property
    def truth(self) -> np.ndarray:
        return example(*self.ask, seed=10_000 + self.seed, size=mini().spec.defaults.width)

    def clip(self, text: str = "{}", **options: Any) -> np.ndarray:
        return mini()(text.format(prompt(*self.ask)), seed=self.seed, **options).frames


def change(frames: np.ndarray) -> dict[str, float]:
    return {**measure(frames)._asdict(), "true change": judge(frames).change}


def distance(one: np.ndarray, other: np.ndarray) -> float:
    """The mean difference, in levels of 255."""
    return float(np.abs(one.astype(float) - other).mean())


def jump(frames: np.ndarray, places: list[int]) -> float:
    """The largest of the steps at `places`, over the clip's median step."""
    steps = np.array([distance(*pair) for pair in pairwise(frames)])
    return float(steps[places].max() / np.median(steps))


def pictures(case: Case) -> Iterator[Result]:
    def figures(frames: np.ndarray, places: list[int]) -> dict[str, float]:
        return {"jump": jump(frames, places), **change(frames), "from truth": distance(frames, case.truth)}

    start, end = {"start_image": case.truth[0]}, {"end_image": case.truth[-1]}
    yield "true footage", case.truth, figures(case.truth, [0])
    yield "no picture", (frames := case.clip()), figures(frames, [0])
    yield "start", (frames := case.clip(**start)), figures(frames, [0])
    yield "end", (frames := case.clip(**end)), figures(frames, [-1])
    yield "both", (frames := case.clip(**start, **end)), figures(frames, [0, -1])


def stages(case: Case) -> Iterator[Result]:
    first, middle, last = STAGES[case.ask[0]]
    for name, text in {
        "no stages": "{}",
        "in order": f"{{}}: {first} -> {middle} -> {last}",
        "middle at 20%": f"{{}}: {first} -> {middle} @20% -> {last}",
        "middle at 80%": f"{{}}: {first} -> {middle} @80% -> {last}",
        "backwards": f"{{}}: {last} -> {middle} -> {first}",
    }.items():
        frames = case.clip(text)
        yield name, frames, {**change(frames), "progress halfway": float(np.mean(judge(frames).progress[7:9]))}


def chapters(case: Case) -> Iterator[Result]:
    """Five chapters. Drift is the change in the mean colour of the top corners, where no subject reaches."""
    first, middle, last = STAGES[case.ask[0]]
    texts = [f"{{}}, from {first} to {middle}", f"{{}}, from {middle} to {last}", *[f"{{}}, {last}"] * 3]
    frames = case.clip(texts[0], then=[text.format(prompt(*case.ask)) for text in texts[1:]])
    side, seams = frames.shape[1] // 6, list(range(15, 75, 15))
    corners = np.concatenate([frames[:, :side, :side], frames[:, :side, -side:]], 1).mean((1, 2))
    figures = {"worst seam": jump(frames, seams), "drift": distance(corners[-15:].mean(0), corners[:16].mean(0))}
    yield "five chapters", frames[::5], figures | change(frames[:31])


def restyle(case: Case) -> Iterator[Result]:
    """The footage runs backwards, which the model would never do of its own accord."""
    footage = case.truth[::-1]
    yield "footage", footage, {**change(footage), "from footage": 0}
    for strength in 0.2, 0.3, 0.4, 0.6:
        frames = case.clip(restyle=footage, restyle_strength=strength)
        yield f"strength {strength}", frames, {**change(frames), "from footage": distance(frames, footage)}


def draft(case: Case) -> Iterator[Result]:
    for steps in 25, mini().spec.defaults.steps:
        for preset in "standard", "draft":
            frames = case.clip(steps=steps, preset=preset)
            yield f"{preset}, --steps {steps}", frames, change(frames)


STUDIES = {study.__name__: study for study in (pictures, stages, chapters, restyle, draft)}


def report(name: str, results: list[Result], sheets: Path | None) -> None:
    columns = list(results[0][2])
    print(f"\n| {name} | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for row in dict.fromkeys(row for row, _, _ in results):
        means = np.mean([list(figures.values()) for other, _, figures in results if other == row], axis=0)
        print(f"| {row} | {' | '.join(f'{mean:.2f}' for mean in means)} |", flush=True)
    if sheets:
        sheet = rearrange([frames for _, frames, _ in results], "clip f h w c -> (clip h) (f w) c")
        Image.fromarray(sheet).save(sheets / f"{name}.png")


def main(
    studies: Annotated[list[str] | None, typer.Argument(help=f"Some of {', '.join(STUDIES)}.")] = None,
    clips: Annotated[int, typer.Option(help="For each row.", min=1)] = 8,
    sheets: Annotated[Path | None, typer.Option(help="A folder for the frames.", exists=True)] = None,
) -> None:
    if unknown := set(studies or ()) - set(STUDIES):
        raise typer.BadParameter(f"There is no study called {unknown.pop()}.")
    for name in studies or STUDIES:
        report(name, [result for seed in range(clips) for result in STUDIES[name](Case(seed))], sheets)


if __name__ == "__main__":
    typer.run(main)
