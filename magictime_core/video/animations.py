"""Animated WebP, PNG and AVIF, as ComfyUI saves them. Pillow reads these, as most builds of FFmpeg cannot."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image

from ..errors import MagicTimeError
from .clips import MAX_FRAMES, NOMINAL_FPS, Clip, ClipInfo, Size
from .pictures import UnreadablePictureError, displayed, open_picture, upright_size

SUFFIXES = (".apng", ".avif", ".png", ".webp")

log = logging.getLogger(__name__)


def is_animation(image: Image.Image) -> bool:
    """The further pictures in a JPEG, a TIFF or a HEIC are previews and depth maps."""
    return image.format in ("AVIF", "PNG", "WEBP") and getattr(image, "is_animated", False)


def animation_info(path: Path) -> ClipInfo | None:
    """None for a file that is not an animated picture."""
    if path.suffix.lower() not in SUFFIXES or not path.is_file():
        return None
    status = path.stat()
    return _animation_info(path, (status.st_ino, status.st_mtime_ns, status.st_size))


def animation_frames(clip: Clip, numbers: np.ndarray, size: Size, rough: bool) -> Iterator[np.ndarray]:
    with open_picture(clip.path) as image:
        for number in numbers.tolist():
            image.seek(_shown(image)[number])
            yield displayed(image, *size, clip.crop, rough)


@lru_cache(maxsize=32)
def _animation_info(path: Path, _version: object) -> ClipInfo | None:
    with open_picture(path) as image:
        if not is_animation(image):
            return None
        size, frames = upright_size(image, Image.Image.getexif(image)), _shown(image)
    if len(frames) > MAX_FRAMES:
        raise MagicTimeError(f"{path} has more than {MAX_FRAMES:,} frames, the limit. Split it first.")
    durations = []
    with suppress(UnreadablePictureError), open_picture(path) as image:
        for number in frames:
            image.seek(number)
            image.load()
            durations.append(image.info.get("duration", 0) / 1000 or 1 / NOMINAL_FPS)
    if not durations:
        raise UnreadablePictureError(path, "is cut off or damaged")
    warnings = []
    if len(durations) < len(frames):
        warnings.append(f"{path.name} is cut short or damaged: {len(durations)} of its {len(frames)} frames decode.")
        log.warning(warnings[0])
    return ClipInfo(*size, np.cumsum([0, *durations[:-1]], dtype=float), tuple(warnings))


def _shown(image: Image.Image) -> range:
    """A PNG may begin with a picture that is only for viewers that cannot animate."""
    return range(int(getattr(image, "default_image", False)), getattr(image, "n_frames", 1))
