"""Generating a prompt list with each method to compare, in ChronoMagic-Bench's layout: METHOD/RUN/VIDEOID.mp4."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..backbones.base import Request
from ..errors import MagicTimeError
from ..files import exclusive
from ..generation import Generator, ModelChoice, load_generator
from ..hashing import sha256
from ..prompt_lists import Prompt
from ..sampling import MAX_SEED
from ..video.clips import Clip
from ..video.write import check_output, read_settings, write_video
from ..weights.adapter_files import find_adapters
from ..weights.kinds import ADAPTER_KINDS
from .scores import Track
from .sets import WITH, WITHOUT, ClipSet, distinct_names


def generate_sets(
    prompts: Sequence[Prompt],
    out: Path,
    choice: ModelChoice,
    recipes: Sequence[Path],
    track: Track,
    *,
    runs: int,
    seed: int,
    overwrite: bool,
    resume: bool,
    **settings: Any,
) -> list[ClipSet]:
    """A set for each folder of adapters in `recipes`, on the same seeds. Prompts need names.

    One alone, or the model's own, is compared with no adapters on the very same requests, tags included.
    """
    jobs = {
        # Each clip has its own seed, or the clips of a run would share their noise and not be independent samples.
        f"{run + 1}/{prompt.name}": (prompt, seed + index if prompt.seed is None else prompt.seed, run * len(prompts))
        for run in range(runs)
        for index, prompt in enumerate(prompts)
    }
    methods = _methods(choice, recipes)
    sets = [ClipSet(method, {name: Clip(out / method / f"{name}.mp4") for name in jobs}) for method in methods]
    with exclusive(out):
        for clips in sets:
            for clip in clips.clips.values():
                check_output(clip.path, overwrite or resume)
        requests: dict[str, Request] = {}
        for clips in reversed(sets):  # the base comes last, as it takes the requests of the adapters
            generator = load_generator(methods[clips.name])
            if len(recipes) > 1 or not requests:
                requests = {
                    name: generator.request(
                        prompt.text, (first + offset) % (MAX_SEED + 1), negative=prompt.negative, **settings
                    )
                    for name, (prompt, first, offset) in jobs.items()
                }
            _generate(generator, requests, clips, resume, track)
            del generator  # one model in memory at a time
    return sets


def _methods(choice: ModelChoice, recipes: Sequence[Path]) -> dict[str, ModelChoice]:
    if len(recipes) < 2:
        adapted = replace(choice, adapters=recipes[0] if recipes else None)
        return {WITHOUT: replace(adapted, strengths=dict.fromkeys(ADAPTER_KINDS, 0.0)), WITH: adapted}
    for folder in recipes:  # now, and not after the others' clips are made
        if not find_adapters(folder):
            raise MagicTimeError(f"{folder} holds no adapters.")
    names = [re.sub(r"[/\\:]+", "-", name) for name in distinct_names(recipes)]
    if len({name.lower() for name in names}) < len(names):
        raise MagicTimeError("Each folder after --adapters needs a name of its own.")
    return {name: replace(choice, adapters=folder) for name, folder in zip(names, recipes)}


def _generate(generator: Generator, requests: dict[str, Request], clips: ClipSet, resume: bool, track: Track) -> None:
    folder = generator.choice.adapters  # its name alone would not show that the adapters were trained again
    weights = {"adapters_hash": sha256(*find_adapters(folder).values())[:16]} if folder else {}
    for name, request in track(list(requests.items()), f"Generating {clips.name}"):
        path, settings = clips.clips[name].path, generator.settings(request) | weights
        if not (resume and path.exists()):
            write_video(path, generator.generate(request), generator.backbone.defaults.fps, settings)
        elif read_settings(path) != settings:
            raise MagicTimeError(f"{path} was made with other settings or adapters. Use those, or --overwrite.")
