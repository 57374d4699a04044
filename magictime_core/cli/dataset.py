"""`magictime dataset build` and `magictime dataset report`."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

from ..errors import MagicTimeError
from .output import print_json, results, track
from .unused import warn_of_unused

if TYPE_CHECKING:
    from ..dataset.build import Summary
    from ..dataset.captioners import Captioner

CURATE, SPLIT, CAPTION = "Curating", "Splitting", "Captioning"

log = logging.getLogger(__name__)
app = typer.Typer(no_args_is_help=True, help="Turn raw videos into a captioned dataset, and look at it.")

Workers = Annotated[int | None, Option(min=1, max=256, help="Videos to work on at once. One for each core if unset.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]


def option(help: str, panel: str, **limits: Any) -> Any:
    return Option(help=help, rich_help_panel=panel, **limits)


@app.command()
def build(
    context: typer.Context,
    source: Annotated[Path, Argument(help="A folder of videos and photo sequences, or one video.")],
    out: Annotated[Path, Option(help="The dataset's folder. Building again brings it up to date.")],
    metadata: Annotated[Path | None, option("A table of captions, or of titles, hashtags and views.", CURATE)] = None,
    curate: Annotated[bool, option("Apply the paper's filters to published videos.", CURATE)] = True,
    min_title: Annotated[int, option("Fewest characters in a title.", CURATE, min=0)] = 10,
    min_views: Annotated[int, option("Fewest views.", CURATE, min=0)] = 100,
    min_hashtags: Annotated[int, option("Fewest hashtags.", CURATE, min=0)] = 1,
    irrelevant: Annotated[str, option("Hashtags that reject a video.", CURATE)] = "youtube,video,shorts",
    cascade: Annotated[Literal["default", "paper"], option("How cuts are found.", SPLIT)] = "default",
    min_frames: Annotated[int, option("Fewest frames in a shot.", SPLIT, min=2)] = 16,
    captions: Annotated[
        Literal["model", "titles"], option("`titles` needs no model, and lets you type your own.", CAPTION)
    ] = "model",
    model: Annotated[str, option("The server's model, or a local one. Qwen3-VL-4B if unset.", CAPTION)] = "",
    server: Annotated[str, option("An OpenAI-compatible address, as Ollama's or OpenAI's.", CAPTION)] = "",
    prompts: Annotated[Path | None, option("Your own file of prompts, or `plain` for a small model.", CAPTION)] = None,
    keyframes: Annotated[int, option("Frames that the model sees of each shot.", CAPTION, min=2, max=32)] = 8,
    max_tokens: Annotated[int, option("The longest answer.", CAPTION, min=1)] = 2048,
    concurrency: Annotated[int, option("Requests to the server at once.", CAPTION, min=1, max=256)] = 8,
    timeout: Annotated[float, option("Seconds to wait for the server's answer.", CAPTION, min=0.1)] = 300,
    keep_ordinary: Annotated[bool, Option("--keep-ordinary", help="Keep shots judged not to be time-lapses.")] = False,
    export: Annotated[bool, Option("--export", help="Also write each clip as video/ID.mp4 with ID.txt.")] = False,
    export_size: Annotated[int, Option(min=16, help="The longest side of exported clips.")] = 1280,
    retry_failed: Annotated[bool, Option("--retry-failed", help="Retry bad answers and unreadable files.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only split, and count the requests to come.")] = False,
    workers: Workers = None,
    json: Json = False,
) -> None:
    """Curate, split and caption videos, into a dataset that the trainer reads as it is."""
    from ..dataset.build import Options, build
    from ..dataset.curate import Filters, split_hashtags
    from ..dataset.fusion import PLAIN_PROMPTS_FILE, PROMPTS_FILE, read_caption_prompts
    from ..dataset.pool import worker_pool
    from ..dataset.survey import Rules
    from ..video.extract import Cascade

    if captions == "titles" and (model or server or prompts):
        raise MagicTimeError("--captions titles uses no model. Leave out --model, --server and --prompts.")
    _warn_of_idle_options(context)
    filters = Filters(min_title, min_views, min_hashtags, split_hashtags(irrelevant)) if curate else None
    options = Options(
        Rules(metadata, filters, Cascade(cascade), min_frames, retry_failed),
        _captioner(server, model, max_tokens, timeout, concurrency) if captions == "model" else None,
        read_caption_prompts(PLAIN_PROMPTS_FILE if prompts == Path("plain") else prompts or PROMPTS_FILE),
        keyframes,
        keep_ordinary,
        export_size if export else None,
        dry_run,
    )
    if options.captioner and not options.prompts.uses_hints:
        log.info("These prompts have no $title or $hashtags, so the model gets no hints.")
    with worker_pool(workers, track) as pool:
        summary = build(source, out, options, pool)
    if pool.rank:
        return
    if not (summary.clips or dry_run):
        raise MagicTimeError(f"No clip is left ({_reasons(summary)}). {out / 'rejected.csv'} has each reason in full.")
    if json:
        print_json(asdict(summary))
        return
    results.print(f"Videos: {summary.videos:,}\nClips: {summary.clips:,}\nRejected: {_reasons(summary) or 'none'}")
    if summary.uncaptioned:
        results.print(f"Clips that need a caption: {summary.uncaptioned:,}")
        results.print(f"Type captions under `name` in {out / 'clips.csv'}, or train with --caption.")
    if dry_run:
        results.print(f"A build would send {summary.requests:,} requests with {summary.images:,} images.")
    else:
        results.print(f"See {out / 'report.html'}")


@app.command()
def report(
    dataset: Annotated[Path, Argument(help="A dataset, or any folder that the trainer reads.")],
    workers: Workers = None,
    json: Json = False,
) -> None:
    """Write report.html from the dataset as it stands, with your edits."""
    from ..dataset.pool import WorkerPool
    from ..dataset.report import write_report
    from ..util.threads import usable_cores

    page = write_report(dataset, WorkerPool(workers or usable_cores(), track))
    if json:
        print_json({"report": str(page)})
    else:
        results.print(f"See {page}")


def _warn_of_idle_options(context: typer.Context) -> None:
    given = context.params
    idle = {
        "with --no-curate": not given["curate"] and "min_title min_views min_hashtags irrelevant",
        "with --captions titles": given["captions"] == "titles" and "keyframes max_tokens keep_ordinary",
        "without --server": not given["server"] and "concurrency timeout",
        "without --export": not given["export"] and "export_size",
        "with --dry-run": given["dry_run"] and "export",
    }
    warn_of_unused(context, idle)


def _captioner(server: str, model: str, max_tokens: int, timeout: float, concurrency: int) -> "Captioner":
    from ..dataset.captioners import LOCAL_MODEL, LocalCaptioner, ServerCaptioner

    if server:
        return ServerCaptioner(server, model, max_tokens, timeout, concurrency)
    return LocalCaptioner(model or LOCAL_MODEL, max_tokens)


def _reasons(summary: "Summary") -> str:
    return ", ".join(f"{reason}: {count:,}" for reason, count in summary.rejected.items())
