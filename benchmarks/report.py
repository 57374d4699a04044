"""Runs each area's benchmark in a process of its own, and prints one table."""

import os
import platform
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from importlib import import_module
from multiprocessing import get_context
from typing import Annotated

import typer

from magictime_core.cli.output import messages, print_json, results

from .measure import Row, Timing

AREAS = ("generation", "interfaces", "commands", "trainer", "backbones", "video", "footage_nodes", "dataset", "scoring")


def measured(area: str, quick: bool) -> list[Row]:
    """An area that cannot go on keeps the rows it has, and says why it stopped."""
    rows: list[Row] = []
    try:
        for row in import_module(f"benchmarks.{area}").rows(quick):
            rows.append(row)
            messages.print(line(row))
    except ImportError as error:
        rows.append(Row(area, "", note=f"needs the package {error.name}"))
    except Exception as error:
        if type(error).__name__ == "OutOfMemoryError":  # torch's, which not every area imports
            return [*rows, Row(f"the rest of {area}", "", note="needs a card with more memory")]
        messages.print_exception()
        rows.append(Row(area, "", note=f"failed: {error!r:.200}"))
    return rows


def hardware() -> str:
    import torch

    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return f"{gpu}, {os.cpu_count()} cores ({platform.machine()}), torch {torch.__version__}"


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def cells(timing: Timing | None) -> list[str]:
    if timing is None:
        return ["", "", ""]
    return [duration(timing.seconds), duration(timing.first), f"{timing.peak / 2**30:.2f} GiB" if timing.peak else ""]


def line(row: Row) -> str:
    ratio, note = f"{row.ratio:.2f}×" if row.ratio else "", row.note if row.ours else f"skipped: {row.note}"
    columns = [row.work, row.interface, *cells(row.ours), row.peer_name, *cells(row.peer), ratio, note]
    return f"| {' | '.join(columns)} |"


def benchmark(
    areas: Annotated[list[str] | None, typer.Argument(help=f"Some of {', '.join(AREAS)}. Default: all.")] = None,
    as_json: Annotated[bool, typer.Option("--json")] = False,
    quick: Annotated[bool, typer.Option("--quick", help="Small inputs only.")] = False,
) -> None:
    if unknown := set(areas or ()) - set(AREAS):
        raise typer.BadParameter(f"There is no area called {min(unknown)}.")
    rows = []
    for area in areas or AREAS:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            rows += process.submit(measured, area, quick).result()
    if as_json:
        print_json({"hardware": hardware(), "rows": [asdict(row) | {"ratio": row.ratio} for row in rows]})
    else:
        header = "| Work | Interface | Time | First call | Peak | Peer | Time | First call | Peak | Ratio | Note |"
        results.print(hardware(), "", header, "|---" * 11 + "|", *map(line, rows), sep="\n")
    raise typer.Exit(any(row.note.startswith("failed") for row in rows))


def main() -> None:
    typer.run(benchmark)
