"""Mixtures of experts through the stages. `test_variants.py` has their logits."""

import copy
import json
import shutil
from functools import cache

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import variants
from hotcold import pipeline
from hotcold.data.traces import read_samples
from hotcold.pipeline.quantizing import sensitivity
from hotcold.pipeline.quantizing.quantizer import dense_model
from hotcold.pipeline.sources.checkpoint import Checkpoint
from hotcold.pipeline.workdir import Work
from hotcold.predictors.ffn import FeedForward, Inputs
from hotcold.predictors.options import find_options
from hotcold.predictors.routing import Routing
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.engine import load_model
from hotcold.runtime.model.formats import decode
from hotcold.solver.cost import Spill
from on_disk import spilled
from placed import assert_same_logits, budget, load
from safetensors.numpy import load_file
from stock_logits import CONTEXT, assert_float_logits_match, assert_logits_match

RECIPES = {
    "turbosparse-mixtral": {"tokens": 3000, "weights": "f16", "max_kl": 0.0001},
    "smallthinker-21b": {"tokens": 1000, "weights": "f16", "max_kl": 0},
    "qwen3-moe": {"tokens": 2000, "weights": "mixed", "max_kl": 0.03},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(name):
        folder = variants.save_checkpoint(name, tmp_path_factory.mktemp(name))
        tiny.make_tokenizer(name).save_pretrained(folder)
        return folder

    return save


@pytest.fixture(scope="module")
def made(tmp_path_factory, saved, texts):
    @cache
    def prepare(name):
        output = tmp_path_factory.mktemp("experts") / name
        return pipeline.prepare(saved(name), output, data=texts[0], **RECIPES[name])

    return prepare


@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe"])
def test_fused_tensors_give_the_same_logits(tmp_path, name):
    variants.make_model(name).save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert_float_logits_match(tmp_path, variants.make_model(name))


def test_the_router_follows_a_rescaled_norm(tmp_path):
    reference = copy.deepcopy(variants.make_model("mixtral"))
    for layer in reference.model.layers:
        layer.post_attention_layernorm.weight *= 2.0**-22
        layer.mlp.gate.weight *= 2.0**22
        layer.mlp.experts.gate_up_proj *= 2.0**22
    reference.save_pretrained(tmp_path)
    model = dense_model(Checkpoint(str(tmp_path)), "f16", tmp_path / "dense", CONTEXT)
    assert_logits_match(model, reference, 30)


def test_the_trace_holds_the_routing_and_what_is_active(made):
    prepared, model, calls = made("smallthinker-21b"), variants.make_model("smallthinker-21b"), []
    experts = model.model.layers[1].mlp.experts
    with experts.register_forward_pre_hook(lambda _, arguments: calls.append(arguments)):
        for sample in read_samples(prepared.work / "trace", "fit"):
            tiny.reference_logits(model, sample.inputs)
    x, chosen, weights = map(torch.cat, zip(*calls, strict=True))
    shares = torch.zeros(len(x), 5).scatter(1, chosen, weights).numpy()
    gates = (x @ experts.gate_up_proj[:, :50].flatten(0, 1).T).numpy()
    active = (gates > 0) & (shares > 0).repeat(50, 1)

    rows = pd.read_parquet(prepared.work / "trace/activations").query("layer == 1")
    stored = np.zeros_like(shares)
    np.put_along_axis(stored, np.stack(rows["experts"]), np.stack(rows["expert_weights"]), 1)
    np.testing.assert_allclose(stored, shares, atol=1e-4)
    same = [np.array_equal(a, b.nonzero()[0]) for a, b in zip(rows["active"], active, strict=True)]
    assert np.mean(same) > 0.995

    # Training reads the routing back, and its frequencies are over all tokens.
    later = rows["position"].to_numpy() > 0
    counted = Work(prepared.work).selector_arrays("decoder.1")
    routed = (shares[later] > 0).mean(0).repeat(50)
    np.testing.assert_allclose(counted["ffn.0.selected"], routed, atol=1e-6)
    np.testing.assert_allclose(counted["ffn.0.kept"], active[later].mean(0), atol=0.005)


def test_exact_selectors_lose_nothing_with_an_early_router(made, texts):
    prepared = made("smallthinker-21b")
    assert prepared.manifest.against_float.kl < 1e-3
    result = pipeline.evaluate(prepared.bundle, texts[1], tokens=64)
    assert result.kl < 1e-6 and result.recall == 1
    assert result.ffn_bytes_share == pytest.approx(2 / 3, abs=0.05)  # half the gates are shut


def test_predictors_pay_and_the_runtime_does_as_training_expects(made, texts):
    prepared = made("turbosparse-mixtral")
    layers = prepared.trained.layers
    assert [layer.selector.kind for layer in layers] == ["predicted"] * 2
    assert prepared.trained.speedup > 1
    result = pipeline.evaluate(prepared.bundle, texts[1], tokens=512)
    assert 0 < result.kl < 0.0002
    assert result.recall == pytest.approx(np.mean([layer.recall for layer in layers]), abs=0.05)
    assert result.ffn_bytes_share < 0.65


def test_runs_of_one_experts_neurons_are_stored_hottest_first(made):
    bundle = Bundle(made("turbosparse-mixtral").bundle)
    stored = load_file(bundle.folder / "decoder.0.safetensors")
    experts, heat = stored["ffn.0.expert"], stored["ffn.0.selected"] + stored["ffn.0.kept"]
    assert (experts == stored["ffn.0.original_index"] // 256).all()
    assert (np.diff(heat.reshape(-1, bundle.spec.ffns[0].expert_run).sum(1)) <= 0).all()
    assert all((np.diff(heat[experts == expert]) <= 0).all() for expert in range(5))
    assert np.count_nonzero(np.diff(experts)) > 4  # so they do take turns
    assert_logits_match(load_model(bundle, CONTEXT), variants.make_model("turbosparse-mixtral"), 30)


def test_a_gpu_takes_the_hottest_runs(gpus, in_float, made, hardware):
    gpus()
    bundle = Bundle(made("turbosparse-mixtral").bundle)
    assert_same_logits(bundle, load(bundle, hardware, budget(bundle, hardware, 0.5)).model)


@pytest.mark.parametrize(
    "name", ["mixtral", "qwen3-moe", "turbosparse-mixtral", "smallthinker-21b"]
)
def test_logits_from_the_disk_match_the_reference(saved, tmp_path, name):
    bundle = Bundle(pipeline.prepare(saved(name), tmp_path / "b", dense=True, weights="f16").bundle)
    spills = [Spill(ffn.neurons - 17 * i, True, 30) for i, ffn in enumerate(bundle.spec.ffns)]
    assert_logits_match(spilled(bundle, spills), variants.make_model(name), 30)


@pytest.mark.parametrize("name", ["turbosparse-mixtral", "smallthinker-21b"])
def test_neurons_are_skipped_on_the_disk_as_in_ram(made, name, monkeypatch):
    if name == "turbosparse-mixtral":  # whose experts then lie across windows
        monkeypatch.setattr("hotcold.solver.spill._LARGEST_BUFFER", 100_000)
    bundle = Bundle(made(name).bundle)
    spills = [Spill(ffn.neurons - 41, i % 2 == 0, 30) for i, ffn in enumerate(bundle.spec.ffns)]
    assert_same_logits(bundle, spilled(bundle, spills))


def test_an_early_router_starts_reading_its_experts_before_attention(made):
    bundle = Bundle(made("smallthinker-21b").bundle)
    first, *others = bundle.spec.ffns
    model = spilled(bundle, [Spill(first.neurons, True)] + [None] * len(others))
    traffic, seen = model.backend.tier.traffic, []

    def note_before_attention(operation, batch):
        if operation.kind == "attention":
            seen.append(traffic.slow_bytes)
        operation.run(batch)

    model.decode(model.new_cache(), 5, intercept=note_before_attention)
    assert 0 < traffic.missed_bytes <= seen[0] == traffic.slow_bytes


@torch.no_grad()
def test_rare_experts_are_gate_first_under_every_option(saved, tmp_path):
    checkpoint = Checkpoint(str(saved("turbosparse-mixtral")))
    ffn = FeedForward(checkpoint.spec.ffns[0], checkpoint.load("decoder.0"))
    generator = torch.Generator().manual_seed(0)

    def inputs(tokens, likelihoods):
        odds = torch.tensor(likelihoods).expand(tokens, -1)
        experts = torch.multinomial(odds, 2, generator=generator).sort().values
        routing = Routing(5, experts, torch.full((tokens, 2), 0.5))
        return Inputs(torch.randn(tokens, 72, generator=generator), routing)

    found = find_options(ffn, iter([inputs(600, [1, 1, 1, 0.05, 0])]), tmp_path)
    assert {option.selector.kind for option in found.options} == {
        "dense",
        "gate-first",
        "contribution",
        "predicted",
    }
    ((x, routing),) = ffn.chunks(inputs(50, [1.0] * 5))
    gates, rare = ffn.gates(x, routing), (routing.experts >= 3).repeat_interleave(256, 1)
    for option in found.options[1:]:
        assert 0 < option.time < 2 and 0 <= option.error < 1
        selected, kept = found.selection(option).masks(x, routing, gates)
        assert selected[rare].all() and torch.equal(kept[rare], gates[rare] > 0)
    assert kept[~rare].float().mean() < 0.2


@torch.no_grad()
def test_a_predictor_too_large_to_fit_is_not_tried(saved, tmp_path, monkeypatch):
    checkpoint = Checkpoint(str(saved("turbosparse-mixtral")))
    ffn, x = (
        FeedForward(checkpoint.spec.ffns[0], checkpoint.load("decoder.0")),
        torch.randn(400, 72),
    )
    for weights, widths in (32 * 1280, {None, 32}), (32 * 1280 - 1, {None}):
        monkeypatch.setattr("hotcold.predictors.options.LARGEST_PREDICTOR", weights)
        found = find_options(ffn, iter([ffn.inputs(x, x)]), tmp_path)
        assert {option.selector.width for option in found.options} == widths


def test_mixed_weights_are_calibrated_and_keep_their_budget(made, saved, texts, tmp_path):
    prepared, model = made("qwen3-moe"), saved("qwen3-moe")
    assert prepared.trained.narrowed and 0 < prepared.trained.kl <= 0.03
    work = shutil.copytree(prepared.work, tmp_path / "work")
    pipeline.solve(work, weights="q4_0")
    pipeline.bundle(work, tmp_path / "calibrated")
    pipeline.prepare(model, tmp_path / "nearest", dense=True, weights="q4_0")
    calibrated, nearest = (
        pipeline.evaluate(tmp_path / name, texts[1], tokens=256, reference=model).quantization_kl
        for name in ("calibrated", "nearest")
    )
    assert calibrated < 0.8 * nearest


def test_narrowing_all_the_experts_costs_what_is_estimated(made):
    work, model = Work(made("qwen3-moe").work), copy.deepcopy(variants.make_model("qwen3-moe"))
    inputs = torch.tensor([sample.inputs for sample in read_samples(work.trace_folder, "test")])
    ups = model.model.layers[1].mlp.experts.gate_up_proj[:, 40:]  # no router comes after them
    wanted, original, kls = model(inputs).logits.log_softmax(-1), ups.flatten(0, 1).clone(), []
    quantizer = sensitivity.read_quantizer(
        work, torch.device("cpu"), "decoder.1", "ffn.0.up.weight", "nl4"
    )
    for format in "nl4", "nl3":
        ups.copy_(
            torch.from_numpy(decode(quantizer.quantize(original, format), format, 72)).view_as(ups)
        )
        found = model(inputs).logits.log_softmax(-1)
        kls.append(float((wanted.exp() * (wanted - found)).sum(-1).mean()))
    estimate = sensitivity.read_sensitivity(work, "decoder.1").narrowing["ffn.0.up.weight"]
    assert 0.5 < (kls[1] - kls[0]) / estimate < 2


def test_plan_counts_only_routed_experts_as_work(tmp_path):
    mixtral = {"model_type": "mixtral", "vocab_size": 32_000, "hidden_size": 4096}
    mixtral |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps(mixtral | {"intermediate_size": 14_336}))
    plan = pipeline.plan(tmp_path, activation="drelu")
    published = pytest.approx([46.7e9, 12.9e9], rel=0.005)
    assert [plan["parameters"], plan["active_parameters"]] == published
    assert 1.3 < plan["speedup"] < 3


def test_finetune_refuses_experts_that_transformers_cannot_run(hotcold, saved, tmp_path):
    result = hotcold("finetune", saved("smallthinker-21b"), "-o", tmp_path / "out")
    result.assert_refused("transformers can run", "hotcold prepare")
