"""Frames to choose from, whether they lie in a file or in memory, and a clean reel of them."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from .analysis import Analysis, Stream, analyse_thumbnails, corrected
from .clips import Clip, ClipInfo, Size
from .extract import Cascade
from .matching import matched
from .pace import SIDE, needed_frames, path_lengths, without_jolts
from .pictures import at_most
from .progress import MOMENTS
from .read import probe, stream_frames
from .reel import Reel
from .spool import Spool

log = logging.getLogger(__name__)

LARGEST = 2160  # the shorter side of a film that takes its size from a recording
HANDFUL = 12  # fewer pictures show no trend, by which to tell a bump from a pan or a visitor from the change
SPARSE = 0.75  # with fewer of its own frames than this, a film is mostly interpolated, and retiming it costs nothing

Watch = Callable[[Iterable[np.ndarray], int], Iterable[np.ndarray]]  # shows the progress of a pass over so many frames


@dataclass(frozen=True)
class Footage:
    """`scanned` gives every frame for a cascade, and notes the damaged ones. `stream` gives rising frames at a size."""

    info: ClipInfo
    scanned: Callable[[Cascade, dict[int, str]], Iterable[np.ndarray]]
    stream: Stream

    @classmethod
    def of(cls, clip: Clip) -> "Footage":
        return cls(
            probe(clip),
            lambda cascade, damaged: cascade.frames(clip, damaged),
            lambda numbers, size: stream_frames(clip, size, numbers),
        )


@dataclass(frozen=True)
class Chosen:
    """Some of the footage's frames, read anew each time, and levelled and aligned if there is an analysis."""

    footage: Footage
    numbers: Sequence[int]
    size: Size
    analysis: Analysis | None = None

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[np.ndarray]:
        return corrected(self.footage.stream, self.footage.info, self.analysis, self.numbers, self.size)


def plain_reel(footage: Footage, size: Size) -> Reel:
    """Every frame as it is."""
    return Reel(Chosen(footage, range(footage.info.frames), reading_size(footage.info, size)), size)


def recording_reel(footage: Footage, size: Size, wanted: np.ndarray, clean: bool, watch: Watch) -> Reel:
    """The usable frames that a film of `wanted` progress needs. Without `clean`, they are as they were shot."""
    info, damaged = footage.info, dict[int, str]()
    if info.frames < HANDFUL or (info.frames <= MOMENTS and not clean):
        reel = plain_reel(footage, size)
        return Reel(Spool(matched(reel.frames)), size) if clean else reel
    analysis = analyse_thumbnails(watch(footage.scanned(Cascade(), damaged), info.frames), info.frames, damaged)
    if analysis.warning:
        log.warning(analysis.warning)
    for line in analysis.summary(clean):
        log.info(line)
    rows, progress = analysis.candidates(2), None
    if len(rows) > MOMENTS:  # among so many, the steps from frame to frame are mostly noise
        measured = analysis.progress[rows] + 1e-9 * rows
        needed, progress = needed_frames(
            (measured - measured[0]) / np.ptp(measured), analysis.rows["doubt"][rows], wanted
        )
        rows = rows[needed]
    frames = Chosen(footage, analysis.numbers[rows].tolist(), reading_size(info, size), analysis if clean else None)
    if progress is not None and len(rows) < SPARSE * len(np.unique(wanted)):
        progress = without_jolts(progress, path_lengths(replace(frames, size=at_most(frames.size, SIDE))), wanted)
    return Reel(Spool(frames) if progress is None else frames, size, progress=progress)


def reading_size(info: ClipInfo, size: Size) -> Size:
    """The film's shape, but no larger than the footage: interpolating small frames is quicker."""
    scale = min(1, info.width / size[0], info.height / size[1])
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
