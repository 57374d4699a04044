"""Finding the change: raw recordings with a known truth, and clean clips that must stay as they are."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from benchmarks.cleaning import flicker, misalignment, save_photos, tracer
from benchmarks.raw_recordings import Recording
from magictime_core.video import analysis as analysis_module
from magictime_core.video.align import IDENTITY, LUMA, register, warp
from magictime_core.video.analysis import Analysis, Samples, analyse, analyse_clip, analyse_thumbnails, read_clean
from magictime_core.video.choice import progress_frames
from magictime_core.video.clips import Clip
from magictime_core.video.read import read_frames
from magictime_core.video.series import trend
from tests.video.made import scene, shot

quick = settings(derandomize=True, database=None, deadline=None, max_examples=40)
TIME = np.linspace(0, 1, 80)[:, None, None, None]
Y, X = np.ogrid[:64, :96]


@cache
def growth():
    return [Image.fromarray(frame).resize((150, 100), Image.Resampling.BICUBIC) for frame in shot(3, 30)]


def analysed(frames):
    frames = np.clip(frames, 0, 255).astype(np.uint8)
    return analyse_thumbnails(frames, len(frames), {}), frames


def corrected(analysis, frames, numbers):
    return np.stack([analysis.correct(frames[number], number, frames.shape[2:0:-1]) for number in numbers])


def flickering(frames):
    return frames * np.exp(np.random.default_rng(0).normal(0, 0.08, (len(frames), 1, 1, 1)))


@pytest.mark.parametrize(
    ("nuisances", "reasons"),
    [
        ("night flicker bump", {"night"}),
        ("infrared shake", {"infrared"}),
        ("hand person shake flicker", {"blocked"}),
        ("fog flash drift auto", {"fog", "flash"}),
        ("night shadow", {"night"}),
    ],
)
def test_a_raw_recording_gives_usable_frames_from_all_of_its_change(nuisances, reasons):
    recording = Recording(growth(), nuisances.split(), seed=1, count=240, side=128)
    analysis, _ = analysed(list(recording.photos()))
    chosen = analysis.choose(16)
    progress, reachable = recording.progress[chosen], recording.progress[recording.faults == ""]
    assert not any(recording.faults[chosen]) and not analysis.cuts and not analysis.warning
    assert ((progress > 0) & (progress < 1)).sum() >= 14 and np.ptp(progress) > 0.9 * np.ptp(reachable)
    assert reasons | {"still"} <= set(analysis.dropped())


def test_flicker_and_drift_are_levelled():
    recording = Recording(growth(), ["flicker", "drift"], seed=2, count=80, side=128)
    analysis, photos = analysed(list(recording.photos()))
    chosen = analysis.choose(16)
    assert flicker(recording, chosen, photos[chosen]) > 4
    assert flicker(recording, chosen, corrected(analysis, photos, chosen)) < 1


@pytest.mark.parametrize("nuisances", [["bump"], ["shake"], ["bump", "shake", "flicker"]])
def test_bumps_and_shake_are_undone_and_leave_no_empty_edge(nuisances):
    recording = Recording(growth(), nuisances, seed=3, count=80, side=128)
    analysis, _ = analysed(list(recording.photos()))
    chosen, (x, y) = analysis.choose(16), tracer(recording)
    moved = [warp(np.dstack([x, y, 0 * x]), analysis.poses[number], recording.size) for number in chosen]
    assert misalignment(recording, chosen, [(x, y)] * 16) > 2
    assert misalignment(recording, chosen, [each.transpose(2, 0, 1)[:2] for each in moved]) < 1
    assert all((each[:, 0, 0] < 30).all() and (each[:, -1, 0] > 225).all() for each in moved)


def pan(step):
    wide = scene(5, 220, 64)
    return np.stack([wide[:, number // step * step :][:, :96] for number in range(80)])


CHANGES = {
    "a disc grows": lambda: shot(1, 80),
    "a forest turns red": lambda: scene(2) * (1 + TIME * [0.4, -0.4, -0.2]),
    "everything darkens": lambda: scene(2) * (1 - 0.6 * TIME),
    "a fruit darkens on white": lambda: np.where(
        (np.hypot(X - 48, Y - 32) < 25)[..., None], scene(2) * (1.5 - TIME), 255
    ),
    "a plant grows on black": lambda: (np.hypot(X - 48, Y - 50)[..., None] < 3 + 25 * TIME) * scene(2),
    "a slider moves": lambda: pan(1),
    "a slider moves in steps": lambda: pan(4),
    "it opens and closes": lambda: np.concatenate([shot(1, 40), shot(1, 40)[::-1]]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_the_change_itself_is_left_untouched(name):
    analysis, frames = analysed(CHANGES[name]())
    chosen = analysis.choose(16)
    assert np.array_equal(corrected(analysis, frames, chosen), frames[chosen])
    assert chosen[0] < 8 and chosen[-1] > 72 and np.diff(chosen).max() < 16
    assert not analysis.warning and not set(analysis.dropped()) - {"still"}


@pytest.mark.parametrize("name", ["a forest turns red", "everything darkens", "a fruit darkens on white"])
def test_a_change_of_colour_survives_the_removal_of_flicker(name):
    truth = CHANGES[name]().clip(0, 255)
    analysis, frames = analysed(flickering(truth))
    chosen = analysis.choose(16)
    ratios = corrected(analysis, frames, chosen)[:, 22:42, 38:58].mean((1, 2)) / truth[chosen, 22:42, 38:58].mean(
        (1, 2)
    )
    assert ratios.std(axis=0).max() < 0.03


def test_a_white_backdrop_stays_white():
    analysis, frames = analysed(flickering(CHANGES["a fruit darkens on white"]()))
    assert np.ptp(corrected(analysis, frames, analysis.choose(16))[:, 0, 0]) <= 6


@pytest.mark.slow
def test_drawn_footage_is_left_untouched():
    from training.mini.footage import example

    for subject in "flower", "ice", "tower", "plant":
        analysis, _ = analysed(example(subject, "red"))
        assert analysis.choose(16) == list(range(16)) and not analysis.summary()


def test_progress_goes_by_the_change_and_not_by_time():
    truth = np.interp(np.arange(120), [20, 30, 100], [0, 0.5, 1])
    analysis, _ = analysed(scene(1) + truth[:, None, None, None] * (X < 30)[..., None] * (scene(2) - 1.0 * scene(1)))
    assert np.abs(analysis.progress - truth).max() < 0.03
    assert np.abs(truth[analysis.choose(6)] - np.linspace(0, 1, 6)).max() < 0.04
    assert np.abs(truth[analysis.choose(3, (0.5, 0.9))] - [0.5, 0.7, 0.9]).max() < 0.04
    assert analysis.dropped() == {"still": [(0, 19), (101, 119)]}


def test_a_recording_without_a_change_gets_a_warning_and_still_no_nights():
    recording = Recording(growth()[:1], ["night", "flicker", "shake"], seed=4, count=120, side=128)
    analysis, _ = analysed(list(recording.photos()))
    assert "no change" in analysis.warning and not any(recording.faults[analysis.choose(16)])
    assert "No frame" in analysed(np.zeros((20, 32, 32, 3)))[0].warning


@pytest.mark.parametrize(("name", "warns"), [("a slider moves", True), ("a disc grows", False)])
def test_movement_alone_gets_a_warning(name, warns):
    analysis, frames = analysed(CHANGES[name]())
    assert ("ordinary video" in analysis.warning_about(frames[analysis.choose(16)])) == warns


def test_pictures_that_alternate_are_no_change():
    assert analysed(np.tile(shot(8)[[0, 9]], (10, 1, 1, 1)))[0].warning


def test_a_camera_that_is_knocked_and_put_back_loses_no_frames():
    wide = np.concatenate([shot(1, 80), np.tile(scene(9), (80, 1, 1, 1))], axis=2)
    analysis, _ = analysed([frame[:, 8 * (30 <= number < 40) :][:, :96] for number, frame in enumerate(wide)])
    assert not analysis.dropped() and abs(analysis.poses[35, 1] - analysis.poses[0, 1]) == pytest.approx(8 / 96, 0.05)


@pytest.mark.parametrize("name", ["copper_patinating", "cheese_melting", "decaying_melon"])
def test_a_real_surface_keeps_its_colour_and_its_frames(real, name):
    analysis = analyse_clip(Clip(real / f"materials/{name}.webp"))
    assert (analysis.gains == 1).all() and not set(analysis.dropped()) - {"still"}


def test_pictures_that_are_held_for_three_frames_are_no_visitors():
    rng, frames = np.random.default_rng(0), shot(1, 30).astype(float)
    for frame, (x, y) in zip(frames, rng.integers(10, 54, (30, 2))):  # leaves that sway, say
        frame[np.hypot(X - x, Y - y) < 9] *= 0.5
    assert "blocked" not in analysed(frames.repeat(3, axis=0))[0].dropped()


def test_only_scenes_with_a_doubtful_cut_are_cleaned_to_find_the_cuts(monkeypatch):
    lengths, clean = [], analysis_module.clean_scene
    monkeypatch.setattr(analysis_module, "clean_scene", lambda *args: lengths.append(len(args[0])) or clean(*args))
    samples = Samples(100)
    list(samples.watch(np.concatenate([shot(seed) for seed in range(5)])))
    assert set(analysis_module.scene_cuts(samples, [20, 40, 50, 60, 80])) >= {20, 40, 60, 80} and lengths == [20]


def test_a_fruit_that_turns_yellow_on_white_is_not_fog():
    shades = [70, 110, 30], [250, 230, 50], [70, 110, 30], [50, 30, 20]
    colours = np.stack([np.interp(range(80), [20, 28, 36, 79], channel) for channel in zip(*shades)], -1)
    frames = np.where((np.hypot(X - 48, Y - 32) < 20)[..., None], colours[:, None, None], 255)
    assert "fog" not in analysed(frames)[0].dropped()


def test_a_hand_at_the_start_is_left_out():
    frames = shot(1, 80)
    frames[:2, 20:, :50] = 224, 172, 140
    assert analysed(frames)[0].dropped()["blocked"] == [(0, 1)]


def test_other_scenes_are_cuts_and_each_gets_its_share():
    grey = np.repeat(shot(2, 30).mean(-1, keepdims=True), 3, -1)
    analysis, _ = analysed(np.concatenate([shot(1, 30), grey, shot(3, 30) * 0.3, shot(4, 30)]))
    assert analysis.cuts == [30, 60, 90] and np.bincount(np.array(analysis.choose(16)) // 30).tolist() == [4] * 4


def test_photos_with_damage_read_back_clean_and_are_not_modified(tmp_path):
    recording = Recording(growth(), ["flicker", "bump"], seed=5, count=60, side=160)
    save_photos(recording, tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    analysis = Analysis.from_bytes(analyse_clip(Clip(tmp_path)).to_bytes())
    assert np.array_equal(analysis.reasons == "damaged", recording.faults == "damaged")
    chosen = analysis.choose(16)
    for size in (160, 106), (64, 64):
        clean, shot_as = read_clean(Clip(tmp_path), analysis, chosen, size), read_frames(Clip(tmp_path), chosen, size)
        assert (
            clean.shape == shot_as.shape and clean[:, :10].std(axis=0).mean() < shot_as[:, :10].std(axis=0).mean() / 3
        )
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_a_long_recording_is_sampled_and_counts_all_its_frames(monkeypatch):
    monkeypatch.setattr(analysis_module, "MAX_SAMPLES", 100)
    frames, samples = shot(1, 50), Samples(5000)
    night = (np.arange(5000) // 500 % 3 == 1).tolist()
    stream = (frames[number // 100] // (20 if night[number] else 1) for number in range(5000))
    assert sum(1 for _ in samples.watch(stream)) == 5000 and len(samples.thumbnails) == 100
    chosen = analyse(samples).choose(16)
    assert chosen[0] < 250 and chosen[-1] > 4750 and not any(night[number] for number in chosen)


@quick
@given(st.integers(1, 14), st.sampled_from([(1, 1), (3, 200), (30, 40)]), st.integers(0, 999), st.integers(1, 20))
@pytest.mark.filterwarnings("error")
def test_any_frames_give_the_count_in_order(length, shape, seed, count):
    rng = np.random.default_rng(seed)
    pictures = rng.integers(0, 256, (3, *shape, 3)) * rng.choice([0, 0.1, 1, 300], (3, 1, 1, 1))
    frames = pictures[rng.integers(3, size=length)].clip(0, 255).astype(np.uint8)
    analysis = analyse_thumbnails(frames, length, dict.fromkeys(np.flatnonzero(rng.random(length) < seed % 3 / 2), ""))
    chosen = analysis.choose(count)
    assert len(chosen) == count and chosen == sorted(chosen) and set(chosen) <= set(range(length))
    assert (
        (np.diff(analysis.progress) > -1e-9).all() and analysis.progress[0] >= 0 and analysis.progress[-1] <= 1 + 1e-9
    )
    assert corrected(analysis, frames, chosen).shape == (count, *shape, 3) and isinstance(analysis.summary(), list)


@quick
@given(st.lists(st.floats(0, 1), min_size=1, max_size=60), st.integers(2, 20))
def test_frames_repeat_only_if_there_are_too_few(values, count):
    chosen = progress_frames(np.sort(values), count, np.zeros(len(values)))
    assert chosen == sorted(chosen) and len(chosen) == count and len(set(chosen)) == min(count, len(values))


@quick
@given(st.floats(-0.05, 0.05), st.complex_numbers(max_magnitude=0.08))
def test_registration_finds_a_turn_and_a_shift(turn, shift):
    picture, pose = scene(7, 200, 150), np.array([np.exp(1j * turn), shift])
    fixed, moving = (warp(picture, each * [0.7, 0.7], (128, 96)) @ LUMA for each in (pose, IDENTITY))
    assert np.abs(register(fixed, moving[None] * 0.7)[0] - pose).max() < 1 / 512


def test_a_trend_tells_a_slope_from_a_jump_in_the_noise():
    times, noise = np.arange(200), np.random.default_rng(0).normal(0, 1, (200, 2))
    line, levels = trend(times, noise + 3 * (times >= 70)[:, None], times < 0, hidden=3)
    assert not line.any() and np.flatnonzero(np.diff(levels[:, 0])).tolist() == [69]
    line, levels = trend(times, noise + times[:, None] / 20, times < 0, hidden=3)
    assert np.ptp(line) == pytest.approx(10, abs=0.6) and not np.diff(levels, axis=0).any()
