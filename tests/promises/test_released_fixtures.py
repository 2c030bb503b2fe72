"""Whatever the first release stored still opens or resumes, and gives the tokens that it gave then.

Only the command line and the public Python names are used. `fixtures/README.md` has the rest.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
from folders import FIXTURES
from hotcold import pipeline
from hotcold.runtime import Devices, Engine

RECORDED = json.loads((FIXTURES / "released/recorded.json").read_text())
BUNDLES = [name for name in RECORDED["generated"] if not name.startswith("unfinished/")]
ON_CPU = ("--device", "cpu")
PLACED = ("--weights", "f16", "--vram-budget", 0)
LONG_AGO = 10**9


@pytest.fixture(autouse=True)
def copied(empty_cache, tmp_path, monkeypatch):
    """Each file is dated long ago, which shows afterwards whether it was written again."""
    for name in "released", "v1":
        shutil.copytree(FIXTURES / name, tmp_path / name)
    for path in tmp_path.rglob("*"):
        os.utime(path, (LONG_AGO, LONG_AGO))
    monkeypatch.chdir(tmp_path / "released")


def assert_recorded_tokens(name, bundle=None, **devices):
    """Returns what the engine says of where it ran."""
    recorded = RECORDED["generated"][name]
    engine = Engine(bundle or name, threads=1, devices=Devices(**devices))
    completion = engine.generate(recorded["prompt"], max_tokens=len(recorded["tokens"]))
    assert completion.token_ids == recorded["tokens"]
    return engine.notice


def assert_untouched(folder, pattern):
    assert {path.stat().st_mtime for path in Path(folder).glob(pattern)} == {LONG_AGO}


def succeeded(result):
    assert result.status == 0, result.err
    return result.err


@pytest.mark.parametrize("name", BUNDLES)
def test_a_bundle_is_whole_and_gives_its_tokens(hotcold, name):
    succeeded(hotcold("inspect", name, "--verify"))
    notice = assert_recorded_tokens(name, device="cpu")
    assert ("read from the disk" in notice) == (name == "bundles/disk")
    assert_untouched(name, "*")


def test_a_gpu_placement_is_used_as_it_was_solved(hotcold, gpus):
    gpus()
    assert hotcold("inspect", "bundles/gpu", "--json").json["gpu_neurons"] == [84, 48]
    assert assert_recorded_tokens("bundles/gpu").startswith("Using ")
    assert not Path("../cache/placements").exists()


@pytest.mark.parametrize("model", RECORDED["identities"])
def test_a_checkpoint_keeps_its_identity(model):
    pipeline.prepare(model, "new", dense=True, weights="f16", vram_budget=0, device="cpu")
    manifest = json.loads(Path("new/manifest.json").read_text())
    assert manifest["identity"] == RECORDED["identities"][model]


def test_a_dense_bundle_is_up_to_date():
    pipeline.prepare("models/llama", "bundles/dense", dense=True, weights="q8_0", vram_budget=0)
    assert_untouched("bundles/dense", "*.safetensors")
    assert_recorded_tokens("bundles/dense", device="cpu")


def test_a_hardware_profile_is_solved_for(hotcold):
    succeeded(hotcold("solve", "bundles/dense", "--hardware", "hardware.json"))
    profile = json.loads(Path("hardware.json").read_text())
    placed_for = json.loads(Path("bundles/dense/placement.json").read_text())["hardware"]
    del profile["version"]
    assert profile.items() <= placed_for.items()
    assert_recorded_tokens("bundles/dense")


def test_a_finished_work_folder_is_bundled_as_it_is(hotcold, monkeypatch):
    monkeypatch.chdir("../v1")
    succeeded(hotcold("bundle", "work", "-o", "new", *ON_CPU))
    shutil.rmtree("work/references")  # which that release did not keep
    assert_untouched("work", "*/**/[!.]*.safetensors")
    assert_recorded_tokens("../v1/bundle", "new")


def test_an_interrupted_trace_goes_on(hotcold):
    work = "unfinished/trace"
    options = ("-w", work, "--tokens", 4400, *PLACED, *ON_CPU)
    succeeded(hotcold("prepare", "models/opt", "-o", "new", *options))
    assert_untouched(work, "trace/samples.parquet")
    assert_untouched(work, "trace/activations/*/part-00000.parquet")
    assert_recorded_tokens(work, "new")


def test_interrupted_training_goes_on(hotcold):
    work = "unfinished/train"
    options = ("-w", work, "--data", "text.txt", "--tokens", 400, *PLACED, *ON_CPU)
    succeeded(hotcold("prepare", "models/mixtral", "-o", "new", *options))
    assert_untouched(work, "trace/**/*.parquet")
    assert_untouched(work, "predictors/decoder.0.*")
    assert_recorded_tokens(work, "new")


@pytest.mark.parametrize(
    ("phase", "done", "left"),
    [
        ("layers", ["Layer 1 of"], ["Layer 2 of", "Step 1", "Step 4"]),
        ("end-to-end", ["Layer 1 of", "Layer 2 of", "Step 1", "Step 3"], ["Step 4"]),
    ],
)
def test_an_interrupted_fine_tune_goes_on(hotcold, phase, done, left):
    folder = f"unfinished/finetune-{phase}"
    options = ("--data", "text.txt", "--tokens", 2048, "--end-to-end", 0.3, "--save-minutes", 0)
    told = succeeded(hotcold("finetune", "models/llama", "-o", folder, *options, *ON_CPU))
    assert [step for step in done + left if step in told] == left
    succeeded(hotcold("prepare", folder, "-o", "new", "--dense", *PLACED, *ON_CPU))
    assert_recorded_tokens(folder, "new")
