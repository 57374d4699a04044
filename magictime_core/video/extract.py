"""The Dynamic Frame Extractor: scan a clip, then choose its frames."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from ..errors import MagicTimeError
from .analysis import ONLY_MOVES, Analysis, Samples, analyse
from .choice import MAX_CUTS, STRIDE, Strategy, choose_frames
from .clips import Clip, ClipInfo
from .cuts import DIFFERENCE, SIMILARITY, Scan, find_cuts, stream_thumbnails
from .paper_cuts import CLIP_MODEL, PAPER_DIFFERENCE, clip_embedder, find_paper_cuts
from .read import stream_frames
from .score.measure import FRAMES

CascadeName = Literal["default", "paper"]
DAMAGE_SHOWN = 10


@dataclass(frozen=True)
class Cascade:
    """A way to find cuts. `model` matters only to the paper's; without `difference` each uses its own threshold."""

    name: CascadeName = "default"
    difference: float | None = None
    similarity: float = SIMILARITY
    model: str = CLIP_MODEL

    def __post_init__(self) -> None:
        if not (0 <= self.threshold <= 255 and -1 <= self.similarity <= 1):
            raise MagicTimeError("The difference must be from 0 to 255, and the similarity from -1 to 1.")

    @property
    def threshold(self) -> float:
        own = PAPER_DIFFERENCE if self.name == "paper" else DIFFERENCE
        return own if self.difference is None else self.difference

    def frames(self, clip: Clip, damaged: dict[int, str] | None = None) -> Iterator[np.ndarray]:
        """The clip's frames, no larger than this cascade needs them."""
        return stream_frames(clip, damaged=damaged) if self.name == "paper" else stream_thumbnails(clip, damaged)

    def scan(self, frames: Iterable[np.ndarray]) -> Scan:
        if self.name == "paper":
            return find_paper_cuts(frames, clip_embedder(self.model), self.threshold, self.similarity)
        return find_cuts(frames, self.threshold, self.similarity)


def scan_clip(clip: Clip, cascade: Cascade | None = None) -> Scan:
    cascade = cascade or Cascade()
    return cascade.scan(cascade.frames(clip))


@dataclass(frozen=True)
class Extraction:
    """The frames chosen from a clip, and why. Only `change` has an analysis: the paper's strategies go by position."""

    info: ClipInfo
    scan: Scan
    strategy: Strategy | Literal["change"]
    reason: str
    indices: list[int]
    damaged: dict[int, str]
    analysis: Analysis | None = None
    clean: bool = False
    warning: str = ""  # about the change

    @property
    def corrections(self) -> Analysis | None:
        return self.analysis if self.clean else None

    @property
    def warnings(self) -> list[str]:
        """About the chosen frames. The reader has its own about the file."""
        if self.analysis:
            advice = " For that, the strategy uniform or window gives the frames as shot."
            return list(filter(None, [self.warning + advice * (self.warning == ONLY_MOVES)]))
        chosen = sorted(self.damaged.keys() & self.indices)
        return [f"A neighbour stands in for frame {number}, as {self.damaged[number]}." for number in chosen]

    def document(self) -> dict[str, Any]:
        return {
            "frames": self.info.frames,
            "width": self.info.width,
            "height": self.info.height,
            "fps": round(self.info.fps, 3),
            "cuts": self.scan.cuts,
            "fades": self.scan.fades,
            "strategy": self.strategy,
            "indices": self.indices,
            "times": self.info.times[self.indices].round(3).tolist(),
            "progress": self.analysis.progress_at(self.indices).round(3).tolist() if self.analysis else None,
            "dropped": self.analysis.dropped() if self.analysis else {},
            "cleaned": self.clean,
            "damaged": self.damaged,
            "warnings": [*self.info.warnings, *self.warnings],
        }

    def report(self) -> str:
        fades = {cut: f"{cut} (cross-fade, {first} to {last})" for cut, (first, last) in self.scan.faded().items()}
        repeats = " (some repeat, as the clip has too few)" if len(set(self.indices)) < len(self.indices) else ""
        lines = [
            f"Clip: {self.info.frames} frames of {self.info.width}x{self.info.height}",
            f"Cuts: {', '.join(fades.get(cut, str(cut)) for cut in self.scan.cuts) or 'none'}",
            f"Strategy: {self.strategy}, {self.reason}",
            f"Frames: {', '.join(map(str, self.indices))}{repeats}",
            *(self.analysis.summary(self.clean) if self.analysis else []),
            *(f"Frame {number}: {reason}" for number, reason in list(self.damaged.items())[:DAMAGE_SHOWN]),
            *self.info.warnings,
            *self.warnings,
        ]
        return "\n".join(lines)


def extract(
    info: ClipInfo,
    scan: Scan,
    samples: Samples,
    count: int = 16,
    strategy: Strategy | Literal["auto", "change"] = "auto",
    seed: int = 0,
    max_cuts: int = MAX_CUTS,
    stride: int = STRIDE,
    clean: bool = True,
) -> Extraction:
    """`scan` and `samples` come from one pass. As in eq. 10, `auto` takes a clip with few cuts for a time-lapse."""
    reason = "as asked"
    if strategy == "auto" or strategy == "change":
        analysis = analyse(samples, scan.cuts, scan.fades)
        fades = [fade for cut, fade in scan.faded().items() if cut in analysis.cuts]
        scan, few = replace(scan, cuts=analysis.cuts, fades=fades), len(analysis.cuts) <= max_cuts
        if strategy == "auto":
            reason = f"as the number of cuts is {'at most' if few else 'over'} {max_cuts}"
        if strategy == "change" or few:
            indices, warning = analysis.choose(count), analysis.warning_about(_cleaned_thumbnails(samples, analysis))
            return Extraction(info, scan, "change", reason, indices, samples.damaged, analysis, clean, warning)
        strategy = "window"
    indices = choose_frames(info.times, count, strategy, np.random.default_rng(seed), scan.cuts, stride)
    return Extraction(info, scan, strategy, reason, indices, samples.damaged)


def _cleaned_thumbnails(samples: Samples, analysis: Analysis) -> np.ndarray:
    numbers = analysis.choose(FRAMES)
    frames = samples.thumbnails[np.searchsorted(samples.numbers, numbers)]
    size = frames.shape[2], frames.shape[1]
    return np.stack([analysis.correct(frame, number, size) for frame, number in zip(frames, numbers)])
