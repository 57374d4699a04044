"""Watching a run, choosing one of its steps, and extending it."""

import json
import re
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from benchmarks.random_transformers import write_small
from magictime_core import Pipeline
from magictime_core.backbones.loading import load_backbone
from magictime_core.backbones.transformer import VideoTransformer
from magictime_core.dataset.manifest import read_weight
from magictime_core.errors import MagicTimeError
from magictime_core.util.tables import Row
from magictime_core.video.clips import Clip as VideoClip
from magictime_core.video.read import read_frames
from magictime_core.video.write import write_video
from magictime_core.weights.summary import summarise
from tests.training.fixtures import quick, weights_in
from training import loop, previews, recipe
from training.cli import app
from training.config import Schedule, load_config
from training.dry_run import plan
from training.footage import Clip, View
from training.history import History, Snapshot
from training.mirroring import may_mirror
from training.record import Record, adapter_path
from training.samples import Sampler, held_out_clips
from training.video_footage import VideoFootage

PROMPT = 'a <b>bar</b> & "</script><img src=x>" grows'
WATCHED = {"stages": ["spatial", "temporal"], "steps": 2, "preview_every": 1, "keep_steps": 4, "held_out": None}
WATCHED |= {"preview_prompts": [PROMPT], "stage": {"batch": 1}, "mirror": None}
CLIPS = [Clip(f"{number}.mp4", "a bud opens", 100, (64, 64)) for number in range(40)]


@pytest.fixture(autouse=True)
def beside_the_model(narrow, monkeypatch):
    monkeypatch.chdir(narrow.parent)


@pytest.fixture(scope="module")
def watched(narrow, clips, cache, tmp_path_factory):
    out = tmp_path_factory.mktemp("watched")
    return recipe.train(load_config(None, quick(narrow, clips, out, cache=cache, **WATCHED))).out


@pytest.fixture
def out(watched, tmp_path):
    return shutil.copytree(watched, tmp_path / "out")


def steps_in(out):
    return sorted(path.name for path in (out / "steps").iterdir())


def stop_after(write, *arguments):
    write(*arguments)
    raise KeyboardInterrupt


def sampler(clips, **changes):
    config = load_config(None, {"temporal": {"batch": 2000}, **changes})
    return Sampler("temporal", clips, range(len(clips)), config, config.temporal, 16, "")


@pytest.mark.slow
@pytest.mark.parametrize("stage", WATCHED["stages"])
def test_a_kept_step_generates_its_preview(watched, tmp_path, stage):
    assert steps_in(watched) == ["spatial-000001", "spatial-000002", "temporal-000001", "temporal-000002"]
    video = Pipeline.from_pretrained(adapters=watched / f"steps/{stage}-000001", device="cpu")(PROMPT)
    write_video(tmp_path / "again.gif", video.frames, 8)
    files = tmp_path / "again.gif", *(watched / f"previews/{stage}-00000{step}-1.gif" for step in (1, 2))
    again, own, other = (read_frames(VideoClip(file), range(4)).astype(float) for file in files)
    assert np.abs(again - own).mean() < 0.1 * np.abs(again - other).mean()
    torch.testing.assert_close(weights_in(watched / "steps/temporal-000002"), weights_in(watched), rtol=0, atol=0)


@pytest.mark.slow
def test_the_page_plays_every_step_together_and_fits_a_phone(watched, page):
    errors = []
    page.on("pageerror", errors.append)
    page.set_viewport_size({"width": 360, "height": 2000})
    page.goto((watched / "progress.html").as_uri())
    assert PROMPT in page.locator("h3").inner_text() and not page.locator("h3 b, h3 img").count()
    names = page.locator(".steps strong").all_inner_texts()
    assert names == ["Step 0", "spatial 1", "spatial 2", "temporal 1", "temporal 2"]
    page.get_by_label("Frame of every preview").fill("9")
    page.wait_for_function("[...document.querySelectorAll('frame-player')].every((player) => player.index === 9)")
    folders = [re.search(r"--adapters (\S+)", text)[1] for text in page.locator("code").all_inner_texts()]
    assert len(folders) == 5 and all(adapter_path(watched / folder, "spatial").exists() for folder in folders)
    assert page.locator("svg").count() == 3 and "frames that training does not use" in page.inner_text("body")
    assert page.evaluate("document.documentElement.scrollWidth") == 360 and not errors
    assert watched.parent.name not in page.content()


@pytest.mark.slow
def test_an_extension_resumes_exactly_wherever_it_stops(run, out, watched, tmp_path, monkeypatch):
    longer = WATCHED | {"temporal": {"steps": 4}, "preview_every": 0, "checkpoint_every": 3, "evaluate_every": 0}
    unbroken = run(out=shutil.copytree(out, tmp_path / "unbroken"), **longer)
    assert [unbroken.steps_done(name) for name in WATCHED["stages"]] == [2, 4]
    before, after = weights_in(watched), weights_in(unbroken.out)
    assert all(before[name].equal(after[name]) == name.startswith("spatial") for name in before if "lora_B" in name)
    assert len(steps_in(unbroken.out)) == 4 and {"temporal-000002", "temporal-000004"} < set(steps_in(unbroken.out))

    for module, name in (loop, "save_checkpoint"), (recipe, "write_adapter"):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(module, name, partial(stop_after, getattr(module, name)))
            run(**longer)
        assert run(**WATCHED).steps_done("temporal") == 2 and (out / "checkpoints/temporal.safetensors").exists()
    run(**longer)
    torch.testing.assert_close(weights_in(out), after, rtol=0, atol=0)
    assert not list(out.glob("checkpoints/*"))


def test_an_extension_warms_up_into_the_longer_schedule():
    schedule = Schedule(steps=200, learning_rate=1, warmup=9, decay="linear")
    assert loop.learning_rate(schedule, 100, began=100) == pytest.approx(0.05)
    assert loop.learning_rate(schedule, 150, began=100) == loop.learning_rate(schedule, 150) == 0.25


@pytest.mark.slow
def test_what_the_user_touched_stays(run, out):
    with pytest.raises(MagicTimeError, match="is a step of the run"):
        run(overwrite=True, start_from=str(out / "steps/temporal-000001"))
    edited = [adapter_path(out / "steps/temporal-000001", "temporal"), out / "progress.html"]
    adapter, original = adapter_path(out, "temporal"), adapter_path(out, "temporal").read_bytes()
    for path in *edited, adapter:
        path.write_bytes(path.read_bytes()[:-2] + b"\1\1")
    with pytest.raises(MagicTimeError, match=r"temporal_adapter.*never replaced"):
        run(**WATCHED | {"steps": 3})
    adapter.write_bytes(original)
    (out / "steps/spatial-000002/notes.txt").write_text("the best")
    theirs = {path: path.read_bytes() for path in [*edited, *out.glob("steps/spatial-000002/*")]}
    run(overwrite=True, stages=["spatial"], steps=2, keep_steps=1)
    assert steps_in(out) == ["spatial-000001", "spatial-000002", "temporal-000001"]
    assert all(path.read_bytes() == content for path, content in theirs.items())


@pytest.mark.slow
def test_the_card_agrees_with_inspect_and_shows_a_preview(run, watched):
    more = {"stages": ["temporal"], "steps": 1, "temporal": {"rank": 9}, "preview_every": None}
    out = run(start_from=str(watched), preview_prompts=["![a](b) | grows"], keep_prompts=["ice"], **more).out
    card = (out / "README.md").read_text(encoding="utf-8")
    for path in out.glob("*.safetensors"):
        assert f"| `{path.name}` | sd15 | {summarise(path)['layers']} | 4 |" in card
    assert "| 9 |" not in card and re.findall(r"!\[.*\]\((.*)\)", card) == ["previews/temporal-000001-1.gif"]
    assert (out / "previews/temporal-000001-1.gif").exists()
    assert [[each.prompt for each in step.previews if each.old] for step in Record.read(out).history.snapshots] == [
        ["ice"]
    ] * 2


@pytest.mark.slow
def test_a_model_that_joins_pictures_previews_with_its_text_encoder_unloaded(run, tmp_path, monkeypatch):
    model, loaded, load = write_small(tmp_path / "wan", "wan2.1-flf2v-14b"), [], VideoTransformer.load
    monkeypatch.setattr(VideoTransformer, "load", lambda self, part: loaded.append(part) or load(self, part))
    shape = {"frames": 5, "width": 32, "height": 32, "stages": ["temporal"], "steps": 1}
    record = run(model=model, preview_every=None, eight_bit=True, **shape)
    assert [len(each.previews) for each in record.history.snapshots] == [1, 1]
    assert "text_encoder" not in loaded[loaded.index("denoiser") :]
    assert "--end-image" in (record.out / "progress.html").read_text(encoding="utf-8")
    assert run(model=model, eight_bit=True, **shape | {"steps": 2}).steps_done("temporal") == 2


@pytest.mark.slow
def test_training_outlasts_a_preview_that_runs_out_of_memory(run, monkeypatch):
    def too_large(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(previews, "generate_clip", too_large)
    record = run(stages=["spatial"], steps=1, preview_every=1, keep_steps=1, spatial={"form": "output"})
    kept = weights_in(record.out / "steps/spatial-000001")
    assert all(tensor.equal(kept[name]) for name, tensor in weights_in(record.out).items())
    assert record.trained() == ["spatial"] and not any(each.previews for each in record.history.snapshots)


def test_the_old_prompt_is_the_one_most_at_risk():
    assert (
        previews.most_alike(["a red flower blooms", "a tower is built"], "A red tower turns blue.")
        == "a tower is built"
    )


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.booleans(), min_size=1, max_size=40), st.integers(1, 12))
def test_thinning_is_bounded_and_spares_the_newest_and_the_ends(ends, limit):
    history = History()
    for step, end in enumerate(ends):
        history.snapshots.append(Snapshot(stage="text", step=step, ends_stage=end, kept=True))
        for each in history.surplus(limit):
            each.kept = False
    assert sum(each.kept for each in history.snapshots) == min(limit, len(ends)) and history.snapshots[-1].kept
    assert sum(ends) >= limit or all(each.kept for each in history.snapshots if each.ends_stage)


def test_a_record_cannot_name_files_outside_its_folder(tmp_path):
    Record(tmp_path).save()
    document = json.loads((tmp_path / "training.json").read_bytes())
    document["history"]["snapshots"] = [{"stage": "../other", "step": 1}]
    (tmp_path / "training.json").write_text(json.dumps(document))
    with pytest.raises(MagicTimeError, match="not MagicTime's record"):
        Record.read(tmp_path)


def test_few_clips_are_tested_on_a_clip_or_on_frames_that_training_leaves():
    config = load_config()
    assert [len(held_out_clips(CLIPS[:count], config)) for count in (1, 9, 10, 40)] == [0, 0, 1, 2]
    assert held_out_clips([replace(clip, weight=2) for clip in CLIPS[:11]] + CLIPS[11:12], config) == {11}
    source = sampler(CLIPS[:2])
    seen = {(view.clip, frame) for view in source.views() for frame in view.frames}
    tested = {(each.view.clip, frame) for each in source.tester([]).test_samples for frame in each.view.frames}
    assert tested and not tested & seen
    assert not sampler(CLIPS[:2], held_out=0).tester([]).test_samples


def test_weights_and_mirrors_take_their_shares():
    source = sampler([replace(CLIPS[0], weight=3, mirror=True), CLIPS[1]])
    views = [each.view for each in source.samples(0)]
    assert np.mean([view.clip == 0 for view in views]) == pytest.approx(0.75, abs=0.03)
    assert np.mean([view.mirrored for view in views if view.clip == 0]) == pytest.approx(0.5, abs=0.04)
    assert not any(view.mirrored for view in views if view.clip == 1) and set(views) <= set(source.views())


def test_only_captions_that_stay_true_are_mirrored_by_default():
    handed = "It leans to the Left.", "turns anticlockwise", 'a neon "OPEN"', "von links", "向左", "a clock's hands"
    assert not any(may_mirror(None, caption) for caption in handed)
    assert may_mirror(None, "A bright, upright tulip opens — at least it’s cleft.")
    assert may_mirror(True, "left") and not may_mirror(False, "ice")


def test_a_table_weighs_clips_and_a_mirrored_view_is_flipped(narrow, clips, tmp_path):
    table = shutil.copytree(clips, tmp_path / "set") / "clips.csv"
    table.write_text("file;caption;Weight\none.mp4;a bar grows;2,5\ntwo.mp4;it grows to the right;\n")
    footage = VideoFootage(load_config(None, {"frame_choice": "uniform"}), table, tmp_path, [(64, 64)], "")
    assert [(clip.weight, clip.mirror) for clip in footage.clips] == [(2.5, True), (1, False)]
    backbone, views = load_backbone(str(narrow), device="cpu"), [View(0, (5,)), View(0, (5,), mirrored=True)]
    footage.prepare(backbone, views)
    pixels = torch.from_numpy(footage.frames(0, [5], (64, 64))).permute(0, 3, 1, 2) / 127.5 - 1
    torch.testing.assert_close(
        footage.latents(views), torch.stack([backbone.encode(x) for x in (pixels, pixels.flip(3))])
    )


@pytest.mark.parametrize("text", ["0", "-1", "nan", "1,500", "101", "heavy"])
def test_a_doubtful_weight_is_refused(text):
    with pytest.raises(MagicTimeError, match="line 2: weight must be"):
        read_weight(Row([("weight", text)], "clips.csv, line 2"))


def test_a_repeated_option_is_refused():
    error = CliRunner().invoke(app, ["--set", "seed=1", "--set", "windows=1", "--data", "a", "--data=b"]).exception
    assert str(error).startswith("--data is given 2 times")


def test_the_output_form_is_refused_for_experts_before_any_work(clips):
    with pytest.raises(MagicTimeError, match="experts share"):
        plan(load_config(None, {"model": "wan2.2-a14b", "data": clips, "spatial": {"form": "output"}}))
