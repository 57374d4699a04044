"""From requests to a video: chapters joined end to end, then stretched to the length that was asked for."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from .backbones.base import Request, Take
from .generation import Generator
from .sampling import MAX_SEED


def as_chapters(generator: Generator, requests: Sequence[Request], tries: int = 1) -> list[Request]:
    """The start picture opens the first chapter, the end picture closes the last, and each has seeds of its own."""
    chapters = [
        replace(
            request,
            seed=(request.seed + number * tries) % (MAX_SEED + 1),
            start_image=request.start_image if number == 0 else None,
            end_image=request.end_image if number == len(requests) - 1 else None,
        )
        for number, request in enumerate(requests)
    ]
    for chapter in chapters[1:]:  # a model that cannot continue a picture says so now, not after the first chapter
        generator.backbone.check(replace(chapter, start_image=np.zeros((chapter.height, chapter.width, 3), np.uint8)))
    generator.backbone.check(chapters[0])
    return chapters


def continued(
    generator: Generator, take: Take, chapters: Sequence[Request], tries: int, on_step: Callable[[], None]
) -> Iterator[np.ndarray]:
    """The frames of `take`, then those of each further chapter, which is sampled only once they are wanted."""
    yield from take.frames
    for chapter in chapters:
        _, take = generator.best_of(tries, chapter, on_step, after=take)
        yield from take.frames[1:]  # the first is the last of the chapter before


def joined_length(chapters: Sequence[Request]) -> int:
    return 1 + sum(chapter.frames - 1 for chapter in chapters)
