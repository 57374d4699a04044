"""Trained adapters on ComfyUI's own Wan and CogVideoX predict what they predict in the trainer."""

import logging
import shutil
from types import SimpleNamespace

import pytest
import torch
from sentencepiece import sentencepiece_model_pb2 as spiece

from magictime_core.prompts import TAGS, with_tags
from magictime_core.weights.adapter_files import find_adapters, read_adapter
from magictime_core.weights.kinds import ADAPTER_KINDS
from tests.backbones.seeded import seeded
from training import network
from training.config import Config

PROMPT = "red ice changes"
# The names of weights that no adapter touches.
WAN_NAMES = {".norm2.": ".norm3.", ".scale_shift_table": ".modulation"}


def host_model(backbone, transformer):
    import comfy.model_detection
    import comfy.model_patcher

    weights = {backbone.export_name(name): weight for name, weight in transformer.state_dict().items()}
    if backbone.name == "wan":
        weights["head.modulation"] = weights.pop("scale_shift_table")
        for ours, theirs in WAN_NAMES.items():
            weights = {name.replace(ours, theirs): weight for name, weight in weights.items()}
        sizes = {"text_dim": transformer.config.text_dim}
    else:
        sizes = {name: transformer.config[name] for name in ("sample_width", "sample_height", "sample_frames")}
        if not transformer.config.use_rotary_positional_embeddings:
            weights["patch_embed.pos_embedding"] = transformer.patch_embed.pos_embedding
    config = comfy.model_detection.model_config_from_unet(weights, "")
    config.unet_config |= sizes
    config.set_inference_dtype(torch.float32, None)
    model = config.get_model(weights)
    model.diffusion_model.load_state_dict(weights)
    return comfy.model_patcher.ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))


def host_clip(backbone):
    import comfy.sd
    from comfy.text_encoders import cogvideo, wan

    if backbone.name == "wan":
        target = SimpleNamespace(params={}, clip=wan.te(), tokenizer=wan.WanT5Tokenizer)
    else:
        target = SimpleNamespace(params={}, clip=cogvideo.cogvideo_te(), tokenizer=cogvideo.CogVideoXTokenizer)
    sizes = backbone.text_encoder.config.to_dict()
    sizes = {key: sizes[key] for key in ("d_model", "d_kv", "d_ff", "num_heads", "num_layers", "vocab_size")}
    options = {f"{backbone.text_name}_model_config": sizes, "dtype": torch.float32}
    clip = comfy.sd.CLIP(target, tokenizer_data={"spiece_model": sentencepiece_model(backbone)}, model_options=options)
    if backbone.name != "wan":
        clip.tokenizer.clip_t5xxl.tokenizer = backbone.tokenizer  # in place of the full vocabulary
    missing, _ = clip.load_sd(backbone.text_encoder.state_dict())
    assert not missing
    return clip


def sentencepiece_model(backbone):
    model = spiece.ModelProto(trainer_spec={"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1})
    kinds = {"<pad>": "CONTROL", "</s>": "CONTROL", "<unk>": "UNKNOWN"}
    for piece in backbone.tokenizer.convert_ids_to_tokens(range(len(backbone.tokenizer))):
        model.pieces.add(piece=piece, score=-1, type=kinds.get(piece, "NORMAL"))
    return model.SerializeToString()


def host_prediction(host, model, clip, noisy, timestep, tags):
    import comfy.model_management

    positive, _ = host.call("MagicTextEncode", clip=clip, prompt=with_tags(PROMPT, tags), negative_prompt="")
    comfy.model_management.load_models_gpu([model], force_full_load=True)
    with torch.inference_mode():
        return model.model.diffusion_model(noisy, timestep, positive[0][0])


def install(host, folder, model):
    """Copy the files to where ComfyUI looks, and give their names there."""
    files = find_adapters(folder)
    for place in "magictime", "loras":
        (host.models / place).mkdir(exist_ok=True)
        for kind, path in files.items():
            shutil.copy(path, host.models / place / f"{model}-{kind}.safetensors")
    return {kind: f"{model}-{kind}.safetensors" for kind in files}


def load_adapters(host, model, clip, names, **strengths):
    files = {f"{kind}_adapter": name for kind, name in names.items()}
    return host.call("MagicAdapterLoader", model=model, clip=clip, motion_module="none", **files, **strengths)


@pytest.mark.parametrize(
    ("name", "expert", "timestep"),
    [
        ("cogvideox-2b", 0, 700),
        ("cogvideox-5b", 0, 700),
        ("wan2.1-1.3b", 0, 700),
        ("wan2.2-i2v-a14b", 0, 950),
        ("wan2.2-i2v-a14b", 1, 300),
    ],
)
def test_comfyui_predicts_what_the_trainer_does(host, small, trained, caplog, name, expert, timestep):
    folder = trained(name.replace("2b", "5b"))  # the two small ones have the same layers
    frozen, names = small(name), install(host, folder, name)
    model, clip = host_model(frozen, frozen.transformers()[expert]), host_clip(frozen)
    noisy = seeded("noisy", (1, frozen.transformers()[0].config.in_channels, 3, 4, 4))
    timestep = torch.tensor([float(timestep)])
    adapters = {kind: read_adapter(path, kind) for kind, path in find_adapters(folder).items()}

    @torch.no_grad()
    def in_trainer(kinds):
        backbone = small(name)
        network.set_up(backbone, kinds, {kind: adapters[kind] for kind in kinds}, Config())
        return backbone.predict(noisy, timestep, backbone.encode_text([with_tags(PROMPT, TAGS)]))

    def assert_agrees(patched, kinds, tags=TAGS):
        expected = in_trainer(kinds)
        error = (host_prediction(host, *patched, noisy, timestep, tags) - expected).abs().max()
        assert error < min(1e-4, (expected - in_trainer([])).abs().max() / 100)

    for kind in ADAPTER_KINDS:
        strengths = {f"{each}_strength": float(each == kind) for each in ADAPTER_KINDS}
        assert_agrees(load_adapters(host, model, clip, names, **strengths), [kind], "" if kind == "text" else TAGS)
    assert_agrees(load_adapters(host, model, clip, names), ADAPTER_KINDS, tags="")  # the node adds them

    stock = model.clone(), clip
    if name == "cogvideox-5b":  # ComfyUI's own rotary positions differ from diffusers'; our node mends that
        stock[0].add_object_patch("diffusion_model.spatial_interpolation_scale", 1.0)
    with caplog.at_level(logging.WARNING):
        for file in names.values():
            stock = host.call("LoraLoader", model=stock[0], clip=stock[1], lora_name=file)
    assert "not loaded" not in caplog.text.lower()
    assert_agrees(stock, ADAPTER_KINDS)


def test_the_node_refuses_an_adapter_for_another_backbone_or_size(host, small, small_folder, trained):
    from magictime_core.backbones.loading import load_backbone

    names = install(host, trained("wan2.1-1.3b"), "wan")
    wider = load_backbone(str(small_folder("wan2.1-1.3b", num_attention_heads=2)), device="cpu")
    for backbone, message in (
        (small("cogvideox-5b"), "trained on wan, but this model is cogvideox"),
        (wider, "another size"),
    ):
        with pytest.raises(Exception, match=f"wan-spatial.safetensors .*{message}"):
            load_adapters(host, host_model(backbone, backbone.denoiser), host_clip(backbone), names)
