"""`magictime generate`."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import typer

from ..errors import MagicTimeError
from ..pipeline.options import OPTIONS, divided
from ..pipeline.prompt_lists import Prompt, file_names, read_prompts
from ..video.clips import WRITTEN_SUFFIXES
from .output import bars, print_json, results

Command = Callable[..., None]


def option(panel: str, text: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=False, **limits)


def with_options(
    names: Iterable[str], panel: str | None = None, helps: Mapping[str, str] = {}
) -> Callable[[Command], Command]:
    """Give a command some of the options of generating, in its `**options`. Those that are not typed arrive as None."""

    def parameter(name: str) -> inspect.Parameter:
        facts = OPTIONS[name].metadata
        text, metavar = helps.get(name, facts["help"]), None
        if name in ("solver", "precision"):  # a column as wide as their choices would cut the options' names short
            text, metavar = f"One of {', '.join(get_args(facts['type']))}. {text}", "<name>"
        declared = option(panel or facts["group"], text, *filter(None, [facts["flags"]]), metavar=metavar)
        annotation = Annotated[facts["type"] | None, declared]  # type: ignore[valid-type]
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)

    def decorate(command: Any) -> Command:
        own = [each for each in inspect.signature(command).parameters.values() if each.kind != each.VAR_KEYWORD]
        command.__signature__ = inspect.Signature([*own, *map(parameter, names)])
        command.__annotations__ = {name: each.annotation for name, each in command.__signature__.parameters.items()}
        return command

    return decorate


def typed(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value not in (None, [])}


@with_options(OPTIONS)
def generate(
    prompt: Annotated[
        str | None, typer.Argument(help="What changes: 'a flower blooms', or 'a flower: a bud -> in bloom'.")
    ] = None,
    prompts: Annotated[Path | None, typer.Option(help="A .txt, .csv or .json file of prompts.")] = None,
    source: Annotated[
        Path | None, typer.Option("--from", help="A clip to make again. Other options override its record.")
    ] = None,
    out: Annotated[
        Path, typer.Option(help="An .mp4, .mov (ProRes), .webm or .gif; or a folder, for PNG frames or --prompts.")
    ] = ...,  # type: ignore[assignment]
    file_format: Annotated[
        Literal["mp4", "mov", "webm", "gif", "png"] | None,
        typer.Option("--format", help="With --prompts, each clip's format. Default: mp4."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace our own unedited clips at --out.")] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Keep the clips of an interrupted run.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print each clip's path and record as JSON.")] = False,
    **options: Any,
) -> None:
    """Turn a prompt, or a file of prompts, into time-lapses."""
    from ..pipeline.records import options_of, report_differences
    from ..util.ownership import require_apart

    given = typed(options)
    shared = (options_of(source, given) if source else {}) | given
    entries = destinations(
        shared.get("prompt") if prompt is None and not prompts else prompt, prompts, out, file_format
    )
    require_apart(entries, [source, prompts])

    from ..pipeline.batch import Job, generate_all

    jobs = [
        Job(path, *divided({**shared, **entry.options, "prompt": entry.text}), entry.where)
        for path, entry in entries.items()
    ]
    changed = {*given, *next(iter(entries.values())).options, *(["prompt"] if prompt or prompts else [])}
    preview = partial(report_differences, source, given=changed) if source else None
    with bars() as progress:
        made = generate_all(jobs, progress, overwrite, resume, preview)
    if as_json:
        print_json({"clips": made})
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
    if out.suffix.lower() in WRITTEN_SUFFIXES:
        raise MagicTimeError(f"With --prompts, --out is a folder. Give --out {out.stem} --format {out.suffix[1:]}.")
    return {out / f"{name}{suffix}": job for name, job in file_names(read_prompts(prompts)).items()}
