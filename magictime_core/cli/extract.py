"""`magictime extract`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from ..errors import MagicTimeError
from ..files import atomic, require_free
from .output import print_json, results, track

FRAME_RATE = 8  # the model's, for chosen frames saved as a video


def extract(
    video: Annotated[Path, typer.Argument(help="A video file, or a folder of numbered photos.")],
    count: Annotated[int, typer.Option(help="How many frames to choose.")] = 16,
    strategy: Annotated[
        Literal["auto", "uniform", "window"], typer.Option(help="auto: uniform, unless the clip has too many cuts.")
    ] = "auto",
    out: Annotated[Path | None, typer.Option(help="A folder for the frames as PNG, or an .mp4, .webm or .gif.")] = None,
    chart: Annotated[Path | None, typer.Option(help="A .png file for the scores, cuts and chosen frames.")] = None,
    seed: Annotated[int, typer.Option(help="Places the window.", min=0)] = 0,
    stride: Annotated[int, typer.Option(help="The step between a window's frames.", min=1)] = 4,
    max_cuts: Annotated[int, typer.Option(help="With more cuts than this, auto takes a window.", min=0)] = 3,
    cascade: Annotated[Literal["default", "paper"], typer.Option(help="paper downloads CLIP.")] = "default",
    difference: Annotated[
        float | None, typer.Option(help="The pixel difference that proposes a cut. Default: 4, or 40 for paper.")
    ] = None,
    similarity: Annotated[float, typer.Option(help="A proposal is a cut if the frames are less alike.")] = 0.5,
    clip_model: Annotated[str | None, typer.Option(help="The paper cascade's model: a hub name or a folder.")] = None,
    reader: Annotated[Literal["pyav", "decord"], typer.Option(help="What decodes the frames for --out.")] = "pyav",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier --out or --chart.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Find a clip's cuts and choose its frames, as the trainer does."""
    from PIL import Image

    from ..video import extract as extractor
    from ..video.chart import draw_chart
    from ..video.choice import check_count
    from ..video.clips import Clip
    from ..video.read import probe, read_frames, size_within, stream_frames
    from ..video.write import check_output, write_video

    check_count(count)
    finder = extractor.Cascade(cascade, difference, similarity, clip_model or extractor.CLIP_MODEL)
    if out:
        if out.resolve() == video.resolve():
            raise MagicTimeError(f"{out} is the clip being read. Choose another --out.")
        check_output(out, overwrite)
    if chart:
        if chart.suffix.lower() != ".png":
            raise MagicTimeError(f"Cannot write {chart}: the chart's name must end in .png.")
        require_free(chart, overwrite)

    clip = Clip(video)
    info = probe(clip)
    scan = finder.scan(track(finder.frames(clip), "Scanning", info.frames))
    extraction = extractor.extract(info, scan, count, strategy, seed, max_cuts, stride)
    if out:
        frames = stream_frames(clip, indices=extraction.indices, reader=reader)
        write_video(out, frames, FRAME_RATE, {"source": video.name, "indices": extraction.indices})
    if chart:
        picture = draw_chart(
            extraction, read_frames(clip, extraction.indices, size_within(info, 160)), finder.threshold
        )
        with atomic(chart) as scratch:
            Image.fromarray(picture).save(scratch)
    if as_json:
        print_json(extraction.document())
    else:
        results.print(extraction.report())
