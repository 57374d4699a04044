"""Whatever has no effect, or lies outside what the model learned, says so; and defaults follow the model."""

import gc
import weakref

import pytest
import torch

from magictime_core.errors import MagicTimeError
from magictime_core.weights.card import Defaults
from tests.harness.workflows import FILES, NO_FILES, PROMPT

OWN_LENGTH = {"frames": 16, "steps": 1, "cfg": 1.0}


@pytest.fixture
def warned(caplog):
    """Call it for the warnings since the last call, as one text."""

    def taken():
        text = "\n".join(record.getMessage() for record in caplog.records if record.name.startswith("magictime_core"))
        caplog.clear()
        return text

    return taken


def test_default_nodes_give_minis_own_clip_without_a_warning(host, mini, warned):
    model, clip = host.call("MagicAdapterLoader", model=mini.base, clip=mini.base_clip)
    positive, negative = host.call("MagicTextEncode", clip=clip, prompt=PROMPT)
    _, latent, _ = host.call("MagicTimeSampler", model=model, positive=positive, negative=negative, vae=mini.vae)
    assert warned() == ""
    assert torch.equal(latent["samples"], mini.latents(width=96, height=96, frames=16, seed=0, steps=10, cfg=2.0))


def test_auto_is_the_releases_negative_prompt_for_any_other_sd15(mini):
    from magictime_core.comfyui.models import CARD_KEY

    clip = mini.clip.clone()
    clip.patcher.remove_attachments(CARD_KEY)
    auto, written = (mini.encode(clip=clip, negative_prompt=text)[1][0][0] for text in ("auto", Defaults.negative))
    assert torch.equal(auto, written)


def test_a_flower_without_a_colour_keeps_one(mini, warned):
    positive, _ = mini.encode("a flower blooms")
    assert "draw in red" in warned()
    frames, _ = mini.run(positive=positive, width=0, height=0, frames=0, steps=4)
    red, green, blue = frames.unbind(-1)
    petals, yellow = (red > 0.7) & (green < 0.35) & (blue < 0.35), (red > 0.8) & (green > 0.65) & (blue < 0.3)
    assert petals.sum((1, 2)).min() > 30 and yellow.sum((1, 2)).max() < 10


def test_an_empty_prompt_is_an_error(mini):
    with pytest.raises(MagicTimeError, match="prompt is empty"):
        mini.encode(" \n")


@pytest.mark.parametrize(
    ("inputs", "warning"),
    [
        ({"prompt": "a dog runs"}, "mini knows nothing"),
        ({"prompt": "a red bud -> in bloom", "official": True}, "arrows are plain text"),
        ({"prompt": "a red flower " * 30, "official": True}, "end of this prompt is dropped"),
        ({"negative_prompt": "blue -> pink"}, "negative_prompt has no stages"),
    ],
)
def test_text_that_has_no_effect(mini, warned, inputs, warning):
    mini.encode(**inputs)
    assert warning in warned()


@pytest.mark.parametrize(
    ("inputs", "warning"),
    [
        (NO_FILES, "adds no adapter"),
        ({"text_adapter": "none", "text_strength": 0.5}, "text_strength has no effect"),
        ({"text_adapter": "none", "text_scale": 2.0}, "text_scale has no effect"),
        ({"temporal_adapter": "none", "motion_has_temporal": "no"}, "motion_has_temporal has no effect"),
        ({"spatial_strength": 3.0}, "3 is far from that"),
    ],
)
def test_loader_inputs_that_have_no_effect(mini, warned, inputs, warning):
    mini.adapted(**inputs)
    assert warning in warned()


def test_sampler_inputs_that_have_no_effect(mini, warned):
    mini.run(**OWN_LENGTH)
    assert warned() == ""
    mini.run(**OWN_LENGTH, negative=mini.encode(negative_prompt="blue")[1], restyle_strength=0.7)
    text = warned()
    assert "no effect at cfg 1" in text and "restyle_strength has no effect" in text


@pytest.mark.parametrize("sampler", ["latents", "stock_latents"])
def test_a_cfg_that_is_far_too_high(mini, warned, sampler):
    getattr(mini, sampler)(steps=1, cfg=8.0)
    assert warned().count("does best at a cfg of 2") == 1


def test_a_stock_sampler_warns_too(host, mini, warned):
    mini.stock_latents(**OWN_LENGTH)
    assert warned() == ""
    (latent,) = host.call("EmptyLatentImage", width=256, height=256, batch_size=1)
    settings = {"steps": 1, "cfg": 1.0, "sampler_name": "euler", "scheduler": "ddim_uniform", "latent_image": latent}
    host.call("KSampler", **mini.inputs(None), **settings)
    text = warned()
    assert "learned at 96x96" in text and "batch_size is the number of frames" in text and "pure noise" in text


@pytest.mark.parametrize("sampler", ["latents", "stock_latents"])
def test_a_clip_that_bypasses_the_loader(host, mini, warned, sampler):
    getattr(mini, sampler)(positive=mini.encode(clip=mini.base_clip)[0], steps=1)
    assert "Connect the CLIP output" in warned()
    stock = host.call("CLIPTextEncode", clip=mini.base_clip, text=PROMPT)[0]
    getattr(mini, sampler)(positive=stock, steps=1)
    assert not warned()  # the progress token brings the change
    getattr(mini, sampler)(mini.adapted(temporal_adapter="none")[0], positive=stock, steps=1)
    assert 'begins with "metamorphic, time-lapse"' in warned()


def test_model_sampling_is_honoured_or_said(host, mini, warned):
    def resampled(model):
        return host.call("ModelSamplingDiscrete", model=model, sampling="v_prediction", zsnr=True)[0]

    host.load_extras("nodes_model_advanced")
    mini.adapted(resampled(mini.base))
    assert "put it after this node" in warned()
    assert not torch.equal(mini.stock_latents(resampled(mini.model)), mini.stock_latents())
    mini.run(resampled(mini.model), steps=1)
    assert "not those of the Model Sampling node" in warned()


def test_saving_the_model_says_what_the_file_lacks(host, mini, warned, tmp_path):
    import comfy.sd

    model = mini.model.clone()  # as after a LoRA loader
    comfy.sd.save_checkpoint(str(tmp_path / "saved.safetensors"), model)
    assert "no place for the motion module" in warned() and (tmp_path / "saved.safetensors").stat().st_size
    gc.disable()
    try:
        dropped = weakref.ref(model.clone())
        assert dropped() is None  # no cycle keeps a patcher alive
    finally:
        gc.enable()


def test_messages_name_inputs_in_place_of_flags(host, mini, monkeypatch):
    def refuse(*_):
        raise MagicTimeError("Set --motion-module (--size) or --fp32-vae, not a--steps.")

    monkeypatch.setattr("magictime_core.comfyui.loader.patched", refuse)
    with pytest.raises(MagicTimeError) as caught:
        mini.adapted(**FILES)
    assert str(caught.value) == "Set motion_module (width and height) or --fp32-vae, not a--steps."
