"""Edits follow the pictures that they were made for."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from magictime_core.dataset.manifest import read_manifest
from magictime_core.errors import MagicTimeError
from magictime_core.util.tables import read_table, write_table
from magictime_core.video.read import read_frames
from tests.dataset.footage import by_file, edit, plant, run, save, save_photos, shot

FORMATS = Path(__file__).parents[1] / "fixtures/formats"
SHOTS = shot(1), shot(2, 24), shot(3, 30)


def ranges(out):
    return {each.caption: (each.clip.start, each.clip.stop) for each in read_manifest(out).clips}


def rejected(out):
    return {row["name"]: row["reason"].partition(":")[0] for row in read_table(out / "rejected.csv", "videoid")}


@pytest.fixture
def raw(tmp_path, out):
    """Three shots. The first two have captions, the second a later start, and a row is added within the third."""
    raw = save(tmp_path / "raw/three.mp4", *SHOTS).parent
    run(raw, out)
    first, second, third = read_table(out / "clips.csv", "videoid")
    added = third | {"videoid": "mine", "name": "Added", "start_frame": "50"}
    rows = [first | {"name": "First"}, second | {"name": "Second", "start_frame": "22"}, third, added]
    write_table(out / "clips.csv", list(first), rows)
    return raw


def test_a_first_shot_that_is_cut_off_takes_its_caption_with_it_and_brings_it_back(raw, out):
    save(raw / "three.mp4", *SHOTS[1:])
    for _ in range(2):
        run(raw, out)
        assert ranges(out) == {"Second": (2, 24), "three": (24, 54), "Added": (30, 54)}
        assert rejected(out) == {"First": "no longer a shot"}
    save(raw / "three.mp4", *SHOTS)
    run(raw, out)
    assert ranges(out) == {"First": (0, 20), "Second": (22, 44), "three": (44, 74), "Added": (50, 74)}


@pytest.mark.parametrize("seed", range(3))
def test_any_trim_leaves_an_edited_range_on_the_same_pictures(tmp_path, out, seed):
    frames, (head, tail) = shot(seed, 60), np.random.default_rng(seed).integers(1, 14, 2)
    raw = save(tmp_path / "raw/a.mp4", frames).parent
    run(raw, out)
    edit(out / "clips.csv", "a.mp4", name="Mine", start_frame="20", stop_frame="40")
    save(raw / "a.mp4", frames[head:-tail])
    run(raw, out)
    assert ranges(out) == {"Mine": (20 - head, 40 - head)} and not rejected(out)


@pytest.mark.parametrize("built_from", ["", "2026"])
def test_sources_may_move_into_a_subfolder(raw, out, built_from):
    before = ranges(out)
    (raw / "2026").mkdir()
    (raw / "three.mp4").rename(raw / "2026/three.mp4")
    for _ in range(2):
        run(raw / built_from, out)
        assert ranges(out) == before and not rejected(out)


def test_a_crop_and_a_removal_follow_into_larger_copies(source, out):
    run(source, out)
    edit(out / "clips.csv", "bud.mp4", name="Mine", crop="8 8 48 40")
    edit(out / "clips.csv", "ice.mp4")
    before = read_frames(read_manifest(out).clips[0].clip, [19], (20, 16))
    for seed, name in enumerate(["bud", "ice"]):
        (source / f"{name}.mp4").unlink()
        save(source / f"large {name}.mp4", shot(seed, size=(192, 128)))
    assert run(source, out).rejected == {"removed": 1}
    mine = read_manifest(out).clips[0]
    assert mine.caption == "Mine" and np.abs(read_frames(mine.clip, [19], (20, 16)).astype(int) - before).mean() < 4


def test_a_recording_that_grows_keeps_its_caption(tmp_path, out):
    raw = save_photos(tmp_path / "raw/bud", shot(0, 40)[:18]).parent
    run(raw, out)
    edit(out / "clips.csv", "bud", name="Mine")
    save_photos(raw / "bud", shot(0, 40))
    run(raw, out)
    assert ranges(out) == {"Mine": (0, 40)}


def test_a_replaced_source_is_noticed_without_a_build_and_inherits_nothing(tmp_path, out):
    raw = save(tmp_path / "raw/plant.mp4", plant(0)).parent
    run(raw, out)
    edit(out / "clips.csv", "plant.mp4", name="Basil", keep="yes")
    os.utime(raw / "plant.mp4", (1, 1))  # as copying the folder would
    assert ranges(out) == {"Basil": (0, 20)}
    save(raw / "plant.mp4", plant(1))  # before the same camera
    with pytest.raises(MagicTimeError, match=r"'plant\.mp4' has changed since the dataset was built"):
        read_manifest(out)
    run(raw, out)
    assert ranges(out) == {"plant": (0, 20)} and rejected(out) == {"Basil": "no longer a shot"}
    edit(out / "rejected.csv", "plant.mp4", keep="yes")
    for _ in range(2):
        run(raw, out)
        assert "Basil" in ranges(out)


@pytest.mark.parametrize("change", ["none", "copied", "moved", "trimmed"])
def test_a_first_version_dataset_keeps_its_edits(tmp_path, change):
    raw, out = tmp_path / "raw", shutil.copytree(FORMATS / "dataset-v1-edited", tmp_path / "set")
    for name, shots in {"three": SHOTS, "ice": [shot(4)], "short": [shot(5, 9)]}.items():
        os.utime(save(raw / f"{name}.mp4", *shots), (1, 1) if change != "copied" else None)
    expected = {"First": (0, 20), "Second": (22, 44), "three": (44, 74), "Added": (50, 74), "short": (0, 9)}
    lost = {"ice": "removed"}
    assert ranges(out) == expected
    if change == "moved":
        raw.rename(tmp_path / "2026")
        raw.mkdir()
        (tmp_path / "2026").rename(raw / "2026")
    if change == "trimmed":
        save(raw / "three.mp4", *SHOTS[1:])
        expected = {"Second": (2, 24), "three": (24, 54), "Added": (30, 54), "short": (0, 9)}
        lost["First"] = "no longer a shot"
    for _ in range(2):
        run(raw, out)
        assert ranges(out) == expected and rejected(out) == lost
    assert "lovely" in (out / "clips.csv").read_text(encoding="utf-8") and by_file(out)
    assert not any(b"/footage" in path.read_bytes() for path in out.rglob("*.*") if path.is_file())
