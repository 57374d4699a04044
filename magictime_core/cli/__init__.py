"""The `magictime` command. Each command imports its heavy libraries when it runs, so that starting is quick."""

from typing import Annotated

import typer

from .. import __version__
from .dataset import app as dataset
from .download import download
from .evaluate import evaluate
from .export import export
from .extract import extract
from .generate import generate
from .inspect import inspect
from .output import run
from .retime import retime
from .study import study

app = typer.Typer(
    help="Time-lapses in which something really changes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in generate, retime, download, inspect, export, extract, evaluate:
    app.command()(command)
app.add_typer(dataset, name="dataset")
app.add_typer(study, name="study")


def print_version(asked: bool) -> None:
    if asked:
        print(f"magictime {__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    run(app)
