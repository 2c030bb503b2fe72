"""The chat page in Playwright, as tests/live/in_browser.py drives it."""

import json

import pytest
from playwright.sync_api import expect

CHAT = "**/v1/chat/completions"


class Tab:
    """A page, and what a user does in it."""

    def __init__(self, page):
        self.page, self.sent, self._dictated = page, [], None
        self.more_fields = {}  # for every request
        self.box = page.get_by_label("Message", exact=True)
        self.questions, self.replies = page.locator(".user"), page.locator(".assistant")
        self.chats, self.news = page.locator("#chats a"), page.locator("#news")
        page.route(CHAT, self._add_grammar)

    def _add_grammar(self, route):
        self.sent.append(body := route.request.post_data_json)
        if self._dictated:
            body = body | {"grammar": f"root ::= {json.dumps(self._dictated, ensure_ascii=False)}"}
        route.continue_(post_data=json.dumps(body | self.more_fields))

    def dictate(self, reply):
        """Makes the model give this reply, by adding a grammar to the page's requests."""
        self._dictated = reply

    def stand_in(self, *deltas, ending="stop"):
        """Answers in the server's place, for what a tiny model cannot say."""
        choices = [{"delta": delta} for delta in deltas] + [{"finish_reason": ending}]
        events = [json.dumps({"choices": [choice]}) for choice in choices] + ["[DONE]"]
        body = "".join(f"data: {event}\n\n" for event in events[: None if ending else -2])
        self.page.route(CHAT, lambda route: route.fulfill(body=body), times=1)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def ask(self, text):
        self.box.fill(text)
        self.box.press("Control+Enter")

    def finished(self, replies):
        expect(self.page.locator(".assistant:not(.waiting)")).to_have_count(replies)
        expect(self.page.locator(".plain")).to_have_count(0)

    def exchange(self, question, reply):
        before = self.replies.count()
        self.dictate(reply)
        self.ask(question)
        self.finished(before + 1)

    def begin_a_long_reply(self, steps):
        self.dictate("x" * 100)
        self.ask("Hi")
        steps.release(2)
        expect(self.replies.last).to_have_text("xxx")

    def tab_to(self, target):
        for _ in range(60):
            if target.evaluate("node => node === document.activeElement"):
                return
            self.page.keyboard.press("Tab")
        pytest.fail(f"Tab never reaches {target}")

    def press(self, target, key="Enter"):
        self.tab_to(target)
        self.page.keyboard.press(key)

    def stored(self):
        return self.page.evaluate("({...localStorage})")

    def store(self, records):
        texts = {key: r if isinstance(r, str) else json.dumps(r) for key, r in records.items()}
        self.page.evaluate("texts => void Object.assign(localStorage, texts)", texts)
        self.page.reload()
        return texts
