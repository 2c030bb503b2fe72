"""What users have stored must always open. Add a folder for each new version, and change none.

A folder of `fixtures` has a tiny random `model`, with the `work` folder and `bundle` made from it.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import tiny
import transformers
from folders import FIXTURES, edit_json
from hotcold import pipeline
from hotcold.data.traces import TRACE_VERSION, Sample
from hotcold.pipeline.evaluation.scoring import scored_logits
from hotcold.runtime.bundle.manifest import BUNDLE_VERSION
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.engine import load_model
from safetensors.numpy import load_file
from same_weights import SameWeights, assert_computes_the_same
from skipping import typical_error


@pytest.fixture(params=sorted(path.name for path in FIXTURES.glob("v*")))
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / request.param, tmp_path / "stored"))
    return Path.cwd()


def test_the_current_versions_have_a_fixture():
    manifest = json.loads((FIXTURES / f"v{BUNDLE_VERSION}/bundle/manifest.json").read_text())
    samples = pq.read_schema(FIXTURES / f"v{TRACE_VERSION}/work/trace/samples.parquet")
    assert manifest["version"] == BUNDLE_VERSION
    assert int(samples.metadata[b"hotcold_trace_version"]) == TRACE_VERSION


def test_a_stored_bundle_computes_as_transformers_on_its_weights(hotcold, stored, monkeypatch):
    assert hotcold("inspect", "bundle", "--verify").status == 0
    assert hotcold("solve", "bundle", "--vram-budget", 0).status == 0
    config = transformers.AutoConfig.from_pretrained("model", dtype="float32")
    monkeypatch.setitem(tiny.CONFIGS, "stored", lambda: config)
    model, reference = load_model(Bundle("bundle"), 64), SameWeights("stored", stored / "bundle")
    assert_computes_the_same(model, reference)

    reference.layers[1].mlp.down_proj.weight *= 1.005
    with pytest.raises(AssertionError, match="in every text"):
        assert_computes_the_same(model, reference)


def test_a_stored_bundle_takes_its_shortcuts():
    recorded = load_file(FIXTURES / "shortcuts/recorded.safetensors")
    (bundle := Bundle(FIXTURES / "shortcuts/bundle")).verify()
    model, sample = load_model(bundle, 64), Sample(recorded["tokens"].tolist(), prompt=16)

    def error(dense):
        found = np.array(list(scored_logits(model, model.new_cache(), sample, dense)))
        return typical_error(found, recorded["logits"].astype(np.float32))

    assert error(dense=False) < 0.01 and error(dense=True) > 0.1


def test_a_stored_work_folder_is_bundled_and_trained_again(stored):
    rows = pd.read_parquet("work/trace/activations")
    assert {"sample", "position", "input", "scale", "active", "layer"} == set(rows)
    recorded = Bundle("bundle").manifest.against_float.kl
    assert pipeline.bundle("work", "again").against_float.kl == pytest.approx(recorded, rel=0.2)
    shutil.rmtree("work/predictors")
    assert 0 < pipeline.train("work", max_kl=0.1).kl <= 0.1


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("bundle/placement.json", ("inspect", "bundle")),
        ("work/work.json", ("train", "work")),
        ("work/trace/stage.json", ("train", "work")),
        ("work/train/stage.json", ("solve", "work")),
        ("work/solved.json", ("bundle", "work", "-o", "again")),
        ("model/config.json", ("solve", "bundle", "--hardware", "model/config.json")),
    ],
)
def test_a_newer_file_is_refused_by_name(hotcold, stored, name, command):
    edit_json(name, lambda content: content.update(version=99, novelty=1))(stored)
    hotcold(*command).assert_refused(Path(name).name, "version 99", "Upgrade")


def test_a_stored_file_without_its_version_is_damaged(hotcold, stored):
    edit_json("bundle/manifest.json", lambda content: content.pop("version"))(stored)
    hotcold("inspect", "bundle").assert_refused("damaged", "version")


def test_a_newer_trace_is_refused_by_name(hotcold, stored):
    table = pq.read_table(path := "work/trace/samples.parquet")
    pq.write_table(table.replace_schema_metadata({"hotcold_trace_version": "99"}), path)
    Path("work/trace/.samples.parquet.sha256").unlink(missing_ok=True)
    hotcold("bundle", "work", "-o", "again").assert_refused("samples.parquet", "version 99")
