"""How much each noise level counts in the loss."""

from types import SimpleNamespace

import pytest
import torch

from magictime_core.backbones.catalogue import ROWS, spec_of
from training.config import load_config
from training.losses import Objective


def loss_of_wrong_picture(spec, timestep, weighted):
    """Of a network that predicts the noise as if every latent were 1, where they are 0."""
    schedule, noise = spec.schedule, torch.randn(2, 4, 1, 2, 2, generator=torch.Generator().manual_seed(0))
    prediction = noise - 1 / schedule.all_sigmas[timestep]
    backbone = SimpleNamespace(spec=spec, embed_progress=None, predict=lambda *_: prediction)
    objective = Objective(backbone, None, None, temporal=True, weighted=weighted)
    return objective.error(noise, torch.full((2,), timestep), None, None, noise).item()


def test_a_wrong_picture_counts_at_high_noise_on_open_sora():
    spec = spec_of("open-sora-plan")
    for sigma in 3, 6, 9:
        timestep = spec.schedule.timestep(sigma)
        assert loss_of_wrong_picture(spec, timestep, weighted=False) == pytest.approx(sigma**-2, rel=0.02)
        assert loss_of_wrong_picture(spec, timestep, weighted=True) == pytest.approx(1 + sigma**-2, rel=0.02)
    assert spec.schedule.loss_weights(torch.arange(1000)).max() == 100


def test_other_models_weigh_all_timesteps_alike():
    for spec in [spec_of("sd15"), *(row for row in ROWS if row.family != "open-sora-plan")]:
        assert (spec.schedule.loss_weights(torch.arange(1000)) == 1).all(), spec.name


@pytest.mark.parametrize("preset", ["transformer-12gb", "transformer-24gb"])
def test_transformers_keep_their_own_noise_levels(preset):
    config = load_config(overrides={"model": "wan2.1-1.3b", "preset": preset})
    assert [config.stage(kind).high_noise for kind in ("spatial", "temporal", "text")] == [1, 1, 1]
    assert config.spatial.tagged and config.temporal.steps == 2000
