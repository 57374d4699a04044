"""From frames to a film: pace, size, what is kept, seams, matching pictures, and `magictime retime`."""

import shutil

import av
import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from benchmarks.films import jump_beside, steps_of
from magictime_core import retime
from magictime_core.cli import app
from magictime_core.diffusion.curves import EVEN, parse_curve
from magictime_core.errors import MagicTimeError
from magictime_core.video import spool
from magictime_core.video.align import warp
from magictime_core.video.clips import Clip
from magictime_core.video.matching import matched
from magictime_core.video.pace import needed_frames, smooth_rise, without_jolts
from magictime_core.video.read import read_frames
from magictime_core.video.reel import Kept, Reel
from magictime_core.video.seams import between, with_detail
from magictime_core.video.write import is_ours, read_settings, write_video
from tests.video.made import scene
from training.mini.footage import example
from training.mini.judge import judge

SEEDS = pytest.mark.parametrize("seed", range(8))


def greys(*levels):
    return np.stack([np.full((24, 24, 3), level, np.uint8) for level in levels])


def levels_of(frames):
    return np.stack(list(frames)).mean((1, 2, 3))


def distance(one, other):
    return np.abs(one.astype(int) - other).mean()


@SEEDS
def test_a_clip_that_rushes_and_stalls_advances_evenly(seed):
    levels = np.sort(np.random.default_rng(seed).integers(0, 256, 9))
    film = Reel(greys(*levels), (24, 24)).film(EVEN.film(50))
    assert levels_of(film) == pytest.approx(np.linspace(levels[0], levels[-1], 50), abs=0.5)


@SEEDS
def test_a_rise_passes_its_points_never_falls_and_never_jumps_in_speed(seed):
    points, values = np.random.default_rng(seed).uniform(0.1, 1, (2, 6)).cumsum(axis=1)
    assert smooth_rise(points, values, points) == pytest.approx(values)
    assert (np.diff(smooth_rise(points, values, np.linspace(points[0], points[-1], 2000))) > 0).all()
    before, after = (smooth_rise(points, values, points + step) - values for step in (-1e-7, 1e-7))
    assert after == pytest.approx(-before, rel=1e-3)


def test_keyframes_come_at_their_moments_and_are_frames_of_the_film():
    film = levels_of(Reel(greys(0, 200, 250), (24, 24), {1: 0.3}).film(EVEN.film(48)))
    assert film[round(0.3 * 47)] == 200 and (np.diff(film) > 0).all()


@pytest.mark.parametrize("curve", ["reverse", "loop", "ease", "0 -> 1 @80% -> 1", "0.4 -> 0.6", "0.5"])
def test_any_frames_follow_any_curve(curve):
    wanted = parse_curve(curve).film(20)
    assert levels_of(Reel(greys(0, 10, 150, 200), (24, 24)).film(wanted)) == pytest.approx(200 * wanted, abs=0.2)


def test_a_loop_takes_one_step_from_its_end_to_its_start():
    film = levels_of(Reel(greys(0, 200), (24, 24)).film(parse_curve("loop").film(20)))
    assert np.abs(film - np.roll(film, 1)) == pytest.approx([20] * 20, abs=0.2)


@SEEDS
def test_a_long_recording_gives_its_own_frames_except_across_a_leap(seed):
    rises = np.random.default_rng(seed).uniform(0, 1, 2000)
    rises[[0, 1000]] = 0, 250
    progress, wanted = rises.cumsum() / rises.sum(), EVEN.film(100)
    numbers, found = needed_frames(progress, np.zeros(2000), wanted)
    assert (np.diff(numbers) > 0).all() and (np.diff(found) > 0).all() and len(numbers) <= 100
    assert np.abs(found - progress[numbers]).max() <= 0.5 / 99
    assert np.isin(found.round(9), wanted.round(9)).sum() >= len(numbers) - 2


def test_a_jolt_gets_time_from_the_part_that_is_shown():
    progress, lengths = np.linspace(0, 1, 21), np.cumsum([0, *[1] * 12, 10, *[1] * 7])
    assert without_jolts(progress, np.arange(21.0), EVEN.film(99)) == pytest.approx(progress)
    eased = without_jolts(progress, lengths, np.linspace(0.5, 1, 99))
    assert eased[:11] == pytest.approx(progress[:11]) and eased[-1] == pytest.approx(1)
    assert (np.diff(lengths) / np.diff(eased)).max() < 2 * 19 / 0.5


@pytest.mark.slow
def test_a_long_film_of_a_short_recording_eases_over_sun_that_comes_and_goes(tmp_path):
    for number in range(80):
        frame = scene(0, 32, 32).copy()
        frame[20:] = 40 + 2 * number
        frame[2:14, 4:20] = 100 + 25 * (number // 5 % 2)
        Image.fromarray(frame).save(tmp_path / f"{number}.png")
    steps = steps_of(retime(tmp_path, seconds=8).frames)
    assert steps.max() < 2.5 * steps.mean()


def test_frames_wait_on_disk_and_come_back_in_any_order(monkeypatch):
    monkeypatch.setattr(spool, "IN_MEMORY", 2000)
    kept = spool.Spool(greys(*range(9)))
    assert kept.file._rolled and [kept[n][0, 0, 0] for n in (8, 0, -2)] == [8, 0, 7]


@pytest.mark.parametrize("size", [(270, 480), (301, 77), (64, 64)])
def test_what_is_kept_is_the_photo_itself_and_lines_up_with_the_frames(size):
    photo, mask = scene(0, 640, 480), np.zeros((480, 640), np.uint8)
    mask[240:] = 255
    small = np.array(Image.fromarray(photo).resize((160, 120), Image.Resampling.LANCZOS))
    reel = Reel([small], (640, 480), kept=Kept(photo, mask))
    assert np.array_equal(next(reel.film())[240:], photo[240:])
    wanted = next(Reel([photo], (640, 480)).film(size=size))
    assert wanted.shape == (size[1], size[0], 3)
    assert distance(next(reel.film(size=size)), wanted) < distance(np.roll(wanted, 1, 0), wanted)


def test_a_link_that_flashes_and_drifts_joins_its_keyframes_smoothly_and_sharply():
    sharp = example("tower", "blue", size=192)
    gains = np.linspace([1, 1, 1], [1.1, 0.95, 0.9], 16)
    gains[-3:] *= 1.15
    link = (example("tower", "blue", size=64) * gains[:, None, None]).clip(0, 255).astype(np.uint8)
    film = np.stack([sharp[0], *between(link, sharp[0], sharp[-1]), sharp[-1]])
    assert jump_beside(film, [0, 15]) < 1.5 < jump_beside(link, [13])
    assert np.abs(film[:, :, :40].astype(int) - sharp[:, :, :40]).mean() < 0.5


def test_a_second_pass_adds_detail_and_neither_its_flicker_nor_its_colour():
    small, rng = greys(*[100] * 30), np.random.default_rng(0)
    stripes = 10 * (-1) ** np.arange(96)[:, None, None]
    large = (101 + stripes + rng.normal(0, 4, (30, 96, 96, 3))).astype(np.uint8)
    film = np.stack(list(with_detail(small, large)))
    assert distance(np.stack(list(with_detail(small, large + 30))), 100) < 0.1
    assert distance(film[-1], 100 + stripes) < 1.5 and steps_of(film).mean() < steps_of(large).mean() / 8


@SEEDS
def test_photos_taken_by_hand_are_aligned_and_lit_like_the_first(seed):
    rng, truth = np.random.default_rng(seed), np.stack([scene(seed, 320, 240)] * 4)
    for number, frame in enumerate(truth):
        frame[200 - 35 * number : 220, 130:190] = 40, 160, 60
    shot = [truth[0]]
    for frame in truth[1:]:
        pose = np.array(
            [rng.uniform(0.95, 1.05) * np.exp(1j * rng.uniform(-0.03, 0.03)), complex(*rng.uniform(-0.03, 0.03, 2))]
        )
        gains = rng.uniform(0.8, 1.0) * np.array([1.05, 1, 0.95]) ** rng.uniform(-1, 1)
        shot.append((warp(frame, pose, (320, 240)) * gains).clip(0, 255).astype(np.uint8))
    found = np.stack(list(matched(shot)))
    assert np.array_equal(found[0], truth[0]) and distance(found, truth) < distance(np.stack(shot), truth) / 4


@SEEDS
def test_pictures_that_agree_or_show_other_scenes_are_left_alone(seed):
    for pictures in example("plant", "red", seed=seed)[::5], [scene(seed + n, 96, 96) for n in range(3)]:
        assert np.array_equal(list(matched(pictures)), pictures)


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".webm"])
def test_a_higher_quality_is_truer_and_larger(tmp_path, suffix):
    frames = (scene(0, 96, 96) + np.random.default_rng(0).normal(0, 9, (3, 96, 96, 1))).clip(0, 255).astype(np.uint8)
    paths = [tmp_path / f"{quality}{suffix}" for quality in ("small", "standard", "best")]
    for path in paths:
        write_video(path, frames, 24, {"note": "x" * 70_000}, quality=path.stem)
        assert is_ours(path) and len(read_settings(path)["note"]) == 70_000
    errors, sizes = (
        [distance(read_frames(Clip(path), range(3)), frames) for path in paths],
        [each.stat().st_size for each in paths],
    )
    assert errors[0] > errors[1] > errors[2] and sizes[0] < sizes[1] < sizes[2]


def run(*arguments):
    return CliRunner().invoke(app, ["retime", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    """A tower that stalls and then rushes, with nights and flicker."""
    folder, rng = tmp_path_factory.mktemp("week"), np.random.default_rng(0)
    frames = np.concatenate([example("tower", "red", (n / 4, (n + 1) / 4)) for n in range(4)])
    for number, time in enumerate(np.linspace(0, 1, 200)):
        light = 0.05 if number % 50 > 36 and number < 190 else rng.uniform(0.85, 1)
        Image.fromarray((frames[round(63 * time**2)] * light).astype(np.uint8)).save(folder / f"{number}.png")
    return folder


def test_a_raw_week_becomes_a_clean_even_film(week, tmp_path):
    run(week, "--seconds", 1, "--out", tmp_path / "film.mov")
    with av.open(tmp_path / "film.mov") as container:
        assert container.streams.video[0].codec.name == "prores"
    film = read_frames(Clip(tmp_path / "film.mov"), range(24))
    assert np.ptp(film[:, :10].mean((1, 2, 3))) < 2
    assert np.abs(judge(film).progress - np.linspace(0, 1, 24)).mean() < 0.08
    assert read_settings(tmp_path / "film.mov")["source"] == week.name


def test_a_recording_is_reversed_and_cropped_in_python_too(week):
    forwards, backwards = (retime(week, seconds=0.5, size="54x96", progress=way).frames for way in ("even", "reverse"))
    assert forwards.shape == (12, 96, 54, 3) and np.array_equal(forwards, backwards[::-1])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--progress", "fast"], "--progress takes"),
        (["--seconds", 0], "from 2 frames"),
        (["--size", "0x9"], "from 2 to"),
        (["--fps", 60, "--out", "film.gif"], "in a GIF"),
        (["--infill", "wan2.1-1.3b"], "cannot infill"),
    ],
)
def test_a_bad_option_names_the_cause(week, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(MagicTimeError, match=cause):
        run(week, "--out", "film.mp4", *arguments)
    assert not list(tmp_path.iterdir())


def test_a_card_is_read_from_its_top_unless_it_holds_several_recordings(tmp_path):
    (photos := tmp_path / "card/DCIM/100CANON").mkdir(parents=True)
    for number, frame in enumerate(example("tower", "red")[::4]):
        Image.fromarray(frame).save(photos / f"IMG_{number:04}.JPG")
    assert np.array_equal(*(retime(each, seconds=0.2, fps=None).frames for each in (tmp_path / "card", photos)))
    with pytest.raises(MagicTimeError, match="name their folder"):
        retime(photos / "IMG_0001.JPG")
    shutil.copytree(photos, tmp_path / "card/beans")
    with pytest.raises(MagicTimeError, match=r"holds 2 recordings.*beans.*100CANON"):
        run(tmp_path / "card", "--out", tmp_path / "film.mp4")


def test_a_recording_is_never_replaced_and_an_idle_option_says_so(week, tmp_path, caplog):
    with pytest.raises(MagicTimeError, match="is an input"):
        run(week, "--out", week, "--overwrite")
    run(week, "--seconds", 0.1, "--steps", 4, "--quality", "best", "--out", tmp_path / "film.gif")
    assert "--steps has no effect" in caplog.text and "--quality has no effect" in caplog.text


@pytest.mark.slow
def test_the_releases_own_clip_no_longer_jumps_in_speed(real):
    clip = real / "generated/MagicTime-styles/toonyou-bean-plant.mp4"
    before, after = steps_of(read_frames(Clip(clip), range(16), (128, 128))), steps_of(retime(clip, size=128).frames)
    assert before.max() / before.min() > 3 and after.max() / after.min() < 1.6
