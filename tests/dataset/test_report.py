import base64
import io

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from magictime_core.dataset.manifest import read_manifest
from magictime_core.dataset.pool import WorkerPool
from magictime_core.dataset.report import take_in_edits, write_report
from magictime_core.dataset.statistics import commonest, guess_category, histogram, word_cloud
from magictime_core.util.tables import read_comments, read_table, write_table
from magictime_core.video.analysis import analyse_clip, read_clean
from tests.dataset.footage import by_file, edit, raw_week, run, save, save_photos, shot
from training.config import load_config
from training.dry_run import plan

MARKUP = "</p><script>document.title = 'hacked'</script><img src=x> {{ 1 + 1 }}"


def test_statistics():
    assert histogram([0, 1.9, 2, 99], (0, 2, 5)) == [("0–2", 2), ("2–5", 1), ("5+", 1)]
    assert commonest("aaabcdefgh")[::6] == [("a", 3), ("the rest", 2)]
    assert word_cloud(["The rose and the bud", "Rose, rose; bud, ice"]) == [("bud", 2), ("rose", 3), ("ice", 1)]
    assert [*map(guess_category, ["Dough rises", "A nice houseplant", "A car"])] == ["food", "plants", "other"]


def test_any_training_folder_has_a_report(source):
    (source / "broken.mp4").touch()
    text = write_report(source, WorkerPool()).read_text(encoding="utf-8")
    assert text.count("data:image/webp") == 3 and "unreadable: Cannot read broken.mp4" in text


def card(page, name):
    return page.locator("article", has=page.get_by_role("heading", name=name))


def save_edits(page, folder):
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(folder / download.value.suggested_filename)


def save_table(page, folder):
    save_edits(page, folder)
    take_in_edits(folder)


def pixels(canvas):
    url = canvas.evaluate("canvas => canvas.toDataURL()")
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("RGB"), int)


def test_the_page_plays_the_frames_that_are_learned_from_and_says_what_is_not(source, out, page):
    week = save_photos(source / "week", raw_week())
    (week / "3.png").write_bytes(b"")
    save(source / "bud again.mp4", shot(0, size=(48, 32)))
    save(source / "flicker.mp4", (shot(8, 1) * np.tile([1, 0.8, 0.9, 0.85], 5)[:, None, None, None]).astype(np.uint8))
    run(source, out)
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", errors.append)
    page.goto((out / "report.html").as_uri())
    assert page.locator("#summary").inner_text() == "5 clips, 2 with a warning. 1 rejected."
    assert "These frames show no" in card(page, "flicker.mp4").inner_text()
    card(page, "bud again.mp4").scroll_into_view_if_needed()
    expect(card(page, "bud again.mp4").locator(".frames button")).to_have_count(32)
    assert "Its original, bud.mp4" in card(page, "bud again.mp4").inner_text()

    clip = next(each.clip for each in read_manifest(out).clips if each.caption == "week")
    analysis, shown = analyse_clip(clip), card(page, "week")
    indices, player = analysis.choose(16), shown.locator("frame-player").first
    assert player.get_attribute("frames") == " ".join(map(str, indices))
    assert "night" in shown.inner_text() and "3.png" in shown.inner_text()
    player.locator(".frames button").nth(14).click()
    page.keyboard.press("ArrowRight")
    assert page.locator("#viewer output").inner_text() == f"16 of 16: frame {indices[15]}"
    assert np.abs(pixels(page.locator("#viewer canvas")) - read_clean(clip, analysis, indices)[15]).mean() < 5
    page.keyboard.press("Escape")
    player.locator(".screen").click()
    player.locator(".frames button:nth-child(3)[aria-current]").wait_for(state="attached")
    assert not errors and [url for url in requests if not url.startswith("data:")] == [page.url]


def test_edits_on_the_page_outlive_a_reload_and_reach_trainer_and_build(source, out, captioner, page, magictime):
    run(source, out, captioner=captioner)
    edit(out / "clips.csv", "bud.mp4", **{"My Notes": '=1, "two"\nthree', "title": MARKUP})
    magictime("dataset", "report", out)
    before = by_file(out)
    page.set_viewport_size({"width": 375, "height": 667})
    page.goto((out / "report.html").as_uri())
    card(page, "bud.mp4").get_by_label("Caption").fill(caption := f"=花, {MARKUP}")
    card(page, "ice.mp4").get_by_label("Keep").uncheck()
    page.select_option("#group", "Rejected")
    assert page.locator("article").bounding_box()["y"] < 667
    card(page, "street.mp4").get_by_label("Keep").check()
    page.reload()
    assert page.locator("#status").inner_text() == "3 edits not saved" and page.title().startswith(out.name)
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    save_table(page, out)
    text = (out / "clips.csv").read_text(encoding="utf-8")
    assert text.startswith("\ufeff") and "My Notes" in text and "\"'=花" in text and "\"'=1" in text
    assert by_file(out)["bud.mp4"] == before["bud.mp4"] | {"name": caption, "keep": ""}
    assert by_file(out)["ice.mp4"] == before["ice.mp4"] | {"keep": "no"}
    for then in lambda: write_report(out, WorkerPool()), *[lambda: run(source, out, captioner=captioner)] * 2:
        assert [each.caption for each in read_manifest(out).clips] == [caption, "All about street."]
        then()
        page.reload()
        assert page.locator("#summary").inner_text() == "2 clips. 1 rejected." and not page.inner_text("#status")
    card(page, "ice.mp4").get_by_label("Keep").check()
    save_table(page, out)
    assert len(read_manifest(out).clips) == run(source, out, captioner=captioner).clips == 3


@pytest.mark.parametrize("reader", ["build", "report", "trainer"])
def test_an_outdated_page_keeps_what_a_spreadsheet_changed_since(source, out, page, caplog, reader):
    run(source, out)
    page.goto((out / "report.html").as_uri())
    for file in "bud.mp4", "ice.mp4", "street.mp4":
        edit(out / "clips.csv", file, name=f"{file} in the table", start_frame="1")
    card(page, "bud.mp4").get_by_label("Caption").fill("On the page")
    card(page, "ice.mp4").get_by_label("Keep").uncheck()
    card(page, "ice.mp4").get_by_label("Keep").check()
    save_edits(page, out)
    if reader == "trainer":
        plan(load_config(None, {"model": "mini", "data": out}))
    else:
        run(source, out) if reader == "build" else write_report(out, WorkerPool())
    assert [(each.caption, each.clip.start) for each in read_manifest(out).clips] == [
        (caption, 1) for caption in ("On the page", "ice.mp4 in the table", "street.mp4 in the table")
    ]
    assert 'replaces "bud.mp4 in the table"' in caplog.text and not list(out.glob("report-edits*"))


def test_comment_lines_outlive_a_build_and_the_pages_save(source, out, page):
    run(source, out)
    table, comments = out / "clips.csv", ["# shot in May; =check", f"# {MARKUP}, twice"]
    header, *rows = table.read_text(encoding="utf-8-sig").splitlines()
    quoted = '"{}"'.format(comments[1].replace('"', '""'))
    table.write_text("\n".join([comments[0], header, rows[0], f"{quoted},,", *rows[1:]]), encoding="utf-8")
    for _ in range(2):
        run(source, out)
        page.goto(write_report(out, WorkerPool()).as_uri())
        save_table(page, out)
        assert read_comments(table, "videoid") == comments and len(by_file(out)) == len(rows)


def test_a_plain_folder_gets_its_first_table_from_the_page(source, page):
    (source / "bud.txt").write_text("A bud")
    page.goto(write_report(source, WorkerPool()).as_uri())
    card(page, "ice.mp4").get_by_label("Caption").fill("Ice")
    card(page, "street.mp4").get_by_label("Keep").uncheck()
    save_table(page, source)
    assert [each.caption for each in read_manifest(source).clips] == ["A bud", "Ice"]


def test_two_thousand_clips_can_be_searched_and_saved(source, out, page):
    run(source, out)
    rows = read_table(out / "clips.csv", "videoid")
    many = [rows[number % 3] | {"videoid": f"c{number}", "name": f"caption {number}."} for number in range(2000)]
    write_table(out / "clips.csv", list(rows[0]), many)
    page.goto(write_report(out, WorkerPool()).as_uri())
    page.click("#next")
    assert page.inner_text("#shown") == "41–80 of 2000" and page.locator("article").count() == 40
    page.fill("#search", "1999.")
    page.get_by_label("Caption", exact=True).fill("The last")
    save_table(page, out)
    assert read_table(out / "clips.csv", "videoid") == [*many[:-1], many[-1] | {"name": "The last"}]
