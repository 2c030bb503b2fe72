"""Two thresholds, routing weights, coarse attention and a screened head, from tuning to tokens."""

import shutil
from dataclasses import replace

import msgspec
import numpy as np
import pytest
import tiny
from folders import edit_json, write_zeros
from hotcold import pipeline
from hotcold.data.traces import read_samples
from hotcold.pipeline.evaluation.against_dense import evaluate_held_out
from hotcold.pipeline.evaluation.intervals import mean_interval
from hotcold.pipeline.evaluation.scoring import scored_logits
from hotcold.pipeline.stages import passes
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.engine import load_model
from hotcold.solver.cost import Choice, Cut, Spill, all_in_ram
from on_disk import spilled, with_choices
from placed import assert_same_logits
from skipping import SHORTLIST, Thresholded, make_model, shortcuts_for_tiny_models, typical_error

DECODERS = pytest.mark.parametrize("name", ["llama-silu", "mixtral"])


def decoded(prepared):
    sample, read = read_samples(prepared.work / "trace", "test")[0], {}

    def count(operation, batch):
        operation.run(batch)
        read[operation.kind] = read.get(operation.kind, 0) + operation.read(batch)

    model = load_model(Bundle(prepared.bundle), 256)
    logits = scored_logits(model, model.new_cache(), sample, intercept=count)
    return sample, np.array(list(logits)), read


@DECODERS
def test_the_runtime_skips_what_the_format_says(skipping, name):
    prepared = skipping(name)
    shortcuts, (sample, found, _) = prepared.manifest.shortcuts, decoded(prepared)
    assert shortcuts.shortlist == SHORTLIST and shortcuts.coarse
    reference = Thresholded(name, prepared.bundle, sample.prompt)
    assert typical_error(found, reference.logits(sample.inputs, shortcuts.screen_scale)) < 0.01
    dense = tiny.reference_logits(make_model(name), sample.inputs)
    assert typical_error(found, dense[sample.prompt :]) > 0.1


@DECODERS
def test_bytes_are_those_of_the_rows_that_are_read(skipping, name):
    prepared = skipping(name)
    (sample, _, read), spec = decoded(prepared), prepared.manifest.spec
    reference = Thresholded(name, prepared.bundle, sample.prompt)
    reference.logits(sample.inputs, 1)

    def row(width):
        return 64 * -(-width // 32)

    attention, expected = spec.decoder[0].attention, 0
    shapes = {"qkv": (72, attention.qkv_rows), "output": (attention.query_rows, 72)}
    for layer in range(2):
        for projection, (inputs, outputs) in shapes.items():
            coarse = f"decoder.{layer}/attention.{projection}" in prepared.manifest.shortcuts.coarse
            expected += sample.scored * outputs * row(inputs) * (18 / 64 if coarse else 1)
        seen = sum(range(sample.prompt + 1, len(sample.inputs) + 1))
        expected += seen * 2 * attention.kv_heads * row(attention.head_size)
        expected += sample.scored * 4 * 72  # the norm
    assert read["attention"] == pytest.approx(expected, rel=0.002)
    assert read["ffn"] == pytest.approx(reference.ffn_rows * row(72), rel=0.002)
    assert read["head"] == sample.scored * (tiny.VOCABULARY * 3 * 13 + SHORTLIST * row(72))


def test_barely_routed_experts_are_not_read(skipping):
    assert all(layer.summed < layer.kept for layer in skipping("mixtral").trained.layers)
    experts = skipping("mixtral").manifest.spec.ffns[0].experts
    selected = min(layer.selected for layer in skipping("mixtral").trained.layers)
    assert selected < 0.95 * experts.routed / experts.count


@pytest.mark.parametrize("name", ["llama-silu", "mixtral", "t5-gated"])
def test_the_runtime_loses_what_tuning_measured(skipping, name):
    prepared = skipping(name)
    trained, found = prepared.trained, evaluate_held_out(prepared.bundle, prepared.work)
    assert 0.03 < trained.kl <= 0.08 and trained.held_out.kl <= 0.1
    assert found.kl == pytest.approx(trained.held_out.kl, rel=0.05)
    assert found.bytes_per_token < 0.85 * found.dense_bytes_per_token


def test_the_solver_is_charged_for_the_copies(skipping):
    bundle = Bundle(skipping("llama-silu").bundle)
    stored = [item for part in bundle.mapped.values() for item in part.tensors.items()]
    copies = sum(array.nbytes for name, array in stored if "coarse" in name or "screen" in name)
    without = replace(bundle.layout, shortcuts=bundle.layout.as_dense().shortcuts)
    costs = [all_in_ram(each.problem_of(bundle.placement)) for each in (bundle.layout, without)]
    assert costs[0].ram_bytes - costs[1].ram_bytes == copies and costs[0].seconds < costs[1].seconds


@DECODERS
@pytest.mark.parametrize("gates_on_disk", [False, True])
def test_every_tier_skips_alike(skipping, gpus, in_float, name, gates_on_disk):
    bundle = Bundle(skipping(name).bundle)
    neurons = bundle.spec.ffns[0].neurons
    spill = Spill(neurons * 2 // 3, gates_on_disk, 9)
    assert_same_logits(bundle, spilled(bundle, [spill] * 2))
    gpus()
    assert_same_logits(bundle, with_choices(bundle, [Choice(False, Cut(41, 41), 0, spill)] * 2))


def test_a_plan_that_is_over_on_other_text_is_tightened(skipping, tmp_path, monkeypatch, capsys):
    work, of_plan = (
        shutil.copytree(skipping("llama-silu").work, tmp_path / "work"),
        passes.Passes.of_plan,
    )

    def harder(self, plan, skipping):
        found = of_plan(self, plan, skipping)
        return replace(found, sums=[(1 if self.title == "Tuning" else 3) * s for s in found.sums])

    monkeypatch.setattr(passes.Passes, "of_plan", harder)
    trained = pipeline.train(work, max_kl=0.06)
    assert "Tightening" in capsys.readouterr().err
    assert 0.02 < trained.held_out.kl < trained.held_out.at_most <= 0.06
    assert trained.text_fingerprint == trained.held_out.text_fingerprint


def test_damaged_copies_of_attention_are_made_again(skipping, hotcold, tmp_path):
    work = shutil.copytree(skipping("llama-silu").work, tmp_path / "work")
    whole = (work / "train/attention.safetensors").read_bytes()
    write_zeros(work / "train/attention.safetensors")
    hotcold("bundle", work, "-o", tmp_path / "new").assert_refused("attention", "hotcold train")
    with shortcuts_for_tiny_models():
        pipeline.train(work)
    assert (work / "train/attention.safetensors").read_bytes() == whole


def test_four_bit_weights_need_no_copies_of_attention(skipping, tmp_path):
    work = shutil.copytree(skipping("llama-silu").work, tmp_path / "work")
    pipeline.solve(work, weights="q4_0")
    shortcuts = pipeline.bundle(work, tmp_path / "new").shortcuts
    assert shortcuts.shortlist and not shortcuts.coarse


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"shortlist": tiny.VOCABULARY}, "shortlist"),
        ({"coarse": ["decoder.0/ffn.0.gate"]}, "no projection"),
    ],
)
def test_impossible_shortcuts_are_refused(skipping, hotcold, tmp_path, change, phrase):
    bundle = shutil.copytree(skipping("llama-silu").bundle, tmp_path / "bundle")
    edit_json("manifest.json", lambda manifest: manifest["shortcuts"].update(change))(bundle)
    hotcold("inspect", bundle).assert_refused("damaged", phrase)


def test_commands_report_the_shortcuts_and_the_bytes(skipping, hotcold, texts):
    prepared = skipping("llama-silu")
    told = hotcold("inspect", prepared.bundle, "--json").json
    assert told["shortcuts"] == msgspec.to_builtins(prepared.trained.shortcuts)
    assert told["layers"][0]["summed"] == pytest.approx(prepared.trained.layers[0].summed)
    scored = hotcold("eval", prepared.bundle, "--data", texts[1], "--tokens", 512, "--json").json
    assert scored["kl_interval"][0] < scored["kl"] < scored["kl_interval"][1]
    assert 0 < scored["bytes_per_token"] < scored["dense_bytes_per_token"]


@pytest.mark.parametrize("samples", [4, 8, 30])
def test_an_interval_covers_the_mean_as_often_as_it_says(samples):
    """Each sample has a level of its own, which its positions share."""
    levels = np.random.default_rng(0).normal(10, 1, (3000, samples))
    intervals = np.array([mean_interval(list(64 * own), [64] * samples) for own in levels])
    assert ((intervals[:, 0] < 10) & (intervals[:, 1] > 10)).mean() == pytest.approx(
        0.95, abs=0.012
    )
