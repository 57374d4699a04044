"""The Dynamic Frame Extractor: scan a clip for cuts, then choose its frames."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ..errors import MagicTimeError
from .choice import MAX_CUTS, STRIDE, Strategy, choose_frames, likelier_strategy
from .clips import Clip, ClipInfo
from .cuts import DIFFERENCE, SIMILARITY, Scan, find_cuts, stream_thumbnails
from .paper_cuts import CLIP_MODEL, PAPER_DIFFERENCE, clip_embedder, find_paper_cuts
from .read import stream_frames

CascadeName = Literal["default", "paper"]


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

    def frames(self, clip: Clip) -> Iterator[np.ndarray]:
        """The clip's frames, no larger than this cascade needs them."""
        return stream_frames(clip) if self.name == "paper" else stream_thumbnails(clip)

    def scan(self, frames: Iterable[np.ndarray]) -> Scan:
        if self.name == "paper":
            return find_paper_cuts(frames, clip_embedder(self.model), self.threshold, self.similarity)
        return find_cuts(frames, self.threshold, self.similarity)


def scan_clip(clip: Clip, cascade: Cascade | None = None) -> Scan:
    cascade = cascade or Cascade()
    return cascade.scan(cascade.frames(clip))


@dataclass(frozen=True)
class Extraction:
    """The frames chosen from a clip, and why."""

    info: ClipInfo
    scan: Scan
    strategy: Strategy
    reason: str
    indices: list[int]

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
        }

    def report(self) -> str:
        fades = {cut: f"{cut} (cross-fade, {first} to {last})" for cut, (first, last) in self.scan.faded().items()}
        repeats = " (some repeat, as the clip is short)" if len(self.indices) > self.info.frames else ""
        return (
            f"Clip: {self.info.frames} frames of {self.info.width}x{self.info.height}\n"
            f"Cuts: {', '.join(fades.get(cut, str(cut)) for cut in self.scan.cuts) or 'none'}\n"
            f"Strategy: {self.strategy}, {self.reason}\n"
            f"Frames: {', '.join(map(str, self.indices))}{repeats}"
        )


def extract(
    info: ClipInfo,
    scan: Scan,
    count: int = 16,
    strategy: Strategy | Literal["auto"] = "auto",
    seed: int = 0,
    max_cuts: int = MAX_CUTS,
    stride: int = STRIDE,
) -> Extraction:
    """`auto` takes the likelier strategy of eq. 10, where training draws one afresh for every sample."""
    reason = "as asked"
    if strategy == "auto":
        strategy = likelier_strategy(len(scan.cuts), max_cuts)
        reason = f"as the number of cuts is {'at most' if strategy == 'uniform' else 'over'} {max_cuts}"
    indices = choose_frames(info.times, count, strategy, np.random.default_rng(seed), scan.cuts, stride)
    return Extraction(info, scan, strategy, reason, indices)
