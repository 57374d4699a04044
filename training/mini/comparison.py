"""The default recipe against the paper's: on the same base and footage, for the same steps, from several seeds."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from magictime_core import Pipeline
from magictime_core.evaluation.intervals import Estimate

from ..config import Config, load_config, merged
from ..recipe import train
from .bundle import UNWATCHED
from .footage import built_in_footage
from .scores import summary, trials

RECIPES = {"progress": {"recipe": "progress"}, "paper": {"recipe": "paper", "frame_choice": "dynamic"}}
COLUMNS = "change", "wobble", "off", "background", "right", "fit"
SCHEDULE = "steps", "batch", "micro_batch", "rank", "learning_rate", "warmup", "decay"
TIME_LAPSES = 48
FIRST_CLIP_SEED, SAMPLING_STEPS = 2000, 5


def config_for(recipe: str, seed: int, out: Path, length: float) -> Config:
    """Both recipes get the default one's schedule. The text stage is left out, as it adds next to nothing to either."""
    default = load_config()
    settings: dict[str, Any] = {
        **UNWATCHED,
        "stages": ["spatial", "temporal"],
        "autocast": default.autocast,
        "windows": 1,
    }
    for kind in "spatial", "temporal":
        stage = default.stage(kind)
        settings[kind] = stage.model_dump(include=set(SCHEDULE)) | {"steps": max(1, round(length * stage.steps))}
    return load_config(overrides=merged(settings, RECIPES[recipe]) | {"seed": seed, "out": out / f"{recipe}-{seed}"})


def compare(out: Path, seeds: int, length: float, clips: int) -> Iterator[tuple[str, dict[str, Estimate]]]:
    """Each run's name, with its training time less that of encoding, and its scores."""
    footage = built_in_footage(TIME_LAPSES)
    for seed in range(seeds):
        for recipe in RECIPES:
            config, started = config_for(recipe, seed, out, length), time.process_time() - footage.encoding_seconds
            train(config, footage)
            seconds = time.process_time() - footage.encoding_seconds - started
            pipeline, wanted = (
                Pipeline.from_pretrained(adapters=config.out),
                range(FIRST_CLIP_SEED, FIRST_CLIP_SEED + clips),
            )
            scores = summary(trials(pipeline, wanted, "auto", steps=SAMPLING_STEPS))
            yield f"{recipe}, seed {seed}, {seconds:.0f} CPU seconds", scores
