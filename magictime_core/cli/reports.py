"""Tables and progress for the commands that score clips."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from rich.cells import cell_len

from .output import progress, results

Item = TypeVar("Item")


def track(items: Sequence[Item], label: str) -> Iterator[Item]:
    with progress() as bar:
        yield from bar.track(items, description=label)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Plain columns under a bold heading. Rich's own tables would cut names and figures to fit the terminal."""
    widths = [max(map(cell_len, column)) for column in zip(*rows)]
    for row in rows:
        line = "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths))
        results.print(line.rstrip(), style="bold" if row is rows[0] else None)
    results.print()
