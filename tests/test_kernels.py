"""The CPU backend against its NumPy twin, block by block."""

import mmap
import os
import subprocess
import sys
from dataclasses import dataclass, replace

import msgspec
import numpy as np
import pytest
from hotcold.runtime.backends.cpu.backend import CpuBackend
from hotcold.runtime.backends.twin import ReferenceBackend
from hotcold.runtime.jit import target
from hotcold.runtime.model.batch import Batch
from hotcold.runtime.model.blocks import AttentionSpec, FeedForwardSpec, NormSpec, RotarySpec
from hotcold.runtime.model.cache import Cache
from hotcold.runtime.model.formats import encode
from hotcold.runtime.model.spec import LayerSpec, ModelSpec
from hotcold.runtime.model.weights import (
    AttentionWeights,
    FeedForwardWeights,
    Linear,
    Matrix,
    Norm,
    Predictor,
)

FORMATS = ["f16", "q8_0", "q4_0", "q3"]
SIZES = [(1, 1), (7, 3), (32, 64), (96, 37), (257, 130), (576, 301), (768, 1030)]
CONTEXT = 300
OTHER_ACTIVATIONS = [
    {"activation": "gelu", "gated": False},
    {"activation": "relu2", "gated": False},
    {"activation": "fatrelu", "activation_threshold": 0.3},
    {"activation": "drelu"},
]
RMS, LAYER = (NormSpec(kind=kind, epsilon=1e-5) for kind in ("rms", "layer"))
RELATIVE = {"heads": 2, "kv_heads": 2, "head_size": 33, "rotary": None, "max_distance": 20}
# These rotate part of each head, normalise heads, and look through a window.
HEAD_FEATURES = [
    {"head_size": 20, "rotary": RotarySpec(size=6), "head_norms": True, "norm": LAYER, "window": 1},
    {
        "head_norms": True,
        "rotary": RotarySpec(size=8, stretch=(1, 2, 3, 4), gain=1.3),
        "window": 53,
    },
]


def attention_spec(hidden, head_size=8, **changes):
    rotary = RotarySpec(size=head_size - head_size % 2)
    settings = {"norm": RMS, "heads": 2, "kv_heads": 1, "scale": 0.3, "rotary": rotary}
    return AttentionSpec(hidden=hidden, head_size=head_size, **settings | changes)


def model_spec(hidden, neurons=8, layers=1, attention=None, **ffn_changes):
    settings = {"norm": RMS, "activation": "relu", "gated": True} | ffn_changes
    ffn = FeedForwardSpec(hidden=hidden, neurons=neurons, **settings)
    layer = LayerSpec(blocks=(attention or attention_spec(hidden), ffn))
    sizes = {"vocabulary": 101, "hidden": hidden, "max_context": CONTEXT}
    return ModelSpec(**sizes, tied_head=True, final_norm=RMS, decoder=(layer,) * layers)


def attention_model(causal, **changes):
    """Its first attention block has the changes. Unless causal, that is an encoder's."""
    attention = attention_spec(70, **changes)
    model = model_spec(70, attention=attention)
    if causal:
        return model
    blocks = msgspec.structs.replace(attention, causal=False, window=0), model.ffns[0]
    return msgspec.structs.replace(model, encoder=(LayerSpec(blocks=blocks),))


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

    def norm(self, width, spec=RMS):
        return Norm(spec, 1 + 0.2 * self.floats(width), 0.1 * self.floats(width))

    def attention(self, spec, name="attention"):
        reach, head_norms = spec.max_distance, None
        if spec.head_norms:
            head_norms = self.norm(spec.head_size, spec.norm), self.norm(spec.head_size, spec.norm)
        return AttentionWeights(
            spec,
            self.norm(spec.hidden, spec.norm),
            qkv=self.linear(spec.qkv_rows, spec.hidden),
            output=self.linear(spec.hidden, spec.query_rows),
            position_bias=self.floats(spec.heads, 2 * reach + 1) if reach else None,
            head_norms=head_norms,
            name=name,
        )

    def ffn(self, model, chosen=None):
        """The model's first. With `chosen`, a predictor that selects exactly those neurons."""
        spec = model.ffns[0]
        hidden, neurons = spec.hidden, spec.neurons
        predictor = Predictor(
            self.linear(min(40, neurons), hidden), self.linear(neurons, min(40, neurons))
        )
        if chosen is not None:
            bias = np.where(np.isin(np.arange(neurons), chosen), 1e4, -1e4).astype(np.float32)
            predictor = replace(predictor, scores=replace(predictor.scores, bias=bias))
        return FeedForwardWeights(
            spec,
            self.norm(hidden, spec.norm),
            gate=self.linear(neurons, hidden),
            up=self.linear(neurons, hidden) if spec.gated else None,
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


def batch_of(mode, rows, first=0, cache=None):
    cache = cache or Cache({}, CONTEXT)
    return Batch(mode, [cache] * rows, range(first, first + rows), [0] * rows)


@dataclass
class Ran:
    added: np.ndarray  # to the hidden states
    activities: list  # for each row, unless in prefill
    ffn: object


def run_ffn(backend, weights, hidden, mode):
    ffn, results, activities = backend.device(0).feed_forward(weights), [], []
    for batch in backend.split(batch_of(mode, len(hidden))):
        backend.load(batch, hidden[batch.positions])
        if weights.router:
            ffn.route(batch)
        if weights.predictor:
            ffn.predict(batch)
        ffn.compute(batch)
        activities += [ffn.activity(batch, row) for row in range(len(batch)) if mode != "prefill"]
        results.append(backend.read())
    return Ran(np.concatenate(results) - hidden, activities, ffn)


def compare_ffn(backends, weights, x, mode, format):
    fast, plain = (run_ffn(backend, weights, x, mode) for backend in backends)
    assert_close(fast.added, plain.added, format)
    for got, wanted in zip(fast.activities, plain.activities, strict=True):
        assert (got.selected == wanted.selected).all()
        assert (got.kept == wanted.kept).all()
        assert_close(got.activations, wanted.activations, format)
    return fast


def run_attention(backend, weights, x, passes):
    """What it adds. Each pass is a mode and a number of tokens. An encoder's first stores all."""
    block, batches, first, results = backend.device(0).attention(weights), [], 0, []
    cache = Cache({weights.name: (weights.spec, block.new_state())}, CONTEXT)
    cache.set_source(len(x) - 9)  # so some that are stored are not to be seen
    for mode, count in passes:
        batches += backend.split(batch_of(mode, count, first, cache))
        first += count
    for batch in [] if weights.spec.causal else batches:
        backend.load(batch, x[batch.positions])
        block.store(batch)
    for batch in batches:
        backend.load(batch, x[batch.positions])
        block.attend(batch)
        results.append(backend.read())
    return np.concatenate(results) - x


def run_head(backend, norm, matrix, x, mode):
    head, logits = backend.device(0).head(norm, matrix), []
    for batch in backend.split(batch_of(mode, len(x))):
        backend.load(batch, x[batch.positions])
        logits.append(head.logits(batch).copy())
    return np.concatenate(logits)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("hidden", "neurons"), SIZES)
@pytest.mark.parametrize("chosen", ["empty", "single", "full", "predicted"])
def test_sparse_ffn(format, hidden, neurons, chosen):
    model, random = model_spec(hidden, neurons), Random(format)
    sets = {"empty": [], "single": [neurons - 1], "full": range(neurons), "predicted": None}
    weights, x = random.ffn(model, sets[chosen]), random.floats(1, hidden)
    (activity,) = compare_ffn(twins(model), weights, x, "sparse", format).activities
    if sets[chosen] is not None:
        assert list(np.flatnonzero(activity.selected)) == list(sets[chosen])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("hidden", "neurons"), SIZES)
@pytest.mark.parametrize(
    ("tokens", "mode", "changes"),
    [
        (1, "dense", {"activation": "silu"}),
        (5, "prefill", {"activation": "gelu_tanh", "norm": LAYER}),
        (61, "prefill", {"gated": False}),
    ],
)
def test_dense_ffn(format, hidden, neurons, tokens, mode, changes):
    model, random = model_spec(hidden, neurons, **changes), Random(format)
    compare_ffn(twins(model), random.ffn(model), random.floats(tokens, hidden), mode, format)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("mode", ["sparse", "dense"])
@pytest.mark.parametrize("predicted", [False, True])
def test_each_decoded_row_has_its_own_neurons(format, mode, predicted):
    model, random = model_spec(96, 301), Random(format)
    weights = random.ffn(model) if predicted else replace(random.ffn(model), predictor=None)
    compare_ffn(twins(model), weights, random.floats(19, 96), mode, format)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "changes",
    [
        {"heads": 3, "kv_heads": 3, "head_size": 6},
        {"heads": 9, "kv_heads": 3, "head_size": 64},
        {"heads": 2, "kv_heads": 1, "head_size": 290},
        RELATIVE,
        *HEAD_FEATURES,
    ],
)
@pytest.mark.parametrize("causal", [True, False])
def test_attention(format, changes, causal):
    model, random = attention_model(causal, **changes), Random(format)
    weights, x = random.attention(model.attentions[0]), random.floats(CONTEXT, 70)
    passes = [("dense", 1), ("prefill", 149), ("dense", 3), ("prefill", 1), ("prefill", 140)]
    passes += [("dense", 1), ("prefill", 5)]
    assert_close(*(run_attention(backend, weights, x, passes) for backend in twins(model)), format)


def test_positions_before_the_window_are_not_read():
    model, random = attention_model(True, window=20), Random("f16")
    backend, x = CpuBackend(model, CONTEXT, 2), random.floats(61, 70)
    block, results = backend.device(0).attention(random.attention(model.attentions[0])), []
    cache = Cache({"attention": (model.attentions[0], block.new_state())}, CONTEXT)
    prompt, step = batch_of("prefill", 60, 0, cache), batch_of("dense", 1, 60, cache)
    backend.load(prompt, x[:60])
    block.attend(prompt)
    for poisoned in (0, 41, 42):
        cache.states["attention"].halves[:, :poisoned] = np.nan
        backend.load(step, x[60:])
        block.attend(step)
        results.append(backend.read())
    assert np.array_equal(results[0], results[1]) and not np.array_equal(results[0], results[2])


@pytest.mark.parametrize("changes", OTHER_ACTIVATIONS)
@pytest.mark.parametrize(("tokens", "mode"), [(1, "sparse"), (1, "dense"), (9, "prefill")])
def test_other_activations(changes, tokens, mode):
    model, random = model_spec(96, 301, **changes), Random("f16")
    compare_ffn(twins(model), random.ffn(model), random.floats(tokens, 96), mode, "f16")


def test_drelu_skips_the_down_row_where_up_gives_zero():
    model, random = model_spec(96, 301, activation="drelu"), Random("f16")
    weights, x, (fast, plain) = random.ffn(model), random.floats(1, 96), twins(model)
    wanted = run_ffn(plain, weights, x, "sparse")
    idle = wanted.activities[0].activations == 0
    assert (idle & wanted.activities[0].kept).any()
    weights.down.matrix.data[idle] = 0xFF  # NaNs
    assert_close(run_ffn(fast, weights, x, "sparse").added, wanted.added, "f16")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("mode", "rows"), [("prefill", 1), ("dense", 3)])
def test_head(format, mode, rows):
    model, random = model_spec(300), Random(format)
    norm, matrix, x = random.norm(300), random.linear(101, 300).matrix, random.floats(3, 300)
    got, wanted = (run_head(backend, norm, matrix, x, mode) for backend in twins(model))
    assert got.shape == (rows, 101)
    assert_close(got, wanted, format)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("tokens", "mode"), [(1, "sparse"), (70, "prefill")])
def test_thread_count_changes_no_bit(format, tokens, mode):
    model, random = model_spec(576, 1030), Random(format)
    weights, x = random.ffn(model), random.floats(tokens, 576)
    backends = [CpuBackend(model, CONTEXT, threads) for threads in (1, 2, 5)]
    first, *others = (run_ffn(backend, weights, x, mode).added for backend in backends)
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("format", FORMATS)
def test_unselected_rows_and_bytes_past_a_row_are_never_read(format):
    """Each row ends at a page that cannot be read, and unselected rows cannot be read at all."""
    import ctypes

    model, random, chosen = model_spec(288, 40), Random(format), [0, 5, 6, 17, 39]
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
    wanted = run_ffn(plain, weights, x, "sparse").added
    assert_close(run_ffn(fast, guarded, x, "sparse").added, wanted, format)


def test_positions_outside_the_cache_are_refused():
    backend = CpuBackend(model_spec(8), CONTEXT, 1)
    with pytest.raises(IndexError):
        backend.load(batch_of("prefill", 2, CONTEXT - 1), np.zeros((2, 8)))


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
        "import sys, pytest; from hotcold.runtime.jit.target import KERNELS;"
        f"assert KERNELS == {kernels!r};"
        f"sys.exit(pytest.main(['-qx', {__file__!r}, '-k', 'not lesser']))"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
