"""Trained adapters on ComfyUI's own Wan and CogVideoX predict what they predict in the trainer."""

import logging
import re
import shutil

import pytest
import torch

from magictime_core.backbones.local import Conditioning
from magictime_core.diffusion.prompts import TAGS, with_tags
from magictime_core.weights.adapter_files import read_adapter
from magictime_core.weights.kinds import ADAPTER_KINDS, TOKEN_KEY
from magictime_core.weights.recognise import find_adapters
from tests.backbones.seeded import seeded
from tests.harness.host_transformers import host_clip, host_model
from training import network
from training.config import Config

PROMPT = "red ice changes"


def in_host(backbone, expert=0):
    model = host_model(backbone.spec.family, backbone.transformers()[expert])
    return model, host_clip(backbone.spec.family, backbone.text_encoder, backbone.tokenizer)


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
    return host.call("MagicAdapterLoader", model=model, clip=clip, **files, **strengths)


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
    model, clip = in_host(frozen, expert)
    noisy = seeded("noisy", (1, frozen.transformers()[0].config.in_channels, 3, 4, 4))
    timestep = torch.tensor([float(timestep)])
    adapters = {kind: read_adapter(path, kind) for kind, path in find_adapters(folder).items()}

    @torch.no_grad()
    def in_trainer(kinds):
        backbone = small(name)
        network.set_up(backbone, kinds, {kind: adapters[kind] for kind in kinds}, Config())
        return backbone.predict(noisy, timestep, Conditioning(backbone.encode_text([with_tags(PROMPT, TAGS)])))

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
    assert set(re.findall(r"not loaded:? (\S+)", caplog.text.lower())) == {TOKEN_KEY}  # which only our loader reads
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
            load_adapters(host, *in_host(backbone), names)
