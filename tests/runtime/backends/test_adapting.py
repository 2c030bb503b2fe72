"""RAM over the disk follows the text and looks ahead, and neither changes a bit of any logit."""

import re
from dataclasses import replace

import numpy as np
import pytest
from clients import serve
from hotcold.pipeline.bench.synthetic import synthetic_bundle
from hotcold.runtime.backends.disk import foresight, units
from hotcold.runtime.engine import load_model
from hotcold.runtime.generate.generation import Job
from hotcold.runtime.generate.runner import Runner
from hotcold.runtime.model.batch import Batch
from hotcold.solver.spill import Spill
from on_disk import spilled
from placed import CONTEXT

TOPIC = [700, 31, 700] * 14  # a text that keeps to a few neurons


@pytest.fixture(scope="module", params=["tiny", "tiny-moe"])
def synthetic(request, tmp_path_factory):
    return synthetic_bundle(tmp_path_factory.mktemp("synthetic"), request.param, "q4_0", None)


def on_disk(bundle, adapt=True):
    spills = [Spill(ffn.neurons * 5 // 8, True, run=ffn.expert_run) for ffn in bundle.spec.ffns]
    return spilled(bundle, spills, adapt)


def logits_of(model):
    """Of a prompt, single steps, and a batch with a draft."""
    cache, other = model.new_cache(), model.new_cache()
    logits = [model.prefill(cache, TOPIC), *(model.decode(cache, token) for token in TOPIC * 2)]
    return np.array([*logits, *model.forward(Batch.decode({cache: [5, 6, 7], other: [8]}))])


@pytest.mark.parametrize("copies", [False, True])
def test_adapting_saves_reads_within_the_same_slots(synthetic, copies, monkeypatch):
    monkeypatch.setattr(units, "_LARGE_UNIT", 2**30 * copies)
    fixed, adaptive = on_disk(synthetic, adapt=False), on_disk(synthetic)
    (slots,) = adaptive.backend.slots.values()
    taken, wanted = slots.taken.sum(), logits_of(load_model(synthetic, CONTEXT))
    for model in (fixed, adaptive):
        np.testing.assert_array_equal(logits_of(model), wanted)
    before, after = (model.backend.traffic["disk"] for model in (fixed, adaptive))
    assert before.needed_bytes == after.needed_bytes
    assert after.missed_bytes < 0.8 * before.missed_bytes and after.slow_bytes < before.slow_bytes
    filled = np.concatenate(
        [r.units.slot_of for f in adaptive.backend.layers.values() for r in f.residents]
    )
    assert slots.taken.sum() == taken == len(set(filled[filled >= 0]))

    first_time = after.missed_bytes
    adaptive.backend.start_afresh()
    np.testing.assert_array_equal(logits_of(adaptive), wanted)
    assert after.missed_bytes == 2 * first_time


def test_most_of_the_next_layers_reads_are_begun_by_this_one(synthetic):
    model, early, late = on_disk(synthetic, adapt=False), 0, 0
    (_, second), cache = model.backend.layers.values(), model.new_cache()
    (residents,) = second.residents

    def note(operation, batch):
        nonlocal early, late
        present = residents.units.slot_of >= 0
        operation.run(batch)
        if operation.ffn is second and operation.kind == "ffn":
            needed = residents.any_in_unit(second.activity(batch, 0).selected[None])[0]
            early += (needed & present & ~residents.held).sum()
            late += (needed & ~present).sum()

    for token in range(20):
        model.decode(cache, token, intercept=note)
    assert early > 3 * late and early > 0


def test_wrong_guesses_change_nothing_and_are_given_up(synthetic, monkeypatch):
    monkeypatch.setattr(foresight, "_JUDGED_UNITS", 20)
    model, guesses = on_disk(synthetic), []
    second = list(model.backend.layers.values())[1]
    name = "run_router" if synthetic.spec.has_experts else "run_predictor"

    def wrongly(*arguments):
        real(*arguments)
        if model.backend.tier.unsettled:  # the layer before is running, so this is a guess
            routing, scores = (second.work.buffers[name] for name in ("routing", "scores"))
            routing[:], scores[:] = routing == 0, -scores
            guesses.append(1)

    real = getattr(second, name)
    setattr(second, name, wrongly)
    np.testing.assert_array_equal(logits_of(model), logits_of(load_model(synthetic, CONTEXT)))
    assert 0 < len(guesses) < 20


def test_an_interruption_in_mid_layer_leaves_nothing_wrong_behind(synthetic, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = on_disk(synthetic)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(units.Units, "keep_only", interrupt)
        model.prefill(model.new_cache(), TOPIC)
    np.testing.assert_array_equal(logits_of(model), logits_of(load_model(synthetic, CONTEXT)))


def test_metrics_show_the_hit_rate(bundle, tight):
    with serve(bundle, slots=1, devices=tight) as client:
        assert client("/completion", {"prompt": "a b", "n_predict": 5}).status == 200
        text, (traffic,) = client("/metrics").text, client.service.runner.traffic().values()
    found = dict(re.findall(r'^hotcold_(\w+){slow_tier="disk"} (.+)$', text, re.MULTILINE))
    assert float(found["tier_slow_bytes_total"]) == traffic.slow_bytes >= traffic.missed_bytes > 0
    assert float(found["hit_rate"]) == 1 - traffic.missed_bytes / traffic.needed_bytes


def test_generate_reports_the_bytes_and_adapting_changes_no_token(hotcold, bundle, tight):
    command = ("generate", bundle, "-p", "a b", "-n", 40, "--json", "--speculate", "off")
    budget = ("--ram-budget", tight.ram_budget)
    options = (), budget, (*budget, "--adapt", "off")
    in_ram, adaptive, fixed = (hotcold(*command, *own).json for own in options)
    assert in_ram["token_ids"] == adaptive["token_ids"] == fixed["token_ids"]
    runner = Runner(bundle, devices=replace(tight, adapt=False), speculate="off")
    list(runner.run([Job(prompt=runner.tokens("a b"), max_tokens=40)]))
    read = runner.traffic()["disk"].slow_bytes / (len(fixed["token_ids"]) - 1)
    assert fixed["slow_tier_bytes_per_token"] == read > 0 == in_ram["slow_tier_bytes_per_token"]
