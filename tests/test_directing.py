"""Pictures, stages, length, chapters, restyling and drafts on the command line: that each does what it is told."""

import weakref
from itertools import pairwise

import numpy as np
import pytest
import torch
from diffusers import DPMSolverMultistepScheduler
from PIL import Image

from benchmarks.random_transformers import write_small
from magictime_core import sampling, schedule
from magictime_core.chapters import as_chapters, continued
from magictime_core.directing import Given, direct
from magictime_core.errors import MagicTimeError
from magictime_core.generation import ModelChoice, load_generator
from magictime_core.presets import plan_steps
from magictime_core.video.clips import Clip
from magictime_core.video.pictures import read_picture
from magictime_core.video.read import probe, stream_frames
from magictime_core.video.write import read_settings, write_video
from tests.test_generate import PROMPT, SMALL, clip_of, generate
from training.mini.footage import example

QUICK = ["--model", "mini", "--frames", 4, "--size", 64, "--steps", 2]
OBJECTIVES = pytest.mark.parametrize("objective", ["noise", "velocity"])


@pytest.fixture(scope="module")
def mini():
    return load_generator(ModelChoice("mini"))


@pytest.fixture(scope="module")
def flower():
    return example("flower", "red", size=64)


def frames_at(path):
    return np.stack(list(stream_frames(Clip(path))))


def gap(one, other):
    return np.abs(one.astype(int) - other).max()


def round_trip(generator, frames):
    backbone = generator.backbone
    latents = backbone.given(generator.request(PROMPT, **SMALL, footage=frames)).footage
    return ((backbone.decode(latents) + 1) * 127.5).clamp(0, 255).round().numpy()


def toy(x, sigma, cfg=1.0):
    return torch.tanh((x + x.roll(1, 0)) / (1 + sigma**2) ** 0.5)


@OBJECTIVES
@pytest.mark.parametrize("preset", ["standard", "draft"])
def test_pinned_frames_end_on_their_pictures_and_stay_on_the_schedule(objective, preset):
    noise, (start, end) = sampling.draw_noise(0, 5, 64, 64), sampling.draw_noise(1, 2, 64, 64).split(1)
    plan, seen = plan_steps(12, objective, preset), []
    latents = direct(toy, noise, plan, 2.0, Given(start, end), lambda _, x, __: seen.append(x[0]))
    assert torch.equal(latents[[0, -1]], torch.cat([start, end]))
    for x, sigma in zip(seen, plan.sigmas[1:]):
        torch.testing.assert_close(x, start[0] + sigma * noise[0], atol=1e-3, rtol=0)


@OBJECTIVES
def test_a_draft_of_the_papers_settings_takes_16_passes(objective):
    scales = []

    def counted(x, sigma, cfg):
        scales.append(cfg)
        return toy(x, sigma)

    direct(counted, sampling.draw_noise(0, 2, 64, 64), plan_steps(25, objective, "draft"), 8.0, Given())
    assert sum(2 if cfg > 1 else 1 for cfg in scales) == 16 and scales[0] == 8


@OBJECTIVES
@pytest.mark.parametrize("preset", ["standard", "draft"])
def test_every_plan_falls_to_zero(objective, preset):
    for steps in 1, 2, 3, 25, 999:
        for strength in 0.01, 0.6, 1:
            plan = plan_steps(steps, objective, preset, strength)
            assert plan.sigmas[-1] == 0 and (plan.sigmas.diff() < 0).all() and 1 <= plan.guided <= plan.steps
            assert not plan.second_order & {0, plan.steps - 1}


def test_second_order_steps_are_diffusers_dpm_solver():
    peer = DPMSolverMultistepScheduler(beta_start=0.00085, beta_end=0.012, prediction_type="sample")
    sigmas, wanted = plan_steps(20, preset="draft").sigmas, sampling.draw_noise(1, 4, 64, 64)
    found = sampling.sample(toy, sampling.starting_point(wanted, sigmas[0].item()), sigmas, None, range(1, 7))
    peer.set_timesteps(timesteps=[schedule.timestep_at(sigma) for sigma in sigmas[:-1].tolist()])
    for timestep, sigma in zip(peer.timesteps, sigmas.tolist()):
        wanted = peer.step(toy(wanted * (1 + sigma**2) ** 0.5, sigma), timestep, wanted).prev_sample
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=0)


def test_a_clip_starts_and_ends_on_photos_as_a_viewer_shows_them(mini, flower, tmp_path):
    on_its_side = Image.Exif()
    on_its_side[0x0112] = 6
    wide = np.pad(flower[0], [(0, 0), (30, 30), (0, 0)], mode="edge")
    Image.fromarray(np.rot90(wide)).save(tmp_path / "first.png", exif=on_its_side)
    Image.new("LA", (301, 7)).save(tmp_path / "clear.png")
    pictures = ["--start-image", tmp_path / "first.png", "--end-image", tmp_path / "clear.png"]
    generate(PROMPT, *QUICK, *pictures, "--out", tmp_path / "out")
    wanted = round_trip(mini, np.stack([flower[0], np.full_like(flower[0], 255)]))
    assert gap(frames_at(tmp_path / "out")[[0, -1]], wanted) <= 1
    assert read_settings(tmp_path / "out")["start_image"] == "first.png"


def test_a_photo_with_a_tag_of_the_wrong_type_is_still_turned_upright(tmp_path):
    exif = Image.Exif()
    exif.update({0x010F: "phone", 0x0112: 6})
    text_as_resolution = exif.tobytes().replace(b"\x01\x0f", b"\x01\x1a")
    Image.linear_gradient("L").save(tmp_path / "odd.jpg", exif=text_as_resolution)
    picture = read_picture(tmp_path / "odd.jpg", 8, 8)
    assert picture[:, 0].min() > 200 and picture[:, -1].max() < 50


def test_stages_that_all_say_the_same_give_the_plain_clip(mini):
    staged = "a flower: red -> red @20% -> red"
    assert gap(clip_of(mini, staged), clip_of(mini, "a flower, red")) <= 1
    assert gap(clip_of(mini, "a red flower -> a blue tower"), clip_of(mini, "a blue tower -> a red flower")) > 10
    assert not mini.request(staged, official=True).stages


@pytest.mark.parametrize(
    ("length", "count", "fps"), [(["--seconds", 1], 24, 24), (["--seconds", 0.7, "--fps", 10], 7, 10)]
)
def test_any_length_keeps_the_first_and_last_frame(mini, tmp_path, length, count, fps):
    for name in "out", "out.mp4":
        generate(PROMPT, *QUICK, *length, "--out", tmp_path / name)
    info = probe(Clip(tmp_path / "out.mp4"))
    assert (info.frames, info.fps) == (count, pytest.approx(fps))
    assert np.array_equal(frames_at(tmp_path / "out")[[0, -1]], clip_of(mini)[[0, -1]])


def test_chapters_share_a_frame_and_pictures_go_to_the_ends(mini, flower, tmp_path):
    Image.fromarray(flower[-1]).save(tmp_path / "last.png")
    chapters = ["--then", "ice melts", "--then", "a bud -> a flower", "--end-image", tmp_path / "last.png"]
    generate(PROMPT, *QUICK, *chapters, "--out", tmp_path / "out")
    frames = frames_at(tmp_path / "out")
    assert len(frames) == 10 and np.array_equal(frames[:4], clip_of(mini))
    assert gap(frames[-1:], round_trip(mini, flower[-1:])) <= 1
    generate(PROMPT, *QUICK, *chapters, "--best-of", 2, "--seconds", 1, "--out", tmp_path / "long")
    assert gap(frames_at(tmp_path / "long")[23], frames[-1]) <= 1
    assert {"seed": 0, "best_of": 2, "then": chapters[1:4:2]}.items() <= read_settings(tmp_path / "long").items()


def test_each_chapter_starts_on_the_last_frame_and_frees_those_before(mini, monkeypatch):
    take, made, ends = mini.backbone.take, [], []

    def watched(*arguments):
        assert sum(frames() is not None for frames in made) <= 2
        result = take(*arguments)
        made.append(weakref.ref(result.frames))
        ends.append(result.frames[[0, -1]])
        return result

    monkeypatch.setattr(mini.backbone, "take", watched)
    first, *rest = as_chapters(mini, [mini.request(PROMPT, **SMALL)] * 6)
    assert sum(1 for _ in continued(mini, mini.take(first, lambda: None), rest, 1, lambda: None)) == 19
    assert all(gap(before[1], after[0]) <= 1 for before, after in pairwise(ends))


def test_restyling_strays_further_with_strength(tmp_path):
    footage, errors = example("flower", "red"), []
    write_video(tmp_path / "real", footage, 8)
    for strength in 0.1, 0.9:
        options = ["--model", "mini", "--frames", 4, "--restyle", tmp_path / "real", "--restyle-strength", strength]
        generate("a blue tower is built", *options, "--out", tmp_path / "out", "--overwrite")
        errors.append(np.abs(frames_at(tmp_path / "out").astype(int) - footage[::5]).mean())
    assert errors[0] < min(4, errors[1] / 2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--start-image", "absent.png"], "absent.png"),
        (["--end-image", "notes.png"], "notes.png is not a picture"),
        (["--start-image", "bud.png", "--end-image", "bud.png", "--frames", 2], "fill the whole clip"),
        (["--then", "more", "--frames", 1], "fill the whole clip"),
        (["--then", " "], "empty"),
        (["--seconds", 0], "from 2 frames to"),
        (["--seconds", "inf"], "from 2 frames to"),
        (["--seconds", 2, "--fps", 0], "frame rate"),
        (["--restyle", "absent.mp4"], "absent.mp4"),
        (["--restyle", "real", "--restyle-strength", 1.5], "at most 1"),
        (["--restyle", "real", "--then", "more"], "either --restyle or --then"),
        (["--restyle-strength", 0.5], "needs a time-lapse"),
    ],
)
def test_bad_direction_names_the_cause(flower, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.png").write_text("not a picture")
    Image.fromarray(flower[0]).save("bud.png")
    write_video(tmp_path / "real", flower[:2], 8)
    with pytest.raises((MagicTimeError, FileNotFoundError), match=cause):
        generate(PROMPT, *QUICK, *arguments, "--out", "clip.mp4")
    assert not (tmp_path / "clip.mp4").exists()


@pytest.mark.slow
def test_a_transformer_honours_or_refuses_each_feature(tmp_path):
    def small(name):
        write_small(tmp_path / name, name)
        return ["--model", tmp_path / name, "--frames", 5, "--size", 32, "--steps", 2]

    from_text, from_picture = small("wan2.1-1.3b"), small("wan2.2-5b")
    generate("a bud", *from_picture, "--then", "a flower", "--seconds", 1, "--out", tmp_path / "clip.mp4")
    assert probe(Clip(tmp_path / "clip.mp4")).frames == 24
    for arguments, cause in [
        (["a bud -> a flower"], "stages"),
        (["a bud", "--preset", "draft"], "draft"),
        (["a bud", "--restyle", tmp_path / "clip.mp4"], "restyle"),
        (["a bud", "--then", "a flower"], "chapters"),
    ]:
        with pytest.raises(MagicTimeError, match=cause):
            generate(*arguments, *from_text, "--out", tmp_path / "refused.mp4")
