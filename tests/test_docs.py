"""Every relative link in the Markdown pages leads to a file, and every anchor to a heading."""

import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), ROOT / "models/starter/README.md"]

FENCED = re.compile(r"^ *```.*?^ *```", re.DOTALL | re.MULTILINE)
CODE = re.compile(r"`[^`]*`")
HEADING = re.compile(r"^#{1,6} +(.+?) *$", re.MULTILINE)
TARGET = re.compile(r"\]\(([^)\s]+)[^)]*\)")


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them: a repeated heading gets -1, -2 and so on."""
    slugs = Counter(
        re.sub(r"[^\w -]", "", TARGET.sub("", heading).lower()).replace(" ", "-")
        for heading in HEADING.findall(prose(page))
    )
    return {f"{slug}-{n}" if n else slug for slug, count in slugs.items() for n in range(count)}


def resolves(page, link):
    url = urlsplit(link)
    if url.scheme or url.netloc:
        return True
    target = page.parent / unquote(url.path) if url.path else page
    if url.fragment:
        return target.is_file() and unquote(url.fragment) in anchors(target)
    return target.exists()


def broken_links(page):
    links = TARGET.findall(CODE.sub("", prose(page)))
    return [link for link in links if not resolves(page, link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_resolve(page):
    assert broken_links(page) == []


def test_only_broken_links_are_reported(tmp_path):
    (tmp_path / "other.md").write_text("# The `audit`'s alarm\n## Again\n## Again\n")
    page = tmp_path / "page.md"
    page.write_text(
        "# Top\n"
        "```sh\n# comment\n[fenced](gone.md)\n```\n"
        "`[code](gone.md)` [web](https://example.org/gone.md) [own](#top)\n"
        "[`a`](other.md#the-audits-alarm) [b](other.md#again-1)\n"
        "![picture](gone.png) [two\nlines](other.md#again-2) [c](#comment) [d](gone.md#top)\n"
    )
    assert broken_links(page) == ["gone.png", "other.md#again-2", "#comment", "gone.md#top"]
