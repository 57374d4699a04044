"""ComfyUI's VIDEO and IMAGE inputs as the core's frames."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
from comfy.utils import ProgressBar
from comfy_api.v0_0_2 import InputImpl

from magictime_core.errors import MagicTimeError
from magictime_core.video.clips import NOMINAL_FPS, Clip, ClipInfo, Size
from magictime_core.video.extract import Cascade
from magictime_core.video.pictures import fit_frame
from magictime_core.video.read import probe, read_frames

MAX_BATCH_PIXELS = 2**28  # 3 GiB as an IMAGE: 32 frames of 4K


def as_frames(images: torch.Tensor) -> np.ndarray:
    """One picture or a batch, grey, RGB or RGBA, as uint8 RGB, with white behind transparency."""
    if images.shape[-1] == 4:
        images = (images[..., :3] - 1) * images[..., 3:] + 1
    return images.expand(*images.shape[:-1], 3).mul(255).round_().clamp_(0, 255).byte().cpu().numpy()


def as_images(frames: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(frames).float().div_(255)


def with_seed(images: torch.Tensor, seed: int) -> torch.Tensor:
    """An IMAGE has no place for metadata, and the sampler's own widget may have moved on to the next seed."""
    vars(images)["magictime_seed"] = seed
    return images


def seed_of(images: torch.Tensor) -> int | None:
    return vars(images).get("magictime_seed")


def fitted(images: torch.Tensor, indices: Iterable[int], size: Size) -> np.ndarray:
    return np.stack([fit_frame(as_frames(images[number]), *size) for number in indices])


def check_batch(count: int, size: Size, remedy: str) -> None:
    width, height = size
    if count * width * height > MAX_BATCH_PIXELS:
        raise MagicTimeError(f"{count:,} frames of {width}x{height} would take over 3 GiB. {remedy}")


def with_progress(frames: Iterable[np.ndarray], total: int) -> Iterator[np.ndarray]:
    bar = ProgressBar(total)
    for frame in frames:
        bar.update(1)  # this is also where Cancel takes effect
        yield frame


@dataclass(frozen=True)
class Footage:
    """`scanned` gives every frame for a cascade, and notes the damaged ones. `read` gives chosen frames at a size."""

    info: ClipInfo
    scanned: Callable[[Cascade, dict[int, str]], Iterable[np.ndarray]]
    read: Callable[[list[int], Size], np.ndarray]


@contextmanager
def open_footage(video: Any) -> Iterator[Footage]:
    """A video that is still a file is streamed from it. Asking ComfyUI for its frames would load them all."""
    if not isinstance(video, InputImpl.VideoFromFile):
        yield _from_images(video if isinstance(video, torch.Tensor) else video.get_components().images)
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        source = video.get_stream_source()
        path = Path(folder, "video") if isinstance(source, BytesIO) else Path(source)
        if isinstance(source, BytesIO):
            path.write_bytes(source.getbuffer())
        clip = _trimmed(path, video)
        yield Footage(
            probe(clip),
            lambda cascade, damaged: cascade.frames(clip, damaged),
            lambda indices, size: read_frames(clip, indices, size),
        )


def _trimmed(path: Path, video: Any) -> Clip:
    """A trimmed video is the whole file and a window in seconds, which older ComfyUI keeps private."""
    info = probe(Clip(path))
    if hasattr(video, "get_active_trim_window"):
        start, duration = video.get_active_trim_window()
    else:
        start, duration = video._VideoFromFile__start_time, video._VideoFromFile__duration
        start = start if start >= 0 else max(0, info.seconds + start)
    first, stop = np.searchsorted(info.times + 1e-6, [start, start + (duration or np.inf)]).tolist()
    return Clip(path, first, stop)


def _from_images(images: torch.Tensor) -> Footage:
    if not len(images):
        raise MagicTimeError("The video has no frames.")
    info = ClipInfo(images.shape[2], images.shape[1], np.arange(len(images)) / NOMINAL_FPS)
    return Footage(info, lambda *_: map(as_frames, images), partial(fitted, images))
