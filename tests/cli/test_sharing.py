"""push, and run on what it shared, with the real client and a mock hub."""

import hashlib
import json
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from folders import FIXTURES, contents, edit_json, write_zeros
from hotcold.pipeline.evaluation.against_float import open_reference
from hotcold.pipeline.sharing import pushing
from hotcold.pipeline.sharing.licence import LICENCE_FILE
from hotcold.pipeline.sources.local_paths import without_paths
from hotcold.pipeline.storing import making, pulling
from hotcold.runtime import Devices
from hotcold.runtime.bundle import store
from hotcold.runtime.bundle.reader import Bundle
from huggingface_hub import ModelCard, constants
from markdown_it import MarkdownIt
from mock_hub import READER, Repo, writable_hub

pytestmark = pytest.mark.usefixtures("empty_store")
SOURCE, REPO, LAYER = "maker/base", "me/Tiny-hotcold", "decoder.0.safetensors"
ASK = ("Hi", "-n", 4, "--temp", 0, "-t", 1)
TERMS = {
    "README.md": b"---\nlicense: other\nlicense_name: tiny-terms\nlicense_link: LICENSE\n---\nBase",
    "LICENSE": b"Be kind.",
    "NOTICE.txt": b"Made by maker.",
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with writable_hub(monkeypatch, tmp_path / "hub") as server:
        server.repos[SOURCE] = Repo().commit(TERMS | {"notes.txt": b"Not a licence"})
        yield server


@pytest.fixture
def shared(hub, bundle):
    """A calibrated bundle whose source is on the hub."""
    restate(bundle, model=SOURCE, commit=hub.repos[SOURCE].head)
    return bundle


@pytest.fixture
def repo(hub, shared):
    pushing.push(shared, REPO)
    hub.asked.clear()
    return hub.repos[REPO]


def restate(folder, **fields):
    edit_json("manifest.json", lambda manifest: manifest.update(fields))(folder)


def card_of(repo):
    return ModelCard(repo.files["README.md"].decode())


def writes(hub):
    return [request for request in hub.asked if not request.startswith(("GET", "HEAD"))]


def test_a_pushed_bundle_runs_by_its_name_and_then_offline(hotcold, hub, shared):
    expected, opened = hotcold("run", shared, *ASK).out, Bundle(shared)
    (shared / "report.html").write_text("Not the bundle's")
    pushed = hotcold("push", store.add("mine", shared).name, REPO)
    repo = hub.repos[REPO]
    assert f"{hub.url}/{REPO} (public), at commit {repo.head}" in pushed.out, pushed.err
    added = {"manifest.json", "placement.json", "hotcold.json", ".gitattributes", *TERMS}
    assert repo.files.keys() == opened.manifest.files.keys() | added and len(repo.commits) == 2
    assert all(repo.files[name] == (shared / name).read_bytes() for name in opened.manifest.files)

    first = hotcold("run", REPO, *ASK)
    assert first.out == expected != "" and "Downloading" in first.err, first.err
    assert (store.get("tiny-hotcold").folder / "NOTICE.txt").read_bytes() == TERMS["NOTICE.txt"]
    facts = hotcold("list", "--json").json["models"][1]
    assert (facts["source"], facts["shared_commit"]) == (REPO, repo.head)
    hub.asked.clear()
    for words in ([REPO.upper()], ["tiny-hotcold"], [REPO, "--name", "copy"]):
        assert hotcold("run", *words, *ASK).out == expected
    assert contents(store.get("copy").folder) == contents(store.get("tiny-hotcold").folder)
    assert len(hotcold("generate", REPO, "-p", "Hi", "-n", 2, "--json").json["token_ids"]) == 2
    assert "is calibrated" in hotcold("calibrate", "tiny-hotcold").out
    hotcold("run", REPO, "--weights", "q4_0").assert_refused("is a bundle already")
    assert not hub.asked


def test_the_card_has_the_source_licence_and_kl(hotcold, hub, shared):
    measured = {"kl": 0.01234, "top1_agreement": 0.951, "tokens": 2048}
    more = {"kl_interval": [0.0101, 0.0152], "text_fingerprint": "0123abcd"}
    restate(shared, against_float=measured | more)
    commit = hub.repos[SOURCE].head
    hub.repos[SOURCE].commit({"README.md": b"---\nlicense: mit\n---\n"})  # not what it was made of
    preview = hotcold("push", shared, REPO, "--dry-run")
    assert not writes(hub) and "NOTICE.txt" in preview.err
    hotcold("push", shared, REPO)
    assert hub.repos[REPO].files["README.md"].decode() == preview.out
    card = card_of(hub.repos[REPO])
    stated = card.data.license, card.data.license_name, card.data.license_link
    assert stated == ("other", "tiny-terms", "LICENSE") and card.data.base_model == SOURCE
    for phrase in commit, "0.0123 (95% interval: 0.0101 to 0.0152)", "95.1%", "2,048", "0123abcd":
        assert phrase in card.text
    assert f"hotcold run {REPO}\n" in card.text

    restate(shared, against_float=measured)
    assert "no interval" in hotcold("push", shared, REPO, "--dry-run").out
    restate(shared, against_float=None)
    assert "No KL divergence" in hotcold("push", shared, REPO, "--dry-run").out


def test_text_stays_text_in_the_card(hotcold, shared, tmp_path):
    odd = "a` <b>bold</b> [x](y) ![z](w)\n\n---\n# {{ heading }}: *"
    restate(shared, model=odd.replace("/", ""), commit=None, activation=odd)
    metadata = json.dumps({"license": [odd, "mit"], "license_name": odd, "license_link": odd})
    (tmp_path / "README.md").write_text(f"---\n{metadata}\n---\n")
    card = ModelCard(hotcold("push", shared, REPO, "--dry-run", "--licence-from", tmp_path).out)
    assert card.data.license == [" ".join(odd.split()), "mit"] and not card.data.license_link
    page = MarkdownIt().render(card.text)
    assert page.count("<h1>") == 1 and page.count("{{ heading }}") == 4
    assert not any(tag in page for tag in ("<b>", "<a", "<img", "<hr", "<em>"))


def test_a_licence_is_never_invented_or_passed_over(hotcold, hub, bundle, checkpoint, tmp_path):
    hotcold("push", bundle, REPO).assert_refused("not at hand", "--licence-from")
    source = shutil.copytree(checkpoint("llama-relu"), tmp_path / "local")
    (source / "LICENSE.md").write_text("Mine.")
    hotcold("run", source, "")
    assert "states no licence" in hotcold("push", "local", REPO).err
    card = card_of(hub.repos[REPO])
    assert card.data.license is None and card.data.base_model is None
    assert "states no licence" in card.text and hub.repos[REPO].files["LICENSE.md"] == b"Mine."

    hotcold("run", REPO, "")
    hotcold("calibrate", REPO).assert_refused("needs the checkpoint")
    assert hotcold("push", REPO, "me/again").status == 0
    assert hub.repos["me/again"].files["LICENSE.md"] == b"Mine."

    hub.repos[SOURCE].private = True
    named = hotcold("push", "local", REPO, "--licence-from", SOURCE)
    assert card_of(hub.repos[REPO]).data.license == "other" and "gated or private" in named.err
    card = b"---\nlicense: other\nlicense_link: ./notes.txt\n---\n"
    commit = hub.repos[SOURCE].commit({"README.md": card}).head
    linked = hotcold("push", bundle, REPO, "--licence-from", SOURCE, "--dry-run")
    assert f"/{SOURCE}/blob/{commit}/notes.txt>" in linked.out
    restate(bundle, model="maker/gone")
    hotcold("push", bundle, REPO).assert_refused("licence is out of reach", "maker/gone")
    hub.repos[SOURCE].commit({"README.md": b"---\nlicense: [\n---\n"})
    hotcold("push", bundle, REPO, "--licence-from", SOURCE).assert_refused("not YAML")


def test_a_source_is_found_by_its_name_only_if_it_is_the_same(hotcold, hub, bundle, checkpoint):
    source, push = bundle.parent / Bundle(bundle).manifest.model, ("push", bundle, REPO)
    shutil.copytree(checkpoint("llama-silu"), source)
    (source / "README.md").write_text("---\nlicense: mit\n---\n")
    hotcold(*push).assert_refused("not at hand")
    hotcold(*push, "--licence-from", "mit").assert_refused("not a licence")
    shutil.copytree(checkpoint("llama-relu"), source, dirs_exist_ok=True)
    assert ModelCard(hotcold(*push, "--dry-run").out).data.license == "mit"


def test_a_bundle_given_for_a_checkpoint_is_called_one(hotcold, shared, repo, monkeypatch):
    monkeypatch.chdir(shared.parent)
    hotcold("plan", shared.name).assert_refused("is a bundle")
    hotcold("plan", REPO).assert_refused("is a bundle", f"hotcold run {REPO}")


def test_which_files_are_licences():
    names = (
        "LICENSE Licence.md LICENSE-MODEL MODEL_LICENSE.pdf Notice USE_POLICY.md LICENSE-2.0.txt"
    )
    others = "../LICENSE a/LICENSE c:LICENSE license.py license.json unnoticed.txt README.md"
    assert [n for n in f"{names} {others}".split() if LICENCE_FILE.fullmatch(n)] == names.split()


def test_nothing_tells_of_the_publishers_machine(hotcold, hub, shared, hardware, tmp_path):
    edit_json("hardware.json", lambda profile: profile.update(name="alice-pc"))(tmp_path)
    hotcold("solve", shared, "--hardware", hardware, "--ram-budget", 3, "-c", 50, "--slots", 2)
    kept = {"hidden_size": 8, "prefix": "and/or: ", "eos": "</s>", "url": "https://a.org/b"}
    config = kept | {
        "_name_or_path": "alice/run-7",
        "text_config": {"base": "C:\\Users\\alice\\m", "files": ["~alice/a", "b"]},
        "command": "train --out=/home/alice/x",
        "/home/alice": 1,
    }
    calibration = {"sources": ["alice.txt", "maker/corpus"], "tokens": 9, "max_kl": 0.1}
    restate(shared, source_config=config, calibration=calibration)
    assert hotcold("push", shared, REPO).status == 0
    files = hub.repos[REPO].files
    assert not any(word in data for data in files.values() for word in (b"alice", bytes(tmp_path)))
    public = json.loads(files["manifest.json"])["source_config"]
    assert public == kept | {"text_config": {"files": ["b"]}}
    assert "`maker/corpus`" in card_of(hub.repos[REPO]).text

    # As `hf upload` would put it there, with no receipt
    hub.repos["me/plain"] = Repo().commit(contents(shared))
    for name in (REPO, "me/plain"):
        assert hotcold("run", name, "").status == 0
        placed = Bundle(store.made_from(name)[0].folder).placement
        assert (placed.vram_budgets, placed.ram_budget, placed.slots) == ((0,), None, 1)
        assert placed.context > 50 and not placed.uses_gpu


def test_a_shared_bundle_still_knows_its_reference(checkpoint, bundle, tmp_path):
    source = shutil.copytree(checkpoint("llama-relu"), tmp_path / "source")
    edit_json("config.json", lambda config: config.update(_name_or_path="/home/a/b"))(source)
    config = without_paths(json.loads((source / "config.json").read_text()))
    restate(bundle, source_config=config, activation="relu2")
    assert open_reference(str(source), Bundle(bundle).manifest).activation == "relu2"


def test_pushing_again_is_one_commit_that_removes_only_our_stale_files(hotcold, hub, shared, repo):
    assert "is up to date" in hotcold("push", shared, REPO).out and len(repo.commits) == 2
    repo.commit({"demo.png": b"Someone's"})
    hub.repos["maker/other"] = Repo().commit({"README.md": b"---\nlicense: mit\n---\n"})
    repo.commit({"LICENSE": b"Edited"})
    assert hotcold("push", shared, REPO, "--licence-from", "maker/other").status == 0
    assert len(repo.commits) == 5 and card_of(repo).data.license == "mit"
    assert "NOTICE.txt" not in repo.files and {"demo.png", "LICENSE"} <= repo.files.keys()
    assert not any(request.startswith("PUT") for request in hub.asked)
    hotcold("push", shared, REPO).assert_refused("LICENSE was written or edited by hand")


def test_an_edited_card_is_never_replaced(hotcold, shared, repo):
    repo.commit({"README.md": (edited := repo.files["README.md"] + b"My notes")})
    restate(shared, against_float=None)
    for _ in range(2):
        hotcold("push", shared, REPO).assert_refused("README.md", "--keep-card")
        assert hotcold("push", shared, REPO, "--keep-card").status == 0
        assert repo.files["README.md"] == edited
    assert json.loads(repo.files["manifest.json"])["against_float"] is None
    repo.commit({"README.md": None})
    assert hotcold("push", shared, REPO).status == 0 and "No KL" in card_of(repo).text


def test_what_is_refused_before_anything_is_written(hotcold, hub, shared, repo, monkeypatch):
    def refused(name, *options, because):
        hotcold("push", shared, name, *options).assert_refused(because)

    for name in ("bare", "me/a b", "me/a/b", "me/../b", "me/a--b", ""):
        refused(name, because="OWNER/NAME")
    refused(REPO, "--private", because="is public")
    hub.repos["me/model"] = Repo().commit({"config.json": b"{}"})
    refused("me/model", because="did not push, such as config.json")
    hub.repos["me/blank"] = Repo().commit({"README.md": b"Mine"})
    refused("me/blank", because="--keep-card")
    hub.repos["me/newer"] = Repo().commit({"hotcold.json": b'{"version": 99}'})
    refused("me/newer", because="me/newer/hotcold.json has format version 99")
    hub.repos["me/old"] = Repo().commit(contents(FIXTURES / "shared/v1"))
    refused("me/old", because="another model, model")
    restate(shared, identity="other")
    refused(REPO, because=f"another version of {SOURCE}")
    write_zeros(shared / LAYER)
    refused("me/new", because="damaged")
    hub.go_offline()
    refused("me/new", because="out of reach")
    monkeypatch.delenv("HF_TOKEN")
    refused("me/new", because="hf auth login")
    assert not writes(hub)


def test_what_the_hub_refuses(hotcold, hub, shared, repo, monkeypatch):
    hotcold("push", shared, "them/new").assert_refused("write to them/new", "No rights")
    for token in (READER, "mock-expired"):
        with monkeypatch.context() as patch:
            patch.setenv("HF_TOKEN", token)
            hotcold("push", shared, REPO).assert_refused("does not let your token write")
    repo.commit({".gitignore": b"NOTICE.txt", "NOTICE.txt": None})
    hotcold("push", shared, REPO).assert_refused("left out NOTICE.txt", ".gitignore")

    restate(shared, against_float=None)
    monkeypatch.setattr(Bundle, "verify", lambda *_: repo.commit({"notes.txt": b"Meanwhile"}))
    hotcold("push", shared, REPO).assert_refused("changed meanwhile")


def test_a_private_bundle_needs_a_token(hotcold, hub, shared, monkeypatch):
    assert "(private)" in hotcold("push", shared, REPO, "--private").out
    assert "(private)" in hotcold("push", shared, REPO).out and hub.repos[REPO].private
    monkeypatch.delenv("HF_TOKEN")
    hotcold("run", REPO, "").assert_refused("If it is private")
    monkeypatch.setenv("HF_TOKEN", READER)
    assert hotcold("run", REPO, "").status == 0


def test_what_is_refused_before_the_download(hotcold, hub, repo, monkeypatch):
    good, manifest = repo.head, json.loads(repo.files["manifest.json"])
    repo.commit({LAYER: b"Short"})
    hotcold("run", REPO, "").assert_refused(LAYER, "wrong size")
    repo.commit({"manifest.json": json.dumps(manifest | {"version": 99}).encode()})
    hotcold("run", REPO, "").assert_refused(f"{REPO}/manifest.json", "version 99", "Upgrade")
    hotcold("run", REPO, "", "--revision", "v9").assert_refused("no revision 'v9'")
    asking = ("run", REPO, "", "--revision", good)
    hotcold(*asking, "--weights", "q4_0").assert_refused("is a bundle already")
    hotcold(*asking, "-c", 10**7).assert_refused("outside this model's range")
    hotcold(*asking, "--ram-budget", "lots").assert_refused("RAM budget")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    hotcold(*asking).assert_refused("Make room")
    assert not hub.served and store.names() == []


def test_a_checkpoint_is_not_taken_for_a_bundle(hub, repo):
    ours = {"manifest.json": repo.files["manifest.json"]}
    for files in {"manifest.json": b"{}"}, ours | {"config.json": b"{}"}, {}:
        hub.repos["me/other"] = Repo().commit(files)
        assert not pulling.holds_bundle("me/other", None)
    repo.commit({"config.json": b"{}"})
    assert pulling.holds_bundle(REPO, None)


def test_a_download_resumes_within_a_file(hotcold, hub, shared, repo, monkeypatch):
    sizes = {name: file.bytes for name, file in Bundle(shared).manifest.files.items()}

    @contextmanager
    def interrupted(_, total):
        def advance(amount):
            done.append(amount)
            if sum(done) > 0.6 * total:
                raise KeyboardInterrupt

        done = []
        yield advance

    with monkeypatch.context() as patch:
        patch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1000)
        patch.setattr(pulling, "progress", interrupted)
        assert hotcold("run", REPO, "").status == 130
    assert "tiny-hotcold is unfinished" in hotcold("list").err
    left = {path.name: path.stat().st_size for path in store.next_folder("tiny-hotcold").iterdir()}
    assert any(size for name, size in left.items() if name.endswith(".partial"))
    hub.served = 0
    assert hotcold("run", REPO, "").status == 0
    assert hub.served == sum(sizes.values()) - sum(left.values())
    Bundle(store.get("tiny-hotcold").folder).verify()


def test_a_newer_commit_replaces_it_only_when_asked_for_and_whole(hotcold, hub, shared, repo):
    hotcold("run", REPO, "")
    first, hub.served = store.get("tiny-hotcold"), 0
    changed = bytearray(repo.files[LAYER])
    changed[len(changed) // 2] ^= 1
    manifest = json.loads(repo.files["manifest.json"])
    manifest["files"][LAYER]["sha256"] = hashlib.sha256(changed).hexdigest()
    repo.commit({"manifest.json": json.dumps(manifest).encode()})
    assert hotcold("run", REPO, "").status == 0 and not hub.served
    hotcold("run", REPO, "", "--revision", "main").assert_refused(LAYER, "arrived damaged")
    assert store.entries() == [first]
    repo.commit({LAYER: bytes(changed)})
    hub.served = 0
    for _ in range(2):
        assert hotcold("run", "tiny-hotcold", "", "--revision", "main").status == 0
    assert hub.served == len(changed)
    assert (store.get("tiny-hotcold").folder / LAYER).read_bytes() == changed


def test_calibrating_a_shared_bundle_uses_its_checkpoint(hotcold, hub, checkpoint):
    source = hub.repos[SOURCE].commit(contents(checkpoint("llama-relu")))
    commit = source.head
    assert "dense, q8_0" in hotcold("run", SOURCE, "").err
    hotcold("push", SOURCE, REPO)
    hotcold("rm", SOURCE)
    hotcold("run", REPO, "")
    source.commit({"config.json": None})
    assert making.calibrate("tiny-hotcold", tokens=200, weights="f16").manifest.commit == commit
    assert hotcold("run", REPO, "").status == 0 and store.get("tiny-hotcold").manifest().recalls
    assert hotcold("refresh", REPO, "--json").json["changed"] == []
    hub.repos[REPO].commit({})
    hotcold("run", REPO, "", "--revision", "main").assert_refused("made on this machine")


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_an_earlier_bundle_can_be_shared(hotcold, hub, version):
    folder = FIXTURES / version / "bundle"
    assert hotcold("push", folder, REPO, "--licence-from", SOURCE).status == 0
    pulled = pulling.pull(REPO, None, "old", Devices(), None)
    assert pulled.manifest().files == Bundle(folder).manifest.files


def test_a_stored_record_of_a_download_still_opens():
    home = shutil.copytree(FIXTURES / "store/v1-pulled", store.root() / "old")
    current = json.loads((home / store.ENTRY).read_text())["bundle"]
    shutil.copytree(FIXTURES / "v2/bundle", home / current)
    assert store.get("old").is_as_pulled and store.get("old").pulled.commit == "a" * 40
