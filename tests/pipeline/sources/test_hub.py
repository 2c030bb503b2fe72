"""Downloads and the hub's cache, with the real client and a mock hub."""

import hashlib
import json
import re
import shutil
from urllib.parse import unquote, urlsplit

import gguf_files
import huggingface_hub
import pytest
import tiny
import transformers
from hotcold import pipeline
from hotcold.pipeline.sources.checkpoint import Checkpoint
from hotcold.pipeline.stages.refreshing import refresh
from hotcold.runtime import HotcoldError
from mock_hub import Replying, serving

NAME, OLD, NEW = "some/model", "a" * 40, "b" * 40


class Hub(Replying):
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
            if self.server.ranges and (wanted := self.headers["Range"]):
                first, last = map(int, wanted.removeprefix("bytes=").split("-"))
                return self.reply(206, files[name][first : last + 1], headers)
            return self.reply(200, files[name], headers | {"ETag": tags[name]})
        names = [n for n in files if n.startswith(name)]
        tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": tags[n]} for n in names]
        answer = tree if route == "tree" else {"id": NAME, "sha": commit, "siblings": []}
        return self.reply(200, json.dumps(answer).encode(), headers)

    do_HEAD = do_GET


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
    with serving(Hub, monkeypatch, tmp_path) as server:
        server.refs, server.ranges = {"main": OLD, "v1": OLD}, True
        server.commits = {OLD: dict(files), NEW: files | {"chat_template.jinja": b"newer"}}
        yield server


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


@pytest.fixture
def ggufs(hub, tmp_path):
    """A repository as quantisers publish them. Llama 3's RoPE is in a tensor, past the header."""
    folder, model = tmp_path / "ggufs", gguf_files.filled(gguf_files.outlines()["llama3"])
    (folder / "Q8_0").mkdir(parents=True)
    for name in ("a-Q4_K_M", "a-UD-Q4_K_M", "a-UD-Q4_K_XL", "a.f16", "a-Q6_K", "b-Q6_K"):
        gguf_files.write(folder / f"{name}.gguf", *model)
    gguf_files.write(folder / "Q8_0" / "a-Q8_0.gguf", *model, split=12)
    gguf_files.write(folder / "a-Q2_K.gguf", model[0] | {"tokenizer.ggml.pre": "novel"}, model[1])
    hub.commits[OLD] = files_of(folder) | {"mmproj-F16.gguf": b"", ".gitattributes": b"*"}
    hub.commits[NEW] = hub.commits[OLD] | {"a-Q4_K_M.gguf": b"newer"}
    return folder


def downloaded(tmp_path):
    return sorted(path.name for path in (tmp_path / "cache").rglob("*.gguf"))


@pytest.mark.parametrize(
    ("tag", "wanted"),
    [
        ("Q4_K_M", ["a-Q4_K_M.gguf"]),
        ("q4_k_xl", ["a-UD-Q4_K_XL.gguf"]),
        ("UD-Q4_K_M", ["a-UD-Q4_K_M.gguf"]),
        ("F16", ["a.f16.gguf"]),
        ("b-Q6_K.gguf", ["b-Q6_K.gguf"]),
        ("Q8_0", ["a-Q8_0-00001-of-00002.gguf", "a-Q8_0-00002-of-00002.gguf"]),
    ],
)
def test_only_the_named_quantisation_is_downloaded(hub, ggufs, tmp_path, tag, wanted):
    checkpoint = Checkpoint(f"{NAME}:{tag}")
    assert downloaded(tmp_path) == wanted and checkpoint.commit == OLD
    assert checkpoint.identity == Checkpoint(str(next(ggufs.rglob(wanted[0])))).identity
    hub.asked.clear()
    hub.refs["main"] = NEW
    assert Checkpoint(f"{NAME}:{tag}").identity == checkpoint.identity and not hub.asked


@pytest.mark.parametrize("ranges", [True, False])
def test_a_plan_reads_only_the_headers_of_gguf_files(hub, ggufs, tmp_path, ranges):
    hub.ranges = ranges
    local, remote = map(pipeline.plan, (str(min(ggufs.glob("Q8_0/*"))), f"{NAME}:Q8_0"))
    assert remote["spec"] == local["spec"] and remote["spec"].attentions[0].rotary.stretch
    assert not downloaded(tmp_path)


@pytest.mark.parametrize(
    ("tag", "message"),
    [
        (":Q2_K", "pre-tokenizer 'novel'"),
        (":Q3_K_S", "no GGUF file for Q3_K_S. It has: Q8_0, Q2_K, Q4_K_M, a-Q6_K.gguf, UD-Q4_K_M"),
        (":Q6_K", "several files for Q6_K: a-Q6_K.gguf, b-Q6_K.gguf"),
        ("", "holds GGUF files. Name one, as in some/model:Q8_0"),
    ],
)
def test_gguf_files_are_refused_before_they_download(hub, ggufs, tmp_path, tag, message):
    with pytest.raises(HotcoldError, match=message):
        pipeline.prepare(NAME + tag, tmp_path / "bundle")
    hub.commits[NEW]["config.json"] = tiny.CONFIGS["llama-silu"]().to_json_string().encode()
    with pytest.raises(HotcoldError, match=message):
        Checkpoint(NAME + tag, revision=NEW)
    assert not downloaded(tmp_path)


def test_a_bundle_from_a_gguf_on_the_hub_records_its_commit(hub, ggufs, tmp_path):
    name, bundle = f"{NAME}:Q4_K_M", tmp_path / "bundle"
    hub.refs["main"] = NEW
    manifest = pipeline.prepare(name, bundle, dense=True, revision="v1").manifest
    assert (manifest.model, manifest.commit) == (name, OLD)
    hub.go_offline()
    assert refresh(bundle) == []
    with pytest.raises(HotcoldError, match="the hub did not supply"):
        Checkpoint(f"{NAME}:Q8_0", revision="v1")


def test_run_downloads_once_and_then_asks_the_hub_nothing(hub, hotcold, empty_store):
    def commit_run(*arguments):
        result = hotcold("run", *arguments, "Hi", "-n", 1, "--chat-template", "plain")
        assert result.status == 0, result.err
        (model,) = hotcold("list", "--json").json["models"]
        assert (model["name"], model["source"]) == ("model", NAME)
        return model["commit"], re.findall(r"Download +(\w+)", result.err)

    commit, (download,) = commit_run(NAME)
    assert commit == OLD and download != "nothing"
    hub.asked.clear()
    hub.refs["main"] = NEW
    assert commit_run(NAME.upper()) == commit_run("model") == (OLD, []) and not hub.asked
    assert commit_run(NAME, "--revision", "v1") == (OLD, [])
    assert commit_run(NAME, "--revision", NEW)[0] == NEW
    assert commit_run(NAME, "--weights", "f16") == (NEW, ["nothing"])
