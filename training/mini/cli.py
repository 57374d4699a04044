"""`python -m training.mini`: retrain mini, score it, film it, or run the ablations on it."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from PIL import Image
from typer import Option

from magictime_core import Pipeline
from magictime_core.cli.output import results, run, track
from magictime_core.diffusion.prompts import TagChoice
from magictime_core.errors import MagicTimeError
from magictime_core.evaluation.intervals import Estimate
from magictime_core.util.devices import choose_device
from magictime_core.util.files import atomic, exclusive, read_json, write_json
from magictime_core.video.write import check_output, write_video
from magictime_core.weights.kinds import ADAPTER_KINDS
from magictime_core.weights.models import MINI

from ..config import load_config, merged
from ..recipe import train as train_adapters
from .ablations import Study
from .base import Budgets, train_base
from .bundle import UNWATCHED, bundle
from .comparison import COLUMNS, compare
from .footage import built_in_footage
from .scores import CURVES, footage_trials, summary, table, trials

TRIAL = "trial.json"  # in the base's folder: the options that it was trained with
BUNDLED = {"temporal": {"batch": 4}}  # more than the preset's, since everyone gets these

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
Model = Annotated[str, Option(help="mini, or a folder that `train` wrote.")]
Clips = Annotated[int, Option(min=1, help="Clips for each row of scores.")]
Seed = Annotated[int, Option(min=0, help="The first clip's seed.")]


def use_tensor_cores() -> None:
    torch.backends.cuda.matmul.allow_tf32 = True


def start_worker() -> None:
    use_tensor_cores()
    logging.basicConfig(format="%(processName)s  %(message)s")
    logging.getLogger("training").setLevel(logging.INFO)


@app.command()
def train(
    out: Annotated[Path, Option(help="The same command resumes in it. The model goes to OUT/mini.")] = Path(
        "runs/mini"
    ),
    steps: Annotated[int | None, Option(min=1, help="Steps of each stage, for a trial.")] = None,
    batch: Annotated[int | None, Option(min=1, help="Samples in each step, for a trial.")] = None,
    keep_base: Annotated[bool, Option("--keep-base", help="Train only the adapters, on the bundled base.")] = False,
) -> None:
    """Train the base from nothing, and its three adapters by the trainer's default recipe."""
    trial = {name: value for name, value in (("steps", steps), ("batch", batch)) if value}
    base, adapters, model = MINI if keep_base else out / "base", out / "adapters", out / "mini"
    if model.exists():
        raise MagicTimeError(f"{model} already exists. Choose another --out.")
    with exclusive(out):
        if not base.exists():
            budgets = Budgets(*(replace(budget, **trial) for budget in Budgets()))
            with atomic(base) as scratch:
                train_base(scratch, budgets, choose_device())
                write_json(scratch / TRIAL, trial)
        if (base / TRIAL).exists() and read_json(base / TRIAL) != trial:
            raise MagicTimeError(f"{base} was trained with other --steps or --batch. Choose another --out.")
        settings = {**UNWATCHED, "preset": "mini", "model": "mini" if keep_base else str(base), "out": adapters}
        settings |= BUNDLED
        train_adapters(
            load_config(overrides=merged(settings, dict.fromkeys(ADAPTER_KINDS, trial))), built_in_footage(rests=True)
        )
        with atomic(model) as scratch:
            bundle(base, adapters, scratch)
    results.print(f'Done. Try: magictime generate "a pink flower blooms" --model "{model}" --out clip.mp4')


@app.command()
def score(model: Model = "mini", clips: Clips = 32, seed: Seed = 1000) -> None:
    """Judge a model's clips along each curve, without the tags and without adapter T, beside true footage."""

    def row(label: str, tags: TagChoice = "on", temporal: float = 1, **options: str) -> dict[str, Estimate]:
        seeds = track(range(seed, seed + clips), label)
        return summary(trials(Pipeline.from_pretrained(model, temporal_strength=temporal), seeds, tags, **options))

    pipeline = Pipeline.from_pretrained(model)
    rows = {"tagged": row("Tagged"), "untagged": row("Untagged", "off"), "no adapter T": row("No T", temporal=0)}
    rows |= {curve: row(curve, progress=curve) for curve in CURVES if pipeline.learned_progress}
    rows["footage, through the VAE"] = summary(footage_trials(pipeline, range(seed, seed + clips)))
    results.print(table(rows, list(rows["tagged"])))


@app.command("compare")
def compare_recipes(
    out: Annotated[Path, Option(help="A new folder for the runs.")] = Path("runs/recipes"),
    seeds: Annotated[int, Option(min=1, help="Training runs of each recipe.")] = 3,
    length: Annotated[float, Option(min=0, help="Multiplies every stage's steps.")] = 1.0,
    clips: Clips = 16,
) -> None:
    """Train the default recipe and the paper's on mini's base, and score both."""
    if out.exists():
        raise MagicTimeError(f"{out} already exists, and a resumed run could not be timed. Choose another --out.")
    for number, (name, scores) in enumerate(compare(out, seeds, length, clips)):
        lines = table({name: scores}, COLUMNS).splitlines()
        results.print("\n".join(lines[-1:] if number else lines))


@app.command()
def film(out: Path, model: Model = "mini", seed: Seed = 0, overwrite: bool = False) -> None:
    """Film the four subjects side by side, at twice their size, with a pause at the end."""
    pipeline = Pipeline.from_pretrained(model)
    fps = pipeline.backbone.spec.defaults.fps
    check_output(out, overwrite, fps)
    frames = np.concatenate([trial.frames for trial in trials(pipeline, range(seed, seed + 4), "auto")], axis=2)
    write_video(
        out, [*map(enlarged, frames), *[enlarged(frames[-1])] * 4], fps, {"model": Path(model).name, "seed": seed}
    )


def enlarged(frame: np.ndarray) -> np.ndarray:
    height, width, _ = frame.shape
    return np.asarray(Image.fromarray(frame).resize((2 * width, 2 * height), Image.Resampling.LANCZOS))


@app.command()
def ablate(
    out: Annotated[Path, Option(help="The same command resumes in it.")] = Path("runs/ablations"),
    model: Model = "mini",
    clips: Clips = 32,
    length: Annotated[float, Option(min=0, help="Multiplies every stage's steps.")] = 1.0,
    workers: Annotated[int, Option(min=1, help="Processes that train and score at once.")] = 1,
) -> None:
    """Train and score the paper's ablations on a model's base."""
    results.print(Study(out, model, clips, length).run(workers, start_worker))


def main() -> None:
    use_tensor_cores()
    run(app)
