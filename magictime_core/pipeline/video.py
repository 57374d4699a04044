"""A finished video, to look at or to save."""

import base64
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..util.files import expanded
from ..util.ownership import require_apart
from ..video.clips import Quality
from ..video.reel import Reel
from ..video.score.measure import chosen_frames, measure
from ..video.write import check_output, write_video

Bars = Callable[[str, int], Callable[..., object]]  # given a label and a total, it returns what advances a new bar


@contextmanager
def tqdm_bars() -> Iterator[Bars]:
    from tqdm.auto import tqdm

    def start(label: str, total: int) -> Callable[..., object]:
        bar = bars.enter_context(tqdm(total=total, desc=label, leave=False, disable=None))
        return lambda *_: bar.update()

    with ExitStack() as bars:
        yield start


def counted(frames: Iterable[np.ndarray], advance: Callable[..., object]) -> Iterator[np.ndarray]:
    for frame in frames:
        yield frame
        advance()


@dataclass(repr=False)
class Video:
    """`frames` has the pictures, `save` writes them with their `record`, and a notebook plays them."""

    reel: Reel
    wanted: np.ndarray | None  # each frame's progress, or None for the reel's own frames
    fps: float
    record: dict[str, Any]
    scores: list[dict[int, float]] = field(default_factory=list)  # with `best_of`: each seed's, for each chapter
    inputs: list[Path] = field(default_factory=list)
    quality: Quality | None = None
    when_shown: Callable[[], None] = lambda: None

    def __iter__(self) -> Iterator[np.ndarray]:
        """Frames are made as they are wanted, so a long video needs no more memory than a short one."""
        yield from self.reel.film(self.wanted)
        self.when_shown()

    def __len__(self) -> int:
        return len(self.reel.frames if self.wanted is None else self.wanted)

    @cached_property
    def frames(self) -> np.ndarray:
        """Bytes [frames, height, width, 3]."""
        return np.stack(list(self))

    @cached_property
    def score(self) -> float:
        """How clearly it transforms, from 0 to 1, as `magictime evaluate` judges."""
        chosen = chosen_frames(len(self))
        return measure(np.stack([frame for number, frame in enumerate(self) if number in chosen])).score

    def save(self, path: str | Path, overwrite: bool = False) -> Path:
        """As .mp4, .mov (ProRes), .webm, .gif, or with no suffix a folder of PNG frames."""
        path = expanded(path)
        require_apart([path], self.inputs)
        check_output(path, overwrite, self.fps, self.quality)
        self.write(path, overwrite)
        return path

    def write(self, path: Path, overwrite: bool, progress: Bars | None = None) -> None:
        """To a path that has been checked."""
        frames = counted(self, progress("Writing", len(self))) if progress and self.wanted is not None else self
        write_video(path, frames, self.fps, self.record, overwrite, self.quality)

    def __repr__(self) -> str:
        return f"<Video of {len(self)} frames, {self.reel.size[0]}x{self.reel.size[1]}, {self.fps:g} a second>"

    def _repr_html_(self) -> str:
        with tempfile.TemporaryDirectory() as folder:
            content = base64.b64encode(self.save(Path(folder, "video.mp4")).read_bytes()).decode()
        return f'<video src="data:video/mp4;base64,{content}" controls autoplay loop muted playsinline></video>'
