"""The CPU backend against its NumPy twin, block by block."""

import mmap
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hotcold.runtime.architecture import Architecture
from hotcold.runtime.cpu import target
from hotcold.runtime.cpu.backend import CpuBackend
from hotcold.runtime.model.formats import encode
from hotcold.runtime.model.weights import (
    AttentionWeights,
    FeedForwardWeights,
    Linear,
    Matrix,
    Norm,
    Predictor,
)
from hotcold.runtime.reference import ReferenceBackend

FORMATS = ["f16", "q8_0", "q4_0", "q3"]
SIZES = [(1, 1), (7, 3), (32, 64), (96, 37), (257, 130), (576, 301), (768, 1030)]
CONTEXT = 300
OTHER_ACTIVATIONS = [
    {"activation": "gelu", "gated": False},
    {"activation": "relu2", "gated": False},
    {"activation": "fatrelu", "activation_threshold": 0.3},
    {"activation": "drelu"},
]
# These rotate part of each head, normalise heads, and look through a window.
HEAD_FEATURES = [
    {"head_size": 20, "rope_size": 6, "head_norms": True, "norm": "layer", "windows": (1,)},
    {"head_norms": True, "rope_stretch": (1, 2, 3, 4), "rope_gain": 1.3, "windows": (53,)},
]


def architecture(hidden, neurons=8, **changes):
    settings = {
        "vocabulary": 101,
        "layers": 1,
        "max_context": CONTEXT,
        "norm": "rms",
        "norm_epsilon": 1e-5,
        "positions": "rotary",
        "heads": 2,
        "kv_heads": 1,
        "head_size": 8,
        "attention_scale": 0.3,
        "activation": "relu",
        "gated": True,
        "tied_head": True,
    }
    return Architecture(hidden=hidden, neurons=neurons, **settings | changes)


class Random:
    def __init__(self, format):
        self.rng, self.format = np.random.default_rng(0), format

    def floats(self, *shape):
        return self.rng.standard_normal(shape, dtype=np.float32)

    def linear(self, rows, width, outputs=None):
        matrix = Matrix(
            encode(self.floats(rows, width) / width**0.5, self.format), self.format, width
        )
        return Linear(matrix, 0.3 * self.floats(outputs or rows))

    def norm(self, width):
        return Norm(1 + 0.2 * self.floats(width), 0.1 * self.floats(width))

    def attention(self, model):
        size, relative = model.head_size, model.positions == "relative"
        return AttentionWeights(
            self.norm(model.hidden),
            qkv=self.linear((model.heads + 2 * model.kv_heads) * size, model.hidden),
            output=self.linear(model.hidden, model.heads * size),
            position_bias=self.floats(model.heads, 2 * model.max_distance + 1)
            if relative
            else None,
            head_norms=(self.norm(size), self.norm(size)) if model.head_norms else None,
            window=model.window(0),
        )

    def ffn(self, model, chosen=None):
        """With `chosen`, a predictor that selects exactly those neurons."""
        hidden, neurons = model.hidden, model.neurons
        predictor = Predictor(
            self.linear(min(40, neurons), hidden), self.linear(neurons, min(40, neurons))
        )
        if chosen is not None:
            bias = np.where(np.isin(np.arange(neurons), chosen), 1e4, -1e4).astype(np.float32)
            predictor = replace(predictor, scores=replace(predictor.scores, bias=bias))
        return FeedForwardWeights(
            self.norm(hidden),
            gate=self.linear(neurons, hidden),
            up=self.linear(neurons, hidden) if model.gated else None,
            down=self.linear(neurons, hidden, outputs=hidden),
            predictor=predictor,
            gate_thresholds=np.abs(0.1 * self.floats(neurons)),
        )


def twins(model, threads=2):
    return CpuBackend(model, CONTEXT, threads), ReferenceBackend(model, CONTEXT)


def assert_close(got, wanted, format):
    """Quantised formats allow for an input that rounds the other way in one of the two."""
    error = np.linalg.norm(got - wanted) / max(np.linalg.norm(wanted), 1e-3)
    assert error < (2e-4 if format == "f16" else 1e-3)


def run_ffn(backend, weights, hidden, sparse):
    ffn = backend.site(0).feed_forward(weights)
    backend.load(hidden, 0)
    if weights.router:
        ffn.route()
    if sparse:
        ffn.predict()
        ffn.sparse()
    else:
        ffn.dense()
    return backend.read() - hidden, ffn


def compare_ffn(backends, weights, x, sparse, format):
    (got, fast), (wanted, plain) = (run_ffn(backend, weights, x, sparse) for backend in backends)
    assert_close(got, wanted, format)
    if len(x) == 1:
        assert (fast.activity().selected == plain.activity().selected).all()
        assert (fast.activity().kept == plain.activity().kept).all()
        assert_close(fast.activity().activations, plain.activity().activations, format)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("hidden", "neurons"), SIZES)
@pytest.mark.parametrize("chosen", ["empty", "single", "full", "predicted"])
def test_sparse_ffn(format, hidden, neurons, chosen):
    model, random = architecture(hidden, neurons), Random(format)
    sets = {"empty": [], "single": [neurons - 1], "full": range(neurons), "predicted": None}
    weights, x = random.ffn(model, sets[chosen]), random.floats(1, hidden)
    (got, fast), (wanted, plain) = (run_ffn(backend, weights, x, True) for backend in twins(model))
    assert_close(got, wanted, format)
    assert (fast.activity().selected == plain.activity().selected).all()
    assert (fast.activity().kept == plain.activity().kept).all()
    assert_close(fast.activity().activations, plain.activity().activations, format)
    if sets[chosen] is not None:
        assert list(np.flatnonzero(fast.activity().selected)) == list(sets[chosen])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("hidden", "neurons"), SIZES)
@pytest.mark.parametrize(
    ("tokens", "activation", "gated", "norm"),
    [(1, "silu", True, "rms"), (5, "gelu_tanh", True, "layer"), (61, "relu", False, "rms")],
)
def test_dense_ffn(format, hidden, neurons, tokens, activation, gated, norm):
    model = architecture(hidden, neurons, activation=activation, gated=gated, norm=norm)
    random = Random(format)
    weights, x = random.ffn(model), random.floats(tokens, hidden)
    got, wanted = (run_ffn(backend, weights, x, False)[0] for backend in twins(model))
    assert_close(got, wanted, format)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "changes",
    [
        {"heads": 3, "kv_heads": 3, "head_size": 6},
        {"heads": 9, "kv_heads": 3, "head_size": 64},
        {"heads": 2, "kv_heads": 1, "head_size": 290},
        {"heads": 2, "kv_heads": 2, "head_size": 33, "positions": "relative", "max_distance": 20},
        *HEAD_FEATURES,
    ],
)
def test_attention(format, changes):
    model, random = architecture(70, **changes), Random(format)
    weights = random.attention(model)
    x = random.floats(200, 70)

    def run(backend):
        block, cache, results = backend.attention(weights), backend.new_cache(), []
        for start, stop in ((0, 1), (1, 150), (150, 153), (153, 154)):
            backend.load(x[start:stop], start)
            block.extend(cache)
            results.append(backend.read() - x[start:stop])
        backend.load(x[154:], 154)
        block.store(cache)
        block.attend(cache, 171)
        return np.concatenate([*results, backend.read() - x[154:]])

    assert_close(*map(run, twins(model)), format)


def test_positions_before_the_window_are_not_read():
    model, random = architecture(70, windows=(20,)), Random("f16")
    backend, x = CpuBackend(model, CONTEXT, 2), random.floats(61, 70)
    block, cache, results = backend.attention(random.attention(model)), backend.new_cache(), []
    backend.load(x[:60], 0)
    block.extend(cache)
    for poisoned in (0, 41, 42):
        cache.owner[:, : poisoned * 32] = np.nan
        backend.load(x[60:], 60)
        block.extend(cache)
        results.append(backend.read())
    assert np.array_equal(results[0], results[1]) and not np.array_equal(results[0], results[2])


@pytest.mark.parametrize("changes", OTHER_ACTIVATIONS)
@pytest.mark.parametrize(("tokens", "sparse"), [(1, True), (1, False), (9, False)])
def test_other_activations(changes, tokens, sparse):
    model, random = architecture(96, 301, **changes), Random("f16")
    compare_ffn(twins(model), random.ffn(model), random.floats(tokens, 96), sparse, "f16")


def test_drelu_skips_the_down_row_where_up_gives_zero():
    model, random = architecture(96, 301, activation="drelu"), Random("f16")
    weights, x, (fast, plain) = random.ffn(model), random.floats(1, 96), twins(model)
    wanted, ffn = run_ffn(plain, weights, x, True)
    idle = ffn.activity().activations == 0
    assert (idle & ffn.activity().kept).any()
    weights.down.matrix.data[idle] = 0xFF  # NaNs
    assert_close(run_ffn(fast, weights, x, True)[0], wanted, "f16")


@pytest.mark.parametrize("format", FORMATS)
def test_head(format):
    model, random = architecture(300, logit_scale=0.5), Random(format)
    norm, matrix, x = random.norm(300), random.linear(101, 300).matrix, random.floats(3, 300)
    logits = []
    for backend in twins(model):
        backend.load(x, 0)
        logits.append(backend.head(norm, matrix).logits())
    assert_close(*logits, format)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("tokens", [1, 70])
def test_thread_count_changes_no_bit(format, tokens):
    model, random = architecture(576, 1030), Random(format)
    weights, x = random.ffn(model), random.floats(tokens, 576)
    backends = [CpuBackend(model, CONTEXT, threads) for threads in (1, 2, 5)]
    first, *others = (run_ffn(backend, weights, x, tokens == 1)[0] for backend in backends)
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("format", FORMATS)
def test_unselected_rows_and_bytes_past_a_row_are_never_read(format):
    """Each row ends at a page that cannot be read, and unselected rows cannot be read at all."""
    import ctypes

    model, random, chosen = architecture(288, 40), Random(format), [0, 5, 6, 17, 39]
    weights, x = random.ffn(model, chosen), random.floats(1, 288)

    def fenced(linear):
        page, matrix = mmap.PAGESIZE, linear.matrix
        pages = np.frombuffer(mmap.mmap(-1, 2 * page * matrix.rows), np.uint8).reshape(-1, page)
        rows = pages[::2, page - matrix.row_bytes :]
        rows[:] = matrix.data
        for index in set(range(len(pages))) - {2 * neuron for neuron in chosen}:
            address = ctypes.c_void_p(pages[index].ctypes.data)
            assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
        return replace(linear, matrix=replace(matrix, data=rows))

    guarded = replace(
        weights, gate=fenced(weights.gate), up=fenced(weights.up), down=fenced(weights.down)
    )
    fast, plain = twins(model)
    assert_close(run_ffn(fast, guarded, x, True)[0], run_ffn(plain, weights, x, True)[0], format)


def test_positions_outside_the_cache_are_refused():
    with pytest.raises(IndexError):
        CpuBackend(architecture(8), CONTEXT, 1).load(np.zeros((2, 8)), CONTEXT - 1)


@pytest.mark.parametrize(
    ("kernels", "environment"),
    [
        ("portable", {"NUMBA_CPU_NAME": "generic"}),
        ("avx2", {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}),
    ],
)
def test_on_lesser_processors(kernels, environment):
    if kernels == target.KERNELS or not target.AVX2:
        pytest.skip("this processor already runs those kernels, or cannot")
    script = (
        "import sys, pytest; from hotcold.runtime.cpu.target import KERNELS;"
        f"assert KERNELS == {kernels!r};"
        f"sys.exit(pytest.main(['-qx', {__file__!r}, '-k', 'not lesser']))"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
