"""The NumPy twin of the backends: slow, and short enough to check by eye."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ..model.backend import Activity, Rows, Run
from ..model.batch import BATCH, Batch
from ..model.blocks import Activation, ExpertsSpec, FeedForwardSpec
from ..model.formats import BLOCK
from ..model.kv import padded_size, rotated_run
from ..model.spec import ModelSpec
from ..model.weights import AttentionWeights, FeedForwardWeights, Linear, Matrix, MixerWeights, Norm
from .twin_mixers import ReferenceMixer, sigmoid

ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * sigmoid(x),
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf, [np.float32])(x / 2**0.5)) / 2,
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "drelu": lambda x: np.maximum(x, 0),
}


def activate(ffn: FeedForwardSpec, x: np.ndarray) -> np.ndarray:
    if ffn.activation == "fatrelu":
        return np.where(x < ffn.activation_threshold, 0, x)
    if ffn.activation == "clamped":
        x = np.minimum(x, ffn.activation_threshold)
        return x * sigmoid(1.702 * x)
    return ACTIVATIONS[ffn.activation](x)


def activate_ups(ffn: FeedForwardSpec, ups: np.ndarray) -> np.ndarray:
    if ffn.activation == "clamped":
        return 1 + ups.clip(-ffn.activation_threshold, ffn.activation_threshold)
    return np.maximum(ups, 0) if ffn.activation == "drelu" else ups


def routing_weights(
    experts: ExpertsSpec, logits: np.ndarray, choice_bias: np.ndarray | None = None
) -> np.ndarray:
    """[tokens, experts], and zero where a token is not routed."""
    logits, gate = np.split(logits, [experts.scored], 1)
    shared = sigmoid(gate) if experts.shared_gate else np.ones((len(logits), 1), logits.dtype)
    merits = logits if choice_bias is None else sigmoid(logits) + choice_bias
    ranks = np.argsort(-merits, kind="stable").argsort()
    if experts.weighting == "normalized-sigmoid":
        shares = np.exp(-np.logaddexp(0, -logits))
    else:
        shares = np.exp(logits - logits.max(-1, keepdims=True))
    routed = np.where(ranks < experts.chosen, shares, 0)
    total = (shares if experts.weighting == "softmax" else routed).sum(-1, keepdims=True)
    return np.concatenate([experts.scale * routed / total, shared.repeat(experts.shared, 1)], 1)


def round_inputs(x: np.ndarray) -> np.ndarray:
    """Quantised matrices multiply inputs that are rounded to 8 bits, block by block."""
    tokens, width = x.shape
    blocks = np.pad(x, ((0, 0), (0, -width % BLOCK))).reshape(tokens, -1, BLOCK)
    scales = np.maximum(np.abs(blocks).max(-1, keepdims=True), 1e-30) / 127
    return (np.rint(blocks / scales) * scales).reshape(tokens, -1)[:, :width]


def in_eight_bits(heads: np.ndarray) -> np.ndarray:
    """What the `q8_0` cache gives back for them."""
    size, hadamard = heads.shape[-1], np.ones((1, 1))
    while len(hadamard) < rotated_run(size):
        hadamard = np.block([[hadamard, hadamard], [hadamard, -hadamard]]) / 2**0.5
    rotation = np.kron(np.eye(padded_size(size) // len(hadamard)), hadamard)[:size]
    rotated = heads @ rotation
    scales = np.maximum(np.abs(rotated).max(-1, keepdims=True), 1e-30) / 127
    return np.rint(rotated / scales) * scales @ rotation.T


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
        self.context, self.buffers = context, {"hidden": np.zeros((1, spec.hidden), np.float32)}

    @property
    def hidden(self) -> np.ndarray:
        return self.buffers["hidden"]

    @hidden.setter
    def hidden(self, values: np.ndarray) -> None:
        self.buffers["hidden"] = values

    def piece(self, alone: bool) -> int:
        return 64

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

    def mixer(self, weights: MixerWeights) -> ReferenceMixer:
        return ReferenceMixer(self.buffers, weights)

    def head(self, norm: Norm | None, matrix: Matrix) -> _Head:
        return _Head(self, norm, matrix)

    def normalize(self, norm: Norm | None, source: Rows, target: Rows) -> Run:
        return self.upload(lambda _: normalize(norm, self._get(source)), target)

    def project(
        self, norm: Norm | None, linear: Linear, source: Rows, target: Rows, add: bool
    ) -> Run:
        def result(batch: Batch) -> np.ndarray:
            products = project(linear, normalize(norm, self._get(source)))
            return self._get(target) + products if add else products

        return self.upload(result, target)

    def add(self, source: Rows, target: Rows, factor: float) -> Run:
        return self.upload(lambda _: self._get(target) + factor * self._get(source), target)

    def scale(self, rows: Rows, factor: float) -> Run:
        return self.upload(lambda _: factor * self._get(rows), rows)

    def activate(self, activation: Activation, gates: Rows, ups: Rows | None) -> Run:
        def result(batch: Batch) -> np.ndarray:
            return ACTIVATIONS[activation](self._get(gates)) * (self._get(ups) if ups else 1)

        return self.upload(result, gates)

    def upload(self, values: Callable[[Batch], np.ndarray], target: Rows) -> Run:
        return lambda batch: self.buffers.update({target.buffer: values(batch).astype(np.float32)})

    def _get(self, rows: Rows) -> np.ndarray:
        return self.buffers[rows.buffer][:, : rows.width]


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
        return _KeysAndValues(np.zeros(shape, np.float16 if spec.kv == "f16" else np.float32))

    def store(self, batch: Batch) -> None:
        _, keys, values, _ = self._qkv(batch)
        if self.weights.spec.kv == "q8_0":
            keys, values = map(in_eight_bits, (keys, values))
        for row, (cache, position) in enumerate(zip(batch.caches, batch.positions, strict=True)):
            cache.states[self.weights.name].halves[:, position] = keys[row], values[row]

    def attend(self, batch: Batch) -> None:
        spec, (queries, _, _, gates) = self.weights.spec, self._qkv(batch)
        if spec.causal and spec.lender is None:
            self.store(batch)
        mixed = np.array([self._mix(batch, row, query) for row, query in enumerate(queries)])
        self.result = project(self.weights.output, mixed * sigmoid(gates) if spec.gated else mixed)
        if not self.weights.deferred:
            self.finish(batch)

    def finish(self, batch: Batch) -> None:
        self.backend.hidden += self.result

    def _qkv(self, batch: Batch) -> list[np.ndarray]:
        spec = self.weights.spec
        qkv = project(self.weights.qkv, normalize(self.weights.norm, self.backend.hidden))
        *parts, gates = np.split(qkv, np.cumsum([spec.query_rows, *[spec.key_rows] * 2]), 1)

        def heads(norm: Norm | None, x: np.ndarray) -> np.ndarray:
            runs = normalize(norm, x.reshape(-1, len(norm.gain))) if norm else x
            return runs.reshape(len(x), x.shape[1] // spec.head_size, spec.head_size)

        queries, keys, values = map(heads, self.weights.head_norms, parts)
        return [self._rotate(batch, queries), self._rotate(batch, keys), values, gates]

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
        scores = np.einsum("hd,khd->hk", query, keys) * float(spec.scales(np.array(position)))
        if spec.score_cap:
            scores = spec.score_cap * np.tanh(scores / spec.score_cap)
        if self.weights.position_bias is not None:
            reach = spec.max_distance
            scores += self.weights.position_bias[:, (seen - position).clip(-reach, reach) + reach]
        if self.weights.sinks is not None:
            scores = np.column_stack([scores, self.weights.sinks])
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        shares /= shares.sum(-1, keepdims=True)
        return np.einsum("hk,khd->hd", shares[:, : len(seen)], values).ravel()


@dataclass
class _FeedForward:
    backend: ReferenceBackend
    weights: FeedForwardWeights

    def route(self, batch: Batch) -> None:
        router = self.weights.router
        assert router
        x = normalize(None if router.experts.early else self.weights.norm, self.backend.hidden)
        logits = _add_bias(x @ router.matrix.T, router.bias)
        self.routing = routing_weights(router.experts, logits, router.choice_bias)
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
            activations = activations * activate_ups(weights.spec, project(weights.up, x))
        activations = activations * kept * routing
        if sparse and weights.contribution_thresholds is not None:
            activations[np.abs(activations) <= weights.contribution_thresholds] = 0
        output = activations @ weights.down.matrix.floats()
        self.backend.hidden += _add_bias(output, weights.down.bias)
        self.activities = list(map(Activity, selected, kept, activations))

    def add_biases(self, batch: Batch) -> None:
        assert self.weights.router
        self.backend.hidden += self.routing @ self.weights.router.expert_biases

    def activity(self, batch: Batch, row: int) -> Activity:
        return self.activities[row]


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
