"""Edits, exports, interruptions and several processes."""

import csv
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from magictime_core.dataset import ledger
from magictime_core.dataset.manifest import read_manifest
from magictime_core.errors import MagicTimeError
from magictime_core.util.files import clear_abandoned, exclusive
from magictime_core.video.clips import Clip
from magictime_core.video.read import probe, read_frames
from tests.dataset.footage import by_file, edit, good_answer, run, save, shot

ROOT = Path(__file__).parents[2]
BUILD = ["-m", "magictime_core.cli", "dataset", "build"]


def test_edits_survive_rebuilds_and_a_change_of_captioner(source, out, server, captioner):
    run(source, out, captioner=captioner)
    edit(out / "clips.csv", "bud.mp4", name="-My caption", is_transmit="1", stop_frame="18", notes="lovely")
    edit(out / "clips.csv", "ice.mp4")
    edit(out / "rejected.csv", "street.mp4", kind="Time-lapse")
    for options in {"captioner": captioner}, {}, {"captioner": captioner, "keyframes": 4}:
        run(source, out, **options)
        bud, street = read_manifest(out).clips
        assert (bud.caption, bud.kind, bud.clip.stop, street.kind) == ("-My caption", "ordinary", 18, "timelapse")
        assert by_file(out)["bud.mp4"]["notes"] == "lovely"
        assert by_file(out, "rejected.csv")["ice.mp4"]["reason"].startswith("removed")
    assert len(server.requests) == 6 + 2  # new settings ask again only about the street
    edit(out / "rejected.csv", "ice.mp4", keep="")
    edit(out / "clips.csv", "bud.mp4", name="")
    assert run(source, out).clips == 3 and by_file(out)["bud.mp4"]["name"] == "bud"


def test_saving_in_a_spreadsheet_is_not_an_edit(source, out):
    run(source, out)
    before = read_manifest(out).clips
    with (out / "clips.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    with (out / "clips.csv").open("w", encoding="utf-8-sig", newline="") as file:
        numbers = [[f"{cell},00" if cell.isdigit() else cell for cell in row] for row in rows]
        csv.writer(file, delimiter=";").writerows([["My clips"], [], map(str.upper, header), *numbers[::-1], [""] * 9])
    assert read_manifest(out).clips == before[::-1]
    assert ledger.Ledger.read(out).edits == {}


def test_an_edited_caption_outlives_its_shot_and_added_rows_stay(source, out):
    run(source, out)
    edit(out / "clips.csv", "bud.mp4", name="Hours of thought")
    edit(out / "clips.csv", "ice.mp4", videoid="mine", start_frame="2")
    (source / "bud.mp4").unlink()
    for _ in range(2):
        run(source, out)
        assert by_file(out, "rejected.csv")["bud.mp4"]["name"] == "Hours of thought"
        assert (by_file(out)["ice.mp4"]["videoid"], by_file(out)["ice.mp4"]["start_frame"]) == ("mine", "2")
    edit(out / "rejected.csv", "bud.mp4")
    assert run(source, out).rejected == {"removed": 1}


def test_a_broken_table_stops_the_build_and_is_left_alone(source, out):
    run(source, out)
    edit(out / "clips.csv", "bud.mp4", videoid="../bud")
    text = (out / "clips.csv").read_bytes()
    with pytest.raises(MagicTimeError, match="line 2 needs a videoid"):
        run(source, out)
    assert (out / "clips.csv").read_bytes() == text


def test_a_failed_write_is_not_mistaken_for_edits(source, out, captioner, monkeypatch):
    run(source, out)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ledger, "write_table", lambda *_, **__: 1 / 0)
        run(source, out, captioner=captioner)
    assert ledger.Ledger.read(out).edits == {}
    assert run(source, out, captioner=captioner).rejected == {"not a time-lapse": 1}


def test_export_writes_clips_with_captions_that_stand_alone(tmp_path, out):
    raw = save(tmp_path / "raw/two.mp4", shot(1), shot(2)).parent
    save(raw / "other.mp4", shot(3))
    run(raw, out, export_size=48)
    other, first, second = sorted((out / "video").glob("*.mp4"))
    assert first.with_suffix(".txt").read_text() == "two\n"
    written = second.stat().st_mtime_ns
    second.with_suffix(".txt").write_text("Edited beside the clip")
    edit(out / "clips.csv", "other.mp4")
    run(raw, out, export_size=48)
    assert second.stat().st_mtime_ns == written and not other.exists() and not other.with_suffix(".txt").exists()
    shutil.rmtree(raw)
    exported = read_manifest(out).clips[1]
    assert (exported.caption, probe(exported.clip).frames) == ("Edited beside the clip", 20)
    assert np.abs(read_frames(exported.clip, [0])[0].astype(int) - shot(2, size=(48, 32))[0]).mean() < 8


def test_where_a_dataset_may_go(source, out, tmp_path):
    assert [run(source, source / "set", export_size=48).videos for _ in range(2)] == [3, 3]
    (tmp_path / "elsewhere").mkdir()
    assert read_manifest((source / "set").rename(tmp_path / "elsewhere/set")).clips[0].clip.path == source / "bud.mp4"
    for target, message in (source, "folder of its own"), (tmp_path / "elsewhere", "not a dataset"):
        with pytest.raises(MagicTimeError, match=message):
            run(source, target)
    with pytest.raises(MagicTimeError, match="was built from"):
        run(source / "bud.mp4", tmp_path / "elsewhere/set")
    with exclusive(out), pytest.raises(MagicTimeError, match="Another run"):
        run(source, out)


@pytest.mark.slow
def test_a_killed_build_carries_on(source, out, server, magictime):
    arguments = [source, "--out", out, "--server", server.url, "--model", "m", "--concurrency", "1", "--keyframes", "2"]
    reached, killed = threading.Event(), threading.Event()
    server.script = [good_answer] * 3 + [lambda *_: (reached.set(), killed.wait(300), (500, {}))[2]]
    with subprocess.Popen([sys.executable, *BUILD, *arguments], cwd=ROOT) as process:
        reached.wait(300)
        process.kill()
    killed.set()
    assert "would send 3 requests with 2 images" in magictime("dataset", "build", *arguments, "--dry-run").stdout
    summary = json.loads(magictime("dataset", "build", *arguments, "--json").stdout)
    assert (summary["clips"], summary["rejected"], len(server.requests)) == (2, {"not a time-lapse": 1}, 4 + 3)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="accelerate starts several CPU processes only on Linux")
def test_two_processes_share_the_work(source, out, server, captioner, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    launch += ["--main_process_ip", "127.0.0.1", "--main_process_port", port]
    arguments = [
        source,
        "--out",
        out,
        "--server",
        server.url,
        "--model",
        "stand-in",
        "--export",
        "--json",
        "--keyframes",
        "2",
    ]
    both = threading.Barrier(2, timeout=120)  # one request at a time each, so only two processes can meet here
    server.script = [lambda *request: (both.wait(), good_answer(*request))[1]] * 2
    result = subprocess.run([*launch, *BUILD, *arguments, "--concurrency", "1"], cwd=ROOT, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    assert json.loads(result.stdout)["clips"] == 2 and len(server.requests) == 6
    run(source, tmp_path / "alone", captioner=captioner, keyframes=2)
    assert by_file(out) == by_file(tmp_path / "alone") and len(list((out / "video").iterdir())) == 4


@pytest.mark.slow
def test_the_command_says_why_nothing_is_left(source, out, magictime):
    failed = magictime("dataset", "build", source, "--out", out, "--captions", "titles", "--min-frames", 99, ok=False)
    assert "No clip is left (too short: 3)" in failed.stderr and (out / "report.html").exists()


@pytest.mark.slow
@pytest.mark.skipif("MAGICTIME_FOOTAGE" not in os.environ, reason="MAGICTIME_FOOTAGE names no folder of real clips")
def test_real_footage_goes_through_build_training_and_generation(tmp_path, magictime):
    data, adapters, clip = tmp_path / "data", tmp_path / "mine", tmp_path / "clip.mp4"
    magictime("dataset", "build", os.environ["MAGICTIME_FOOTAGE"], "--out", data, "--captions", "titles")
    assert {"flower.mp4", "embryo.mp4", "houseplant.mp4"} <= set(by_file(data))
    train = ["training/run.py", "--model", "mini", "--data", data, "--out", adapters, "--steps", "1"]
    subprocess.run([sys.executable, *train], cwd=ROOT, check=True)
    magictime("generate", "flower", "--model", "mini", "--adapters", adapters, "--steps", 2, "--out", clip)
    assert probe(Clip(clip)).frames == 16


def test_a_row_deleted_after_a_failed_write_stays_deleted(source, out, monkeypatch):
    run(source, out)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ledger, "write_table", lambda *_, **__: 1 / 0)  # as when Excel has the table open
        run(source, out)
    edit(out / "clips.csv", "ice.mp4")
    assert run(source, out).rejected == {"removed": 1}


def test_an_export_outlives_its_source_and_an_unfinished_one_is_cleared(source, out):
    run(source, out, export_size=32)
    export = next((out / "video").glob("ice*.mp4"))
    content = export.read_bytes()
    (source / "ice.mp4").unlink()
    (unfinished := out / "video/.partial-0123456789ab.mp4").touch()
    os.utime(unfinished, (0, 0))
    clear_abandoned.cache_clear()
    run(source, out, export_size=32)
    assert (out / "rejected" / export.name).read_bytes() == content and len(list((out / "video").iterdir())) == 4


def test_a_cameras_file_name_is_no_caption(source, out):
    (source / "bud.mp4").rename(source / "IMG_0412.mp4")
    summary = run(source, out)
    assert (summary.clips, summary.uncaptioned) == (3, 1)
    with pytest.raises(MagicTimeError, match="no caption for IMG_0412"):
        read_manifest(out)
    assert read_manifest(out, "A bud opens").clips[1].caption == "A bud opens"
    edit(out / "clips.csv", "IMG_0412.mp4", name="My bud")
    assert run(source, out).uncaptioned == 0 and by_file(out)["IMG_0412.mp4"]["name"] == "My bud"
