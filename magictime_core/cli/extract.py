"""`magictime extract`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from ..util.ownership import require_apart
from .output import print_json, results, track
from .unused import warn_of_unused

FRAME_RATE = 8  # the model's, for chosen frames saved as a video


def extract(
    context: typer.Context,
    video: Annotated[Path, typer.Argument(help="A video, a folder of photos, or a camera's card.")],
    count: Annotated[int, typer.Option(help="How many frames to choose.")] = 16,
    strategy: Annotated[
        Literal["auto", "change", "uniform", "window"],
        typer.Option(help="change: usable frames at equal steps of change. auto: that, or with many cuts a window."),
    ] = "auto",
    clean: Annotated[bool, typer.Option(help="Level the light and undo bumps and shake, for change.")] = True,
    out: Annotated[Path | None, typer.Option(help="A folder for the frames as PNG, or a video file.")] = None,
    chart: Annotated[Path | None, typer.Option(help="A .png file that shows why these frames were chosen.")] = None,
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
    """Find the change in a recording and choose its frames, as the trainer does."""
    from ..video import extract as extractor
    from ..video.analysis import Samples, read_clean, stream_clean
    from ..video.chart import THUMBNAIL, check_chart, draw_chart, shown_frames, write_chart
    from ..video.choice import check_count
    from ..video.read import probe, size_within
    from ..video.recordings import recording_in
    from ..video.write import check_output, write_video

    check_count(count)
    finder = extractor.Cascade(cascade, difference, similarity, clip_model or extractor.CLIP_MODEL)
    clip = recording_in(video)
    info = probe(clip)
    require_apart([out, chart], [video, clip.path, *clip.files()])
    if out:
        check_output(out, overwrite)
    if chart:
        check_chart(chart, overwrite)

    samples = Samples(info.frames)
    scan = finder.scan(samples.watch(track(finder.frames(clip, samples.damaged), "Scanning", info.frames)))
    extraction = extractor.extract(info, scan, samples, count, strategy, seed, max_cuts, stride, clean)
    warn_of_unused(
        context,
        {
            "unless the strategy is window": extraction.strategy != "window" and "seed stride",
            "unless the strategy is change": extraction.strategy != "change" and "clean",
            f"with --strategy {strategy}": strategy != "auto" and "max_cuts",
            "without --cascade paper": cascade != "paper" and "clip_model",
            "without --out": not out and "reader",
            "without --out or --chart": not (out or chart) and "overwrite",
        },
    )
    if out:
        frames = stream_clean(clip, extraction.corrections, extraction.indices, reader=reader)
        write_video(out, frames, FRAME_RATE, {"source": video.name, "indices": extraction.indices})
    if chart:
        shown = read_clean(clip, extraction.corrections, shown_frames(extraction.indices), size_within(info, THUMBNAIL))
        write_chart(chart, draw_chart(extraction, shown, finder.threshold))
    if as_json:
        print_json(extraction.document())
    else:
        results.print(extraction.report())
