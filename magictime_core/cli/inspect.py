"""`magictime inspect`: what a weight file is and where it belongs, or how a clip was made."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import MagicTimeError
from ..video.clips import WRITTEN_SUFFIXES
from .output import print_json, results


def inspect(
    file: Annotated[Path, typer.Argument(help="A weight file, a folder of adapters, a model's folder, or a clip.")],
    check: Annotated[bool, typer.Option("--check", help="Also read every value, and fail on NaN or infinity.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Say what a weight file is and where it belongs, or show a clip's record."""
    from ..weights.summary import summarise

    is_clip = file.suffix.lower() in WRITTEN_SUFFIXES or (file / "settings.json").is_file()
    summary = summarise_clip(file, check) if is_clip else summarise(file, check)
    if as_json:
        print_json(summary)
        return
    del summary["kind"]
    results.print(f"{summary.pop('path')} is {summary.pop('description')}.\n{summary.pop('place')}")
    show(summary)


def summarise_clip(clip: Path, check: bool) -> dict[str, Any]:
    from ..video.write import read_settings

    if check:
        raise MagicTimeError("--check is for weight files, not clips.")
    if (record := read_settings(clip)) is None:
        raise MagicTimeError(f"{clip} has no record of MagicTime's. Editing or converting a clip can remove it.")
    place = "`magictime generate --from` makes it again." if "prompt" in record else "It was not generated."
    return record | {"path": str(clip), "kind": "clip", "description": "a clip that MagicTime wrote", "place": place}


def show(facts: dict[str, Any], indent: str = "  ") -> None:
    for name, value in facts.items():
        if isinstance(value, dict) and value:
            results.print(f"{indent}{name}:")
            show(value, indent + "  ")
        else:
            results.print(f"{indent}{name}: {value if name.endswith('seed') else in_words(value)}")


def in_words(value: Any) -> str:
    if value is None:
        return "unknown; you will be asked"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value))
    return f"{value:,}" if isinstance(value, int | float) else str(value or "none")
