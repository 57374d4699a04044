"""Ordinary LoRAs in each trainer's spelling, against ComfyUI's loader and against diffusers."""

import copy
import json

import pytest
import torch
from safetensors.torch import save_file

from magictime_core.backbones.sd15.motion import MotionNetwork
from magictime_core.backbones.sd15.unet import UNet
from magictime_core.errors import MagicTimeError
from magictime_core.weights.adapter import layers_with_parameters, merge, parameters_of, weighted_layers
from magictime_core.weights.adapter_files import read_adapter
from magictime_core.weights.card import Architecture
from magictime_core.weights.few_step import expert_of, few_step_sampling
from magictime_core.weights.lora import read_lora
from magictime_core.weights.models import card_of, own_adapters
from magictime_core.weights.names import comfy_name, lora_layer_name
from magictime_core.weights.summary import summarise
from tests.weights.samples import SMALL, factors, save, spatial_tensors, swift_folder, swift_tensors

KOHYA, PEFT = (".lora_down.weight", ".lora_up.weight"), (".lora_A.weight", ".lora_B.weight")
CAMERA = "{}.motion_modules.0.temporal_transformer.transformer_blocks.0.attention_blocks.1.processor.to_out_lora"
WAN = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 16, "ffn_dim": 24, "text_dim": 8}
COGVIDEOX = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 16, "text_embed_dim": 8}


def flat(prefix, name):
    return prefix + name.replace(".", "_")


def random_lora(shapes, suffixes=KOHYA, alpha=None):
    """Rank 2, for each module that `shapes` gives the weight of."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for module, (outputs, *inputs) in shapes.items():
        tensors[module + suffixes[0]] = 0.1 * torch.randn(2, *inputs, generator=generator)
        tensors[module + suffixes[1]] = 0.1 * torch.randn(outputs, 2, *[1] * len(inputs[1:]), generator=generator)
        tensors |= {f"{module}.alpha": torch.tensor(alpha)} if alpha else {}
    return tensors


def with_lora(path, backbone, layers, architecture=SMALL):
    """The parameters of a copy of `layers`, after the LoRA at strength 0.5."""
    layers = copy.deepcopy(layers)
    for adapter in read_lora(path, backbone, layers, architecture):
        merge(adapter, layers, 0.5)
    return {name: parameter.detach() for name, parameter in parameters_of(layers).items()}


def transformer(backbone, **settings):
    import diffusers

    torch.manual_seed(0)
    if backbone == "wan":
        return diffusers.WanTransformer3DModel(**WAN, **settings)
    return diffusers.CogVideoXTransformer3DModel(**COGVIDEOX, time_embed_dim=8)


def layers_of(backbone, network):
    return {comfy_name(backbone, name): layer for name, layer in layers_with_parameters(network, "").items()}


@pytest.mark.parametrize("spelling", ["kohya", "kohya, single file", "comfyui", "diffusers", "processors"])
def test_an_sd15_lora_changes_unet_and_text_encoder_as_in_comfyui(host, tmp_path, spelling):
    import comfy.lora
    import comfy.utils

    model, clip, _ = host.call("MagicModelLoader", name="mini")
    layers = weighted_layers(model.model.diffusion_model, "diffusion_model")
    texts = weighted_layers(clip.cond_stage_model.clip_l.transformer.text_model, "text_model")
    ours = layers | {f"text_encoders.clip_l.transformer.{name}": layer for name, layer in texts.items()}
    in_diffusers = {
        f"diffusion_model.{name.removesuffix('.weight')}": theirs.removesuffix(".weight")
        for theirs, name in comfy.utils.unet_to_diffusers(model.model.model_config.unet_config).items()
    }
    spell = {
        "kohya": lambda name: flat("lora_unet_", in_diffusers[name]),
        "kohya, single file": lambda name: flat("lora_unet_", name.removeprefix("diffusion_model.")),
        "comfyui": lambda name: name,
        "diffusers": lambda name: "unet." + in_diffusers[name],
        "processors": lambda name: "unet." + in_diffusers[name].replace(".to_", ".processor.to_").removesuffix(".0"),
    }[spelling]
    only = {"diffusers": lambda name: ".to_" not in name, "processors": lambda name: ".to_" in name}.get(spelling, bool)
    shapes = {spell(name): layer.weight.shape for name, layer in layers.items() if only(name)}
    for name, layer in texts.items():
        shapes[flat("lora_te_", name) if "kohya" in spelling else f"text_encoder.{name}"] = layer.weight.shape
    suffixes = {"comfyui": PEFT, "diffusers": PEFT, "processors": ("_lora.down.weight", "_lora.up.weight")}
    tensors = random_lora(shapes, suffixes.get(spelling, KOHYA), alpha=3.0 if "kohya" in spelling else None)
    if spelling == "kohya":  # LoCon's convolution in three factors
        module, width = "lora_unet_down_blocks_0_resnets_0_conv1", card_of("mini").architecture.widths[0]
        tensors |= {f"{module}.lora_down.weight": torch.randn(2, width, 1, 1)}
        tensors |= {f"{module}.lora_mid.weight": torch.randn(2, 2, 3, 3)}

    keys = comfy.lora.model_lora_keys_clip(clip.cond_stage_model, comfy.lora.model_lora_keys_unet(model.model, {}))
    patches = comfy.lora.load_lora(tensors, keys)
    adapters = read_lora(save(tmp_path / "a.safetensors", tensors), "sd15", layers, card_of("mini").architecture)
    changes = {name: change for adapter in adapters for name, change in adapter.layers.items()}
    assert sorted(adapter.kind for adapter in adapters) == ["spatial", "text"]
    assert len(changes) == len(patches) == len(shapes)
    for name, change in changes.items():
        key, zeros = name.removeprefix("text_encoders.") + ".weight", torch.zeros(ours[name].weight.shape)
        theirs = comfy.lora.calculate_weight([(1.0, patches[key], 1.0, None, None)], zeros.clone(), key)
        torch.testing.assert_close(change.added_to(zeros), theirs)


@pytest.mark.slow
def test_kohyas_name_for_every_layer_of_the_full_size_unet_is_found():
    from diffusers.loaders.single_file_utils import convert_ldm_unet_checkpoint

    with torch.device("meta"):
        names = list(weighted_layers(UNet(Architecture()), "diffusion_model"))
        motion = list(weighted_layers(MotionNetwork(Architecture(), middle=True), "motion_module"))
    config = {"layers_per_block": 2, "class_embed_type": None, "addition_embed_type": None}
    keys = {f"model.{name}.{part}": name for name in names for part in ("weight", "bias")}
    converted = convert_ldm_unet_checkpoint(keys, config).items()
    spelt = {key.removesuffix(".weight"): name for key, name in converted if key.endswith(".weight")}
    assert len(spelt) == len(names) == 282
    for module, name in (spelt | {name.partition(".")[2]: name for name in names + motion}).items():
        assert lora_layer_name(flat("lora_unet_", module), "sd15", Architecture()) == name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backbone", "spelling"), [("wan", "authors"), ("wan", "musubi"), ("wan", "diffusers"), ("cogvideox", "diffusers")]
)
def test_a_transformers_lora_changes_it_as_in_diffusers(tmp_path, backbone, spelling):
    import diffusers
    from peft import LoraConfig, get_peft_model_state_dict

    network, path = transformer(backbone), tmp_path / "pytorch_lora_weights.safetensors"
    before = layers_of(backbone, copy.deepcopy(network))
    kind = diffusers.WanPipeline if backbone == "wan" else diffusers.CogVideoXPipeline
    linear = {name: layer for name, layer in network.named_modules() if isinstance(layer, torch.nn.Linear)}
    blocks = {comfy_name("wan", name): layer.weight.shape for name, layer in linear.items() if "blocks." in name}
    if spelling == "diffusers":  # every linear layer, with the alphas in the metadata
        settings = {"target_modules": list(linear), "init_lora_weights": False, "alpha_pattern": {"to_q": 1}}
        config, trained = LoraConfig(r=2, lora_alpha=6, **settings), copy.deepcopy(network)
        trained.add_adapter(config)
        state = get_peft_model_state_dict(trained)
        kind.save_lora_weights(tmp_path, state, transformer_lora_adapter_metadata=config.to_dict())
    elif spelling == "musubi":
        shapes = {flat("lora_unet_", name.partition(".")[2]): shape for name, shape in blocks.items()}
        save(path, random_lora(shapes, alpha=3.0))
    else:
        save(path, random_lora(blocks, PEFT))
    pipeline = kind(tokenizer=None, text_encoder=None, vae=None, transformer=network, scheduler=None)
    pipeline.load_lora_weights(tmp_path, weight_name=path.name)
    pipeline.fuse_lora(lora_scale=0.5)
    pipeline.unload_lora_weights()
    ours, unchanged = with_lora(path, backbone, before), parameters_of(before)
    torch.testing.assert_close(ours, parameters_of(layers_of(backbone, network)))
    assert sum(not ours[name].equal(unchanged[name]) for name in ours) >= len(blocks)


@pytest.mark.slow
def test_wans_names_are_its_authors_for_every_parameter():
    from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

    network = transformer("wan", image_dim=8, added_kv_proj_dim=32)
    names = {comfy_name("wan", name).partition(".")[2]: name for name in network.state_dict()}
    assert convert_wan_transformer_to_diffusers(dict(names)) == {name: name for name in names.values()}
    assert {f"diffusion_model.{name}" for name in names} == parameters_of(layers_of("wan", network)).keys()
    for name in layers_of("wan", network):
        own = name.partition(".")[2]
        assert comfy_name("wan", own) == lora_layer_name(flat("lora_unet_", own), "wan", SMALL) == name


@pytest.mark.slow
def test_a_distilled_wan_lora_also_changes_norms_biases_and_modulation(tmp_path, caplog):
    layers = layers_of("wan", transformer("wan"))
    before, root = parameters_of(layers), "diffusion_model."
    changed = {
        "blocks.0.norm3.diff": "blocks.0.norm3.weight",
        "blocks.0.norm3.diff_b": "blocks.0.norm3.bias",
        "blocks.0.self_attn.q.diff_b": "blocks.0.self_attn.q.bias",
        "blocks.0.self_attn.norm_q.diff": "blocks.0.self_attn.norm_q.weight",
        "blocks.0.diff_m": "blocks.0.modulation",
        "head.diff_m": "head.modulation",
        "head.head.diff": "head.head.weight",
        "patch_embedding.diff": "patch_embedding.weight",
        "time_projection.1.diff_b": "time_projection.1.bias",
    }
    tensors = {root + key: torch.full_like(before[root + name], 2).half() for key, name in changed.items()}
    tensors |= random_lora({f"{root}blocks.0.{layer}": (32, 32) for layer in ("self_attn.q", "cross_attn.k_img")})
    path = save(tmp_path / "lightx2v_I2V_14B_480p_cfg_step_distill_rank2_bf16.safetensors", tensors)
    expected = {name: each + (name.removeprefix(root) in changed.values()) for name, each in before.items()}
    down, up = (tensors[f"{root}blocks.0.self_attn.q{suffix}"] for suffix in KOHYA)
    expected[f"{root}blocks.0.self_attn.q.weight"] += 0.5 * up @ down
    torch.testing.assert_close(with_lora(path, "wan", layers), expected)
    assert "reads a picture, which this model lacks. Those 1 of" in caplog.text
    facts = summarise(path)
    assert (facts["kind"], facts["layers"], facts["expert"], facts["sampling"]["steps"]) == ("lora", 2, "both", 4)


@pytest.mark.parametrize("middle", [True, False], ids=["v2", "v3"])
@pytest.mark.parametrize("in_diffusers", [False, True])
def test_a_camera_lora_changes_the_motion_module_and_is_not_adapter_t(tmp_path, caplog, middle, in_diffusers):
    key = "unet.{}.motion_modules.0.transformer_blocks.0.attn2.processor.to_out_lora" if in_diffusers else CAMERA
    shapes = {key.format(block): (32, 32) for block in ("down_blocks.0", "mid_block")}
    path = save(tmp_path / "v2_lora_ZoomIn.ckpt", tensors := random_lora(shapes, (".down.weight", ".up.weight")))
    layers = weighted_layers(MotionNetwork(SMALL, middle), "motion_module")
    [adapter] = read_lora(path, "sd15", layers, SMALL)
    assert adapter.kind == "spatial" and len(adapter.layers) == 1 + middle
    assert ("middle block of AnimateDiff v2" in caplog.text) != middle
    name = "motion_module." + CAMERA.format("down_blocks.0").replace("processor.to_out_lora", "to_out.0.weight")
    down, up, *_ = tensors.values()
    torch.testing.assert_close(with_lora(path, "sd15", layers)[name], parameters_of(layers)[name] + 0.5 * up @ down)
    with pytest.raises(MagicTimeError, match=r"camera move.*--lora"):
        read_adapter(path, "temporal")


def test_a_known_or_configured_scale_holds_for_a_lora_too(tmp_path):
    peft = swift_tensors("blocks.0.attn1.to_q", key="base_model.model.{}.lora_{}.weight")
    for path, backbone, scale in [
        (save(tmp_path / "magic_adapter_s.ckpt", spatial_tensors()), "sd15", 4),
        (save(tmp_path / "style.ckpt", spatial_tensors()), "sd15", 1),
        (swift_folder(tmp_path / "peft", peft, "adapter_model.safetensors"), "wan", 0.5),
    ]:
        [adapter] = read_lora(path, backbone, [])
        assert [change.scale for change in adapter.layers.values()] == [scale]


def kohya(module):
    return factors(module + KOHYA[0], module + KOHYA[1])


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"lora_unet_conv_in.hada_w1_a": torch.ones(1)}, "LoHa"),
        ({"lora_unet_conv_in.lokr_w1": torch.ones(1)}, "LoKr"),
        ({"lora_unet_conv_in.dora_scale": torch.ones(1)}, "DoRA"),
        ({"lora_unet_conv_in.gate": torch.ones(1)}, r"matches no part .*conv_in\.gate"),
        ({"lora_unet_conv_out.alpha": torch.ones(1)}, "lacks one of its two factors"),
        ({"lora_unet_conv_in.alpha": torch.ones(2)}, "one alpha"),
        ({"lora_unet_conv_in.lora_mid.weight": torch.ones(3, 3, 3, 3)}, "do not fit each other"),
        (kohya("lora_unet_down_blocks_7_resnets_0_conv1"), "down_blocks_7.*does not have"),
        (kohya("lora_unet_input_blocks_0_0"), "one layer under two names"),
        (kohya("lora_te2_text_model_encoder_layers_0_mlp_fc1"), "SDXL"),
        (kohya("lora_unet_input_blocks_4_1_transformer_blocks_1_attn1_to_q"), "SDXL"),
    ],
)
def test_no_key_is_passed_over(tmp_path, extra, message):
    with pytest.raises(MagicTimeError, match=message):
        read_lora(save(tmp_path / "a.safetensors", kohya("lora_unet_conv_in") | extra), "sd15", [])


def test_a_file_for_another_model_or_another_input_is_named(tmp_path):
    with pytest.raises(MagicTimeError, match=r"for Wan, but this model is SD1\.5"):
        read_lora(save(tmp_path / "a.safetensors", kohya("lora_unet_blocks_0_self_attn_q")), "sd15", [])
    for path in own_adapters("mini")["spatial"], swift_folder(tmp_path / "t"):
        with pytest.raises(MagicTimeError, match="belongs in --adapters"):
            read_lora(path, "sd15", [])
    for config in "[", json.dumps({"unet.r": 4, "unet.lora_alpha": "many"}):
        save_file(kohya("unet.conv_in"), tmp_path / "b.safetensors", {"lora_adapter_metadata": config})
        with pytest.raises(MagicTimeError, match=r"b\.safetensors .*configuration"):
            read_lora(tmp_path / "b.safetensors", "sd15", [])


@pytest.mark.parametrize(
    ("name", "settings", "expert"),
    [
        ("animatediff_lightning_8step_comfyui", ("euler", 8, 1, None), None),
        ("AnimateLCM_sd15_t2v_lora", ("lcm", 6, 2, None), None),
        ("lcm-lora-sdv1-5/pytorch_lora_weights", ("lcm", 4, 1, None), None),
        ("models--a--lcm-lora-sdv1-5/snapshots/0f/pytorch_lora_weights", ("lcm", 4, 1, None), None),
        ("wan2.2_t2v_lightx2v_4steps_lora_v1.1_high_noise", ("euler", 4, 1, 5), "high"),
        ("Wan2.2-Lightning_I2V-A14B-4steps-lora_LOW_fp16", ("euler", 4, 1, 5), "low"),
        ("Wan2.2-T2V-A14B-4steps-lora-rank64-Seko-V1/low_noise_model", ("euler", 4, 1, 5), "low"),
        ("wan_melting_2000steps_HighNoise (1)", None, "high"),
        ("wan_lightning_storm", None, None),
        ("wan_melting_50steps-low-e20", None, "low"),
        ("lcm/low_poly", None, None),
        ("high_contrast_v2", None, None),
        ("slow", None, None),
    ],
)
def test_a_name_gives_the_sampling_and_the_expert(tmp_path, name, settings, expert):
    path = save(tmp_path / f"{name}.safetensors", {"a": torch.ones(1)})
    found = few_step_sampling([path])
    assert (found and (found.solver, found.steps, found.cfg, found.shift)) == settings
    assert expert_of(path) == expert


def test_a_renamed_file_is_known_by_its_metadata(tmp_path):
    save_file({"a": torch.ones(1)}, tmp_path / "fast.safetensors", {"modelspec.title": "LCM LoRA, high noise"})
    paths = [save(tmp_path / "style.safetensors", {"a": torch.ones(1)}), tmp_path / "fast.safetensors"]
    assert few_step_sampling(paths).solver == "lcm" and expert_of(paths[1]) == "high"
