import os
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from magictime_core.errors import MagicTimeError
from magictime_core.video import photos
from magictime_core.video.clips import Clip
from magictime_core.video.read import probe, read_frames, stream_frames
from magictime_core.video.recordings import find_clips, find_recordings
from magictime_core.video.shooting_order import in_shooting_order
from tests.video.made import encoded, numbered, numbers, scene, shot

START = datetime(2026, 5, 28, 10)


def save(folder, names, frames=None, times=None):
    """A time is a datetime, or the EXIF tags themselves."""
    for place, (name, frame) in enumerate(zip(names, numbered(len(names)) if frames is None else frames)):
        exif = Image.Exif()
        if time := times and times[place]:
            exif.get_ifd(0x8769).update(time if isinstance(time, dict) else {0x9003: f"{time:%Y:%m:%d %H:%M:%S}"})
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(frame).save(folder / name, exif=exif.tobytes())
    return Clip(folder)


def hours(count):
    return [START + timedelta(hours=hour) for hour in range(count)]


def inventory(source, **options):
    found = find_recordings(source, **options)
    clips = [clip.path.relative_to(source).as_posix() for clip in found.clips]
    return clips, {each.path.relative_to(source).as_posix(): each for each in found.left_out}


@pytest.mark.parametrize(
    "names",
    [
        "IMG_9998 IMG_9999 IMG_0001 IMG_0002",
        "30-05-2026 31-05-2026 01-06-2026 02-06-2026",
        "cam_31.12.2025_0900 cam_31.12.2025_1500 cam_01.01.2026_0900 cam_02.01.2026_0900",
        "12-30-2025 12-31-2025 01-01-2026 01-02-2026",
        "0000 0001 5000 9000",
        "a_8 a_9 a_10 b_1",
    ],
)
def test_names_give_the_order_where_exif_does_not(names, tmp_path):
    assert numbers(stream_frames(save(tmp_path, [f"{name}.jpg" for name in names.split()]))) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "times",
    [
        hours(4),
        [{0x9003: "2026:05:28 10:00:00", 0x9291: fraction} for fraction in ("05", "2", "31", "900")],
        [
            {0x9003: f"2026:10:25 02:{minute}:00", 0x9011: zone}
            for minute, zone in [(30, "+02:00"), (50, "+02:00"), (10, "+01:00"), (30, "+01:00")]
        ],
    ],
)
@pytest.mark.parametrize("names", ["3.jpg 1.jpg 4.png 2.webp", "monday.jpg tuesday.jpg later.jpg end.jpg"])
def test_exif_times_outrank_names(names, times, tmp_path):
    assert numbers(stream_frames(save(tmp_path, names.split(), times=times))) == [0, 1, 2, 3]


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.integers(9960, 9999), st.lists(st.booleans(), min_size=2, max_size=40), st.randoms(use_true_random=False))
def test_photos_without_a_time_keep_their_place_across_a_rollover(first, dated, random):
    paths = [Path(f"IMG_{(first + place - 1) % 9999 + 1:04}.JPG") for place in range(len(dated))]
    times = [(path, time if known else None) for path, time, known in zip(paths, hours(len(dated)), dated)]
    random.shuffle(times)
    assert in_shooting_order(dict(times)) == paths


def test_two_cameras_in_one_folder_are_not_shuffled_together():
    times = {Path(f"{side}_{place}.jpg"): time for side in ("left", "right") for place, time in enumerate(hours(9))}
    assert in_shooting_order(times) == list(times)


def test_damaged_photos_keep_their_index_and_are_named(tmp_path, caplog):
    names = [f"IMG_{number:04}.JPG" for number in (9997, 9998, 9999, 1, 2, 3, 4)]
    clip = save(tmp_path, names, times=[*hours(5), {0x9003: "0000:00:00 00:00:00"}, hours(7)[-1]])
    for place, kept in (0, 0), (3, 0), (4, -300), (6, 30):
        (tmp_path / names[place]).write_bytes((tmp_path / names[place]).read_bytes()[:kept])
    assert numbers(stream_frames(clip, damaged=(damaged := {}))) == [1, 1, 2, 5, 5, 5, 5]
    assert list(damaged) == [0, 3, 4, 6] and not caplog.text
    assert (damaged[3], damaged[4]) == ("IMG_0001.JPG is empty", "IMG_0002.JPG is cut off or damaged")
    assert numbers(read_frames(Clip(tmp_path, 2, 5), [2])) == [2] and "IMG_0002.JPG is cut off" in caplog.text
    with pytest.raises(MagicTimeError, match="No photo"):
        read_frames(Clip(tmp_path, 3, 5), [0])


def test_a_folder_in_which_no_photo_opens_says_why(tmp_path):
    (tmp_path / "1.jpg").touch(), (tmp_path / "2.jpg").touch()
    with pytest.raises(MagicTimeError, match=r"1\.jpg is empty"):
        probe(*find_clips(tmp_path))


def test_every_file_is_in_a_clip_or_has_a_reason(tmp_path):
    save(tmp_path / "rig", [f"IMG_{number}.JPG" for number in range(4)], shot(0, 4))
    save(tmp_path, ["rig/IMG_1.tif", "rig/logo.png", "rig/logo-512.png", "one/1.jpg", "b2.jpg", "b10-poster.jpg"])
    save(tmp_path / "snapshots", [f"{number}.jpg" for number in range(12)], [scene(seed) for seed in range(12)])
    others = "b10.MP4 b2.mov ._b2.mov .x/a.mp4 b2.txt out/a.mp4 plan.pdf rig/making.VOB rig/IMG_1.CR2 rig/IMG_1.xmp"
    for name in *others.split(), "raw/1.NEF", "lost/1.jpg":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    clips, left_out = inventory(tmp_path, exclude=tmp_path / "out")
    assert clips == ["b2.mov", "b10.MP4", "rig", "rig/making.VOB"] and probe(Clip(tmp_path / "rig")).frames == 4
    sidecars = "._b2.mov .x b2.jpg b2.txt b10-poster.jpg rig/IMG_1.CR2 rig/IMG_1.tif rig/IMG_1.xmp"
    assert {name for name, each in left_out.items() if each.sidecar} == set(sidecars.split())
    causes = {
        "lost/1.jpg": "empty",
        "one/1.jpg": "single picture",
        "plan.pdf": "does not end like",
        "raw/1.NEF": "developed",
        "rig/logo.png": "no number",
        "rig/logo-512.png": "name and size",
        "snapshots": "not one scene",
    }
    assert {name for name, each in left_out.items() if not each.sidecar} == set(causes)
    assert all(cause in left_out[name].reason for name, cause in causes.items())
    assert "snapshots" in inventory(tmp_path, one_scene=False)[0]


def test_finding_clips_warns_of_what_may_be_missed(tmp_path, caplog):
    for name in "a.mp4", "a.txt", "a.psd":
        (tmp_path / name).touch()
    assert find_clips(tmp_path) == [Clip(tmp_path / "a.mp4")]
    assert len(caplog.messages) == 1 and "a.psd is left out" in caplog.text


def test_a_cameras_folders_are_one_recording(tmp_path):
    names = ["100CANON/IMG_9998.JPG", "100CANON/IMG_9999.JPG", "101CANON/IMG_0001.JPG", "101CANON/IMG_0002.JPG"]
    card = save(tmp_path / "DCIM", names)
    save(tmp_path / "days", [f"2026050{day}/{number}.jpg" for day in (1, 2) for number in (1, 2)])
    save(tmp_path / "small", names[:2])
    (card.path / "101CANON/MVI_0003.MOV").touch()
    clips = ["days/20260501", "days/20260502", "DCIM", "DCIM/101CANON/MVI_0003.MOV", "small/100CANON"]
    assert inventory(tmp_path) == (clips, {})
    assert numbers(stream_frames(card)) == [0, 1, 2, 3]
    assert numbers(stream_frames(Clip(card.path / "101CANON"))) == [2, 3]


@pytest.mark.parametrize("names", ["GOPR0042 GP010042 GP020042", "GX010042 GX020042 GX030042"])
def test_chapter_files_are_one_recording(names, tmp_path):
    first, second, broken = (tmp_path / f"{name}.MP4" for name in names.split())
    encoded(first, numbered(9)[:5]), encoded(second, numbered(9)[5:]), broken.touch()
    (tmp_path / "GX010043.MP4").touch()
    clips, left_out = inventory(tmp_path)
    assert set(clips) == {first.name, "GX010043.MP4"} and not left_out
    assert numbers(stream_frames(Clip(first, 3))) == [3, 4, 5, 6, 7, 8] and len(Clip(first).files()) == 3
    assert probe(Clip(first)).times == pytest.approx(np.arange(9) / 25)
    assert broken.name in probe(Clip(first)).warnings[0]


@pytest.mark.parametrize("suffix", [".webp", ".png"])
def test_each_animation_is_a_clip(suffix, tmp_path):
    first, *rest = map(Image.fromarray, numbered(6))
    names = [f"ComfyUI_0000{number}_{suffix}" for number in (1, 2)]
    for name in names:
        first.save(tmp_path / name, save_all=True, append_images=rest, duration=125, lossless=True)
    assert inventory(tmp_path) == (names, {})
    clip = Clip(tmp_path / names[0])
    assert probe(clip).fps == 8 and np.array_equal(list(stream_frames(clip)), numbered(6))
    assert numbers(read_frames(Clip(clip.path, 1), [4, 1, 1], (64, 32))) == [5, 2, 2]


def test_an_animation_that_is_cut_short_warns(tmp_path):
    first, *rest = (Image.fromarray(scene(seed)) for seed in range(6))
    first.save(path := tmp_path / "a.png", save_all=True, append_images=rest)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    assert len(list(stream_frames(Clip(path)))) == 3 and "3 of its 6" in probe(Clip(path)).warnings[0]


def test_a_time_lapse_among_snapshots_keeps_its_folder(tmp_path):
    frames = [*(scene(seed) for seed in range(40)), *shot(99)]
    assert find_clips(save(tmp_path, [f"{number}.jpg" for number in range(60)], frames).path) == [Clip(tmp_path)]


@pytest.mark.parametrize(("day", "night", "shown"), [(4095, 400, [255, 25]), (65535, 2570, [255, 10])])
def test_one_white_level_serves_a_whole_sequence(day, night, shown, tmp_path):
    for number, level in enumerate((day, night)):
        Image.new("I;16", (4, 4), level).save(tmp_path / f"{number}.tif")
    assert [frame[0, 0, 0] for frame in stream_frames(Clip(tmp_path))] == shown


def test_a_crop_suits_photos_of_another_size(tmp_path):
    save(tmp_path, ["1.png", "2.png", "3.png"], [scene(0, 192, 128), scene(0), scene(0)])
    large, usual, _ = stream_frames(Clip(tmp_path, crop=(48, 32, 96, 64)))
    assert np.array_equal(usual, scene(0)[32:, 48:]) and np.abs(large.astype(int) - usual).mean() < 2


def test_a_large_folder_is_listed_once_for_all_its_shots_and_again_when_it_changes(tmp_path, monkeypatch):
    save(tmp_path, ["0.jpg"])
    for number in range(1, 3000):
        os.link(tmp_path / "0.jpg", tmp_path / f"{number}.jpg")
    listings, stamps = [], photos._stamps
    monkeypatch.setattr(photos, "_stamps", lambda folder: listings.append(folder) or stamps(folder))
    for start in range(0, 3000, 100):
        part = Clip(tmp_path, start, start + 100)
        assert len(part.files()) == 100 and len(read_frames(part, [0], (8, 4))) == 1
    assert len(listings) <= 2
    (tmp_path / "7.jpg").unlink()
    assert probe(Clip(tmp_path)).frames == 2999


def test_real_sequences_and_animations_are_one_recording_each(real):
    for name, count in ("bananas", 8), ("materials", 3):
        found = find_recordings(real / name)
        assert (len(found.clips), found.left_out) == (count, [])


@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's, on damaged EXIF
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(["jpg", "png", "tif", "webp"]), st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255))))
def test_no_damage_to_one_photo_stops_the_others(tmp_path_factory, suffix, changes):
    folder = tmp_path_factory.mktemp("photos")
    clip = save(folder, [f"{number}.{suffix}" for number in range(3)], times=hours(3))
    data = bytearray((path := folder / f"1.{suffix}").read_bytes())
    for place, value in changes:
        data[place] = value
    path.write_bytes(data)
    assert {0, 2} <= set(numbers(stream_frames(clip, damaged={}))) and probe(clip).frames == 3
