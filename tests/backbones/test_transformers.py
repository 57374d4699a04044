"""Every transformer backbone at a small size: objective, adapters' places, sampling and refusals."""

import shutil
import subprocess
import sys
from dataclasses import replace

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from magictime_core import Pipeline
from magictime_core.backbones.catalogue import TRANSFORMERS, is_transformer, spec_of
from magictime_core.backbones.loading import load_backbone
from magictime_core.backbones.local import Conditioning
from magictime_core.errors import MagicTimeError
from magictime_core.pipeline.clips import generate_clip, sample
from magictime_core.pipeline.inputs import as_pixels
from magictime_core.pipeline.options import ModelChoice, Request
from magictime_core.pipeline.settings import prompts_for
from magictime_core.util.files import read_json, write_json
from magictime_core.weights.adapter import Adapter, LoRA
from tests.backbones.seeded import seeded
from tests.harness.schedulers import flow_unipc

MODELS = [model for model in TRANSFORMERS if model != "wan2.1-14b"]  # that one differs from the 1.3B only in size
FAMILIES = ["open-sora-plan", "cogvideox-5b", "wan2.1-1.3b"]
PIXELS = seeded("pixels", (9, 3, 32, 64)).clamp(-1, 1).add(1).mul(127.5).round() / 127.5 - 1
START, END = ((PIXELS[[0, -1]] + 1) * 127.5).round().byte().permute(0, 2, 3, 1).numpy()
REQUEST = Request("a bud opens", "blurred", seed=1, steps=4, cfg=3.0, frames=9, size=(64, 32))


def request_for(model):
    return replace(REQUEST, start_image=START if "2v" in model else None, end_image=END if "flf" in model else None)


def random_adapter(backbone, kind):
    layers = {
        name: LoRA(seeded(name, (2, layer.in_features)) / 4, seeded(f"{name} up", (layer.out_features, 2)) / 4)
        for name, layer in backbone.targets(kind).items()
    }
    return Adapter(kind, layers, backbone.spec.family)


def clip_of(backbone, request=REQUEST, **changes):
    return generate_clip(backbone, replace(request, **changes)).frames


def peer_pipeline(backbone, from_image):
    """Diffusers' own, on the same networks."""
    spec, parts = backbone.spec, {name: getattr(backbone, name) for name in ("tokenizer", "text_encoder", "vae")}
    parts |= dict(zip(("transformer", "transformer_2"), backbone.transformers()))
    if spec.family == "cogvideox":
        scheduler = diffusers.CogVideoXDDIMScheduler.from_pretrained(spec.source, subfolder="scheduler")
        return diffusers.CogVideoXPipeline(**parts, scheduler=scheduler)
    parts |= dict(zip(("image_processor", "image_encoder"), backbone.clip_vision or ()))
    parts |= {"boundary_ratio": spec.expert_boundary, "expand_timesteps": spec.image_input == "first_frame"}
    kind = diffusers.WanImageToVideoPipeline if from_image else diffusers.WanPipeline
    return kind(**parts, scheduler=flow_unipc(spec.defaults.shift))


@pytest.mark.parametrize("model", [*MODELS[1:], "wan2.2-5b start", "wan2.2-i2v-a14b end"])
def test_frames_equal_those_of_diffusers_whole_pipeline(small, model, monkeypatch):
    """With each model's own shift and guidance, which differs between the experts."""
    monkeypatch.setattr("diffusers.pipelines.wan.pipeline_wan_i2v.basic_clean", str)  # it needs ftfy to mend mojibake
    backbone, request = small(model.split()[0]), replace(request_for(model), cfg=None, steps=5)
    request = replace(
        request, **{"start": {"start_image": START}, "end": {"end_image": END}}.get(model.split()[-1], {})
    )
    own, pictures = backbone.spec.defaults, {"image": request.start_image, "last_image": request.end_image}
    settings = {"height": 32, "width": 64, "num_frames": 9, "num_inference_steps": 5, "guidance_scale": own.cfg}
    settings |= {"guidance_scale": own.high_noise_cfg, "guidance_scale_2": own.cfg} if own.high_noise_cfg else {}
    settings |= {name: Image.fromarray(picture) for name, picture in pictures.items() if picture is not None}
    settings |= {"prompt": request.prompt, "negative_prompt": request.negative, "output_type": "np"}
    peer = peer_pipeline(backbone, request.start_image is not None)
    expected = peer(**settings, generator=torch.Generator().manual_seed(request.seed)).frames[0]
    assert np.abs(clip_of(backbone, request) - expected * 255).max() < 0.6


@pytest.mark.parametrize("model", MODELS)
def test_a_folder_gets_the_row_of_its_kind(small_folder, model):
    found, row = spec_of(str(small_folder(model))), TRANSFORMERS[model]
    sizes = {"defaults": row.defaults} if model == "open-sora-plan" else {}  # its folder states them
    assert replace(found, name=row.name, source=row.source, **sizes) == row == spec_of(row.source.upper())


@pytest.mark.parametrize("model", [model for model in MODELS if "flf" not in model])
def test_every_model_makes_drafts_chapters_and_the_best_of_several_and_restyles(small_folder, model):
    pipeline, options = Pipeline.from_pretrained(small_folder(model)), {"frames": 9, "size": 32, "steps": 5}
    options |= {"start_image": START} if "2v" in model else {}
    plain = pipeline("a bud", **options).frames
    assert not np.array_equal(pipeline("a bud", preset="draft", **options).frames, plain)
    chapters = pipeline("a bud", then="a flower", best_of=2, **options)
    assert len(chapters.frames) == 17 and [list(scores) for scores in chapters.scores] == [[0, 1], [2, 3]]
    footage = np.stack([END[:, :32]] * 9)
    latents = pipeline.backbone.encode(as_pixels(footage))
    requests = [Request("a bud", restyle=footage, restyle_strength=s, **options | {"steps": 20}) for s in (0.05, 1)]
    near, far = ((sample(pipeline.backbone, request) - latents)[:, 1:].norm() for request in requests)
    assert near < far / 2


@pytest.mark.parametrize("model", [*FAMILIES, "wan2.2-5b"])
def test_a_model_for_text_starts_on_a_picture_too(small, model):
    backbone = small(model)
    first = sample(backbone, replace(REQUEST, start_image=START))[:, 0]
    torch.testing.assert_close(first, backbone.encode(PIXELS[:1])[:, 0])


@pytest.mark.parametrize("model", ["wan2.1-1.3b", "wan2.1-i2v-14b", "open-sora-plan"])
def test_each_frame_attends_to_its_own_stage(small, model):
    """With no attention across frames, a frame that lies on a stage is what that stage alone would give."""
    backbone = small(model)
    for block in getattr(backbone.denoiser, "blocks", ()):
        block.attn1.to_out[0].weight.zero_()
    noisy, images = seeded("noisy", (1, backbone.spec.latent_channels, 3, 4, 8)), backbone.training_images(PIXELS)

    def predicted(prompt):
        (conditioning,) = backbone.condition(prompts_for(Request(prompt, cfg=1), backbone.spec, ""), images, 3)
        return backbone.predict(noisy, torch.tensor([500]), conditioning, temporal=False)[0]

    staged, first, last = map(predicted, ["ice: a block -> a wide puddle", "ice, a block", "ice, a wide puddle"])
    torch.testing.assert_close(staged[:, 0], first[:, 0], atol=1e-5, rtol=0)
    torch.testing.assert_close(staged[:, 2], last[:, 2], atol=1e-5, rtol=0)
    assert min((staged[:, 1] - other[:, 1]).abs().max() for other in (first, last)) > 1e-4


def test_a_pair_of_four_step_loras_gives_two_steps_to_each_expert(small, small_folder, tmp_path):
    files, wanted = [], small("wan2.2-a14b")
    for expert, transformer in zip(("high", "low"), wanted.transformers()):
        layer = transformer.blocks[0].ffn.net[2]
        down, up = seeded(expert, (2, layer.in_features)) / 9, seeded(f"{expert} up", (layer.out_features, 2)) / 9
        files.append(tmp_path / f"wan2.2_t2v_lightx2v_4steps_lora_v1.1_{expert}_noise.safetensors")
        key = "diffusion_model.blocks.0.ffn.2"
        save_file({f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up}, files[-1])
        layer.weight += up @ down
    pipeline, calls = Pipeline.from_pretrained(small_folder("wan2.2-a14b"), lora=files), []
    for expert, transformer in enumerate(pipeline.backbone.transformers()):
        transformer.register_forward_pre_hook(
            lambda _, __, inputs, expert=expert: calls.append((expert, inputs["timestep"].item())), with_kwargs=True
        )
    found = pipeline("a bud", frames=5, size=32).frames
    assert calls == [(0, 999), (0, 937), (1, 833), (1, 625)]
    by_hand = Request("a bud", frames=5, size=32, steps=4, cfg=1, solver="euler", shift=5)
    assert np.abs(found.astype(int) - clip_of(wanted, by_hand)).max() <= 1


@pytest.mark.parametrize("model", [*FAMILIES, "wan2.2-a14b"])
def test_each_adapter_changes_the_clip_and_the_seed_repeats_it(small, model):
    backbone, steps = small(model), []
    clip = generate_clip(backbone, REQUEST, observe=lambda *_: steps.append(1)).frames
    assert (clip.shape, clip.dtype, len(steps)) == ((9, 32, 64, 3), np.uint8, REQUEST.steps)
    assert np.array_equal(clip, clip_of(backbone))
    assert clip_of(backbone, frames=1).shape == (1, 32, 64, 3)
    for kind in "spatial", "temporal", "text":
        backbone.apply(random_adapter(backbone, kind))
        before, clip = clip, clip_of(backbone)
        assert not np.array_equal(clip, before)


@pytest.mark.parametrize("model", ["cogvideox-2b", "wan2.1-1.3b"])
@pytest.mark.parametrize(("split", "first"), [(0.5, 6), (0.25, 3), (0.9, 11)])
def test_t_takes_the_first_blocks_and_s_the_rest(small_folder, model, split, first):
    backbone = load_backbone(str(small_folder(model, num_layers=12)), device="cpu", split=split)
    temporal, spatial = ({int(name.split(".")[2]) for name in backbone.targets(k)} for k in ("temporal", "spatial"))
    assert (temporal, spatial) == (set(range(first)), set(range(first, 12)))


def test_open_sora_plan_leaves_its_temporal_blocks_out_of_stage_s(small):
    backbone = small("open-sora-plan")
    inputs = seeded("noisy", (1, 4, 2, 4, 4)), torch.tensor([500]), Conditioning(backbone.encode_text(["ice"]))
    before = backbone.predict(*inputs, temporal=False)
    backbone.apply(random_adapter(backbone, "temporal"))
    assert torch.equal(backbone.predict(*inputs, temporal=False), before)
    backbone.apply(random_adapter(backbone, "spatial"))
    assert not torch.equal(backbone.predict(*inputs, temporal=False), before)


def test_each_clip_goes_to_the_expert_for_its_timestep_and_both_take_the_adapter(small):
    backbone = small("wan2.2-a14b")
    noisy, text = seeded("noisy", (2, 16, 2, 4, 4)), backbone.encode_text(["ice", "a bud"])
    timesteps = torch.tensor([875.0, 874.0])
    mixed = backbone.predict(noisy, timesteps, Conditioning(text))
    for index, expert in enumerate(backbone.transformers()):
        alone = noisy[[index]], timesteps[[index]], text[[index]]
        torch.testing.assert_close(backbone.predict(*alone[:2], Conditioning(alone[2])), expert(*alone).sample)
        torch.testing.assert_close(mixed[[index]], expert(*alone).sample, atol=1e-5, rtol=1e-4)
    backbone.apply(random_adapter(backbone, "temporal"))
    assert (backbone.predict(noisy, timesteps, Conditioning(text)) - mixed).abs().flatten(1).amax(1).min() > 0.01


@pytest.mark.parametrize("model", ["wan2.1-flf2v-14b", "wan2.2-i2v-a14b"])
def test_a_still_is_not_shown_itself_in_training(small, model):
    still, clip = (small(model).training_images(pixels) for pixels in (PIXELS[:1], PIXELS))
    assert still.keys() == clip.keys() and all(clip[name].any() and not still[name].any() for name in clip)


@pytest.mark.parametrize(("model", "image"), [("wan2.2-5b", "start_image"), ("wan2.2-i2v-a14b", "end_image")])
def test_an_optional_image_of_any_size_steers_the_clip(small, model, image):
    backbone, request = small(model), request_for(model)
    assert not np.array_equal(clip_of(backbone, request), clip_of(backbone, request, **{image: END[:20, :30]}))


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        ("wan2.1-1.3b", {"frames": 16}, "makes 1, 5, 9 and so on up to 1025 frames, not 16"),
        ("cogvideox-2b", {"frames": 13}, "1, 9, 17"),
        ("open-sora-plan", {"frames": 69}, "up to 65"),
        ("wan2.2-5b", {"size": 48, "upscale": 1}, "multiples of 32"),
        ("cogvideox-2b", {"prompt": "a bud -> a flower"}, "cannot use stages"),
        ("wan2.2-5b", {"start_image": START, "end_image": END}, "takes no end image"),
        ("wan2.1-i2v-14b", {"start_image": START, "end_image": END}, "takes no end image"),
        ("wan2.2-i2v-a14b", {}, "--start-image"),
        ("wan2.1-flf2v-14b", {"start_image": START}, "--end-image"),
        ("cogvideox-2b", {"prompt": "ice " * 100}, "has 175 tokens more than the 226"),
        ("wan2.1-flf2v-14b", {"start_image": START, "end_image": END, "then": ["more"]}, "no chapters"),
        ("wan2.1-1.3b", {"prompt": "ice " * 70 + "->" + "ice " * 70}, "more than the 512"),
    ],
)
def test_what_a_model_cannot_make_is_refused_before_weights_load(small_folder, model, changes, message):
    pipeline = Pipeline(ModelChoice(str(small_folder(model))))
    with pytest.raises(MagicTimeError, match=message):
        pipeline.generate(replace(REQUEST, **changes))
    assert not {"denoiser", "text_encoder", "vae"} & set(vars(pipeline.backbone))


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
        assert not is_transformer(model)


def test_the_catalogue_imports_nothing_heavy():
    check = "import sys, magictime_core.backbones.catalogue; assert not {'torch', 'diffusers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize("model", ["wan2.2-a14b", "cogvideox-2b", "open-sora-plan"])
def test_a_model_too_large_for_the_device_is_offloaded_with_its_adapters(small, monkeypatch, model):
    resident, offloaded = small(model), small(model)
    offloaded.cpu_offload = True
    for backbone in resident, offloaded:
        for kind in "temporal", "text":
            backbone.apply(random_adapter(backbone, kind))
    monkeypatch.setattr("magictime_core.backbones.transformer.spare_memory", lambda device: 0)
    assert np.array_equal(clip_of(offloaded), clip_of(resident))
    for network in offloaded.text_encoder, *offloaded.transformers():
        assert any(hasattr(layer, "_diffusers_hook") for layer in network.modules())


def test_wans_vae_works_in_tiles_when_memory_is_short(small, monkeypatch):
    backbone, widths = small("wan2.2-5b"), []
    backbone.vae.decoder.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[-1]))
    monkeypatch.setattr("magictime_core.backbones.wan.spare_memory", lambda device: 2**20)
    assert backbone.decode(seeded("latents", (48, 2, 2, 40))).shape == (5, 3, 32, 640)
    assert max(widths) == 16 and backbone.encode(torch.zeros(5, 3, 32, 640)).shape == (48, 2, 2, 40)


def test_an_overflow_is_not_saved_as_black_frames(small):
    with pytest.raises(MagicTimeError, match="non-finite"):
        small("wan2.1-1.3b").decode(torch.full((16, 1, 4, 4), torch.nan))


def test_an_older_card_gets_float16_since_it_only_emulates_bfloat16(small_folder, monkeypatch):
    monkeypatch.setattr("magictime_core.backbones.loading.choose_device", torch.device)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    assert load_backbone(str(small_folder("wan2.1-1.3b")), device="cuda").dtype == torch.float16
