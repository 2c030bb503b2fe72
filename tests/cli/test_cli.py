"""The commands as a user meets them, and bad input most of all."""

import json
import shutil

import numpy as np
import pytest
from folders import edit_json
from hotcold.runtime.bundle.manifest import BUNDLE_VERSION
from hotcold.runtime.system.tensor_files import map_tensors, write_tensors

PLAN_KEYS = {"vram_bytes", "ram_bytes", "gpu_neurons", "estimated_tokens_per_second"}


def test_the_stages_in_order_and_out_of_it(hotcold, checkpoint, texts, tmp_path):
    work, bundle = tmp_path / "my wörk", tmp_path / "my [bündle]"
    trace = ("trace", checkpoint("opt"), "-w", work, "--data", texts[0], "--tokens")
    hotcold("train", work).assert_refused("hotcold trace")
    assert "neurons fire" in hotcold(*trace, 1000).out
    hotcold("solve", work).assert_refused("hotcold train")
    assert "predicted" in hotcold("train", work).out
    hotcold("bundle", work, "-o", bundle).assert_refused("hotcold solve")
    assert not bundle.exists()
    assert "fits entirely" in hotcold("solve", work, "--vram-budget", "8 GB").out
    assert "KL from the float model" in hotcold("bundle", work, "-o", bundle).out
    assert "up to date" in hotcold(*trace, 1000).err

    hotcold("train", work, "--max-kl", 0.1)
    hotcold("bundle", work, "-o", bundle).assert_refused("hotcold solve")
    hotcold(*trace, 600)
    hotcold("solve", work).assert_refused("hotcold train")

    shutil.rmtree(work)
    moved = bundle.rename(tmp_path / "moved")
    generated = hotcold("generate", moved, "-p", "Hello", "-n", 5, "--json", "--device", "cpu")
    assert len(generated.json["token_ids"]) == 5
    assert generated.json["tokens_per_second"] > 0
    assert "wholly on the CPU" in generated.err
    assert (
        hotcold("generate", moved, "-p", "Hello", "-n", 5, "--device", "cpu").out
        == generated.json["text"] + "\n"
    )
    assert hotcold("inspect", moved, "--verify", "--json").json["gpu_neurons"] == [330, 330]
    scored = hotcold("eval", moved, "--data", texts[1], "--tokens", 200, "--json").json
    assert scored["tokens"] == 200
    assert all(
        0 < scored[key] <= 1 for key in ("kl", "top1_agreement", "recall", "ffn_bytes_share")
    )
    assert scored["perplexity"] == pytest.approx(scored["dense_perplexity"], rel=0.1)


@pytest.mark.parametrize("name", ["llama-silu", "opt", "t5"])
def test_demo_on_the_builtin_text(hotcold, checkpoint, tmp_path, name):
    result = hotcold("demo", checkpoint(name), "-o", tmp_path / "b", "--tokens", 1500)
    assert result.status == 0, result.err
    for phrase in ("\n> ", "Top-1 agreement", "tokens/s sparse", "tokens/s dense", "GPU neurons"):
        assert phrase in result.out


def test_solving_a_bundle_changes_only_its_placement(hotcold, bundle):
    before = {path.name: path.read_bytes() for path in bundle.glob("[!.]*")}
    plan = hotcold("solve", bundle, "--hardware", "rtx4090", "--slots", 2, "--json").json
    assert plan.keys() >= PLAN_KEYS
    assert plan.pop("estimated_baselines").keys() == {"layers", "attention", "powerinfer"}
    assert plan.items() <= hotcold("inspect", bundle, "--json").json.items()
    changed = [name for name, content in before.items() if (bundle / name).read_bytes() != content]
    assert changed == ["placement.json"]


def test_solve_compares_budgets_and_formats_and_stores_nothing(hotcold, work):
    before = (work / "placement.json").read_bytes()
    options = ("--vram-budget", 0, "--vram-budget", 1, "--weights", "f16", "--weights", "q4_0")
    plans = hotcold("solve", work, *options, "--json").json["plans"]
    assert [(plan["weights"], plan["fits_entirely"]) for plan in plans] == [
        ("f16", False), ("f16", True), ("q4_0", False), ("q4_0", True),
    ]  # fmt: skip
    assert hotcold("solve", work, *options).out.count("fits entirely") == 2
    assert (work / "placement.json").read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (("--data", "missing.txt"), "no such file"),
        (("--data", "empty.txt"), "is empty"),
        (("--vram-budget", "plenty"), "not a VRAM budget"),
        (("--vram-budget", "-2"), "not a VRAM budget"),
        (("--weights", "q3"), "not a weight format"),
        (("--hardware", "voodoo2"), "rtx4090"),
        (("--max-kl", "nan"), "not a KL budget"),
        (("--tokens", "0"), "too few"),
        (("--tokens", "many"), "--tokens"),
        (("-c", "9999"), "context"),
        (("--device", "abacus"), "abacus"),
    ],
)
def test_prepare_refuses_before_it_starts(
    hotcold, checkpoint, tmp_path, monkeypatch, arguments, phrase
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").touch()
    hotcold("prepare", checkpoint("opt"), "-o", "b", *arguments).assert_refused(phrase)
    assert [path.name for path in tmp_path.iterdir()] == ["empty.txt"]


def test_too_little_text(hotcold, checkpoint, texts, tmp_path):
    trace = ("trace", checkpoint("opt"), "-w", tmp_path / "w", "--data", tmp_path / "short.txt")
    (tmp_path / "short.txt").write_text("Hello there.")
    hotcold(*trace).assert_refused("gives only")
    (tmp_path / "short.txt").write_text(texts[0].read_text("utf-8")[:1500], "utf-8")
    assert "tokens wanted" in hotcold(*trace).err
    assert hotcold("train", tmp_path / "w").status == 0


def test_bad_models(hotcold, checkpoint, tmp_path):
    model = shutil.copytree(checkpoint("opt"), tmp_path / "model")
    trace = ("trace", model, "-w", tmp_path / "w")
    hotcold("trace", tmp_path / "nowhere", "-w", tmp_path / "w").assert_refused("not a folder")
    (model / "tokenizer.json").unlink()
    hotcold(*trace).assert_refused("no tokenizer")
    (model / "model.safetensors").write_bytes(b"version https://git-lfs")
    hotcold(*trace).assert_refused("model.safetensors", "git lfs pull")
    (model / "model.safetensors").write_bytes(b"half a header")
    hotcold(*trace).assert_refused("model.safetensors", "damaged")
    (model / "config.json").write_text('{"model_type": "gpt_bigcode"}')
    hotcold(*trace).assert_refused("gpt_bigcode", "gpt2, gpt_oss, granite, ", "llama, ministral")


def test_nothing_that_is_not_ours_is_overwritten(hotcold, checkpoint, work, bundle, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/manifest.json").write_text("{}")
    for target in (tmp_path / "site", checkpoint("opt")):
        hotcold("bundle", work, "-o", target).assert_refused("not empty")
        hotcold("trace", checkpoint("opt"), "-w", target).assert_refused("not empty")
    assert [path.name for path in (tmp_path / "site").iterdir()] == ["manifest.json"]
    hotcold("bundle", work, "-o", work).assert_refused("not empty")
    hotcold("trace", checkpoint("opt"), "-w", bundle).assert_refused("not empty")
    hotcold("trace", checkpoint("opt"), "-w", work).assert_refused("another model")
    hotcold("prepare", checkpoint("opt"), "-o", bundle).assert_refused("another model")
    assert hotcold("solve", work).status == 0


def test_a_changed_end_token_reaches_the_bundle(hotcold, checkpoint, texts, tmp_path):
    model = shutil.copytree(checkpoint("opt"), tmp_path / "model")
    prepare = ("prepare", model, "-o", tmp_path / "b", "--data", texts[0], "--tokens", 300)
    hotcold(*prepare)
    (model / "generation_config.json").write_text('{"eos_token_id": [1, 77]}')
    hotcold(*prepare)
    assert json.loads((tmp_path / "b/manifest.json").read_text())["text"]["end_tokens"] == [1, 77]


def test_bad_requests_of_a_bundle(hotcold, bundle, tmp_path):
    hotcold("generate", bundle, "-p", "word " * 300).assert_refused("context of 256", "Shorten")
    hotcold("generate", bundle, "-p", "a", "--top-p", 2).assert_refused("top_p")
    hotcold("generate", bundle, "-p", "a", "-t", 0).assert_refused("threads")
    hotcold("generate", tmp_path / "none", "-p", "a").assert_refused("no bundle")
    hotcold("solve", bundle, "--weights", "q4_0").assert_refused("holds f16")
    hotcold("solve", bundle, "--ram-budget", "1KiB").assert_refused("does not fit")


def edit_bytes(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def poison_weights(folder):
    path = folder / "decoder.0.safetensors"
    tensors = {name: array.copy() for name, array in map_tensors(path).items()}
    tensors["attention.output.weight"].view(np.float16)[0, 0] = np.nan
    write_tensors(path, tensors)


DAMAGE = {
    "missing file": lambda folder: (folder / "decoder.1.safetensors").unlink(),
    "truncated": edit_bytes("shared.safetensors", lambda content: content[:-100]),
    "garbled header": edit_bytes("decoder.0.safetensors", lambda c: b"\xff" * 64 + c[64:]),
    "garbled manifest": edit_bytes("manifest.json", lambda content: content[:200]),
    "garbled tokenizer": edit_bytes("tokenizer.json", lambda content: content[::-1]),
    "not finite": poison_weights,
    "wider": edit_json("manifest.json", lambda m: m["architecture"].update(hidden=4096)),
    "more neurons": edit_json("manifest.json", lambda m: m["architecture"].update(neurons=331)),
    "negative": edit_json("manifest.json", lambda m: m["architecture"].update(heads=-4)),
    "escape": edit_json(
        "manifest.json", lambda m: m["files"].update({"../x": m["files"]["tokenizer.json"]})
    ),
    "wrong cut": edit_json("placement.json", lambda p: p["choices"][0]["cut"].update(neurons=999)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_bundle_is_named_and_can_be_rebuilt(hotcold, bundle, work, damage):
    DAMAGE[damage](bundle)
    hotcold("generate", bundle, "-p", "a").assert_refused("damaged")
    hotcold("inspect", bundle, "--verify").assert_refused("damaged")
    assert hotcold("bundle", work, "-o", bundle).status == 0
    assert hotcold("generate", bundle, "-p", "a", "-n", 2).status == 0


def test_a_newer_format_is_refused_by_name(hotcold, bundle, work):
    newer = BUNDLE_VERSION + 1
    edit_json("manifest.json", lambda manifest: manifest.update(version=newer, novelty=1))(bundle)
    hotcold("inspect", bundle).assert_refused(f"version {newer}", "Upgrade")
    hotcold("bundle", work, "-o", bundle).assert_refused(f"version {newer}")


@pytest.mark.parametrize("command", ["plan", "inspect", "train", "solve"])
def test_an_unknown_users_home_is_named(hotcold, command):
    hotcold(command, "~no-such-user/x").assert_refused("home folder that is not known")
