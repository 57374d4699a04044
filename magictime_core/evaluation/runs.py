"""Generating a prompt list with each method to compare, in ChronoMagic-Bench's layout: METHOD/RUN/VIDEOID.mp4."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import MagicTimeError
from ..pipeline.batch import Job, generate_all
from ..pipeline.options import divided, input_files, with_seed
from ..pipeline.pipeline import Pipeline
from ..pipeline.prompt_lists import Prompt
from ..pipeline.video import Bars
from ..util.files import exclusive
from ..util.ownership import not_ours, require_apart
from ..video.clips import Clip
from ..video.write import is_ours
from ..weights.kinds import ADAPTER_KINDS
from ..weights.sources import adapters_in, parse_source
from .sets import WITH, WITHOUT, ClipSet, distinct_names


def generate_sets(
    prompts: Sequence[Prompt],
    out: Path,
    options: Mapping[str, Any],
    progress: Bars,
    *,
    runs: int,
    overwrite: bool,
    resume: bool,
) -> list[ClipSet]:
    """A set for each of the `adapters` among the options, on the same seeds. Prompts need names.

    One alone, or the model's own, is compared with no adapters on the very same requests, tags included.
    """
    methods = _methods(options)
    jobs: dict[str, dict[str, Job]] = {method: {} for method in methods}
    for run in range(runs):
        for index, prompt in enumerate(prompts):
            if "adapters" in prompt.options:
                raise MagicTimeError(f"{prompt.where} names adapters, which are what is compared. Use --adapters.")
            for method, changes in methods.items():
                choice, request = divided({**options, **prompt.options, **changes, "prompt": prompt.text})
                if request.frames == 1:
                    raise MagicTimeError("A clip of one frame shows no change. Ask for more --frames.")
                # Each clip has its own seed, or the clips of a run would share their noise and not be independent.
                offset = run * len(prompts) + (0 if "seed" in prompt.options else index)
                name = f"{run + 1}/{prompt.name}"
                path = out / method / f"{name}.mp4"
                jobs[method][name] = Job(path, choice, with_seed(request, offset * request.best_of), prompt.where)
    if WITHOUT in jobs:
        jobs[WITHOUT] = _with_the_adapters_tags(jobs[WITHOUT], jobs[WITH])
    everything = [job for some in jobs.values() for job in some.values()]
    with exclusive(out):
        stale = _left_over([out / method for method in methods], {job.path for job in everything}, overwrite)
        require_apart(stale, {path for job in everything for path in input_files(job.choice, job.request)})
        generate_all(everything, progress, overwrite, resume)
        for path in stale:
            path.unlink()
            with suppress(OSError):  # a folder goes once it is empty
                path.parent.rmdir()
    return [ClipSet(method, {name: Clip(job.path) for name, job in some.items()}) for method, some in jobs.items()]


def _methods(options: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    recipes = [parse_source(each) for each in options.get("adapters", ())]
    if len(recipes) < 2:
        return {WITHOUT: {f"{kind}_strength": 0.0 for kind in ADAPTER_KINDS}, WITH: {}}
    for recipe in recipes:  # a mistake shows now, and not after the others' clips are made
        adapters_in(recipe.path)
    names = [re.sub(r"[/\\:]+", "-", name) for name in distinct_names([recipe.path for recipe in recipes])]
    names = [name if recipe.strength == 1 else f"{name}@{recipe.strength:g}" for name, recipe in zip(names, recipes)]
    if len({name.lower() for name in names}) < len(names):
        raise MagicTimeError("Each folder after --adapters needs a name of its own.")
    return {name: {"adapters": [recipe]} for name, recipe in zip(names, recipes)}


def _with_the_adapters_tags(bare: dict[str, Job], adapted: dict[str, Job]) -> dict[str, Job]:
    pipelines = {choice: Pipeline(choice) for choice in {job.choice for job in adapted.values()}}
    if not any(pipeline.adapters for pipeline in pipelines.values()):
        raise MagicTimeError("No adapter applies to this model, so there is nothing to compare. Give --adapters.")
    tagged = {choice for choice, pipeline in pipelines.items() if pipeline.tags}
    return {
        name: job._replace(request=replace(job.request, tags="on"))
        if job.request.tags == "auto" and adapted[name].choice in tagged
        else job
        for name, job in bare.items()
    }


def _left_over(folders: Sequence[Path], wanted: set[Path], overwrite: bool) -> list[Path]:
    """Clips of an earlier evaluation that this one does not make. Scoring the folder would average them in."""
    found = {path for folder in folders for path in folder.glob("*/[!.]*.mp4") if path.parent.name.isdigit()}
    stale = sorted(found - wanted)
    for path in stale:
        if not is_ours(path):
            raise not_ours(path)
        if not overwrite:
            raise MagicTimeError(f"{path} is from an earlier evaluation. Choose another --out, or pass --overwrite.")
    return stale
