"""The pages of the manual, and what they link to and tell a reader to type."""

import re
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@cache
def _blocks(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def _spans(page, *kinds):
    return [span for block in _blocks(page) for span in block.children or () if span.type in kinds]


def links(page):
    return [
        span.attrs.get("href") or span.attrs["src"] for span in _spans(page, "link_open", "image")
    ]


def anchors(page):
    """As GitHub makes them from headings."""
    blocks = _blocks(page)
    titles = (
        blocks[i + 1].content for i, block in enumerate(blocks) if block.type == "heading_open"
    )
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def inline_code(page):
    return [span.content for span in _spans(page, "code_inline")]


def shell_lines(page):
    """One goes on after a backslash, and a synopsis also on an indented line."""
    scripts = (block.content for block in _blocks(page) if block.info in ("sh", "powershell"))
    return [line for script in scripts for line in re.sub(r"\\\n|\n +", " ", script).splitlines()]
