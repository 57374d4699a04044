"""Writing frames as MP4, ProRes, WebM, GIF or a folder of PNG files, with the settings that made them."""

import json
import logging
import math
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import GifImagePlugin, Image

from ..errors import MagicTimeError
from ..util.files import (
    atomic,
    check_version,
    clear_abandoned,
    read_text,
    require_free,
    scratch_name,
    write_text,
    writing,
)
from ..util.hashing import sha256
from ..util.ownership import BLANK_SEAL, is_sealed, not_ours, seal
from ..util.threads import ahead, frame_threads
from .clips import MAX_FRAMES, VIDEO_SUFFIXES, WRITTEN_SUFFIXES, Quality

FORMAT_VERSION = 2
SETTINGS_FILE = "settings.json"
FRAME_NAME = re.compile(r"\d{5,}\.png")
MIN_FPS, MAX_FPS = 0.01, 240
MAX_GIF_FPS = 50  # browsers slow faster GIFs down to 10 frames a second
SMOOTH_FPS = 24.0  # for a video that is given a length and no rate
MAX_SECONDS = 3600

log = logging.getLogger(__name__)


def frame_count(seconds: float, fps: float) -> int:
    count = round(seconds * fps) if math.isfinite(seconds * fps) else 0
    if not 0 < seconds <= MAX_SECONDS or count < 2:
        raise MagicTimeError(
            f"A video lasts from 2 frames to {MAX_SECONDS:,} seconds, not {seconds:g} s at a frame rate of {fps:g}."
        )
    return count


def check_output(path: Path, overwrite: bool = False, fps: float | None = None, quality: Quality | None = None) -> None:
    """Refuse a target that cannot be written, before any time is spent on its frames."""
    _check_format(path, fps)
    if quality and _suffix(path) in ("", ".gif"):
        log.warning("--quality has no effect on a GIF or on PNG frames.")
    _check_replaceable(path)
    require_free(path, overwrite)


def write_video(
    path: Path,
    frames: Iterable[np.ndarray],
    fps: float,
    settings: dict[str, Any] | None = None,
    overwrite: bool = True,
    quality: Quality | None = None,
) -> None:
    """Write uint8 RGB frames as they come. The suffix picks the format, and none means a folder of PNG files.

    What was at `path` is replaced only once every frame is written. Without `overwrite`, a clip that another run has
    put there by then is kept.
    """
    _check_format(path, fps)
    _check_replaceable(path)
    # The seal comes first, since a GIF breaks its comment after 255 bytes.
    record = {"seal": BLANK_SEAL, "magictime_format": FORMAT_VERSION, "settings": settings or {}}
    frames = _alike(path, frames)
    suffix = _suffix(path)
    if path.is_dir():
        _refill_folder(path, frames, record, overwrite)
        return
    with atomic(path) as scratch:
        if not suffix:
            _write_folder(scratch, frames, record)
        else:
            from .encode import encode

            write = _write_gif if suffix == ".gif" else partial(encode, quality=quality or "standard")
            write(scratch, frames, fps, json.dumps(record, default=str))
            seal(scratch)
        if not overwrite:
            _claim(path)


def read_settings(path: Path) -> dict[str, Any] | None:
    """The settings that `write_video` recorded, or None for a clip from elsewhere."""
    settings = _record(path).get("settings")
    return settings if isinstance(settings, dict) else None


def is_ours(path: Path) -> bool:
    """Whether we wrote this clip, and it is unedited. Version 1 had no seal, so its record is all there is to go by."""
    try:
        record = _record(path)
    except MagicTimeError:
        return False
    if not path.is_dir():
        return record.get("magictime_format") == 1 or (bool(record) and is_sealed(path))
    files = {file for file in path.glob("[!.]*") if file.name not in (SETTINGS_FILE, "Thumbs.db", "desktop.ini")}
    if not all(FRAME_NAME.fullmatch(file.name) for file in files):
        return False
    unedited = record.get("frames") == _frames_hash(files) and is_sealed(path / SETTINGS_FILE)
    return unedited or record.get("magictime_format") == 1


def _frames_hash(files: Iterable[Path]) -> str:
    return sha256(*sorted(files))[:32]


def _record(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(_read_record(path), parse_constant=str)  # NaN is not JSON
    except (ValueError, RecursionError):
        return {}
    if not isinstance(record, dict) or "magictime_format" not in record:
        return {}
    check_version(path, record["magictime_format"], FORMAT_VERSION)
    return record


def _read_record(path: Path) -> str | bytes:
    if path.is_dir():
        return read_text(path / SETTINGS_FILE) if (path / SETTINGS_FILE).is_file() else ""
    from .timeline import open_video

    with open_video(path) as (container, _):
        if container.format.name != "gif":
            return next((text for key, text in container.metadata.items() if key.lower() == "comment"), "")
    with Image.open(path) as image:
        return image.info.get("comment", "")


def _suffix(path: Path) -> str:
    """The ".v2" of "frames.v2" is part of a folder's name, not a format."""
    suffix = path.suffix.lower()
    return suffix if suffix in VIDEO_SUFFIXES or re.fullmatch(r"\.\w{3,4}", suffix) else ""


def _check_format(path: Path, fps: float | None) -> None:
    suffix = _suffix(path)
    if suffix and suffix not in WRITTEN_SUFFIXES:
        raise MagicTimeError(f"Cannot write {path}: use {', '.join(WRITTEN_SUFFIXES)}, or no suffix for PNG frames.")
    if fps is not None:
        check_fps(fps, MAX_GIF_FPS if suffix == ".gif" else MAX_FPS)


def check_fps(fps: float, fastest: float = MAX_FPS) -> None:
    if not MIN_FPS <= fps <= fastest:
        kind = " in a GIF" if fastest == MAX_GIF_FPS else ""
        raise MagicTimeError(f"The frame rate must be from {MIN_FPS} to {fastest}{kind}, not {fps:g}.")


def _check_replaceable(path: Path) -> None:
    if path.exists() and path.is_dir() == bool(_suffix(path)):
        raise MagicTimeError(f"Cannot write {path}: a {'folder' if path.is_dir() else 'file'} has that name.")
    if (path.is_file() or any(path.glob("[!.]*"))) and not is_ours(path):
        raise not_ours(path)


def _claim(path: Path) -> None:
    """Of two runs that finish together, only one can create the file, or move a folder to that name."""
    with suppress(FileExistsError):
        if _suffix(path):
            return path.touch(exist_ok=False)
    require_free(path)


def _alike(path: Path, frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    frames = iter(frames)
    first = next(frames, None)
    if first is None:
        raise MagicTimeError(f"Cannot write {path}: there are no frames.")
    for number, frame in enumerate(chain([first], frames)):
        if frame.dtype != np.uint8 or frame.shape != (*first.shape[:2], 3):
            raise ValueError(f"Frame {number} is {frame.dtype} {frame.shape}; expected uint8 RGB of one size.")
        if number == MAX_FRAMES:
            raise MagicTimeError(f"Cannot write {path}: the limit is {MAX_FRAMES:,} frames.")
        yield np.ascontiguousarray(frame)


def _write_folder(folder: Path, frames: Iterable[np.ndarray], record: dict[str, Any]) -> None:
    def save(numbered: tuple[int, np.ndarray]) -> None:
        # On photographs, coding only runs is both quicker and smaller than zlib's lowest level.
        Image.fromarray(numbered[1]).save(folder / f"{numbered[0]:05}.png", compress_type=zlib.Z_RLE)

    folder.mkdir(exist_ok=True)
    list(ahead(save, enumerate(frames), frame_threads()))
    record = record | {"frames": _frames_hash(folder.glob("*.png"))}
    write_text(folder / SETTINGS_FILE, json.dumps(record, default=str) + "\n")
    seal(folder / SETTINGS_FILE)


def _refill_folder(folder: Path, frames: Iterable[np.ndarray], record: dict[str, Any], overwrite: bool) -> None:
    """The folder itself stays, as it may be a mount point or somebody's working directory."""
    clear_abandoned(folder)
    scratch = folder / scratch_name()
    with writing(folder, scratch.name), ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        _write_folder(scratch, frames, record)
        if not overwrite:
            _claim(folder / SETTINGS_FILE)
        for file in folder.iterdir():
            if FRAME_NAME.fullmatch(file.name):
                file.unlink()
        for file in sorted(scratch.iterdir(), reverse=True):  # settings first: they mark the frames as ours
            file.replace(folder / file.name)


def _write_gif(path: Path, frames: Iterable[np.ndarray], fps: float, record: str) -> None:
    """Each frame has its own palette, since a time-lapse changes colour. `Image.save` would hold every frame."""
    with path.open("wb") as file:
        for number, frame in enumerate(frames):
            image = Image.fromarray(frame)
            palette = image.quantize(method=Image.Quantize.FASTOCTREE)  # median cut loses a small subject's colour
            image = image.quantize(palette=palette)  # Pillow dithers only to a given palette
            if number == 0:
                file.writelines(GifImagePlugin.getheader(image.copy(), info={"loop": 0, "comment": record})[0])
            hundredths = round(100 * (number + 1) / fps) - round(100 * number / fps)  # rounding never accumulates
            file.writelines(GifImagePlugin.getdata(image, duration=10 * hundredths, include_color_table=True))
        file.write(b";")
