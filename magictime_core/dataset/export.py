"""A clip as a file of its own, for trainers that cannot read a range of a video."""

import logging
from contextlib import suppress
from itertools import count
from pathlib import Path

from pydantic import BaseModel

from ..errors import MagicTimeError
from ..util.files import atomic
from ..util.hashing import sha256
from ..video.clips import Clip
from ..video.read import probe, size_within, stream_frames
from ..video.write import MAX_FPS, MIN_FPS, read_settings, write_video
from .manifest import EXPORT_FOLDER
from .store import Store, clip_key

REJECTED_FOLDER = "rejected"

log = logging.getLogger(__name__)


class Export(BaseModel):
    """What was written, to tell later whether the user has changed it."""

    longest: int
    sha256: str


def export_path(dataset: Path, videoid: str) -> Path:
    return dataset / EXPORT_FOLDER / f"{videoid}.mp4"


def export_clip(clip: Clip, videoid: str, longest: int | None, store: Store) -> None:
    """Write the clip, unless its file is up to date or the user's. Without `longest`, only refresh an earlier one."""
    path, earlier = export_path(store.dataset, videoid), store.load(Export, videoid)
    if not (longest := longest or (earlier.longest if earlier and path.exists() else None)):
        return
    settings, found = {"shot": clip_key(clip), "longest": longest}, None
    with suppress(MagicTimeError):  # missing or damaged
        found = read_settings(path)
    if found == settings:
        return
    if found and not earlier:  # version 1 kept no hash, so nobody can tell whether it was edited
        set_aside(path, store.dataset)
    elif path.exists() and not (earlier and path.is_file() and sha256(path) == earlier.sha256):
        log.warning("%s is your own file, or edited, so it stays. Move it away to export that clip again.", path)
        return
    info = probe(clip)
    width, height = (max(2, side - side % 2) for side in size_within(info, longest))
    with atomic(path) as scratch:
        write_video(scratch, stream_frames(clip, (width, height)), min(max(info.fps, MIN_FPS), MAX_FPS), settings)
    store.save(videoid, Export(longest=longest, sha256=sha256(path)))


def set_aside(file: Path, dataset: Path) -> None:
    """Move a file that may be the only copy into `rejected/`, under a name that is free there."""
    folder = dataset / REJECTED_FOLDER
    folder.mkdir(exist_ok=True)
    names = (folder / (f"{file.stem} ({number}){file.suffix}" if number > 1 else file.name) for number in count(1))
    file.rename(next(name for name in names if not name.exists()))
