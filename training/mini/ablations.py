"""The paper's ablations (section 4.5) and its sweep of sampling steps (appendix A.6), on mini's base."""

import multiprocessing
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from PIL import Image, ImageDraw, ImageFont

from magictime_core import Pipeline
from magictime_core.util.files import atomic, exclusive
from magictime_core.util.ownership import BLANK_SEAL, require_ours, seal
from magictime_core.weights.kinds import ADAPTER_KINDS

from ..config import Config, load_config, merged
from ..model_card import write_sealed_markdown
from ..recipe import train
from .bundle import UNWATCHED
from .footage import built_in_footage
from .scenes import SIZE
from .scores import Trial, summary, table, trials

STEP_COUNTS = 5, 10, 15, 25, 35
TIME_LAPSE_COLUMNS = "change", "wobble", "right", "fit", "dusk", "amplitude", "coherence"
ORDINARY_COLUMNS = "any change", "wobble", "right", "fit", "amplitude"
LABEL_WIDTH = 150

# Variants with all three adapters take the same number of steps on clips, however they share them out.
RATE = {"learning_rate": 4e-3, "warmup": 20, "decay": "linear"}
ON_STILLS = {**RATE, "steps": 400, "batch": 32, "rank": 16}
ON_CLIPS: dict[str, Any] = {
    **RATE,
    "steps": 700,
    "batch": 4,
    "rank": 24,
    "ordinary_share": 0.2,
    "tagged": False,
    "untagged_share": 0,
}
ON_TAGS: dict[str, Any] = {**ON_CLIPS, "steps": 200, "rank": 16, "learning_rate": 2e-3, "tagged": True}
CONTRAST = {"tagged": True, "ordinary_share": 0.25, "untagged_share": 0.15}
PAPER = {**UNWATCHED, "preset": "mini", "recipe": "paper", "precision": "float32", "windows": 2}
PAPER |= {"spatial": ON_STILLS, "temporal": ON_CLIPS, "text": ON_TAGS}
AFTER_S = {"stages": ["temporal", "text"]}

# Each variant: the one whose adapters it starts from, and how its settings differ from the paper's.
VARIANTS: dict[str, tuple[str | None, dict[str, Any]]] = {
    "S alone": (None, {"stages": ["spatial"]}),
    "full recipe": ("no text adapter", {"stages": ["text"]}),
    "no S": (None, AFTER_S),
    "no T": ("S alone", {"stages": ["text"]}),
    "no text adapter": ("S alone", {"stages": ["temporal"]}),
    "joint S and T": (None, {"joint": ["spatial", "temporal"]}),
    "even sampling only": ("S alone", {**AFTER_S, "frame_choice": "uniform"}),
    "windows only": ("S alone", {**AFTER_S, "frame_choice": "window"}),
    "titles": (None, {"captions": "title"}),
    "tags in T": ("S alone", {**AFTER_S, "temporal": CONTRAST, "text": CONTRAST}),
    "joint T and text": (
        "S alone",
        {
            **AFTER_S,
            "joint": ["temporal", "text"],
            "text": {**RATE, **CONTRAST, "steps": ON_CLIPS["steps"] + ON_TAGS["steps"]},
        },
    ),
}


@dataclass(frozen=True)
class Study:
    out: Path
    model: str = "mini"
    clips: int = 32  # for each variant and kind of prompt
    length: float = 1.0  # of every stage, as a multiple of the schedule above

    def folder(self, name: str) -> Path:
        return self.out / name.replace(" ", "-")

    def config(self, name: str) -> Config:
        parent, differences = VARIANTS[name]
        settings = merged(PAPER, differences)
        for kind in ADAPTER_KINDS:
            settings[kind] = {**settings[kind], "steps": max(1, round(settings[kind]["steps"] * self.length))}
        places = {"model": self.model, "out": self.folder(name), "start_from": parent and str(self.folder(parent))}
        return load_config(overrides=settings | places)

    def trained(self, name: str) -> Path:
        """The variant's folder. Whichever process first needs a stage trains it, and finished stages are kept."""
        if parent := VARIANTS[name][0]:
            self.trained(parent)
        with FileLock(self.folder(name).with_suffix(".lock")):
            train(self.config(name), built_in_footage())
        return self.folder(name)

    def variant(self, name: str) -> tuple[list[Trial], list[Trial]]:
        """Its clips for time-lapse prompts, and for the same words without the tags."""
        pipeline = Pipeline.from_pretrained(self.model, adapters=self.trained(name), precision="float32")
        return trials(pipeline, range(self.clips), "auto"), trials(pipeline, range(self.clips), "off")

    def sweep(self, steps: int) -> list[Trial]:
        """The model's own adapters, at this many sampling steps."""
        pipeline = Pipeline.from_pretrained(self.model, precision="float32")
        return trials(pipeline, range(self.clips), "auto", steps=steps)

    def run(self, workers: int, start_worker: Callable[[], None]) -> str:
        """Write `results.md` and `strips.png`, and return the former."""
        results, strips = self.out / "results.md", self.out / "strips.png"
        require_ours(results)
        require_ours(strips)
        with (
            exclusive(self.out),
            ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), start_worker) as pool,
        ):
            running, sweeping = pool.map(self.variant, VARIANTS), pool.map(self.sweep, STEP_COUNTS)
            variants, sweep = dict(zip(VARIANTS, running)), dict(zip(STEP_COUNTS, sweeping))
            report = "\n".join(
                [
                    section(
                        "Time-lapse prompts", {name: pair[0] for name, pair in variants.items()}, TIME_LAPSE_COLUMNS
                    ),
                    section("Ordinary prompts", {name: pair[1] for name, pair in variants.items()}, ORDINARY_COLUMNS),
                    section("Sampling steps", {str(steps): row for steps, row in sweep.items()}, TIME_LAPSE_COLUMNS),
                ]
            )
            write_sealed_markdown(results, report)
            write_sealed_picture(strips, film_strips(variants))
        return report


def write_sealed_picture(path: Path, picture: Image.Image) -> None:
    """The seal follows the PNG's last chunk, since inside one it would break that chunk's checksum."""
    with atomic(path) as scratch:
        with scratch.open("wb") as file:
            picture.save(file, "PNG")
            file.write(BLANK_SEAL.encode())
        seal(scratch)


def section(title: str, rows: Mapping[str, Sequence[Trial]], columns: Sequence[str]) -> str:
    return f"## {title}\n\n" + table({name: summary(results) for name, results in rows.items()}, columns)


def film_strips(variants: Mapping[str, tuple[list[Trial], list[Trial]]]) -> Image.Image:
    """Each variant's first clip: six frames for the time-lapse prompt, then three for the ordinary one."""
    margin, gap = (np.full((SIZE, width, 3), 255, np.uint8) for width in (LABEL_WIDTH, 16))
    rows = [
        np.concatenate([margin, *tagged[0].frames[::3], gap, *untagged[0].frames[[0, 8, 15]]], axis=1)
        for tagged, untagged in variants.values()
    ]
    figure = Image.fromarray(np.concatenate(rows))
    for row, name in enumerate(variants):
        ImageDraw.Draw(figure).text((6, (row + 0.5) * SIZE), name, "black", ImageFont.load_default(15), anchor="lm")
    return figure
