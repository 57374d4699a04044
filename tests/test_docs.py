"""The manual's links, and the files that it names, exist."""

import re
from pathlib import Path
from urllib.parse import unquote

import pytest

ROOT = Path(__file__).parents[1]
PATTERNS = "README.md", "CHANGELOG.md", "benchmarks/*.md", "docs/*.md", "web/docs/*.md", "tests/**/*.md"
PAGES = sorted(path.relative_to(ROOT).as_posix() for pattern in PATTERNS for path in ROOT.glob(pattern))


def prose(page):
    """A page without its fenced code, where `#` starts a comment and brackets are no link."""
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        name, _, anchor = unquote(link).partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "a.md"
    links = "a.md", "#its-score", "a.md#its-score", "https://example.com/b.md", "b.md", "#comment", "a.md#score"
    page.write_text("## It's `score`\n```sh\n# comment\n```\n" + " ".join(f"[a]({link})" for link in links), "utf-8")
    assert list(broken_links(page)) == ["b.md", "#comment", "a.md#score"]


@pytest.mark.parametrize("page", PAGES)
def test_every_link_and_anchor_resolves(page):
    assert list(broken_links(ROOT / page)) == []


@pytest.mark.parametrize("page", ["docs/architecture.md", "benchmarks/README.md"])
def test_every_path_that_is_named_exists(page):
    """A path starts at the repository or at the core."""
    paths = re.findall(r"`([\w./-]+/(?:[\w-]+\.\w+)?|\w+\.py|\.ci/run)`", prose(ROOT / page))
    missing = {path for path in paths if not any((start / path).exists() for start in (ROOT, ROOT / "magictime_core"))}
    assert paths and not missing
