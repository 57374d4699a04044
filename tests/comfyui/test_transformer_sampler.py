"""MagicTime Sampler gives `Pipeline`'s frames on every small transformer, from the same weights and seed."""

from functools import cache

import numpy as np
import pytest
import torch

from magictime_core import Pipeline
from magictime_core.errors import MagicTimeError
from tests.harness.host_transformers import HostTransformer, run_instead
from tests.harness.workflows import NO_FILES, error

pytestmark = pytest.mark.slow

PROMPT, STAGED = "a (red:3) rose opens", "a rose: a bud -> half (open:2) @30% -> in bloom"
SIDE, FRAMES = 32, 9
FOOTAGE = np.random.default_rng(0).integers(0, 256, (12, 4, 4, 3), np.uint8).repeat(8, 1).repeat(8, 2)
PICTURES = {"start_image": FOOTAGE[0], "end_image": FOOTAGE[-1]}
TEXT, I2V, FLF, DENSE = "wan2.1-1.3b", "wan2.1-i2v-14b", "wan2.1-flf2v-14b", "wan2.2-5b"
PAIR, PAIR_I2V, COG = "wan2.2-a14b", "wan2.2-i2v-a14b", "cogvideox-2b"
FOUR_STEPS = {"steps": 4, "cfg": 1.0, "solver": "euler", "shift": 5.0}


def as_input(value):
    return torch.from_numpy(value).view(-1, SIDE, SIDE, 3) / 255 if isinstance(value, np.ndarray) else value


class Both(HostTransformer):
    def __init__(self, host, variant, folder):
        super().__init__(variant, folder)
        self.host, self.pipeline = host, Pipeline.from_pretrained(folder, device="cpu")
        if variant.startswith("cog"):  # the host's VAE normalises over other chunks of frames, so it differs by itself
            run_instead(self.vae, self.pipeline.backbone.vae)
        required = {"start_image": self.pipeline.spec.start_image, "end_image": self.pipeline.spec.end_image}
        self.usual = {"seed": 3, "steps": 3, "frames": FRAMES}
        self.usual |= {name: picture for name, picture in PICTURES.items() if required[name] == "required"}

    def prompts(self, prompt=PROMPT):
        return self.host.call("MagicTextEncode", clip=self.clip, prompt=prompt)

    def node(self, prompt=PROMPT, **inputs):
        given = dict(zip(("model", "low_noise_model"), self.experts))
        given |= dict(zip(("positive", "negative"), self.prompts(prompt)))
        given |= {"vae": self.vae, "clip_vision": self.clip_vision, "width": SIDE, "height": SIDE} | self.usual
        return self.host.call("MagicTimeSampler", **{name: as_input(x) for name, x in (given | inputs).items()})

    def command(self, prompt=PROMPT, **options):
        return self.pipeline(prompt, size=SIDE, **self.usual | options)


@pytest.fixture(scope="module")
def small(host, tmp_path_factory):
    host.load_extras("nodes_wan", "nodes_model_advanced")
    return cache(lambda variant: Both(host, variant, tmp_path_factory.mktemp("model")))


def assert_same(images, frames):
    assert images.shape == frames.shape and frames.std() > 2
    assert (images * 255 - torch.from_numpy(frames)).abs().max() < 0.75  # rounding to bytes accounts for 0.5


FEATURES = {
    "plain": ({}, [TEXT, I2V, FLF, DENSE, PAIR, PAIR_I2V, COG, "cogvideox-5b"]),
    "stages": ({"prompt": STAGED}, [TEXT, FLF, DENSE, PAIR]),
    "start": ({"start_image": FOOTAGE[0]}, [TEXT, DENSE, COG]),
    "end": (PICTURES, [PAIR_I2V]),
    "draft": ({"preset": "draft", "steps": 10}, [PAIR, COG]),
    "restyle": ({"restyle": FOOTAGE, "restyle_strength": 0.7}, [TEXT, PAIR_I2V, COG]),
    "best-of": ({"best_of": 3, "steps": 1}, [TEXT]),
    "four steps": (FOUR_STEPS, [PAIR, PAIR_I2V]),
    "two cfgs": ({"cfg": 1.0, "high_noise_cfg": 6.0, "shift": 4.0}, [PAIR]),
    "lcm": ({"solver": "lcm"}, [TEXT]),
}


@pytest.mark.parametrize(("feature", "variant"), [(name, each) for name in FEATURES for each in FEATURES[name][1]])
def test_the_node_gives_the_pipelines_clip(small, feature, variant):
    both, options = small(variant), FEATURES[feature][0]
    (images, _, fps), video = both.node(**options), both.command(**options)
    assert_same(images, video.frames)
    assert fps == video.fps and images.magictime_seed == video.record["seed"]


@pytest.mark.parametrize("variant", [TEXT, DENSE, PAIR_I2V, COG])
def test_a_chapter_starts_on_the_last_frame_before_it(small, variant):
    both = small(variant)
    samples, wanted = both.node()[1]["samples"], both.command(then=PROMPT).frames[FRAMES:]
    for previous in samples, samples.clone():  # as from a stock node, which hands on no picture
        assert_same(both.node(seed=4, start_image=None, previous_chapter={"samples": previous})[0], wanted)


def test_pictures_from_the_hosts_own_node_are_honoured(host, small):
    both = small(PAIR_I2V)
    given = {name: as_input(picture) for name, picture in PICTURES.items()} | {"vae": both.vae, "length": FRAMES}
    given |= dict(zip(("positive", "negative"), both.prompts()))
    positive, negative, _ = host.call("WanFirstLastFrameToVideo", width=SIDE, height=SIDE, **given)
    inputs = {"positive": positive, "negative": negative, "start_image": None}
    assert_same(both.node(**inputs, width=0, height=0, frames=0)[0], both.command(**PICTURES).frames)
    with pytest.raises(MagicTimeError, match="is for 9 frames of 32x32"):
        both.node(**inputs, frames=5)
    with pytest.raises(MagicTimeError, match="carries pictures already"):
        both.node(**inputs | PICTURES)
    with pytest.raises(MagicTimeError, match="cannot read"):
        small(TEXT).node(**inputs)


def test_a_model_sampling_nodes_shift_is_honoured_or_said(host, small, caplog):
    both = small(TEXT)
    (model,) = host.call("ModelSamplingSD3", model=both.experts[0], shift=0.5)
    assert_same(both.node(model=model)[0], both.command(shift=0.5).frames)
    assert "has no effect" not in caplog.text
    assert_same(both.node(model=model, shift=3.0)[0], both.command(shift=3.0).frames)
    assert "Model Sampling node's 0.5 has no effect" in caplog.text


def test_four_steps_are_two_for_each_expert(small):
    both, calls = small(PAIR), []
    high, low = (each.model.diffusion_model for each in both.experts)
    with (
        high.register_forward_pre_hook(lambda *_: calls.append("high")),
        low.register_forward_pre_hook(lambda *_: calls.append("low")),
    ):
        both.node(**FOUR_STEPS)
    assert calls == ["high", "high", "low", "low"]


@pytest.mark.parametrize("side", [4, 32], ids=["small", "as many patches as tokens"])
def test_stages_reach_wan_through_the_stock_sampler(host, small, side):
    """With one block, no frame hears of another's text, so a frame that lies on a stage has that prompt alone."""
    both = small(TEXT)
    model, _ = host.call("MagicAdapterLoader", model=both.experts[0], clip=both.clip, **NO_FILES)
    model.set_model_patch_replace(lambda given, _: given, "dit", "double_block", 1)

    def stock(prompt, model=model):
        inputs = dict(zip(("positive", "negative"), both.prompts(prompt)))
        inputs |= {"steps": 1, "cfg": 3.0, "sampler_name": "euler", "scheduler": "simple"}
        empty = {"samples": torch.zeros(1, 16, 2, side, side)}
        return host.call("KSampler", model=model, latent_image=empty, **inputs)[0]["samples"][0].unbind(1)

    staged, bud, rose = map(stock, ("a bud -> roses in full bloom", "a bud", "roses in full bloom"))
    assert max(error(staged[0], bud[0]), error(staged[1], rose[1])) < error(bud[0], rose[0]) / 100
    with pytest.raises(MagicTimeError, match="through MagicAdapter Loader"):
        stock("a bud -> a rose", both.experts[0])


@pytest.mark.parametrize(
    ("variant", "inputs", "message"),
    [
        (COG, {"prompt": STAGED}, "Only SD1.5 and Wan"),
        (COG, {"shift": 2.0}, "^shift is for flow-matching"),
        (TEXT, {"high_noise_cfg": 2.0}, "^high_noise_cfg is for a model with two experts"),
        (TEXT, PICTURES, "takes no end image"),
        (TEXT, {"frames": 16}, "makes 1, 5, 9"),
        (PAIR_I2V, {"start_image": None}, "Give it one as start_image"),
        (I2V, {"clip_vision": None}, "Connect clip_vision"),
    ],
)
def test_what_a_model_cannot_do_is_said(small, variant, inputs, message):
    with pytest.raises(MagicTimeError, match=message):
        small(variant).node(**inputs)


def test_parts_of_other_models_are_refused(small, mini):
    for other in small(COG), small(DENSE), mini:
        with pytest.raises(MagicTimeError, match="VAE belongs to another model"):
            small(TEXT).node(vae=other.vae)
    for other in small(PAIR_I2V).experts[1], mini.model:
        with pytest.raises(MagicTimeError, match="second expert"):
            small(PAIR).node(low_noise_model=other)
