"""`magictime evaluate` for amplitude and coherence, beside decoding the same clips and nothing more."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from magictime_core.video.write import write_video

from .measure import Row, time_command, time_process

DECODE = """
import sys, av
from pathlib import Path
for path in Path(sys.argv[1]).iterdir():
    with av.open(path) as container:
        container.streams.video[0].codec_context.thread_type = "AUTO"
        for frame in container.decode(video=0):
            frame.to_ndarray(format="rgb24") if sys.argv[2] == "rgb" else None
"""
# Clips, frames, width, height, and whether the peer also turns the frames into RGB arrays.
QUICK = [(20, 16, 512, 512, True)]
FULL = [(1, 16, 512, 512, True), (400, 16, 512, 512, True), (8, 96, 1920, 1080, False), (4, 48, 3840, 2160, False)]


def rows(quick: bool) -> Iterator[Row]:
    for count, frames, width, height, rgb in QUICK if quick else FULL:
        with tempfile.TemporaryDirectory() as folder:
            write_video(Path(folder, "0.mp4"), panning(frames, width, height), fps=24)
            for copy in range(1, count):
                shutil.copy(Path(folder, "0.mp4"), Path(folder, f"{copy}.mp4"))
            yield Row(
                f"Score {count} x {frames} frames of {width}x{height}",
                "command",
                time_command("evaluate", folder, "--json"),
                "PyAV, decoding to RGB" if rgb else "PyAV, bare decoding",
                time_process([sys.executable, "-c", DECODE, folder, "rgb" if rgb else "bare"]),
            )


def panning(frames: int, width: int, height: int) -> Iterator[np.ndarray]:
    """Texture that slides past while it dissolves into another."""
    coarse = np.random.default_rng(0).integers(256, size=(2, height // 16, width // 16, 3), dtype=np.uint8)
    first, last = (Image.fromarray(each).resize((width + frames, height), Image.Resampling.BICUBIC) for each in coarse)
    for frame in range(frames):
        yield np.asarray(Image.blend(first, last, frame / frames))[:, frame : frame + width]
