"""ComfyUI's VIDEO and IMAGE inputs as the core's frames."""

import math
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

import folder_paths
import numpy as np
import torch
from comfy.utils import ProgressBar
from comfy_api.v0_0_2 import InputImpl

from magictime_core.errors import MagicTimeError
from magictime_core.video.clips import NOMINAL_FPS, Clip, ClipInfo, Size
from magictime_core.video.footage import Footage
from magictime_core.video.pictures import fit_frame
from magictime_core.video.read import probe
from magictime_core.video.reel import Reel

MAX_BATCH_PIXELS = 2**28  # 3 GiB as an IMAGE: 32 frames of 4K
IN_MEMORY_PIXELS = 2**26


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


def with_reel(images: torch.Tensor, reel: Reel) -> torch.Tensor:
    """Tell a later node when the keyframes come, and what is kept. A node that changes the frames drops this."""
    vars(images)["magictime_reel"] = reel
    return images


def reel_of(images: Any) -> Reel | None:
    return vars(images).get("magictime_reel")


def as_batch(frames: Iterable[np.ndarray], count: int, size: Size) -> torch.Tensor:
    """An IMAGE. A large one lies in a temporary file, so memory stays level with a film's length."""
    shape, frames = (count, size[1], size[0], 3), with_progress(frames, count)
    if count * size[0] * size[1] <= IN_MEMORY_PIXELS:
        images = torch.empty(shape)
        for number, frame in enumerate(frames):
            images[number] = as_images(frame)
        return images
    (folder := Path(folder_paths.get_temp_directory())).mkdir(parents=True, exist_ok=True)
    if (needed := 4 * math.prod(shape)) > (free := shutil.disk_usage(folder).free):
        raise MagicTimeError(
            f"{count:,} frames of {size[0]}x{size[1]} take {needed / 2**30:,.0f} GiB, and ComfyUI's temp folder has "
            f"{free / 2**30:,.0f}. Make the film shorter or smaller."
        )
    with tempfile.TemporaryFile(dir=folder) as file:
        file.writelines(as_images(frame).numpy().data for frame in frames)
        file.flush()
        return torch.from_numpy(np.memmap(file, np.float32, "r+", shape=shape))


def output_size(own: Size, width: int, height: int) -> Size:
    """A side of 0 follows the clip, and is then even, or Save Video could not encode it."""
    scale = width / own[0] or height / own[1] or 1
    across, down = (max(2, round(side * scale) // 2 * 2) for side in own)
    return width or across, height or down


def fitted(images: torch.Tensor, indices: Iterable[int], size: Size) -> Iterator[np.ndarray]:
    return (fit_frame(as_frames(images[number]), *size) for number in indices)


def check_batch(count: int, size: Size, remedy: str) -> None:
    width, height = size
    if count * width * height > MAX_BATCH_PIXELS:
        raise MagicTimeError(f"{count:,} frames of {width}x{height} would take over 3 GiB. {remedy}")


def with_progress(frames: Iterable[np.ndarray], total: int) -> Iterator[np.ndarray]:
    bar = ProgressBar(total)
    for frame in frames:
        bar.update(1)  # this is also where Cancel takes effect
        yield frame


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
        yield Footage.of(_trimmed(path, video))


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
