"""Mixtures of experts on the CPU backend, against its NumPy twin."""

import re
from dataclasses import replace

import numba
import numpy as np
import pytest
from hotcold.runtime.backends.cpu.backend import CpuBackend
from hotcold.runtime.backends.cpu.experts import route_token
from hotcold.runtime.backends.twin import routing_weights
from hotcold.runtime.model.batch import Batch
from hotcold.runtime.model.forward import Model
from hotcold.runtime.model.weights import Router
from hotcold.solver.cost import Cut
from random_blocks import (
    CONTEXT,
    FORMATS,
    Random,
    assert_close,
    batch_of,
    compare_ffn,
    run_ffn,
    twins,
)
from random_experts import WEIGHTINGS, expert_ffn, expert_model, mixture

# Tokens, their mode, and whether a predictor selects.
PASSES = [
    (1, "sparse", True),
    (1, "sparse", False),
    (1, "dense", True),
    (3, "sparse", True),
    (3, "dense", True),
    (3, "prefill", True),
    (70, "prefill", False),
]


def routing_of(backend, rows, experts):
    """What the CPU's buffer holds after a pass."""
    return backend.work.buffers["routing"][:rows, :experts]


@pytest.mark.parametrize(
    ("width", "run"), [(1, 1), (48, 48), (200, 100), (331, 331), (768, 128), (14336, 128)]
)
def test_a_run_divides_an_expert(width, run):
    assert mixture(8, width).ffns[0].expert_run == run


@pytest.mark.parametrize(
    ("weighting", "wanted"),
    [
        ("softmax", [3 / 9, 0, 5 / 9]),
        ("normalized-softmax", [3 / 8, 0, 5 / 8]),
        ("normalized-sigmoid", [9 / 19, 0, 10 / 19]),
    ],
)
def test_the_weightings(weighting, wanted):
    experts = mixture(8, 1, count=3, weighting=weighting).ffns[0].experts
    np.testing.assert_allclose(routing_weights(experts, np.log([[3.0, 1, 5]])), [wanted])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("hidden", "width", "count", "routed"),
    [(7, 1, 3, 3), (96, 37, 19, 4), (290, 202, 5, 2), (33, 701, 2, 1)],
)
@pytest.mark.parametrize(("tokens", "mode", "predicted"), PASSES)
def test_any_shape(format, hidden, width, count, routed, tokens, mode, predicted):
    model, random = mixture(hidden, width, count, routed), Random(format)
    weights = expert_ffn(random, model, predicted)
    compare_ffn(twins(model), weights, random.floats(tokens, hidden), mode, format)


@pytest.mark.parametrize("weighting", WEIGHTINGS)
@pytest.mark.parametrize(
    ("early", "activation"), [(False, "silu"), (True, "relu"), (False, "drelu")]
)
@pytest.mark.parametrize(("tokens", "mode"), [(1, "sparse"), (9, "prefill")])
def test_any_formula(weighting, early, activation, tokens, mode):
    model = mixture(40, 200, weighting=weighting, early=early, activation=activation)
    random = Random("f16")
    weights, x = expert_ffn(random, model), 3 * random.floats(tokens, 40)
    compare_ffn(twins(model), weights, x, mode, "f16")


@pytest.mark.parametrize("weighting", WEIGHTINGS)
@pytest.mark.parametrize(("tokens", "mode", "predicted"), PASSES)
def test_shared_experts(weighting, tokens, mode, predicted):
    model, random = mixture(40, 200, 7, 4, weighting, shared=2), Random("f16")
    weights, x = expert_ffn(random, model, predicted), random.floats(tokens, 40)
    compare_ffn(twins(model), weights, x, mode, "f16")


def test_a_shared_expert_adds_what_a_plain_ffn_would():
    """The twin is checked too, against a sum of two FFNs that have no shared expert."""
    model, random = mixture(40, 50, 4, 3, "normalized-softmax", shared=1), Random("f16")
    weights, x = expert_ffn(random, model, False), random.floats(5, 40)
    router = replace(weights.router, expert_of=np.arange(200, dtype=np.int32) // 50)
    unshared = Router(
        mixture(40, 50, 3, 2, "normalized-softmax").ffns[0].experts,
        router.matrix,
        router.expert_of[:150],
    )
    parts = (
        replace(weights.between(0, 150), router=unshared),
        replace(weights.between(150, None), router=None),
    )
    wanted = sum(run_ffn(twins(model)[1], part, x, "prefill").added for part in parts)
    for backend in twins(model):
        got = run_ffn(backend, replace(weights, router=router), x, "prefill").added
        assert_close(got, wanted, "f16")


@pytest.mark.parametrize("weighting", WEIGHTINGS)
@pytest.mark.parametrize("value", [0, 1e4, -1e4, np.inf, np.nan])
def test_no_input_routes_more_experts_than_the_buffers_hold(weighting, value):
    model, random = mixture(40, 8, weighting=weighting, early=True), Random("f16")
    backend, x = CpuBackend(model, CONTEXT, 1), np.full((1, 40), value, np.float32)
    with np.errstate(invalid="ignore"):
        ran = run_ffn(backend, expert_ffn(random, model), x, "sparse")
    routed = (routing_of(backend, 1, 6) > 0).sum()
    assert routed == 2 if np.isfinite(value) else routed <= 2
    assert np.isfinite(ran.added).all() == np.isfinite(value)


@pytest.mark.parametrize(("tokens", "mode"), [(1, "sparse"), (1, "dense"), (2, "prefill")])
def test_only_routed_experts_are_read(tokens, mode):
    model, random = mixture(40, 200), Random("f16")
    weights, x, (fast, plain) = expert_ffn(random, model), random.floats(tokens, 40), twins(model)
    wanted = run_ffn(plain, weights, x, mode)
    idle = ~wanted.ffn.routing.any(0)[weights.router.expert_of]
    for linear in weights.gate, weights.up, weights.down, weights.predictor.scores:
        linear.matrix.data[idle] = 0xFF  # NaNs
    assert_close(run_ffn(fast, weights, x, mode).added, wanted.added, "f16")
    np.testing.assert_allclose(routing_of(fast, tokens, 6), wanted.ffn.routing, atol=1e-5)
    assert np.isfinite(fast.work.buffers["scores"]).all()


@pytest.mark.parametrize(("tokens", "mode"), [(1, "sparse"), (30, "prefill")])
def test_the_neurons_past_any_cut_use_the_layers_routing(tokens, mode):
    model, random = mixture(40, 200), Random("f16")
    weights, x, (fast, plain) = expert_ffn(random, model), random.floats(tokens, 40), twins(model)
    rest, batch = fast.device(0).feed_forward(weights, Cut(451, 451)), batch_of(mode, tokens)
    run_ffn(fast, weights, x, mode)
    fast.load(batch, x)
    rest.predict(batch)
    rest.compute(batch)
    down = replace(weights.down.matrix, data=weights.down.matrix.data.copy())
    down.data[:451] = 0
    wanted = run_ffn(plain, replace(weights, down=replace(weights.down, matrix=down)), x, mode)
    assert_close(fast.read() - x, wanted.added, "f16")


@pytest.mark.parametrize("early", [False, True])
def test_an_early_router_reads_the_layers_input(early):
    model = mixture(40, 50, early=early)
    weights, (fast, plain) = expert_model(Random("f16"), model), twins(model)
    logits = [
        m.prefill(m.new_cache(), range(9)) for m in (Model(weights, b) for b in (fast, plain))
    ]
    assert_close(*logits, "f16")
    inputs = weights.embedding.floats(slice(9))
    router = weights.ffns[0].router
    from_inputs = routing_weights(router.experts, inputs @ router.matrix.T)
    assert np.allclose(routing_of(fast, 9, 6), from_inputs, atol=1e-5) == early


@pytest.mark.parametrize(("format", "early"), [("f16", True), ("q4_0", False)])
@pytest.mark.parametrize("dense", [False, True])
def test_batches_threads_and_cut_prompts_change_no_bit(format, early, dense):
    spec, random = mixture(72, 202, early=early, layers=2), Random(format)
    weights, prompts = expert_model(random, spec), random.rng.integers(101, size=(5, 40))
    one, other = (Model(weights, CpuBackend(spec, CONTEXT, n)) for n in (1, 3))
    alone, together = ([model.new_cache() for _ in prompts] for model in (one, other))
    for cut, (prompt, whole, pieces) in enumerate(zip(prompts, alone, together, strict=True), 1):
        other.prefill(pieces, prompt[:cut])
        assert np.array_equal(other.prefill(pieces, prompt[cut:]), one.prefill(whole, prompt))
    for tokens in prompts.T[:3].tolist():
        wanted = [
            one.decode(cache, token, dense) for cache, token in zip(alone, tokens, strict=True)
        ]
        appended = {cache: [token] for cache, token in zip(together, tokens, strict=True)}
        assert np.array_equal(other.forward(Batch.decode(appended, dense)), wanted)


def test_no_helper_is_left_as_a_call():
    """Or the process that compiles the kernels adds in another order than those that load them."""
    kinds = (numba.int64 if k is int else numba.from_dtype(k) for k in route_token.parameters)
    code = numba.cfunc(numba.void(*kinds), **route_token.options)(
        route_token.function
    ).inspect_llvm()
    assert "route_token" in code
    assert not [
        name
        for name in re.findall(r"call .*@(_ZN\S*hotcold\w+)", code)
        if "route_token" not in name
    ]
