"""`--help` shows what was written for it."""

import pytest
from typer.testing import CliRunner

from magictime_core.cli import app
from magictime_core.pipeline.options import OPTIONS


def test_no_help_is_lost_as_markup():
    shown = CliRunner().invoke(app, ["generate", "--help"], env={"COLUMNS": "400"}).output
    assert [name for name, option in OPTIONS.items() if option.metadata["help"] not in shown] == []


@pytest.mark.parametrize("command", ["generate", "retime", "evaluate"])
def test_no_name_is_cut_short_in_an_ordinary_terminal(command):
    shown = CliRunner().invoke(app, [command, "--help"], env={"COLUMNS": "80"}).output
    cut = [line for line in shown.splitlines() if "…" in line and "--motion-has" not in line]  # that pair cannot fit
    assert "--temporal-strength" in shown and not cut
