"""Frames between keyframes, made by a model that is given both ends of each gap. Such a clip is a link."""

import io
import logging
import math
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from ..backbones.spec import ModelSpec
from ..diffusion.curves import EVEN, Curve, parse_curve, span_text
from ..errors import MagicTimeError
from ..util.files import atomic
from ..util.hashing import digest
from ..video.clips import Size
from ..video.pictures import at_most, middle_of, shares_shown
from ..video.reel import Reel
from ..video.seams import between
from ..video.spool import Spool
from ..weights.release import model_folders
from .inputs import framed
from .options import Keyframe, Request, with_pictures, with_seed
from .settings import settings_for, step_count

log = logging.getLogger(__name__)

LEAST_MISSING = 3  # of the film's frames in a gap. Flow fills fewer as well as a model would
UNTIMED_FRAMES = 64  # to a gap: stands for the length of a film that is as long as its links make it
SHORTEST_LINK = 17  # for a video transformer
LARGEST_LINK = 1440  # the shorter side at which links and their keyframes are kept
KEPT_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True)
class SavedLinks:
    """The links of an unfinished film, so that the same command goes on from the last of them."""

    folder: Path

    @classmethod
    def of(cls, *film: object) -> "SavedLinks":
        """`film` is everything that they depend on. Those of films that were given up a week ago are deleted."""
        root = model_folders()[-1] / "links"
        for folder in root.glob("*"):
            with suppress(OSError):  # another run may be deleting it too
                if time.time() - folder.stat().st_mtime > KEPT_SECONDS:
                    shutil.rmtree(folder)
        return cls(root / digest(*film))

    def path(self, gap: int) -> Path:
        return self.folder / f"{gap}.npy"

    def get(self, gap: int, make: Callable[[], np.ndarray]) -> np.ndarray:
        with suppress(FileNotFoundError, EOFError, ValueError):  # a power cut can leave a file short
            return np.load(self.path(gap))
        np.save(content := io.BytesIO(), link := make())  # NumPy's own writing gives no cause when a disk is full
        with atomic(self.path(gap)) as scratch:
            scratch.write_bytes(content.getbuffer())
        return link

    def delete(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def require_both_ends(spec: ModelSpec) -> None:
    if spec.end_image == "no":
        raise MagicTimeError(
            f"{spec.name} takes no end image, so it cannot infill. SD1.5, wan2.2-i2v-a14b and wan2.1-flf2v-14b can."
        )


def link_size(spec: ModelSpec, film: Size, request: Request) -> Size:
    """The film's own, if it was asked for and the model makes it."""
    return film if request.size is not None and spec.makes(*film) else spec.nearest_shape(*film)


def as_link(request: Request) -> Request:
    """For checking it before its pictures are known."""
    return with_pictures(request, [Keyframe((), 0.0), Keyframe((), 1.0)])


def steps_left(links: dict[int, Request], spec: ModelSpec, saved: SavedLinks) -> int:
    return sum(step_count(link, spec) for gap, link in links.items() if not saved.path(gap).exists())


def link_requests(
    reel: Reel, request: Request, spec: ModelSpec, curve: Curve | None, count: int | None
) -> dict[int, Request]:
    """What to ask for, but for the pictures, in each gap where a film of `count` frames along `curve` lacks several."""
    places = np.unique(reel.places((curve or EVEN).film(count or UNTIMED_FRAMES * len(reel.frames))))
    missing = np.bincount(places[places % 1 > 0].astype(int))
    told = parse_curve(request.progress) if request.progress else EVEN
    prompts = request.prompt, *request.then
    progress = np.interp(reel.progress_of_frames(), *told) * len(prompts)
    longest, links = settings_for(request, spec).frames, {}
    for gap in np.flatnonzero(missing >= LEAST_MISSING).tolist():
        chapter = min(int(progress[gap : gap + 2].mean()), len(prompts) - 1)
        enough = max(SHORTEST_LINK, math.ceil((missing[gap] + 1) / spec.frame_step) * spec.frame_step + 1)
        links[gap] = replace(
            with_pictures(with_seed(request, gap * request.best_of), []),
            prompt=prompts[chapter],
            then=(),
            progress=span_text(*(progress[gap : gap + 2] - chapter).clip(0, 1)),
            frames=min(longest, enough) if count and not request.frames else longest,
        )
    if not links:
        log.warning("--infill has no effect, because the film lacks few frames. Raise --seconds for more.")
    return links


def infilled(
    reel: Reel, links: dict[int, Request], spec: ModelSpec, generate: Callable[[Request], np.ndarray], saved: SavedLinks
) -> Reel:
    """The reel with its gaps filled. Every link runs between the reel's own frames, so no error is handed on."""
    if done := sum(saved.path(gap).exists() for gap in links):
        log.info(f"Going on after {done} of {len(links)} links.")
    numbers = [0]  # of the reel's own frames, among the new ones

    def link(gap: int, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        own = settings_for(links[gap], spec)
        size = spec.upscaled(own.width, own.height, links[gap].upscale or 1)
        start, end, mask = (
            None if each is None else framed(each, reel.size, size)
            for each in (first, last, reel.kept.mask if reel.kept else None)
        )
        frames = saved.get(gap, lambda: generate(replace(links[gap], start_image=start, end_image=end, keep=mask)))
        width, height = np.ceil((shown := shares_shown(reel.size, size)) * size).astype(int).tolist()
        return np.stack([np.asarray(middle_of(frame, shown, (width, height))) for frame in frames])

    def frames() -> Iterator[np.ndarray]:
        for gap, (first, last) in enumerate(pairwise(reel.film(size=at_most(reel.size, LARGEST_LINK)))):
            made = link(gap, first, last) if gap in links else np.empty(2)
            yield from [first] * (gap == 0)
            yield from between(made, first, last) if gap in links else ()
            yield last
            numbers.append(numbers[-1] + len(made) - 1)

    if not links:
        return reel
    spool = Spool(frames())
    fixed = reel.moments if reel.progress is None else dict(enumerate(reel.progress.tolist()))
    moments = {float(np.interp(place, range(len(numbers)), numbers)): moment for place, moment in fixed.items()}
    return Reel(spool, reel.size, moments, kept=reel.kept)
