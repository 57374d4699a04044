import pytest

from magictime_core.dataset.pool import WorkerPool
from magictime_core.dataset.report import write_report
from magictime_core.dataset.statistics import commonest, guess_category, histogram, word_cloud
from magictime_core.tables import read_table, write_table
from tests.dataset.footage import edit, run, save, shot

MARKUP = "</p><script>document.title = 'hacked'</script><img src=x> {{ 1 + 1 }}"


def test_statistics():
    assert histogram([0, 1.9, 2, 99], (0, 2, 5)) == [("0–2", 2), ("2–5", 1), ("5+", 1)]
    assert commonest("aaabcdefgh")[::6] == [("a", 3), ("the rest", 2)]
    assert word_cloud(["The rose and the bud", "Rose, rose; bud, ice"]) == [("bud", 2), ("rose", 3), ("ice", 1)]
    assert [*map(guess_category, ["Dough rises", "A nice houseplant", "A car"])] == ["food", "plants", "other"]


def test_any_training_folder_has_a_report(source):
    (source / "broken.mp4").touch()
    text = write_report(source, WorkerPool()).read_text(encoding="utf-8")
    assert text.count("data:image/webp") == 3 and "unreadable: Cannot read" in text


def test_the_page_shows_clips_rejections_and_figures(source, out, captioner, page, magictime):
    save(source / "two.mp4", shot(5), shot(6))
    run(source, out, captioner=captioner)
    edit(out / "clips.csv", "bud.mp4", name=MARKUP)
    magictime("dataset", "report", out)
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", errors.append)
    page.goto((out / "report.html").as_uri())
    assert page.locator("#summary").inner_text().startswith("4 clips")
    assert page.locator(".caption").first.text_content() == MARKUP and page.title().startswith(out.name)
    assert page.evaluate("document.images[0].decode().then(() => document.images[0].naturalWidth)") == 6 * 96
    assert page.locator("svg path").last.get_attribute("d") == "M20 0v1"
    assert page.locator("figure").count() == 5 and "96×64" in page.locator("#figures").inner_text()
    page.select_option("select", "not a time-lapse")
    assert "All about street." in page.locator("article:not([hidden])").text_content()
    assert not errors and [url for url in requests if not url.startswith("data:")] == [page.url]


@pytest.mark.slow
def test_two_thousand_clips_can_be_searched(source, out, page):
    run(source, out)
    rows = read_table(out / "clips.csv", "videoid")
    many = [rows[number % 3] | {"videoid": f"c{number}", "name": f"caption {number}."} for number in range(2000)]
    write_table(out / "clips.csv", list(rows[0]), many)
    page.goto(write_report(out, WorkerPool()).as_uri())
    page.fill("input", "1999.")
    assert page.locator("output").inner_text() == "1 of 2000 shown"
    assert page.locator("article:not([hidden]) img").is_visible()
