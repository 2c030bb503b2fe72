"""The NumPy twin of the backends: slow, and short enough to check by eye."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..model.backend import Activity
from ..model.batch import BATCH, Batch
from ..model.blocks import ExpertsSpec, FeedForwardSpec
from ..model.formats import BLOCK
from ..model.spec import ModelSpec
from ..model.weights import AttentionWeights, FeedForwardWeights, Linear, Matrix, Norm

ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf, [np.float32])(x / 2**0.5)) / 2,
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "drelu": lambda x: np.maximum(x, 0),
}


def activate(ffn: FeedForwardSpec, x: np.ndarray) -> np.ndarray:
    if ffn.activation == "fatrelu":
        return np.where(x < ffn.activation_threshold, 0, x)
    return ACTIVATIONS[ffn.activation](x)


def routing_weights(experts: ExpertsSpec, logits: np.ndarray) -> np.ndarray:
    """[tokens, experts], and zero where a token is not routed."""
    ranks = np.argsort(-logits, kind="stable").argsort()
    if experts.weighting == "normalized-sigmoid":
        shares = np.exp(-np.logaddexp(0, -logits))
    else:
        shares = np.exp(logits - logits.max(-1, keepdims=True))
    routed = np.where(ranks < experts.chosen, shares, 0)
    total = (shares if experts.weighting == "softmax" else routed).sum(-1, keepdims=True)
    return np.pad(routed / total, ((0, 0), (0, experts.shared)), constant_values=1)


def round_inputs(x: np.ndarray) -> np.ndarray:
    """Quantised matrices multiply inputs that are rounded to 8 bits, block by block."""
    tokens, width = x.shape
    blocks = np.pad(x, ((0, 0), (0, -width % BLOCK))).reshape(tokens, -1, BLOCK)
    scales = np.maximum(np.abs(blocks).max(-1, keepdims=True), 1e-30) / 127
    return (np.rint(blocks / scales) * scales).reshape(tokens, -1)[:, :width]


def project(linear: Linear, x: np.ndarray) -> np.ndarray:
    inputs = x if linear.matrix.format == "f16" else round_inputs(x)
    return _add_bias(inputs @ linear.matrix.floats().T, linear.bias)


def _add_bias(x: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    return x if bias is None else x + bias


def normalize(norm: Norm | None, x: np.ndarray) -> np.ndarray:
    if norm is None:
        return x
    if norm.spec.kind == "layer":
        x = x - x.mean(-1, keepdims=True)
    x = x / np.sqrt((x * x).mean(-1, keepdims=True) + norm.spec.epsilon)
    return _add_bias(x * norm.gain, norm.bias)


class ReferenceBackend:
    takes_shortcuts = True

    def __init__(self, spec: ModelSpec, context: int) -> None:
        self.context, self.hidden = context, np.zeros((1, spec.hidden), np.float32)

    def split(self, batch: Batch) -> Iterator[Batch]:
        return batch.split(64, BATCH)

    def load(self, batch: Batch, hidden: np.ndarray) -> None:
        self.hidden = hidden.astype(np.float32)

    def read(self) -> np.ndarray:
        return self.hidden.copy()

    def synchronize(self) -> None:
        pass

    def device(self, step: int) -> ReferenceBackend:
        return self

    def attention(self, weights: AttentionWeights) -> _Attention:
        return _Attention(self, weights)

    def feed_forward(self, weights: FeedForwardWeights) -> _FeedForward:
        return _FeedForward(self, weights)

    def post_norm(self, norm: Norm) -> _PostNorm:
        return _PostNorm(self, norm)

    def head(self, norm: Norm | None, matrix: Matrix) -> _Head:
        return _Head(self, norm, matrix)


@dataclass
class _KeysAndValues:
    """Every position, even behind a window, so that it can check the others' rings."""

    halves: np.ndarray  # [keys or values, position, head, value]

    def copy_from(self, other: _KeysAndValues, length: int) -> None:
        self.load(other.save(length))

    def save(self, length: int) -> np.ndarray:
        return self.halves[:, :length].copy()

    def load(self, saved: np.ndarray) -> None:
        self.halves[:, : saved.shape[1]] = saved


@dataclass
class _Attention:
    backend: ReferenceBackend
    weights: AttentionWeights

    def new_state(self) -> _KeysAndValues:
        spec = self.weights.spec
        shape = (2, self.backend.context, spec.kv_heads, spec.head_size)
        return _KeysAndValues(np.zeros(shape, np.float16))

    def store(self, batch: Batch) -> None:
        _, keys, values = self._qkv(batch)
        for row, (cache, position) in enumerate(zip(batch.caches, batch.positions, strict=True)):
            cache.states[self.weights.name].halves[:, position] = keys[row], values[row]

    def attend(self, batch: Batch) -> None:
        if self.weights.spec.causal:
            self.store(batch)
        mixed = [self._mix(batch, row, query) for row, query in enumerate(self._qkv(batch)[0])]
        self.result = project(self.weights.output, np.array(mixed))
        if not self.weights.deferred:
            self.finish(batch)

    def finish(self, batch: Batch) -> None:
        self.backend.hidden += self.result

    def _qkv(self, batch: Batch) -> list[np.ndarray]:
        spec = self.weights.spec
        qkv = project(self.weights.qkv, normalize(self.weights.norm, self.backend.hidden))
        heads = qkv.reshape(len(qkv), -1, spec.head_size)
        queries, keys, values = np.split(heads, [spec.heads, spec.heads + spec.kv_heads], 1)
        if norms := self.weights.head_norms:
            queries, keys = map(normalize, norms, (queries, keys))
        return [self._rotate(batch, queries), self._rotate(batch, keys), values]

    def _rotate(self, batch: Batch, x: np.ndarray) -> np.ndarray:
        if not (rotary := self.weights.spec.rotary):
            return x
        table = rotary.table(max(batch.positions) + 1)[list(batch.positions), None]
        cos, sin = np.split(table, 2, -1)
        first, second, rest = np.split(x, [cos.shape[-1], table.shape[-1]], -1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)

    def _mix(self, batch: Batch, row: int, query: np.ndarray) -> np.ndarray:
        spec, cache, position = self.weights.spec, batch.caches[row], batch.positions[row]
        seen = np.arange(position + 1 if spec.causal else cache.source_length)[-spec.window :]
        stored = cache.states[self.weights.name].halves[:, seen]
        keys, values = stored.astype(np.float32).repeat(spec.heads // spec.kv_heads, 2)
        scores = np.einsum("hd,khd->hk", query, keys) * spec.scale
        if self.weights.position_bias is not None:
            reach = spec.max_distance
            scores += self.weights.position_bias[:, (seen - position).clip(-reach, reach) + reach]
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        return np.einsum("hk,khd->hd", shares / shares.sum(-1, keepdims=True), values).ravel()


@dataclass
class _FeedForward:
    backend: ReferenceBackend
    weights: FeedForwardWeights

    def route(self, batch: Batch) -> None:
        router = self.weights.router
        assert router
        x = normalize(None if router.experts.early else self.weights.norm, self.backend.hidden)
        self.routing = routing_weights(router.experts, x @ router.matrix.T)
        if batch.mode == "sparse" and router.thresholds is not None:
            self.routing[self.routing <= router.thresholds] = 0

    def predict(self, batch: Batch) -> None:
        predictor, x = self.weights.predictor, self.backend.hidden
        assert predictor
        features = project(predictor.features, normalize(self.weights.predictor_norm, x))
        self.predicted = project(predictor.scores, np.maximum(features, 0)) > 0

    def compute(self, batch: Batch) -> None:
        weights, sparse = self.weights, batch.mode == "sparse"
        x = normalize(weights.norm, self.backend.hidden)
        activations = activate(weights.spec, project(weights.gate, x))
        routing = self.routing[:, weights.router.expert_of] if weights.router else np.float32(1)
        selected = kept = np.broadcast_to(routing > 0, activations.shape)
        if sparse and weights.predictor:
            selected = kept = selected & self.predicted
        if sparse and weights.gate_thresholds is not None:
            weight = 1 if weights.contribution_thresholds is None else routing
            kept = selected & (np.abs(activations * weight) > weights.gate_thresholds)
        if weights.up:
            ups, rectified = project(weights.up, x), weights.spec.activation == "drelu"
            activations = activations * (np.maximum(ups, 0) if rectified else ups)
        activations = activations * kept * routing
        if sparse and weights.contribution_thresholds is not None:
            activations[np.abs(activations) <= weights.contribution_thresholds] = 0
        output = activations @ weights.down.matrix.floats()
        self.backend.hidden += _add_bias(output, weights.down.bias)
        self.activities = list(map(Activity, selected, kept, activations))

    def activity(self, batch: Batch, row: int) -> Activity:
        return self.activities[row]


@dataclass
class _PostNorm:
    backend: ReferenceBackend
    norm: Norm

    def apply(self, batch: Batch) -> None:
        self.backend.hidden = normalize(self.norm, self.backend.hidden)


@dataclass
class _Head:
    backend: ReferenceBackend
    norm: Norm | None
    matrix: Matrix

    def logits(self, batch: Batch) -> np.ndarray:
        wanted = self.backend.hidden[-1 if batch.mode == "prefill" else 0 :]
        return project(Linear(self.matrix), normalize(self.norm, wanted))

    def listed(self, batch: Batch, row: int, tokens: np.ndarray) -> np.ndarray:
        return self.logits(batch)[row, tokens]
