import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from magictime_core.backbones.sd15.unet import UNet
from magictime_core.errors import MagicTimeError
from magictime_core.util.ownership import is_sealed
from magictime_core.weights.adapter import Adapter, LoRA, weighted_layers
from magictime_core.weights.adapter_files import read_adapter, write_adapter
from magictime_core.weights.bases import base_of
from magictime_core.weights.card import Architecture
from magictime_core.weights.container import open_weights, write_weights
from magictime_core.weights.names import layer_name
from magictime_core.weights.provenance import stated_scales
from magictime_core.weights.recognise import find_adapters
from tests.weights.samples import MOTION_LAYER, SMALL, TEXT_LAYER, save, spatial_tensors, swift_folder, swift_tensors

FIXTURES = Path(__file__).parents[1] / "fixtures/formats"


def scales(adapter):
    return [change.scale for change in adapter.layers.values()]


def own_adapter(kind="spatial"):
    generator = torch.Generator().manual_seed(0)
    down, up, kernel, bias = (torch.randn(size, generator=generator) for size in [(3, 8), (8, 3), (3, 8, 3, 3), (8,)])
    layers = {
        "diffusion_model.linear": LoRA(down, up, 0.25, bias),
        "diffusion_model.convolution": LoRA(kernel, up[..., None, None], 4.0),
    }
    return Adapter(kind, layers, "wan", "metamorphic, time-lapse", {"model": "Blüte 花"})


@pytest.mark.parametrize(
    ("name", "scale"), [("magic_adapter_s.ckpt", 4), ("Magic_Adapter_S (1).CKPT", 4), ("v3_sd15_adapter.ckpt", 1)]
)
def test_a_known_name_settles_the_scale(tmp_path, name, scale):
    down, up = spatial_tensors().values()
    adapter = read_adapter(save(tmp_path / name, spatial_tensors()), "spatial")
    change = adapter.layers["diffusion_model.input_blocks.1.1.transformer_blocks.0.attn1.to_out.0"]
    torch.testing.assert_close(change.added_to(torch.zeros(32, 32)), scale * up @ down)


@pytest.mark.parametrize("name", ["mine.ckpt", "magic_adapter_s.safetensors"])
def test_any_other_name_needs_the_users_answer(tmp_path, name):
    path = save(tmp_path / name, spatial_tensors())
    with pytest.raises(MagicTimeError, match="Set --spatial-scale"):
        read_adapter(path, "spatial")
    with pytest.raises(MagicTimeError, match="positive"):
        read_adapter(path, "spatial", scale=float("nan"))
    assert scales(read_adapter(path, "spatial", scale=2)) == [2]


def test_an_answer_may_repeat_a_known_scale_but_not_contradict_it(tmp_path):
    assert scales(read_adapter(swift_folder(tmp_path), "temporal", scale=0.5)) == [0.5]
    with pytest.raises(MagicTimeError, match="change its strength"):
        read_adapter(tmp_path, "temporal", scale=1)


def test_the_real_text_adapters_layout_changes_attention_alone(tmp_path):
    """Its configuration gives `.*self_attn.*`, rank 32 and alpha 1."""
    parts = "q_proj", "k_proj", "v_proj", "out_proj"
    modules = [f"text_model.encoder.layers.{layer}.self_attn.{part}" for layer in range(12) for part in parts]
    tensors = {key: tensor for module in modules for key, tensor in swift_tensors(module, 32).items()}
    adapter = read_adapter(swift_folder(tmp_path, tensors, r=32, lora_alpha=1, target_modules=".*self_attn.*"), "text")
    assert len(tensors) == 96 and scales(adapter) == [1 / 32] * 48
    assert list(adapter.layers) == [f"text_encoders.clip_l.transformer.{module}" for module in modules]


def test_a_lone_bin_does_not_borrow_a_neighbours_configuration(tmp_path):
    lone = save(swift_folder(tmp_path) / "default/other.bin", swift_tensors())
    with pytest.raises(MagicTimeError, match="Set --temporal-scale"):
        read_adapter(lone, "temporal")


@pytest.mark.parametrize("name", ["default/adapter_model.bin", "adapter_model.safetensors"])
@pytest.mark.parametrize(
    "key",
    [
        "{}.lora_{}.default.weight",
        "base_model.model.{}.lora_{}.weight",
        "{}.loramodule_default.lora_{}",
        "{}.loramodule_default.lora_{}.default.weight",
    ],
)
def test_every_ms_swift_variant_reads_alike(tmp_path, name, key):
    swift_folder(tmp_path, swift_tensors(TEXT_LAYER, key=key), name)
    down, up = swift_tensors().values()
    for path in tmp_path, tmp_path / name:
        change = read_adapter(path, "text").layers[f"text_encoders.clip_l.transformer.{TEXT_LAYER}"]
        assert change.scale == 0.5 and change.down.equal(down) and change.up.equal(up)


@pytest.mark.slow
@pytest.mark.parametrize("rslora", [False, True])
def test_linear_and_convolution_layers_merge_as_in_peft(tmp_path, rslora):
    from diffusers import MotionAdapter, UNet2DConditionModel, UNetMotionModel
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"] * 2, "up_block_types": ["CrossAttnUpBlock2D"] * 2}
    sizes = {"block_out_channels": (32, 32), "layers_per_block": 1}
    motion = MotionAdapter((32, 32), motion_layers_per_block=1)
    unet = UNetMotionModel.from_unet2d(UNet2DConditionModel(**sizes, **blocks, cross_attention_dim=32), motion)
    patterns = {"rank_pattern": {"conv1": 2}, "alpha_pattern": {"attn2.to_q": 7}}
    targets = ["conv1", "proj_in", "to_q"]
    config = LoraConfig(
        r=4, lora_alpha=3, target_modules=targets, init_lora_weights=False, use_rslora=rslora, **patterns
    )
    get_peft_model(unet, config).save_pretrained(tmp_path, save_embedding_layers=False)
    architecture = replace(SMALL, attention_levels=2)
    changes = read_adapter(tmp_path, "temporal", architecture).layers
    adapted = {name: layer for name, layer in unet.named_modules() if hasattr(layer, "lora_A")}
    assert len(changes) == len(adapted) > 30
    for name, layer in adapted.items():
        ours = changes[layer_name(name, architecture)].added_to(torch.zeros_like(layer.weight))
        torch.testing.assert_close(ours, layer.get_delta_weight("default"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes", [Architecture(), SMALL, Architecture((32, 64, 96), 3, 3), Architecture((32, 64), 2, 1)]
)
def test_every_layer_name_maps_as_diffusers_converts_it(sizes):
    from diffusers.loaders.single_file_utils import convert_ldm_unet_checkpoint

    with torch.device("meta"):
        unet = UNet(sizes)
    names = {f"model.diffusion_model.{key}": f"diffusion_model.{key}" for key in unet.state_dict()}
    config = {"layers_per_block": sizes.blocks_per_level, "class_embed_type": None, "addition_embed_type": None}
    converted = {ours: theirs for theirs, ours in convert_ldm_unet_checkpoint(names, config).items()}
    for name in weighted_layers(unet, "diffusion_model"):
        assert layer_name(converted[f"{name}.weight"].removesuffix(".weight"), sizes) == name


def test_a_block_that_the_model_lacks_is_not_mapped_onto_another(tmp_path):
    swift_folder(tmp_path, swift_tensors() | swift_tensors("down_blocks.0.resnets.1.conv1"))
    with pytest.raises(MagicTimeError, match=r"resnets\.1\.conv1, which this model does not have"):
        read_adapter(tmp_path, "temporal", SMALL)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({f"{MOTION_LAYER}.lora_magnitude_vector": torch.ones(32)}, "DoRA"),
        ({f"{MOTION_LAYER}.lora_gate": torch.ones(32)}, "matches no part"),
        ({f"{MOTION_LAYER}.lora_A.weight": torch.ones(4, 32)}, "matches no part"),
        ({"conv_in.lora_A.default.weight": torch.ones(4, 32)}, "lacks one of its two factors"),
        ({f"{MOTION_LAYER}.lora_B.default.weight": torch.ones(32, 5)}, "do not fit each other"),
        ({f"{MOTION_LAYER}.lora_B.default.weight": torch.full((32, 4), torch.nan)}, "not finite"),
        (swift_tensors(rank=8), "another adapter's"),
    ],
)
def test_faulty_tensors_are_named(tmp_path, change, message):
    with pytest.raises(MagicTimeError, match=message):
        read_adapter(swift_folder(tmp_path, swift_tensors() | change), "temporal")


JSON = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("(*[.proj_in", max_size=7), inner, max_size=2),
    max_leaves=4,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=80)
@given(st.sampled_from(["r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", None]), JSON)
def test_any_configuration_gives_a_positive_scale_or_a_message(tmp_path_factory, setting, value):
    folder = swift_folder(tmp_path_factory.getbasetemp() / "fuzzed-configuration")
    config = {"r": 4, "lora_alpha": 2, setting: value} if setting else value
    (folder / "default/adapter_config.json").write_text(json.dumps(config))
    try:
        assert scales(read_adapter(folder, "temporal"))[0] > 0
    except MagicTimeError as error:
        assert "adapter_config.json" in str(error)


@pytest.mark.parametrize("stored", [False, True], ids=["written now", "version 1"])
def test_our_own_format_reads_back(tmp_path, stored):
    adapter, path = own_adapter(), tmp_path / "a b" / "花.safetensors"
    write_adapter(path, adapter)
    read = read_adapter(FIXTURES / "adapter-1.safetensors" if stored else path, "spatial")
    assert (read.backbone, read.tags, read.base) == (adapter.backbone, adapter.tags, adapter.base)
    assert read.layers.keys() == adapter.layers.keys() and is_sealed(path)
    for name, change in adapter.layers.items():
        torch.testing.assert_close(vars(read.layers[name]), vars(change))


def test_comfyui_reads_our_format_at_the_trained_strength(host, tmp_path):
    import comfy.lora

    adapter = own_adapter()
    write_adapter(tmp_path / "a.safetensors", adapter)
    keys = {name: f"{name}.weight" for name in adapter.layers}
    patches = comfy.lora.load_lora(load_file(tmp_path / "a.safetensors"), keys)

    def patched(key, shape):
        return comfy.lora.calculate_weight([(1.0, patches[key], 1.0, None, None)], torch.zeros(shape), key)

    for (name, change), shape in zip(adapter.layers.items(), [(8, 8), (8, 8, 3, 3)]):
        torch.testing.assert_close(patched(keys[name], shape), change.added_to(torch.zeros(shape)))
    assert patched("diffusion_model.linear.bias", 8).equal(adapter.layers["diffusion_model.linear"].bias)


def test_a_diverged_adapter_does_not_replace_a_good_one(tmp_path):
    path = tmp_path / "a.safetensors"
    write_adapter(path, own_adapter())
    before = path.read_bytes()
    with pytest.raises(MagicTimeError, match="not finite"):
        write_adapter(path, Adapter("text", {"a": LoRA(torch.ones(1, 2), torch.full((2, 1), torch.inf))}))
    assert path.read_bytes() == before


def test_adapters_are_found_by_content_among_other_things(tmp_path):
    write_adapter(tmp_path / "text_adapter.safetensors", own_adapter("temporal"))
    write_adapter(tmp_path / ".partial-0.safetensors", own_adapter("temporal"))
    write_adapter(tmp_path / "checkpoints/temporal_adapter.safetensors", own_adapter("temporal"))
    save(tmp_path / "state.bin", {"optimizer": {}, "path": Path("refused by the unpickler")})
    save(tmp_path / "cache.safetensors", {"latents": torch.ones(1)})
    expected = {
        "spatial": save(tmp_path / "magic_adapter_s/magic_adapter_s.ckpt", spatial_tensors()),
        "temporal": tmp_path / "text_adapter.safetensors",
        "text": swift_folder(tmp_path / "t", swift_tensors(TEXT_LAYER)) / "default/adapter_model.bin",
    }
    assert find_adapters(tmp_path) == expected


def test_a_second_or_damaged_adapter_in_a_folder_is_not_passed_over(tmp_path):
    for name in "ab":
        write_adapter(tmp_path / f"{name}.safetensors", own_adapter())
    with pytest.raises(MagicTimeError, match="each a spatial adapter"):
        find_adapters(tmp_path)
    (tmp_path / "b.safetensors").write_bytes((tmp_path / "a.safetensors").read_bytes()[:-1])
    with pytest.raises(MagicTimeError, match="truncated"):
        find_adapters(tmp_path)


def test_layer_patterns_are_names_and_never_run(tmp_path):
    config, modules = tmp_path / "adapter_config.json", dict.fromkeys(["a.to_q", "b.a.to_q", "b.not_to_q"], 1)
    config.write_text(json.dumps({"r": 1, "lora_alpha": 1, "alpha_pattern": {r"^a\.to_q": 2, "to_q": 3, "a.to_q": 4}}))
    assert list(stated_scales(config.with_name("adapter_model.bin"), modules).values()) == [2, 3, 1]
    config.write_text(json.dumps({"r": 1, "lora_alpha": 1, "alpha_pattern": {"(.*)*x": 2}}))
    with pytest.raises(MagicTimeError, match="must list layers by name"):
        stated_scales(config.with_name("adapter_model.bin"), modules)


@pytest.mark.parametrize("damaged", ["{", "[]", "null"])
def test_the_base_under_adapters_is_read_or_its_damage_named(tmp_path, damaged):
    path = tmp_path / "mine.safetensors"
    write_adapter(path, replace(own_adapter(), base={"model": "mini"}))
    assert base_of(path) == {"model": "mini"} and base_of(save(tmp_path / "theirs.ckpt", spatial_tensors())) == {}
    write_weights(tmp_path / "bad.safetensors", load_file(path), open_weights(path).metadata | {"base": damaged})
    with pytest.raises(MagicTimeError, match=r"bad\.safetensors is damaged"):
        base_of(tmp_path / "bad.safetensors")
