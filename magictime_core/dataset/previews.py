"""What the report shows of a clip: the frames that are learned from, and examples of those that are not."""

from typing import ClassVar

import numpy as np
from numpy.random import default_rng
from PIL.WebPImagePlugin import WebPImageFile  # asked for it by name alone, Pillow would import all its formats
from pydantic import BaseModel

from ..util.hashing import digest
from ..util.lists import first_few
from ..video import analysis as analysing
from ..video.analysis import REASONS, Analysis, read_clean
from ..video.choice import choose_frames
from ..video.clips import Clip, Size
from ..video.pictures import encode_picture
from ..video.read import probe, read_frames, size_within
from .split import analysis_of
from .store import Store, clip_key

FRAMES = 16  # as many as the released model learns from
SHEET_COLUMNS = 8  # as player.html expects
MAX_STRETCHES = 200  # drawn for each reason


class Sheet(BaseModel):
    """The attributes of a `frame-player`."""

    sheet: str
    frames: list[int]  # counted from the start of the video
    width: int
    height: int
    notes: list[str] = []


class Preview(BaseModel):
    VERSION: ClassVar[int] = 2
    chosen: Sheet
    examples: Sheet | None = None  # of what was dropped
    dropped: dict[str, list[tuple[int, int]]] = {}  # the first and last frame of each stretch, by its reason in words
    summary: list[str] = []
    warnings: list[str] = []
    width: int
    height: int
    frames: int
    seconds: float
    source_frames: int


def sprite_sheet(frames: np.ndarray, quality: int = 65) -> str:
    """uint8 [frames, height, width, 3] as one picture in a data URL, for the `frame-player` of player.html."""
    columns = min(len(frames), SHEET_COLUMNS)
    padded = np.pad(frames, [(0, -len(frames) % columns), (0, 0), (0, 0), (0, 0)])
    sheet = np.vstack([np.hstack(list(row)) for row in padded.reshape(-1, columns, *frames.shape[1:])])
    return f"data:image/webp;base64,{encode_picture(sheet, WebPImageFile.format, quality=quality, method=0)}"


def preview(clip: Clip, timelapse: bool, longest: int, store: Store) -> Preview:
    key = digest(clip_key(clip), timelapse, longest, analysing.VERSION)
    if not (found := store.load(Preview, key)):
        store.save(key, found := _make_preview(clip, analysis_of(clip, store) if timelapse else None, longest))
    return found


def _make_preview(clip: Clip, analysis: Analysis | None, longest: int) -> Preview:
    """An ordinary clip is not analysed: it trains on short windows as they were shot, and one of those is shown."""
    info = probe(clip)
    size = size_within(info, longest)
    indices = analysis.choose(FRAMES) if analysis else choose_frames(info.times, FRAMES, "window", default_rng(0))
    frames = read_clean(clip, analysis, indices, size)
    found = Preview(
        chosen=_sheet(clip, indices, frames),
        warnings=list(info.warnings),
        width=info.width,
        height=info.height,
        frames=info.frames,
        seconds=info.seconds,
        source_frames=probe(Clip(clip.path)).frames,
    )
    if analysis:
        dropped = analysis.dropped()
        found.dropped = {REASONS[key]: stretches[:MAX_STRETCHES] for key, stretches in dropped.items()}
        found.examples, found.summary = _examples(clip, dropped, size), analysis.summary()
        found.warnings += filter(
            None, [analysis.warning_about(frames), _name_damaged(clip, dropped.get("damaged", []))]
        )
    return found


def _examples(clip: Clip, dropped: dict[str, list[tuple[int, int]]], size: Size) -> Sheet | None:
    """The middle of the two longest stretches for each reason. A damaged frame has no picture to show."""
    longest = {key: sorted(found, key=lambda each: each[0] - each[1])[:2] for key, found in dropped.items()}
    notes = {(first + last) // 2: REASONS[key] for key in longest if key != "damaged" for first, last in longest[key]}
    if not (indices := sorted(notes)):
        return None
    sheet = _sheet(clip, indices, read_frames(clip, indices, size, damaged={}))
    sheet.notes = [notes[number] for number in indices]
    return sheet


def _name_damaged(clip: Clip, stretches: list[tuple[int, int]]) -> str:
    if not (stretches and clip.path.is_dir()):
        return ""
    photos = clip.files()
    names = [photo.name for first, last in stretches for photo in photos[first : last + 1]]
    return f"Skipped, as it cannot be read: {first_few(names)}."


def _sheet(clip: Clip, indices: list[int], frames: np.ndarray) -> Sheet:
    numbers = [clip.start + index for index in indices]
    return Sheet(sheet=sprite_sheet(frames), frames=numbers, width=frames.shape[2], height=frames.shape[1])
