"""MagicAdapter Loader: strengths, files, and the mistakes that it must catch."""

import os
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from magictime_core.diffusion.schedules import Discrete
from magictime_core.errors import MagicTimeError
from magictime_core.weights.adapter import Adapter, LoRA
from magictime_core.weights.adapter_files import read_adapter, write_adapter
from magictime_core.weights.bases import describe_base
from magictime_core.weights.kinds import ADAPTER_KINDS
from magictime_core.weights.models import locate
from tests.harness.workflows import NO_FILES, error

LAYER = "diffusion_model.input_blocks.1.1.transformer_blocks.0.attn1.to_out.0"


@pytest.fixture(scope="module")
def files():
    return locate("mini")


@pytest.fixture
def folder(host):
    return host.models / "magictime"


def result(mini, **inputs):
    model, clip = mini.adapted(**inputs)
    positive, negative = mini.encode(clip=clip, tags="on")
    return mini.latents(model, positive=positive, negative=negative)


def empty_model(name, **config):
    """A full-size model of the host's, without its network."""
    import comfy.supported_models
    from comfy.model_patcher import ModelPatcher

    kind = getattr(comfy.supported_models, name)
    model = kind(kind.unet_config | config | {"disable_unet_model_creation": True}).get_model({})
    return ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))


@pytest.mark.parametrize("kind", ADAPTER_KINDS)
def test_each_adapter_has_its_own_strength(mini, kind):
    full, half, off = (result(mini, **{f"{kind}_strength": strength}) for strength in (1.0, 0.5, 0.0))
    assert error(half, full) > 1e-4 and error(half, off) > 1e-4
    assert torch.equal(off, result(mini, **{f"{kind}_adapter": "none"}))


def test_a_new_strength_reads_no_file_and_reloads_only_its_own_model(mini, monkeypatch):
    def patch_ids(**inputs):
        model, clip = mini.adapted(**inputs)
        return [each.patches_uuid for each in (model, *model.get_additional_models(), clip.patcher)]

    before = patch_ids()
    monkeypatch.delattr("magictime_core.weights.container.WeightFile.read")
    for place, kind in enumerate(ADAPTER_KINDS):
        changed = [new != old for new, old in zip(patch_ids(**{f"{kind}_strength": 0.7}), before)]
        assert changed == [index == place for index in range(3)]


def test_the_schedule_is_set_by_its_numbers(mini):
    from magictime_core.comfyui.schedule import objective_of, set_schedule

    assert torch.equal(
        mini.model.get_model_object("model_sampling").sigmas, torch.tensor(Discrete("v_prediction").all_sigmas)
    )
    stock = empty_model("SD15", in_channels=4)
    assert stock.get_model_object("model_sampling").sigma_max == pytest.approx(14.615, abs=1e-3)
    set_schedule(stock, objective_of(stock))
    assert stock.get_model_object("model_sampling").sigma_max == pytest.approx(25.146, abs=1e-3)


def test_files_are_offered_and_loaded_from_both_folders(host, mini, files, folder):
    from magictime_core.comfyui.folders import choices

    (folder / "jardín 2").mkdir()
    (host.models / "animatediff_models").mkdir(exist_ok=True)
    shutil.copy(files.adapters["temporal"], folder / "jardín 2/t.safetensors")
    shutil.copy(files.motion_module, host.models / "animatediff_models/mm.safetensors")
    (folder / "notes.txt").touch()
    assert {"release", "mini", "none", "jardín 2/t.safetensors", "mm.safetensors"} <= set(choices("motion_module"))
    assert not {"notes.txt", "mm.safetensors"} & set(choices("temporal"))
    chosen = {"motion_module": "mm.safetensors", "temporal_adapter": "jardín 2/t.safetensors"}
    assert torch.equal(result(mini, **chosen), result(mini))


def test_a_name_cannot_leave_the_models_folder(host, mini, files):
    shutil.copy(files.adapters["text"], host.models / "outside.safetensors")
    for name in "../outside.safetensors", str(host.models / "outside.safetensors"):
        with pytest.raises(MagicTimeError, match=r"There is no .* in models/magictime"):
            mini.adapted(text_adapter=name)


def test_an_adapter_is_merged_with_its_scale_and_bias(mini, folder):
    import comfy.model_management

    layer = mini.base.model.get_submodule(LAYER)

    def merged(model):
        with torch.inference_mode():
            comfy.model_management.load_models_gpu([model])
        return layer.weight.clone(), layer.bias.clone()

    weight, bias = merged(mini.base)
    change = LoRA(torch.randn(3, len(bias)), torch.randn(len(bias), 3), 0.25, torch.randn(len(bias)))
    write_adapter(folder / "biased.safetensors", Adapter("spatial", {LAYER: change}))
    model, _ = mini.adapted(**NO_FILES | {"spatial_adapter": "biased.safetensors"}, spatial_strength=0.5)
    torch.testing.assert_close(merged(model), (change.added_to(weight, 0.5), bias + 0.5 * change.bias))


def test_a_replaced_file_is_read_again(mini, files, folder):
    path, adapter = folder / "retrained.safetensors", read_adapter(files.adapters["spatial"], "spatial")
    write_adapter(path, adapter)
    assert torch.equal(result(mini, spatial_adapter=path.name), result(mini))
    doubled = {name: replace(change, scale=2 * change.scale) for name, change in adapter.layers.items()}
    write_adapter(path, replace(adapter, layers=doubled))
    os.utime(path, (1, 1))
    assert error(result(mini, spatial_adapter=path.name), result(mini, spatial_strength=2.0)) < 1e-5


def test_an_unknown_scale_is_asked_for(mini, files, folder):
    width = files.card.architecture.widths[0]
    stem = "down_blocks.0.attentions.0.transformer_blocks.0.attn1.processor.to_v_lora"
    factors = {f"{stem}.down.weight": 0.1 * torch.eye(width), f"{stem}.up.weight": torch.eye(width)}
    save_file(factors, folder / "someones.safetensors")
    chosen = {"spatial_adapter": "someones.safetensors"}
    with pytest.raises(MagicTimeError, match="Set spatial_scale"):
        mini.adapted(**chosen)
    answered = result(mini, **chosen, spatial_scale=4.0)
    assert error(answered, result(mini, **chosen, spatial_scale=1.0, spatial_strength=4.0)) < 1e-5
    assert error(answered, result(mini, **chosen, spatial_scale=1.0)) > 1e-4


def test_adapter_t_is_never_applied_twice(mini, files, folder):
    metadata = {"format": "magictime", "format_version": "1", "kind": "motion_module", "objective": "velocity"}
    save_file(load_file(files.motion_module), folder / "unknown.safetensors", metadata)
    chosen = {"motion_module": "unknown.safetensors"}
    with pytest.raises(MagicTimeError, match="motion_has_temporal"):
        mini.adapted(**chosen)
    with pytest.raises(MagicTimeError, match="must not be applied twice"):
        mini.adapted(**chosen, motion_has_temporal="yes")
    assert torch.equal(result(mini, **chosen, motion_has_temporal="no"), result(mini))
    assert torch.equal(result(mini, **chosen, temporal_adapter="none"), result(mini, temporal_adapter="none"))
    with pytest.raises(MagicTimeError, match="must not be applied twice"):
        mini.adapted(mini.model, mini.clip, **NO_FILES | {"temporal_adapter": "mini"})


def test_loaders_can_be_chained(mini):
    first, clip = mini.adapted(temporal_adapter="none")
    without = mini.latents(first)
    second, _ = mini.adapted(first, clip, **NO_FILES | {"temporal_adapter": "mini"})
    assert torch.equal(mini.latents(second), mini.latents())
    assert torch.equal(mini.latents(first), without)
    with pytest.raises(MagicTimeError, match="already has temporal layers"):
        mini.adapted(first, clip)


def second_loader(host, mini, **files):
    return host.call("MagicAdapterLoader", model=mini.model, clip=mini.clip, **files)[0]


def test_a_second_change_stacks_with_default_inputs(host, mini, files, folder):
    own = read_adapter(files.adapters["temporal"], "temporal")
    halved = {name: replace(change, scale=change.scale / 2) for name, change in own.layers.items()}
    write_adapter(folder / "second.safetensors", replace(own, layers=halved))
    stacked = mini.latents(second_loader(host, mini, temporal_adapter="second.safetensors"))
    assert error(stacked, result(mini, temporal_strength=1.5)) < 1e-4
    assert torch.equal(mini.latents(second_loader(host, mini)), mini.latents())
    shutil.copy(files.adapters["spatial"], folder / "renamed.safetensors")
    with pytest.raises(MagicTimeError, match="must not be applied twice"):
        second_loader(host, mini, spatial_adapter="renamed.safetensors")


def test_an_adapter_that_was_trained_on_from_the_models_own_does_not_repeat_it(host, mini, files, folder):
    own = read_adapter(files.adapters["temporal"], "temporal")
    more = {name: replace(change, scale=1.25 * change.scale) for name, change in own.layers.items()}
    write_adapter(folder / "more.safetensors", replace(own, layers=more, base=describe_base("mini", start_from="mini")))
    stacked = mini.latents(second_loader(host, mini, temporal_adapter="more.safetensors"))
    assert error(stacked, result(mini, temporal_strength=1.25)) < 1e-4


@pytest.mark.parametrize(("base", "others"), [("none", "none"), ("keep", "mini")])
def test_auto_adds_the_models_adapters_only_beside_those_trained_with_them(mini, files, folder, base, others):
    own = read_adapter(files.adapters["temporal"], "temporal")
    write_adapter(
        folder / f"{base}.safetensors", replace(own, base=describe_base("mini", start_from="mini") | {"adapters": base})
    )
    found = result(mini, **dict.fromkeys(NO_FILES, "auto") | {"temporal_adapter": f"{base}.safetensors"})
    assert torch.equal(found, result(mini, spatial_adapter=others, text_adapter=others))


def test_a_camera_lora_goes_beside_t(host, mini, files):
    block = "down_blocks.0.motion_modules.0.temporal_transformer.transformer_blocks.0.attention_blocks.0"
    eye, lora = torch.eye(files.card.architecture.widths[0]), f"{block}.processor.to_v_lora"
    (host.models / "animatediff_motion_lora").mkdir(exist_ok=True)
    factors = {f"{lora}.down.weight": eye / 4, f"{lora}.up.weight": eye}
    torch.save(factors, host.models / "animatediff_motion_lora/pan.ckpt")
    model = second_loader(host, mini, temporal_adapter="pan.ckpt", temporal_strength=0.5)
    before, after = (each.get_additional_models()[0].patches for each in (mini.model, model))
    assert [name for name in after if len(after[name]) > len(before.get(name, []))] == [f"{block}.to_v.weight"]
    assert error(mini.latents(model), mini.latents()) > 1e-3


def test_adapter_t_needs_a_motion_module(mini):
    with pytest.raises(MagicTimeError, match="motion_module cannot be none"):
        mini.adapted(motion_module="none")


def test_a_wrong_or_truncated_file_is_named(mini, files, folder):
    shutil.copy(files.adapters["spatial"], folder / "s.safetensors")
    (folder / "cut.safetensors").write_bytes(files.motion_module.read_bytes()[:-100])
    with pytest.raises(MagicTimeError, match=r"s\.safetensors is a spatial adapter.*Loader, as the spatial adapter"):
        mini.adapted(temporal_adapter="s.safetensors")
    with pytest.raises(MagicTimeError, match=r"cut\.safetensors is truncated"):
        mini.adapted(motion_module="cut.safetensors")


@pytest.mark.parametrize("slot", NO_FILES)
def test_mini_and_the_release_do_not_mix(mini, slot):
    with pytest.raises(MagicTimeError, match=f"{slot} is release, but this model is mini"):
        mini.adapted(**{slot: "release"})
    with pytest.raises(MagicTimeError, match=f"{slot} is mini, but this model is full-size"):
        mini.adapted(empty_model("SD15", in_channels=4), **NO_FILES | {slot: "mini"})


def test_files_for_another_size_or_backbone_are_refused_by_name(mini, files, folder):
    from magictime_core.comfyui.loader import load_motion
    from magictime_core.weights.card import Architecture

    with pytest.raises(MagicTimeError, match="another size"):
        load_motion(files.motion_module, Architecture(), torch.float32, torch.device("cpu"))
    adapter = Adapter("spatial", {LAYER: LoRA(torch.ones(1, 320), torch.ones(320, 1))})
    write_adapter(folder / "large.safetensors", adapter)
    write_adapter(folder / "wan.safetensors", replace(adapter, backbone="wan"))
    with pytest.raises(MagicTimeError, match=r"large\.safetensors was made for a model of another size"):
        mini.adapted(spatial_adapter="large.safetensors")
    with pytest.raises(MagicTimeError, match=r"wan\.safetensors was trained on wan, but this model is sd15"):
        mini.adapted(spatial_adapter="wan.safetensors")


def test_other_families_are_refused(mini):
    with pytest.raises(MagicTimeError, match="This model is SDXL"):
        mini.adapted(empty_model("SDXL", in_channels=4))


@pytest.mark.parametrize(
    ("slot", "message"),
    [("motion_module", "Set motion_module to none"), ("text_adapter", "trained on sd15, but this model is wan")],
)
def test_the_release_is_refused_for_wan_before_any_download(mini, slot, message):
    with pytest.raises(MagicTimeError, match=message):
        mini.adapted(empty_model("WAN21_T2V", dim=64), **NO_FILES | {slot: "release"})
