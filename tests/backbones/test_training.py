"""The three stages on each transformer, through the shared trainer and back into `magictime generate`."""

import shutil

import numpy as np
import pytest
import torch

from magictime_core import Pipeline
from magictime_core.video.clips import Clip
from magictime_core.video.read import read_frames
from magictime_core.weights.adapter_files import read_adapter
from magictime_core.weights.kinds import ADAPTER_KINDS
from magictime_core.weights.recognise import find_adapters
from tests.training.fixtures import config_file, weights_in
from tests.training.test_processes import assert_near, on_two_processes
from training import dry_run, loop, network
from training.config import load_config
from training.recipe import train

pytestmark = pytest.mark.slow

MODELS = ["open-sora-plan", "cogvideox-5b", "wan2.1-1.3b", "wan2.2-i2v-a14b"]


@pytest.fixture(autouse=True)
def beside_the_models(tmp_path_factory, monkeypatch):
    """Adapters give their model by name, and it is looked for in the working folder."""
    monkeypatch.chdir(tmp_path_factory.getbasetemp())


def frozen_weights(backbone):
    loaded = [part for part in vars(backbone).values() if isinstance(part, torch.nn.Module)]
    return [weight for part in loaded for weight in part.parameters()]


@pytest.mark.parametrize("model", MODELS)
def test_each_stage_learns_on_all_of_its_own_layers_and_no_others(small, trained, model):
    backbone, files = small(model), find_adapters(trained(model))
    adapters = {kind: read_adapter(files[kind], kind) for kind in ADAPTER_KINDS}
    for kind, adapter in adapters.items():
        assert adapter.backbone == backbone.spec.family
        assert set(adapter.layers) == set(backbone.targets(kind))
        assert all(change.up.any() for change in adapter.layers.values())
    assert not set(adapters["spatial"].layers) & set(adapters["temporal"].layers)


@pytest.mark.parametrize("model", MODELS)
def test_a_run_stopped_in_every_stage_resumes_exactly_and_moves_no_frozen_weight(
    trained, settings_for, tmp_path, monkeypatch, model
):
    save, set_up, watched = loop.save_checkpoint, network.set_up, []

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    def set_up_and_watch(backbone, *arguments):
        learning = set_up(backbone, *arguments)
        watched.extend((weight, weight.clone()) for weight in frozen_weights(backbone))
        return learning

    monkeypatch.setattr(loop, "save_checkpoint", save_and_stop)
    monkeypatch.setattr(network, "set_up", set_up_and_watch)
    config = load_config(overrides=settings_for(model, tmp_path, checkpoint_every=3))
    for _ in ADAPTER_KINDS:
        with pytest.raises(KeyboardInterrupt):
            train(config)
    train(config)
    torch.testing.assert_close(weights_in(tmp_path), weights_in(trained(model)), atol=0, rtol=0)
    assert watched and all(torch.equal(weight, before) and weight.grad is None for weight, before in watched)


@pytest.mark.parametrize("model", [*MODELS, "wan2.1-flf2v-14b", "wan2.2-5b"])
def test_the_24_gb_preset_trains_in_bfloat16_and_eight_bits(settings_for, tmp_path, model):
    short = {kind: {"steps": 1, "batch": 2, "micro_batch": 2, "rank": 2} for kind in ADAPTER_KINDS}
    settings = settings_for(model, tmp_path, preset="transformer-24gb", precision="bfloat16", **short)
    if model == "wan2.2-5b":  # a still of 32 × 32 is one token, and attention over one token has no gradient at q or k
        settings |= {"width": 64, "crop_to_size": True}
    train(load_config(overrides=settings))
    ups = [up for name, up in weights_in(tmp_path).items() if "lora_B" in name]
    assert len(find_adapters(tmp_path)) == 3 and all(up.isfinite().all() and up.any() for up in ups)


def test_checkpointing_recomputes_the_text_encoder_too(small):
    backbone, calls = small("wan2.1-1.3b"), []
    layer = next(iter(backbone.targets("text").values())).requires_grad_()
    layer.register_forward_pre_hook(lambda *_: calls.append(1))
    backbone.enable_gradient_checkpointing()
    backbone.encode_text(["ice"]).sum().backward()
    assert len(calls) == 2


@pytest.mark.parametrize("model", ["wan2.2-a14b", "Wan-AI/Wan2.1-T2V-14B-Diffusers", "folder"])
def test_naming_a_transformer_chooses_a_preset_for_one(small_folder, model):
    model = str(small_folder("open-sora-plan")) if model == "folder" else model
    assert load_config(overrides={"model": model}).preset.startswith("transformer-")


def test_fsdp_shards_both_experts_and_trains_what_one_process_does(trained, settings_for, tmp_path):
    """The two processes draw different timesteps, and so often need different experts."""
    file = config_file(tmp_path / "run.yaml", settings_for("wan2.2-i2v-a14b", tmp_path / "sharded"))
    assert on_two_processes(file, "--use_fsdp")["stages"]["temporal"]["result"]["sharded"]
    assert_near(tmp_path / "sharded", trained("wan2.2-i2v-a14b"))


def test_the_command_finds_the_model_in_the_adapters(magictime, trained, tmp_path):
    options = ["--frames", 9, "--size", "32x32", "--steps", 2, "--seed", 0, "--out", tmp_path / "frames"]
    magictime("generate", "red ice changes", "--adapters", trained("wan2.1-1.3b"), *options, cwd=tmp_path.parent)
    pipeline = Pipeline.from_pretrained(adapters=trained("wan2.1-1.3b"))
    clip = pipeline("red ice changes", frames=9, size=32, steps=2).frames
    assert np.array_equal(read_frames(Clip(tmp_path / "frames"), range(9)), clip)


@pytest.mark.parametrize("model", MODELS[:3])
def test_trained_adapters_bring_their_model_and_change_its_clips(trained, model):
    clips = []
    for strength in 0, 1:
        strengths = {f"{kind}_strength": strength for kind in ADAPTER_KINDS}
        pipeline = Pipeline.from_pretrained(adapters=trained(model), **strengths)
        clips.append(pipeline("ice", tags="off", frames=9, size=32, steps=2).frames)
    assert not np.array_equal(*clips)


def test_captions_that_would_be_cut_are_named_before_training(settings_for, tmp_path):
    settings = settings_for("cogvideox-2b", tmp_path / "out")
    data = shutil.copytree(settings["data"], tmp_path / "clips")
    (data / "ice.txt").write_text("ice " * 100)
    document = dry_run.plan(load_config(overrides=settings | {"data": str(data)}))
    (name,) = document["cut_captions"]
    assert "ice" in name and f"{name}: cogvideox will not read the last" in dry_run.report(document)
