"""ComfyUI's single files give what diffusers' folders give, and what ComfyUI itself makes of them."""

import json
import os
import shutil
from functools import cache, partial

import av
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from benchmarks.random_transformers import SMALL_T5
from magictime_core import Pipeline
from magictime_core.backbones.catalogue import TRANSFORMERS, repository_of, spec_of
from magictime_core.backbones.export import export_transformer
from magictime_core.backbones.loading import load_backbone
from magictime_core.backbones.local import Conditioning
from magictime_core.cli import app
from magictime_core.errors import MagicTimeError
from magictime_core.pipeline.options import ModelChoice
from magictime_core.video.write import read_settings
from magictime_core.weights.bases import describe_base, find_named
from magictime_core.weights.comfy_folders import find_experts
from magictime_core.weights.models import MINI
from magictime_core.weights.summary import summarise
from tests.backbones.seeded import seeded
from tests.backbones.single_files import save, scaled_fp8, write_both, write_gguf
from training.config import load_config

WANS = [name for name in TRANSFORMERS if name.startswith("wan") and name != "wan2.1-14b"]
SMALL = {"steps": 3, "frames": 5, "size": (64, 32)}
PICTURE = seeded("picture", (32, 64, 3)).mul(60).add(128).clamp(0, 255).byte().numpy()


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *given, **_: pytest.fail(f"asked for {given}"))
    monkeypatch.delenv("MAGICTIME_MODELS", raising=False)


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    return cache(lambda model: write_both(tmp_path_factory.mktemp("single"), model))


@pytest.fixture
def models(both, tmp_path):
    """ComfyUI's models folder with the small Wan 1.3B, free to change."""
    return shutil.copytree(both("wan2.1-1.3b")[1].parents[1], tmp_path / "ComfyUI/models")


def wan_in(models):
    return models / "diffusion_models/wan_fp32.safetensors"


def frames_of(model, request=(), **options):
    pipeline = Pipeline.from_pretrained(model, **options)
    backbone = pipeline.backbone
    networks = [backbone.denoiser, backbone.text_encoder, backbone.vae, *(backbone.clip_vision or ())[1:]]
    for weight in (weight for network in networks for weight in network.parameters()):
        weight.data = weight.data.clone()  # a folder's are mapped from disk, and their alignment changes the rounding
    return np.stack(pipeline("a bud opens", **SMALL, **dict(request)).frames)


def prediction(backbone):
    with torch.no_grad():
        text = Conditioning(backbone.encode_text(["red ice"]))
        return backbone.predict(seeded("noisy", (1, 16, 3, 4, 4)), torch.tensor([700.0]), text)


@pytest.mark.parametrize("model", WANS)
def test_each_wan_is_recognised_and_makes_the_clip_of_its_folder(both, model):
    folder, file = both(model)
    assert spec_of(str(file)).defaults == TRANSFORMERS[model].defaults
    assert spec_of(str(file)).expert_boundary == TRANSFORMERS[model].expert_boundary
    pictures = {"start_image": PICTURE} if "2v" in model or "5b" in model else {}
    pictures |= {"end_image": PICTURE[::-1].copy()} if "flf" in model else {}
    file = file.with_name(file.name.replace("high", "low"))
    assert np.array_equal(frames_of(file, pictures), frames_of(folder, pictures))


@pytest.mark.parametrize(
    ("kind", "error"),
    [("float16", 1e-3), ("bfloat16", 8e-3), ("float8_e4m3fn", 0.15), ("old", 0.07), ("new", 0.07), ("gguf", 0.01)],
)
def test_every_precision_gives_the_weights_back(both, models, kind, error):
    tensors = load_file(wan_in(models))
    if kind == "gguf":
        file = write_gguf(wan_in(models).with_suffix(".gguf"), tensors)
    elif kind in ("old", "new"):
        file = save(wan_in(models).with_stem("fp8"), scaled_fp8(tensors, kind))
    else:
        saved = {f"model.diffusion_model.{key}": each.to(getattr(torch, kind)) for key, each in tensors.items()}
        file = save(wan_in(models).with_stem(kind), saved)
    ours, theirs = (
        load_backbone(str(source), device="cpu", dtype=torch.bfloat16).denoiser.state_dict()
        for source in (file, both("wan2.1-1.3b")[0])
    )
    for name, expected in theirs.items():
        assert ours[name].dtype == expected.dtype
        assert (ours[name] - expected).abs().max() <= (error + 8e-3) * expected.abs().max(), name
    assert summarise(file, check=True)["description"] == "a video transformer (Wan, text to video)"


def test_the_text_encoder_holds_its_embeddings_once(both):
    encoder = load_backbone(str(both("wan2.1-1.3b")[1]), device="cpu").text_encoder
    assert encoder.encoder.embed_tokens.weight is encoder.shared.weight


def test_parts_can_be_named_for_a_file_or_a_folder(both, models, tmp_path):
    folder, _ = both("wan2.1-1.3b")
    files = {"text_encoder": next(models.glob("text_encoders/*")), "vae": next(models.glob("vae/*"))}
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("text_encoder", "tokenizer", "vae"))
    expected = frames_of(folder)
    assert np.array_equal(frames_of(bare, **files), expected)
    shutil.rmtree(models / "vae"), shutil.rmtree(models / "text_encoders")
    assert np.array_equal(frames_of(wan_in(models), text_encoder=folder / "text_encoder", vae=folder), expected)


def test_parts_are_found_by_content_and_doubt_is_named(both, models, tmp_path, monkeypatch):
    def parts():
        return repository_of(spec_of(str(wan_in(models)))).parts

    vae, text = next(models.glob("vae/*")), next(models.glob("text_encoders/*"))
    shutil.copy(next(both("wan2.2-5b")[1].parents[1].glob("vae/*")), models / "vae")
    shutil.copy(vae, vae.with_stem("qwen_image_vae"))
    (models / "vae/broken.safetensors").write_bytes(b"half")
    (models / "vae/mine").mkdir()
    vae = vae.rename(models / "vae/mine/any.safetensors")
    assert parts()["vae"] == str(vae)
    shutil.copy(text, text.with_stem("second"))
    with pytest.raises(MagicTimeError, match=r"second.* and .*umt5_xxl.* could each be .* --text-encoder"):
        parts()
    text.unlink()
    vae = vae.rename(tmp_path / "moved.safetensors")
    with pytest.raises(MagicTimeError, match=r"needs a VAE .*models.vae or in MAGICTIME_MODELS\. Name one with --vae"):
        parts()
    monkeypatch.setenv("MAGICTIME_MODELS", str(tmp_path))
    assert parts()["vae"] == str(vae)


def test_a_wrong_part_is_refused_before_anything_loads(both, models, small_folder):
    text, other_vae = next(models.glob("text_encoders/*")), next(both("wan2.2-5b")[1].parents[1].glob("vae/*"))
    mute = save(models / "mute.safetensors", {k: v for k, v in load_file(text).items() if k != "spiece_model"})
    for model, options, message in [
        (wan_in(models), {"vae": other_vae}, "its z_dim is 48, not 16"),
        (wan_in(models), {"vae": text}, "is a T5 text encoder .* not a Wan VAE. It belongs in --text-encoder"),
        (wan_in(models), {"text_encoder": small_folder("cogvideox-2b")}, "its model_type is t5, not umt5"),
        (wan_in(models), {"text_encoder": mute}, "has no spiece_model"),
        (other_vae, {}, r"is a Wan VAE \(2.2, for the 5B\), not a video transformer"),
        ("diffusion_models/absent.safetensors", {}, "does not exist"),
        ("mini", {"text_encoder": text}, "is for the video transformers"),
    ]:
        with pytest.raises(MagicTimeError, match=message):
            load_backbone(str(model), device="cpu", **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"vace_patch_embedding.weight": torch.ones(1)}, "further layers"),
        ({"patch_embedding.weight": torch.ones(128, 48, 1, 2, 2)}, "further inputs"),
        ({"patch_embedding.weight": torch.ones(128, 36, 1, 2, 2)}, "one of Wan 2.2's two experts"),
        ({"blocks.0.audio_attn.q.weight": torch.ones(1)}, "does not run: it has blocks.0.audio_attn"),
        ({"blocks.1.ffn.2.bias": None}, "lacks blocks.1.ffn.2.bias"),
        ({"text_embedding.0.weight": None}, "incomplete.*text_embedding"),
        ({"blocks.1.ffn.2.weight": torch.ones(64, 128)}, r"of shape \[64, 128\]"),
        ({"blocks.1.ffn.2.weight": torch.ones(128, 64, dtype=torch.int8)}, "such as int8"),
        ({"blocks.1.ffn.2.weight_scale": torch.ones(128, 2)}, "MXFP8"),
    ],
)
def test_a_file_that_would_give_wrong_clips_is_refused(models, change, message):
    tensors = {key: each for key, each in (load_file(wan_in(models)) | change).items() if each is not None}
    with pytest.raises(MagicTimeError, match=message):
        load_backbone(str(save(wan_in(models).with_stem("odd"), tensors)), device="cpu").load("denoiser")


def test_a_truncated_gguf_is_named(models):
    file = write_gguf(models / "wan.gguf", load_file(wan_in(models)))
    for size in file.stat().st_size - 99, 500, 10, 0:
        os.truncate(file, size)
        with pytest.raises(MagicTimeError, match=r"wan\.gguf is truncated"):
            spec_of(str(file))


@pytest.mark.parametrize(
    "names",
    [
        ("wan2.2_t2v_high_noise_14B_fp8_scaled.safetensors", "wan2.2_t2v_low_noise_14B_fp8_scaled.safetensors"),
        ("Wan2_2-T2V-A14B_HIGH_fp8.safetensors", "Wan2_2-T2V-A14B-LOW_fp8.safetensors"),
        ("HighNoise/Wan2.2-T2V-A14B-HighNoise-Q4_K_M.gguf", "LowNoise/Wan2.2-T2V-A14B-LowNoise-Q4_K_M.gguf"),
    ],
)
def test_either_expert_finds_the_other(tmp_path, names):
    high, low, other = (tmp_path / name for name in (*names, names[1].replace("2V", "2I").replace("t2v", "i2v")))
    for file in high, low, other:
        file.parent.mkdir(exist_ok=True)
        file.touch()
    assert find_experts(high, False) == find_experts(low, False) == [high, low]
    low.unlink()
    with pytest.raises(MagicTimeError, match="the other was not found"):
        find_experts(high, False)
    for name in "wan2.1_high_quality.safetensors", "wan2.2_flower.safetensors":
        assert find_experts(tmp_path / name, False) == [tmp_path / name]


def test_an_sd15_checkpoint_as_the_model_is_the_checkpoint():
    file = MINI / "checkpoint.safetensors"
    assert Pipeline(ModelChoice(file)).choice == Pipeline(ModelChoice(checkpoint=file)).choice
    assert load_config(None, {"model": str(file)}).model_dump() == load_config(None, {"checkpoint": file}).model_dump()
    with pytest.raises(MagicTimeError, match="both checkpoints"):
        Pipeline(ModelChoice(file, checkpoint=file))


def test_a_base_that_lies_elsewhere_is_found_by_this_machines_notes(models, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "cache"))
    file = wan_in(models)
    twin = save(tmp_path / "other" / file.name, {"a": torch.ones(1)})
    assert find_named(file.name, "") is None and find_named(file.name, "", [tmp_path]) == file
    base, _ = describe_base(str(file)), describe_base(str(twin))
    assert find_named(base["model"], base["model_hash"]) == file
    file.unlink()
    assert find_named(base["model"], base["model_hash"]) is None


def decoded(clip):
    with av.open(clip) as video:
        return [frame.to_ndarray() for frame in video.decode()]


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.mark.slow
def test_adapters_and_clips_find_their_files_again(both, models, settings_for, tmp_path, caplog):
    from training.recipe import train

    text, out, clip = next(models.glob("text_encoders/*")), tmp_path / "mine", tmp_path / "ComfyUI/output/a.mp4"
    save(text.with_stem("fp8"), scaled_fp8(load_file(text), "old"))  # so that the encoder has to be named
    settings = settings_for("wan2.1-1.3b", out) | {"model": str(wan_in(models)), "text_encoder": str(text)}
    train(load_config(None, settings))
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in out.glob("*.*"))
    frames = frames_of(None, adapters=out)
    assert np.array_equal(frames, frames_of(both("wan2.1-1.3b")[0], adapters=out))
    assert not np.array_equal(frames, frames_of(both("wan2.1-1.3b")[0]))

    command = ["generate", "ice", "--model", wan_in(models), "--text-encoder", text, "--out", clip]
    command += ["--steps", 2, "--frames", 5, "--size", 32]
    record = json.loads(run(*command, "--json"))["clips"][0]
    assert (record["model"], record["text_encoder"]) == (wan_in(models).name, text.name)
    assert record["hashes"].keys() == {"model", "text_encoder", "vae"}
    run("generate", "--from", clip, "--out", clip.with_stem("b"))
    assert np.array_equal(decoded(clip.with_stem("b")), decoded(clip))
    again = read_settings(clip.with_stem("b"))
    assert again | {"defaults": []} == read_settings(clip) | {"defaults": []} and "Unlike" not in caplog.text
    written = clip.stat().st_mtime_ns
    run(*command, "--resume")
    assert clip.stat().st_mtime_ns == written

    vae = next(models.glob("vae/*"))
    save(vae.with_stem("next"), {key: each / 2 for key, each in load_file(vae).items()}).replace(vae)
    with pytest.raises(MagicTimeError, match="vae has other contents"):
        run(*command, "--resume")
    with pytest.raises(MagicTimeError, match="has other weights"):
        train(load_config(None, settings))


@pytest.mark.parametrize("style", [None, "old", "new"])
def test_comfyui_predicts_the_same_from_the_same_files(host, models, monkeypatch, style):
    import comfy.ldm.wan.model as wan
    import comfy.model_management
    import comfy.sd

    file, text = wan_in(models), next(models.glob("text_encoders/*"))
    for path in (file, text) if style else ():
        save(path.with_stem("next"), scaled_fp8(load_file(path), style)).replace(path)
    backbone = load_backbone(str(file), device="cpu")
    monkeypatch.setattr(wan, "WanModel", partial(wan.WanModel, text_dim=32))  # the host reads neither from the file
    sizes = {key: getattr(backbone.text_encoder.config, key) for key in SMALL_T5}
    monkeypatch.setattr(comfy.sd, "detect_te_model", lambda _: comfy.sd.TEModel.T5_XXL)  # both look for layer 24
    monkeypatch.setattr(comfy.sd, "t5xxl_detect", lambda files: comfy.text_encoders.sd3_clip.t5_xxl_detect(files[0]))
    options = {"dtype": torch.float32}
    model = comfy.sd.load_diffusion_model(str(file), options)
    clip = comfy.sd.load_clip([str(text)], None, comfy.sd.CLIPType.WAN, options | {"umt5xxl_model_config": sizes})
    ours = backbone.encode_text(["red ice"])
    assert (clip.encode_from_tokens(clip.tokenize("red ice")) - ours).abs().max() < 1e-4
    comfy.model_management.load_models_gpu([model], force_full_load=True)
    with torch.no_grad():
        theirs = model.model.diffusion_model(seeded("noisy", (1, 16, 3, 4, 4)), torch.tensor([700.0]), ours)
    assert (theirs - prediction(backbone)).abs().max() < 1e-4


@pytest.mark.parametrize("model", ["wan2.1-1.3b", "wan2.2-5b"])
def test_comfyui_encodes_and_decodes_the_same_with_the_same_vae(host, both, monkeypatch, model):
    import comfy.latent_formats
    import comfy.sd
    from comfy.ldm.wan import vae2_2

    file, full = both(model)[1], vae2_2.WanVAE
    monkeypatch.setattr(vae2_2, "WanVAE", lambda **sizes: full(**sizes | {"dim": 4, "dec_dim": 8}))
    theirs = comfy.sd.VAE(load_file(next(file.parents[1].glob("vae/*"))), dtype=torch.float32).first_stage_model
    scaling = comfy.latent_formats.Wan22() if "5b" in model else comfy.latent_formats.Wan21()
    backbone, pixels = load_backbone(str(file), device="cpu"), seeded("pixels", (5, 3, 32, 32)).clamp(-1, 1)
    latents = backbone.encode(pixels)
    with torch.no_grad():
        assert (scaling.process_in(theirs.encode(pixels.transpose(0, 1)[None]))[0] - latents).abs().max() < 1e-4
        decoded = theirs.decode(scaling.process_out(latents[None]))[0].transpose(0, 1).clamp(-1, 1)
    assert (decoded - backbone.decode(latents)).abs().max() < 1e-4


@pytest.mark.parametrize(("name", "dtype"), [("cogvideox-2b", torch.float16), ("cogvideox-5b", torch.bfloat16)])
def test_exported_cogvideox_predicts_the_same_in_comfyui_and_here(
    host, small_folder, tmp_path, monkeypatch, name, dtype
):
    import comfy.ldm.cogvideo.model as cogvideo
    import comfy.model_management
    import comfy.sd

    folder, file = small_folder(name), tmp_path / "cogvideox.safetensors"
    run("export", folder, "--out", file)
    backbone = load_backbone(str(folder), device="cpu")
    for weight in backbone.denoiser.parameters():
        weight.copy_(weight.to(dtype))
    expected = prediction(backbone)
    assert torch.equal(prediction(load_backbone(str(file), device="cpu", text_encoder=folder)), expected)

    sizes = {"sample_width": 4, "sample_height": 4, "sample_frames": 9}
    monkeypatch.setattr(cogvideo, "CogVideoXTransformer3DModel", partial(cogvideo.CogVideoXTransformer3DModel, **sizes))
    model = comfy.sd.load_diffusion_model(str(file), {"dtype": torch.float32})
    if name == "cogvideox-5b":  # as MagicAdapter Loader does
        model.add_object_patch("diffusion_model.spatial_interpolation_scale", 1.0)
    comfy.model_management.load_models_gpu([model], force_full_load=True)
    inputs = seeded("noisy", (1, 16, 3, 4, 4)), torch.tensor([700.0]), backbone.encode_text(["red ice"])
    with torch.no_grad():
        assert (model.model.diffusion_model(*inputs) - expected).abs().max() < 1e-4


def test_export_replaces_only_its_own_file(small_folder, tmp_path):
    folder, file = str(small_folder("cogvideox-5b")), tmp_path / "a.safetensors"
    export_transformer(folder, file)
    export_transformer(folder, file, overwrite=True)
    for model, out, overwrite, message in [
        (folder, file, False, "already exists"),
        (str(file), file, True, "is an input"),
        (folder, save(file.with_stem("theirs"), {"a": torch.ones(1)}), True, "not written by MagicTime"),
        (folder, file.with_suffix(".ckpt"), False, "must be a .safetensors"),
        ("wan2.1-1.3b", file, True, "Only CogVideoX"),
    ]:
        with pytest.raises(MagicTimeError, match=message):
            export_transformer(model, out, overwrite)
