"""Mixtures of experts on the CPU backend, against its NumPy twin."""

from dataclasses import replace

import numpy as np
import pytest
from hotcold.runtime.cpu.backend import CpuBackend
from hotcold.runtime.model.forward import Model, run_dense, run_sparse
from hotcold.runtime.reference import routing_weights
from hotcold.solver.cost import Cut
from random_experts import expert_ffn, expert_model, mixture
from test_kernels import CONTEXT, FORMATS, Random, assert_close, compare_ffn, run_ffn, twins

WEIGHTINGS = ["softmax", "normalized-softmax", "normalized-sigmoid"]
# Tokens, whether it is sparse, and whether a predictor selects.
PASSES = [(1, True, True), (1, True, False), (1, False, True), (3, False, True), (70, False, False)]


@pytest.mark.parametrize(
    ("width", "run"), [(1, 1), (48, 48), (200, 100), (331, 331), (768, 128), (14336, 128)]
)
def test_a_run_divides_an_expert(width, run):
    assert mixture(8, width).expert_run == run


@pytest.mark.parametrize(
    ("weighting", "wanted"),
    [
        ("softmax", [3 / 9, 0, 5 / 9]),
        ("normalized-softmax", [3 / 8, 0, 5 / 8]),
        ("normalized-sigmoid", [9 / 19, 0, 10 / 19]),
    ],
)
def test_the_weightings(weighting, wanted):
    experts = mixture(8, 1, count=3, weighting=weighting).experts
    np.testing.assert_allclose(routing_weights(experts, np.log([[3.0, 1, 5]])), [wanted])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("hidden", "width", "count", "routed"),
    [(7, 1, 3, 3), (96, 37, 19, 4), (290, 202, 5, 2), (33, 701, 2, 1)],
)
@pytest.mark.parametrize(("tokens", "sparse", "predicted"), PASSES)
def test_any_shape(format, hidden, width, count, routed, tokens, sparse, predicted):
    model, random = mixture(hidden, width, count, routed), Random(format)
    weights = expert_ffn(random, model, predicted)
    compare_ffn(twins(model), weights, random.floats(tokens, hidden), sparse, format)


@pytest.mark.parametrize("weighting", WEIGHTINGS)
@pytest.mark.parametrize(
    ("early", "activation"), [(False, "silu"), (True, "relu"), (False, "drelu")]
)
@pytest.mark.parametrize(("tokens", "sparse"), [(1, True), (9, False)])
def test_any_formula(weighting, early, activation, tokens, sparse):
    model = mixture(40, 200, weighting=weighting, early=early, activation=activation)
    random = Random("f16")
    weights, x = expert_ffn(random, model), 3 * random.floats(tokens, 40)
    compare_ffn(twins(model), weights, x, sparse, "f16")


@pytest.mark.parametrize("weighting", WEIGHTINGS)
@pytest.mark.parametrize("value", [0, 1e4, -1e4, np.inf, np.nan])
def test_no_input_routes_more_experts_than_the_buffers_hold(weighting, value):
    model, random = mixture(40, 8, weighting=weighting, early=True), Random("f16")
    backend, x = CpuBackend(model, CONTEXT, 1), np.full((1, 40), value, np.float32)
    with np.errstate(invalid="ignore"):
        result, _ = run_ffn(backend, expert_ffn(random, model), x, True)
    routed = (backend.routing() > 0).sum()
    assert routed == 2 if np.isfinite(value) else routed <= 2
    assert np.isfinite(result).all() == np.isfinite(value)


@pytest.mark.parametrize(("tokens", "sparse"), [(1, True), (1, False), (2, False)])
def test_only_routed_experts_are_read(tokens, sparse):
    model, random = mixture(40, 200), Random("f16")
    weights, x, (fast, plain) = expert_ffn(random, model), random.floats(tokens, 40), twins(model)
    wanted, ffn = run_ffn(plain, weights, x, sparse)
    idle = ~ffn.routing.any(0)[weights.router.expert_of]
    for linear in weights.gate, weights.up, weights.down, weights.predictor.scores:
        linear.matrix.data[idle] = 0xFF  # NaNs
    assert_close(run_ffn(fast, weights, x, sparse)[0], wanted, "f16")
    np.testing.assert_allclose(fast.routing(), ffn.routing, atol=1e-5)
    assert np.isfinite(fast.buffers["scores"]).all()


@pytest.mark.parametrize(("tokens", "sparse"), [(1, True), (30, False)])
def test_the_neurons_past_any_cut_use_the_layers_routing(tokens, sparse):
    model, random = mixture(40, 200), Random("f16")
    weights, x, (fast, plain) = expert_ffn(random, model), random.floats(tokens, 40), twins(model)
    rest = fast.feed_forward(weights, Cut(451, 451))
    run_ffn(fast, weights, x, sparse)
    fast.load(x, 0)
    (run_sparse if sparse else run_dense)(0, rest)
    down = replace(weights.down.matrix, data=weights.down.matrix.data.copy())
    down.data[:451] = 0
    wanted, _ = run_ffn(plain, replace(weights, down=replace(weights.down, matrix=down)), x, sparse)
    assert_close(fast.read() - x, wanted, "f16")


@pytest.mark.parametrize("early", [False, True])
def test_an_early_router_reads_the_layers_input(early):
    model = mixture(40, 50, early=early)
    weights, (fast, plain) = expert_model(Random("f16"), model), twins(model)
    logits = [m.begin(m.new_state(), range(9)) for m in (Model(weights, b) for b in (fast, plain))]
    assert_close(*logits, "f16")
    inputs = weights.embedding.floats(slice(9))
    from_inputs = routing_weights(model.experts, inputs @ weights.decoder[0].ffn.router.matrix.T)
    assert np.allclose(fast.routing(), from_inputs, atol=1e-5) == early


@pytest.mark.parametrize(("format", "early"), [("f16", True), ("q4_0", False)])
@pytest.mark.parametrize("dense", [False, True])
def test_batches_threads_and_cut_prompts_change_no_bit(format, early, dense):
    architecture, random = mixture(72, 202, early=early, layers=2), Random(format)
    weights, prompts = expert_model(random, architecture), random.rng.integers(101, size=(5, 40))
    one, other = (Model(weights, CpuBackend(architecture, CONTEXT, n)) for n in (1, 3))
    alone, together = ([model.new_state() for _ in prompts] for model in (one, other))
    for cut, (prompt, whole, pieces) in enumerate(zip(prompts, alone, together, strict=True), 1):
        other.begin(pieces, prompt[:cut])
        assert np.array_equal(other.extend(pieces, prompt[cut:]), one.begin(whole, prompt))
    run = run_dense if dense else run_sparse
    for tokens in prompts.T[:3].tolist():
        wanted = [one.step(state, token, run) for state, token in zip(alone, tokens, strict=True)]
        assert np.array_equal(other.step_batch(together, tokens, dense), wanted)
