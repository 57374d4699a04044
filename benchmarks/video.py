"""Scanning and extraction, beside bare decoding on all cores and beside PySceneDetect. Each is a whole process."""

import sys
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import av
import numpy as np
from PIL import Image

from magictime_core.video.clips import Size
from magictime_core.video.write import write_video

from .measure import Row, time_command, time_process

SHOT = 30  # frames
DECODE = """
import sys, av
container = av.open(sys.argv[1])
container.streams.video[0].codec_context.thread_type = "AUTO"
for frame in container.decode(video=0): pass
"""
SCENEDETECT = "import sys, scenedetect; scenedetect.detect(sys.argv[1], scenedetect.ContentDetector())"


def rows(quick: bool) -> Iterator[Row]:
    jobs = [((1920, 1080), 90)] if quick else [((1920, 1080), 150), ((1920, 1080), 1500), ((3840, 2160), 300)]
    with tempfile.TemporaryDirectory() as folder:
        for size, frames in jobs:
            path, work = make_video(Path(folder), size, frames), f"{frames} frames of {size[1]}p H.264"
            scan, bare = (
                time_command("extract", path, "--no-clean", "--json", runs=2),
                time_process([sys.executable, "-c", DECODE, path], 2),
            )
            yield Row(f"Scan {work}", "command", scan, "bare decoding", bare)
            if find_spec("scenedetect"):
                peer = time_process([sys.executable, "-c", SCENEDETECT, path])
                yield Row(f"Scan {work}", "command", scan, "PySceneDetect", peer)
            else:
                yield Row(f"Scan {work}", "command", peer_name="PySceneDetect", note="scenedetect is not installed")
            saved = time_command("extract", path, "--no-clean", "--out", path.with_suffix(""))
            yield Row(f"Scan {work} and save 16 as PNG", "command", saved, "bare decoding", bare)


def make_video(folder: Path, size: Size, frames: int) -> Path:
    """One encoded pan, repeated without encoding it again."""
    width, height = size
    once, path = folder / f"shot-{height}.mp4", folder / f"{height}-{frames}.mp4"
    if not once.exists():
        rng = np.random.default_rng(0)
        layers = (Image.fromarray(rng.integers(0, 256, (9 * n, 32 * n, 3), np.uint8)) for n in (1, 4, 16))
        wide = sum(np.asarray(layer.resize((2 * width, height))) // 3 for layer in layers)
        write_video(once, (wide[:, step * width // 200 :][:, :width] for step in range(SHOT)), 30)
    with av.open(str(path), "w") as output:
        for repeat in range(frames // SHOT):
            with av.open(str(once)) as source:
                stream = output.streams[0] if repeat else output.add_stream_from_template(source.streams[0])
                shift = repeat * source.streams[0].duration
                for packet in source.demux():
                    if packet.size:
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        output.mux(packet)
    return path
