"""A clip's record: making the clip again from it, and resuming by it."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from magictime_core import Pipeline, __version__
from magictime_core.cli import app
from magictime_core.errors import MagicTimeError
from magictime_core.pipeline.options import OPTIONS
from magictime_core.video.clips import Clip
from magictime_core.video.read import stream_frames
from magictime_core.video.write import read_settings, write_video
from magictime_core.weights.adapter_files import read_adapter, write_adapter
from magictime_core.weights.models import FIRST_MINI, MINI
from tests.test_generate import PROMPT, QUICK, SMALL, generate
from training.mini.footage import example

FIXTURES = Path(__file__).parent / "fixtures" / "formats"


def frames_at(path):
    return np.stack(list(stream_frames(Clip(path))))


def write_temporal(folder, factor):
    own = read_adapter(MINI / "temporal_adapter.safetensors", "temporal")
    layers = {name: replace(change, up=change.up * factor) for name, change in own.layers.items()}
    write_adapter(folder / "t.safetensors", replace(own, layers=layers, base={"model": "mini", "adapters": "keep"}))


@pytest.fixture
def home(tmp_path):
    """A user's folder, with adapters, a picture and footage."""
    folder = tmp_path / "ada lovelace"
    write_temporal(folder / "mine", 0.9)
    Image.fromarray(example("flower", "red", size=64)[0]).save(folder / "bud.png")
    write_video(folder / "real.mp4", example("ice", "blue", size=64), 8)
    save_file(load_file(MINI / "spatial_adapter.safetensors"), folder / "style.safetensors")  # an ordinary LoRA
    return folder


def everything(home):
    files = ["--adapters", f"{home / 'mine'}@0.8", "--lora", f"{home / 'style.safetensors'}@0.25"]
    return [*QUICK, *files, "--start-image", home / "bud.png", "--seed", 5, "--negative", "(blur:1.2)"]


@pytest.mark.parametrize(
    "more",
    [
        ["--then", "a bud -> a flower", "--best-of", 2, "--seconds", 0.5, "--tags", "off"],
        ["--best-of", 3, "--solver", "lcm", "--text-strength", 0.5],
        ["--restyle", "real.mp4", "--preset", "draft", "--steps", 9],
    ],
)
def test_a_shared_clip_holds_no_path_and_is_made_again_exactly(home, tmp_path, monkeypatch, caplog, more):
    monkeypatch.chdir(home)
    generate(PROMPT, *everything(home), *more, "--out", home / "first")
    record = read_settings(home / "first")
    assert "lovelace" not in json.dumps(record) and record["version"] == __version__
    assert {"checkpoint", "motion_module", "temporal_adapter", "lora", "start_image"} <= record["hashes"].keys()
    monkeypatch.chdir(tmp_path)
    theirs = home.rename(tmp_path / "elsewhere")
    generate("--from", theirs / "first", "--out", tmp_path / "again")
    assert np.array_equal(frames_at(tmp_path / "again"), frames_at(theirs / "first"))
    assert "Unlike" not in caplog.text


def test_making_a_clip_again_names_what_differs_and_what_is_missing(home, caplog):
    generate(PROMPT, *everything(home), "--out", home / "first.mp4")
    write_temporal(home / "mine", 0.5)
    video = Pipeline.remake(home / "first.mp4", seed=6)
    assert video.record["seed"] == 6 and caplog.text.count("Unlike") == 1
    assert "the temporal adapter has other contents" in caplog.text
    (home / "bud.png").unlink()
    with pytest.raises(MagicTimeError, match=r"made with bud\.png.*--start-image"):
        generate("--from", home / "first.mp4", "--out", home / "again.mp4")
    with pytest.raises(MagicTimeError, match="no record of being generated"):
        generate("--from", home / "real.mp4", "--out", home / "again.mp4")


def test_two_pictures_of_one_name_are_told_apart_by_their_hashes(tmp_path, monkeypatch):
    paths = {name: tmp_path / name / "0.png" for name in ("start_image", "end_image")}
    for path, frame in zip(paths.values(), example("flower", "red", size=64)[::15]):
        path.parent.mkdir()
        Image.fromarray(frame).save(path)
    monkeypatch.chdir(tmp_path / "start_image")
    first = Pipeline.from_pretrained("mini")(PROMPT, **paths, **SMALL)
    assert np.array_equal(Pipeline.remake(first.save(tmp_path / "first.mp4")).frames, first.frames)


def test_a_draft_made_again_in_full_is_the_plain_clip(tmp_path):
    mini = Pipeline.from_pretrained("mini")
    draft = mini(PROMPT, preset="draft", **SMALL).save(tmp_path / "draft.mp4")
    draft = Pipeline.remake(draft).save(tmp_path / "copy.mp4")
    final = Pipeline.remake(draft, preset="standard", seconds=0.5)
    assert np.array_equal(final.frames, mini(PROMPT, seconds=0.5, **SMALL).frames)


def test_resuming_refuses_by_name_whatever_would_mix_clips(home):
    (home / "list.txt").write_text(PROMPT)
    plain = ["--prompts", home / "list.txt", *QUICK, "--out", home / "out", "--resume", "--json"]
    adapters, length = ["--adapters", home / "mine"], ["--seconds", 0.5]
    generate(*plain, *adapters, *length)
    for arguments, cause in (
        (adapters, "seconds was 0.5"),
        (length, r"adapters was \['mine'\]"),
        ([*adapters, *length, "--precision", "bfloat16"], "precision was"),
    ):
        with pytest.raises(MagicTimeError, match=cause):
            generate(*plain, *arguments)
    write_temporal(home / "mine", 0.5)
    with pytest.raises(MagicTimeError, match="the temporal adapter has other contents"):
        generate(*plain, *adapters, *length)
    remade = [len(json.loads(generate(*plain, *adapters, *length, "--overwrite"))["clips"]) for _ in range(2)]
    assert remade == [1, 0]


def test_a_clip_of_the_first_release_is_made_again_and_resumed(tmp_path):
    old = FIXTURES / "generated-1"
    generate("--from", old, "--out", tmp_path / "again")
    assert np.abs(frames_at(tmp_path / "again").astype(int) - frames_at(old)).max() <= 1
    shutil.copytree(old, tmp_path / "copy")
    arguments = [
        r"a red flower blooms \(slowly\)",
        *QUICK,
        *("--seed", 3, "--adapters", FIRST_MINI),
        "--out",
        tmp_path / "copy",
        "--resume",
        "--json",
    ]
    assert json.loads(generate(*arguments))["clips"] == []
    for other in ["--tags", "off"], ["--solver", "lcm"], ["--fps", 30], ["--seed", 900, "--best-of", 4]:
        with pytest.raises(MagicTimeError, match=f"{other[0][2:5]}\\w* was"):
            generate(*arguments, *other)


def test_inspect_shows_a_clips_record(tmp_path):
    clip = Pipeline.from_pretrained("mini")(PROMPT, seed=123456, **SMALL).save(tmp_path / "clip.mp4")
    shown, document = (CliRunner().invoke(app, ["inspect", str(clip), *more]).stdout for more in ([], ["--json"]))
    assert "seed: 123456" in shown and read_settings(clip).items() <= json.loads(document).items()


@pytest.mark.parametrize("name", [*OPTIONS, "hashes", "defaults", "first_seed", "from_the_future"])
def test_a_damaged_record_gives_a_message_or_a_clip(tmp_path, name):
    record = {"prompt": PROMPT, "model": "mini", "frames": 1, "size": "64", "steps": 1, "version": "0.2.0"}
    write_video(tmp_path / "odd", example("ice", "blue", size=64)[:1], 8, record | {name: {"../": None}})
    if name == "hashes":
        assert len(Pipeline.remake(tmp_path / "odd")) == 1
        return
    with pytest.raises(MagicTimeError, match=name):
        Pipeline.remake(tmp_path / "odd")
