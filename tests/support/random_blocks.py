"""Random blocks, and how a backend's results are compared with the NumPy twin's."""

import os
from dataclasses import dataclass, replace

import msgspec
import numpy as np
from hotcold.runtime.backends.cpu.backend import CpuBackend
from hotcold.runtime.backends.gpu.paths import ALL_FAST
from hotcold.runtime.backends.twin import ReferenceBackend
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

FORMATS = ["f16", "q8_0", "q4_0", "nl4", "nl3"]
KINDRED_FORMATS = ["q3", "mxfp4", "nl2"]  # these share nearly all their code with those
# The quick suite leaves out some slow cases. `make test-all` and a real GPU take them all.
THOROUGH = any(map(os.environ.get, ("HOTCOLD_TEST_GPU", "HOTCOLD_TEST_ALL")))
CONTEXT = 300
IN_FLOAT = ALL_FAST - {"prefill"}  # the GPU's paths that round nothing to float16
KINDS = ["ampere", "wave64", *["turing", "pascal"] * THOROUGH]  # of emulated card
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
        reach, head_norms = spec.max_distance, [None, None, None]
        if spec.head_norms:
            sizes = (spec.query_rows, spec.key_rows) if spec.wide_norms else [spec.head_size] * 2
            head_norms[:2] = (self.norm(size, spec.norm) for size in sizes)
        if spec.value_norm:
            head_norms[2] = self.norm(spec.head_size, spec.norm)
        return AttentionWeights(
            spec,
            self.norm(spec.hidden, spec.norm),
            qkv=self.linear(spec.qkv_rows, spec.hidden),
            output=self.linear(spec.hidden, spec.query_rows),
            position_bias=self.floats(spec.heads, 2 * reach + 1) if reach else None,
            head_norms=tuple(head_norms),
            name=name,
            sinks=1 + self.floats(spec.heads) if spec.sinks else None,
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


def assert_close(got, wanted, format, halves=False):
    """Quantised formats allow for an input that rounds the other way in one of the two.

    With `halves`, a GPU's prompt kernels have rounded operands to float16, by 2e-4 each.
    """
    error = np.linalg.norm(got - wanted) / max(np.linalg.norm(wanted), 1e-3)
    assert error < (2e-4 if format == "f16" and not halves else 1e-3)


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
    halves = mode == "prefill" and "prefill" in getattr(backends[0], "fast", ())
    assert_close(fast.added, plain.added, format, halves)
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
