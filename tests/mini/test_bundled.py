"""What the bundled weights can do. `python -m training.mini score` measures the same on many more seeds."""

import pytest
import torch

from magictime_core import Pipeline
from magictime_core.weights.models import MINI
from training.mini.captions import STAGES
from training.mini.judge import judge
from training.mini.scores import CURVES, summary, trials

pytestmark = pytest.mark.slow
SEEDS = range(500, 504)


@pytest.fixture(scope="module")
def mini():
    return Pipeline.from_pretrained("mini")


@pytest.fixture(scope="module")
def without_t():
    return Pipeline.from_pretrained("mini", temporal_strength=0)


def test_it_is_small():
    assert sum(path.stat().st_size for path in MINI.iterdir()) <= 16e6


def test_each_subject_changes_the_right_way(mini):
    results = trials(mini, SEEDS, "auto")
    for trial in results:
        assert (trial.verdict.subject, trial.verdict.colour) == (trial.subject, trial.colour)
        assert trial.verdict.change >= 0.8
        assert trial.verdict.dusk and trial.verdict.fit > 0.9
    scores = summary(results)
    assert scores["change"].value >= 0.9 and scores["wobble"].value < 0.05 and scores["off"].value < 0.04


@pytest.mark.parametrize("curve", CURVES)
def test_it_follows_a_curve(mini, curve):
    assert summary(trials(mini, SEEDS, "auto", progress=curve, steps=5))["off"].value < 0.04


def test_nothing_changes_without_adapter_t(without_t):
    assert summary(trials(without_t, SEEDS, "auto", steps=5))["any change"].value < 0.05


def test_nothing_changes_without_the_tags(mini):
    assert summary(trials(mini, SEEDS, "off"))["any change"].value < 0.05


def test_the_look_comes_from_the_adapters():
    base = Pipeline.from_pretrained("mini", spatial_strength=0, temporal_strength=0, text_strength=0)
    assert not trials(base, SEEDS[:1], "off")[0].verdict.dusk


@pytest.mark.parametrize("stage", range(3))
def test_it_knows_the_stages(mini, stage):
    video = mini(f"a blue flower blooms, {STAGES['flower'][stage]}", seed=stage, tags="off", steps=5)
    assert judge(video.frames).progress == pytest.approx([stage / 2] * 16, abs=0.16)


def test_unknown_words_do_no_harm(mini):
    prompt = "stunning footage: a pink plant grows" + ", shot on film by my aunt during her holidays in Portugal" * 3
    verdict = judge(mini(prompt, negative="worst quality, low quality, letterboxed").frames)
    assert (verdict.subject, verdict.colour) == ("plant", "pink") and verdict.change >= 0.7


def test_unknown_words_have_distinct_embeddings(mini):
    states = mini.backbone.encode_text(["bread", "candle", "glacier", "rusts", "burns", "ripens"])[:, 1]
    assert torch.pdist(states).min() > 0.05 * states.norm(dim=1).mean()
