"""The default recipe's samples, and which runs get that recipe."""

import numpy as np
import pytest

from magictime_core.diffusion.prompts import TAGS
from magictime_core.weights.adapter_files import read_adapter
from training.config import load_config
from training.footage import Clip, stills_of
from training.record import VERSION_1_SETTINGS, adapter_path
from training.spans import ORDINARY_CHANGE, SpanSampler

CLIPS = [
    Clip("long", "a bud opens", 900, (64, 64), mirror=True),
    Clip("short", "ice melts", 12, (64, 64)),
    Clip("ordinary", "a street", 200, (64, 64), timelapse=False),
    Clip("old", "a tower rises", 9, (64, 64)),
]


def drawn(frames, ratio):
    config = load_config(
        overrides={"model": "sd15", "preset": "8gb", "temporal": {"batch": 300, "untagged_share": 0.2}}
    )
    sampler = SpanSampler("t", CLIPS, range(3), config, config.temporal, frames, TAGS, None, ratio, rehearsed=[3])
    return sampler, sampler.samples(0)


@pytest.mark.parametrize(("frames", "ratio"), [(1, 1), (9, 1), (1, 4), (9, 4)])
def test_every_sample_is_cached_and_its_token_tells_the_truth(frames, ratio):
    sampler, samples = drawn(frames, ratio)
    split = stills_of if ratio == 1 else list
    assert set(split([sample.view for sample in samples])) <= set(split(sampler.views()))
    assert {sample.caption for sample in samples} <= set(sampler.captions())
    for sample in samples:
        clip = CLIPS[sample.view.clip]
        truth = np.array(sample.view.frames) / (clip.frames - 1)
        if sample.progress:
            assert clip.timelapse and sample.progress == pytest.approx(truth[::ratio])
        elif clip.timelapse:
            assert np.ptp(truth) <= ORDINARY_CHANGE
        assert not sample.caption or sample.caption.startswith(TAGS) == bool(sample.progress)


def test_clips_run_either_way_over_any_span_and_half_are_rehearsed():
    _, samples = drawn(9, 1)
    changes = np.array([sample.progress[-1] - sample.progress[0] for sample in samples if sample.progress])
    assert {-1, 0, 1} <= set(changes) and ((changes > 0.2) & (changes < 0.8)).any()
    assert np.mean([sample.view.clip == 3 for sample in samples]) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("settings", [{"version": 1}, {"preset": "paper"}, {"frame_choice": "window"}])
def test_the_papers_recipe_stays_where_it_was_asked_for(settings):
    config = load_config(overrides=settings)
    assert (config.recipe, config.keyframes, config.temporal.tagged, config.text.high_noise) == ("paper", 8, False, 1)
    assert load_config().recipe == "progress"


def test_a_run_of_version_1_keeps_its_schedule():
    config = load_config(overrides={"text": {"steps": 7}}).with_defaults(VERSION_1_SETTINGS)
    assert (config.recipe, config.temporal.steps, config.text.steps) == ("paper", 1500, 7)


@pytest.mark.slow
def test_further_training_carries_the_token_and_the_old_prompts_on(run, unbroken, tmp_path):
    old = read_adapter(adapter_path(unbroken, "temporal"), "temporal")
    out = run(start_from=str(unbroken), stages=["temporal"], steps=1, keep_prompts="a bud opens").out
    new = read_adapter(adapter_path(out, "temporal"), "temporal")
    assert old.progress.any() and not new.progress.equal(old.progress)
    assert "a bar grows" in old.prompts and {"a bar grows", "a bud opens"} <= set(new.prompts)
