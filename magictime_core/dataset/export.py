"""A clip as a file of its own, for trainers that cannot read a range of a video."""

import logging
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from ..errors import MagicTimeError
from ..util.ownership import is_sealed
from ..video.clips import Clip
from ..video.read import probe, size_within, stream_frames
from ..video.write import MAX_FPS, MIN_FPS, is_ours, read_settings, write_video
from .manifest import EXPORT_FOLDER
from .store import clip_key

REJECTED_FOLDER = "rejected"

log = logging.getLogger(__name__)


def export_path(dataset: Path, videoid: str) -> Path:
    return dataset / EXPORT_FOLDER / f"{videoid}.mp4"


def export_clip(clip: Clip, path: Path, longest: int | None) -> None:
    """Write the clip, unless its file is up to date or the user's. Without `longest`, only refresh an earlier one."""
    earlier: dict[str, Any] = {}
    with suppress(MagicTimeError):  # missing or damaged
        earlier = read_settings(path) or {}
    longest = longest or earlier.get("longest")
    if not isinstance(longest, int) or earlier == (settings := {"shot": clip_key(clip), "longest": longest}):
        return
    if path.exists() and not ("shot" in earlier and is_ours(path)):
        log.warning("%s is your own file, or edited, so it stays. Move it away to export that clip again.", path)
        return
    if path.exists() and not is_sealed(path):  # version 1 left no seal, so nobody can tell whether it was edited
        set_aside(path, path.parents[1])
    info = probe(clip)
    width, height = (max(2, side - side % 2) for side in size_within(info, longest))
    write_video(path, stream_frames(clip, (width, height)), min(max(info.fps, MIN_FPS), MAX_FPS), settings)


def set_aside(file: Path, dataset: Path) -> None:
    """Move a file that may be the only copy into `rejected/`, under a name that is free there."""
    folder = dataset / REJECTED_FOLDER
    folder.mkdir(exist_ok=True)
    names = (folder / (f"{file.stem} ({number}){file.suffix}" if number > 1 else file.name) for number in count(1))
    file.rename(next(name for name in names if not name.exists()))
