"""The commands of docs/walkthrough.md, read from the page, on a tiny random ReLU model."""

import json
import shlex
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import manual
import pytest
from clients import Client, wait_until
from hotcold.runtime import Engine
from hotcold.runtime.server.listening import Server
from mock_hub import writable_hub


def serve_one_request(hotcold, monkeypatch, arguments, curl):
    """On a free port. The server is stopped once it has answered what `curl` would send."""
    replies, open_server = [], Server.open

    def open_and_ask(server, models):
        open_server(server, models)
        wait_until(lambda: server.started)
        client = Client(server.servers[0].sockets[0].getsockname()[1])
        replies.append(client(urlsplit(curl[1]).path, json.loads(curl[curl.index("-d") + 1])))
        server.should_exit = True

    monkeypatch.setattr(Server, "open", open_and_ask)
    result = hotcold(*arguments, "--port", 0)
    assert result.status == 0, result.err
    return replies[0].json


@pytest.mark.usefixtures("empty_store", "empty_cache")
def test_the_walkthrough(hotcold, checkpoint, texts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(checkpoint("llama-relu"), "my-relu")
    Path("my-relu/README.md").write_text("---\nlicense: mit\n---\n", "utf-8")
    for text in texts:
        Path(text.name).write_text(text.read_text("utf-8")[:2500], "utf-8")
    *commands, serve, curl = map(
        shlex.split, manual.shell_lines(manual.ROOT / "docs/walkthrough.md")
    )

    with writable_hub(monkeypatch, tmp_path / "hub") as hub:
        for program, *arguments in commands:
            result = hotcold(*arguments)
            assert (program, result.status) == ("hotcold", 0), (arguments, result.err)
        served = serve_one_request(hotcold, monkeypatch, serve[1:], curl)

    stages = "plan", "trace", "inspect", "train", "solve", "bundle", "compare", "push", "run"
    assert {*stages} <= {command[1] for command in commands}
    assert Path("sparse.work.html").is_file() and Path("comparison.png").is_file()
    assert "license: mit" in hub.repos["me/my-relu-hotcold"].files["README.md"].decode()
    layer = "decoder.0.safetensors"
    assert hub.repos["me/my-relu-hotcold"].files[layer] == Path("sparse", layer).read_bytes()
    local = Engine("sparse").generate("Once upon a time", max_tokens=32)
    assert served["choices"][0]["text"] == local.text != ""
