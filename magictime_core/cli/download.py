"""`magictime download`: fetch published files ahead of their first use."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from ..errors import MagicTimeError
from .output import print_json, results


def download(
    what: Annotated[
        Literal["release", "sd15", "chronomagic"],
        typer.Argument(help="The authors' weights, plain SD1.5 to train on, or the authors' dataset."),
    ] = "release",
    style: Annotated[str | None, typer.Option(help="RealisticVision (the default), ToonYou or RcnzCartoon.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="Where to save. Other commands find weights there if MAGICTIME_MODELS names it.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Download the release. A stopped download resumes, and files that you already have are reused."""
    paths = download_dataset(out, style) if what == "chronomagic" else download_model(what, out, style)
    if as_json:
        print_json({name: str(path) for name, path in paths.items()})
    else:
        results.print("\n".join(f"{name}: {path}" for name, path in paths.items()))


def download_model(model: str, out: Path | None, style: str | None) -> dict[str, Path]:
    from ..weights.kinds import FileKind
    from ..weights.models import locate
    from ..weights.recognise import open_as

    files = locate(model, style, folder=out)
    paths: dict[FileKind, Path] = {"checkpoint": files.checkpoint, "motion_module": files.motion_module}
    paths.update(files.adapters.items())
    # Opening them catches a reused file that is truncated, or is something else under the right name.
    return {kind: open_as(path, kind).path for kind, path in paths.items()}


def download_dataset(out: Path | None, style: str | None) -> dict[str, Path]:
    if out is None or style:
        raise MagicTimeError("The dataset needs a folder and has no style: magictime download chronomagic --out DIR")
    from ..dataset.chronomagic import fetch

    return {"dataset": fetch(out)}
