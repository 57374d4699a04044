"""Both recipes on photographs of ripening bananas, measured against bananas that were held out.

python -m benchmarks.bananas PHOTOS [--out runs/bananas] [--seeds 4]

PHOTOS holds one folder of photos for each banana. The same command skips the steps that it has finished.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from einops import rearrange
from PIL import Image

from magictime_core import Pipeline, cli
from magictime_core.diffusion.curves import parse_curve
from magictime_core.util.files import read_json, write_json
from magictime_core.util.tables import write_table
from magictime_core.video.analysis import analyse_clip, read_clean
from magictime_core.video.clips import Clip
from magictime_core.video.score.measure import measure
from magictime_core.weights.kinds import ADAPTER_KINDS
from training.config import Config, load_config
from training.mini.bundle import UNWATCHED
from training.mini.optimise import Budget
from training.recipe import train

from .photo_base import train_photo_base

VAE, CAPTION = "stabilityai/sd-vae-ft-mse", "a banana ripens"
SIZE, FRAMES = (128, 64), 8
STILLS, MOTION = Budget(steps=500, batch=16, learning_rate=1.5e-3), Budget(steps=120, batch=2, learning_rate=1e-3)
STEP_SHARES = {"progress": 1.0, "paper": 0.39}  # of the steps in mini's preset, so that both take as long
BACKGROUND = 180  # the paper behind the fruit is brighter than this in every channel
# A row's name: the recipe, the options of `generate`, and the curve that they ask for. The paper's takes no curve.
ROWS: dict[str, tuple[str | None, dict[str, Any], str]] = {
    "No adapters": (None, {}, "even"),
    "Paper, forwards": ("paper", {}, "even"),
    "Default, forwards": ("progress", {}, "even"),
    "Default, backwards": ("progress", {"progress": "reverse"}, "reverse"),
    "Default, held": ("progress", {"progress": "0.5"}, "0.5"),
}


def read_photos(banana: Path, count: int | None = None) -> np.ndarray:
    """As the trainer sees them: all, or `count` at equal steps of change."""
    analysis = analyse_clip(clip := Clip(banana))
    return read_clean(clip, analysis, analysis.choose(count) if count else analysis.numbers.tolist(), SIZE)


def fruit_colours(frames: np.ndarray) -> np.ndarray:
    """[frames, 3]. A frame with no fruit gives its own mean."""
    weights = (frames.min(-1, keepdims=True) < BACKGROUND) + 1e-9
    return (frames * weights).sum((1, 2)) / weights.sum((1, 2))


def colours_at(progress: np.ndarray, reference: np.ndarray) -> np.ndarray:
    return np.stack([np.interp(progress, np.linspace(0, 1, len(reference)), channel) for channel in reference.T], 1)


def figures(frames: np.ndarray, curve: str, reference: np.ndarray) -> dict[str, float]:
    """A frame's ripeness is the progress at which `reference`, real fruit's colours in order, comes nearest to its."""
    asked, scale, colours = parse_curve(curve).sample(len(frames)), np.linspace(0, 1, 101), fruit_colours(frames)
    ripeness = scale[np.linalg.norm(colours[:, None] - colours_at(scale, reference), axis=2).argmin(1)]
    moves = np.diff(ripeness)
    return {
        "Change": moves.sum(),
        "Wobble": (np.abs(moves).sum() - abs(moves.sum())) / 2,
        "Off": np.abs(ripeness - asked).mean(),
        "Colour error": np.abs(colours - colours_at(asked, reference)).mean(),
        "Score": measure(frames).score,
    }


@dataclass
class Run:
    photos: Path
    out: Path

    def __post_init__(self) -> None:
        bananas = sorted(path for path in self.photos.iterdir() if path.is_dir())
        if len(bananas) < 3:
            raise typer.BadParameter(f"{self.photos} needs a folder of photos for each of three bananas or more.")
        self.held_out = bananas[2::4]
        self.seen = [banana for banana in bananas if banana not in self.held_out]
        self.out.mkdir(parents=True, exist_ok=True)
        self.log = self.out / "cpu-seconds.json"
        self.seconds: dict[str, float] = read_json(self.log) if self.log.exists() else {}

    def once(self, name: str, work: Callable[[], object]) -> None:
        if name not in self.seconds:
            started = time.process_time()
            work()
            self.seconds[name] = round(time.process_time() - started, 1)
            write_json(self.log, self.seconds)

    def make_base(self) -> None:
        photos = np.concatenate([read_photos(banana) for banana in self.seen])
        train_photo_base(self.out / "base", photos, CAPTION, VAE, FRAMES, STILLS, MOTION)

    def make_dataset(self) -> None:
        rows = [
            {"file": each.name, "caption": CAPTION, "keep": int(each in self.seen)}
            for each in self.seen + self.held_out
        ]
        write_table(table := self.out / "captions.csv", ["file", "caption", "keep"], rows)
        options = "--out", self.out / "dataset", "--metadata", table, "--captions", "titles"
        cli.app(["dataset", "build", str(self.photos), *map(str, options)], standalone_mode=False)

    def config(self, recipe: str, name: str, share: float) -> Config:
        """Mini's preset with a share of its steps. Mirrored photos would double the VAE's work."""
        settings = {**UNWATCHED, "preset": "mini", "recipe": recipe, "autocast": True, "mirror": False, "windows": 1}
        settings |= {"model": str(self.out / "base"), "data": self.out / "dataset", "cache": self.out / "cache"}
        whole = load_config(overrides=settings)
        steps = {kind: {"steps": max(1, round(share * whole.stage(kind).steps))} for kind in ADAPTER_KINDS}
        return load_config(overrides={**settings, **steps, "out": self.out / name, "keep_steps": 0})

    def train(self, recipe: str) -> None:
        """To time the recipe alone and whole, a run of one step fills the cache, and a stopped run starts again."""
        self.once(f"encoding for {recipe}", lambda: train(self.config(recipe, "one-step", 0), overwrite=True))
        self.once(f"training {recipe}", lambda: train(self.config(recipe, recipe, STEP_SHARES[recipe]), overwrite=True))

    def clips(self, row: str, seeds: int) -> list[np.ndarray]:
        recipe, options, _ = ROWS[row]
        name = row.lower().replace(",", "").replace(" ", "-")
        folders = [self.out / "clips" / f"{name}-{seed}" for seed in range(seeds)]

        def generate(seed: int) -> None:
            adapters = [self.out / recipe] if recipe else []
            pipeline = Pipeline.from_pretrained(self.out / "base", adapters=adapters)
            pipeline(CAPTION, seed=seed, **options).save(folders[seed], overwrite=True)

        for seed, folder in enumerate(folders):
            self.once(f"generating {folder.name}", partial(generate, seed))
        return [np.stack([Image.open(path) for path in sorted(folder.glob("*.png"))]) for folder in folders]


def print_table(results: dict[str, Sequence[dict[str, float]]]) -> None:
    columns = list(next(iter(results.values()))[0])
    print(f"| | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for row, clips in results.items():
        cells = (f"{np.mean(v := [clip[name] for clip in clips]):.2f} ± {np.std(v):.2f}" for name in columns)
        print(f"| {row} | {' | '.join(cells)} |")


def main(
    photos: Annotated[Path, typer.Argument(help="One folder for each banana.", exists=True, file_okay=False)],
    out: Annotated[Path, typer.Option(help="For the base, the adapters, the clips and strip.png.")] = Path(
        "runs/bananas"
    ),
    seeds: Annotated[int, typer.Option(help="Clips for each row.", min=1)] = 4,
) -> None:
    run = Run(photos, out)
    run.once("dataset", run.make_dataset)
    run.once("base", run.make_base)
    for recipe in STEP_SHARES:
        run.train(recipe)

    held_out = [read_photos(banana, FRAMES) for banana in run.held_out]
    reference = np.mean([fruit_colours(frames) for frames in held_out], axis=0)
    clips = {row: run.clips(row, seeds) for row in ROWS}
    results = {"Photos trained on": [figures(read_photos(each, FRAMES), "even", reference) for each in run.seen]}
    print_table(results | {row: [figures(each, ROWS[row][2], reference) for each in clips[row]] for row in ROWS})
    print(f"\nCPU seconds: {sum(run.seconds.values()):.0f} in all,", end=" ")
    print(", ".join(f"{run.seconds[f'training {recipe}']:.0f} training {recipe}" for recipe in STEP_SHARES))
    strips = [*held_out, *(frames for row in ROWS for frames in clips[row])]
    Image.fromarray(rearrange(strips, "clip f h w c -> (clip h) (f w) c")).save(out / "strip.png")


if __name__ == "__main__":
    typer.run(main)
