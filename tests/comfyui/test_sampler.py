"""MagicTime Sampler and Magic Text Encode."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch

from magictime_core import Pipeline
from magictime_core.diffusion.prompts import TAGS
from magictime_core.errors import MagicTimeError
from magictime_core.pipeline.clips import generate_clip
from magictime_core.pipeline.options import Request
from tests.harness.workflows import NO_FILES, PROMPT, error

# The weighted phrase would straddle the end of the first chunk.
WEIGHTED = "a (red (flower:1.4)) blooms \\(slowly\\) " + "and " * 59 + "(wide open in the sun:0.6)"


def embedding(conditioning):
    return conditioning[0][0]


def failing_at(call, failure, model):
    """A clone whose guidance calls `failure` at one step."""
    model, calls = model.clone(), iter(range(1000))
    model.set_model_sampler_post_cfg_function(lambda step: failure(step) if next(calls) == call else step["denoised"])
    return model


@pytest.mark.parametrize(
    "prompt", [PROMPT, "a blue tower is built, " * 20, WEIGHTED], ids=["short", "long", "weighted"]
)
def test_a_seed_gives_the_same_clip_as_without_comfyui(mini, prompt):
    strengths = {"spatial_strength": 0.5, "temporal_strength": 1.25, "text_strength": 0.75}
    backbone = Pipeline.from_pretrained("mini", device="cpu", **strengths).backbone
    settings = {"seed": 2**63 + 5, "steps": 3, "cfg": 2.5, "frames": 6}
    expected = generate_clip(backbone, Request(prompt, "", size=(96, 64), **settings))

    model, clip = mini.adapted(**strengths)
    positive, negative = mini.encode(prompt.strip(), clip, tags="on")
    frames, latents = mini.run(model, positive=positive, negative=negative, width=96, height=64, **settings)
    assert error(latents * backbone.card.latent_scale, expected.latents.transpose(0, 1)) < 2e-4
    assert (frames * 255 - torch.from_numpy(expected.frames)).abs().max() < 1


def test_one_seed_gives_one_clip_whatever_ran_before(mini):
    first = mini.run()
    assert not torch.equal(mini.latents(seed=2), first[1])
    mini.latents(mini.adapted(temporal_strength=0.3, spatial_strength=2.0)[0], width=80, frames=3)
    mini.stock_latents(sampler_name="euler_ancestral")
    torch.manual_seed(99)
    assert all(map(torch.equal, mini.run(), first))


@pytest.mark.parametrize(("width", "height"), [(64, 64), (200, 136), (1024, 64), (64, 1024), (1024, 1024)])
def test_sizes(mini, width, height):
    count = 1 if width == height == 1024 else 2
    frames, latents = mini.run(width=width, height=height, frames=count, steps=1, cfg=1.0, upscale=1)
    assert frames.shape == (count, height, width, 3) and latents.shape == (count, 4, height // 8, width // 8)
    assert 0 <= frames.min() < frames.max() <= 1


@pytest.mark.parametrize(
    ("inputs", "message"),
    [({"frames": 33}, "Magic Video Length"), ({"width": 100, "upscale": 1}, "multiples of 8")],
    ids=["frames", "size"],
)
def test_a_clip_that_cannot_be_made_is_refused(mini, inputs, message):
    with pytest.raises(MagicTimeError, match=message):
        mini.run(**inputs)


def test_a_model_without_motion_is_refused(mini):
    with pytest.raises(MagicTimeError, match="no motion module"):
        mini.run(mini.base)


def test_another_models_vae_is_refused(host, mini):
    with pytest.raises(MagicTimeError, match="VAE belongs to another model"):
        mini.run(vae=host.call("VAELoader", vae_name="pixel_space")[0])


def test_the_tuned_decode_equals_the_hosts(host, mini, notices):
    frames, latents = mini.run(width=72)
    assert notices() == []
    assert (frames - host.call("VAEDecode", vae=mini.vae, samples={"samples": latents})[0]).abs().max() < 1e-4


def test_an_altered_vae_is_decoded_by_the_host(mini, notices):
    frames, _ = mini.run()
    with mini.vae.first_stage_model.decoder.register_forward_hook(lambda layer, inputs, output: -output):
        assert (mini.run()[0] - (1 - frames)).abs().max() < 1e-4
    assert "ComfyUI's VAE decode" in notices()[0]


def test_decoding_without_memory_is_left_to_the_host(mini, notices, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    frames, _ = mini.run()
    monkeypatch.setattr("magictime_core.backbones.sd15.pictures.decode", exhausted)
    assert (mini.run()[0] - frames).abs().max() < 1e-4
    assert "memory ran out" in notices()[0]


def test_a_vae_that_overflows_in_half_precision_runs_again_in_float32(host, mini, notices):
    vae = host.call("MagicModelLoader", name="mini")[2]
    with torch.inference_mode():
        vae.first_stage_model.decoder.conv_in.weight.mul_(1e7)
    expected, _ = mini.run(vae=vae)
    vae.vae_dtype = torch.float16
    assert torch.equal(mini.run(vae=vae)[0], expected)
    assert "overflowed" in notices()[0]


def test_non_finite_values_name_their_stage(host, mini):
    _, clip, vae = host.call("MagicModelLoader", name="mini")
    with torch.inference_mode():
        vae.first_stage_model.decoder.conv_out.bias[0] = torch.nan
        clip.cond_stage_model.clip_l.transformer.text_model.final_layer_norm.bias[0] = torch.nan
    with pytest.raises(MagicTimeError, match="The VAE gave non-finite"):
        mini.run(vae=vae)
    with pytest.raises(MagicTimeError, match="The text encoder gave non-finite"):
        mini.encode(clip=clip)
    for sampler in mini.latents, mini.stock_latents:
        with pytest.raises(MagicTimeError, match="Sampling gave non-finite"):
            sampler(failing_at(1, lambda step: step["denoised"] * torch.nan, mini.model))


def test_running_out_of_memory_frees_the_run_and_spoils_nothing(mini):
    expected, kept = mini.latents(), []

    def exhaust(step):
        (run,) = step["model_options"]["transformer_options"]["magictime"]
        assert run.weights.kept
        kept.append(weakref.ref(run.weights))
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError) as held:
        mini.latents(failing_at(1, exhaust, mini.model))
    gc.collect()
    assert held.traceback and kept[0]() is None
    assert torch.equal(mini.latents(), expected)


def test_no_weights_are_kept_when_memory_is_short(mini, monkeypatch):
    def check(step):
        assert not step["model_options"]["transformer_options"]["magictime"][0].weights.kept
        return step["denoised"]

    expected = mini.latents()
    monkeypatch.setattr("comfy.model_management.get_free_memory", lambda *_, **__: 1 << 20)
    assert error(mini.latents(failing_at(1, check, mini.model)), expected) < 2e-4


def test_every_step_reports_progress_with_a_preview(mini, monkeypatch):
    from comfy.cli_args import LatentPreviewMethod, args

    seen = []
    monkeypatch.setattr(args, "preview_method", LatentPreviewMethod.Auto)
    monkeypatch.setattr("comfy.utils.PROGRESS_BAR_HOOK", lambda *report, **_: seen.append(report))
    mini.run(steps=3)
    assert [(done, total, preview[1].size) for done, total, preview in seen] == [(n, 3, (8, 8)) for n in (1, 2, 3)]


def test_tags_follow_the_adapters_and_stay_out_of_the_negative_prompt(host, mini):
    def stock(clip, text):
        return embedding(host.call("CLIPTextEncode", clip=clip, text=text)[0])

    _, bare = mini.adapted(**NO_FILES)
    tagged = f"{TAGS}, {PROMPT}"
    for clip, tags, text in (
        (mini.clip, "auto", tagged),
        (mini.clip, "off", PROMPT),
        (bare, "auto", PROMPT),
        (bare, "on", tagged),
    ):
        positive, negative = mini.encode(clip=clip, tags=tags, negative_prompt="blurred")
        assert torch.equal(embedding(positive), stock(clip, text))
        assert torch.equal(embedding(negative), stock(clip, "blurred"))


def test_only_the_official_reading_drops_the_end_of_a_prompt(mini):
    def encoded(ending, official):
        return embedding(mini.encode("a flower " * 50 + ending, official=official)[0])

    assert not torch.equal(encoded("opens", False), encoded("closes", False))
    assert torch.equal(encoded("opens", True), encoded("closes", True))
    assert encoded("opens", True).shape[1] == 77


def test_only_the_official_reading_keeps_brackets(mini):
    for official in True, False:
        plain, bracketed = (embedding(mini.encode(text, official=official)[0]) for text in (PROMPT, f"({PROMPT}:1.0)"))
        assert torch.equal(plain, bracketed) != official


def test_the_official_reading_cuts_at_t5s_own_length(host):
    from comfy.text_encoders.cogvideo import CogVideoXTokenizer

    from magictime_core.comfyui.text import cut_literally

    clip = SimpleNamespace(tokenize=CogVideoXTokenizer().tokenize_with_weights)
    assert cut_literally(clip, PROMPT) == clip.tokenize(PROMPT)
    (row,) = cut_literally(clip, "(a flower:2) " * 200)["t5xxl"]
    assert len(row) == 226 and row[-1] == (1, 1.0) and {weight for _, weight in row} == {1.0}


def test_an_endless_prompt_is_refused(mini):
    with pytest.raises(MagicTimeError, match="10,000 characters"):
        mini.encode(negative_prompt="a " * 10**6)
