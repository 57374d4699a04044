import numpy as np
import pytest
from scipy import linalg, stats

from magictime_core.evaluation import frechet
from magictime_core.evaluation.intervals import bootstrap, student


def features(seed, clips, rows, width, shift=0.0):
    random = np.random.default_rng(seed)
    return list(random.normal(size=(clips, rows, width)) @ random.normal(size=(width, width)) + shift)


def textbook(first, second):
    a, b = np.concatenate(first), np.concatenate(second)
    one, two = np.cov(a.T), np.cov(b.T)
    return np.square(a.mean(0) - b.mean(0)).sum() + np.trace(one + two - 2 * linalg.sqrtm(one @ two).real)


@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
@pytest.mark.parametrize("sizes", [(5, 7), (5, 100), (100, 90), (1500, 1024)], ids=str)
def test_the_distance_equals_the_textbook_formula(sizes):
    """With fewer rows than features, with more, and with more than one block of them."""
    first, second = features(0, sizes[0], 4, 40, shift=1e4), features(1, sizes[1], 4, 40, shift=1e4 + 1)
    found = frechet.distance(frechet.fit(iter(first)), frechet.fit(iter(second)))
    assert found == pytest.approx(textbook(first, second), rel=1e-6)


@pytest.mark.slow
def test_the_distance_equals_torchmetrics():
    fid = pytest.importorskip("torchmetrics.image.fid")
    import torch

    identity = torch.nn.Identity()
    identity.num_features = 24
    theirs = fid.FrechetInceptionDistance(identity)
    first, second = features(0, 30, 16, 24), features(1, 20, 16, 24)
    theirs.update(torch.tensor(np.concatenate(first)), real=False)
    theirs.update(torch.tensor(np.concatenate(second)), real=True)
    assert frechet.frechet(first, second).value == pytest.approx(theirs.compute().item(), rel=1e-6)


def test_a_set_is_no_distance_from_itself():
    clips = features(0, 6, 4, 40)
    assert frechet.frechet(clips, clips).value == pytest.approx(0, abs=1e-8)


def test_the_distances_interval_is_as_wide_as_its_spread_over_fresh_samples():
    random = np.random.default_rng(0)

    def draw(shift):  # a clip's frames are nearly alike, so resampling frames would give too narrow an interval
        return list(random.normal(shift, 1, (80, 1, 4)) + random.normal(0, 0.1, (80, 8, 4)))

    spread = np.std([frechet.distance(frechet.fit(draw(0)), frechet.fit(draw(1))) for _ in range(200)])
    estimate = frechet.frechet(draw(0), draw(1))
    assert (estimate.high - estimate.low) / 2 == pytest.approx(1.96 * spread, rel=0.3)
    assert estimate.samples == 80


def test_the_bootstrap_agrees_with_scipy():
    values = np.random.default_rng(0).exponential(size=60)
    theirs = stats.bootstrap([values], np.mean, method="percentile", random_state=0).confidence_interval
    assert bootstrap(values) == pytest.approx((values.mean(), theirs.low, theirs.high, 60), abs=0.025)


@pytest.mark.parametrize("count", [2, 3, 8, 40])
def test_the_interval_holds_the_true_mean_19_times_in_20_however_few_the_samples(count):
    estimates = [student(values, 0, 1) for values in np.random.default_rng(0).normal(0.5, 0.1, (2000, count))]
    assert np.mean([0 <= each.low <= 0.5 <= each.high <= 1 for each in estimates]) == pytest.approx(0.95, abs=0.015)


def test_one_sample_has_no_interval():
    assert f"{student([0.5], 0, 1):.2f}" == f"{student([0.5, 0.5], 0, 1):.2f}" == "0.50"
    assert f"{bootstrap([0.5]):.2f}" == "0.50"
    assert f"{bootstrap([0.5, 0.5]):.1f}" == "0.5 [0.5, 0.5]"
