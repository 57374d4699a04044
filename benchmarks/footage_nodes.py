"""The nodes that work on footage, in a running ComfyUI, each beside the command or function that does the same."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from magictime_core.diffusion.curves import EVEN
from magictime_core.video.clips import Clip
from magictime_core.video.read import read_frames
from magictime_core.video.reel import Reel
from magictime_core.video.score.measure import measure
from tests.harness.comfyui import NEWEST, Graph, Server, serve

from .measure import Row, time_calls, time_command
from .queueing import NO_COMFYUI, time_workflows
from .video import make_video


def extraction(video: Path, width: int = 512) -> tuple[Graph, list]:
    graph = Graph()
    choice = {"count": 16, "strategy": "window", "seed": 0, "stride": 1, "width": width}
    return graph, graph.add("MagicFrameExtractor", video=graph.add("LoadVideo", file=video.name), **choice)


def extractor_row(server: Server, size: tuple[int, int], frames: int) -> Row:
    video = make_video(server.input, size, frames)
    node = time_workflows(server, [extraction(video)[0]])
    command = time_command("extract", video, "--strategy", "window", "--chart", video.with_suffix(".png"))
    return Row(f"Extract from {frames} frames of {size[1]}p H.264", "node", node, "the command", command)


def clip_rows(server: Server, side: int) -> Iterator[Row]:
    """ComfyUI keeps the extractor's frames from the first run, so that the later ones time one node each."""
    video = make_video(server.input, (side, side), 30)
    frames, (graph, clip) = read_frames(Clip(video), range(16)), extraction(video, side)
    server.run(graph)
    graph.add("MagicScoreClips", **{"clips.clip0": clip}, frames_per_clip=0)
    work = f"16×{side}×{side}"
    yield Row(
        f"Score {work}", "node", time_workflows(server, [graph]), "the library", time_calls(lambda: measure(frames))
    )
    stretched = graph.add("MagicVideoLength", 2, frames=clip, seconds=10, fps=24)[1]
    graph.add("PreviewAny", source=graph.add("GetImageSize", 3, image=stretched)[0])
    node, library = (
        time_workflows(server, [graph]),
        time_calls(lambda: list(Reel(frames, (side, side)).film(EVEN.film(240))), runs=0),
    )
    yield Row(f"Stretch {work} to ten seconds", "node", node, "the library", library)


def rows(quick: bool) -> Iterator[Row]:
    if not (NEWEST / "main.py").is_file():
        yield Row("the footage nodes", "node", note=NO_COMFYUI)
        return
    with tempfile.TemporaryDirectory() as folder, serve(NEWEST, Path(folder), ["--cpu"]) as server:
        for side in [96] if quick else [96, 512]:
            yield from clip_rows(server, side)
        for size, frames in [((1920, 1080), 90)] if quick else [((1920, 1080), 1500), ((3840, 2160), 300)]:
            yield extractor_row(server, size, frames)
    yield Row("Captioning", "node", note="its time is that of the caption model or server")
