"""Curating and splitting."""

import contextlib
import json
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from magictime_core.dataset import duplicates
from magictime_core.dataset.curate import Filters, Metadata, describe, title_of
from magictime_core.dataset.duplicates import Signature, find_duplicates, fingerprint
from magictime_core.dataset.manifest import read_manifest
from magictime_core.dataset.screening import find_bars
from magictime_core.dataset.sidecars import rows_by_video
from magictime_core.dataset.survey import Rules
from magictime_core.errors import MagicTimeError
from magictime_core.video import analysis, decode
from magictime_core.video.pictures import fit_frame
from magictime_core.video.read import read_frames
from tests.dataset.footage import by_file, edit, plant, raw_week, run, save, save_photos, shot

POPULAR = {"title": "A bean sprouts #Beans", "view_count": 5000, "tags": ["timelapse"], "description": ""}


def copies(shots):
    return find_duplicates([*map(fingerprint, shots)], lambda n: Signature.of(shots[n], range(len(shots[n]))).parts)


def reasons(out):
    return {file: row["reason"].partition(":")[0] for file, row in by_file(out, "rejected.csv").items()}


@pytest.mark.parametrize(
    ("info", "objection"),
    [
        (POPULAR, ""),
        (POPULAR | {"title": "Wow #timelapse #plants"}, "short title"),
        (POPULAR | {"view_count": 0}, "few views"),
        (POPULAR | {"view_count": None}, ""),
        (POPULAR | {"title": "A bean sprouts, part #2", "tags": []}, "no hashtags"),
        (POPULAR | {"description": "Subscribe! #Shorts"}, "irrelevant hashtags"),
        ({"title": "From a site without hashtags", "view_count": 5000}, ""),
        ({"title": "Mine"}, ""),
    ],
)
def test_the_papers_filters(tmp_path, info, objection):
    (tmp_path / "a.b.info.json").write_text(json.dumps(info))
    assert Filters().objection(describe(tmp_path / "a.b.webm", "a.b.webm", None)).partition(":")[0] == objection


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(
    st.dictionaries(
        st.sampled_from(list(POPULAR)),
        st.recursive(st.none() | st.floats() | st.integers() | st.text("#a 1\0\ud800"), st.lists, max_leaves=3),
    )
)
def test_any_info_file_gives_metadata_or_a_message(tmp_path_factory, info):
    folder = tmp_path_factory.getbasetemp()
    (folder / "fuzz.info.json").write_text(json.dumps(info))
    with contextlib.suppress(MagicTimeError):
        video = describe(folder / "fuzz.mp4", "fuzz.mp4", None)
        assert b"\0" not in (video.title + Filters().objection(video)).encode()


def test_a_metadata_table_curates_and_the_user_overrules(source, out):
    (source / "ice.mp4").rename(source / "Ice [-x_1].mp4")
    (source / "metadata.csv").write_text(
        "My videos\nID;Title;Tags;Views\n-x_1;Ice melts in a glass;#ice;7\nbud;=Bud;;\nstreet;A busy street;a, b;1.200"
    )
    run(source, out)
    assert reasons(out) == {"Ice [-x_1].mp4": "few views"}
    assert [each.caption for each in read_manifest(out).clips] == ["=Bud", "A busy street"]
    assert ",'=Bud," in (out / "clips.csv").read_text()
    edit(out / "rejected.csv", "Ice [-x_1].mp4", keep="YES")
    assert [run(source, out).clips for _ in range(2)] == [3, 3]
    with pytest.raises(MagicTimeError, match=r"No row of .* names one of the videos"):
        (source / "metadata.csv").write_text("file,title\nother.mp4,x")
        run(source, out)


def test_shots_are_ranges_and_every_rejection_has_a_reason(tmp_path, out):
    raw = tmp_path / "raw"
    save(raw / "two.mp4", shot(1, 24), shot(2, 30))
    save(raw / "large.mp4", shot(3, size=(192, 128)))
    save(raw / "copy.webm", shot(3))
    save(raw / "short.mp4", shot(4, 9))
    save(raw / "frozen.mp4", shot(5)[:1].repeat(20, axis=0))
    save(raw / "blank.mp4", np.full((20, 64, 96, 3), 120, np.uint8))
    save(raw / "bad caption.mp4", shot(6)).with_suffix(".txt").write_bytes(bytes(range(256)))
    save(raw / "bad info.mp4", shot(7)).with_suffix(".info.json").write_text('{"title": ')
    (raw / "empty.mp4").touch()
    (raw / "text.mov").write_text("not a video")
    (raw / "photos").mkdir()
    for number, frame in enumerate(shot(8)):
        Image.fromarray(frame).save(raw / f"photos/{number}.png")
    before = {path: path.read_bytes() for path in raw.rglob("*.*")}
    run(raw, out)
    clips = [(each.clip.path.name, each.clip.start, each.clip.stop) for each in read_manifest(out).clips]
    assert clips == [("large.mp4", 0, 20), ("two.mp4", 0, 24), ("two.mp4", 24, 54), ("photos", 0, 20)]
    expected = {"copy.webm": "duplicate", "short.mp4": "too short", "frozen.mp4": "frozen", "blank.mp4": "blank"}
    broken = ["bad caption.mp4", "bad info.mp4", "empty.mp4", "text.mov"]
    assert reasons(out) == expected | dict.fromkeys(broken, "unreadable")
    assert before == {path: path.read_bytes() for path in raw.rglob("*.*")}


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems do not allow these names")
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_odd_files_cost_only_themselves(source, out):
    for name in "1:30.mp4", "a\\b.mp4", "latin-\udce9.mp4":
        (source / name).write_bytes((source / "bud.mp4").read_bytes())
    (source / "dangling.mp4").symlink_to("nowhere")
    save(source / "=花 🌸.mp4", shot(7))
    save(source / "black.mp4", np.zeros((20, 2, 2, 3), np.uint8))
    for _ in range(2):
        assert run(source, out, export_size=32).rejected == {"unreadable": 4, "blank": 1}
    assert source / "=花 🌸.mp4" in [each.clip.path for each in read_manifest(out).clips]


@pytest.mark.parametrize(("across", "down"), [(0, 38), (54, 0), (30, 22)])
def test_black_bars_are_cropped_to_the_pixel(tmp_path, out, across, down):
    picture = shot(1, size=(320, 180))
    save(tmp_path / "raw/bars.mp4", np.pad(picture, [(0, 0), (down, down), (across, across), (0, 0)]))
    save(tmp_path / "raw/smaller copy.mp4", shot(1, size=(160, 90)))
    assert run(tmp_path / "raw", out).rejected == {"duplicate": 1}
    clip = read_manifest(out).clips[0].clip
    assert clip.crop == (across, down, across + 320, down + 180)
    assert np.abs(read_frames(clip, [7])[0].astype(int) - picture[7]).mean() < 4


def test_a_subject_on_black_is_not_letterboxed():
    frames = shot(1)
    assert find_bars(np.where((frames == [250, 240, 30]).all(axis=-1, keepdims=True), frames, 0)) == (0, 0)


def test_another_change_before_the_same_camera_is_no_duplicate():
    frames = shot(1)
    assert copies([frames, frames[::-1], frames[:10], frames.repeat(2, axis=0), frames]) == {3: 0, 4: 0}


@pytest.mark.parametrize("ground", ["black", "flickering"])
def test_small_plants_before_one_camera_differ_and_their_copies_do_not(tmp_path, out, ground):
    light = np.random.default_rng(0).uniform(0.9, 1.1, (20, 1, 1, 1))
    for seed in range(4):
        frames = plant(seed)
        if ground == "flickering":
            frames = (np.where(frames > 6, frames, shot(9, 1, (128, 96)) * 0.8) * light).astype(np.uint8)
        save(tmp_path / f"raw/{seed}.mp4", frames)
    save(tmp_path / "raw/copy.webm", np.stack([fit_frame(frame, 96, 72) for frame in frames]))
    run(tmp_path / "raw", out)
    assert reasons(out) == {"copy.webm": "duplicate"}


@pytest.mark.slow
def test_real_bananas_are_no_duplicates(real, out):
    assert run(real / "bananas", out).clips == 8


def test_a_recording_with_long_nights_and_flicker_is_one_clip_and_its_captioner_sees_the_days(tmp_path, out, captioner):
    seen, ask = [], captioner.ask
    captioner.ask = lambda prompt, images: seen.extend(images) or ask(prompt, images)
    run(save_photos(tmp_path / "raw/week", raw_week()).parent, out, captioner=captioner)
    assert len(read_manifest(out).clips) == 1 and not reasons(out)
    assert len(seen) == 8 and min(image.mean() for image in seen) > 80


def test_snapshots_before_a_time_lapse_are_no_clip(tmp_path, out):
    save_photos(
        tmp_path / "raw/card", [*(np.roll(shot(seed, 1)[0], 7 * seed, (0, 1)) for seed in range(20, 40)), *shot(0, 30)]
    )
    run(tmp_path / "raw", out)
    assert [(each.clip.start, each.clip.stop) for each in read_manifest(out).clips] == [(20, 50)]
    assert reasons(out) == {"card": "not one scene over time"}


def test_everything_in_a_source_is_a_clip_or_has_a_reason(source, out, caplog):
    save_photos(source, shot(7))
    for name in "notes.pdf", "list.csv", "bud.xmp", *(f"card/{number}.CR2" for number in range(30)):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("x")
    run(source, out)
    assert set(by_file(out)) == {".", "bud.mp4", "ice.mp4", "street.mp4"} and len(read_manifest(out).clips) == 4
    left = {file: row["reason"] for file, row in by_file(out, "rejected.csv").items()}
    assert (
        left.keys() == {"notes.pdf", "card/0.CR2"} and "RAW" in left["card/0.CR2"] and "29 more" in left["card/0.CR2"]
    )
    assert "list.csv is not read" in caplog.text and "bud.xmp" in (out / "report.html").read_text(encoding="utf-8")


def test_shots_from_one_rig_are_not_compared_pair_by_pair(monkeypatch):
    compared, compare = [], duplicates.same_change
    monkeypatch.setattr(duplicates, "same_change", lambda *pair: compared.append(1) or compare(*pair))
    assert copies([plant(seed, 4) for seed in [*range(60), 7]]) == {60: 7} and len(compared) < 3 * 60


def test_a_short_shot_in_a_long_video_is_judged_by_its_own_frames(tmp_path, out, monkeypatch):
    monkeypatch.setattr(analysis, "MAX_SAMPLES", 24)
    save(tmp_path / "raw/long.mp4", shot(1, 40), shot(2, 16), shot(3, 40))
    assert run(tmp_path / "raw", out).clips == 3


def test_each_video_is_scanned_once_sampled_once_and_never_read_again(source, out, monkeypatch):
    passes, real = [], decode.video_frames
    monkeypatch.setattr(decode, "video_frames", lambda clip, *rest: passes.append(clip.path.name) or real(clip, *rest))
    run(source, out)
    run(source, out, rules=Rules(min_frames=18))
    assert sorted(passes) == sorted(["bud.mp4", "ice.mp4", "street.mp4"] * 2)
    save(source / "ice.mp4", shot(9, 25))
    run(source, out)
    assert passes[6:] == ["ice.mp4"] * 2 and by_file(out)["ice.mp4"]["stop_frame"] == "25"


def test_only_names_that_people_gave_are_titles(tmp_path):
    made_up = ["PXL_20240501_101112.TS", "GX010042", "VID-20240501-WA0003", "WhatsApp Video 2024-05-01 at 10.11.12"]
    for name in (
        *made_up,
        "7",
        "100CANON",
        "101_PANA",
        "DCIM",
        "VTS_01_1",
        "MOV001",
        "IMG_0412 (1)",
        "3F2504E0-4F89-11D3-9A0C-0305E82C3301",
    ):
        assert title_of(tmp_path / f"{name}.mp4", Metadata()) == ""
    for name in "rose1", "IMG 0412 tulip", "花 2":
        assert title_of(tmp_path / f"{name}.mp4", Metadata()) == name


def test_a_row_that_fits_videos_in_two_folders_is_refused(tmp_path):
    (tmp_path / "metadata.csv").write_text("file,caption\nIMG_1.mp4,A tulip opens\n")
    with pytest.raises(MagicTimeError, match=r"line 2: .* several folders"):
        rows_by_video(tmp_path, ["may/IMG_1.mp4", "june/IMG_1.mp4"], [])


@pytest.mark.parametrize("few", [0, 100], ids=["by a tree", "pair by pair"])
def test_copies_are_found_either_way(monkeypatch, few):
    monkeypatch.setattr(duplicates, "FEW_PRINTS", few)
    shots = [shot(0), shot(1), shot(0) + 2, shot(2), shot(1, size=(48, 32))]
    assert copies(shots) == {2: 0, 4: 1}
