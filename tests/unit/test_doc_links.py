"""Relative links in the docs and references to docs in the source must resolve."""

import re
from collections import Counter
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.support.cli import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCE_DIRECTORIES = (
    "action",
    "benchmarks",
    "browser",
    "conformance",
    "models",
    "node_runner",
    "selftest",
)
SUFFIXES = {".py", ".js", ".mjs", ".mts", ".html", ".jinja", ".sh", ".toml", ".yml"}


def parse_blocks(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def find_links(page):
    for token in (token for block in parse_blocks(page) for token in block.children or ()):
        if target := token.attrGet("href") or token.attrGet("src"):
            yield target


def find_anchors(page):
    """Yield the anchor that GitHub generates for each heading of `page`."""
    blocks = parse_blocks(page)
    anchor_counts = Counter()
    for title in (
        blocks[index + 1] for index, block in enumerate(blocks) if block.type == "heading_open"
    ):
        heading_text = "".join(token.content for token in title.children)
        anchor = re.sub(r"[^\w -]", "", heading_text.lower()).replace(" ", "-")
        yield f"{anchor}-{anchor_counts[anchor]}" if anchor_counts[anchor] else anchor
        anchor_counts[anchor] += 1


def is_resolvable(link, origin):
    parts = urlsplit(link)
    target = origin.parent / unquote(parts.path) if parts.path else origin
    if not target.exists():
        return False
    return not parts.fragment or target.suffix != ".md" or parts.fragment in find_anchors(target)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    relative_links = (link for link in find_links(page) if not urlsplit(link).scheme)
    assert [link for link in relative_links if not is_resolvable(link, page)] == []


def test_readme_links_to_every_page():
    linked_pages = {ROOT / urlsplit(link).path for link in find_links(PAGES[0])}
    assert [page.name for page in PAGES[1:] if page not in linked_pages] == []


def test_doc_references_in_source_resolve():
    directories = (*SOURCE_DIRECTORIES, ".ci", "tests")
    files = [*ROOT.glob("*"), *(file for name in directories for file in (ROOT / name).rglob("*"))]
    references = {
        (link, str(file.relative_to(ROOT)))
        for file in files
        if file.suffix in SUFFIXES and file.is_file()
        for link in re.findall(r"(?<![\w/])docs/[\w-]+\.md(?:#[\w-]+)?", file.read_text())
    }
    assert references
    assert sorted(pair for pair in references if not is_resolvable(pair[0], PAGES[0])) == []
