"""The `magictime` command. Each command imports its heavy libraries when it runs, so that starting is quick."""

import typer

from .generate import generate
from .output import run

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def magictime() -> None:
    """Time-lapses in which something really changes."""


app.command()(generate)


def main() -> None:
    run(app)
