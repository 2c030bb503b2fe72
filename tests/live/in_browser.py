"""The chat page in headless Chromium: `make test-page`. It leaves screenshots in out/.

CHROMIUM names the browser's program, if it is not on PATH. PAGE_BUNDLE names a bundle to take
out/page.png with, in place of a tiny random model.
"""

import json
import os
import re
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
from browser_tab import CHAT, Tab
from clients import held_back, serve, serve_models, wait_until
from folders import FIXTURES
from hotcold.runtime.bundle import store
from hotcold.runtime.server import exchange, markdown
from hotcold.runtime.server.loader import Loader
from hotcold.runtime.server.models import OneModel
from hotcold.runtime.server.stored_models import StoredModels
from markup import HOSTILE, RICH
from playwright.sync_api import expect, sync_playwright

OUT = Path(__file__).parents[2] / "out"
DESKTOP = {"viewport": {"width": 1280, "height": 800}}
NARROW = {"viewport": {"width": 360, "height": 640}}
PHONE = NARROW | {"is_mobile": True, "has_touch": True, "device_scale_factor": 2}
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    names = (os.environ.get("CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.fail("Chromium was not found. Install it, or set CHROMIUM to its program.")
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        flags = ["--disable-quic", "--no-proxy-server", only_loopback]
        yield playwright.chromium.launch(executable_path=program, args=flags)


@pytest.fixture(scope="module")
def folder(prepared):
    return prepared("llama-relu").bundle


@pytest.fixture(scope="module")
def client(folder):
    with serve(folder) as client:
        yield client


@pytest.fixture
def visit(browser, client):
    """Opens a tab in a new profile, or else `beside` another and at its address."""
    urls, errors = [], []

    def visit(url=client.url, beside=None, script="", **options):
        if beside:
            context, url = beside.page.context, beside.page.url
        else:
            context = profiles.enter_context(browser.new_context(**DESKTOP | options))
        page = context.new_page()
        page.add_init_script(script)
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and errors.append(line))
        tab = Tab(page)
        page.goto(url)
        return tab

    with ExitStack() as profiles:
        yield visit
    assert all(url.startswith("http://127.0.0.1:") and "/loaded" not in url for url in urls)
    assert not errors


@pytest.fixture
def tab(visit):
    return visit()


# Asking


def test_a_reply_comes_with_its_speed_and_the_layers_work(visit, folder):
    bundle = Path(os.environ.get("PAGE_BUNDLE") or folder)
    with serve_models(OneModel(Loader(threads=1).load(bundle.name, bundle))) as client:
        tab = visit(client.url)
        page, questions = tab.page, ("What is the capital of Peru?", "Write a haiku about winter.")
        page.get_by_label("Temperature").fill("0")
        for question in (*questions, "Write a short Python function that reverses a string."):
            tab.button("New chat").click()
            tab.ask(question)
            expect(page.locator(".assistant:not(.waiting)")).not_to_be_empty(timeout=300_000)
        tab.finished(1)
        expect(page.locator("#speed")).to_have_text(re.compile(r"^\d+\.\d$"))
        expect(page.locator("#share")).to_have_text(re.compile(r"^[1-9]\d*%$"))
        expect(page.locator(".layer")).to_have_count(client("/props").json["layers"])
        expect(page.locator(".layer .cpu").first).to_be_visible()
        tab.questions.scroll_into_view_if_needed()
        page.screenshot(path=OUT / "page.png", animations="disabled")


def test_stop_keeps_what_has_streamed_and_frees_the_slot(tab, client, monkeypatch):
    monkeypatch.setattr(exchange, "SILENT_SECONDS", 0.02)  # so that there are comments to skip
    with held_back(client) as steps:
        tab.begin_a_long_reply(steps)
        tab.button("Stop").click()
        expect(tab.page.get_by_text("Stopped.")).to_be_visible()
        expect(tab.button("Send")).to_be_focused()
        wait_until(lambda: not client.service.exchanges)
        steps.release()
        wait_until(lambda: client.service.runner.scheduler.load == 0)
    tab.page.reload()
    expect(tab.replies).to_have_text(["xxx"])
    expect(tab.page.get_by_text("Stopped.")).to_be_visible()


def test_a_full_context_and_a_message_that_is_too_long(tab):
    for turn in range(4):
        tab.exchange(f"{turn} " + "word " * 20, "ok")
    tab.page.reload()
    expect(tab.page.locator(".dropped:visible")).to_contain_text("oldest messages were dropped")
    tab.ask("word " * 500)
    expect(tab.page.locator("#error")).to_contain_text("context of 256")
    assert not tab.sent[-1]["messages"][0]["content"].startswith("0")
    expect(tab.box).to_have_value("word " * 500)
    expect(tab.questions).to_have_count(4)


def test_a_stream_that_is_cut_says_so(tab):
    tab.stand_in({"content": "Half"}, ending=None)
    tab.ask("Hi")
    expect(tab.page.locator(".reply .error")).to_contain_text("closed before the reply had ended")
    expect(tab.replies).to_have_text(["Half"])


def test_it_asks_for_the_key(visit, folder):
    with serve(folder, api_key="secret") as client:
        tab = visit(client.url)
        for key, problem in (("wrong", "Enter this server's"), ("secret", "is wrong")):
            expect(tab.page.locator("#error")).to_contain_text(problem)
            expect(tab.page.get_by_label("API key")).to_be_focused()
            tab.page.keyboard.type(key + "\n")
        expect(tab.page.locator("#model")).to_have_text("tiny")
        expect(tab.page.locator("#error")).to_be_hidden()
        tab.exchange("Hi", "**ok**")
        assert "secret" not in json.dumps(tab.stored())


def test_a_model_is_chosen_from_the_store(visit, folder, prepared, empty_store):
    with serve_models(StoredModels(Loader(threads=1))) as client:
        tab = visit(client.url, **PHONE)
        expect(tab.page.locator("#error")).to_contain_text("has no models")
        names = ["a-first-model-with-a-very-long-name-q4_0", "b"]
        for name, bundle in zip(names, (folder, prepared("opt").bundle), strict=True):
            store.add(name, bundle)
        tab.page.reload()
        menu = tab.page.get_by_label("Model", exact=True)
        expect(menu.locator("option")).to_have_text(names)
        assert tab.page.evaluate(OUT_OF_REACH, 44) == []
        menu.select_option("b")
        assert not client.models.loaded
        held = []
        tab.page.route("**/props?*", lambda route: held.append(route), times=1)
        tab.dictate("ok")
        tab.ask("One")
        expect(tab.page.get_by_text("Waiting for b to load…")).to_be_visible()
        held[0].continue_()
        tab.finished(1)
        assert [service.name for service in client.models.loaded] == ["b"]
        tab.page.reload()
        expect(menu).to_have_value("b")
        menu.select_option(names[0])
        tab.exchange("Two", "ok")
        assert [body["model"] for body in tab.sent] == names[::-1]
        expect(tab.page.locator(".reply footer .hint")).to_have_text(names[::-1])
        tab.page.screenshot(path=OUT / "page-phone-models.png")


def test_retry_and_edit(tab):
    tab.exchange("One", "a")
    tab.exchange("Two", "b")
    tab.dictate("c")
    tab.button("Retry").last.click()
    expect(tab.replies).to_have_text(["a", "c"])
    assert tab.sent[-1]["messages"] == tab.sent[-2]["messages"]

    def edit(which, text):
        tab.button("Edit").nth(which).click()
        tab.page.get_by_role("textbox", name="Edited message").fill(text)
        tab.button("Resend").click()

    tab.dictate("d")
    edit(1, "Three")
    expect(tab.replies).to_have_text(["a", "d"])
    assert [message["content"] for message in tab.sent[-1]["messages"]] == ["One", "a", "Three"]

    edit(0, "Four")  # which has later turns
    expect(tab.replies).to_have_text(["d"])
    expect(tab.chats).to_have_text(["Four", "One"])
    tab.chats.last.click()
    expect(tab.questions).to_have_text(["One", "Three"])

    tab.page.route(CHAT, lambda route: route.abort())
    tab.button("Retry").last.click()
    expect(tab.page.locator("#error")).to_contain_text("cannot be reached")
    expect(tab.replies).to_have_text(["a", "d"])


# Markdown


@pytest.mark.parametrize("script", ["", "delete Navigator.prototype.clipboard"])
def test_markdown_and_copying(visit, script):
    tab = visit(script=script)
    tab.stand_in({"content": RICH})
    tab.ask("**Mine** <b>stays</b>")
    tab.finished(1)
    expect(tab.questions).to_have_text(["**Mine** <b>stays</b>"])
    expect(tab.replies.get_by_role("heading")).to_have_text("Sorting a list")
    expect(tab.replies.get_by_role("cell").last).to_have_css("text-align", re.compile("right"))
    for name, wanted in (("Copy code", RICH.split("```")[1][len("python\n") : -1]), ("Copy", RICH)):
        tab.button(name).click()
        expect(tab.button("Copied").last).to_be_visible()
        tab.box.fill("")
        tab.box.press("Control+V")
        expect(tab.box).to_have_value(wanted)


def test_a_reply_formatted_as_it_grows_is_as_one_formatted_whole(tab, client):
    lengths, text = [], "# A\n\nb *c*\n\n1. d\n\n2. e\n\n```sh\nf\n\ng\n```\n\n|h|\n|-|\n|i|\n\nj"
    tab.page.on(
        "request", lambda r: r.url.endswith("markdown") and lengths.append(len(r.post_data))
    )
    with held_back(client) as steps:
        tab.dictate(text)
        tab.ask("Hi")
        while not tab.button("Retry").is_visible():
            steps.release()
            tab.page.wait_for_timeout(60)
    expect(tab.replies.locator("p").last).to_have_text("j")
    assert len(lengths) > 2 and lengths[-1] < len(text)
    grown = tab.replies.inner_html()
    tab.page.reload()
    tab.finished(1)
    assert tab.replies.inner_html() == grown


def test_model_text_neither_runs_nor_loads(tab):
    tab.stand_in({"reasoning_content": HOSTILE}, {"content": HOSTILE})
    tab.ask(HOSTILE)
    tab.page.locator("summary").click()
    tab.finished(1)
    for part in tab.page.locator(".markdown").all():
        expect(part).to_contain_text("<script>window.ran = 1</script>")
        expect(part.get_by_role("link", name="Image: pixel")).to_be_visible()
    for link in tab.page.locator("#log a:not([href^='http://remote.invalid/'])").all():
        link.dispatch_event("click")
    expect(
        tab.page.locator(":is(#log, #chats) :is(img, svg, script, iframe, style)")
    ).to_have_count(0)
    assert tab.page.evaluate("window.ran") is None


def test_text_that_cannot_be_formatted_is_shown_plain(tab, monkeypatch):
    monkeypatch.setattr(markdown, "LONGEST_TEXT", 10)
    tab.stand_in({"content": RICH})
    tab.ask("Hi")
    expect(tab.page.locator(".plain")).to_have_attribute("data-why", re.compile("longer than 10"))
    assert tab.replies.text_content() == RICH


def test_reasoning_is_folded_kept_and_sent_back(tab):
    tab.stand_in(
        {"reasoning_content": "Six "}, {"reasoning_content": "*sevens*"}, {"content": "42"}
    )
    tab.ask("Hi")
    tab.finished(1)
    tab.page.reload()
    expect(tab.replies).to_have_text(["42"])
    expect(tab.page.locator(".reasoning")).to_be_hidden()
    tab.press(tab.page.locator("summary"))
    expect(tab.page.locator(".reasoning em")).to_have_text("sevens")
    tab.page.get_by_label("Reason first").uncheck()
    tab.exchange("Why?", "ok")
    assert tab.sent[-1]["messages"][1]["reasoning_content"] == "Six *sevens*"
    assert tab.sent[-1]["reasoning_effort"] == "none"


def test_the_servers_reasoning_and_its_switch(visit, folder):
    template = (
        "{% for message in messages %}{{ message.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}A:<think>"
        "{% if enable_thinking is false %}</think>{% endif %}{% endif %}"
    )
    with serve(folder, template=template) as client:
        tab = visit(client.url)
        tab.more_fields = {"reasoning": {"max_tokens": 12}, "seed": 1}
        tab.exchange("Hi", "ok")
        expect(tab.replies).to_have_text(["ok"])
        tab.page.locator("summary").click()
        expect(tab.page.locator(".reasoning")).not_to_be_empty()
        tab.page.get_by_label("Reason first").uncheck()
        tab.exchange("Again", "ok")
        expect(tab.page.locator("summary").last).to_be_hidden()


# Keeping


def test_chats_settings_and_a_draft_outlive_a_reload(tab):
    system, temperature = map(tab.page.get_by_label, ("System message", "Temperature"))
    system.fill("Be brief.")
    temperature.fill("0.25")
    tab.page.reload()
    tab.exchange("First", "a")
    assert tab.sent[-1]["messages"][0] == {"role": "system", "content": "Be brief."}
    assert tab.sent[-1]["temperature"] == 0.25
    tab.button("New chat").click()
    system.fill("Be kind.")
    tab.exchange("Second", "b")
    tab.box.fill("Not sent")

    tab.page.reload()
    expect(tab.replies).to_have_text(["b"])
    expect(tab.box).to_have_value("Not sent")
    expect(tab.chats).to_have_text(["Second", "First"])
    tab.chats.last.click()
    expect(tab.replies).to_have_text(["a"])
    expect(system).to_have_value("Be brief.")
    tab.page.go_back()
    expect(system).to_have_value("Be kind.")

    tab.button("Delete: Second").click()
    expect(tab.replies).to_have_count(0)
    tab.button("Undo").click()
    expect(tab.replies).to_have_text(["b"])
    tab.button("Delete: First").click()
    tab.page.reload()
    expect(tab.chats).to_have_text(["Second"])
    assert "First" not in json.dumps(tab.stored())


def test_a_reload_in_mid_reply_keeps_what_had_come(tab, client):
    with held_back(client) as steps:
        tab.begin_a_long_reply(steps)
        tab.page.reload()
        expect(tab.replies).to_have_text(["xxx"])
        expect(tab.page.locator(".reply .notice")).to_contain_text("closed or reloaded")
    tab.dictate("ok")
    tab.button("Retry").click()
    expect(tab.replies).to_have_text(["ok"])


def test_a_reply_goes_on_while_another_chat_is_open_but_not_once_deleted(tab, client):
    with held_back(client) as steps:
        tab.begin_a_long_reply(steps)
        tab.button("New chat").click()
    expect(tab.chats).not_to_have_attribute("data-detail", "Replying…")
    expect(tab.replies).to_have_count(0)
    tab.chats.click()
    expect(tab.replies).to_have_text(["x" * 100])
    with held_back(client) as steps:
        tab.dictate("y" * 100)
        tab.button("Retry").click()
        expect(tab.button("Stop")).to_be_visible()
        tab.button("Delete: Hi").click()
        wait_until(lambda: not client.service.exchanges)
    tab.page.reload()
    assert tab.stored() == {}


def test_two_tabs_follow_each_other(tab, visit):
    tab.exchange("One", "a")
    other = visit(beside=tab)
    other.finished(1)
    other.exchange("Two", "b")
    expect(tab.replies).to_have_text(["a", "b"])
    expect(tab.page.locator(".reply .notice:visible")).to_have_count(0)
    tab.exchange("Three", "c")
    expect(other.replies).to_have_text(["a", "b", "c"])
    expect(other.chats).to_have_count(1)

    tab.button("Delete: One").click()
    expect(other.news).to_contain_text("Another tab deleted “One”")
    other.button("Undo").click()
    expect(other.replies).to_have_text(["a", "b", "c"])
    expect(tab.chats).to_have_text(["One"])

    other.button("New chat").click()
    for one, text in ((tab, "Mine"), (other, "Yours")):
        one.page.get_by_label("System message").fill(text)
    tab.page.reload()
    expect(tab.page.get_by_label("System message")).to_have_value("Mine")


def test_two_tabs_that_write_to_one_chat_keep_both_versions(tab, visit, client):
    with held_back(client) as steps:
        tab.begin_a_long_reply(steps)
        other = visit(beside=tab)
        expect(other.replies).to_have_text(["xxx"])
        expect(other.page.locator(".reply .notice")).to_contain_text("Another tab is writing")
        other.dictate("b")
        other.ask("Meanwhile")
        expect(tab.news).to_contain_text("a chat of its own")
    for one, replies in ((tab, ["x" * 100]), (other, ["xxx", "b"])):
        one.finished(len(replies))
        one.page.reload()
        expect(one.replies).to_have_text(replies)
        expect(one.chats).to_have_count(2)


def test_a_tab_that_missed_a_change_does_not_write_over_it(tab, visit):
    tab.exchange("One", "a")
    deaf = "addEventListener('storage', (event) => event.stopImmediatePropagation())"
    other = visit(beside=tab, script=deaf)
    other.finished(1)
    tab.exchange("Two", "b")
    other.exchange("Three", "c")
    expect(other.news).to_contain_text("a chat of its own")
    tab.page.reload()
    expect(tab.questions).to_have_text(["One", "Two"])
    expect(tab.chats).to_have_count(2)


FILL = """() => {
  for (let size = 2 ** 22, name = 0; size >= 1; ) {
    try { localStorage.setItem(name++, "x".repeat(size)) } catch { size /= 2 }
  }
}"""


def test_full_storage_is_announced_and_room_is_used(tab):
    tab.stand_in({"content": "long " * 500})
    tab.exchange("Old", None)
    tab.page.evaluate(FILL)
    tab.button("New chat").click()
    tab.exchange("New", "kept")
    expect(tab.page.locator("#unsaved")).to_contain_text("storage is full")
    expect(tab.chats.first).to_have_attribute("data-detail", "Not saved")
    tab.chats.last.click()
    tab.button("Delete: Old").click()
    expect(tab.page.locator("#unsaved")).to_be_hidden()
    tab.page.reload()
    tab.chats.click()
    expect(tab.replies).to_have_text(["kept"])


BLOCK = """for (const name of ["localStorage", "sessionStorage"]) {
  Object.defineProperty(window, name, { get() { throw new DOMException("", "SecurityError") } });
}"""


def test_blocked_storage_is_announced_and_leaving_asks_first(visit):
    tab = visit(script=BLOCK)
    tab.exchange("Hi", "ok")
    warning = tab.page.locator("#unsaved")
    expect(warning).to_contain_text("does not let the page store")
    with tab.page.expect_download() as download:
        warning.get_by_role("button").click()
    assert download.value.path().read_text() == "## You\n\nHi\n\n## Reply\n\nok\n\n"
    with tab.page.expect_event("dialog") as dialog:
        tab.page.close(run_before_unload=True)
    assert dialog.value.type == "beforeunload"
    dialog.value.dismiss()


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("page/v*.json")), ids=lambda path: path.stem)
def test_what_each_version_stored_opens(tab, path):
    tab.store(json.loads(path.read_text()))
    expect(tab.page.get_by_label("System message")).to_have_value("Answer in French.")
    expect(tab.page.get_by_label("Temperature")).to_have_value("0.25")
    tab.chats.click()
    expect(tab.replies).to_have_text(["It is 42.", "It is"])
    expect(tab.page.locator(".reply .error")).to_have_text("The server is shutting down.")
    tab.exchange("Go on", "84")
    sent = [message["content"] for message in tab.sent[-1]["messages"]]
    assert sent == ["Be brief.", "And twice that?", "It is", "Go on"]


def test_newer_and_damaged_records_are_named_and_left_alone(tab):
    newer = {"version": 99, "settings": 1}
    records = {"hotcold.chat.a": newer, "hotcold.settings": newer, "hotcold.chat.b": "{"}
    texts = tab.store(records | {"hotcold.chat.c": {"version": 1, "messages": [None, None]}})
    names = ["A damaged chat", "A damaged chat", "Saved by a newer hotcold"]
    assert sorted(tab.chats.all_text_contents()) == names
    tab.page.get_by_label("Temperature").fill("1")
    expect(tab.page.locator("#unsaved")).to_contain_text("A newer hotcold")
    tab.exchange("Hi", "ok")
    assert texts.items() < tab.stored().items()


# Keyboards and phones


@pytest.mark.parametrize("screen", [DESKTOP, NARROW], ids=["desktop", "narrow"])
def test_by_keyboard_alone(visit, client, screen):
    tab = visit(**screen)
    keyboard, narrow = tab.page.keyboard, screen is NARROW
    expect(tab.box).to_be_focused()
    with held_back(client) as steps:
        tab.dictate("x" * 100)
        keyboard.type("One")
        keyboard.press("Shift+Enter")
        keyboard.type("Two")
        tab.press(tab.button("Send"))
        expect(tab.button("Stop")).to_be_focused()
        steps.release(2)
        expect(tab.replies).to_have_text(["xxx"])
        keyboard.press("Space")
        expect(tab.button("Send")).to_be_focused()
        assert tab.sent[0]["messages"][0]["content"] == "One\nTwo"
        tab.press(tab.button("Retry"))
        expect(tab.box).to_be_focused()
        expect(tab.button("Stop")).to_be_visible()
        keyboard.press("Escape")
        expect(tab.page.get_by_text("Stopped.")).to_be_visible()

    tab.dictate("ok")
    tab.press(tab.button("Edit"))
    keyboard.press("Escape")
    expect(tab.button("Edit")).to_be_focused()
    keyboard.press("Enter")
    keyboard.type("!\n")
    expect(tab.replies).to_have_text(["ok"])
    tab.finished(1)

    if narrow:
        tab.press(tab.button("Settings"))
    tab.tab_to(tab.page.get_by_label("System message"))
    keyboard.type("Be brief.")
    keyboard.press("Tab")
    keyboard.type("0.5")
    keyboard.press("Escape")
    expect(tab.button("Settings") if narrow else tab.box).to_be_focused()
    tab.press(tab.button("New chat"))
    for target in (tab.chats, tab.button("Delete: One Two!")):
        if narrow:
            tab.press(tab.button("Chats"))
        tab.press(target)
    expect(tab.button("Undo")).to_be_focused()
    keyboard.press("Enter")
    expect(tab.box).to_be_focused()
    keyboard.type("More\n")
    tab.finished(2)
    assert (tab.sent[-1]["messages"][0]["content"], tab.sent[-1]["temperature"]) == (
        "Be brief.",
        0.5,
    )


OUT_OF_REACH = """(least) => {
  const shown = (node) => node.checkVisibility({ visibilityProperty: true });
  const controls = [...document.querySelectorAll("button, textarea, select, summary, #chats a")];
  const cramped = controls.filter(shown).filter((node) => {
    const { left, right, width, height } = node.getBoundingClientRect();
    return left < 0 || right > visualViewport.width || Math.min(width, height) < least;
  });
  const wide = [...document.querySelectorAll("html, header, #scroller, .panel")];
  const overflowing = wide.filter((node) => node.scrollWidth > node.clientWidth);
  return [...cramped, ...overflowing].map((node) => node.outerHTML.slice(0, 80));
}"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("name", ["desktop", "phone"])
def test_everything_fits(visit, name, scheme):
    tab = visit(**PHONE if name == "phone" else DESKTOP, color_scheme=scheme)

    def check(view):
        tab.page.screenshot(path=OUT / f"page-{name}-{scheme}-{view}.png", animations="disabled")
        assert tab.page.evaluate(OUT_OF_REACH, 44 if name == "phone" else 20) == []

    check("empty")
    tab.stand_in({"content": "long" * 100})
    tab.exchange("unbroken" * 20, None)
    check("unbroken")
    tab.button("New chat").click()
    tab.stand_in({"reasoning_content": "They want a built-in."}, {"content": RICH})
    tab.exchange("How do I sort people by name?", None)
    expect(tab.button("Retry")).to_be_in_viewport()
    check("end")
    tab.page.locator("summary").click()
    tab.button("Edit").click()
    check("edit")
    if name == "phone":
        tab.button("Settings").tap()
        for label in ("System message", "Temperature"):
            expect(tab.page.get_by_label(label)).to_be_in_viewport(ratio=1)
        check("settings")
        tab.button("Chats").tap()
    tab.page.locator("#chats button").last.click()
    check("chats")


def test_on_a_touch_screen_enter_starts_a_new_line(visit):
    tab = visit(**PHONE)
    tab.dictate("ok")
    tab.box.tap()
    tab.page.keyboard.type("One\nTwo")
    tab.button("Send").tap()
    tab.finished(1)
    assert [body["messages"][0]["content"] for body in tab.sent] == ["One\nTwo"]
