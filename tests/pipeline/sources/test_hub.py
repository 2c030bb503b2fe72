"""Downloads and the hub's cache, with the real client and a mock hub."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
import tiny
import transformers
from hotcold import pipeline
from hotcold.pipeline.sources.checkpoint import Checkpoint
from hotcold.runtime import HotcoldError
from huggingface_hub import constants

NAME, OLD, NEW = "some/model", "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        parts = unquote(urlsplit(self.path).path).removeprefix("/api/models").split("/", 5)
        _, _, _, route, revision, name = (*parts, "", "", "")[:6]
        commit = self.server.refs.get(revision or "main", revision)
        if (files := self.server.commits.get(commit)) is None:
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        tags = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        headers = {"X-Repo-Commit": commit}
        if route == "resolve":
            if name not in files:
                return self.reply(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
            return self.reply(200, files[name], headers | {"ETag": tags[name]})
        names = [n for n in files if n.startswith(name)]
        tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": tags[n]} for n in names]
        answer = tree if route == "tree" else {"id": NAME, "sha": commit, "siblings": []}
        return self.reply(200, json.dumps(answer).encode(), headers)

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def files_of(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tiny.save_checkpoint(
        "llama-silu", tmp_path_factory.mktemp("hub"), max_shard_size="600KB"
    )
    return files_of(folder) | {
        "additional_chat_templates/tools.jinja": b"tools",
        "special_tokens_map.json": b"{}",
        "added_tokens.json": b"{}",
        "merges.txt": b"",
    }


@pytest.fixture
def hub(files, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.asked, server.refs = [], {"main": OLD, "v1": OLD}
    server.commits = {OLD: dict(files), NEW: files | {"chat_template.jinja": b"newer"}}
    url = f"http://127.0.0.1:{server.server_port}"
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    server.go_offline = lambda offline=True: setattr(constants, "HF_HUB_OFFLINE", offline)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_any_file_lost_from_a_download_is_missed_and_fetched_from_the_same_commit(hub, files):
    folder = Checkpoint(NAME).folder
    assert files_of(folder) == files
    hub.asked.clear()
    assert Checkpoint(NAME).commit == OLD and not hub.asked
    for name in files.keys() - {"config.json", "merges.txt", "model.safetensors.index.json"}:
        hub.refs["main"] = OLD if name.endswith("safetensors") else NEW
        (folder / name).unlink()
        hub.go_offline()
        with pytest.raises(HotcoldError, match=f"incomplete: it lacks {name}"):
            Checkpoint(NAME)
        hub.go_offline(False)
        assert files_of(Checkpoint(NAME).folder) == files


def test_a_copy_with_no_listing_is_checked_against_the_hub(hub, files, capsys):
    for name in files:
        if name in ("config.json", "tokenizer.json") or name.startswith("model"):
            huggingface_hub.hf_hub_download(NAME, name)
    hub.go_offline()
    with pytest.raises(HotcoldError, match=r"incomplete: it lacks tokenizer_config\.json"):
        Checkpoint(NAME)
    hub.go_offline(False)
    huggingface_hub.hf_hub_download(NAME, "tokenizer_config.json")
    hub.go_offline()
    Checkpoint(NAME)
    assert "chat_template.jinja, and may be incomplete" in capsys.readouterr().err
    hub.go_offline(False)
    hub.refs["main"] = NEW
    assert files_of(Checkpoint(NAME).folder) == files


def test_a_copy_that_transformers_made_is_whole(hub, tmp_path, capsys):
    transformers.AutoTokenizer.from_pretrained(NAME)
    transformers.AutoModelForCausalLM.from_pretrained(NAME)
    copy = shutil.copytree(
        tmp_path / "cache/models--some--model/snapshots" / OLD, tmp_path / "copy"
    )
    for offline in True, False, True:
        hub.go_offline(offline)
        assert Checkpoint(NAME).identity == Checkpoint(str(copy)).identity
    assert "incomplete" not in capsys.readouterr().err


def test_revisions(hub, checkpoint):
    hub.refs["main"] = NEW
    assert [Checkpoint(NAME, revision=r).commit for r in (None, "v1")] == [NEW, OLD]
    with pytest.raises(HotcoldError, match="no revision 'v2'"):
        Checkpoint(NAME, revision="v2")
    hub.go_offline()
    assert [Checkpoint(NAME, revision=r).commit for r in (OLD, NEW, "v1")] == [OLD, NEW, OLD]
    assert Checkpoint(str(checkpoint("opt"))).commit is None
    with pytest.raises(HotcoldError, match="no revisions"):
        Checkpoint(str(checkpoint("opt")), revision="main")


def test_quantised_weights_are_refused_before_they_download(hub):
    hub.commits[OLD]["hf_quant_config.json"] = b'{"quantization": {"quant_algo": "W4A8_AWQ"}}'
    for use in pipeline.plan, Checkpoint:
        with pytest.raises(HotcoldError, match=r"quantised.*W4A8_AWQ"):
            use(NAME)
    assert not any(path.endswith("safetensors") for path in hub.asked)
