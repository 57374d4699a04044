"""Footage as it comes off a phone, with captions typed in a spreadsheet."""

import codecs
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from PIL import Image

from magictime_core.dataset import split
from magictime_core.dataset.fusion import read_caption_prompts
from magictime_core.dataset.manifest import read_manifest
from magictime_core.dataset.store import clip_key
from magictime_core.errors import MagicTimeError
from magictime_core.video.clips import Clip
from tests.dataset.footage import by_file, edit, good_answer, run, save, shot
from tests.harness.limits import memory_cap, sparse_file


def captions(data):
    return {each.clip.path.name: each.caption for each in read_manifest(data).clips}


def test_a_table_among_the_videos_serves_both_build_and_trainer(source, out):
    (source / "May").mkdir()
    (source / "ice.mp4").rename(source / "May/e\u0301te\u0301.mp4")  # as a Mac spells it
    (source / "street.txt").write_text("Cars pass")
    (source / "Captions.CSV").write_text("File name;Description\nBUD.MP4;A bud\nmay\\été;Ice\n", encoding="utf-8")
    (source / "metadata.csv").write_text("id,title,description\nbud,Roses,Subscribe\nstreet,Cars,Subscribe\n")
    run(source, out)
    expected = {"bud.mp4": "A bud", "e\u0301te\u0301.mp4": "Ice", "street.mp4": "Cars pass"}
    assert captions(source) == captions(out) == expected
    assert read_manifest(source).clips[0].title == by_file(out)["bud.mp4"]["title"] == "Roses"


def test_captions_may_be_typed_in_a_column_of_ones_own(source, out):
    (source / "bud.mp4").rename(source / "IMG_0412.mp4")
    run(source, out)
    assert (out / "clips.csv").read_bytes().startswith(codecs.BOM_UTF8)
    with pytest.raises(MagicTimeError, match=r"IMG_0412\.mp4\. Type them under `name` in .*clips\.csv"):
        read_manifest(out)
    with pytest.raises(MagicTimeError, match="export it as CSV"):
        read_manifest(sparse_file(out / "clips.xlsx", 100, b"PK"))
    edit(out / "clips.csv", "IMG_0412.mp4", caption="My bud")
    assert run(source, out).uncaptioned == 0
    assert captions(out) == {"ice.mp4": "ice", "IMG_0412.mp4": "My bud", "street.mp4": "street"}


def test_a_live_photo_is_no_time_lapse(source, out):
    for name, frames in ("IMG_1", 20), ("IMG_2", 50):
        save(source / "new.mp4", shot(frames, frames)).rename(source / f"{name}.MOV")
        Image.new("RGB", (8, 8)).save(source / f"{name}.JPG")
    assert run(source, out).rejected == {"Live Photo": 1}
    edit(out / "rejected.csv", "IMG_1.MOV", keep="yes")
    assert run(source, out).clips == 5


def test_files_alike_in_name_size_and_date_are_told_apart(tmp_path):
    paths = [tmp_path / card / "clip.avi" for card in "ab"]
    for number, path in enumerate(paths):
        path.parent.mkdir()
        path.write_bytes(bytes([number]) * 100)
        os.utime(path, (0, 0))
    first, second = (clip_key(Clip(path)) for path in paths)
    assert first != second and clip_key(Clip(paths[0].parent.rename(tmp_path / "moved") / "clip.avi")) == first


@pytest.mark.skipif(sys.platform == "win32", reason="Windows limits the whole path")
def test_a_name_of_the_greatest_length_and_another_trainers_files_do_no_harm(source, out):
    (source / "bud.mp4").rename(source / f"{'b' * 251}.mp4")
    (source / "dataset.json").write_text('{"video": "a"}\n{"video": "b"}\n')
    (source / "list.csv").write_text(f"file,caption\n{'b' * 251}.mp4,\n")
    assert run(source, out).clips == 3 and len(read_manifest(source / "list.csv", "Any").clips) == 1


def test_a_dry_run_keeps_its_splitting_for_the_build(source, out, monkeypatch):
    run(source, out, dry_run=True)
    monkeypatch.delattr(split, "_read_shots")
    assert run(source, out).clips == 3


@pytest.mark.parametrize("name", ["bud.txt", "bud.info.json", "captions.csv", "prompts.yaml", "ledger-v1.json"])
def test_a_file_past_its_limit_is_refused_unread(source, out, name):
    run(source, out)
    huge = sparse_file((out / ".work" if "ledger" in name else source) / name, 2**30 + 1)
    with memory_cap(200):
        try:
            read_caption_prompts(huge) if name == "prompts.yaml" else run(source, out)
            message = by_file(out, "rejected.csv")["bud.mp4"]["reason"]
        except MagicTimeError as error:
            message = str(error)
    assert f"{name} is larger than" in message


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Windows sends Ctrl+C to a whole console")
def test_a_second_ctrl_c_does_not_wait_for_the_server(source, out, server, captioner):
    reached, stopped = threading.Event(), threading.Event()
    server.script = [lambda *request: (reached.set(), stopped.wait(300), good_answer(*request))[2]]
    command = [sys.executable, "-m", "magictime_core.cli", "dataset", "build", source, "--out", out]
    command += ["--server", server.url, "--model", "m", "--concurrency", "1"]
    with subprocess.Popen(
        command,
        cwd=Path(__file__).parents[2],
        stderr=subprocess.PIPE,
        encoding="utf-8",
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job would ignore it
    ) as process:
        reached.wait(300)
        process.send_signal(signal.SIGINT)
        assert any("Ctrl+C again" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT
    stopped.set()
    assert run(source, out, captioner=captioner).clips == 2


def test_typed_captions_outlive_a_lost_dataset_json_and_carry_no_control_codes(source, out):
    run(source, out)
    edit(out / "clips.csv", "bud.mp4", name="My\x1b\x07bud")
    (out / "dataset.json").write_bytes(b"")
    run(source, out)
    assert captions(out)["bud.mp4"] == "My bud"


def test_a_range_in_the_captions_is_not_silently_dropped(source, out):
    (source / "captions.csv").write_text("file,caption,start_frame\nbud.mp4,A bud opens,5\n", encoding="utf-8")
    with pytest.raises(MagicTimeError, match=r"captions\.csv.* range of frames"):
        run(source, out)
