"""A shot as a file of its own, for trainers that cannot read a range of a video."""

from contextlib import suppress
from pathlib import Path

from ..errors import MagicTimeError
from ..video.clips import Clip
from ..video.read import probe, size_within, stream_frames
from ..video.write import MAX_FPS, MIN_FPS, read_settings, write_video
from .store import clip_key


def export_clip(clip: Clip, path: Path, longest: int) -> None:
    """The file records what it was made from, and is written again only if that has changed."""
    settings = {"shot": clip_key(clip), "longest": longest}
    with suppress(MagicTimeError):  # missing or damaged
        if read_settings(path) == settings:
            return
    info = probe(clip)
    width, height = (max(2, side - side % 2) for side in size_within(info, longest))
    write_video(path, stream_frames(clip, (width, height)), min(max(info.fps, MIN_FPS), MAX_FPS), settings)
