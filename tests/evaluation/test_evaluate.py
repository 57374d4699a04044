import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from magictime_core.cli.evaluate import evaluate
from magictime_core.errors import MagicTimeError
from magictime_core.evaluation.change import measure
from magictime_core.evaluation.comparison import notes
from magictime_core.evaluation.plan import plan_metrics
from magictime_core.evaluation.scores import score_changes
from magictime_core.evaluation.sets import find_sets, prompts_of
from magictime_core.prompt_lists import Prompt
from magictime_core.video.write import read_settings, write_video
from tests.evaluation.clips import growing, write_methods


@pytest.fixture(scope="module")
def methods(tmp_path_factory):
    return write_methods(tmp_path_factory.mktemp("clips 時間"))


def score(*sources):
    return score_changes(find_sets(sources), None, lambda items, label: items)


@pytest.mark.parametrize("name", ["clip.mp4", "clip.webm", "clip.gif", "frames"])
def test_a_file_scores_as_its_frames_do(tmp_path, name):
    write_video(tmp_path / name, growing(size=256), 8)
    scores = score(tmp_path / name).sets[0].scores
    assert (scores["amplitude"].value, scores["coherence"].value) == pytest.approx(measure(growing()), abs=0.03)


def test_one_clip_needs_no_torch_and_no_network(methods, magictime, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    result = magictime("evaluate", methods[1] / "rose.mp4")
    assert "amplitude" in result.stdout and "coherence" in result.stdout
    assert " torch\n" not in result.stderr and "huggingface" not in result.stderr


def test_folders_are_compared_in_pairs(methods, magictime):
    report = json.loads(magictime("evaluate", *methods, "--json").stdout)
    plain, magic = report["sets"]
    assert (plain["name"], magic["name"]) == ("plain", "magic")
    gains = [b["amplitude"] - a["amplitude"] for a, b in zip(plain["clips"], magic["clips"])]
    difference = magic["differences"]["amplitude"]
    assert 0.1 < difference["low"] < difference["value"] == pytest.approx(np.mean(gains))
    assert difference["samples"] == 4 and set(report["protocol"]) == {"amplitude", "coherence"}


def test_unreadable_clips_are_listed_and_leave_the_mean_alone(methods, magictime, tmp_path):
    folder = shutil.copytree(methods[1], tmp_path / "clips")
    (folder / "empty.mp4").touch()
    (folder / "text.mov").write_text("no video")
    (folder / "cut short.mp4").write_bytes((folder / "rose.mp4").read_bytes()[:300])
    write_video(folder / "still.mp4", growing()[:1], 8)
    scored = score(folder).sets[0]
    assert len(scored.unreadable) == 4 and scored.scores == score(methods[1]).sets[0].scores
    assert magictime("evaluate", folder).stdout.count("Not scored") == 4
    assert "empty.mp4" in magictime("evaluate", folder / "empty.mp4", ok=False).stderr


def test_runs_of_one_prompt_are_one_sample_and_like_names_stay_apart(methods, tmp_path):
    for folder in "a/out/1", "a/out/2", "b/out/1":
        shutil.copytree(methods[1], tmp_path / folder)
    shutil.copy(methods[0] / "rose.mp4", tmp_path / "b/out/1/rose.mov")
    first, second = score(tmp_path / "a/out", tmp_path / "b/out").sets
    assert (first.name, len(first.clips), first.scores["amplitude"].samples) == ("a/out", 8, 4)
    assert len(second.clips) == 5 and second.differences["amplitude"].samples == 3


def test_prompts_are_found_by_name_then_in_the_clip_then_by_position(tmp_path):
    write_video(tmp_path / "2.mp4", growing(), 8, {"prompt": "metamorphic, time-lapse, recorded"})
    write_video(tmp_path / "10.mp4", growing(), 8)
    [clips] = find_sets([tmp_path])
    assert prompts_of(clips, [Prompt("named", "2"), Prompt("unrelated", "x")]) == {"2": "named"}
    assert prompts_of(clips, [Prompt("first"), Prompt("second")]) == {"2": "recorded", "10": "second"}
    assert prompts_of(clips, [Prompt("too few")]) == {"2": "recorded"}


def test_the_page_shows_clips_side_by_side_and_text_as_text(methods, magictime, page, tmp_path):
    (tmp_path / "prompts.csv").write_text("videoid,name\nrose,<script>document.title='run'</script>\n")
    arguments = "evaluate", *methods, "--prompts", tmp_path / "prompts.csv", "--metrics", "none"
    magictime(*arguments, "--page", tmp_path / "page.html")
    page.goto((tmp_path / "page.html").as_uri())
    assert "rose: <script>document.title='run'</script>" in page.locator("h2").all_inner_texts()
    left, right = (figure.bounding_box() for figure in page.locator("figure").all()[:2])
    assert left["y"] == right["y"] and left["x"] < right["x"]
    assert page.evaluate("[...document.images].filter(i => i.naturalWidth && i.getAnimations().length).length") == 8
    assert "already exists" in magictime(*arguments, "--page", tmp_path / "page.html", ok=False).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name the clips"),
        (["absent"], "absent does not exist"),
        (["."], "no videos"),
        ([".", "--steps=2"], "--out"),
        ([".", "--runs=2"], "--out"),
    ],
)
def test_mistakes_get_one_message(magictime, tmp_path, arguments, message):
    assert message in magictime("evaluate", *arguments, cwd=tmp_path, ok=False).stderr


def test_the_metrics_follow_the_inputs_unless_named():
    def planned(names, reference, prompts, image=None):
        return {each.metric: each.by_name for each in plan_metrics(names, reference, prompts, image, None, None)}

    assert planned(None, False, False) == planned("none", True, True) == {}
    assert planned(None, True, True, "resnet") == {"FID": True, "FVD": False, "CLIPSIM": False}
    assert planned("Fvd, clipsim", True, False) == {"FVD": True, "CLIPSIM": True}
    for names, message in ("fid", "--reference"), ("psnr", "no metric called psnr"):
        with pytest.raises(MagicTimeError, match=message):
            planned(names, False, False)


@pytest.mark.slow
def test_a_prompt_file_is_generated_in_pairs_in_the_benchmarks_layout(magictime, tmp_path):
    (tmp_path / "bench.csv").write_text("videoid,name,sub_category\nflower_01,a red flower blooms,plant\n")
    out = tmp_path / "out"
    arguments = ["evaluate", "--prompts", tmp_path / "bench.csv", "--out", out, "--model", "mini", "--runs", 2]
    arguments += ["--steps", 2, "--metrics", "none", "--json"]
    report = json.loads(magictime(*arguments).stdout)
    assert [each["name"] for each in report["sets"]] == ["base", "adapters"]
    assert len(list(out.rglob("*.mp4"))) == 4
    for run in 1, 2:
        base, adapted = (read_settings(out / method / f"{run}/flower_01.mp4") for method in ("base", "adapters"))
        assert {key for key in base if base[key] != adapted[key]} == {
            f"{kind}_strength" for kind in ("spatial", "temporal", "text")
        }
        assert (base["seed"], base["temporal_strength"]) == (run - 1, 0)
    assert report["sets"][0]["clips"][0]["coherence"] != report["sets"][1]["clips"][0]["coherence"]

    assert "already exists" in magictime(*arguments, ok=False).stderr
    kept = out / "base/1/flower_01.mp4"
    written = kept.stat().st_mtime_ns
    (out / "base/2/flower_01.mp4").unlink()
    assert json.loads(magictime(*arguments, "--resume").stdout) == report and kept.stat().st_mtime_ns == written
    assert "other settings" in magictime(*arguments, "--resume", "--seed", 9, ok=False).stderr


@pytest.mark.slow
def test_two_recipes_are_generated_on_the_same_seeds_and_stay_two_sets(tmp_path, capsys):
    from magictime_core.weights.models import MINI

    recipes = [tmp_path / "whole/out", tmp_path / "no T/out"]
    for folder in recipes:
        shutil.copytree(MINI, folder, ignore=lambda _, names: [name for name in names if "adapter" not in name])
    (recipes[1] / "temporal_adapter.safetensors").unlink()
    (tmp_path / "prompts.txt").write_text("a red flower blooms")
    out = tmp_path / "bench"
    options = {"prompts": tmp_path / "prompts.txt", "out": out, "runs": 1, "steps": 2, "metrics": "none"}
    for mistake, message in (tmp_path, "holds no adapters"), (recipes[0], "a name of its own"):
        with pytest.raises(MagicTimeError, match=message):
            evaluate(adapters=[mistake, recipes[0]], **options)
    assert not out.exists()
    evaluate(adapters=recipes, as_json=True, **options)
    whole, still = json.loads(capsys.readouterr().out)["sets"]
    assert (whole["name"], still["name"]) == ("whole-out", "no T-out")
    assert still["differences"]["amplitude"]["value"] < -0.05
    assert [read_settings(path)["seed"] for path in out.rglob("*.mp4")] == [0, 0]
    assert [each.name for each in find_sets([out])] == ["no T-out", "whole-out"]


def test_generated_pairs_are_never_pooled_and_a_missing_clip_is_noted(tmp_path):
    for name in "base/1/rose", "base/1/ice", "adapters/1/rose":
        write_video(tmp_path / f"{name}.mp4", growing(), 8)
    report = score(tmp_path)
    assert [scored.name for scored in report.sets] == ["base", "adapters"]
    assert any("only the 1 in both" in note for note in notes(report))


@pytest.mark.slow
def test_resuming_never_mixes_in_adapters_that_were_trained_again(tmp_path):
    from magictime_core.weights.adapter_files import find_adapters, read_adapter, write_adapter
    from magictime_core.weights.models import MINI

    adapter, file = read_adapter(find_adapters(MINI)["text"], "text"), tmp_path / "mine/text.safetensors"
    write_adapter(file, adapter)
    (tmp_path / "prompts.txt").write_text("a red flower blooms")
    paths = {"prompts": tmp_path / "prompts.txt", "out": tmp_path / "out", "adapters": [file.parent]}
    options = {"model": "mini", "runs": 1, "steps": 1, "metrics": "none", "resume": True, **paths}
    evaluate(**options)
    evaluate(**options)
    write_adapter(file, replace(adapter, layers={k: replace(v, up=v.up + 1) for k, v in adapter.layers.items()}))
    with pytest.raises(MagicTimeError, match="other settings or adapters"):
        evaluate(**options)
