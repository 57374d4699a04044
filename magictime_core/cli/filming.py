"""The work of `magictime generate`: sample each video's chapters, stretch them, and write them as they come."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from rich.progress import Progress

from ..backbones.base import Request
from ..chapters import as_chapters, continued, joined_length
from ..errors import MagicTimeError
from ..generation import Generator
from ..sampling import warn_if_untrained
from ..video.retime import retime
from ..video.write import read_settings, write_video
from .direction import Direction
from .output import progress


def film(
    generator: Generator, videos: Mapping[Path, Sequence[Request]], direction: Direction, tries: int, overwrite: bool
) -> list[dict[str, Any]]:
    """Each video's path and settings. All are checked before the first is sampled."""
    shape = next(iter(videos.values()))[0]
    warn_if_untrained(generator.backbone.defaults, shape.frames, shape.width, shape.height)
    inputs = direction.inputs(shape.frames, shape.width, shape.height)
    videos = {
        path: as_chapters(generator, [replace(request, **inputs) for request in requests], tries)
        for path, requests in videos.items()
    }
    steps = sum(generator.backbone.step_count(chapter) for chapters in videos.values() for chapter in chapters)
    count, fps, written = direction.frame_count(), direction.fps or generator.backbone.defaults.fps, []
    with progress() as bar:
        on_step = partial(bar.advance, bar.add_task("Sampling", total=tries * steps))
        for path, (first, *rest) in videos.items():
            winner, take = generator.best_of(tries, first, on_step)
            settings = generator.settings(winner) | direction.settings()
            if rest:  # the other winners are not known yet, so record the search itself
                settings |= {"seed": first.seed, "best_of": tries}
            frames = continued(generator, take, rest, tries, on_step)
            if count:
                frames = stretched(frames, joined_length([first, *rest]), count, bar)
            write_video(path, frames, fps, settings, overwrite=overwrite)
            written.append({"path": str(path), **settings})
    return written


def unfinished(
    generator: Generator, videos: Mapping[Path, list[Request]], direction: Direction, tries: int
) -> dict[Path, list[Request]]:
    """The videos that an interrupted run left to do. What it wrote must be what is asked for now."""
    written = {path: read_settings(path) or {} for path in videos if path.is_file() or any(path.glob("*"))}
    for path, found in written.items():
        wanted = generator.settings(videos[path][0]) | direction.settings()
        if tries > 1:
            del wanted["seed"]  # the winner's was recorded
        if other := [name for name in wanted if found.get(name) != wanted[name]]:
            raise MagicTimeError(f"{path} was made with another {other[0]}. Use the same settings, or --overwrite.")
    return {path: requests for path, requests in videos.items() if path not in written}


def stretched(frames: Iterable[np.ndarray], length: int, count: int, bar: Progress) -> Iterator[np.ndarray]:
    task = bar.add_task("Interpolating", total=count)
    for frame in retime(frames, length, count):
        yield frame
        bar.advance(task)
    bar.remove_task(task)
