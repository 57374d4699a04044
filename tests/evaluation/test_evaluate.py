import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from magictime_core.cli.evaluate import evaluate
from magictime_core.errors import MagicTimeError
from magictime_core.evaluation.comparison import notes, write_comparison
from magictime_core.evaluation.plan import plan_metrics
from magictime_core.evaluation.scores import score_changes
from magictime_core.evaluation.sets import find_sets, prompts_of
from magictime_core.pipeline.prompt_lists import Prompt
from magictime_core.video.score.measure import measure
from magictime_core.video.write import read_settings, write_video
from tests.evaluation.clips import CONTROLS, growing, write_methods


@pytest.fixture(scope="module")
def methods(tmp_path_factory):
    return write_methods(tmp_path_factory.mktemp("clips 時間"))


def score(*sources):
    return score_changes(find_sets(sources), None, lambda items, label: items)


@pytest.mark.parametrize("name", ["clip.mp4", "clip.webm", "clip.gif", "frames"])
def test_a_file_scores_as_its_frames_do(tmp_path, name):
    write_video(tmp_path / name, growing(size=256), 8)
    scores = score(tmp_path / name).sets[0].scores
    assert {name: each.value for name, each in scores.items()} == pytest.approx(measure(growing())._asdict(), abs=0.03)


@pytest.mark.parametrize("suffix", [".webp", ".png"])
def test_animated_pictures_as_comfyui_saves_them_are_one_clip_each(tmp_path, suffix):
    clips = {"ComfyUI_00001_": growing(), "ComfyUI_00002_": CONTROLS["pan"](growing())}
    for name, clip in clips.items():
        first, *others = map(Image.fromarray, clip)
        first.save(tmp_path / f"{name}{suffix}", save_all=True, append_images=others, duration=125)
    expected = {name: measure(clip).score for name, clip in clips.items()}
    assert score(tmp_path).sets[0].values["score"] == pytest.approx(expected, abs=0.05)


def test_one_clip_needs_no_torch_and_no_network(methods, magictime, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    result = magictime("evaluate", methods[1] / "rose.mp4")
    assert 0 < result.stdout.find("score") < result.stdout.find("amplitude") < result.stdout.find("coherence")
    assert " torch\n" not in result.stderr and "huggingface" not in result.stderr


def test_folders_are_compared_in_pairs(methods, magictime):
    report = json.loads(magictime("evaluate", *methods, "--json").stdout)
    plain, magic = report["sets"]
    assert (plain["name"], magic["name"]) == ("plain", "magic")
    gains = [b["amplitude"] - a["amplitude"] for a, b in zip(plain["clips"], magic["clips"])]
    difference = magic["differences"]["amplitude"]
    assert 0.1 < difference["low"] < difference["value"] == pytest.approx(np.mean(gains))
    assert difference["samples"] == 4 and set(report["protocol"]) == {"score", "amplitude", "coherence"}
    assert all(a["score"] < 0.05 < 0.5 < b["score"] for a, b in zip(plain["clips"], magic["clips"]))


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
    assert page.evaluate("[...document.images].filter(i => i.naturalWidth).length") == 8
    assert "already exists" in magictime(*arguments, "--page", tmp_path / "page.html", ok=False).stderr


def test_on_a_phone_the_page_leads_with_the_score_and_plays_rows_in_step(methods, page, tmp_path):
    write_video(tmp_path / "short/rose.mp4", growing()[::5], 8)
    evaluate([*methods, tmp_path / "short"], page=tmp_path / "page.html")
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto((tmp_path / "page.html").as_uri())
    assert page.locator("tr:has(td) th").all_inner_texts() == ["magic", "short", "plain"]
    assert page.evaluate(
        "[document.documentElement, ...document.querySelectorAll('.wide')].every(e => e.scrollWidth <= e.clientWidth)"
    )

    row = page.locator("section", has_text="rose")
    assert row.locator(".best figcaption").inner_text().startswith("magic")

    def frames():
        return row.locator("img").evaluate_all(
            """sheets => sheets.map(sheet => {
                const box = sheet.parentNode.getBoundingClientRect();
                return Math.round((box.top - sheet.getBoundingClientRect().top) / box.height);
            })"""
        )

    row.scroll_into_view_if_needed()
    page.wait_for_function("slider => slider.value > 0", arg=row.get_by_role("slider").element_handle())
    row.get_by_role("slider").fill("9")
    row.get_by_label("Next frame").click()
    page.wait_for_timeout(300)
    assert frames() == [10, 10, 2] and row.locator("output").inner_text() == "11 / 16"
    row.get_by_role("slider").fill("0")
    row.get_by_label("Previous frame").click()
    assert frames() == [15, 15, 3]


def test_the_page_holds_no_path(methods, tmp_path):
    folder = shutil.copytree(methods[1], tmp_path / "private/clips")
    (folder / "empty.mp4").touch()
    report = score(folder, methods[0], folder / "rose.mp4")
    report.skipped["FID"] = f"Cannot read {folder}."
    write_comparison(tmp_path / "page.html", report, [])
    text = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "empty.mp4" in text and "FID was not measured" in text and "private" not in text


def test_a_page_replaces_only_our_own_unedited_page(methods, tmp_path):
    path, clips = tmp_path / "page.html", [methods[1] / "rose.mp4"]
    earlier = b"<title>Clips compared</title> as the last release wrote it"
    path.write_bytes(earlier)
    for _ in range(2):
        evaluate(clips, page=path, overwrite=True)
    assert (tmp_path / "page.old.html").read_bytes() == earlier
    for content in path.read_bytes() + b"My notes", b"My own page":
        path.write_bytes(content)
        with pytest.raises(MagicTimeError, match="never replaced"):
            evaluate(clips, page=path, overwrite=True)
        assert path.read_bytes() == content
    with pytest.raises(MagicTimeError, match="is an input"):
        evaluate(clips, prompts=path, page=path, overwrite=True)


def test_an_option_without_effect_says_why(methods, tmp_path, caplog):
    (tmp_path / "prompts.csv").write_text("videoid,name\nrose,a rose\ntulip,a tulip\n")
    idle = {"reference": methods[0], "prompts": tmp_path / "prompts.csv", "cache": tmp_path, "device": "cpu"}
    evaluate([methods[1]], page=tmp_path / "page.html")
    assert not caplog.text
    evaluate([methods[1]], metrics="none", overwrite=True, **idle)
    assert {message.split()[0] for message in caplog.messages} >= {f"--{name}" for name in [*idle, "overwrite"]}
    assert "belong to no clip, such as 'tulip'" in caplog.text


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
            *(f"{kind}_strength" for kind in ("spatial", "temporal", "text")),
            *("hashes", "tags"),
        }
        assert (base["tags"], adapted["tags"]) == ("on", "auto")  # so both have the adapters' tags
        assert (base["seed"], base["temporal_strength"]) == (run - 1, 0)
    assert report["sets"][0]["clips"][0]["coherence"] != report["sets"][1]["clips"][0]["coherence"]

    assert "already exists" in magictime(*arguments, ok=False).stderr
    kept = out / "base/1/flower_01.mp4"
    written = kept.stat().st_mtime_ns
    (out / "base/2/flower_01.mp4").unlink()
    assert json.loads(magictime(*arguments, "--resume").stdout) == report and kept.stat().st_mtime_ns == written
    assert "seed was 0, and is now 9" in magictime(*arguments, "--resume", "--seed", 9, ok=False).stderr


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
    for mistake, message in (tmp_path, "holds no adapter"), (recipes[0], "a name of its own"):
        with pytest.raises(MagicTimeError, match=message):
            evaluate(adapters=[mistake, recipes[0]], **options)
    assert not out.exists()
    evaluate(adapters=recipes, as_json=True, **options)
    whole, still = json.loads(capsys.readouterr().out)["sets"]
    assert (whole["name"], still["name"]) == ("whole-out", "no T-out")
    assert still["differences"]["amplitude"]["value"] < -0.05
    assert [read_settings(path)["seed"] for path in out.rglob("*.mp4")] == [0, 0]
    assert [each.name for each in find_sets([out])] == ["no T-out", "whole-out"]


def test_generated_pairs_are_never_pooled_and_a_missing_clip_is_noted(tmp_path, caplog):
    for name in "stray", "base/1/rose", "base/1/ice", "adapters/1/rose":
        write_video(tmp_path / f"{name}.mp4", growing(), 8)
    report = score(tmp_path)
    assert [scored.name for scored in report.sets] == ["base", "adapters"]
    assert any("only the 1 in both" in note for note in notes(report)) and "stray.mp4 is left out" in caplog.text


@pytest.mark.slow
def test_resuming_never_mixes_in_adapters_that_were_trained_again(tmp_path):
    from magictime_core.weights.adapter_files import read_adapter, write_adapter
    from magictime_core.weights.models import MINI
    from magictime_core.weights.recognise import find_adapters

    adapter, file = read_adapter(find_adapters(MINI)["text"], "text"), tmp_path / "mine/text.safetensors"
    write_adapter(file, adapter)
    (tmp_path / "prompts.txt").write_text("a red flower blooms")
    paths = {"prompts": tmp_path / "prompts.txt", "out": tmp_path / "out", "adapters": [file.parent]}
    options = {"model": "mini", "runs": 1, "steps": 1, "metrics": "none", "resume": True, **paths}
    evaluate(**options)
    evaluate(**options)
    write_adapter(file, replace(adapter, layers={k: replace(v, up=v.up + 1) for k, v in adapter.layers.items()}))
    with pytest.raises(MagicTimeError, match="the text adapter has other contents"):
        evaluate(**options)


@pytest.mark.slow
def test_runs_left_from_a_larger_evaluation_are_refused_or_removed(tmp_path):
    (tmp_path / "prompts.txt").write_text("a red flower blooms")
    options = {"prompts": tmp_path / "prompts.txt", "out": tmp_path / "out", "metrics": "none"}
    options |= {"model": "mini", "steps": 1, "frames": 2}
    evaluate(runs=2, **options)
    with pytest.raises(MagicTimeError, match="from an earlier evaluation"):
        evaluate(runs=1, resume=True, **options)
    evaluate(runs=1, overwrite=True, **options)
    assert [run.name for run in (tmp_path / "out").glob("*/*")] == ["1", "1"]
