import os
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import spearmanr

from magictime_core.errors import MagicTimeError
from magictime_core.evaluation.sets import sample_frames
from magictime_core.video.clips import Clip
from magictime_core.video.score.measure import best, measure
from tests.evaluation.clips import (
    CONTROLS,
    JOINS,
    TIMES,
    discs,
    exposed,
    filmed,
    frozen,
    growing,
    noisy,
    on_plain_ground,
    scenery,
    shuffled,
)
from training.mini.footage import example

SEEDS = range(4)


def cut():
    return np.concatenate([growing(0)[:8], growing(1)[8:]])


@pytest.mark.parametrize("background", [scenery(), np.zeros((128, 128, 3)), np.full((128, 128, 3), 120)])
@pytest.mark.parametrize("radius", [0.2, 0.3, 0.4])
def test_amplitude_is_the_share_of_the_picture_that_changed(background, radius):
    change = measure(discs(background, 0.08 + (radius - 0.08) * TIMES))
    assert change.amplitude == pytest.approx(np.pi * (radius**2 - 0.08**2), rel=0.25, abs=0.02)
    assert change.coherence > 0.85


@pytest.mark.parametrize("control", CONTROLS)
def test_a_subject_that_does_not_change_has_no_amplitude_and_no_score(control):
    changes = [measure(CONTROLS[control](growing(seed))) for seed in SEEDS]
    assert max(change.amplitude for change in changes) < 0.01 and max(change.score for change in changes) < 0.05


@pytest.mark.parametrize("join", JOINS)
def test_going_from_one_picture_to_another_has_no_score(join):
    assert max(measure(JOINS[join](scenery(seed), scenery(seed + 1))).score for seed in SEEDS) < 0.01


@pytest.mark.parametrize("path", [(0.4, 0.6), (0.2, 0.8)], ids=str)
@pytest.mark.parametrize("ground", [scenery(), np.zeros((128, 128, 3))], ids=["busy", "black"])
def test_a_thing_that_only_moves_has_no_score(ground, path):
    assert measure(discs(ground, [0.15] * 16, across=np.linspace(*path, 16))).score < 0.05


@pytest.mark.parametrize("end", [0.6, 1.2], ids=["stays", "passes"])
def test_a_thing_that_comes_into_view_scores_far_below_one_that_grows(end):
    """On a blank ground, what has just come in is as new as what has just grown."""
    path, black = np.linspace(-0.2, end, 16), np.zeros((128, 128, 3))
    assert measure(discs(scenery(), [0.15] * 16, across=path)).score < 0.05
    assert measure(discs(black, [0.15] * 16, across=path)).score < measure(discs(black, 0.15 * TIMES)).score / 5


def test_a_small_subject_keeps_its_score():
    black, radii = np.zeros((128, 128, 3)), 0.08 + 0.22 * TIMES
    large = measure(discs(black, radii))
    small = measure(discs(black, radii / 4))
    assert small.amplitude < large.amplitude / 5 and small.score > 0.95 * large.score > 0.8
    assert measure(on_plain_ground(growing(), 3)).score > 0.75 * measure(growing()).score
    assert measure(discs(scenery(), radii / 4)).score > 0.7 * measure(growing()).score


def test_a_whole_picture_that_changes_colour_scores():
    forest = scenery().mean(axis=2, keepdims=True) / 200 * np.linspace((70, 150, 50), (190, 90, 40), 16)[:, None, None]
    assert measure(forest.astype(np.uint8)).score > 0.8


@pytest.mark.parametrize("seed", SEEDS)
def test_flicker_flashes_and_noise_never_raise_a_score(seed):
    clip, random = growing(seed), np.random.default_rng(seed)
    flash = np.where(np.arange(16) == random.integers(16), 4, 1)
    for spoilt in noisy(clip), exposed(clip, random.uniform(0.7, 1.1, 16)), exposed(clip, flash):
        assert 0.5 < measure(spoilt).score < measure(clip).score + 0.01


@pytest.mark.parametrize("pixels_a_frame", [1, 4, 8, 12])
def test_a_pan_may_leave_the_first_view_behind(pixels_a_frame):
    wide = np.concatenate([scenery(seed) for seed in SEEDS], axis=1)
    assert measure(np.stack([wide[:, i * pixels_a_frame :][:, :128] for i in range(16)])).amplitude < 0.02


def test_a_change_still_counts_under_a_moving_camera_flicker_and_noise():
    steady = measure(filmed(growing())).amplitude
    rough = noisy(exposed(filmed(growing(), pan=0.2, shake=0.01), np.random.default_rng(0).uniform(0.8, 1.1, 16)))
    assert measure(rough).amplitude == pytest.approx(steady, rel=0.2)


def test_ripening_is_not_taken_for_white_balance():
    colours = np.linspace((60, 180, 50), (220, 50, 50), 16)
    assert measure(discs(np.zeros((128, 128, 3)), [0.3] * 16, colours)).amplitude > 0.15


def test_rising_and_sinking_back_counts():
    assert measure(discs(scenery(), 0.08 + 0.22 * np.sin(np.pi * TIMES))).amplitude > 0.2


def test_shuffles_and_cuts_are_incoherent():
    assert max(measure(shuffled(growing(seed))).coherence for seed in SEEDS) < 0.3
    assert measure(cut()).coherence < 0.3
    assert measure(growing()[[0, 0, 0, 1, 1, 14, 14, 15]]).coherence < 0.3


def test_direction_size_and_length_do_not_matter():
    expected = pytest.approx(measure(growing()), abs=0.02)
    assert measure(growing()[::-1]) == expected
    assert measure(growing(size=64)) == expected
    assert measure(growing().repeat(8, axis=1).repeat(8, axis=2)) == expected
    assert measure(growing().repeat(5, axis=0)) == expected


def test_the_best_clip_is_the_one_that_transforms():
    clip = growing()
    rivals = [frozen(clip), CONTROLS["pan"](clip), cut(), clip, shuffled(clip), growing(radius=0.15)]
    assert best([measure(rival) for rival in rivals]) == 3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(2, 1, 1), (3, 5, 900), (4, 900, 2), (40, 33, 47)])
def test_any_clip_scores_between_zero_and_one(shape):
    static = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    assert all(0 <= score <= 1 for score in measure(static))
    assert measure(static * 0) == measure(static | 255) == (0, 1, 0)


def test_one_frame_and_floats_are_refused():
    with pytest.raises(MagicTimeError, match="at least 2 frames"):
        measure(growing()[:1])
    with pytest.raises(ValueError, match="Expected bytes"):
        measure(growing() / 255)


@pytest.mark.parametrize("subject", ["flower", "ice", "tower", "plant"])
def test_amplitude_and_score_follow_the_true_progress_of_the_procedural_footage(subject):
    truth = np.linspace(0, 1, 8)
    found = [measure(example(subject, "red", (0, end), seed=seed)) for seed, end in enumerate(truth)]
    correlation = spearmanr(truth, [change.amplitude for change in found]).statistic
    pan = measure(example(subject, "red", (0.5, 0.5), drift=0.3))
    assert correlation > 0.95 and found[-1].coherence > 0.75 and pan.amplitude < found[-1].amplitude / 3
    early, late = np.split(np.array([change.score for change in found]), 2)  # the score levels off halfway
    assert all(np.diff(early) > 0) and min(late) > early[1] and pan.score < min(late) / 10


@pytest.fixture
def footage():
    if not os.environ.get("MAGICTIME_FOOTAGE"):
        pytest.skip("Set MAGICTIME_FOOTAGE to a folder of the sample footage.")
    return lambda name: sample_frames(Clip(Path(os.environ["MAGICTIME_FOOTAGE"], f"{name}.mp4")), 320)


@pytest.mark.parametrize("name", ["flower", "sourdough", "lettuce", "embryo"])
def test_real_time_lapses_beat_their_controls(footage, name):
    frames = footage(name)
    real = measure(frames)
    assert real.amplitude > 0.1
    controls = {label: round(measure(control(frames)).amplitude, 3) for label, control in CONTROLS.items()}
    jumbled = measure(shuffled(frames)).coherence
    assert max(controls.values()) < 0.02 and jumbled < real.coherence - 0.15


def test_real_cuts_are_incoherent_and_running_water_is_no_change(footage):
    assert all(measure(footage(name)).coherence < 0.2 for name in ["film_cuts", "edit_3cuts", "edit_5cuts"])
    assert measure(footage("edit_jumpcut")).coherence < 0.5 < measure(footage("edit_nights")).coherence
    assert measure(footage("stream")).amplitude < 0.01


def test_real_movement_and_edits_score_far_below_real_growth(footage):
    others = ["stream", "cars", "bunny", "film_cuts", "edit_3cuts", "edit_5cuts", "edit_jumpcut", "edit_crossfade"]
    scores = {name: measure(footage(name)).score for name in ["flower", "sourdough", *others]}
    assert max(scores[name] for name in others) < min(scores["flower"], scores["sourdough"]) / 3, scores
