"""`magictime generate`, with the bundled model."""

import json
import shutil
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from magictime_core.cli import app
from magictime_core.cli.generate import parse_size
from magictime_core.errors import MagicTimeError
from magictime_core.evaluation.change import best, measure
from magictime_core.generation import ModelChoice, load_generator
from magictime_core.prompts import TAGS
from magictime_core.video.clips import Clip
from magictime_core.video.read import probe
from magictime_core.video.write import read_settings
from magictime_core.weights.adapter_files import find_adapters, read_adapter, write_adapter
from magictime_core.weights.models import MINI
from tests.harness.comfyui import ROOT
from tests.harness.limits import memory_cap, sparse_file

PROMPT = "a red flower blooms"
SMALL = {"frames": 4, "width": 64, "height": 64, "steps": 2}
QUICK = ["--model", "mini", "--frames", "4", "--size", "64x72", "--steps", "2"]


@pytest.fixture(scope="module")
def mini():
    return load_generator(ModelChoice("mini"))


def generate(*arguments):
    return CliRunner().invoke(app, ["generate", *map(str, arguments)], catch_exceptions=False).stdout


def clip_of(generator, prompt=PROMPT, **settings):
    return generator.generate(generator.request(prompt, **SMALL | settings))


@pytest.mark.slow
def test_the_demo_writes_a_time_lapse_with_its_settings(magictime, tmp_path):
    out = tmp_path / "my clips" / "цветок.mp4"
    result = magictime("generate", PROMPT, "--model", "mini", "--seed", 3, "--out", out, "--json")
    info, (reported,) = probe(Clip(out)), json.loads(result.stdout)["clips"]
    assert (info.frames, info.fps) == (16, pytest.approx(8))
    wanted = {"prompt": f"{TAGS}, {PROMPT}", "seed": 3, "model": "mini", "temporal_strength": 1}
    assert wanted.items() <= read_settings(out).items() and wanted.items() <= reported.items()


@pytest.mark.parametrize("name", ["clip.mp4", "clip.WEBM", "clip.gif", "frames"])
def test_each_format(tmp_path, name):
    generate(PROMPT, *QUICK, "--out", tmp_path / name)
    info = probe(Clip(tmp_path / name))
    assert (info.frames, info.width, info.height) == (4, 64, 72)


def test_a_list_of_prompts_gives_a_clip_each(tmp_path):
    (tmp_path / "list.csv").write_text("Prompt;Seed\na blue tower is built;7\n../ice melts;\n", encoding="utf-8-sig")
    generate("--prompts", tmp_path / "list.csv", *QUICK, "--seed", 2, "--out", tmp_path / "out")
    seeds = {path.name: read_settings(path)["seed"] for path in (tmp_path / "out").iterdir()}
    assert seeds == {"0001-a-blue-tower-is-built.mp4": 7, "0002-ice-melts.mp4": 2}


@pytest.mark.parametrize("more", [[], ["--format", "png", "--then", "it melts", "--seconds", 1, "--best-of", 2]])
def test_an_interrupted_list_resumes(tmp_path, more):
    listing, out = tmp_path / "list.txt", tmp_path / "out"
    arguments = ["--prompts", listing, *QUICK, *more, "--out", out, "--json", "--resume"]
    for text, made in ("a bud\n", ["a bud"]), ("a bud\nice\n", ["ice"]), ("a bud\nice\n", []):
        listing.write_text(text, encoding="utf-8")
        assert [clip["prompt"] for clip in json.loads(generate(*arguments))["clips"]] == [f"{TAGS}, {x}" for x in made]
    with pytest.raises(MagicTimeError, match=r"0001-a-bud.* another cfg"):
        generate(*arguments, "--cfg", 3)


def test_nothing_is_overwritten_unasked(tmp_path):
    out = tmp_path / "clip.mp4"
    out.write_text("mine")
    with pytest.raises(MagicTimeError, match="already exists"):
        generate(PROMPT, *QUICK, "--out", out)
    assert out.read_text() == "mine"
    generate(PROMPT, *QUICK, "--out", out, "--overwrite")
    assert probe(Clip(out)).frames == 4


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([PROMPT, "--size", "100x100"], "multiples of 8"),
        ([PROMPT, "--size", "big"], "width and a height"),
        ([PROMPT, "--steps", "0"], "steps must be"),
        ([PROMPT, "--cfg", "nan"], "cfg must be"),
        ([PROMPT, "--seed", "-1"], "seed must be"),
        ([PROMPT, "--temporal-strength", "inf"], "finite"),
        ([PROMPT, "--temporal-strength", "1e30"], "non-finite"),
        ([PROMPT, "--device", "abacus"], "abacus"),
        ([PROMPT, "--model", "maxi"], "no model called maxi"),
        ([" "], "empty"),
        (["caf\udce9"], "not valid text"),
        ([PROMPT, "--format", "gif"], "--out clip.gif"),
        (["--prompts", "list.txt"], "--out is a folder"),
        ([], "either one prompt"),
    ],
)
def test_bad_input_names_the_cause_and_writes_nothing(tmp_path, arguments, cause):
    with pytest.raises(MagicTimeError, match=cause):
        generate(*QUICK, *arguments, "--out", tmp_path / "clip.mp4")
    assert not list(tmp_path.iterdir())


def png_header(width, height):
    chunk = b"IHDR" + struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\x0d" + chunk + struct.pack(">I", zlib.crc32(chunk)) + b"\0\0\0\0IDAT"


@pytest.fixture(scope="module")
def oversized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("oversized")
    (folder / "vast.png").write_bytes(png_header(13_400, 13_400))
    (folder / "many.txt").write_text("a\n" * 5_000_000)
    (folder / "many.csv").write_text("prompt\n" + "a\n" * 5_000_000)
    (folder / "many.json").write_text(json.dumps(["a"] * 100_001))
    (folder / "long.txt").write_text("a bud\n\n" + "x" * 10_001)
    sparse_file(folder / "vast.txt", 17 * 2**20)
    return folder


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([PROMPT, "--frames", 10**9], "1 to 32 frames.*--seconds"),
        ([PROMPT, "--size", "99992x99992"], "from 64 to 2048"),
        ([PROMPT, "--steps", 10**9], "steps must be"),
        ([PROMPT, "--seconds", 3601], "3,600 seconds"),
        ([PROMPT, "--fps", 241], "to 240"),
        ([PROMPT, *["--then", "more"] * 100], "100 chapters"),
        ([PROMPT, "--then", "a" + " -> b" * 32], "--then: .* 32 stages"),
        ([PROMPT, "--start-image", "vast.png"], "vast.png has over 178 megapixels"),
        (["x" * 10_001], "10,000 characters"),
        (["--prompts", "long.txt"], "long.txt, line 3: .* 10,000 characters"),
        (["--prompts", "vast.txt"], "larger than 16 MiB"),
        *[(["--prompts", f"many.{kind}"], "over 100,000") for kind in ("txt", "csv", "json")],
    ],
)
def test_input_past_a_limit_is_refused_in_little_memory_before_any_download(oversized, monkeypatch, arguments, cause):
    monkeypatch.chdir(oversized)
    monkeypatch.delattr("magictime_core.generation.load_backbone")
    with pytest.raises(MagicTimeError, match=cause), memory_cap(100):
        generate(*arguments, "--out", "out")


@settings(derandomize=True, deadline=None, database=None)
@given(st.text("0159٤²xX×*-. \n", max_size=9))
def test_any_size_gives_two_numbers_or_a_message(size):
    with suppress(MagicTimeError):
        assert all(0 <= side < 10**6 for side in parse_size(size))


def test_a_list_draws_one_warning(tmp_path, caplog):
    (tmp_path / "list.txt").write_text("a bud\nice")
    generate("--prompts", tmp_path / "list.txt", *QUICK, "--frames", 17, "--steps", 1, "--out", tmp_path / "out")
    assert caplog.text.count("learned clips of 16 frames") == 1


@pytest.mark.slow
def test_two_runs_on_one_folder_never_replace_each_others_clips(tmp_path):
    (tmp_path / "list.txt").write_text("a bud\nice\na tower")
    arguments = ["generate", "--prompts", tmp_path / "list.txt", *QUICK, "--then", "more", "--out", tmp_path / "out"]

    def attempt(seed):
        command = [sys.executable, "-m", "magictime_core.cli", *map(str, arguments), "--seed", str(seed)]
        return subprocess.run(command, cwd=ROOT, capture_output=True)

    with ThreadPoolExecutor() as threads:
        runs = list(threads.map(attempt, (0, 1)))
    statuses = [run.returncode for run in runs]
    assert sorted(statuses) == [0, 1] and b"already exists" in runs[statuses.index(1)].stderr
    assert [read_settings(path)["seed"] for path in (tmp_path / "out").iterdir()] == [statuses.index(0)] * 3


def test_one_seed_gives_one_clip_whatever_ran_before(mini):
    first = clip_of(mini, seed=1)
    assert not np.array_equal(clip_of(mini, seed=2), first)
    clip_of(mini, "a blue plant grows", width=80)
    assert np.array_equal(clip_of(mini, seed=1), first)


def test_the_end_of_a_long_prompt_counts_unless_official(mini):
    endings = ["slowly " * 80 + ending for ending in (PROMPT, "a blue tower is built")]
    assert not np.array_equal(*(clip_of(mini, prompt) for prompt in endings))
    assert np.array_equal(*(clip_of(mini, prompt, official=True) for prompt in endings))


def test_short_of_memory_the_clip_is_the_same(mini, monkeypatch):
    ample = clip_of(mini)
    for module in "backbones.sd15", "model.pictures":
        monkeypatch.setattr(f"magictime_core.{module}.spare_memory", lambda device: 0)
    assert np.abs(clip_of(mini).astype(int) - ample).max() <= 1


def test_a_vae_that_overflows_in_half_precision_is_retried_in_float32():
    backbone, latents = load_generator(ModelChoice("mini")).backbone, torch.randn(1, 4, 8, 8)
    backbone.vae.half().decoder.conv_in.bias.fill_(65_000)
    backbone.vae.decoder.mid.block_1.conv2.bias.fill_(65_000)
    assert backbone.decode(latents).isfinite().all()
    assert backbone.vae.decoder.conv_in.bias.dtype == torch.float32


def test_a_folder_of_adapters_knows_its_model(mini, tmp_path):
    temporal = read_adapter(find_adapters(MINI)["temporal"], "temporal")
    for others, strengths in ("keep", {}), ("none", {"spatial": 0, "text": 0}):
        write_adapter(tmp_path / "t.safetensors", replace(temporal, base={"model": "mini", "adapters": others}))
        wanted = clip_of(load_generator(ModelChoice("mini", strengths=strengths)))
        assert np.array_equal(clip_of(load_generator(ModelChoice(adapters=tmp_path))), wanted)


def test_a_copy_of_the_model_folder_is_a_model(mini, tmp_path):
    folder = shutil.copytree(MINI, tmp_path / "copy")
    assert np.array_equal(clip_of(load_generator(ModelChoice(str(folder)))), clip_of(mini))


def test_best_of_keeps_the_seed_that_scores_best(mini):
    clips = [clip_of(mini, seed=seed) for seed in (5, 6, 7)]
    winner = best([measure(clip) for clip in clips])
    request, take = mini.best_of(3, mini.request(PROMPT, 5, **SMALL), lambda: None)
    assert request.seed == 5 + winner and np.array_equal(take.frames, clips[winner])
