"""`inspect` and `report` on work folders, and the tables that `inspect` writes."""

import re
import shutil
from functools import cache
from pathlib import Path

import current
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import variants
from activations import fewest_for, given_to, of_experts
from folders import FIXTURES, edit_json, write_zeros
from hotcold import pipeline
from hotcold.data import traces
from hotcold.pipeline.reporting import table_files
from hotcold.pipeline.reporting.activity import Activity
from hotcold.pipeline.reporting.verdict import judge
from hotcold.pipeline.sources.families import describe
from hotcold.pipeline.storage.checksums import discard
from hotcold.pipeline.workdir import Work
from hotcold.predictors.options import rows_to_fit
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.system.tensor_files import write_tensors
from pages import Page
from placed import budget
from safetensors.numpy import load_file

RELEASED = FIXTURES / "released"


@pytest.fixture(scope="module")
def traced(tmp_path_factory, texts):
    """A work folder whose checkpoint is gone."""

    @cache
    def trace(name):
        folder = tmp_path_factory.mktemp(name)
        (variants if name in variants.VARIANTS else current).save_checkpoint(name, folder / "model")
        tiny.make_tokenizer("llama").save_pretrained(folder / "model")
        pipeline.trace(folder / "model", folder / "work", data=texts[0], tokens=500)
        shutil.rmtree(folder / "model")
        return folder / "work"

    return trace


@pytest.fixture(scope="module")
def llama(prepared):
    """Layer 1's normalised inputs, its activations, and each token's sample and position."""

    @cache
    def run(name):
        model = tiny.make_model(name)
        mlp = model.model.layers[1].mlp
        found, places = given_to([mlp, mlp.down_proj], model, prepared(name).work / "trace")
        return found[0][0].numpy(), found[1][0].numpy(), places

    return run


def everything_in(folder):
    return {p: (p.stat().st_mtime_ns, p.stat().st_size) for p in [folder, *folder.rglob("*")]}


def assert_describes(layer, values, by_count, routed=1.0):
    """`values` are [tokens, neurons], without the samples' first tokens."""
    sizes = np.abs(values.astype(float))
    heat = (sizes > 0).mean(0) if by_count else sizes.mean(0)
    effective = sum(each.mean() ** 2 / (each**2).mean() for each in sizes.T if each.any())
    assert layer["skew_by"] == ("frequency" if by_count else "magnitude")
    assert layer["skew"] == fewest_for(0.8, heat) / len(heat)
    assert [layer["sparsity"], layer["routed_sparsity"], layer["effective_sparsity"]] == (
        pytest.approx(
            [
                (sizes == 0).mean(),
                1 - (sizes > 0).mean() / routed,
                1 - effective / len(heat) / routed,
            ],
            abs=1e-4,
        )
    )
    return heat


@pytest.mark.parametrize("name", ["llama-relu", "llama-silu"])
def test_sparsity_skew_and_hot_neurons_are_transformers(hotcold, prepared, llama, tmp_path, name):
    _, values, places = llama(name)
    files = "--layers", tmp_path / "layers.parquet", "--hot-neurons", tmp_path / "hot.csv"
    told = hotcold("inspect", prepared(name).work, *files, "--json").json
    assert (told["stage"], told["tokens"]) == ("solved", len(places))
    heat = assert_describes(told["layers"][1], values[places[:, 1] > 0], name == "llama-relu")
    assert told["skew"] == pytest.approx(np.mean([layer["skew"] for layer in told["layers"]]))

    row, layer = pd.read_parquet(files[1]).iloc[1].dropna().to_dict(), told["layers"][1]
    selector = {
        "selector": layer["selector"]["kind"],
        "predictor_width": layer["selector"]["width"],
    }
    assert row == {key: value for key, value in (layer | selector).items() if value is not None}
    hot, count = pd.read_csv(files[3]).query("layer == 1"), fewest_for(0.8, heat)
    hottest = np.sort(heat)[::-1][:count]
    np.testing.assert_allclose(heat[hot["row"]], hottest, atol=3e-4)
    np.testing.assert_allclose(hot["cumulative_share"], hottest.cumsum() / heat.sum(), atol=1e-4)
    assert hot["expert"].isna().all() and hot["row"].is_unique


def test_experts_with_a_relu(hotcold, traced):
    work, model = traced("smallthinker-21b"), variants.make_model("smallthinker-21b")
    experts = model.model.layers[1].mlp.experts
    (given,), places = given_to([experts], model, work / "trace")
    values = of_experts(experts, torch.relu, *given)[places[:, 1] > 0]
    told = hotcold("inspect", work, "--json").json
    assert_describes(told["layers"][1], values.reshape(len(values), -1), True, routed=2 / 5)
    assert told["layers"][1]["expert_skew"] == fewest_for(0.8, (values != 0).sum((0, 2))) / 5
    assert "routed to 40% of the experts" in hotcold("inspect", work).out


def test_swiglu_experts_and_a_shared_mlp_are_found_in_the_checkpoint(hotcold, traced, tmp_path):
    work, model = traced("granite-4-shared"), variants.make_model("granite-4-shared")
    layer = model.model.layers[1]
    modules = layer.block_sparse_moe.experts, layer.shared_mlp.output_linear
    (given, (shared,)), places = given_to(modules, model, work / "trace")
    later = places[:, 1] > 0
    routed, shared = of_experts(modules[0], modules[0].act_fn, *given)[later], shared.numpy()[later]
    files = "--hot-neurons", tmp_path / "all.parquet", "--hot-share", 1
    told = hotcold("inspect", work, *files, "--json").json
    values = np.hstack([routed.reshape(len(routed), -1), shared])
    assert_describes(told["layers"][1], values, False, routed=4 / 7)

    rows = pd.read_parquet(files[1]).query("layer == 1")
    assert sorted(rows["neuron"]) == list(range(350))
    wanted = [
        np.abs(shared[:, row] if np.isnan(expert) else routed[:, int(expert), row]).mean()
        for expert, row in zip(rows["expert"], rows["row"], strict=True)
    ]
    np.testing.assert_allclose(rows["mean_magnitude"], wanted, rtol=1e-3)


def test_layers_keep_the_checkpoints_numbers_where_some_have_no_ffn(hotcold, traced, tmp_path):
    told = hotcold("inspect", traced("nemotron-h"), "--hot-neurons", tmp_path / "a.csv", "--json")
    assert [(layer["layer"], layer["ffn"]) for layer in told.json["layers"]] == [(1, 0), (3, 1)]
    assert set(pd.read_csv(tmp_path / "a.csv").groupby(["layer", "ffn"]).groups) == {(1, 0), (3, 1)}


def test_a_predictors_recall_precision_and_size(hotcold, prepared, llama):
    made, (x, values, places) = prepared("llama-relu"), llama("llama-relu")
    arrays = load_file(made.work / "train/decoder.1.safetensors")
    own = {name.split(".", 3)[3]: array for name, array in arrays.items() if "predictor" in name}
    features = np.maximum(x @ own["features.weight"].T + own["features.bias"], 0)
    later = places[:, 1] > 0
    chosen = (features @ own["scores.weight"].T + own["scores.bias"] > 0)[later]
    active = values[later] != 0
    first_shard = len(traces.read_residuals(made.work / "trace", 1, 0))
    unfitted = slice(rows_to_fit(first_shard), first_shard)
    recall = chosen[unfitted][active[unfitted]].mean()
    stored = load_file(made.bundle / "decoder.1.safetensors")
    for folder in made.work, made.bundle:
        layer = hotcold("inspect", folder, "--json").json["layers"][1]
        assert layer["precision"] == pytest.approx(active[chosen].mean(), abs=1e-3)
        assert layer["recall"] == pytest.approx(recall, abs=2e-3)
        assert layer["predictor_parameters"] == sum(array.size for array in own.values())
        assert layer["predictor_bytes"] == sum(stored[n].nbytes for n in stored if "predictor" in n)
        assert f"{layer['precision']:.1%}" in hotcold("inspect", folder).out
    imported = hotcold("inspect", RELEASED / "bundles/imported", "--json").json["layers"][0]
    assert imported["predictor_bytes"] and imported["precision"] is imported["recall"] is None


def stored_gates(bundle, rows, width):
    return load_file(bundle / "decoder.1.safetensors")["ffn.0.gate.weight"].view("f2")[rows, :width]


def test_a_bundles_hot_neurons_are_the_checkpoints_rows(hotcold, prepared, checkpoint, tmp_path):
    made = prepared("llama-relu")
    hotcold("inspect", made.bundle, "--hot-neurons", tmp_path / "hot.csv")
    hot = pd.read_csv(tmp_path / "hot.csv").query("layer == 1")
    weights = load_file(checkpoint("llama-relu") / "model.safetensors")
    wanted = weights["model.layers.1.mlp.gate_proj.weight"][hot["row"]].astype("f2")
    np.testing.assert_array_equal(stored_gates(made.bundle, hot["stored_row"], 72), wanted)
    kept = Bundle(made.bundle).layout.kept[1]
    np.testing.assert_allclose(hot["summed"], np.sort(kept)[::-1][: fewest_for(0.8, kept)])

    hotcold("inspect", made.work, "--hot-neurons", tmp_path / "all.csv", "--hot-share", 1)
    same = pd.read_csv(tmp_path / "all.csv").query("layer == 1").set_index("neuron").loc[hot["row"]]
    for column in "stored_row", "selected", "summed", "device":
        assert same[column].tolist() == hot[column].tolist()


def test_a_bundles_experts_are_the_checkpoints(hotcold, tmp_path):
    bundle = RELEASED / "bundles/experts"
    hotcold("inspect", bundle, "--hot-neurons", tmp_path / "hot.parquet")
    hot = pd.read_parquet(tmp_path / "hot.parquet").query("layer == 1")
    weights = load_file(RELEASED / "models/mixtral/model.safetensors")
    wanted = np.array(
        [
            weights[f"model.layers.1.block_sparse_moe.experts.{expert}.w1.weight"][row]
            for expert, row in zip(hot["expert"], hot["row"], strict=True)
        ],
        "f2",
    )
    assert hot["expert"].nunique() > 1
    np.testing.assert_array_equal(stored_gates(bundle, hot["stored_row"], wanted.shape[1]), wanted)


@pytest.mark.parametrize("device", ["gpu", "disk"])
def test_each_neuron_has_the_device_that_it_was_placed_on(hotcold, tmp_path, device):
    files = "--hot-neurons", tmp_path / "all.csv", "--hot-share", 1
    told = hotcold("inspect", RELEASED / "bundles" / device, *files, "--json").json
    for index, rows in pd.read_csv(files[1]).sort_values("stored_row").groupby("layer"):
        hot, cold = told["gpu_neurons"][index], told["disk_neurons"][index]
        wanted = ["gpu"] * hot + ["ram"] * (len(rows) - hot - cold) + ["disk"] * cold
        assert rows["device"].tolist() == wanted
    assert sum(told[f"{device}_neurons"]) > 0


@pytest.mark.parametrize(
    ("settings", "active", "worthwhile", "phrase"),
    [
        ({"hidden_act": "relu"}, 0.1, True, "Yes. For a typical token, 90.0%"),
        ({"hidden_act": "relu"}, 0.9, False, "No. For a typical token, 10.0%"),
        ({"hidden_act": "relu", "intermediate_size": 256}, 0.1, False, "sparse, but gains little"),
        ({}, 1.0, None, "A little, at best. Its silu neurons are never exactly zero"),
        ({"intermediate_size": 256}, 1.0, False, "No. Its silu"),
    ],
)
def test_the_answer_follows_the_zeros_and_the_ffns_share(settings, active, worthwhile, phrase):
    """Synthetic activity, in a 7B's shape."""
    shape = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32}
    shape |= {"model_type": "llama", "num_hidden_layers": 4, "vocab_size": 4000}
    spec = describe(shape | settings, None).spec
    activities = [Activity(ffn, *np.full((3, ffn.neurons), active)) for ffn in spec.ffns]
    found = judge(spec, activities, None)
    assert found.worthwhile is worthwhile and phrase in found.verdict[0]
    assert ("`hotcold train` can tell" in found.verdict[1]) == (worthwhile is None)
    if worthwhile:  # below what reading only the active neurons, with no predictor, would give
        assert 1.3 < found.estimated_speedup < 1 / (1 - 0.9 * 2 / 3)


def test_an_interrupted_trace_has_figures_for_its_finished_shards(hotcold, tmp_path):
    work = shutil.copytree(RELEASED / "unfinished/trace", tmp_path / "my work")
    (partial,) = work.glob("trace/.partial-*")
    rows = pd.read_parquet(traces.shard_path(partial, 0, 0))
    told = hotcold("inspect", work, "--json").json
    assert (told["stage"], told["tokens"]) == ("interrupted", len(rows))
    assert told["next"] == f'hotcold trace models/opt -w "{work}"'
    active = rows.query("position > 0")["active"].map(len).mean()
    assert told["sparsity"] == pytest.approx(1 - active / told["layers"][0]["neurons"])

    traces.sums_file(partial, 0).unlink()
    before = everything_in(work)
    assert "Next: hotcold trace " in hotcold("inspect", work, "--layers", tmp_path / "a.csv").out
    assert hotcold("report", work, "--json").json["worthwhile"] is None
    assert "has not finished" in Page(tmp_path / "my work.html").text
    hotcold("inspect", work, "--hot-neurons", tmp_path / "b.csv").assert_refused("hotcold trace")
    assert everything_in(work) == before and not (tmp_path / "b.csv").exists()


def test_an_interrupted_train_stage_counts_as_traced(hotcold, tmp_path):
    work = RELEASED / "unfinished/train"
    assert "1 of 2 FFNs are fitted" in hotcold("inspect", work).out
    page = ("report", work, "-o", tmp_path / "page.html")
    hotcold(*page, "--vram-budget", 8).assert_refused("no selectors", "hotcold train")
    told = hotcold(*page, "--json").json
    assert told["stage"] == "traced" and "vram_budgets" not in told
    page = Page(tmp_path / "page.html")
    assert page.tags.count("svg") == 3 and told["verdict"][0] in page.text
    assert all(f"{layer['skew']:.1%}" in page.text for layer in told["layers"])


def test_a_version_1_folder_is_read_while_locked_and_stays_as_it_is(hotcold, hardware, tmp_path):
    work = shutil.copytree(FIXTURES / "v1/work", tmp_path / "work")
    (work / "solved.json").unlink()
    (vram,) = budget(Bundle(FIXTURES / "v1/bundle"), hardware, 0.7)
    with Work(work).locked():
        before = everything_in(work)
        told = hotcold("inspect", work, "--verify", "--hot-neurons", tmp_path / "a.csv", "--json")
        planned = ("--hardware", hardware, "--vram-budget", f"{vram}B", "--json")
        report = hotcold("report", work, *planned).json
        assert everything_in(work) == before
    assert "no hashes" in told.err and told.json["stage"] == report["stage"] == "trained"
    assert told.json["layers"][0]["precision"] == pytest.approx(0.05938989 / 0.05980654)
    solved = hotcold("solve", work, *planned).json
    assert sum(report["vram_bytes_by_use"].values()) == solved["vram_bytes"] > 0
    page = Page(tmp_path / "work.html")
    assert page.tags.count("svg") == 7 and "Precision" in page.text


@pytest.mark.parametrize(
    ("name", "key", "stage"),
    [("solved.json", "fingerprint", "trained"), ("train/stage.json", "trace", "traced")],
)
def test_a_stage_made_from_an_earlier_one_does_not_count(hotcold, work, name, key, stage):
    (work / name).with_name(f".{Path(name).name}.sha256").unlink()
    edit_json(name, lambda record: record.update({key: "another"}))(work)
    told = hotcold("inspect", work, "--json").json
    assert told["stage"] == stage and told["layers"][0]["gpu_neurons"] is None


def test_a_trained_folder_shows_its_held_out_kl(hotcold, prepared):
    made = prepared("llama-relu")
    measured, shown = made.trained.held_out, hotcold("inspect", made.work).out
    assert f"dense model is {measured.kl:.4f}" in shown and measured.text_fingerprint in shown


@pytest.mark.parametrize("command", ["inspect", "report"])
def test_what_was_meant_is_suggested(hotcold, tmp_path, command):
    hotcold(command, RELEASED / "models/llama").assert_refused("a checkpoint", "hotcold trace")
    shutil.copytree(RELEASED / "unfinished/train", tmp_path / "mine.work")
    hotcold(command, tmp_path / "mine").assert_refused("Did you mean", "mine.work")


def test_damage_is_named_with_its_remedy(hotcold, work):
    write_zeros(traces.shard_path(work / "trace", 1, 0))
    assert hotcold("inspect", work).status == 0
    hotcold("inspect", work, "--verify").assert_refused("part-00000.parquet", "damaged")
    write_zeros(work / "train/decoder.0.safetensors")
    hotcold("inspect", work).assert_refused("decoder.0.safetensors", "hotcold train")
    discard(work / "trace" / traces.STATISTICS)
    hotcold("report", work).assert_refused(traces.STATISTICS, "hotcold trace")


def test_a_bundle_that_cannot_rank_or_name_its_neurons_is_refused(hotcold, bundle, tmp_path):
    export = "--hot-neurons", tmp_path / "hot.csv"
    hotcold("inspect", RELEASED / "bundles/dense", *export).assert_refused("hot neurons from cold")
    tensors = load_file(path := bundle / "decoder.1.safetensors")
    tensors["ffn.0.original_index"][0] = tensors["ffn.0.original_index"][1]
    write_tensors(path, tensors)
    size = {"bytes": path.stat().st_size}
    edit_json("manifest.json", lambda manifest: manifest["files"][path.name].update(size))(bundle)
    hotcold("inspect", bundle, *export).assert_refused("original_index", "damaged")
    assert not list(tmp_path.glob("*hot*"))


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_table_replaces_only_its_own_kind(hotcold, tmp_path, monkeypatch, suffix):
    inspect = "inspect", FIXTURES / "v2/work"
    ours, theirs, new = (tmp_path / f"{name} é{suffix}" for name in ("ours", "theirs", "new"))
    for _ in range(2):
        assert "Wrote 2 rows" in hotcold(*inspect, "--layers", ours).err
    edited = (pd.read_csv if suffix == ".csv" else pd.read_parquet)(ours).assign(note="mine")
    getattr(edited, f"to_{suffix[1:]}")(theirs, index=False)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for options, phrase in [
        (("--hot-neurons", new, "--layers", theirs), "is not such a table"),
        (("--hot-neurons", ours), "is not such a table"),
        (("--hot-neurons", new, "--layers", new), "Name two files"),
        (("--layers", tmp_path), "is a folder"),
        (("--layers", tmp_path / "a.txt"), ".csv or .parquet"),
        (("--hot-neurons", new, "--hot-share", 80), "not a share"),
        (("--hot-share", 0.5), "--hot-neurons"),
    ]:
        hotcold(*inspect, *options).assert_refused(phrase)

    def fill_the_disk(subject):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(table_files, "layer_facts", fill_the_disk)
    hotcold(*inspect, "--layers", ours).assert_refused("No space")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.fixture(scope="module")
def examples():
    """What the Python in the manual's page defines."""
    page, names = (Path(__file__).parents[2] / "docs/inspecting.md").read_text("utf-8"), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    return names


def assert_shows_its_tokens(rows, work):
    samples, decode = (
        traces.read_samples(work / "trace", "fit"),
        tiny.make_tokenizer("llama").decode,
    )
    for sample, position, text in rows[["sample", "position", "text"]].itertuples(index=False):
        *before, token = samples[sample].inputs[: position + 1]
        opening, whole = decode(before[-8:]), decode([*before[-8:], token])
        assert text == f"{opening}[{whole[len(opening) :]}]"


def test_the_manual_finds_the_text_that_fires_a_neuron(examples, prepared, llama):
    work, (_, values, places) = prepared("llama-relu").work, llama("llama-relu")
    neuron = int(np.argsort((values != 0).sum(0))[-len(values.T) // 4])
    rows = examples["firing"](work, 1, neuron)
    wanted = places[(values[:, neuron] != 0) & (places[:, 1] > 0)]
    assert rows[["sample", "position"]].to_numpy().tolist() == wanted.tolist()
    assert rows["sample"].max() > 16  # so in the second shard too
    assert_shows_its_tokens(rows, work)


def test_the_manual_ranks_the_text_by_strength_without_a_relu(examples, prepared, llama):
    work, (_, values, places) = prepared("llama-silu").work, llama("llama-silu")
    rows = examples["strongest"](work, tiny.make_model("llama-silu"), 1, 7)
    by_place = pd.Series(values[:, 7], pd.MultiIndex.from_arrays(places.T)).drop(0, level=1)
    found = by_place[list(zip(rows["sample"], rows["position"], strict=True))]
    np.testing.assert_allclose(rows["value"], found, rtol=0.01)
    np.testing.assert_allclose(found.abs(), by_place.abs().nlargest(10), rtol=0.01)
    assert_shows_its_tokens(rows, work)
