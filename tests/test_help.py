"""`--help` shows what was written for it."""

from typer.testing import CliRunner

from magictime_core.cli import app
from magictime_core.pipeline.options import OPTIONS


def test_no_help_is_lost_as_markup():
    shown = CliRunner().invoke(app, ["generate", "--help"], env={"COLUMNS": "400"}).output
    assert [name for name, option in OPTIONS.items() if option.metadata["help"] not in shown] == []
