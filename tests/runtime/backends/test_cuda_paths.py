"""The fast paths' kernels and the plain ones, on each kind of card, against their NumPy twins."""

from dataclasses import replace

import numpy as np
import pytest
from hotcold.runtime.backends.gpu import driver, source
from hotcold.runtime.backends.gpu.paths import ALL_FAST
from hotcold.runtime.model.backend import Rows
from hotcold.runtime.model.blocks import RotarySpec
from hotcold.runtime.model.cache import Cache
from hotcold.solver.cost import Cut
from random_blocks import (
    CONTEXT,
    FORMATS,
    HEAD_FEATURES,
    IN_FLOAT,
    KINDRED_FORMATS,
    KINDS,
    RELATIVE,
    THOROUGH,
    Random,
    assert_close,
    attention_model,
    batch_of,
    compare_ffn,
    model_spec,
    run_attention,
    run_ffn,
)
from random_experts import expert_ffn, mixture

PLAIN = frozenset()
EVERY_KIND = pytest.mark.parametrize("kind", KINDS)
HEADS = [
    {"heads": 5, "kv_heads": 1, "head_size": 128},
    {"heads": 2, "kv_heads": 2, "head_size": 96, "sinks": True, "gated": True, "window": 70},
    {"heads": 3, "kv_heads": 1, "head_size": 200, "score_cap": 2.0, "scale": 0.1},
    {"head_size": 300, "rotary": RotarySpec(size=64), "scale": 0.1},
    {"score_growth": 0.4, "growth_period": 5},
    RELATIVE,
    HEAD_FEATURES[0],
]
PASSES = [("prefill", 1), ("prefill", 132), ("dense", 3), ("prefill", 5)]


@EVERY_KIND
@pytest.mark.parametrize("format", FORMATS[1:] + KINDRED_FORMATS)
def test_quantised_products_lose_nothing_on_tensor_cores(hybrid, format):
    random = Random(format)
    linear, x = random.linear(140, 170), random.floats(70, 170)

    def run(backend):
        device, batch, rows = backend.device(0), batch_of("prefill", 70), Rows("first", 140)
        backend.load(batch, x)
        device.project(None, linear, Rows("hidden", 170), rows, False)(batch)
        device.normalize(None, rows, Rows("hidden", 140))(batch)
        return backend.read()[:, :140]

    backends = hybrid(model_spec(170, output_norm=True), fast=ALL_FAST)
    np.testing.assert_allclose(*map(run, backends), atol=2e-5)


@EVERY_KIND
@pytest.mark.parametrize("format", FORMATS + KINDRED_FORMATS)
@pytest.mark.parametrize(("tokens", "mode"), [(67, "prefill"), (6, "sparse")])
def test_ffn(hybrid, monkeypatch, format, tokens, mode):
    monkeypatch.setattr("hotcold.runtime.placement.gpu_memory._STAGING_BYTES", 9000)
    model, random = model_spec(150, 210, activation="silu"), Random(format)
    backends = hybrid(model, Cut(141, 180), streams=True, fast=ALL_FAST)
    compare_ffn(backends, random.ffn(model), random.floats(tokens, 150), mode, format)


@EVERY_KIND
@pytest.mark.parametrize("format", ["f16", "q4_0"])
@pytest.mark.parametrize("leads", [True, False])
@pytest.mark.parametrize(("tokens", "mode"), [(140, "prefill"), (6, "sparse"), (3, "dense")])
def test_experts(hybrid, monkeypatch, format, leads, tokens, mode):
    monkeypatch.setattr("hotcold.runtime.placement.gpu_memory._STAGING_BYTES", 9000)
    model, random = mixture(40, 50, count=5, routed=3, shared=1), Random(format)
    backends = hybrid(model, Cut(70, 170 if leads else 70), leads, True, ALL_FAST)
    compare_ffn(backends, expert_ffn(random, model), 3 * random.floats(tokens, 40), mode, format)


@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_activations_far_outside_float16_keep_their_precision(hybrid, size):
    """And one neuron, late in the sum, is far larger than the rest."""
    model, random = model_spec(40, 200, gated=False), Random("f16")
    weights, sizes = random.ffn(model), np.full(200, size, np.float32)
    sizes[150] *= 30
    gate = replace(weights.gate, bias=sizes)
    gate.matrix.data[:] = 0
    weights = replace(weights, gate=gate, down=replace(weights.down, bias=None))
    got, wanted = (
        run_ffn(backend, weights, np.zeros((3, 40), np.float32), "prefill").added / size
        for backend in hybrid(model, fast=ALL_FAST)
    )
    assert_close(got, wanted, "f16", halves=True)


@EVERY_KIND
@pytest.mark.parametrize("kv", ["f16", "q8_0"])
@pytest.mark.parametrize("changes", HEADS)
def test_attention(hybrid, changes, kv):
    """Quantised weights would round the result again, and hide small faults."""
    model, random = attention_model(True, kv=kv, **changes), Random("f16")
    weights, x = random.attention(model.attentions[0]), random.floats(141, 70)
    backend, twin = hybrid(model, fast=ALL_FAST)
    got, wanted = (run_attention(each, weights, x, PASSES) for each in (backend, twin))
    # A key that float16 products have moved can round the other way to eight bits.
    limit = 1.5e-3 if kv == "f16" else 5e-3
    assert np.linalg.norm(got - wanted) < limit * np.linalg.norm(wanted)


@pytest.mark.parametrize("fast", [PLAIN, IN_FLOAT], ids=["plain", "split"])
@pytest.mark.parametrize("changes", HEADS if THOROUGH else HEADS[1:4])
def test_the_eight_bit_cache_in_float(hybrid, fast, changes):
    model, random = attention_model(True, kv="q8_0", **changes), Random("f16")
    weights, x = random.attention(model.attentions[0]), random.floats(80, 70)
    passes, backends = [("prefill", 74), ("dense", 6)], hybrid(model, fast=fast)
    assert_close(*(run_attention(each, weights, x, passes) for each in backends), "f16")


def test_an_encoders_tiles_see_only_its_source(hybrid):
    model, random = attention_model(False, **RELATIVE), Random("f16")
    weights, x = random.attention(model.attentions[0]), random.floats(141, 70)
    backends = hybrid(model, fast=ALL_FAST)
    assert_close(*(run_attention(each, weights, x, PASSES) for each in backends), "f16", True)


@pytest.mark.parametrize("window", [0, 70])
def test_how_a_prompt_is_cut_changes_no_bit(hybrid, window):
    model, random = attention_model(True, head_size=32, window=window), Random("q4_0")
    weights, x = random.attention(model.attentions[0]), random.floats(290, 70)
    whole, cut = (
        run_attention(hybrid(model, fast=ALL_FAST)[0], weights, x, [("prefill", n) for n in sizes])
        for sizes in ([290], [1, 64, 7, 130, 88])
    )
    assert np.array_equal(whole, cut)


def test_decoding_past_the_most_splits(hybrid, monkeypatch):
    monkeypatch.setattr("hotcold.runtime.backends.gpu.attention._SHORTEST_SPAN", 2)
    model, random = attention_model(True), Random("f16")
    weights, x = random.attention(model.attentions[0]), random.floats(99, 70)
    passes = [("prefill", 95), ("dense", 4)]
    assert_close(*(run_attention(each, weights, x, passes) for each in hybrid(model)), "f16")


@pytest.mark.parametrize("kv", ["f16", "q8_0"])
def test_keys_are_copied_read_and_written(hybrid, kv):
    model, random = attention_model(True, kv=kv, kv_heads=2), Random("f16")
    weights, x, (backend, _) = (
        random.attention(model.attentions[0]),
        random.floats(10, 70),
        hybrid(model),
    )
    block = backend.device(0).attention(weights)
    first, copied, written = (block.new_state() for _ in range(3))

    def attend(state, mode, start, stop):
        cache = Cache({weights.name: (weights.spec, state)}, CONTEXT)
        backend.load(batch := batch_of(mode, stop - start, start, cache), x[start:stop])
        block.attend(batch)
        return backend.read()

    attend(first, "prefill", 0, 9)
    copied.copy_from(first, 9)
    for start, count in (0, 4), (4, 5):
        written.write_rows(start, first.read_rows(start, count))
    wanted, *others = (attend(state, "dense", 9, 10) for state in (first, copied, written))
    assert np.isfinite(wanted).all() and all(np.array_equal(wanted, got) for got in others)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("lane() % 16) * a_stride + lane() / 16", "lane() / 2) * a_stride + lane() % 2"),
        ("changes[token] = smaller / multiplier", "changes[token] = 1"),
        (
            "totals[m][n][i] * factors[2 * m + i / 2]",
            "totals[m][n][i] * factors[2 * m + i / 2] * 1.003f",
        ),
    ][: 3 if THOROUGH else 1],
)
def test_planted_faults_are_caught(emulate, hybrid, monkeypatch, right, wrong):
    assert right in source.source()
    only = ("repack", "pack_inputs", "multiply_f16", "multiply_down", "merge")
    machine = emulate(2**30, only=only)
    monkeypatch.setattr(driver, "source", lambda: source.source().replace(right, wrong))
    model, random = model_spec(150, 210), Random("f16")
    backends = hybrid(model, fast=ALL_FAST)
    with pytest.raises(AssertionError):
        compare_ffn(backends, random.ffn(model), random.floats(20, 150), "prefill", "f16")
    assert machine.counts["multiply_down"] == 1
