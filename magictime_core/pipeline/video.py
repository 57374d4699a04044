"""A finished video, to look at or to save."""

import base64
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..util.ownership import require_apart
from ..video.retime import retime
from ..video.write import check_output, write_video


@dataclass(repr=False)
class Video:
    """`frames` has the pictures, `save` writes them with their `record`, and a notebook plays them."""

    generated: Iterable[np.ndarray]  # the model's own frames
    generated_count: int
    count: int  # frames to deliver
    fps: float
    record: dict[str, Any]
    scores: list[dict[int, float]] = field(default_factory=list)  # with `best_of`: each seed's, for each chapter
    inputs: list[Path] = field(default_factory=list)

    def __iter__(self) -> Iterator[np.ndarray]:
        """Interpolated frames are made as they are wanted, so a long video needs no more memory than a short one."""
        if self.count == self.generated_count:
            return iter(self.generated)
        return retime(self.generated, self.generated_count, self.count)

    def __len__(self) -> int:
        return self.count

    @cached_property
    def frames(self) -> np.ndarray:
        """Bytes [frames, height, width, 3]."""
        return np.stack(list(self))

    def save(self, path: str | Path, overwrite: bool = False) -> Path:
        """As .mp4, .webm, .gif, or with no suffix a folder of PNG frames."""
        path = Path(path).expanduser()
        require_apart([path], self.inputs)
        check_output(path, overwrite, self.fps)
        write_video(path, self, self.fps, self.record, overwrite=overwrite)
        return path

    def __repr__(self) -> str:
        return f"<Video of {self.count} frames, {self.record['size']}, {self.fps:g} a second>"

    def _repr_html_(self) -> str:
        with tempfile.TemporaryDirectory() as folder:
            content = base64.b64encode(self.save(Path(folder, "video.mp4")).read_bytes()).decode()
        return f'<video src="data:video/mp4;base64,{content}" controls autoplay loop muted playsinline></video>'
