"""Mixtures of experts on the hybrid backend, against its NumPy twin."""

import numpy as np
import pytest
from hotcold.runtime.backends.cpu.backend import CpuBackend
from hotcold.runtime.backends.gpu.hybrid import HybridBackend
from hotcold.runtime.backends.twin import ReferenceBackend
from hotcold.runtime.model.forward import Model
from hotcold.solver.cost import Choice, Cut
from hotcold.solver.hardware import PROFILES
from random_blocks import CONTEXT, FORMATS, Random, assert_close, compare_ffn, run_ffn
from random_experts import WEIGHTINGS, expert_ffn, expert_model, mixture

# For three experts of 200 neurons, stored in runs of 100.
WHOLE, GPU_LED, CPU_LED = (Cut(600, 600), True), (Cut(241, 430), True), (Cut(241, 241), False)
# Tokens, their mode, and whether cold rows are streamed.
STEP, PROMPT, STREAMED = (1, "sparse", False), (5, "prefill", False), (5, "prefill", True)


@pytest.fixture
def compare(hybrid, monkeypatch):
    monkeypatch.setattr(
        "hotcold.runtime.placement.gpu_memory._STAGING_BYTES", 20_000
    )  # several runs

    def run(model, format, placed, tokens, mode, streams, predicted=True):
        random = Random(format)
        weights, x = expert_ffn(random, model, predicted), 3 * random.floats(tokens, model.hidden)
        compare_ffn(hybrid(model, *placed, streams), weights, x, mode, format)

    return run


@pytest.mark.parametrize(
    "placed",
    [WHOLE, GPU_LED, CPU_LED, (Cut(0, 600), True), (Cut(0, 0), True), (Cut(600, 600), False)],
)
@pytest.mark.parametrize(
    "work", [STEP, (*STEP, False), (1, "dense", False), (1, "prefill", False), PROMPT, STREAMED]
)
def test_however_it_is_split(compare, placed, work):
    compare(mixture(72, 200, count=3), "f16", placed, *work)


@pytest.mark.parametrize("format", FORMATS[1:])
@pytest.mark.parametrize("work", [STEP, STREAMED])
def test_quantised_formats(compare, format, work):
    compare(mixture(290, 200, count=3), format, GPU_LED, *work)


@pytest.mark.parametrize(
    ("weighting", "early", "activation"),
    list(zip(WEIGHTINGS, [False, False, True], ["silu", "drelu", "relu"], strict=True)),
)
@pytest.mark.parametrize("work", [STEP, PROMPT])
def test_any_formula(compare, weighting, early, activation, work):
    model = mixture(40, 200, count=3, weighting=weighting, early=early, activation=activation)
    compare(model, "f16", GPU_LED, *work)


@pytest.mark.parametrize("placed", [WHOLE, GPU_LED, CPU_LED])
@pytest.mark.parametrize("work", [STEP, (3, "dense", False), PROMPT, STREAMED])
@pytest.mark.parametrize("weighting", WEIGHTINGS)
def test_shared_experts(compare, placed, work, weighting):
    compare(mixture(40, 100, 6, 4, weighting, shared=2), "f16", placed, *work)


@pytest.mark.parametrize(("count", "routed", "tokens"), [(300, 7, 1), (300, 7, 2), (3, 2, 192)])
def test_more_experts_or_tokens_than_a_block_takes_at_once(compare, count, routed, tokens):
    whole = Cut(2 * count, 2 * count), True
    compare(
        mixture(20, 2, count, routed),
        "f16",
        whole,
        tokens,
        "prefill" if tokens > 1 else "dense",
        False,
    )


@pytest.mark.parametrize(("tokens", "mode"), [(1, "sparse"), (1, "dense"), (2, "prefill")])
def test_only_routed_experts_are_read(hybrid, tokens, mode):
    model, random = mixture(40, 50), Random("f16")
    weights, x, (fast, plain) = expert_ffn(random, model), random.floats(tokens, 40), hybrid(model)
    wanted = run_ffn(plain, weights, x, mode)
    idle = ~wanted.ffn.routing.any(0)[weights.router.expert_of]
    for linear in weights.gate, weights.up, weights.down:
        linear.matrix.data[idle] = 0xFF  # NaNs
    assert_close(run_ffn(fast, weights, x, mode).added, wanted.added, "f16")


@pytest.mark.parametrize("weighting", WEIGHTINGS)
@pytest.mark.parametrize("value", [0, 1e4, np.inf, np.nan])
def test_no_input_routes_more_experts_than_the_buffers_hold(hybrid, weighting, value):
    model, x = mixture(40, 8, weighting=weighting, early=True), np.full((2, 40), value, np.float32)
    backend, _ = hybrid(model)
    with np.errstate(invalid="ignore"):
        ran = run_ffn(backend, expert_ffn(Random("f16"), model), x, "prefill")
    work = backend.workspaces[0]
    routed = (work.packet.routing(2, 6).get(stream=work.gpu.stream).reshape(2, 6) > 0).sum(1)
    assert all(routed == 2 if np.isfinite(value) else routed <= 2)
    assert np.isfinite(ran.added).all() == np.isfinite(value)


@pytest.mark.parametrize("choice", [Choice(True, Cut(900, 2000)), Choice(False, Cut(900, 900))])
def test_only_routed_neurons_scores_and_gates_cross_the_bus(emulate, choice):
    machine, spec = emulate(2**30), mixture(8, 10, count=300)
    cpu, choices = CpuBackend(spec, CONTEXT, 1), [choice, Choice(False)]
    backend = HybridBackend(cpu, choices, {0: 2**23}, PROFILES["rtx3060"])
    weights = expert_model(Random("f16"), spec)
    model, twin = Model(weights, backend), Model(weights, ReferenceBackend(spec, CONTEXT))
    machine.counts.clear()
    assert_close(*(each.decode(each.new_cache(), 1) for each in (model, twin)), "q8_0")
    assert machine.counts["bytes"] <= 4 * (4 * (1 + 8) + 300 + 2 * 20)


@pytest.mark.parametrize("early", [False, True])
def test_the_routing_follows_the_hidden_states_between_devices(gpus, early):
    gpus(2)
    spec = mixture(40, 50, early=early, layers=4)
    choices = [
        Choice(False, Cut(120, 120)),
        Choice(True, Cut(70, 170)),
        Choice(True, Cut(300, 300), gpu=1),
        Choice(False, Cut(0, 0)),
        Choice(True),
    ]
    weights, cpu = expert_model(Random("f16"), spec), CpuBackend(spec, CONTEXT, 2)

    def logits(backend):
        model = Model(weights, backend)
        cache = model.new_cache()
        return [
            model.prefill(cache, [1, 2, 3]),
            model.decode(cache, 4),
            model.decode(cache, 5, True),
        ]

    got = logits(HybridBackend(cpu, choices, {0: 2**21, 1: 2**21}, PROFILES["rtx3060"]))
    assert_close(np.array(got), np.array(logits(ReferenceBackend(spec, CONTEXT))), "q8_0")
