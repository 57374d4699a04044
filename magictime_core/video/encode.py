"""H.264, VP9 and ProRes, converted to and tagged as BT.709 so that every player shows the same colours."""

from collections.abc import Iterator
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import NamedTuple, get_args

import av
import numpy as np
from av.video.stream import VideoStream

from .clips import Quality
from .filters import FilterChain
from .pictures import even_sides


class Format(NamedTuple):
    codec: str
    pixels: str
    options: dict[str, str]
    qualities: tuple[str, str, str, str]  # the option that sets the quality, and its value for each `Quality`
    container: dict[str, str]


FORMATS = {
    # With AVX-512, x264's rate control reads uninitialised memory, so that the same frames gave different pictures.
    ".mp4": Format(
        "libx264",
        "yuv420p",
        {"preset": "fast", "x264-params": "cpu-independent=1"},
        ("crf", "24", "16", "8"),
        {"movflags": "+faststart"},
    ),
    # No random ids, and no checksums, which would break when the seal in the comment is filled in.
    ".webm": Format(
        "libvpx-vp9",
        "yuv420p",
        {"b": "0", "cpu-used": "4", "row-mt": "1"},
        ("crf", "32", "18", "8"),
        {"fflags": "+bitexact", "write_crc32": "0"},
    ),
    # ProRes 422 LT, 422 and 422 HQ. QuickTime's own comment holds only 64 KiB.
    ".mov": Format(
        "prores",
        "yuv422p10le",
        {"vendor": "apl0", "threads": "auto"},
        ("profile", "1", "2", "3"),
        {"movflags": "+faststart+use_metadata_tags+write_colr"},
    ),
}
BT709_TAGS = {"colorspace": "bt709", "color_primaries": "bt709", "color_trc": "bt709", "color_range": "tv"}
FRAME_TAGS = "setparams=colorspace=bt709:color_primaries=bt709:color_trc=bt709"  # ProRes has them in each frame
# Players take each colour sample to lie on the left pixel of its pair. FFmpeg's scaler would put it between the two.
TO_BT709 = "scale=out_color_matrix=bt709:out_range=tv:out_chroma_loc=left:flags=bicubic+accurate_rnd+full_chroma_inp"


def encode(path: Path, frames: Iterator[np.ndarray], fps: float, comment: str, quality: Quality = "standard") -> None:
    codec, pixels, options, (setting, *levels), container_options = FORMATS[path.suffix.lower()]
    options = options | {setting: levels[get_args(Quality).index(quality)]}
    rate = Fraction(fps).limit_denominator(1001)
    pictures = (av.VideoFrame.from_ndarray(even_sides(frame), format="rgb24") for frame in frames)
    first = next(pictures)
    to_yuv = FilterChain(first, [TO_BT709, f"format={pixels}", FRAME_TAGS])
    with av.open(str(path.absolute()), "w", container_options=container_options) as container:
        container.metadata["comment"] = comment
        stream = container.add_stream(codec, rate, options | BT709_TAGS)
        assert isinstance(stream, VideoStream)
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = first.width, first.height, pixels
        for number, picture in enumerate(chain([first], pictures)):
            converted = to_yuv.convert(picture)
            converted.pts, converted.time_base = number, 1 / rate
            container.mux(stream.encode(converted))
        container.mux(stream.encode())
