"""Disks that are full or cannot be written, folders that cannot be read, and runs that are stopped."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from magictime_core.cli.evaluate import evaluate
from magictime_core.errors import MagicTimeError
from magictime_core.video.clips import WRITTEN_SUFFIXES
from magictime_core.video.recordings import find_clips
from magictime_core.video.write import write_video
from tests.dataset.footage import by_file, run, save, shot
from tests.harness.comfyui import ROOT
from tests.harness.limits import full_beyond

HALF_WRITTEN = """
import pathlib, time, typer
from magictime_core.cli.output import run
from magictime_core.util.files import atomic

def write(path: pathlib.Path):
    with atomic(path) as scratch:
        scratch.write_text("half")
        print("writing", flush=True)
        time.sleep(60)

run(lambda: typer.run(write))
"""


def refuse(number):
    def refused(*arguments, **_):
        raise OSError(number, os.strerror(number), *arguments)

    return refused


@pytest.mark.parametrize("suffix", [*WRITTEN_SUFFIXES, ""])
def test_a_full_disk_keeps_the_earlier_clip_and_leaves_nothing(tmp_path, suffix):
    path, noise = tmp_path / f"clip{suffix}", np.random.default_rng(0).integers(256, size=(6, 96, 96, 3), dtype="u1")
    write_video(path, noise[:2, :16, :16], 8)
    before = {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")}
    with pytest.raises(MagicTimeError, match=r"Cannot write .*clip"), full_beyond(4000):
        write_video(path, noise, 8)
    assert {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")} == before


@pytest.mark.parametrize("room", [300, 3000, 7000])
def test_a_full_disk_stops_a_build_and_is_held_against_no_clip(tmp_path, room):
    source, out = save(tmp_path / "raw/bud.mp4", shot(0)).parent, tmp_path / "set"
    with pytest.raises(MagicTimeError, match="Cannot write"), full_beyond(room):
        run(source, out, export_size=96)
    assert not (out / "rejected.csv").exists() or not by_file(out, "rejected.csv")
    assert run(source, out, export_size=96).clips == 1


def test_a_page_that_cannot_be_written_is_refused_before_any_scoring(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "touch", refuse(errno.EROFS))
    with pytest.raises(MagicTimeError, match=r"Cannot write .*page.html"):
        evaluate([tmp_path / "never looked for"], page=tmp_path / "page.html")


def test_a_folder_that_cannot_be_listed_is_named(tmp_path, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", refuse(errno.EACCES))
        assert find_clips(tmp_path) == []
    assert f"{tmp_path} is left out" in caplog.text


@pytest.mark.skipif(os.name == "nt", reason="Windows ends a process without telling it.")
def test_sigterm_cleans_up_as_ctrl_c_does(tmp_path):
    command = [sys.executable, "-c", HALF_WRITTEN, tmp_path / "clip.mp4"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        assert process.stdout.readline() == "writing\n" and list(tmp_path.iterdir())
        process.terminate()
        assert process.wait(30) == 128 + signal.SIGTERM and "Traceback" not in process.stdout.read()
    assert not list(tmp_path.iterdir())
