"""`magictime generate`."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ..errors import MagicTimeError
from ..prompt_lists import Prompt, file_names, read_prompts
from ..prompts import TagChoice, checked
from .output import print_json, results

MAX_TRIES = 1000


def option(panel: str, text: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=False, **limits)


def generate(
    prompt: Annotated[
        str | None, typer.Argument(help="What changes: 'a flower blooms', or 'a flower: a bud -> in bloom'.")
    ] = None,
    prompts: Annotated[Path | None, typer.Option(help="A .txt, .csv or .json file of prompts.")] = None,
    out: Annotated[
        Path, typer.Option(help="An .mp4, .webm or .gif, or a folder for PNG frames. With --prompts, a folder.")
    ] = ...,  # type: ignore[assignment]
    file_format: Annotated[
        Literal["mp4", "webm", "gif", "png"] | None,
        typer.Option("--format", help="With --prompts, each clip's format. Default: mp4."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace what is at --out.")] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Keep the clips of an interrupted run.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print each clip's path and settings as JSON.")] = False,
    model: Annotated[str | None, option("Model", "release (the default), mini, another name, or a folder.")] = None,
    style: Annotated[str | None, option("Model", "RealisticVision (the default), ToonYou or RcnzCartoon.")] = None,
    checkpoint: Annotated[Path | None, option("Model", "Your own SD1.5 checkpoint.")] = None,
    adapters: Annotated[Path | None, option("Model", "A folder of adapters, as the trainer writes it.")] = None,
    spatial_strength: Annotated[float, option("Model", "Adapter S: 1 as trained, 0 for none.")] = 1.0,
    temporal_strength: Annotated[float, option("Model", "Adapter T: 1 as trained, 0 for none.")] = 1.0,
    text_strength: Annotated[float, option("Model", "The text adapter: 1 as trained, 0 for none.")] = 1.0,
    negative: Annotated[str | None, option("Sampling", "What to steer away from. Default: the model's.")] = None,
    tags: Annotated[
        TagChoice, option("Sampling", "Put the time-lapse tags first. auto follows the adapters.")
    ] = "auto",
    official: Annotated[bool, option("Sampling", "Cut prompts at 75 tokens, as the authors do.", "--official")] = False,
    seed: Annotated[int, option("Sampling", "One seed gives one clip. Default: 0.")] = 0,
    steps: Annotated[int | None, option("Sampling", "Default: the model's, 25 for the release.")] = None,
    cfg: Annotated[float | None, option("Sampling", "Guidance. Default: the model's, 8 for the release.")] = None,
    frames: Annotated[int | None, option("Sampling", "Frames to generate. Default: the model's, 16.")] = None,
    size: Annotated[str | None, option("Sampling", "WIDTHxHEIGHT. Default: the model's, 512x512.")] = None,
    best_of: Annotated[int, option("Sampling", "Try this many seeds; keep the best.", min=1, max=MAX_TRIES)] = 1,
    preset: Annotated[
        Literal["standard", "draft"], option("Sampling", "draft does about a third of the work, to try a prompt.")
    ] = "standard",
    start_image: Annotated[Path | None, option("Directing", "A picture to start on.")] = None,
    end_image: Annotated[Path | None, option("Directing", "A picture to end on.")] = None,
    then: Annotated[list[str] | None, option("Directing", "The prompt of a further chapter. Repeatable.")] = None,
    restyle: Annotated[Path | None, option("Directing", "A real time-lapse to redraw.")] = None,
    restyle_strength: Annotated[
        float | None, option("Directing", "Near 0 keeps it, 1 ignores it. Default: 0.4.")
    ] = None,
    seconds: Annotated[float | None, option("Directing", "Interpolate the video to this length.")] = None,
    fps: Annotated[float | None, option("Directing", "Frames a second. Default: 8, or 24 with --seconds.")] = None,
    motion_module: Annotated[Path | None, option("Rarely needed", "Your own AnimateDiff motion module.")] = None,
    motion_has_temporal: Annotated[
        bool | None,
        option("Rarely needed", "Whether it already contains T.", "--motion-has-temporal/--motion-lacks-temporal"),
    ] = None,
    spatial_scale: Annotated[float | None, option("Rarely needed", "Alpha / rank, if the file does not say.")] = None,
    temporal_scale: Annotated[float | None, option("Rarely needed", "Likewise.")] = None,
    text_scale: Annotated[float | None, option("Rarely needed", "Likewise.")] = None,
    device: Annotated[str | None, option("Rarely needed", "Such as cpu or cuda:1. Default: the fastest.")] = None,
    precision: Annotated[
        Literal["float16", "bfloat16", "float32"] | None, option("Rarely needed", "Default: half on CUDA.")
    ] = None,
) -> None:
    """Turn a prompt, or a file of prompts, into time-lapses."""
    from ..video.write import check_output
    from .direction import Direction

    jobs = destinations(prompt, prompts, out, file_format)
    width, height = parse_size(size) if size else (None, None)
    direction = Direction(start_image, end_image, then or [], restyle, restyle_strength, seconds, fps)
    for path in jobs:
        check_output(path, overwrite or resume, direction.fps)

    import torch

    from ..generation import ModelChoice, load_generator
    from .filming import film, unfinished

    for job in [*jobs.values(), *(Prompt(text, where="--then") for text in direction.then)]:
        check_prompt(job, official)
    choice = ModelChoice(
        *(model, style, checkpoint, motion_module, motion_has_temporal, adapters),
        strengths={"spatial": spatial_strength, "temporal": temporal_strength, "text": text_strength},
        scales={"spatial": spatial_scale, "temporal": temporal_scale, "text": text_scale},
        device=device,
        dtype=getattr(torch, precision) if precision else None,
    )
    shape = {"frames": frames, "width": width, "height": height}
    shared = {"steps": steps, "cfg": cfg, "official": official, "preset": preset, **shape}
    generator = load_generator(choice, seed=seed, negative=negative, **shared)
    requests = {
        path: [
            generator.request(
                text, seed if job.seed is None else job.seed, tags, negative=job.negative or negative, **shared
            )
            for text in (job.text, *direction.then)
        ]
        for path, job in jobs.items()
    }
    if resume:
        requests = unfinished(generator, requests, direction, best_of)
    written = film(generator, requests, direction, best_of, overwrite) if requests else []
    if as_json:
        print_json({"clips": written})
    else:
        results.print(out)


def destinations(prompt: str | None, prompts: Path | None, out: Path, file_format: str | None) -> dict[Path, Prompt]:
    suffix = "" if file_format == "png" else f".{file_format or 'mp4'}"
    if prompt is not None and prompts is None:
        if file_format and out.suffix.lower() != suffix:
            raise MagicTimeError(f"The format of one clip follows its name. Give --out {out.stem}{suffix}.")
        return {out: Prompt(prompt)}
    if prompts is None or prompt is not None:
        raise MagicTimeError("Give either one prompt, in quotes, or a file of them after --prompts.")
    if out.suffix.lower() in (".mp4", ".webm", ".gif"):
        raise MagicTimeError(f"With --prompts, --out is a folder. Give --out {out.stem} --format {out.suffix[1:]}.")
    return {out / f"{name}{suffix}": job for name, job in file_names(read_prompts(prompts)).items()}


def check_prompt(job: Prompt, official: bool) -> None:
    """Find a mistake before any model is downloaded or loaded, and say where it is."""
    from ..stages import read_stages

    try:
        checked(job.negative or "")
        (checked if official else read_stages)(job.text)
    except MagicTimeError as error:
        raise MagicTimeError(f"{job.where}: {error}" if job.where else str(error)) from error


def parse_size(size: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,6})\s*(?:[x×*]\s*(\d{1,6})\s*)?", size, re.IGNORECASE)
    if not match:
        raise MagicTimeError(f"--size takes a width and a height, such as 512x768, not {size}.")
    return int(match[1]), int(match[2] or match[1])
