"""Every transformer backbone at a small size: objective, adapters' places, sampling and refusals."""

import shutil
import subprocess
import sys
from dataclasses import replace

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from magictime_core.backbones.base import Request
from magictime_core.backbones.catalogue import REPOSITORIES, open_transformer
from magictime_core.backbones.loading import load_backbone
from magictime_core.errors import MagicTimeError
from magictime_core.files import read_json, write_json
from magictime_core.weights.adapter import Adapter, LoRA
from tests.backbones.seeded import seeded

MODELS = [model for model in REPOSITORIES if model != "wan2.1-14b"]  # that one differs from the 1.3B only in size
FAMILIES = ["open-sora-plan", "cogvideox-5b", "wan2.1-1.3b"]
PIXELS = seeded("pixels", (9, 3, 32, 64)).clamp(-1, 1).add(1).mul(127.5).round() / 127.5 - 1
START, END = ((PIXELS[[0, -1]] + 1) * 127.5).round().byte().permute(0, 2, 3, 1).numpy()
REQUEST = Request("a bud opens", "blurred", seed=1, steps=3, cfg=3.0, frames=9, width=64, height=32)


def request_for(model):
    return replace(REQUEST, start_image=START if "2v" in model else None, end_image=END if "flf" in model else None)


def random_adapter(backbone, kind):
    layers = {
        name: LoRA(seeded(name, (2, layer.in_features)) / 4, seeded(f"{name} up", (layer.out_features, 2)) / 4)
        for name, layer in backbone.targets(kind).items()
    }
    return Adapter(kind, layers, backbone.name)


@pytest.mark.parametrize("model", MODELS)
def test_sampling_recovers_the_clip_when_the_denoiser_answers_with_the_training_target(small, model):
    """Ties the noising, the timesteps and the target to the pipeline's own scheduler."""
    backbone = small(model)
    clean = backbone.encode_video(PIXELS)[None]
    layout = (lambda x: x.transpose(1, 2)) if backbone.name == "cogvideox" else (lambda x: x)
    levels = (torch.arange(4000) + 0.5) / 4000
    specks = clean[..., :1, :1, :1].expand(len(levels), -1, -1, -1, -1)
    _, timesteps, _ = backbone.noised(specks, specks, levels)

    def perfect(module, arguments, inputs, output):
        level = levels[(timesteps - inputs["timestep"].max()).abs().argmin()][None]
        (signal, _, constant), (both, _, target) = (backbone.noised(clean, clean * 0 + n, level) for n in (0, 1))
        noisy, signal, both = (x[:, : target.shape[1]] for x in (layout(inputs["hidden_states"]), signal, both))
        noise = (noisy - signal) / (both - signal)  # input and target are linear in the noise
        answer = layout(constant + noise * (target - constant))
        return (answer.repeat(1, output[0].shape[1] // answer.shape[1], 1, 1, 1),)

    for transformer in backbone.transformers():
        transformer.register_forward_hook(perfect, with_kwargs=True)
    backbone.decode_video = lambda latents: latents
    found = backbone.generate(replace(request_for(model), steps=5))
    assert (found - clean[0, : len(found)]).abs().max() < 0.02 * clean[0, : len(found)].abs().max()


def test_wan_trains_on_the_noise_levels_and_inputs_of_the_flow_scheduler(small):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3)
    latents, noise = seeded("latents", (3, 16, 2, 4, 4)), seeded("noise", (3, 16, 2, 4, 4))
    noisy, timesteps, _ = small("wan2.1-1.3b").noised(latents, noise, torch.tensor([0.9, 0.5, 0.1]))
    torch.testing.assert_close(timesteps, scheduler.timesteps[[100, 500, 900]])
    torch.testing.assert_close(noisy, scheduler.scale_noise(latents, scheduler.timesteps[[100, 500, 900]], noise))


def test_cogvideox_sees_pure_noise_at_its_last_timestep(small):
    latents, noise = seeded("latents", (1, 16, 3, 4, 4)), seeded("noise", (1, 16, 3, 4, 4))
    noisy, timesteps, target = small("cogvideox-5b").noised(latents, noise, torch.tensor([0.9999]))
    assert timesteps == 999 and torch.equal(noisy, noise) and torch.equal(target, -latents)


@pytest.mark.parametrize("model", MODELS)
def test_training_calls_the_denoiser_as_sampling_does(small, model):
    """Rotary positions, axis order and the conditioning on an image all come out as the pipeline's."""
    backbone, calls = small(model), []
    hook = backbone.transformers()[0].register_forward_hook(
        lambda module, arguments, inputs, output: calls.append((inputs, output[0])), with_kwargs=True
    )
    backbone.generate(replace(request_for(model), steps=1, cfg=1.0))
    hook.remove()
    ((inputs, expected),) = calls
    noisy = inputs["hidden_states"]
    if backbone.name == "cogvideox":
        noisy, expected = noisy.transpose(1, 2), expected.transpose(1, 2)
    if "2v" in model:
        noisy = torch.cat([noisy[:, :16], backbone.encode_video(PIXELS)[None, 16:]], dim=1)
    found = backbone.predict(noisy, inputs["timestep"].max()[None], backbone.encode_text([REQUEST.prompt]))
    torch.testing.assert_close(found, expected[:, : found.shape[1]], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model", ["cogvideox-5b", "wan2.1-1.3b"])
def test_text_and_frames_equal_those_of_diffusers_whole_pipeline(small, model):
    backbone = small(model)
    wan = backbone.name == "wan"
    scheduler = backbone.pipeline([], from_image=False).scheduler if wan else backbone.scheduler
    pipeline = (diffusers.WanPipeline if wan else diffusers.CogVideoXPipeline)(
        tokenizer=backbone.tokenizer,
        text_encoder=backbone.text_encoder,
        vae=backbone.vae,
        transformer=backbone.denoiser,
        scheduler=scheduler,
    )
    settings = {"height": 32, "width": 64, "num_frames": 9, "num_inference_steps": 3, "guidance_scale": 3.0}
    generator = torch.Generator().manual_seed(REQUEST.seed)
    expected = pipeline(REQUEST.prompt, REQUEST.negative, **settings, generator=generator, output_type="np").frames[0]
    assert np.abs(backbone.generate(REQUEST) - expected * 255).max() < 0.6


@pytest.mark.parametrize("model", [*FAMILIES, "wan2.2-a14b"])
def test_each_adapter_changes_the_clip_and_the_seed_repeats_it(small, model):
    backbone, steps = small(model), []
    clip = backbone.generate(REQUEST, on_step=lambda: steps.append(1))
    assert (clip.shape, clip.dtype, len(steps)) == ((9, 32, 64, 3), np.uint8, REQUEST.steps)
    assert np.array_equal(clip, backbone.generate(REQUEST))
    assert backbone.generate(replace(REQUEST, frames=1)).shape == (1, 32, 64, 3)
    for kind in "spatial", "temporal", "text":
        backbone.apply(random_adapter(backbone, kind))
        before, clip = clip, backbone.generate(REQUEST)
        assert not np.array_equal(clip, before)


@pytest.mark.parametrize("model", ["cogvideox-2b", "wan2.1-1.3b"])
@pytest.mark.parametrize(("split", "first"), [(0.5, 6), (0.25, 3), (0.9, 11)])
def test_t_takes_the_first_blocks_and_s_the_rest(small_folder, model, split, first):
    backbone = load_backbone(str(small_folder(model, num_layers=12)), device="cpu", split=split)
    temporal, spatial = ({int(name.split(".")[2]) for name in backbone.targets(k)} for k in ("temporal", "spatial"))
    assert (temporal, spatial) == (set(range(first)), set(range(first, 12)))


def test_open_sora_plan_leaves_its_temporal_blocks_out_of_stage_s(small):
    backbone = small("open-sora-plan")
    inputs = seeded("noisy", (1, 4, 1, 4, 4)), torch.tensor([500]), backbone.encode_text(["ice"])
    before = backbone.predict(*inputs, temporal=False)
    backbone.apply(random_adapter(backbone, "temporal"))
    assert torch.equal(backbone.predict(*inputs, temporal=False), before)
    backbone.apply(random_adapter(backbone, "spatial"))
    assert not torch.equal(backbone.predict(*inputs, temporal=False), before)


def test_each_clip_goes_to_the_expert_for_its_timestep_and_both_take_the_adapter(small):
    backbone = small("wan2.2-a14b")
    noisy, text = seeded("noisy", (2, 16, 2, 4, 4)), backbone.encode_text(["ice", "a bud"])
    timesteps = torch.tensor([875.0, 874.0])
    mixed = backbone.predict(noisy, timesteps, text)
    for index, expert in enumerate(backbone.transformers()):
        alone = noisy[[index]], timesteps[[index]], text[[index]]
        torch.testing.assert_close(backbone.predict(*alone), expert(*alone).sample)
        torch.testing.assert_close(mixed[[index]], expert(*alone).sample, atol=1e-5, rtol=1e-4)
    backbone.apply(random_adapter(backbone, "temporal"))
    assert (backbone.predict(noisy, timesteps, text) - mixed).abs().flatten(1).amax(1).min() > 0.01


@pytest.mark.parametrize("model", ["wan2.1-flf2v-14b", "wan2.2-i2v-a14b"])
def test_a_still_is_not_shown_itself_in_training(small, model):
    latents = small(model).encode_video(PIXELS[:1])
    assert latents[:16].any() and not latents[16:].any()


@pytest.mark.parametrize(("model", "image"), [("wan2.2-5b", "start_image"), ("wan2.2-i2v-a14b", "end_image")])
def test_an_optional_image_of_any_size_steers_the_clip(small, model, image):
    backbone, request = small(model), request_for(model)
    assert not np.array_equal(backbone.generate(request), backbone.generate(replace(request, **{image: END[:20, :30]})))


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        ("wan2.1-1.3b", {"frames": 16}, "cannot make 16 frames. Choose one of 1, 5, 9"),
        ("cogvideox-2b", {"frames": 13}, "1, 9, 17"),
        ("open-sora-plan", {"frames": 69}, "up to 65"),
        ("wan2.2-5b", {"width": 48}, "multiples of 32"),
        ("cogvideox-2b", {"start_image": START}, "from text alone"),
        ("wan2.2-5b", {"start_image": START, "end_image": END}, "takes no end image"),
        ("wan2.1-i2v-14b", {"start_image": START, "end_image": END}, "takes no end image"),
        ("wan2.2-i2v-a14b", {}, "--start-image"),
        ("wan2.1-flf2v-14b", {"start_image": START}, "--end-image"),
        ("cogvideox-2b", {"prompt": "ice " * 100}, "has 401 tokens, and cogvideox reads 226"),
    ],
)
def test_what_a_model_cannot_make_is_refused_before_weights_load(small, model, changes, message):
    backbone = small(model)
    with pytest.raises(MagicTimeError, match=message):
        backbone.generate(replace(REQUEST, **changes))
    assert not {"denoiser", "text_encoder", "vae"} & set(vars(backbone))


def test_an_adapter_for_another_backbone_or_size_is_refused(small, small_folder):
    adapter = replace(random_adapter(small("wan2.1-1.3b"), "temporal"), source="mine.safetensors")
    with pytest.raises(MagicTimeError, match=r"mine\.safetensors was trained on wan, but this model is cogvideox"):
        small("cogvideox-2b").apply(adapter)
    with pytest.raises(MagicTimeError, match=r"mine\.safetensors was made for a model of another size"):
        load_backbone(str(small_folder("wan2.1-1.3b", num_attention_heads=2)), device="cpu").apply(adapter)


@pytest.mark.parametrize("split", [0, 1, 0.1, -1, float("nan")])
def test_a_split_that_leaves_an_adapter_no_layers_is_refused(small, split):
    with pytest.raises(MagicTimeError, match="none of the model's 2 layers"):
        small("wan2.1-1.3b", split=split)


WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
CONFIG = "transformer/config.json"


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (WEIGHTS, lambda path: path.unlink(), "Cannot read transformer"),
        (WEIGHTS, lambda path: path.write_bytes(path.read_bytes()[:9999]), "Cannot read transformer"),
        (WEIGHTS, lambda path: save_file(dict(list(load_file(path).items())[1:]), path), "is incomplete: it lacks"),
        (CONFIG, lambda path: path.unlink(), "Cannot read transformer/config.json"),
        (CONFIG, lambda path: path.write_text("[]"), "not a model's configuration"),
        (CONFIG, lambda path: path.write_text("{}"), "lacks the setting num_layers"),
        (CONFIG, lambda path: write_json(path, read_json(path) | {"patch_size_t": 2}), "is CogVideoX 1.5"),
    ],
)
def test_a_damaged_folder_is_named(small_folder, tmp_path, file, damage, message):
    folder = shutil.copytree(small_folder("cogvideox-2b"), tmp_path / "my model")
    damage(folder / file)
    with pytest.raises(MagicTimeError, match=message) as caught:
        load_backbone(str(folder), device="cpu").load("denoiser")
    assert "my model" in str(caught.value)


def test_other_models_are_left_to_the_caller(tmp_path):
    write_json(tmp_path / "sd" / "model_index.json", {"_class_name": "StableDiffusionPipeline"})
    for model in "mini", "release", str(tmp_path), str(tmp_path / "sd"), str(tmp_path / "absent"):
        assert open_transformer(model, torch.device("cpu"), torch.float32) is None


def test_the_catalogue_imports_nothing_heavy():
    check = "import sys, magictime_core.backbones.catalogue; assert not {'torch', 'diffusers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_parts_that_take_turns_give_the_same_clip_and_the_text_encoder_is_alone(small, monkeypatch):
    wanted, backbone = small("wan2.1-1.3b").generate(REQUEST), small("wan2.1-1.3b")
    backbone.takes_turns = True
    names = {getattr(backbone, part): part for part in ("text_encoder", "denoiser", "vae")}
    present, seen = set(), set()

    def move(network, place):  # there is no second device here, but only the way back is spelt as a string
        (present.discard if isinstance(place, str) else present.add)(names[network])

    monkeypatch.setattr(torch.nn.Module, "to", move)
    for network in backbone.text_encoder, backbone.denoiser, backbone.vae.decoder:
        network.register_forward_pre_hook(lambda *_: seen.add(" ".join(sorted(present))))
    assert np.array_equal(backbone.generate(REQUEST), wanted)
    assert seen == {"text_encoder", "denoiser vae", "vae"} and not present


def test_an_overflow_is_not_saved_as_black_frames(small):
    with pytest.raises(MagicTimeError, match="non-finite"):
        small("wan2.1-1.3b").decode_video(torch.full((16, 1, 4, 4), torch.nan))


def test_an_older_card_gets_float16_since_it_only_emulates_bfloat16(small_folder, monkeypatch):
    monkeypatch.setattr("magictime_core.backbones.loading.choose_device", torch.device)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    assert load_backbone(str(small_folder("wan2.1-1.3b")), device="cuda").dtype == torch.float16
