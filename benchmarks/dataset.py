"""`magictime dataset build`: beside bare decoding on all cores, and at ten times the number of clips."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from magictime_core.dataset.manifest import list_clips
from magictime_core.video.write import write_video

from .measure import Row, Timing, time_command, time_process
from .video import make_video

DECODE_FOLDER = """
import os, pathlib, sys, av, concurrent.futures
def decode(path):
    with av.open(path) as container:
        container.streams.video[0].codec_context.thread_type = "AUTO"
        for frame in container.decode(video=0): pass
list(concurrent.futures.ThreadPoolExecutor(os.cpu_count()).map(decode, pathlib.Path(sys.argv[1]).iterdir()))
"""
SHOTS_PER_VIDEO = 10


def rows(quick: bool) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for size, frames in [((1920, 1080), 60)] if quick else [((1920, 1080), 600), ((3840, 2160), 150)]:
            source = folder / f"{size[1]}p"
            source.mkdir()
            video = make_video(folder, size, frames)
            for copy in "ab":
                shutil.copy(video, source / f"{copy}.mp4")
            bare = time_process([sys.executable, "-c", DECODE_FOLDER, source])
            work = f"Build a dataset from 2 × {frames} frames of {size[1]}p H.264"
            yield Row(work, "command", time_build(source), "bare decoding", bare)
        for clips in [20] if quick else [100, 1000]:
            source = make_pile(folder / str(clips), clips)
            first = time_build(source)
            built = len(list_clips(Path(f"{source}-set")).clips)
            yield Row(f"Build a dataset of {built:,} tiny clips", "command", first)
            yield Row(f"Build those {built:,} clips again", "command", time_build(source))


def time_build(source: Path) -> Timing:
    return time_command("dataset", "build", source, "--out", f"{source}-set", "--captions", "titles")


def make_pile(folder: Path, clips: int) -> Path:
    """Videos of ten shots, each a slow pan over a pattern of its own."""
    rng = np.random.default_rng(0)
    for number in range(clips // SHOTS_PER_VIDEO):
        patterns = rng.integers(40, 220, (SHOTS_PER_VIDEO, 12, 20, 3), np.uint8)
        scenes = (np.asarray(Image.fromarray(pattern).resize((80, 48))) for pattern in patterns)
        write_video(folder / f"{number}.mp4", (scene[:, x // 4 :][:, :64] for scene in scenes for x in range(16)), 8)
    return folder
