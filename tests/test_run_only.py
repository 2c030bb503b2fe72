"""The install for someone who only receives a bundle: requirements/run.txt, and nothing else."""

import json
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from urllib.request import Request, urlopen

import pytest
from hotcold import pipeline
from mock_hub import writable_hub
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

HIDE_THE_REST = """
import sys
hidden = sys.argv.pop(1).split()
sys.modules.update({name: None for name in hidden if name not in sys.modules})
from hotcold.cli.main import main
main()
"""


@pytest.fixture(scope="module")
def command():
    """hotcold, unable to import any package that run.txt does not bring."""
    lines = (Path(__file__).parent.parent / "requirements/run.txt").read_text().splitlines()
    waiting, present = [line for line in lines if line[0] != "#"], {"hotcold"}
    while waiting:
        wanted = Requirement(waiting.pop())
        applies = not wanted.marker or wanted.marker.evaluate({"extra": ""})
        if applies and (name := canonicalize_name(wanted.name)) not in present:
            present.add(name)
            waiting += metadata.requires(name) or []
    hidden = [
        module
        for module, names in metadata.packages_distributions().items()
        if present.isdisjoint(map(canonicalize_name, names))
    ]
    assert {"torch", "transformers", "pyarrow", "matplotlib"} <= set(hidden)
    return [sys.executable, "-c", HIDE_THE_REST, " ".join(hidden)]


def run(command, *arguments, typed=""):
    words = [*command, *map(str, arguments)]
    return subprocess.run(words, input=typed, capture_output=True, text=True, encoding="utf-8")


def test_solving_chatting_and_generating(command, bundle, tmp_path):
    solved = run(command, "solve", bundle, "--vram-budget", "8 GB", "--json")
    assert json.loads(solved.stdout)["fits_entirely"], solved.stderr
    assert "3 tokens at" in run(command, "chat", bundle, "-n", 3, "-s", 1, typed="Hi\n").stderr
    (tmp_path / "prompt.txt").write_text("Hello", "utf-16")
    result = run(command, "generate", bundle, "-f", tmp_path / "prompt.txt", "-n", 3, "--json")
    assert len(json.loads(result.stdout)["token_ids"]) == 3, result.stderr


def test_running_a_stored_model(command, hotcold, checkpoint, empty_store):
    asking = (checkpoint("llama-relu"), "Hi", "-n", 3, "--temp", 0)
    first = hotcold("run", *asking)
    again = run(command, "run", *asking)
    assert again.stdout == first.out != "" and again.returncode == 0, again.stderr


def test_running_a_shared_bundle(command, hotcold, bundle, empty_store, tmp_path, monkeypatch):
    with writable_hub(monkeypatch, tmp_path / "hub"):
        pushed = hotcold("push", bundle, "me/tiny", "--licence-from", tmp_path)
        result = run(command, "run", "me/tiny", "Hi", "-n", 3, "--temp", 0)
    assert "3 tokens at" in result.stderr, pushed.err + result.stderr


def test_serving(command, bundle):
    words = [*command, "serve", bundle, "--port", "0"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r"http://\S+", server.stdout.readline())[0]
            body = json.dumps({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1})
            headers = {"Content-Type": "application/json"}
            with urlopen(
                Request(f"{address}/v1/chat/completions", body.encode(), headers)
            ) as reply:
                assert json.load(reply)["usage"]["completion_tokens"] == 1
        finally:
            server.terminate()
    assert server.returncode == 0


def test_preparing_names_what_is_missing(command, tmp_path):
    result = run(command, "prepare", "any", "-o", tmp_path / "b")
    assert result.returncode == 1
    assert re.fullmatch(r"hotcold: This command needs \w+, .* pip install \. .*\n", result.stderr)


def test_a_sentencepiece_model_and_a_file_of_templates(command, checkpoint, pieces, tmp_path):
    source = shutil.copytree(checkpoint("llama-relu"), tmp_path / "source")
    for path in source.glob("tokenizer*"):
        path.unlink()
    shutil.copy(pieces, source / "tokenizer.model")
    pipeline.prepare(source, tmp_path / "b", dense=True)
    listed = [{"name": "default", "template": "{{ messages[0].content }}"}]
    (settings := tmp_path / "settings.json").write_text(json.dumps({"chat_template": listed}))
    options = ("-n", 3, "--temp", 0, "--chat-template", settings)
    result = run(command, "chat", tmp_path / "b", *options, typed="Hi\n")
    assert result.returncode == 0 and "tokens at" in result.stderr, result.stderr
