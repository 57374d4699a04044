"""Keyframes, infill, pace and size in ComfyUI give what the command gives."""

import sys

import numpy as np
import pytest
import torch

from magictime_core import Pipeline
from magictime_core.errors import MagicTimeError
from tests.harness.workflows import PROMPT, SMALL, Mini
from training.mini.footage import example

OPTIONS = {"frames": 6, "seed": 1, "steps": 2, "cfg": 2.0}
PHOTOS = example("flower", "red", size=160)[[0, 6, 15], :, 20:140]
MASK = (np.arange(160) >= 130)[:, None].repeat(120, 1)
IMAGES = torch.tensor(PHOTOS) / 255


def assert_alike(images, frames):
    assert images.shape == frames.shape and np.abs(images.numpy() * 255 - frames).mean() < 0.3


@pytest.fixture(params=["as bundled", "with no token"])
def adapters(request):
    if request.param == "with no token":
        request.getfixturevalue("first_mini")


def test_a_vertical_loop_from_photos(host):
    inputs = {"keyframes": IMAGES, "moments": "0%, 30%, 100%", "keep": torch.tensor(MASK)[None].float(), "upscale": 1.5}
    frames, _ = Mini(host).run(**OPTIONS, **inputs, width=90, height=160)
    _, film = host.call("MagicVideoLength", frames=frames, seconds=1, progress="loop")
    keyframes = list(zip(PHOTOS, (0, 0.3, 1)))
    options = {"keyframe": keyframes, "keep": MASK, "upscale": 1.5, "size": "90x160", "seconds": 1, "progress": "loop"}
    assert_alike(film, Pipeline.from_pretrained("mini")(PROMPT, **OPTIONS, **options).frames)


@pytest.mark.parametrize("sides", [{"width": 240, "height": 0}, {"width": 0, "height": 320}])
def test_a_side_of_0_follows_the_first_photo(host, sides):
    frames, _ = Mini(host).run(frames=2, steps=1, keyframes=IMAGES[:1], **sides)
    assert frames.shape == (2, 320, 240, 3)


def test_the_sampler_follows_a_curve_with_any_adapters(host, adapters):
    mini = Mini(host)
    mini.positive, _ = mini.encode(progress="reverse")
    wanted = Pipeline.from_pretrained("mini")(PROMPT, **OPTIONS, size=64, progress="reverse").frames
    assert_alike(mini.run(**OPTIONS)[0], wanted)


def test_infill_joins_photos(host, adapters):
    mini, prompt = Mini(host), "a red flower: a closed bud -> in full bloom"
    mini.positive, _ = mini.encode(prompt)
    film, _ = host.call("MagicInfill", **mini.inputs(None), vae=mini.vae, keyframes=IMAGES, **OPTIONS)
    assert_alike(film, Pipeline.from_pretrained("mini", infill="mini")(prompt, **OPTIONS, keyframe=PHOTOS).frames)


def test_infill_keeps_what_the_sampler_kept_at_another_size(host):
    mini = Mini(host)
    frames, _ = mini.run(frames=3, width=0, height=0, keyframes=IMAGES[:1], keep=torch.tensor(MASK)[None].float())
    film, _ = host.call(
        "MagicInfill", **mini.inputs(None), vae=mini.vae, keyframes=frames, **OPTIONS, width=60, height=160
    )
    assert (film[:, 130:] == IMAGES[0, 130:, 30:90]).all()


def test_a_chapter_follows_the_last_frame_of_a_resampled_clip(host, first_mini):
    mini = Mini(host)
    frames, samples = mini.run(positive=mini.encode(progress="reverse")[0], width=96, height=96, frames=16, steps=4)
    following, _ = mini.run(previous_chapter={"samples": samples}, width=96, height=96, frames=16, steps=4)
    assert (following[0] - frames[-1]).abs().mean() < (following[0] - frames[0]).abs().mean() / 2


def test_a_long_film_lies_on_disk(host, monkeypatch):
    (footage,) = (module for name, module in sys.modules.items() if name.endswith(".nodes.footage"))
    _, in_memory = host.call("MagicVideoLength", frames=IMAGES, seconds=1, width=60)
    monkeypatch.setattr(footage, "IN_MEMORY_PIXELS", 0)
    assert torch.equal(host.call("MagicVideoLength", frames=IMAGES, seconds=1, width=60)[1], in_memory)
    with pytest.raises(MagicTimeError, match="temp folder has"):
        host.call("MagicVideoLength", frames=IMAGES, seconds=3600, fps=120, width=16000)


def test_a_clips_own_timing_can_be_kept(host):
    frames = torch.tensor([0, 0.1, 1]).view(3, 1, 1, 1).expand(3, 8, 8, 3)
    for even_out, middle in (True, 0.5), (False, 0.1):
        _, film = host.call("MagicVideoLength", frames=frames, seconds=1, fps=25, even_out=even_out)
        assert film[12].mean() == pytest.approx(middle, abs=0.01)


@pytest.mark.parametrize(
    ("node", "inputs", "cause"),
    [
        ("MagicInfill", {"keyframes": IMAGES[:1]}, "at least two keyframes"),
        ("MagicInfill", {"keyframes": IMAGES, "moments": "10 50 100"}, "start at 0%"),
        ("MagicTimeSampler", {"keyframes": IMAGES, "moments": "0%, 100%"}, "each of the 3 keyframes"),
        ("MagicTimeSampler", {"keyframes": IMAGES.repeat(2, 1, 1, 1)}, "Use Magic Infill"),
        ("MagicTimeSampler", {"keep": torch.tensor(MASK)[None].float()}, "Give one as start_image"),
    ],
)
def test_a_mistake_names_its_cause(host, node, inputs, cause):
    mini = Mini(host)
    with pytest.raises(MagicTimeError, match=cause):
        host.call(node, **mini.inputs(None), vae=mini.vae, **SMALL | inputs)
