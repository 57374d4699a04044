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

from magictime_core import Pipeline
from magictime_core.cli import app
from magictime_core.errors import MagicTimeError
from magictime_core.pipeline.options import parse_size
from magictime_core.video.clips import Clip
from magictime_core.video.read import probe, stream_frames
from magictime_core.video.score.measure import measure
from magictime_core.video.write import read_settings
from magictime_core.weights.adapter_files import read_adapter, write_adapter
from magictime_core.weights.models import MINI
from magictime_core.weights.recognise import find_adapters
from tests.harness.comfyui import ROOT
from tests.harness.limits import memory_cap, sparse_file

PROMPT = "a red flower blooms"
SMALL = {"frames": 4, "size": 64, "steps": 2}
QUICK = ["--model", "mini", "--frames", "4", "--size", "64x72", "--steps", "2"]


@pytest.fixture(scope="module")
def mini():
    return Pipeline.from_pretrained("mini")


def generate(*arguments):
    return CliRunner().invoke(app, ["generate", *map(str, arguments)], catch_exceptions=False).stdout


def clip_of(pipeline, prompt=PROMPT, **options):
    return pipeline(prompt, **SMALL | options).frames


@pytest.mark.slow
def test_the_demo_writes_a_time_lapse_with_its_settings(magictime, tmp_path):
    out = tmp_path / "my clips" / "цветок.mp4"
    result = magictime("generate", PROMPT, "--model", "mini", "--seed", 3, "--out", out, "--json")
    info, (reported,) = probe(Clip(out)), json.loads(result.stdout)["clips"]
    assert (info.frames, info.fps) == (16, pytest.approx(8))
    wanted = {"prompt": PROMPT, "seed": 3, "model": "mini", "temporal_strength": 1}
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
        assert [clip["prompt"] for clip in json.loads(generate(*arguments))["clips"]] == made
    with pytest.raises(MagicTimeError, match=r"0001-a-bud.* cfg was 2.0, and is now 3.0"):
        generate(*arguments, "--cfg", 3)


def test_nothing_is_overwritten_unasked(tmp_path):
    out = tmp_path / "clip.mp4"
    generate(PROMPT, *QUICK, "--out", out)
    with pytest.raises(MagicTimeError, match="already exists"):
        generate(PROMPT, *QUICK, "--seed", 1, "--out", out)
    assert read_settings(out)["seed"] == 0
    generate(PROMPT, *QUICK, "--seed", 1, "--out", out, "--overwrite")
    assert read_settings(out)["seed"] == 1


@pytest.mark.parametrize("name", ["clip.mp4", "clip.webm", "clip.gif", "frames"])
def test_a_clip_that_is_edited_or_not_ours_is_never_replaced(mini, tmp_path, name):
    out = mini(PROMPT, **SMALL).save(tmp_path / name)
    edited = out / "00001.png" if out.is_dir() else out
    for content in edited.read_bytes() + b"\0", b"mine":
        edited.write_bytes(content)
        with pytest.raises(MagicTimeError, match="never replaced"):
            generate(PROMPT, *QUICK, "--out", out, "--overwrite")
        assert edited.read_bytes() == content


@pytest.mark.parametrize("option", ["--restyle", "--from", "--start-image"])
def test_an_input_is_never_the_output(mini, tmp_path, option):
    out = mini(PROMPT, **SMALL).save(tmp_path / "clip.gif")
    with pytest.raises(MagicTimeError, match="is an input"):
        generate(PROMPT, *QUICK, option, out, "--out", out, "--overwrite")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([PROMPT, "--size", "100x100", "--upscale", 1], "multiples of 8"),
        ([PROMPT, "--size", "big"], "width and a height"),
        ([PROMPT, "--steps", "0"], "steps must be"),
        ([PROMPT, "--shift", "5"], "flow-matching"),
        ([PROMPT, "--high-noise-cfg", "5"], "two experts"),
        (["(ice:nan)"], "not a finite number"),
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
        ([PROMPT, "--size", "99992x99992"], "from 2 to 16,384"),
        ([PROMPT, "--steps", 10**9], "steps must be"),
        ([PROMPT, "--seconds", 3601], "3,600 seconds"),
        ([PROMPT, "--fps", 241], "to 240"),
        ([PROMPT, *["--then", "more"] * 100], "100 chapters"),
        ([PROMPT, "--then", "a" + " -> b" * 32], "32 stages"),
        ([PROMPT, "--start-image", "vast.png"], "vast.png has over 178 megapixels"),
        (["x" * 10_001], "10,000 characters"),
        (["--prompts", "long.txt"], "long.txt, line 3: .* 10,000 characters"),
        (["--prompts", "vast.txt"], "larger than 16 MiB"),
        *[(["--prompts", f"many.{kind}"], "over 100,000") for kind in ("txt", "csv", "json")],
    ],
)
def test_input_past_a_limit_is_refused_in_little_memory_before_any_download(oversized, monkeypatch, arguments, cause):
    monkeypatch.chdir(oversized)
    monkeypatch.delattr("magictime_core.pipeline.pipeline.load_backbone")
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


def test_a_frame_of_the_output_folder_is_no_input(mini, tmp_path):
    out = mini(PROMPT, **SMALL).save(tmp_path / "frames")
    with pytest.raises(MagicTimeError, match="is an input"):
        generate(PROMPT, *QUICK, "--start-image", out / "00003.png", "--out", out, "--overwrite")


def test_keywords_are_checked_like_options(mini):
    assert np.array_equal(clip_of(mini, seed=np.int64(1), cfg=np.float32(2), shift=None), clip_of(mini, seed=1))
    for keywords, cause in [
        ({"seed": 1.5}, "seed cannot be 1.5"),
        ({"lora": "a"}, "belongs in from_pretrained"),
        ({"stpes": 1}, "no option stpes"),
        ({"prompt": ["a", "b"]}, "one string"),
        ({"restyle": []}, "no frames"),
        ({"frames": 1, "best_of": 2}, "more than one frame"),
    ]:
        with pytest.raises(MagicTimeError, match=cause):
            clip_of(mini, **keywords)


def test_one_seed_gives_one_clip_whatever_ran_before(mini):
    first = clip_of(mini, seed=1)
    assert not np.array_equal(clip_of(mini, seed=2), first)
    clip_of(mini, "a blue plant grows", size=(80, 64))
    assert np.array_equal(clip_of(mini, seed=1), first)


def test_the_end_of_a_long_prompt_counts_unless_official(mini):
    endings = ["slowly " * 80 + ending for ending in (PROMPT, "a blue tower is built")]
    assert not np.array_equal(*(clip_of(mini, prompt) for prompt in endings))
    assert np.array_equal(*(clip_of(mini, prompt, official=True) for prompt in endings))


def test_short_of_memory_the_clip_is_the_same(mini, monkeypatch):
    ample = clip_of(mini)
    for module in "backbones.sd15.backbone", "backbones.sd15.pictures":
        monkeypatch.setattr(f"magictime_core.{module}.spare_memory", lambda device: 0)
    assert np.abs(clip_of(mini).astype(int) - ample).max() <= 1


def test_a_vae_that_overflows_in_half_precision_is_retried_in_float32():
    backbone, latents = Pipeline.from_pretrained("mini").backbone, torch.randn(4, 1, 8, 8)
    backbone.vae.half().decoder.conv_in.bias.fill_(65_000)
    backbone.vae.decoder.mid.block_1.conv2.bias.fill_(65_000)
    assert backbone.decode(latents).isfinite().all()
    assert backbone.vae.decoder.conv_in.bias.dtype == torch.float32


def test_a_folder_of_adapters_knows_its_model(mini, tmp_path):
    temporal = read_adapter(find_adapters(MINI)["temporal"], "temporal")
    for others, strengths in ("keep", {}), ("none", {"spatial_strength": 0, "text_strength": 0}):
        write_adapter(
            tmp_path / "t.safetensors",
            replace(temporal, base={"model": "mini", "adapters": others, "mini_adapters": "2"}),
        )
        wanted = clip_of(Pipeline.from_pretrained("mini", **strengths))
        assert np.array_equal(clip_of(Pipeline.from_pretrained(adapters=tmp_path)), wanted)


def test_a_copy_of_the_model_folder_is_a_model(mini, tmp_path):
    folder = shutil.copytree(MINI, tmp_path / "copy")
    assert np.array_equal(clip_of(Pipeline.from_pretrained(folder)), clip_of(mini))


def test_best_of_keeps_the_seed_that_scores_best(mini):
    clips = [clip_of(mini, seed=seed) for seed in (5, 6, 7)]
    scores = {seed: measure(clip).score for seed, clip in zip((5, 6, 7), clips)}
    winner, video = max(scores, key=scores.get), mini(PROMPT, seed=5, best_of=3, **SMALL)
    assert video.scores == [scores] and video.record["seed"] == winner
    assert np.array_equal(video.frames, clips[winner - 5])


def test_a_list_sets_any_option_in_a_column(mini, tmp_path):
    (tmp_path / "list.csv").write_text(
        f"name,prompt,seconds,steps,temporal strength\na,{PROMPT},0.5,1,\nb,{PROMPT},,,0"
    )
    generate("--prompts", tmp_path / "list.csv", *QUICK, "--format", "png", "--out", tmp_path)
    first, second = (np.stack(list(stream_frames(Clip(tmp_path / name)))) for name in "ab")
    assert np.array_equal(first, clip_of(mini, size="64x72", seconds=0.5, steps=1)) and len(first) == 12
    assert np.array_equal(second, clip_of(Pipeline.from_pretrained("mini", temporal_strength=0), size="64x72"))


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"cfg": 1, "negative": "blurred"}, "negative prompt has no effect"),
        ({"cfg": 8}, "does best at a cfg of 2"),
        ({"cfg": 0.5}, "acts as 1"),
        ({"negative": "embedding:bad"}, "only in ComfyUI"),
        ({"size": 256, "upscale": 1, "frames": 1, "steps": 1}, "learned at 96x96"),
    ],
)
def test_what_has_no_effect_or_was_never_learned_draws_a_warning(mini, caplog, options, warning):
    clip_of(mini, **options)
    assert warning in caplog.text
