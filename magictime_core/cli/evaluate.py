"""`magictime evaluate`."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import MagicTimeError
from ..pipeline.options import OPTIONS
from ..pipeline.prompt_lists import read_prompts
from .generate import destinations, option, typed, with_options
from .output import bars, print_json, print_table, results, track

MAX_LISTED = 50  # clips in a printed table; --json has them all
RUNS = 3
METRICS, GENERATING = "The paper's metrics", "Generating the clips"

log = logging.getLogger(__name__)


@with_options([name for name in OPTIONS if name != "device"])
def evaluate(
    videos: Annotated[list[Path] | None, typer.Argument(help="Clips, a folder, or several folders to compare.")] = None,
    reference: Annotated[Path | None, typer.Option(help="A folder of real clips. Adds FID and FVD.")] = None,
    prompts: Annotated[Path | None, typer.Option(help="A .txt, .csv or .json file of prompts. Adds CLIPSIM.")] = None,
    page: Annotated[Path | None, typer.Option(help="Write an .html page with the clips side by side.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the page and generated clips.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
    metrics: Annotated[str | None, option(METRICS, "Only these, such as fid,fvd,clipsim; or none.")] = None,
    image_network: Annotated[str | None, option(METRICS, "A transformers model in place of FID's Inception.")] = None,
    video_network: Annotated[Path | None, option(METRICS, "An I3D state dict in place of FVD's.")] = None,
    text_network: Annotated[str | None, option(METRICS, "A CLIP model in place of CLIPSIM's ViT-B/32.")] = None,
    cache: Annotated[Path | None, option(METRICS, "Where features are kept. Default: in torch's cache.")] = None,
    device: Annotated[str | None, option(METRICS, "Such as cpu or cuda:1. Default: the fastest.")] = None,
    out: Annotated[Path | None, option(GENERATING, "Generate --prompts here, with each method to compare.")] = None,
    runs: Annotated[int, option(GENERATING, f"Clips for each prompt. Default: {RUNS}.", min=1, max=99)] = RUNS,
    resume: Annotated[bool, option(GENERATING, "Keep the clips of an interrupted run.", "--resume")] = False,
    **options: Any,
) -> None:
    """Score how clearly clips transform, and measure the paper's FID, FVD and CLIPSIM."""
    from ..evaluation import comparison
    from ..evaluation.outputs import check_output
    from ..evaluation.plan import plan_metrics
    from ..evaluation.scores import score_changes
    from ..evaluation.sets import find_sets, warn_of_unused

    if bool(videos) == bool(out) or (out and not prompts):
        raise MagicTimeError("Name the clips to score, or give --prompts and --out to generate them.")
    if videos and (typed(options) or resume or runs != RUNS):
        raise MagicTimeError("A model and its settings are for generating: give --prompts and --out, and no clips.")
    if page:
        check_output(page, (".html", ".htm"), overwrite, [*(videos or []), reference, prompts])
    plan = plan_metrics(metrics, bool(reference), bool(prompts), image_network, video_network, text_network)
    measured = {each.metric for each in plan}
    for given, needed, reason in [
        (overwrite, page or out, "--overwrite has no effect without --page or --out."),
        (reference, measured & {"FID", "FVD"}, "--reference adds no figure, as --metrics leaves out FID and FVD."),
        (prompts, page or out or "CLIPSIM" in measured, "--prompts has no effect without CLIPSIM, --page or --out."),
        (cache, plan, "--cache has no effect: only FID, FVD and CLIPSIM keep features."),
        (device, plan or out, "--device has no effect: only generating, FID, FVD and CLIPSIM run a network."),
    ]:
        if given and not needed:
            log.warning(reason)
    real = find_sets([reference] if reference else [])
    if len(real) > 1:
        raise MagicTimeError(f"{reference} holds generated clips. --reference takes a folder of real ones.")
    if out and reference and out.resolve().is_relative_to(reference.resolve()):
        raise MagicTimeError(
            f"{out} is within --reference, so its clips would pass for real ones. Choose another --out."
        )
    if out:
        from ..evaluation.runs import generate_sets

        texts = [replace(job, name=path.stem) for path, job in destinations(None, prompts, out, "mp4").items()]
        with bars() as progress:
            chosen = typed(options | {"device": device})
            sets = generate_sets(texts, out, chosen, progress, runs=runs, overwrite=overwrite, resume=resume)
    else:
        texts, sets = read_prompts(prompts) if prompts else [], find_sets(videos or [])
        warn_of_unused(texts, sets)

    report = score_changes(sets, real[0] if real else None, track)
    if plan:
        from ..evaluation.metrics import add_metrics

        add_metrics(report, plan, texts, device, cache, track)
    if page:
        comparison.write_comparison(page, report, texts)
    if as_json:
        print_json(report.document())
        return
    if len(sets) == 1 and 1 < len(report.sets[0].clips) <= MAX_LISTED:
        print_table(comparison.clip_table(report.sets[0]))
    print_table(comparison.summary_table(report))
    for note in comparison.notes(report):
        results.print(note)
