"""Finding the change in a recording. The node, `extract`, the dataset and the trainer all come through here."""

import io
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from PIL import Image

from .align import IDENTITY, warp
from .choice import check_count, progress_frames
from .cleaning import ROW, clean_scene
from .clips import Clip, ClipInfo, Size
from .cuts import THUMBNAIL, Scan, find_cuts, stream_thumbnails
from .exposure import relit
from .pictures import fit_frame
from .progress import LEAST_CHANGED
from .read import Reader, probe, stream_frames
from .scenes import scene_starts
from .score.measure import measure
from .series import runs

VERSION = 1  # rises whenever a clip may get other frames or corrections, so that caches can tell
MAX_SAMPLES = 2048
SMALLEST = 24  # pixels on a thumbnail's side
LEAST_SCORE = 0.065  # ordinary video stays below this
ONLY_MOVES = "These frames show little change beyond movement, as in ordinary video."
REASONS = {
    "night": "night or twilight",
    "infrared": "infrared night",
    "flash": "a flash or overexposure",
    "fog": "fog or blur",
    "blocked": "something in the way",
    "damaged": "damaged",
    "fade": "a cross-fade",
    "still": "before or after the change",
}

Stream = Callable[[Sequence[int], Size], Iterable[np.ndarray]]  # gives frames by their rising numbers, at a size


class Samples:
    """Thumbnails of a clip, gathered from a pass that is made anyway. Of a long clip, every n-th is kept."""

    def __init__(self, frames: int) -> None:
        self.frames = frames
        self.numbers = np.linspace(0, frames - 1, min(frames, MAX_SAMPLES)).round().astype(int)
        self.thumbnails = np.empty(0, np.uint8)
        self.damaged: dict[int, str] = {}  # for the reader to fill

    def watch(self, frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Pass on all of the clip's frames, of any size."""
        places = {number: place for place, number in enumerate(self.numbers.tolist())}
        for number, frame in enumerate(frames):
            if number == 0:
                width, height = thumbnail_size(frame)
                self.thumbnails = np.zeros((len(places), height, width, 3), np.uint8)
            if number in places:
                fits = frame.shape[:2] == (height, width)
                small = frame if fits else Image.fromarray(frame).resize((width, height), Image.Resampling.BOX)
                self.thumbnails[places[number]] = np.asarray(small)
            yield frame


def thumbnail_size(frame: np.ndarray) -> Size:
    height, width = (max(SMALLEST, round(side * min(1, THUMBNAIL / max(frame.shape[:2])))) for side in frame.shape[:2])
    return width, height


@dataclass(frozen=True, eq=False)
class Analysis:
    """What was found in a clip. `rows` has a `cleaning.ROW` for each of the examined frames, `numbers`."""

    frames: int
    numbers: np.ndarray
    rows: np.ndarray
    cuts: list[int]  # without those that were only a bump, a night or a visitor
    changed: float  # the share of the picture that changes for good

    @property
    def reasons(self) -> np.ndarray:
        return self.rows["reason"]

    @property
    def progress(self) -> np.ndarray:
        return self.rows["progress"]

    @property
    def gains(self) -> np.ndarray:
        return self.rows["gains"]

    @property
    def poses(self) -> np.ndarray:
        return self.rows["pose"]

    @property
    def warning(self) -> str:
        if not np.isin(self.reasons, ("", "still")).any():
            return "No frame shows the scene."
        if self.changed < LEAST_CHANGED:
            return "These frames show no change that lasts."
        return ""

    def warning_about(self, frames: np.ndarray) -> str:
        """`warning`, or one that needs the pictures: about 16 chosen frames. The score cannot judge across a cut."""
        if self.warning or self.cuts or self.frames < 3:
            return self.warning
        return ONLY_MOVES if measure(frames).score < LEAST_SCORE else ""

    def candidates(self, count: int, span: tuple[float, float] = (0, 1)) -> np.ndarray:
        """The rows to choose from. Where a change has too few frames, the usable ones beside it make up the number."""
        shown = np.flatnonzero(np.isin(self.reasons, ("", "still")))
        if not len(shown):
            return np.arange(len(self.rows))
        moving = shown[self.reasons[shown] == ""]
        beyond = np.abs(self.progress[moving] - self.progress[moving].clip(*span))
        within = moving[beyond == beyond.min()]
        distances = np.abs(shown - shown.clip(within[0], within[-1])) + (self.reasons[shown] != "")
        return np.sort(shown[np.argsort(distances, kind="stable")[: max(count, len(within))]])

    def choose(self, count: int, span: tuple[float, float] = (0, 1)) -> list[int]:
        """Usable frames at equal steps of progress, over a rising `span` of it. They repeat if there are too few."""
        check_count(count)
        rows = self.candidates(count, span)
        return self.numbers[rows[progress_frames(self.progress[rows], count, self.rows["doubt"][rows])]].tolist()

    def progress_at(self, indices: Sequence[int]) -> np.ndarray:
        return np.interp(indices, self.numbers, self.progress)

    def dropped(self) -> dict[str, list[tuple[int, int]]]:
        """The first and last frame of each stretch that is left out, by reason."""
        edges = np.append(self.numbers, self.frames).tolist()
        found = {key: [(edges[a], edges[b] - 1) for a, b in runs(self.reasons == key)] for key in REASONS}
        return {key: stretches for key, stretches in found.items() if stretches}

    def summary(self, cleaned: bool = True) -> list[str]:
        """What was left out and corrected, for people."""
        counts = {key: sum(last - first + 1 for first, last in found) for key, found in self.dropped().items()}
        lines = [f"Left out {count} frame{'s' * (count > 1)}: {REASONS[key]}" for key, count in counts.items()]
        used = self.rows[self.candidates(1)]
        if cleaned and (most := np.abs(used["gains"] - 1).max()):
            lines.append(f"Levelled exposure and white balance, by up to {most:.0%}")
        if cleaned and (used["pose"] != IDENTITY).any():
            lines.append(
                f"Aligned bumps and shake, which crops {1 - np.abs(used['pose'][:, 0]).min():.0%} of each side"
            )
        return lines

    def source_size(self, info: ClipInfo, size: Size) -> Size:
        """The size at which `correct` wants frames: with room to move them, if any must be."""
        if (self.poses == IDENTITY).all():
            return size
        scale = min(1, max(size[0] / info.width, size[1] / info.height) / np.abs(self.poses[:, 0]).min())
        return math.ceil(info.width * scale), math.ceil(info.height * scale)

    def correct(self, frame: np.ndarray, number: int, size: Size) -> np.ndarray:
        """An examined frame, levelled and aligned, at `size`."""
        row = self.rows[np.searchsorted(self.numbers, number)]
        if (row["gains"] != 1).any():
            frame = relit(frame, row["gains"], row["whites"])
        return warp(frame, row["pose"], size) if (row["pose"] != IDENTITY).any() else fit_frame(frame, *size)

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        np.savez_compressed(buffer, **vars(self))
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Analysis":
        saved = np.load(io.BytesIO(data), allow_pickle=False)
        return cls(
            int(saved["frames"]), saved["numbers"], saved["rows"], saved["cuts"].tolist(), float(saved["changed"])
        )


def analyse_clip(clip: Clip) -> Analysis:
    damaged: dict[int, str] = {}
    return analyse_thumbnails(stream_thumbnails(clip, damaged), probe(clip).frames, damaged)


def analyse_thumbnails(
    thumbnails: Iterable[np.ndarray],
    frames: int,
    damaged: dict[int, str],
    scan_cuts: Callable[[Iterable[np.ndarray]], Scan] = find_cuts,
) -> Analysis:
    samples = Samples(frames)
    samples.damaged = damaged
    scan = scan_cuts(samples.watch(thumbnails))
    return analyse(samples, scan.cuts, scan.fades)


def scene_cuts(samples: Samples, cuts: Sequence[int] = (), fades: Sequence[tuple[int, int]] = ()) -> list[int]:
    """`analyse(...).cuts`, cleaning only the scenes that have a doubtful cut in them."""
    return _analyse(samples, cuts, fades, every_scene=False).cuts


def _scene_starts(samples: Samples, cuts: Sequence[int], fades: Sequence[tuple[int, int]]) -> list[int]:
    mixed = np.isin(samples.numbers, [frame for first, last in fades for frame in range(first, last + 1)])
    return scene_starts(samples.thumbnails, np.searchsorted(samples.numbers, cuts), mixed)


def analyse(samples: Samples, cuts: Sequence[int] = (), fades: Sequence[tuple[int, int]] = ()) -> Analysis:
    """Clean each scene on its own. Scenes share the progress by their number of usable frames."""
    return _analyse(samples, cuts, fades, every_scene=True)


def _analyse(samples: Samples, cuts: Sequence[int], fades: Sequence[tuple[int, int]], every_scene: bool) -> Analysis:
    numbers, thumbnails = samples.numbers, samples.thumbnails
    rows, starts = np.zeros(len(numbers), ROW), _scene_starts(samples, cuts, fades)
    for first, stop in (np.searchsorted(numbers, (first, last + 1)) for first, last in fades):
        if any(first <= start <= stop for start in starts):  # else it is fog, or the like
            rows["reason"][first:stop] = "fade"
    rows["reason"][np.isin(numbers, list(samples.damaged))] = "damaged"
    places, done, changed = np.searchsorted(numbers, cuts).tolist(), 0.0, 0.0
    for start, stop in pairwise([0, *starts, len(numbers)]):
        if not (every_scene or any(start < place < stop for place in places)):
            continue
        scene, share = clean_scene(thumbnails[start:stop], numbers[start:stop], rows["reason"][start:stop])
        length = max(1, (scene["reason"] == "").sum())
        scene["progress"] = done + scene["progress"] * (length - 1)
        rows[start:stop], done, changed = scene, done + length, max(changed, share)
    rows["progress"] /= max(1, done - 1)
    cuts = [cut for cut, place in zip(cuts, places) if place in starts or _is_jump_cut(rows[place - 1 : place + 1])]
    return Analysis(samples.frames, numbers, rows, cuts, changed)


def _is_jump_cut(pair: np.ndarray) -> bool:
    """A cut within one view, which no visitor, light or bump explains."""
    same_light, same_pose = np.ptp(pair["gains"], axis=0).max() < 0.05, (pair["pose"][0] == pair["pose"][-1]).all()
    return bool(np.isin(pair["reason"], ("", "still")).all() and same_light and same_pose)


def stream_clean(
    clip: Clip, analysis: Analysis | None, indices: Sequence[int], size: Size | None = None, reader: Reader = "pyav"
) -> Iterator[np.ndarray]:
    """`stream_frames`, levelled and aligned. Without an analysis, the frames are as they were shot."""
    info, stream = probe(clip), lambda numbers, size: stream_frames(clip, size, numbers, reader)
    return corrected(stream, info, analysis, indices, size or (info.width, info.height))


def corrected(
    stream: Stream, info: ClipInfo, analysis: Analysis | None, numbers: Sequence[int], size: Size
) -> Iterator[np.ndarray]:
    if analysis is None:
        return iter(stream(numbers, size))
    frames = stream(numbers, analysis.source_size(info, size))
    return (analysis.correct(frame, number, size) for frame, number in zip(frames, numbers))


def read_clean(clip: Clip, analysis: Analysis | None, indices: Sequence[int], size: Size | None = None) -> np.ndarray:
    """`read_frames`, levelled and aligned."""
    distinct, order = np.unique(indices, return_inverse=True)
    return np.stack(list(stream_clean(clip, analysis, distinct.tolist(), size)))[order]
