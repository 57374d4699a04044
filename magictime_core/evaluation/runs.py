"""Generating a prompt list with and without the adapters, in ChronoMagic-Bench's layout: METHOD/RUN/VIDEOID.mp4."""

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
from .sets import WITH, WITHOUT, ClipSet


def generate_pairs(
    prompts: Sequence[Prompt],
    out: Path,
    choice: ModelChoice,
    track: Track,
    *,
    runs: int,
    seed: int,
    overwrite: bool,
    resume: bool,
    **settings: Any,
) -> list[ClipSet]:
    """Both sides get the very same requests, tags included, so that only the weights differ. Prompts need names."""
    jobs = {
        # Each clip has its own seed, or the clips of a run would share their noise and not be independent samples.
        f"{run + 1}/{prompt.name}": (prompt, seed + index if prompt.seed is None else prompt.seed, run * len(prompts))
        for run in range(runs)
        for index, prompt in enumerate(prompts)
    }
    base, adapted = (ClipSet(m, {name: Clip(out / m / f"{name}.mp4") for name in jobs}) for m in (WITHOUT, WITH))
    with exclusive(out):
        for clip in *base.clips.values(), *adapted.clips.values():
            check_output(clip.path, overwrite or resume)
        generator = load_generator(choice)
        requests = {
            name: generator.request(
                prompt.text, (first + offset) % (MAX_SEED + 1), negative=prompt.negative, **settings
            )
            for name, (prompt, first, offset) in jobs.items()
        }
        _generate(generator, requests, adapted, resume, track)
        del generator  # one model in memory at a time
        unadapted = replace(choice, strengths=dict.fromkeys(ADAPTER_KINDS, 0.0))
        _generate(load_generator(unadapted), requests, base, resume, track)
    return [base, adapted]


def _generate(generator: Generator, requests: dict[str, Request], clips: ClipSet, resume: bool, track: Track) -> None:
    folder = generator.choice.adapters  # its name alone would not show that the adapters were trained again
    weights = {"adapters_hash": sha256(*find_adapters(folder).values())[:16]} if folder else {}
    for name, request in track(list(requests.items()), f"Generating {clips.name}"):
        path, settings = clips.clips[name].path, generator.settings(request) | weights
        if not (resume and path.exists()):
            write_video(path, generator.generate(request), generator.backbone.defaults.fps, settings)
        elif read_settings(path) != settings:
            raise MagicTimeError(f"{path} was made with other settings or adapters. Use those, or --overwrite.")
