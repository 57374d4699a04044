import ctypes
import gc
import sys

import numpy as np
import pytest
from av.filter import Graph

from magictime_core.errors import MagicTimeError
from magictime_core.util.ownership import BLANK_SEAL, is_sealed, seal
from magictime_core.video import write
from magictime_core.video.clips import WRITTEN_SUFFIXES, Clip
from magictime_core.video.encode import encode
from magictime_core.video.read import probe, stream_frames
from magictime_core.video.retime import resample
from magictime_core.video.write import check_output, read_settings, write_video
from tests.harness.comfyui import ROOT
from tests.video.made import colour_error, encoded, ffmpeg, numbered, numbers, scene

SETTINGS = {"prompt": 'a "rose" 花\n' * 40, "seed": 2**63}
M_PERTURB = -6  # glibc's switch that fills memory with a byte when it is allocated


@pytest.mark.parametrize("suffix", (*WRITTEN_SUFFIXES, ""))
def test_frames_colours_and_settings_survive_five_rounds(suffix, tmp_path):
    frames = numbered(12)
    for turn in range(5):
        write_video(path := tmp_path / f"花 {turn}{suffix}", iter(frames), 8, SETTINGS)
        frames = list(stream_frames(Clip(path)))
    assert numbers(frames) == list(range(12))
    assert max(map(colour_error, frames)) <= 3
    assert read_settings(path) == SETTINGS
    assert not suffix or probe(Clip(path)).fps == pytest.approx(8, abs=0.05)


@pytest.mark.parametrize("suffix", [".mp4", ".webm"])
def test_another_program_sees_the_same_colours(suffix, tmp_path):
    write_video(path := tmp_path / f"a{suffix}", numbered(1, 127, 63), 29.97)
    pixels = ffmpeg("-i", path, "-f", "rawvideo", "-pix_fmt", "rgb24", "-")
    assert colour_error(np.frombuffer(pixels, np.uint8).reshape(64, 128, 3)) <= 4


@pytest.mark.parametrize("suffix", [".mp4", ".webm"])
def test_the_same_frames_give_the_same_file_whatever_memory_held(suffix, tmp_path):
    frames, files = [np.roll(scene(0, 200, 120), step, 1) for step in range(16)], set()
    fill_new_memory = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    for filling in 1, 77, 128, 200, 0:  # 0 turns it off again
        if fill_new_memory:
            fill_new_memory(M_PERTURB, filling)
        encode(path := tmp_path / f"a{suffix}", iter(frames), 8, "")
        files.add(path.read_bytes())
    assert len(files) == 1


@pytest.mark.parametrize("suffix", [".mp4", ".webm"])
@pytest.mark.parametrize("size", [(1, 1), (85, 64), (96, 41)])
def test_a_clip_of_any_size_stays_valid_when_it_is_sealed(suffix, size, tmp_path):
    encode(path := tmp_path / f"a{suffix}", iter(numbered(3, *size)), 8, BLANK_SEAL)
    seal(path)
    assert is_sealed(path) and b"\xbf\x84" not in path.read_bytes().partition(b"magictime")[0]  # Matroska's CRC-32
    pixels = ffmpeg("-xerror", "-err_detect", "crccheck+explode", "-i", path, "-f", "rawvideo", "-pix_fmt", "gray", "-")
    assert len(pixels) == 3 * (size[0] + size[0] % 2) * (size[1] + size[1] % 2)


@pytest.mark.parametrize("suffix", (*WRITTEN_SUFFIXES, ""))
def test_a_failure_keeps_the_earlier_clip_and_success_replaces_it(suffix, tmp_path):
    def failing():
        yield from numbered(3)
        raise KeyboardInterrupt

    write_video(path := tmp_path / f"a{suffix}", numbered(5), 8)
    before = set(tmp_path.rglob("*"))
    with pytest.raises(KeyboardInterrupt):
        write_video(path, failing(), 8)
    assert set(tmp_path.rglob("*")) == before and probe(Clip(path)).frames == 5
    check_output(path, overwrite=True)
    write_video(path, numbered(2), 8)
    assert probe(Clip(path)).frames == 2


@pytest.mark.parametrize(("name", "folder_is_there"), [("a.mp4", False), ("a", False), ("a", True)])
def test_a_clip_that_another_run_writes_meanwhile_is_kept(name, folder_is_there, tmp_path):
    def overtaken():
        yield from numbered(3)
        write_video(tmp_path / name, numbered(5), 8)

    if folder_is_there:
        (tmp_path / name).mkdir()
    with pytest.raises(MagicTimeError, match="already exists"):
        write_video(tmp_path / name, overtaken(), 8, overwrite=False)
    assert probe(Clip(tmp_path / name)).frames == 5 and not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("a.avi", {}, "use .mp4"),
        ("a.TS", {}, "use .mp4"),
        ("taken.mp4", {}, "already exists"),
        ("taken.mp4/a.mp4", {}, "Cannot write"),
        ("photos", {"overwrite": True}, "never replaced"),
        ("empty.mp4", {"overwrite": True}, "never replaced"),
        ("a.gif", {"fps": 60}, "frame rate"),
        ("a.mp4", {"fps": float("nan")}, "frame rate"),
    ],
)
def test_a_bad_target_is_refused_beforehand(name, options, cause, tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "00001.png").touch()
    (tmp_path / "empty.mp4").touch()
    write_video(tmp_path / "taken.mp4", numbered(2), 8)
    with pytest.raises(MagicTimeError, match=cause):
        check_output(tmp_path / name, **options)


@pytest.mark.parametrize("name", ["clip-1.mp4", "clip-1.webm", "clip-1.gif", "frames-1"])
def test_the_first_format_still_opens(name):
    assert read_settings(ROOT / "tests/fixtures/formats" / name) == {"prompt": "a bud opens", "seed": 7}


def test_foreign_and_later_files(tmp_path, monkeypatch):
    assert read_settings(encoded(tmp_path / "a.mp4", numbered(1), "-metadata comment=[1]")) is None
    with monkeypatch.context() as later:
        later.setattr(write, "FORMAT_VERSION", 99)
        write_video(tmp_path / "b.mp4", numbered(1), 8)
    with pytest.raises(MagicTimeError, match="version 99"):
        read_settings(tmp_path / "b.mp4")


def retime(frames, length, count):
    return resample(frames, np.linspace(0, length - 1, count).round(6))


@pytest.mark.parametrize(("length", "count"), [(1, 3), (2, 2), (2, 7), (4, 10), (5, 12), (7, 3), (16, 2), (16, 81)])
@pytest.mark.parametrize("size", [(64, 64), (9, 5)])
def test_retiming_gives_the_count_at_even_times_and_keeps_the_ends(length, count, size):
    levels = np.linspace(10, 240, length).round()
    frames = np.stack([np.full((*size, 3), (level, 255 - level, 3), np.uint8) for level in levels])
    result = np.stack(list(retime(iter(frames), length, count)))
    assert np.array_equal(result[[0, -1]], frames[[0, -1]])
    assert result[:, 2, 2, 0] == pytest.approx(np.linspace(levels[0], levels[-1], count), abs=1.5)


@pytest.mark.parametrize("side", [64, 96, 320])
def test_retiming_follows_motion_where_a_cross_fade_doubles_the_picture(side):
    wide = scene(0, 2 * side, side)
    truth = np.stack([wide[:, step : step + side] for step in range(0, 10, 2)])
    result = np.stack(list(retime(truth[::2], 3, 5)))
    assert np.array_equal(result[::2], truth[::2])
    faded = truth[:-1:2] / 2 + truth[2::2] / 2
    assert np.square(result[1::2] - truth[1::2].astype(float)).mean() < np.square(faded - truth[1::2]).mean() / 2


def test_a_very_slow_clip_moves_evenly():
    frames = np.stack([np.full((9, 5, 3), level, np.uint8) for level in (0, 64)])
    levels = [frame.mean() for frame in retime(frames, 2, 2000)]
    assert (levels[0], levels[-1]) == (0, 64) and levels == pytest.approx(np.linspace(0, 64, 2000), abs=0.3)


def test_retiming_reads_only_a_little_ahead():
    source = iter(numbered(50))
    next(retime(source, 50, 200))
    assert len(list(source)) >= 46


def test_filters_are_freed_without_a_collection(tmp_path):
    gc.collect()
    gc.disable()
    try:
        write_video(tmp_path / "clip.mp4", np.zeros((3, 32, 32, 3), np.uint8), 8)
        assert len(list(stream_frames(Clip(tmp_path / "clip.mp4")))) == 3
        assert not [each for each in gc.get_objects() if type(each) is Graph]
    finally:
        gc.enable()
