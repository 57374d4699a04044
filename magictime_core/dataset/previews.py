"""What the report shows of a clip: its film strip and measurements."""

import numpy as np
from PIL.WebPImagePlugin import WebPImageFile  # asked for it by name alone, Pillow would import all its formats
from pydantic import BaseModel

from ..video.choice import even_frames
from ..video.clips import Clip
from ..video.cuts import THUMBNAIL
from ..video.pictures import encode_picture
from ..video.read import probe, read_frames, size_within
from .store import Store, clip_key

STRIP_FRAMES = 6
SHEET_COLUMNS = 8  # as player.html expects


class Preview(BaseModel):
    strip: str  # a WebP picture in base64
    width: int
    height: int
    frames: int
    seconds: float
    source_frames: int = 0  # known, like the cuts, only for a shot that was split here
    cuts: list[int] = []


def film_strip(samples: np.ndarray) -> str:
    chosen = samples[np.linspace(0, len(samples) - 1, STRIP_FRAMES).round().astype(int)]
    return encode_picture(np.hstack(list(chosen)), WebPImageFile.format, quality=60, method=0)


def sprite_sheet(frames: np.ndarray) -> str:
    """uint8 [frames, height, width, 3] as one picture in a data URL, for the `frame-player` of player.html."""
    columns = min(len(frames), SHEET_COLUMNS)
    padded = np.pad(frames, [(0, -len(frames) % columns), (0, 0), (0, 0), (0, 0)])
    sheet = np.vstack([np.hstack(list(row)) for row in padded.reshape(-1, columns, *frames.shape[1:])])
    return f"data:image/webp;base64,{encode_picture(sheet, WebPImageFile.format, quality=65, method=0)}"


def preview(clip: Clip, store: Store) -> Preview:
    """Splitting leaves a preview of each shot behind. Any other clip is read now, once."""
    key = clip_key(clip)
    if not (found := store.load(Preview, key)):
        info = probe(clip)
        strip = film_strip(read_frames(clip, even_frames(info.times, STRIP_FRAMES), size_within(info, THUMBNAIL)))
        found = Preview(strip=strip, width=info.width, height=info.height, frames=info.frames, seconds=info.seconds)
        store.save(key, found)
    return found
