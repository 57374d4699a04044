"""Whole runs on the narrow model, inside the test process."""

import errno
import json
import logging
import os
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from magictime_core import Pipeline
from magictime_core.backbones.loading import load_backbone
from magictime_core.backbones.local import Conditioning
from magictime_core.backbones.sd15.backbone import SD15
from magictime_core.diffusion.prompts import TAGS
from magictime_core.errors import MagicTimeError
from magictime_core.util.files import exclusive
from magictime_core.weights.adapter_files import read_adapter
from magictime_core.weights.fingerprint import fingerprint
from magictime_core.weights.kinds import ADAPTER_KINDS
from tests.training.fixtures import ROOT, weights_in, write_clip
from training import loop, network
from training.config import Schedule, load_config
from training.dry_run import plan, report
from training.recipe import train
from training.record import Record, adapter_path

pytestmark = pytest.mark.slow
FORMATS = ROOT / "tests/fixtures/formats"


@pytest.fixture(autouse=True)
def beside_the_model(narrow, monkeypatch):
    """Adapters give their model by name, and it is looked for in the working folder."""
    monkeypatch.chdir(narrow.parent)


def assert_same(first, second):
    torch.testing.assert_close(weights_in(first), weights_in(second), rtol=0, atol=0)


def prediction(backbone):
    noisy = torch.randn(1, 4, 4, 8, 8, generator=torch.Generator().manual_seed(0))
    return backbone.predict(noisy, torch.tensor([500]), Conditioning(backbone.encode_text(["a bar grows"]))).detach()


def test_each_stage_changes_its_own_layers_only(unbroken, narrow):
    backbone = load_backbone(str(narrow), device="cpu")
    for kind in ADAPTER_KINDS:
        adapter = read_adapter(adapter_path(unbroken, kind), kind)
        assert adapter.layers.keys() == backbone.targets(kind).keys()
        assert all(change.up.any() for change in adapter.layers.values())
        assert adapter.base == {"model": narrow.name, "model_hash": fingerprint(narrow), "adapters": "none"}
    assert not list((unbroken / "checkpoints").glob("*"))


@pytest.mark.parametrize("form", ["lora", "output"])
def test_the_folder_alone_gives_the_model_that_was_trained(run, monkeypatch, form):
    seen, release = [], network.release

    def watched(backbone, *parts):
        if "denoiser" in parts:
            seen.append(prediction(backbone))
        release(backbone, *parts)

    monkeypatch.setattr(network, "release", watched)
    out = run(spatial={"form": form}, steps=2).out
    pipeline = Pipeline.from_pretrained(adapters=out, device="cpu")
    torch.testing.assert_close(prediction(pipeline.backbone), seen[-1], atol=1e-4, rtol=1e-4)
    assert pipeline.backbone.tags == TAGS
    assert not torch.allclose(seen[0], seen[1], atol=1e-3) and not torch.allclose(seen[1], seen[2], atol=1e-4)


def test_stages_run_singly_give_the_same_weights(run, unbroken):
    for kind in ADAPTER_KINDS:
        out = run(stages=[kind]).out
    assert_same(out, unbroken)


def test_previews_and_trackers_watch_without_changing_the_result(run, unbroken):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    out = run(preview_every=2, keep_steps=2, tracker="tensorboard").out
    assert_same(out, unbroken)
    previews = [path.read_bytes() for path in (out / "previews").glob("*.gif")]
    assert len(set(previews)) == 7
    assert [event.step for event in EventAccumulator(str(out / "logs")).Reload().Scalars("temporal/loss")] == [1, 2, 3]
    assert "| temporal |" in (out / "README.md").read_text(encoding="utf-8")


def test_held_out_loss_falls(run):
    result = run(stages=["spatial"], steps=12, held_out=0.25).stages["spatial"]["result"]
    assert result["clips"] == 3
    assert result["held_out"][-1] < result["held_out"][0]


@pytest.mark.parametrize("full_at", [2, 4, 7, 12])
def test_a_full_disk_at_any_write_loses_nothing(run, unbroken, monkeypatch, tmp_path, full_at):
    write, writes = Path.write_bytes, []

    def filling(path, data):
        writes.extend([path] if tmp_path in path.parents else [])
        if len(writes) >= full_at:
            write(path, data[:100])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(path, data)

    with monkeypatch.context() as patch, pytest.raises(MagicTimeError, match=r"Cannot write .*No space"):
        patch.setattr(Path, "write_bytes", filling)
        run(checkpoint_every=1)
    assert_same(run(checkpoint_every=1).out, unbroken)


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_state(run, unbroken, monkeypatch, tmp_path, caplog):
    take_step = loop.take_step

    def failing(optimiser, parts, schedule, step, *_):
        return take_step(optimiser, (part * (torch.nan if step == 2 else 1) for part in parts), schedule, step)

    with monkeypatch.context() as patch, pytest.raises(MagicTimeError, match=r"by step 3\. The state after step 2"):
        patch.setattr(loop, "take_step", failing)
        run(checkpoint_every=1)
    assert weights_in(tmp_path / "out") == {}
    with pytest.raises(MagicTimeError, match="rank was 4, and is 8"):
        run(spatial={"rank": 8})
    caplog.set_level(logging.INFO, "training")
    assert_same(run().out, unbroken)
    assert "spatial: resuming after step 2 of 3" in caplog.text


def test_float16_learns_what_float32_does(run, unbroken):
    out = run(precision="float16", stages=["spatial"]).out
    ours, theirs = (
        torch.cat([w.flatten() for name, w in weights_in(each).items() if "spatial" in name and "lora_B" in name])
        for each in (out, unbroken)
    )
    assert torch.cosine_similarity(ours, theirs, 0) > 0.99


def test_a_scaled_run_passes_over_overflows_and_resumes_exactly(tmp_path):
    def fitted(*sittings, checkpoint=None, slope=10.0):
        for steps in sittings:
            w, scaler = nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu")
            losses = partial(lambda w, _: [(w.half() * slope).float().square().sum()], w)
            loop.fit("T", {"w": w}, losses, Schedule(steps=steps, learning_rate=0.1), checkpoint, 1, scaler=scaler)
        return w.item()

    assert fitted(3) == 1 > fitted(14) == fitted(3, 11, 14, checkpoint=tmp_path / "state")
    with pytest.raises(MagicTimeError, match="finite"):
        fitted(30, slope=1000.0)


def test_slow_steps_are_saved_before_their_turn(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "MAX_UNSAVED_SECONDS", -1)
    w = nn.Parameter(torch.ones(1))
    loop.fit("T", {"w": w}, lambda _: [w.sum()], Schedule(steps=2), tmp_path / "state", 100)
    assert load_file(tmp_path / "state")["weight/w"] == w


def test_the_held_out_loss_is_the_same_test_for_every_recipe(run):
    shared = {"overwrite": True, "stages": ["temporal"], "steps": 1, "held_out": 0.25, "frame_choice": "dynamic"}
    other = {"frame_choice": "window", "windows": 1, "temporal": {"caption_dropout": 1}}
    first, second = (run(**shared | each).stages["temporal"]["result"]["held_out"][0] for each in ({}, other))
    assert first == second


def test_mini_crops_every_clip_to_the_size_that_it_knows(clips):
    assert {tuple(clip["size"]) for clip in plan(load_config(None, {"model": "mini", "data": clips}))["clips"]} == {
        (96, 96)
    }


def test_continuing_gives_files_that_replace_the_earlier_ones(run, unbroken):
    out = run(start_from=str(unbroken), stages=["temporal"], steps=1, temporal={"learning_rate": 1e-5, "rank": 9}).out
    before, after = weights_in(unbroken), weights_in(out)
    for name in before:  # the token is the sum of many weights' steps
        torch.testing.assert_close(after[name], before[name], atol=5e-3 if "token" in name else 2e-5, rtol=0)
    assert {name.split("_")[0] for name in before if not before[name].equal(after[name])} == {"temporal"}
    assert read_adapter(adapter_path(out, "temporal"), "temporal").tags == TAGS
    assert load_config(None, {"start_from": str(out)}).model == load_config(None, {"start_from": str(unbroken)}).model


def test_continuing_from_a_models_own_adapters_keeps_those_left_out(run, unbroken, narrow, tmp_path):
    model = shutil.copytree(narrow, tmp_path / "model")
    for path in unbroken.glob("*_adapter.safetensors"):
        shutil.copy(path, model)
    out = run(model=model, start_from=str(model), stages=["temporal"], steps=1, temporal={"learning_rate": 1e-9}).out
    assert [path.name for path in out.glob("*.safetensors")] == ["temporal_adapter.safetensors"]
    choices = (None, unbroken), (model, out)
    theirs, ours = (Pipeline.from_pretrained(base, adapters=each, device="cpu").backbone for base, each in choices)
    torch.testing.assert_close(prediction(ours), prediction(theirs))


def test_joint_training_in_eight_bits_with_checkpointing(run):
    record = run(joint=True, stages=["spatial", "temporal"], eight_bit=True, gradient_checkpointing=True, steps=2)
    assert (list(record.stages), record.trained()) == (["spatial+temporal"], ["spatial", "temporal"])
    assert all(tensor.any() for tensor in weights_in(record.out).values())
    with pytest.raises(MagicTimeError, match="trained already"):
        run(stages=["spatial"])


def test_the_cache_follows_clips_and_settings(run, clips, tmp_path, monkeypatch):
    data, encoded, encode = shutil.copytree(clips, tmp_path / "clips"), [], SD15.encode
    monkeypatch.setattr(SD15, "encode", lambda self, pixels: encoded.append(1) or encode(self, pixels))

    def encodings(**changes):
        encoded.clear()
        run(overwrite=True, data=data, stages=["spatial"], steps=1, cache=None, frame_choice="dynamic", **changes)
        return len(encoded)

    assert (encodings(), encodings()) == (6, 0)
    write_clip(data / "one.mp4", seed=9)
    assert encodings() == 2
    assert encodings(width=72, height=72) == 6
    kept = [path.parent.name for path in (tmp_path / "out/cache").rglob("*.safetensors")]
    assert sorted(kept) == ["latents"] * 6 + ["scans"] * 4  # nothing of the earlier clip or size
    data = data.rename(tmp_path / "moved")
    assert encodings(width=72, height=72) == 0
    for path in (tmp_path / "out/cache").rglob("*.safetensors"):
        path.write_bytes(path.read_bytes()[:-4])
    assert encodings() == 6


def test_earlier_work_is_never_replaced_unasked(run, unbroken, tmp_path):
    out = tmp_path / "out"
    shutil.copytree(unbroken, out)
    for changes, message in [({"steps": 2}, "steps was 3, and is 2"), ({"start_from": str(out)}, "start from")]:
        with pytest.raises(MagicTimeError, match=message):
            run(**changes)
    with pytest.raises(MagicTimeError, match="does not exist"):
        run(overwrite=True, data=tmp_path / "misspelt")
    with pytest.raises(MagicTimeError, match="previews would pass for clips"):
        run(data=tmp_path)
    with exclusive(out), pytest.raises(MagicTimeError, match="Another run"):
        run(overwrite=True)
    assert_same(run().out, unbroken)
    assert run(overwrite=True, stages=["spatial"], steps=1).trained() == ["spatial"]
    assert not adapter_path(out, "text").exists()


def test_a_dry_run_lists_frames_and_bad_clips_and_needs_no_weights(clips, tmp_path):
    data = shutil.copytree(clips, tmp_path / "clips")
    (data / "broken.mp4").write_bytes(b"not a video")
    settings = {"data": data, "out": tmp_path / "out"}
    document = plan(load_config(None, settings))
    found = {clip["name"]: clip for clip in json.loads(json.dumps(document))["clips"]}
    assert list(document["skipped"]) == ["broken.mp4"]
    assert (found["one.mp4"]["indices"][::15], found["one.mp4"]["size"]) == ([0, 19], [512, 512])
    assert (found["wide.mp4"]["size"], found["ordinary/still.mp4"]["strategy"]) == ([704, 384], "window")
    assert "broken.mp4: skipped" in report(document)
    assert not (tmp_path / "out").exists()
    (data / "one.txt").write_bytes(bytes(range(256)))
    with pytest.raises(MagicTimeError, match=r"one\.txt is not UTF-8"):
        plan(load_config(None, settings))


def test_a_chronomagic_table_trains(run, clips, tmp_path):
    shutil.copytree(clips, tmp_path / "set/video")
    table = tmp_path / "set/captions.csv"
    table.write_text("videoid,name,is_transmit\none,A bar grows.,0\nwide,A bar.,1\nlost,Gone.,0\n")
    assert run(data=table, stages=["temporal"], steps=1).stages["temporal"]["result"]["clips"] == 2


def test_files_of_format_1_still_open(tmp_path):
    folder = shutil.copytree(FORMATS / "training-1", tmp_path / "run")
    assert load_config(folder / "settings.yaml").temporal.rank == 8
    assert Record.read(folder).trained() == ["spatial"]
    parameters, checkpoint = {"w": nn.Parameter(torch.zeros(2))}, folder / "checkpoints/temporal.safetensors"
    steps = []
    loop.fit("temporal", parameters, lambda step: steps.append(step) or [], Schedule(steps=3), checkpoint)
    assert steps == [2]
    torch.testing.assert_close(parameters["w"].data, load_file(checkpoint)["weight/w"], atol=1e-3, rtol=0)


@pytest.mark.skipif("MAGICTIME_FOOTAGE" not in os.environ, reason="MAGICTIME_FOOTAGE names no folder of real clips")
def test_real_clips(run, settings):
    data = os.environ["MAGICTIME_FOOTAGE"]
    clips = {clip["name"]: clip for clip in plan(load_config(None, settings(data=data)))["clips"]}
    strategies = [clips[name]["strategy"] for name in ("flower.mp4", "edit_3cuts.mp4", "edit_5cuts.mp4", "cars.mp4")]
    assert strategies == ["change", "change", "window", "window"]
    assert run(data=data, stages=["temporal"]).stages["temporal"]["result"]["clips"] == len(clips)


def test_without_data_mini_trains_on_the_built_in_footage(tmp_path):
    quickly = {"out": tmp_path, "stages": ["temporal"], "temporal": {"steps": 1, "batch": 1}, "held_out": 0}
    record = train(load_config(None, {**quickly, "preview_every": 0, "tracker": "none"}))
    assert read_adapter(adapter_path(record.out, "temporal"), "temporal").base == {"model": "mini", "adapters": "none"}
