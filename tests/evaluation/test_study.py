"""The participants here are scripts. Their answers test the arithmetic, and are no study."""

import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from magictime_core.cli.study import make, tally
from magictime_core.errors import MagicTimeError
from magictime_core.evaluation.sets import sample_frames
from magictime_core.evaluation.study import CRITERIA, Key, read_document
from magictime_core.evaluation.tally import count_answers
from magictime_core.video.clips import Clip
from magictime_core.video.read import probe
from magictime_core.video.score.measure import measure
from tests.evaluation.clips import write_methods
from tests.harness.comfyui import ROOT
from tests.harness.limits import memory_cap, sparse_file

MARKUP = "</script><img src=x onerror=\"document.title='run'\"> {{ 7*7 }} é"
STORED = ROOT / "tests/fixtures/formats/study-1"


@pytest.fixture(scope="module")
def methods(tmp_path_factory):
    return write_methods(tmp_path_factory.mktemp("methods"), ["rose", "ice", "tower"])


@pytest.fixture(scope="module")
def studies(methods, tmp_path_factory):
    root = tmp_path_factory.mktemp("étude 研究")
    (root / "prompts.json").write_text(json.dumps([{"name": "rose", "prompt": MARKUP}]))
    for form in "pick", "rate":
        make(list(methods), out=root / form, form=form, prompts=root / "prompts.json")
    return root


def key_of(folder):
    return read_document(folder / "key.json", Key, "a key")


def picks(key, participant, method):
    answers = {f"{criterion}/{q.id}": q.clips[method] for criterion in CRITERIA for q in key.questions}
    return {"version": 1, "study": key.id, "participant": participant, "answers": answers}


def shown(page):
    return [re.search(r"(\w+)\.mp4", video.get_attribute("src"))[1] for video in page.locator("video").all()]


def test_nothing_that_participants_get_names_a_method(studies):
    folder = studies / "pick"
    for path in filter(lambda path: path.is_file(), (folder / "page").rglob("*")):
        assert not re.search(
            rb"plain|magic(?!time_format|time-seal)", path.name.encode() + path.read_bytes(), re.IGNORECASE
        )
    key = key_of(folder)
    for question in key.questions:
        plain, magic = (Clip(folder / "page/clips" / f"{clip}.mp4") for clip in question.clips)
        assert probe(plain).width == probe(magic).width
        assert measure(sample_frames(plain, 128)).amplitude < 0.05 < measure(sample_frames(magic, 128)).amplitude
    assert key.methods == ["plain", "magic"]


@pytest.mark.parametrize("form", ["pick", "rate"])
def test_a_participant_answers_in_chromium_and_is_counted(studies, page, magictime, form):
    folder, prompts = studies / form, set()
    key = key_of(folder)
    favourites = {question.clips[1] for question in key.questions}
    page.goto((folder / "page/index.html").as_uri())
    page.click("#next")
    assert page.inner_text("#progress") == "1 of 3", "an unanswered question cannot be passed"
    for _ in key.questions:
        page.wait_for_function("[...document.querySelectorAll('video')].every(video => video.currentTime > 0)")
        prompts.add(page.inner_text("#prompt"))
        clips = shown(page)
        for criterion in page.locator("fieldset").all():
            for position, clip in enumerate(clips):
                if form == "rate":
                    criterion.locator("div").nth(position).get_by_label("5" if clip in favourites else "2").check()
                elif clip in favourites:
                    criterion.get_by_label("AB"[position]).check()
        page.reload()
        assert shown(page) == clips
        page.click("#next")
    for name in "first.json", "again.json":
        with page.expect_download() as download:
            page.click("#save")
        download.value.save_as(folder / "answers" / name)

    assert prompts == {MARKUP, "a ice", "a tower"} and page.title() != "run"
    counted = json.loads(magictime("study", "tally", folder, "--json").stdout)
    assert counted["participants"] == 1 and "duplicate" in counted["set_aside"][0]["reason"]
    expected = {"plain": 0, "magic": 1} if form == "pick" else {"plain": 2, "magic": 5}
    found = {name: {k: v["value"] for k, v in row.items()} for name, row in counted["results"].items()}
    assert found == dict.fromkeys(CRITERIA, expected)


def test_each_participant_gets_an_order_of_their_own(studies, page):
    page.goto((studies / "pick/page/index.html").as_uri())
    firsts = set()
    for _ in range(150):  # one of the six clips is missed by chance once in 10^11 runs
        firsts.add(shown(page)[0])
        if len(firsts) == 6:
            break
        page.evaluate("localStorage.clear()")
        page.reload()
    assert len(firsts) == 6


def answer_all(page):
    for criterion in page.locator("fieldset").all():
        criterion.get_by_label("A").check()
    page.click("#next")


def test_on_a_phone_the_videos_stay_in_view_and_the_last_screen_leads_back(studies, page):
    page.set_viewport_size({"width": 360, "height": 640})
    page.goto((studies / "pick/page/index.html").as_uri())
    fits = "(prompt, text) => { prompt.textContent = text; return prompt.scrollHeight <= prompt.clientHeight }"
    assert page.locator("#prompt").evaluate(fits, "The buds swell, and their petals open. " * 7)  # as the paper's are
    last = page.locator("label").last
    last.check()
    boxes = [each.bounding_box() for each in page.locator("#prompt, video").all()]
    assert all(box["y"] >= 0 and box["y"] + box["height"] <= last.bounding_box()["y"] for box in boxes)
    assert last.bounding_box()["height"] >= 44 and page.evaluate("scrollY") > 0
    for _ in range(3):
        answer_all(page)
    page.click("#review")
    assert page.inner_text("#progress") == "3 of 3" and page.locator(":checked").count() == len(CRITERIA)


def test_an_older_tab_erases_nothing(studies, page):
    older = page.context.new_page()
    for tab in older, page:
        tab.goto((studies / "pick/page/index.html").as_uri())
    answer_all(page)
    older.get_by_text("2 of 3").wait_for()
    older.locator("label").first.check()
    page.reload()
    assert page.inner_text("#progress") == "2 of 3"
    page.click("#back")
    assert page.locator(":checked").count() == len(CRITERIA)


def test_a_video_that_fails_to_load_gets_no_votes(studies, page, tmp_path):
    folder = shutil.copytree(studies / "pick/page", tmp_path / "page")
    for question in key_of(studies / "pick").questions:
        (folder / "clips" / f"{question.clips[0]}.mp4").unlink()
    page.goto((folder / "index.html").as_uri())
    page.get_by_text("did not load").wait_for()
    assert page.is_disabled("#next") and page.get_by_role("radio").first.is_disabled()


def test_the_plot_is_drawn_again_unless_it_was_edited(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "study")
    plot, answers = folder / "tally.svg", folder / "scripted-answers.json"
    plot.write_text("<svg>Share of picks, with 95% intervals. Participants: 1. As the last release drew it.</svg>")
    for _ in range(2):
        tally(folder, answers)
    assert "last release" in (folder / "tally.old.svg").read_text()
    plot.write_bytes(edited := plot.read_bytes().replace(b"#6aa6d8", b"crimson"))
    for options in {}, {"plot": plot, "overwrite": True}:
        with pytest.raises(MagicTimeError, match="never replaced"):
            tally(folder, answers, **options)
    assert plot.read_bytes() == edited


def test_clips_that_a_study_cannot_use_are_named(methods, tmp_path, caplog):
    fewer = shutil.copytree(methods[0], tmp_path / "fewer", ignore=shutil.ignore_patterns("ice*", "tower*"))
    make([fewer, methods[1]], out=tmp_path / "study")
    assert "not every method has them: ice, tower" in caplog.text


def test_the_tally_sets_bad_files_aside_and_plots_the_rest(studies, magictime, tmp_path):
    key = key_of(studies / "pick")
    files = {f"{number}.json": picks(key, f"p{number}", int(number < 15)) for number in range(20)}
    files["twice.json"] = picks(key, "p0", 0)
    files["0-unfinished.json"] = picks(key, "p1", 0) | {"answers": {}}
    files["elsewhere.json"] = picks(key, "q", 0) | {"study": "other"}
    files["edited.json"] = picks(key, "r", 0) | {"answers": dict.fromkeys(picks(key, "r", 0)["answers"], "x")}
    files["future.json"] = picks(key, "s", 0) | {"version": 2}
    for name, document in files.items():
        (tmp_path / name).write_text(json.dumps(document), encoding="utf-8-sig")
    (tmp_path / "letter.doc").write_bytes(b"\xd0\xcf\x11\xe0" + bytes(20))

    plot = studies / "plot.svg"
    printed = magictime("study", "tally", studies / "pick", "--answers", tmp_path, "--plot", plot).stdout
    assert "Participants: 20." in printed and printed.count("Set aside") == 6
    for reason in "duplicate", "incomplete", "another study", "does not offer", "format version 2", "not UTF-8":
        assert reason in printed
    share = "75% [54%, 96%]"  # 15 of 20, give or take 2.093 standard errors
    assert share in printed and list(ElementTree.parse(plot).getroot().itertext()).count(share) == len(CRITERIA)


def test_a_study_that_nobody_took_has_no_result(studies, magictime, tmp_path):
    assert "no answers" in magictime("study", "tally", studies / "pick", "--answers", tmp_path, ok=False).stderr


def test_a_key_is_never_overwritten(studies, methods, magictime):
    before = key_of(studies / "pick")
    assert "already exists" in magictime("study", "make", *methods, "--out", studies / "pick", ok=False).stderr
    assert key_of(studies / "pick") == before


def test_a_broken_clip_leaves_no_half_made_study(methods, magictime, tmp_path):
    broken = shutil.copytree(methods[0], tmp_path / "broken")
    (broken / "ice.mp4").write_bytes(b"")
    assert "ice.mp4" in magictime("study", "make", methods[1], broken, "--out", tmp_path / "out", ok=False).stderr
    assert list(tmp_path.iterdir()) == [broken]


def test_of_two_runs_on_one_folder_one_makes_a_whole_study(methods, tmp_path):
    command = [sys.executable, "-m", "magictime_core.cli", "study", "make", *methods, "--out", tmp_path / "out"]
    with ThreadPoolExecutor() as threads:
        runs = list(threads.map(lambda _: subprocess.run(command, cwd=ROOT, capture_output=True), range(2)))
    assert sorted(run.returncode for run in runs) == [0, 1] and not any(b"Traceback" in run.stderr for run in runs)
    listed = {clip for question in key_of(tmp_path / "out").questions for clip in question.clips}
    assert {path.stem for path in tmp_path.rglob("*.mp4")} == listed


def test_a_huge_file_among_the_answers_is_set_aside_unread(tmp_path):
    huge = sparse_file(tmp_path / "huge.json", 1 << 28)
    with memory_cap(100):
        counted = count_answers(key_of(STORED), [huge, STORED / "scripted-answers.json"])
    assert counted.participants == 1 and "16 MiB" in counted.set_aside[huge]


def test_the_first_stored_format_still_opens():
    counted = count_answers(key_of(STORED), [STORED / "scripted-answers.json"])
    assert [row["adapters"].value for row in counted.results.values()] == [0, 0, 1, 1]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["version", "study", "participant", "answers", "visual quality/q"]), JSON)
def test_any_damage_to_a_file_of_answers_is_counted_or_explained(tmp_path_factory, field, value):
    document = json.loads((STORED / "scripted-answers.json").read_text())
    (document if field in document else document["answers"])[field] = value
    path = tmp_path_factory.getbasetemp() / "damaged.json"
    path.write_text(json.dumps(document))
    try:
        assert count_answers(key_of(STORED), [path]).participants == 1
    except MagicTimeError as error:
        assert "damaged.json" in str(error)
