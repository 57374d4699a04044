"""H.264 and VP9, converted to and tagged as BT.709 so that every player shows the same colours."""

from collections.abc import Iterator
from fractions import Fraction
from itertools import chain
from pathlib import Path

import av
import numpy as np
from av.video.stream import VideoStream

from .filters import FilterChain

CODECS = {
    # With AVX-512, x264's rate control reads uninitialised memory, so that the same frames gave different pictures.
    ".mp4": ("libx264", {"crf": "16", "preset": "fast", "x264-params": "cpu-independent=1"}),
    ".webm": ("libvpx-vp9", {"crf": "18", "b": "0", "cpu-used": "4", "row-mt": "1"}),
}
CONTAINER_OPTIONS = {
    ".mp4": {"movflags": "+faststart"},
    # No random ids, and no checksums, which would break when the seal in the comment is filled in.
    ".webm": {"fflags": "+bitexact", "write_crc32": "0"},
}
BT709_TAGS = {"colorspace": "bt709", "color_primaries": "bt709", "color_trc": "bt709", "color_range": "tv"}
# Players take each colour sample to lie on the left pixel of its pair. FFmpeg's scaler would put it between the two.
TO_BT709 = "scale=out_color_matrix=bt709:out_range=tv:out_chroma_loc=left:flags=bicubic+accurate_rnd+full_chroma_inp"


def encode(path: Path, frames: Iterator[np.ndarray], fps: float, comment: str) -> None:
    suffix = path.suffix.lower()
    codec, options = CODECS[suffix]
    rate = Fraction(fps).limit_denominator(1001)
    pictures = (av.VideoFrame.from_ndarray(_even_sides(frame), format="rgb24") for frame in frames)
    first = next(pictures)
    to_yuv = FilterChain(first, [TO_BT709, "format=yuv420p"])
    with av.open(str(path.absolute()), "w", container_options=CONTAINER_OPTIONS[suffix]) as container:
        container.metadata["comment"] = comment
        stream = container.add_stream(codec, rate, options | BT709_TAGS)
        assert isinstance(stream, VideoStream)
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = first.width, first.height, "yuv420p"
        for number, picture in enumerate(chain([first], pictures)):
            converted = to_yuv.convert(picture)
            converted.pts, converted.time_base = number, 1 / rate
            container.mux(stream.encode(converted))
        container.mux(stream.encode())


def _even_sides(frame: np.ndarray) -> np.ndarray:
    """Players need 4:2:0, which needs even sides. An odd one gains a copy of its last row or column."""
    return np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], mode="edge")
