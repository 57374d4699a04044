"""The nodes direct a clip as the command does, and stay on the tuned path."""

import shutil

import numpy as np
import pytest
import torch

from magictime_core import Pipeline
from magictime_core.errors import MagicTimeError
from magictime_core.weights.models import locate
from tests.harness.workflows import FILES, PROMPT, SMALL, error, on_host_route
from training.mini.footage import example

OPTIONS = {name: SMALL[name] for name in ("frames", "seed", "steps", "cfg")} | {
    "size": (SMALL["width"], SMALL["height"])
}
STAGED = "a red flower blooms: a closed bud -> half open @30% -> " + "in full bloom, " * 20 + "red"


@pytest.fixture(scope="module")
def command():
    return Pipeline.from_pretrained("mini", device="cpu")


@pytest.fixture(scope="module")
def flower():
    return example("flower", "red")[:, 8:]


def images(frames):
    return torch.from_numpy(frames.copy()) / 255


def assert_same(found, frames):
    assert found.shape == frames.shape and (found * 255 - torch.from_numpy(frames)).abs().max() < 1.5


@pytest.mark.parametrize("feature", ["pictures", "stages", "restyle", "draft"])
def test_the_nodes_give_the_commands_clip(mini, command, flower, notices, feature):
    node, request = {
        "pictures": (
            {"start_image": images(flower[:2]), "end_image": images(flower[-2:])},
            {"start_image": flower[1], "end_image": flower[-2]},
        ),
        "stages": ({}, {}),
        "restyle": ({"restyle": images(flower), "restyle_strength": 0.5}, {"restyle": flower, "restyle_strength": 0.5}),
        "draft": ({"preset": "draft", "steps": 12},) * 2,
    }[feature]
    prompt = STAGED if feature == "stages" else PROMPT
    frames, _ = mini.run(positive=mini.encode(prompt)[0], **node)
    assert_same(frames, command(prompt, **OPTIONS | request).frames)
    assert not notices()


def test_best_of_keeps_the_commands_seed(mini, command):
    frames, _ = mini.run(best_of=3)
    video = command(PROMPT, best_of=3, **OPTIONS)
    assert_same(frames, video.frames)
    assert frames.magictime_seed == video.record["seed"]


@pytest.mark.parametrize("name", ["animatediff_lightning_2step_comfyui", "AnimateLCM_sd15_t2v_3step"])
def test_a_distilled_motion_module_brings_its_defaults(host, mini, name):
    path = shutil.copy(locate("mini").motion_module, host.models / "magictime" / f"{name}.safetensors")
    model, _ = mini.adapted(motion_module=path.name, motion_has_temporal="no")
    command = Pipeline.from_pretrained("mini", device="cpu", motion_module=path, motion_has_temporal=False)
    video = command(PROMPT, **OPTIONS | {"steps": None, "cfg": None})
    assert_same(mini.run(model, steps=0, cfg=0)[0], video.frames)
    assert video.record["steps"] < 4


def test_a_chapter_carries_on_from_the_latents_before_it(mini, command):
    both = command(PROMPT, then=PROMPT, **OPTIONS).frames
    assert_same(mini.run(seed=2, previous_chapter={"samples": mini.latents()})[0], both[SMALL["frames"] :])


@pytest.mark.parametrize("frames", [2, 7])
def test_stages_fit_the_stock_samplers_batch_on_both_routes(mini, frames):
    def rows(model):
        model, seen = model.clone(), []
        model.set_model_unet_function_wrapper(
            lambda run, call: seen.append(call["c"]["c_crossattn"]) or run(call["input"], call["timestep"], **call["c"])
        )
        return mini.stock_latents(model, frames, positive=mini.encode("a bud -> a flower")[0], cfg=1.0), seen[0]

    (tuned, texts), (hosted, _) = rows(mini.model), rows(on_host_route(mini.model))
    bud, flower = (mini.encode(prompt)[0][0][0] for prompt in ("a bud", "a flower"))
    torch.testing.assert_close(texts, torch.lerp(bud, flower, torch.linspace(0, 1, frames).view(-1, 1, 1)))
    assert error(tuned, hosted) < 1e-3


def test_contradictory_starts_are_refused(mini):
    chapter = {"samples": torch.zeros(4, 4, 8, 8)}
    with pytest.raises(MagicTimeError, match="either start_image or previous_chapter"):
        mini.run(previous_chapter=chapter, start_image=images(np.zeros((1, 8, 8, 3), np.uint8)))
    with pytest.raises(MagicTimeError, match="same size"):
        mini.run(previous_chapter=chapter, width=96)


def test_a_transparent_picture_has_white_behind_it(mini):
    clear, white = torch.zeros(1, 8, 8, 4), torch.ones(1, 8, 8, 3)
    assert torch.equal(mini.latents(start_image=clear), mini.latents(start_image=white))


def test_files_and_size_can_follow_the_model(mini):
    model, clip = mini.adapted(**dict.fromkeys(FILES, "auto"))
    followed = mini.latents(model, positive=mini.encode(clip=clip)[0], width=0, height=0)
    assert torch.equal(followed, mini.latents(width=96, height=96))


def test_a_video_has_the_length_asked_for_and_keeps_its_ends(host, flower):
    video, frames = host.call("MagicVideoLength", frames=images(flower[::15]), seconds=2, fps=2.5)
    assert (video.get_duration(), video.get_frame_rate(), video.get_dimensions()) == (2, 2.5, (96, 88))
    assert_same(frames[[0, -1]], flower[::15])
