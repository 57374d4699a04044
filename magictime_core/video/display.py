"""From a decoded frame to what a player shows: pixel aspect, rotation, colour matrix, range and HDR."""

from collections.abc import Callable

import av
import numpy as np
from av.video.stream import VideoStream

from .clips import Box, Size
from .filters import FilterChain
from .hdr import HDR_TRANSFERS, tone_map

MATRICES = {1: "bt709", 4: "fcc", 5: "bt601", 6: "bt601", 7: "smpte240m", 9: "bt2020", 10: "bt2020"}  # by H.273 code
# Where colour samples lie is always stated, as the scaler's own assumption changed with FFmpeg 9.
CENTRED_CHROMA = ("mjpeg", "mpeg1video", "theora")
ROUGH_SAMPLES = 3  # a rough frame averages this many samples, across and down, for each of its pixels


def displayed_size(stream: VideoStream, frame: av.VideoFrame) -> Size:
    aspect = stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio or 1
    width = max(1, round(frame.width * aspect)) if 1 / 8 <= aspect <= 8 else frame.width
    return (frame.height, width) if _orientation(frame)[0] else (width, frame.height)


def converter(
    stream: VideoStream, first: av.VideoFrame, size: Size, crop: Box, shown: Size, rough: bool
) -> Callable[[av.VideoFrame], np.ndarray]:
    """A function from frames like `first`, displayed at `shown`, to RGB arrays of `size` cut from within `crop`."""
    (width, height), (left, top, right, bottom) = size, crop
    scale = max(width / (right - left), height / (bottom - top))
    scaled = max(width, round(shown[0] * scale)), max(height, round(shown[1] * scale))
    x = min(max(0, round(((left + right) * scale - width) / 2)), scaled[0] - width)
    y = min(max(0, round(((top + bottom) * scale - height) / 2)), scaled[1] - height)

    transposed, step_x, step_y = _orientation(first)
    transfer = stream.codec_context.color_trc
    hdr = transfer in HDR_TRANSFERS
    siting = "center" if stream.codec_context.name in CENTRED_CHROMA else "left"
    scaling = _scaling(first, *(scaled[::-1] if transposed else scaled), rough, hdr, siting)
    to_rgb = FilterChain(first, [*scaling, "format=rgb48le" if hdr else "format=rgb24"])

    def convert(frame: av.VideoFrame) -> np.ndarray:
        pixels = to_rgb.convert(frame).to_ndarray()
        pixels = (pixels.swapaxes(0, 1) if transposed else pixels)[::step_y, ::step_x][y : y + height, x : x + width]
        return tone_map(pixels, transfer) if hdr else pixels.copy()

    return convert


def _scaling(frame: av.VideoFrame, width: int, height: int, rough: bool, hdr: bool, siting: str) -> list[str]:
    untagged = "bt2020" if hdr else "bt709" if frame.width >= 1280 or frame.height > 576 else "bt601"  # as players do
    matrix = MATRICES.get(frame.colorspace, untagged)
    averaged = rough and frame.width >= 2 * width  # FFmpeg 7's `area` shifts what it enlarges, as it would the colour
    flags = f"{'area' if averaged else 'bicubic+accurate_rnd'}+full_chroma_int"
    colour = f"in_color_matrix={matrix}:in_chroma_loc={siting}"
    to_rgb = f"scale={width}:{height}:{colour}:flags={flags}:threads={1 if rough else 0}"
    if rough and frame.width > 2 * ROUGH_SAMPLES * width:
        return [f"scale={ROUGH_SAMPLES * width}:{ROUGH_SAMPLES * height}:flags=neighbor:threads=1", to_rgb]
    return [to_rgb]


def _orientation(frame: av.VideoFrame) -> tuple[bool, int, int]:
    """The display matrix as: whether to swap the axes, and then the direction of each."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
    transposed = abs(b) > abs(a)
    across, down = (c, b) if transposed else (a, d)
    return transposed, -1 if across < 0 else 1, -1 if down < 0 else 1
