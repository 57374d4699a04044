"""`magictime inspect`: what a weight file is, and where it belongs."""

from pathlib import Path
from typing import Annotated, Any

import typer

from .output import print_json, results


def inspect(
    file: Annotated[Path, typer.Argument(help="A weight file, a folder of adapters, or a model's folder.")],
    check: Annotated[bool, typer.Option("--check", help="Also read every value, and fail on NaN or infinity.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Say what a weight file is, and where it belongs."""
    from ..weights.summary import summarise

    summary = summarise(file, check)
    if as_json:
        print_json(summary)
        return
    del summary["kind"]
    results.print(f"{summary.pop('path')} is {summary.pop('description')}.\n{summary.pop('place')}")
    show(summary)


def show(facts: dict[str, Any], indent: str = "  ") -> None:
    for name, value in facts.items():
        if isinstance(value, dict) and value:
            results.print(f"{indent}{name}:")
            show(value, indent + "  ")
        else:
            results.print(f"{indent}{name}: {in_words(value)}")


def in_words(value: Any) -> str:
    if value is None:
        return "unknown; you will be asked"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value))
    return f"{value:,}" if isinstance(value, int | float) else str(value or "none")
