"""The chat page in headless Chromium: `make test-page`. It leaves a screenshot in out/page.png.

CHROMIUM names the browser's program, if it is not on PATH. PAGE_BUNDLE names a bundle to take the
screenshot with, in place of a tiny random model.
"""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from clients import held_back, serve, wait_until
from playwright.sync_api import expect, sync_playwright

SCREENSHOT = Path(__file__).parents[2] / "out/page.png"
MARKUP = '<img src=x onerror="window.ran=1"> <b>bold</b> &amp;'
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    names = (os.environ.get("CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.fail("Chromium was not found. Install it, or set CHROMIUM to its program.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture
def page(browser):
    page, urls, errors = browser.new_page(viewport={"width": 1100, "height": 760}), [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert all(url.startswith("http://127.0.0.1:") for url in urls)
    assert not errors


@pytest.fixture(scope="module")
def folder(prepared):
    return prepared("llama-relu").bundle


def dictate(page, reply):
    """Makes the model give this reply, by adding a grammar to the page's requests."""

    def add_grammar(route):
        grammar = f"root ::= {json.dumps(reply, ensure_ascii=False)}"
        route.continue_(post_data=json.dumps(route.request.post_data_json | {"grammar": grammar}))

    page.route("**/v1/chat/completions", add_grammar)


def ask(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.get_by_label("Message", exact=True).press("Enter")


def finished(page, replies):
    expect(page.locator(".assistant:not(.waiting)")).to_have_count(replies)


def test_a_reply_comes_with_its_speed_and_the_layers_work(page, prepared):
    bundle = os.environ.get("PAGE_BUNDLE") or prepared("llama-relu").bundle
    with serve(bundle) as client:
        page.goto(client.url)
        page.get_by_label("Temperature").fill("0")
        ask(page, "translate English to German: The old library stays open until midnight.")
        finished(page, 1)
        expect(page.locator(".assistant")).not_to_be_empty()
        expect(page.locator("#speed")).to_have_text(re.compile(r"^\d+\.\d$"))
        expect(page.locator("#share")).to_have_text(re.compile(r"^[1-9]\d*%$"))
        expect(page.locator(".layer")).to_have_count(client("/props").json["layers"])
        expect(page.locator(".layer .cpu").first).to_be_visible()
        page.screenshot(path=SCREENSHOT, animations="disabled")


def test_text_stays_text(page, folder):
    with serve(folder) as client:
        dictate(page, MARKUP + "\n日本🙂")
        page.goto(client.url)
        ask(page, MARKUP)
        finished(page, 1)
        assert page.locator("#log p").all_text_contents() == [MARKUP, MARKUP + "\n日本🙂"]
        assert page.locator("#log p *").count() == 0
        assert page.evaluate("window.ran") is None


def test_stop_keeps_what_has_streamed_and_frees_the_slot(page, folder):
    with serve(folder) as client, held_back(client) as steps:
        dictate(page, "x" * 100)
        page.goto(client.url)
        ask(page, "Hi")
        steps.release(2)
        expect(page.locator(".assistant")).to_have_text("xxx")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".notice")).to_have_text("Stopped.")
        expect(page.get_by_role("button", name="Send")).to_be_visible()
        wait_until(lambda: not client.service.exchanges)
        steps.release()
        wait_until(lambda: client.service.runner.scheduler.load == 0)
        expect(page.locator(".assistant")).to_have_text("xxx")


def test_a_full_context_and_a_message_that_is_too_long(page, folder):
    with serve(folder) as client:
        dictate(page, "ok")
        page.goto(client.url)
        for turn in range(3):
            ask(page, "word " * 20)
            finished(page, turn + 1)
        expect(page.locator(".notice").first).to_contain_text("oldest messages were dropped")
        ask(page, "word " * 500)
        expect(page.locator(".error")).to_contain_text("context of 256")
        expect(page.get_by_label("Message", exact=True)).to_have_value("word " * 500)
        page.get_by_role("button", name="New chat").click()
        expect(page.locator("#log")).to_be_empty()


def test_it_asks_for_the_key(page, folder):
    with serve(folder, api_key="secret") as client:
        page.goto(client.url)
        for key in ("wrong", "secret"):
            expect(page.locator(".error")).to_contain_text("API key")
            page.get_by_label("API key").fill(key)
            page.get_by_label("API key").press("Enter")
        expect(page.locator("#model")).to_contain_text("tiny")
        expect(page.locator(".error")).to_have_count(0)
