from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from magictime_core.diffusion.prompts import TAGS
from training.config import load_config
from training.footage import Clip
from training.samples import Sampler, held_out_clips
from training.video_footage import buckets, nearest_bucket

CLIPS = [
    Clip("steady", "a bud opens", 400, (64, 64), title="Flower"),
    Clip("edited", "ice melts", 400, (96, 64), cuts=(50, 100, 200, 300), title="Ice"),
    Clip("ordinary", "a car passes", 400, (64, 96), timelapse=False, title="Car"),
]


def sampler(tags="", frames=16, stage=None, **changes):
    config = load_config(None, {"temporal": {"batch": 4000, **(stage or {})}, **changes})
    return Sampler("temporal", CLIPS, range(3), config, config.temporal, frames, tags)


def is_whole(sample):
    return (sample.view.frames[0], sample.view.frames[-1]) == (0, 399)


def share(flags):
    return np.mean(list(flags))


def test_frames_follow_equation_10_and_ordinary_clips_are_mixed_in():
    samples = sampler(stage={"ordinary_share": 0.2, "tagged": False}).samples(0)
    steady, edited, ordinary = ([each for each in samples if each.view.clip == clip] for clip in range(3))
    assert share(map(is_whole, steady)) == pytest.approx(0.9, abs=0.03)
    assert share(map(is_whole, edited)) == pytest.approx(0.1, abs=0.03)
    assert {tuple(np.diff(each.view.frames)) for each in ordinary} == {(4,) * 15}
    assert len(ordinary) / len(samples) == pytest.approx(0.2, abs=0.03)
    assert share(each.caption == "" for each in samples) == pytest.approx(0.1, abs=0.02)
    assert not any(TAGS in each.caption for each in samples)


def test_tags_go_on_time_lapses_only_and_their_absence_on_windows():
    samples = sampler(TAGS, stage={"untagged_share": 0.4, "caption_dropout": 0}).samples(0)
    assert {each.caption for each in samples if each.view.clip == 2} == {"a car passes"}
    steady = [each for each in samples if each.view.clip == 0]
    assert {each.caption for each in steady} == {"a bud opens", f"{TAGS}, a bud opens"}
    untagged = [each for each in steady if TAGS not in each.caption]
    assert len(untagged) / len(steady) == pytest.approx(0.4, abs=0.04)
    assert not any(map(is_whole, untagged))


@pytest.mark.parametrize("choice, whole", [("uniform", 1), ("window", 0)])
def test_ablations_of_frame_choice(choice, whole):
    assert share(map(is_whole, sampler(frame_choice=choice, stage={"batch": 200}).samples(0))) == whole


def test_titles_can_stand_in_for_captions():
    assert sampler(captions="title").captions() == ["", "Car", "Flower", "Ice"]


@pytest.mark.parametrize("frames", [1, 16])
@pytest.mark.parametrize("ordinary", [0, 0.5, 1])
def test_every_sample_was_announced_for_caching(frames, ordinary):
    source = sampler(TAGS, frames, {"batch": 500, "untagged_share": 0.3, "ordinary_share": ordinary})
    samples = source.samples(3)
    assert {each.view for each in samples} <= set(source.views())
    assert {each.caption for each in samples} <= set(source.captions())


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(1, 20), st.integers(1, 8), st.integers(1, 5))
def test_processes_share_out_each_sample_exactly_once(batch, micro_batch, processes):
    source = sampler(stage={"batch": batch, "micro_batch": micro_batch})
    samples = source.samples(7)
    shares = [source.batches(samples, process, processes) for process in range(processes)]
    assert len(set(map(len, shares))) == 1
    real = [each for batches in shares for each in batches if each.weight]
    assert Counter(sample for each in real for sample in each.samples) == Counter(samples)
    assert sum(each.weight for each in real) == pytest.approx(1)
    for each in real:
        assert len(each.samples) <= micro_batch
        assert len({CLIPS[sample.view.clip].size for sample in each.samples}) == 1


def test_a_small_dataset_is_not_held_out_and_a_large_one_only_a_little():
    config = load_config(None, {"held_out": 0.05})
    assert [len(held_out_clips(CLIPS[:1] * count, config)) for count in (5, 40, 5000)] == [0, 2, 32]


@pytest.mark.parametrize(
    "shape, bucket",
    [((1920, 1080), (704, 384)), ((1080, 1920), (384, 704)), ((640, 480), (576, 448)), ((90, 91), (512, 512))],
)
def test_buckets_keep_shape_and_area(shape, bucket):
    assert nearest_bucket(buckets(512, 512, 8), *shape) == bucket
