"""What the chat page needs of the server. tests/live/in_browser.py tries the page itself."""

import json
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
from clients import serve
from folders import FIXTURES
from hotcold.runtime.server import chat_page, markdown
from hotcold.runtime.server.markdown import LONGEST_TEXT, render
from hotcold.runtime.server.wire import Refusal
from markdown_it import MarkdownIt
from markup import HOSTILE, RICH

PAGE = Path(chat_page.__file__).parent / "page"


@pytest.fixture(scope="module")
def client(prepared):
    with serve(prepared("llama-relu").bundle, api_key="secret") as client:
        yield client


def html_of(text):
    return "".join(block.html for block in render(text))


def tags_in(html):
    parser, tags = HTMLParser(), []
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(html)
    return tags


def test_the_sanitiser_takes_nothing_from_ordinary_markdown():
    plain = MarkdownIt("js-default", {"breaks": True}).render(RICH)
    wanted = plain.replace('style="text-align:', 'align="').replace("&quot;", '"')
    assert html_of(RICH).replace(' target="_blank" rel="noopener noreferrer"', "") == wanted
    assert {"h2", "table", "pre", "ol", "ul", "blockquote", "s", "a"} <= dict(
        tags_in(wanted)
    ).keys()


@pytest.mark.parametrize("raw_html", [False, True], ids=["as served", "the sanitiser alone"])
def test_nothing_runs_or_loads(raw_html, monkeypatch):
    monkeypatch.setitem(markdown._PARSER.options, "html", raw_html)
    if raw_html:
        monkeypatch.setattr(markdown._PARSER, "validateLink", lambda url: True)
    tags = tags_in(html_of(HOSTILE))
    assert {tag for tag, _ in tags} <= {"p", "br", "a", "pre", "code"}
    for _, attributes in tags:
        assert attributes.keys() <= {"href", "target", "rel", "class"}
        assert attributes.get("href", "http://").startswith("http://")


@pytest.mark.parametrize("text", ["<b>bold</b>", "[1]: http://a.invalid/", "List<int> & more"])
def test_what_is_not_formatted_stays_as_text(text):
    escaped = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    assert html_of(text) == f"<p>{escaped}</p>\n"


def test_an_image_becomes_a_link():
    html = html_of("![A <cat>](http://a.invalid/cat.png)")
    assert [(tag, more.get("href")) for tag, more in tags_in(html)[1:]] == [
        ("a", "http://a.invalid/cat.png")
    ]
    assert "Image: A &lt;cat&gt;" in html


@pytest.mark.parametrize("step", [1, 7, 60])
def test_formatting_only_the_last_two_blocks_again_gives_the_whole(step):
    text, settled, line = RICH + "\n1. a\n\n2. b\n\n   c\n\nTitle\n===\n    code\n\n    more", [], 0
    for end in range(step, len(text) + step, step):
        blocks = render("\n".join(text[:end].split("\n")[line:]))
        if len(blocks) > 2:
            settled, line = settled + blocks[:-2], line + blocks[-2].line
    assert line > 20
    assert "".join(block.html for block in settled + blocks[-2:]) == html_of(text)


def test_a_text_that_would_be_too_much_work_is_refused(monkeypatch):
    monkeypatch.setattr(markdown, "_MOST_TOKENS", 1000)
    sparse_table = "|a" * 20 + "\n" + "|-" * 20 + "\n" + "a\n" * 20 + "\n"
    for text in (sparse_table * 2, "*a* " * 1000, "> " * 120 + "deep"):
        with pytest.raises(Refusal, match="too intricate"):
            render(text)
    monkeypatch.setattr(markdown, "MOST_SECONDS", -1)
    with pytest.raises(Refusal, match="too intricate"):
        render("a")


def test_the_route(client, caplog):
    def ask(body):
        return client("/markdown", body, Authorization="Bearer secret")

    with caplog.at_level("INFO", "hotcold.server"):
        assert ask({"text": "a\r\n\r\n*日*"}).json["blocks"] == [
            {"line": 0, "html": "<p>a</p>\n"},
            {"line": 2, "html": "<p><em>日</em></p>\n"},
        ]
        assert ask({"text": ""}).json == {"blocks": []}
    assert "/markdown 200" not in caplog.text  # there are several a second
    assert "100,000 characters" in ask({"text": "a" * (LONGEST_TEXT + 1)}).error(413)["message"]
    for body in ({}, {"text": 1}, b"[", b'{"text": "\\ud800"}'):
        assert ask(body).error()
    assert client("/markdown", {"text": "a"}).error(401)


def test_every_file_that_the_page_names_is_served_without_the_key(client):
    kinds = {"": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
    waiting, found = {""}, set()
    while waiting:
        found.add(name := waiting.pop())
        reply = client(f"/{name}")
        assert reply.headers.get_content_type() == kinds[Path(name).suffix], name
        assert "default-src 'self'" in reply.headers["content-security-policy"]
        waiting |= set(re.findall(r'(?: src="| href="|from "\./)(.*?)"', reply.text)) - found
    assert {f"/{name}" for name in found} == chat_page.PATHS


def test_the_stored_format_has_a_fixture():
    version = int(re.search(r"const VERSION = (\d+);", (PAGE / "store.js").read_text())[1])
    records = json.loads((FIXTURES / f"page/v{version}.json").read_text())
    assert {record["version"] for record in records.values()} == {version}
