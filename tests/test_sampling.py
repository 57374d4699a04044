"""Schedules and solvers against diffusers' schedulers."""

import diffusers
import pytest
import torch

from magictime_core.backbones.catalogue import spec_of
from magictime_core.backbones.sd15.text import END, tokenize
from magictime_core.diffusion.keyframes import corrected
from magictime_core.diffusion.prompts import TAGS, chosen_tags, escaped, weighted_segments, with_tags
from magictime_core.diffusion.schedules import Discrete, Flow
from magictime_core.diffusion.solvers import SOLVERS, solve
from magictime_core.diffusion.steps import choose_steps
from magictime_core.errors import MagicTimeError
from tests.harness.schedulers import flow_unipc

BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "linear"}
VELOCITY = {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
EPSILON, V_PREDICTION, WAN = Discrete(), Discrete("v_prediction"), Flow(5.0)
SCHEDULES = pytest.mark.parametrize("schedule", [EPSILON, V_PREDICTION, WAN], ids=["epsilon", "v", "flow"])
DDIM = {
    EPSILON: diffusers.DDIMScheduler(**BETAS, clip_sample=False, steps_offset=1),
    V_PREDICTION: diffusers.DDIMScheduler(**BETAS, clip_sample=False, **VELOCITY),
}


def noise(generator=None):
    return torch.randn(4, 5, 8, 8, generator=generator or torch.Generator().manual_seed(1))


def network(x, timestep):
    return torch.tanh(x.roll(1, 1) + int(timestep) / 1000)


def denoiser(schedule):
    def denoise(x, step):
        prediction = network(x * schedule.input_scale(step.sigma), schedule.timestep(step.sigma))
        return schedule.denoised(x, prediction, step.sigma)

    return denoise


def sampled(schedule, steps, solver):
    generator = torch.Generator().manual_seed(1)
    x = noise(generator) / schedule.input_scale(steps[0].sigma)
    return solve(denoiser(schedule), x, steps, SOLVERS[solver](lambda: noise(generator)), lambda *_: None)


@pytest.mark.parametrize(
    ("schedule", "solver", "count", "peer"),
    [
        *[(EPSILON, "ddim", count, DDIM[EPSILON]) for count in (1, 25, 30)],
        (V_PREDICTION, "ddim", 10, DDIM[V_PREDICTION]),
        (EPSILON, "euler", 4, diffusers.EulerDiscreteScheduler(**BETAS, timestep_spacing="trailing")),
        (EPSILON, "dpmpp_2m", 8, diffusers.DPMSolverMultistepScheduler(**BETAS, timestep_spacing="trailing")),
        *[(EPSILON, "lcm", count, diffusers.LCMScheduler(**BETAS)) for count in (4, 6)],
        *[(WAN, "unipc", count, flow_unipc(5.0)) for count in (1, 2, 3, 20)],
        (spec_of("cogvideox-2b").schedule, "ddim", 10, diffusers.CogVideoXDDIMScheduler(**VELOCITY, snr_shift_scale=3)),
    ],
)
def test_each_solver_is_diffusers(schedule, solver, count, peer):
    generator = torch.Generator().manual_seed(1)
    peer.set_timesteps(count)
    wanted, more = noise(generator), {"generator": generator} if solver == "lcm" else {}
    if solver == "euler":  # diffusers starts it from sigma, where DDIM's unit variance is a third of a percent more
        wanted = wanted * (1 + peer.sigmas[0] ** 2).sqrt()
    for timestep in peer.timesteps:
        prediction = network(peer.scale_model_input(wanted, timestep), timestep)
        wanted = peer.step(prediction, timestep, wanted, **more).prev_sample
    found = sampled(schedule, choose_steps(schedule, count, 1.0, solver), solver)
    assert (found - wanted).norm() / wanted.norm() < 5e-4


def test_four_steps_of_euler_on_wan_are_those_of_its_distillation():
    times = [sigma / (1 + sigma) for sigma, *_ in choose_steps(WAN, 4, 1.0, "euler")]
    assert times == pytest.approx([1, 0.9375, 0.8333, 0.625], abs=1e-4)


@pytest.mark.parametrize("schedule", DDIM)
def test_training_adds_the_noise_of_ddpm(schedule):
    latents, added = torch.randn(2, 3, 4, 8, generator=torch.Generator().manual_seed(0))
    noisy, timesteps, _ = schedule.add_noise(latents, added, torch.tensor([0.9999, 0.625, 0.0]))
    assert timesteps.tolist() == [0, 375, 999]
    torch.testing.assert_close(noisy, DDIM[schedule].add_noise(latents, added, timesteps), atol=1e-4, rtol=0)


def test_wan_trains_on_the_noise_levels_and_inputs_of_the_flow_scheduler():
    peer = diffusers.FlowMatchEulerDiscreteScheduler(shift=5)
    latents, added = torch.randn(2, 3, 4, 8, generator=torch.Generator().manual_seed(0))
    noisy, timesteps, _ = WAN.add_noise(latents, added, torch.tensor([0.9, 0.5, 0.1]))
    torch.testing.assert_close(timesteps, peer.timesteps[[100, 500, 900]])
    torch.testing.assert_close(noisy, peer.scale_noise(latents, peer.timesteps[[100, 500, 900]], added))


def test_cogvideox_sees_pure_noise_at_its_last_timestep():
    latents, added = noise()[None], noise().flip(0)[None]
    noisy, timesteps, target = spec_of("cogvideox-5b").schedule.add_noise(latents, added, torch.tensor([0.0001]))
    assert timesteps == 999 and torch.equal(noisy, added) and torch.equal(target, -latents)


@SCHEDULES
def test_sampling_reads_the_training_target_as_the_clean_latents(schedule):
    latents, added = torch.randn(2, 3, 4, 8, generator=torch.Generator().manual_seed(0))
    for clean, noisy, timestep, target in zip(
        latents, *schedule.add_noise(latents, added, torch.tensor([0.1, 0.6, 0.99]))
    ):
        sigma = timestep.item() / (1000 - timestep.item()) if schedule is WAN else schedule.all_sigmas[timestep]
        estimate = schedule.denoised(noisy / schedule.input_scale(sigma), target, sigma)
        torch.testing.assert_close(estimate, clean, atol=1e-4, rtol=0)


@SCHEDULES
@pytest.mark.parametrize("spacing", ["own", "trailing", "lcm"])
def test_every_step_count_falls_steadily_to_zero(schedule, spacing):
    for count in *range(1, 1000, 7), 50, 51, 999:
        sigmas = schedule.sigmas(count, spacing)
        assert len(sigmas) == count + 1 and sigmas[-1] == 0 and sigmas == sorted(set(sigmas), reverse=True)


@SCHEDULES
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("preset", ["standard", "draft"])
def test_every_choice_of_steps_can_be_solved(schedule, solver, preset):
    for count in 1, 2, 3, 25:
        for strength in 0.01, 0.6, 1:
            steps = choose_steps(schedule, count, 8.0, solver, preset, strength)
            assert steps[0].cfg == 8 and steps[-1].next_sigma == 0 and sampled(schedule, steps, solver).isfinite().all()


@pytest.mark.parametrize("shift", [3, 12])
def test_restyling_starts_from_about_the_same_noise_on_wan_as_on_sd15(shift):
    flow, sd15 = (choose_steps(each, 50, 1.0, "ddim", strength=0.4)[0].sigma for each in (Flow(shift), EPSILON))
    assert 0.8 * sd15 < flow < 1.1 * sd15


def test_a_draft_of_the_papers_settings_takes_16_passes():
    steps = choose_steps(EPSILON, 25, 8.0, "dpmpp_2m", "draft")
    assert sum(2 if step.cfg > 1 else 1 for step in steps) == 16
    assert [step.restart for step in steps] == [False] * 6 + [True] + [False] * 3


@SCHEDULES
@pytest.mark.parametrize("solver", ["ddim", "dpmpp_2m", "unipc"])
def test_keyframes_end_on_their_pictures_and_stay_on_the_schedule(schedule, solver):
    added, (start, end), seen = noise(), noise().flip(0).unbind(1)[:2], []
    keyframes, steps = {0: start, 4: end}, choose_steps(schedule, 12, 2.0, solver)
    x = corrected(torch.zeros_like(added), keyframes) + steps[0].sigma * added

    def denoise(x, step):
        return corrected(denoiser(schedule)(x, step), keyframes)

    latents = solve(denoise, x, steps, SOLVERS[solver](None), lambda x, _: seen.append(x[:, 0]))
    assert torch.equal(latents[:, 0], start) and torch.equal(latents[:, -1], end)
    for x, step in zip(seen, steps):
        torch.testing.assert_close(x, start + step.next_sigma * added[:, 0], atol=1e-3, rtol=0)


def test_one_nan_is_an_error_not_a_black_clip():
    def broken(x, step):
        return x.index_fill(0, torch.tensor(0), torch.nan)

    with pytest.raises(MagicTimeError, match="non-finite"):
        solve(broken, torch.ones(3), choose_steps(EPSILON, 2, 1, "ddim"), SOLVERS["ddim"](None), lambda *_: None)


@pytest.mark.parametrize("words", [0, 1, 75, 76, 200])
def test_no_word_is_dropped_unless_official(words):
    prompt = [(" flower" * words, 1.0)]
    assert (tokenize(prompt)[0][:, 1:] != END).sum() == words
    assert (tokenize(prompt, cut=True)[0][:, 1:] != END).sum() == min(words, 75)


def test_brackets_give_weights_unless_escaped():
    assert weighted_segments("a (red (wet:2) rose) b:c") == [
        ("a ", 1),
        ("red ", 1.1),
        ("wet", 2),
        (" rose", 1.1),
        (" b:c", 1),
    ]
    assert weighted_segments(escaped("a (red:2) rose")) == [("a (red:2) rose", 1)]


def test_tags_follow_the_adapter_and_come_once():
    assert [chosen_tags(choice, "") for choice in ("auto", "on", "off")] == ["", TAGS, ""]
    assert [chosen_tags(choice, "mine") for choice in ("auto", "on", "off")] == ["mine", "mine", ""]
    assert with_tags(with_tags("ice melts")) == f"{TAGS}, ice melts"
    assert with_tags("ice melts", "") == "ice melts"
