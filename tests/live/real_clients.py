"""Codex, aider and Open WebUI against a server of CLIENTS_BUNDLE: `make test-clients`.

Each that is on PATH runs in an empty home folder, with its telemetry and update checks off. A test
passes if the client and the server understood each other. What the model made of it is printed.
"""

import json
import os
import shutil
import socket
import subprocess
import time

import pytest
from clients import serve
from hotcold.runtime.generate.generation import Completion
from playwright.sync_api import expect, sync_playwright

CONTEXT, SECONDS = 16384, 3600
CODEX = f"""
model = "local"
model_provider = "hotcold"
model_context_window = {CONTEXT}
check_for_update_on_startup = false
approval_policy = "never"
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features.apps = false
features.plugins = false
features.daemon_auto_start = false
features.daemon_updates = false

[model_providers.hotcold]
name = "hotcold"
base_url = "URL/v1"
wire_api = "responses"
env_key = "OPENAI_API_KEY"
"""
SHORTER = """
model_instructions_file = "short.md"
include_permissions_instructions = false
skills.include_instructions = false
features.multi_agent = false
features.goals = false
"""
INSTRUCTIONS = "You are a coding agent. Use exec_command to run shell commands, then answer."


@pytest.fixture
def server():
    with serve(os.environ["CLIENTS_BUNDLE"], slots=2, api_key="secret", context=CONTEXT) as server:
        server.answers, submit = [], server.service.submit

        def submit_and_print(job, listen):
            def hear(event):
                if isinstance(event, Completion):
                    server.answers.append(event)
                    print(f"{event.prompt_tokens} in, {event.cached_tokens} cached: {event.text!r}")
                listen(event)

            return submit(job, hear)

        server.service.submit = submit_and_print
        yield server
        counts = server.models.metrics.requests.collect()[0].samples
        assert {sample.labels["status"] for sample in counts} == {"200"}, counts


@pytest.fixture
def start(tmp_path):
    def start(name, *arguments, **variables):
        program = shutil.which(name) or pytest.skip(f"{name} is not on PATH")
        variables |= {"PATH": os.environ["PATH"], "HOME": tmp_path, "OPENAI_API_KEY": "secret"}
        started.append(
            subprocess.Popen(
                [program, *arguments], env=variables, cwd=tmp_path, stdin=subprocess.DEVNULL
            )
        )
        return started[-1]

    started = []
    yield start
    for process in started:
        process.terminate()
        process.wait()


@pytest.mark.parametrize("settings", ["", SHORTER], ids=["default", "shorter"])
def test_codex(server, start, tmp_path, settings):
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(settings + CODEX.replace("URL", server.url))
    (tmp_path / ".codex/short.md").write_text(INSTRUCTIONS)
    (tmp_path / "note.txt").write_text("Buy a quince.\n")
    task = "Call exec_command with the cmd `cat note.txt`, and tell me which fruit it names."
    for _ in range(5):  # Codex sets no temperature, so each try differs
        assert start("codex", "exec", "--skip-git-repo-check", task).wait(SECONDS) == 0
    assert len(server.answers) >= 5


def test_aider(server, start, tmp_path):
    (tmp_path / "add.py").write_text("def add(a, b):\n    return a - b\n")
    # Without this file and LITELLM_LOCAL_MODEL_COST_MAP, it downloads a list of models.
    known = {"openai/local": {"max_input_tokens": CONTEXT, "litellm_provider": "openai"}}
    (tmp_path / ".aider.model.metadata.json").write_text(json.dumps(known))
    aider = start(
        *("aider", "add.py", "--model", "openai/local", "--no-git", "--yes-always", "--no-pretty"),
        *("--no-analytics", "--no-check-update", "--no-show-release-notes", "--no-detect-urls"),
        *("--no-show-model-warnings", "--message", "Change the minus to a plus."),
        OPENAI_API_BASE=f"{server.url}/v1",
        LITELLM_LOCAL_MODEL_COST_MAP="True",
    )
    assert aider.wait(SECONDS) == 0 and server.answers
    print((tmp_path / "add.py").read_text())


def test_open_webui(server, start, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    webui = start(
        *("open-webui", "serve", "--host", "127.0.0.1", "--port", str(port)),
        **dict.fromkeys(("OFFLINE_MODE", "DO_NOT_TRACK", "SCARF_NO_ANALYTICS"), "true"),
        **dict.fromkeys(("WEBUI_AUTH", "ENABLE_OLLAMA_API", "ANONYMIZED_TELEMETRY"), "false"),
        OPENAI_API_BASE_URL=f"{server.url}/v1",
        RAG_EMBEDDING_ENGINE="openai",  # or it looks for an embedding model of its own
        DATA_DIR=tmp_path,
        GLOBAL_LOG_LEVEL="WARNING",
    )
    while not is_open(port):
        assert webui.poll() is None
        time.sleep(1)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_default_timeout(1000 * SECONDS)
        page.route(lambda url: not url.startswith("http://127.0.0.1:"), lambda route: route.abort())
        page.goto(f"http://127.0.0.1:{port}")
        page.get_by_role("button", name="Okay, Let's Go!").click(timeout=300_000)
        questions = ("What is the capital of France?", "Use a tool to get the current timestamp.")
        for number, question in enumerate(questions):
            page.locator("#chat-input").fill(question)
            page.keyboard.press("Enter")
            page.locator(".copy-response-button").nth(number).wait_for(state="attached")
            reply = page.locator("#response-content-container").nth(number)
            expect(reply).not_to_be_empty()
            print(f"Shown: {reply.inner_text()!r}")
            time.sleep(5)
            while server.service.exchanges:  # its title, tags and follow-up questions
                time.sleep(5)


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
