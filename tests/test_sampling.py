"""The schedule and the sampling loop against diffusers' DDIM."""

import pytest
import torch
from diffusers import DDIMScheduler

from magictime_core import sampling, schedule
from magictime_core.errors import MagicTimeError
from magictime_core.model.text import END, tokenize
from magictime_core.prompts import TAGS, chosen_tags, with_tags

PEERS = {
    "noise": {"steps_offset": 1},
    "velocity": {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True, "timestep_spacing": "trailing"},
}


def peer(objective):
    return DDIMScheduler(beta_start=0.00085, beta_end=0.012, clip_sample=False, **PEERS[objective])


def network(x, timestep):
    return torch.tanh(x.roll(1, 0) + timestep / 1000)


@pytest.mark.parametrize(("objective", "steps"), [("noise", 25), ("noise", 30), ("noise", 1), ("velocity", 10)])
def test_sampling_is_ddim(objective, steps):
    scheduler, noise = peer(objective), sampling.draw_noise(1, 4, 64, 64)
    scheduler.set_timesteps(steps)
    wanted = noise
    for timestep in scheduler.timesteps:
        wanted = scheduler.step(network(wanted, timestep), timestep, wanted).prev_sample

    def denoise(x, sigma):
        prediction = network(x / (1 + sigma**2) ** 0.5, schedule.timestep_at(sigma, objective))
        return schedule.clean_estimate(x, prediction, sigma, objective)

    sigmas = schedule.sigmas(steps, objective)
    found = sampling.sample(denoise, sampling.starting_point(noise, sigmas[0].item()), sigmas)
    assert (found - wanted).norm() / wanted.norm() < 5e-4


@pytest.mark.parametrize("objective", PEERS)
def test_training_and_sampling_share_the_schedule(objective):
    clean, noise = torch.randn(2, 3, 4, 8, generator=torch.Generator().manual_seed(0))
    steps = torch.tensor([0, 400, 900])
    noisy, target = schedule.noised(clean, noise, steps, objective)
    torch.testing.assert_close(noisy, peer(objective).add_noise(clean, noise, steps), atol=1e-4, rtol=0)
    for row, sigma in enumerate(schedule.all_sigmas(objective)[steps].tolist()):
        estimate = schedule.clean_estimate(noisy[row] * (1 + sigma**2) ** 0.5, target[row], sigma, objective)
        torch.testing.assert_close(estimate, clean[row], atol=1e-4, rtol=0)


@pytest.mark.parametrize("objective", PEERS)
def test_every_step_count_falls_steadily_to_zero(objective):
    for steps in range(1, 1000):
        sigmas = schedule.sigmas(steps, objective)
        assert len(sigmas) == steps + 1 and sigmas[-1] == 0 and (sigmas.diff() < 0).all()


def test_one_nan_is_an_error_not_a_black_clip():
    with pytest.raises(MagicTimeError, match="non-finite"):
        sampling.sample(lambda x, _: x.index_fill(0, torch.tensor(0), torch.nan), torch.ones(3), schedule.sigmas(2))


@pytest.mark.parametrize("words", [0, 1, 75, 76, 200])
def test_no_word_is_dropped_unless_official(words):
    prompt = " flower" * words
    assert (tokenize(prompt)[:, 1:] != END).sum() == words
    assert (tokenize(prompt, official=True)[:, 1:] != END).sum() == min(words, 75)


def test_tags_follow_the_adapter_and_come_once():
    assert [chosen_tags(choice, "") for choice in ("auto", "on", "off")] == ["", TAGS, ""]
    assert [chosen_tags(choice, "mine") for choice in ("auto", "on", "off")] == ["mine", "mine", ""]
    assert with_tags(with_tags("ice melts")) == f"{TAGS}, ice melts"
    assert with_tags("ice melts", "") == "ice melts"
