"""The NumPy twin of the backends: slow, and short enough to check by eye."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from .architecture import Architecture, Experts
from .model.backend import Activity, rotary_table
from .model.formats import BLOCK
from .model.weights import AttentionWeights, FeedForwardWeights, Linear, Matrix, Norm

ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf, [np.float32])(x / 2**0.5)) / 2,
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "drelu": lambda x: np.maximum(x, 0),
}


def activate(model: Architecture, x: np.ndarray) -> np.ndarray:
    if model.activation == "fatrelu":
        return np.where(x < model.activation_threshold, 0, x)
    return ACTIVATIONS[model.activation](x)


def routing_weights(experts: Experts, logits: np.ndarray) -> np.ndarray:
    """[tokens, experts], and zero where a token is not routed."""
    ranks = np.argsort(-logits, kind="stable").argsort()
    if experts.weighting == "normalized-sigmoid":
        shares = np.exp(-np.logaddexp(0, -logits))
    else:
        shares = np.exp(logits - logits.max(-1, keepdims=True))
    routed = np.where(ranks < experts.routed, shares, 0)
    return routed / (shares if experts.weighting == "softmax" else routed).sum(-1, keepdims=True)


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


class ReferenceBackend:
    chunk = 64

    def __init__(self, architecture: Architecture, context: int) -> None:
        self.architecture = architecture
        self.context = context
        self.load(np.zeros((1, architecture.hidden)), 0)

    def load(self, hidden: np.ndarray, start: int, prompt: bool = False) -> None:
        self.hidden = hidden.astype(np.float32)
        self.positions = np.arange(start, start + len(hidden))

    def read(self) -> np.ndarray:
        return self.hidden.copy()

    def synchronize(self) -> None:
        pass

    def site(self, step: int) -> ReferenceBackend:
        return self

    def new_cache(self) -> np.ndarray:
        shape = (2, self.context, self.architecture.kv_heads, self.architecture.head_size)
        return np.zeros(shape, np.float16)

    def copy_cache(self, source: np.ndarray, target: np.ndarray, length: int) -> None:
        target[:, :length] = source[:, :length]

    def attention(self, weights: AttentionWeights) -> _Attention:
        return _Attention(self, weights)

    def feed_forward(self, weights: FeedForwardWeights) -> _FeedForward:
        return _FeedForward(self, weights)

    def post_norm(self, norm: Norm) -> _PostNorm:
        return _PostNorm(self, norm)

    def head(self, norm: Norm | None, matrix: Matrix) -> _Head:
        return _Head(self, norm, matrix)

    def normalized(self, norm: Norm | None, x: np.ndarray | None = None) -> np.ndarray:
        """`x`, or else the hidden states."""
        x = self.hidden if x is None else x
        if norm is None:
            return x
        if self.architecture.norm == "layer":
            x = x - x.mean(-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + self.architecture.norm_epsilon)
        return _add_bias(x * norm.gain, norm.bias)


@dataclass
class _Attention:
    backend: ReferenceBackend
    weights: AttentionWeights

    def store(self, cache: np.ndarray) -> None:
        cache[:, self.backend.positions] = self._qkv()[1:]

    def attend(self, cache: np.ndarray, visible: int) -> None:
        self._attend(cache[:, :visible], causal=False)

    def extend(self, cache: np.ndarray) -> None:
        self.store(cache)
        self._attend(cache[:, : self.backend.positions[-1] + 1], causal=True)

    def finish(self) -> None:
        self.backend.hidden += self.result

    def _qkv(self) -> list[np.ndarray]:
        model = self.backend.architecture
        qkv = project(self.weights.qkv, self.backend.normalized(self.weights.norm))
        heads = qkv.reshape(len(qkv), -1, model.head_size)
        queries, keys, values = np.split(heads, [model.heads, model.heads + model.kv_heads], 1)
        if norms := self.weights.head_norms:
            queries, keys = map(self.backend.normalized, norms, (queries, keys))
        return [self._rotate(queries), self._rotate(keys), values]

    def _rotate(self, x: np.ndarray) -> np.ndarray:
        backend = self.backend
        if backend.architecture.positions != "rotary" or not self.weights.rotates:
            return x
        table = rotary_table(backend.architecture, backend.context)[backend.positions, None]
        cos, sin = np.split(table, 2, -1)
        first, second, rest = np.split(x, [cos.shape[-1], table.shape[-1]], -1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)

    def _attend(self, cache: np.ndarray, causal: bool) -> None:
        model = self.backend.architecture
        keys, values = cache.astype(np.float32).repeat(model.heads // model.kv_heads, 2)
        scores = np.einsum("qhd,khd->hqk", self._qkv()[0], keys) * model.attention_scale
        distance = np.arange(len(keys)) - self.backend.positions[:, None]
        if self.weights.position_bias is not None:
            reach = model.max_distance
            scores += self.weights.position_bias[:, distance.clip(-reach, reach) + reach]
        if causal:
            scores[:, distance > 0] = -np.inf
            if self.weights.window:
                scores[:, distance <= -self.weights.window] = -np.inf
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), values)
        self.result = project(self.weights.output, mixed.reshape(len(mixed), -1))
        if not self.weights.deferred:
            self.finish()


@dataclass
class _FeedForward:
    backend: ReferenceBackend
    weights: FeedForwardWeights

    def route(self) -> None:
        router = self.weights.router
        assert router
        x = self.backend.normalized(None if router.experts.early else self.weights.norm)
        self.routing = routing_weights(router.experts, x @ router.matrix.T)

    def dense(self) -> None:
        self._apply(np.ones(self.weights.gate.matrix.rows, bool), None)

    def predict(self) -> None:
        self.selected = np.ones(self.weights.gate.matrix.rows, bool)
        if predictor := self.weights.predictor:
            x = self.backend.normalized(self.weights.predictor_norm)
            features = project(predictor.features, x)
            self.selected = project(predictor.scores, np.maximum(features, 0))[0] > 0

    def sparse(self) -> None:
        self._apply(self.selected, self.weights.gate_thresholds)

    def activity(self, sequence: int = 0) -> Activity:
        return self.last_activity

    def _apply(self, selected: np.ndarray, thresholds: np.ndarray | None) -> None:
        weights, x = self.weights, self.backend.normalized(self.weights.norm)
        model = self.backend.architecture
        activations = activate(model, project(weights.gate, x))
        kept = selected if thresholds is None else selected & (np.abs(activations[0]) > thresholds)
        if weights.up:
            ups = project(weights.up, x)
            activations = activations * (np.maximum(ups, 0) if model.activation == "drelu" else ups)
        activations = activations * kept
        if weights.router:
            routing = self.routing[:, weights.router.expert_of]
            activations = activations * routing
            selected, kept = selected & (routing[0] > 0), kept & (routing[0] > 0)
        output = activations @ weights.down.matrix.floats()
        self.backend.hidden += _add_bias(output, weights.down.bias)
        self.last_activity = Activity(selected, kept, activations[0])


@dataclass
class _PostNorm:
    backend: ReferenceBackend
    norm: Norm

    def apply(self) -> None:
        self.backend.hidden = self.backend.normalized(self.norm)


@dataclass
class _Head:
    backend: ReferenceBackend
    norm: Norm | None
    matrix: Matrix

    def logits(self) -> np.ndarray:
        logits = project(Linear(self.matrix), self.backend.normalized(self.norm)[-1:])[0]
        return logits * self.backend.architecture.logit_scale
