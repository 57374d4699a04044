"""The work of `magictime generate`: sample each video's chapters, stretch them, and write them as they come."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..backbones.base import Request
from ..chapters import as_chapters, continued, joined_length
from ..generation import Generator
from ..video.write import check_output, write_video
from .direction import Direction
from .output import progress


def film(
    generator: Generator, videos: Mapping[Path, Sequence[Request]], direction: Direction, overwrite: bool
) -> list[dict[str, Any]]:
    """Each video's path and settings. All are checked before the first is sampled."""
    shape = next(iter(videos.values()))[0]
    inputs = direction.inputs(shape.frames, shape.width, shape.height)
    videos = {
        path: as_chapters(generator, [replace(request, **inputs) for request in requests], direction.best_of)
        for path, requests in videos.items()
    }
    steps = sum(generator.backbone.step_count(chapter) for chapters in videos.values() for chapter in chapters)
    with progress() as bar:
        task = bar.add_task("Sampling", total=direction.best_of * steps)
        return [
            {"path": str(path), **film_one(generator, chapters, direction, path, overwrite, lambda: bar.advance(task))}
            for path, chapters in videos.items()
        ]


def film_one(
    generator: Generator,
    chapters: Sequence[Request],
    direction: Direction,
    path: Path,
    overwrite: bool,
    on_step: Callable[[], None],
) -> dict[str, Any]:
    first, *rest = chapters
    winner, take = generator.best_of(direction.best_of, first, on_step)
    settings = generator.settings(winner) | direction.settings()
    if rest:  # the other winners are not known yet, so record the search itself
        settings |= {"seed": first.seed, "best_of": direction.best_of}
    frames = continued(generator, take, rest, direction.best_of, on_step)
    if count := direction.frame_count():
        from ..video.retime import retime  # needs PyAV, which a GIF does not

        frames = retime(frames, joined_length(chapters), count)
    check_output(path, overwrite)  # another run may have got there meanwhile
    write_video(path, frames, direction.frame_rate(generator.backbone.defaults.fps), settings)
    return settings
