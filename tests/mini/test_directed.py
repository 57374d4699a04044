"""What directing promises, on the trained `mini`. The figures are those of benchmarks/directing.py."""

import numpy as np
import pytest

from benchmarks import films
from benchmarks.directing import Case, change, chapters, jump

pytestmark = pytest.mark.slow

CASES = [Case(0), Case(2)]


def mean(clips, figure):
    return np.mean([change(clip)[figure] for clip in clips])


@pytest.fixture(scope="module")
def plain():
    return [case.clip() for case in CASES]


def test_a_clip_leaves_its_picture_smoothly_and_still_transforms(plain):
    clips = [case.clip(start_image=case.truth[0]) for case in CASES]
    assert np.mean([jump(clip, [0]) for clip in clips]) <= 2
    assert mean(clips, "amplitude") >= 0.8 * mean(plain, "amplitude")


def test_a_draft_keeps_amplitude_and_coherence(plain):
    drafts = [case.clip(preset="draft") for case in CASES]
    for figure in "amplitude", "coherence":
        assert mean(drafts, figure) >= 0.9 * mean(plain, figure)


def test_seams_do_not_show_and_colour_holds_over_five_chapters():
    ((_, _, figures),) = chapters(CASES[0])
    assert figures["worst seam"] <= 2 and figures["drift"] <= 5


def test_restyled_footage_keeps_its_own_change():
    backwards = CASES[0].truth[::-1]
    assert change(CASES[0].clip(restyle=backwards))["true change"] <= -0.7


def test_infill_is_nearer_the_truth_than_optical_flow():
    figures = {name: each for name, _, each in films.infill(Case(101))}
    for measure in "from truth", "from nearest":
        assert figures["token"][measure] < figures["flow"][measure]
    assert figures["no token"]["from nearest"] < figures["flow"]["from nearest"]
