"""How every command talks: results on standard output, progress and errors on standard error."""

import atexit
import gc
import io
import json
import logging
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ..errors import MagicTimeError

Item = TypeVar("Item")

# Markup is off because captions and file names are printed, and may hold square brackets.
results = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
messages = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Plain columns under a bold heading. Rich's own tables would cut names and figures to fit the terminal."""
    widths = [max(map(cell_len, column)) for column in zip(*rows)]
    for row in rows:
        line = "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths))
        results.print(line.rstrip(), style="bold" if row is rows[0] else None)
    results.print()


def progress() -> Progress:
    label = TextColumn("{task.description}", markup=False)
    return Progress(label, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), console=messages)


@contextmanager
def bars() -> Iterator[Callable[[str, int], Callable[..., None]]]:
    """Gives a function that starts a bar from a label and a total, and returns what advances it."""
    shown = progress()

    def start(label: str, total: int) -> Callable[..., None]:
        shown.start()  # not before, or it would be drawn over the bars of downloads
        for finished in [task.id for task in shown.tasks if task.finished and task.description == label]:
            shown.remove_task(finished)
        task = shown.add_task(label, total=total)
        return lambda *_: shown.advance(task)

    try:
        yield start
    finally:
        shown.stop()


def track(items: Iterable[Item], label: str, total: int | None = None) -> Iterator[Item]:
    with progress() as bar:
        yield from bar.track(items, total, description=label)


@contextmanager
def sigterm_as_interrupt() -> Iterator[None]:
    """`kill`, Docker and job schedulers stop a process with SIGTERM. Clean up as after Ctrl+C."""
    terminated = False

    def interrupt(*_: object) -> None:
        nonlocal terminated
        if not terminated:  # a launcher may pass the signal on, and the second must not cut the cleaning short
            terminated = True
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
        if terminated:
            sys.exit(128 + signal.SIGTERM)


def run(command: Callable[[], object]) -> None:
    """Run a command, turning the user's mistakes into one message and a non-zero status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # redirected on Windows, it cannot encode most of the world's names
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    for package in "magictime_core", "magictime_training", "training":
        logging.getLogger(package).setLevel(logging.INFO)
        logging.getLogger(package).addHandler(logging.StreamHandler())
    atexit.register(gc.freeze)  # or Python would search all of torch for garbage on its way out
    try:
        with sigterm_as_interrupt():
            command()
    except MagicTimeError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error.filename}: {error.strerror}." if error.filename else f"Error: {error}")
