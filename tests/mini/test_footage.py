"""The judge reads back what the footage was drawn with, and captions tell the truth."""

import numpy as np
import pytest
import torch

from training.mini import captions
from training.mini.footage import LENGTH, example, names, ordinary, time_lapse
from training.mini.judge import judge
from training.mini.scenes import COLOURS, SUBJECTS

WHOLE = np.linspace(0, LENGTH - 1, 16).round().astype(int).tolist()


@pytest.mark.parametrize("subject", SUBJECTS)
@pytest.mark.parametrize("colour", COLOURS)
def test_the_judge_reads_subject_colour_and_progress(subject, colour):
    verdict = judge(example(subject, colour, seed=len(subject + colour)))
    assert (verdict.subject, verdict.colour, verdict.dusk) == (subject, colour, True)
    assert verdict.progress == pytest.approx(torch.linspace(0, 1, 16).tolist(), abs=0.11)
    assert verdict.fit > 0.93


@pytest.mark.parametrize("subject", SUBJECTS)
def test_change_is_signed_and_a_pan_is_none(subject):
    assert judge(example(subject, "red", span=(1, 0))).change < -0.85
    assert abs(judge(example(subject, "red", span=(0.5, 0.5), drift=0.3)).change) < 0.06


def test_the_judge_is_not_pleased_by_noise_or_a_change_of_colour():
    assert judge(np.random.default_rng(0).integers(256, size=(16, 96, 96, 3), dtype=np.uint8)).fit < 0.6
    assert judge(np.concatenate([example("ice", "red")[:8], example("ice", "pink")[8:]])).colour == "mixed"


def test_the_base_never_sees_dusk():
    for seed in range(16):
        clip = ordinary(seed, dusk=0)
        verdict = judge(clip.frames([0, 60]))
        assert (verdict.subject, verdict.colour, verdict.dusk) == (*names(clip.shots), False)


def test_only_whole_time_lapses_change():
    for seed in range(8):
        clip = time_lapse(seed)
        assert judge(clip.frames(WHOLE)).change == pytest.approx(clip.span[1] - clip.span[0], abs=0.13)
        assert abs(judge(clip.frames([300, 360])).change) < 0.15
        assert abs(judge(ordinary(seed).frames([0, 60])).change) < 0.11  # size and progress are hard to tell apart


def test_captions_name_the_colour_and_any_part_of_the_change():
    for clip in map(time_lapse, range(100)):
        subject, colour = names(clip.shots)
        assert colour in clip.caption and colour not in clip.title
        if clip.span != (0, 1):
            start, end = (captions.STAGES[subject][int(2 * progress)] for progress in clip.span)
            assert clip.caption.endswith(f"from {start} to {end}")


def test_cuts_are_where_the_view_changes():
    clip = next(clip for clip in map(ordinary, range(20)) if clip.cuts)
    jumps = clip.scenes(range(LENGTH)).sun.diff().nonzero().flatten() + 1
    assert jumps.tolist() == clip.cuts
