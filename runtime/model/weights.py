"""A model's weights, arranged as the backends take them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..architecture import EXPERT, ROUTER, SEGMENT, SHARED, Architecture, Experts
from ..manifest import Selector
from .formats import Format, decode


@dataclass(frozen=True)
class Matrix:
    data: np.ndarray  # bytes [rows, row_bytes]; rows need not be adjacent
    format: Format
    width: int

    @property
    def rows(self) -> int:
        return self.data.shape[0]

    @property
    def row_bytes(self) -> int:
        return self.data.shape[1]

    def floats(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        return decode(self.data[rows], self.format, self.width)


Tensors = dict[str, Matrix | np.ndarray]


@dataclass(frozen=True)
class Linear:
    matrix: Matrix
    bias: np.ndarray | None = None

    @property
    def bytes(self) -> int:
        return self.matrix.data.nbytes + (0 if self.bias is None else self.bias.nbytes)


@dataclass(frozen=True)
class Norm:
    gain: np.ndarray
    bias: np.ndarray | None = None


@dataclass(frozen=True)
class AttentionWeights:
    norm: Norm | None
    qkv: Linear
    output: Linear
    position_bias: np.ndarray | None = None  # [heads, key position - query position]
    head_norms: tuple[Norm, Norm] | None = None  # for each query, and each key
    window: int = 0  # a token sees this many positions, its own included; 0 is all
    rotates: bool = True  # if the model has rotary positions
    deferred: bool = False  # its result is added after the FFN's, as in a parallel block


@dataclass(frozen=True)
class Predictor:
    """Selects the neurons for which scores(relu(features(x))) is positive."""

    features: Linear
    scores: Linear
    residual: bool = False  # x is the FFN's input before its norm


@dataclass(frozen=True)
class Router:
    """Gives each token its experts. Only their neurons can be selected."""

    experts: Experts
    matrix: np.ndarray  # floats [experts, hidden]
    expert_of: np.ndarray  # int32, for each of the layer's neurons

    def members(self, neurons: slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        """Places in `neurons`, listed by expert. Expert e's are from starts[e] to starts[e + 1]."""
        expert_of = self.expert_of[neurons]
        places = np.argsort(expert_of, kind="stable")
        starts = np.searchsorted(expert_of[places], np.arange(self.experts.count + 1))
        return places.astype(np.int32), starts.astype(np.int32)


@dataclass(frozen=True)
class FeedForwardWeights:
    norm: Norm | None
    gate: Linear
    up: Linear | None
    down: Linear  # transposed: a row per neuron
    predictor: Predictor | None = None
    # A neuron whose activation is no larger in magnitude skips its up and down rows.
    gate_thresholds: np.ndarray | None = None
    router: Router | None = None

    @property
    def predictor_norm(self) -> Norm | None:
        return None if self.predictor and self.predictor.residual else self.norm

    def between(self, first: int, stop: int | None) -> FeedForwardWeights:
        """Some of the neurons. The predictor and the router still cover them all."""
        own = slice(first, stop)

        def cut(linear: Linear, bias_by_row: bool = True) -> Linear:
            bias = linear.bias[own] if bias_by_row and linear.bias is not None else linear.bias
            return Linear(replace(linear.matrix, data=linear.matrix.data[own]), bias)

        thresholds = None if self.gate_thresholds is None else self.gate_thresholds[own]
        gate, up, down = cut(self.gate), self.up and cut(self.up), cut(self.down, False)
        return replace(self, gate=gate, up=up, down=down, gate_thresholds=thresholds)

    @property
    def dense_bytes(self) -> int:
        """For one token that uses every neuron, or with experts every routed one."""
        neurons = self._routed(self.gate.matrix.rows)
        return self.bytes_read(neurons, neurons) - self.predictor_bytes

    @property
    def predictor_bytes(self) -> int:
        """For one token."""
        if self.predictor is None:
            return 0
        return self.predictor.features.bytes + self._routed(self.predictor.scores.bytes)

    def bytes_read(self, selected: int, kept: int) -> int:
        """For one token in the sparse path, the predictor and the router included."""
        rows = selected * self.gate.matrix.row_bytes
        rows += kept * sum(m.matrix.row_bytes for m in (self.up, self.down) if m)
        return rows + self.predictor_bytes + (self.router.matrix.nbytes if self.router else 0)

    def _routed(self, count: int) -> int:
        experts = self.router and self.router.experts
        return count * experts.routed // experts.count if experts else count


@dataclass(frozen=True)
class LayerWeights:
    attention: AttentionWeights
    cross_attention: AttentionWeights | None
    ffn: FeedForwardWeights
    post_norms: tuple[Norm, Norm] | None = None  # after the attention, and after the FFN


@dataclass(frozen=True)
class ModelWeights:
    embedding: Matrix
    positions: np.ndarray | None
    encoder: list[LayerWeights]
    encoder_norm: Norm | None
    decoder: list[LayerWeights]
    decoder_norm: Norm | None
    head: Matrix


def arrange(
    architecture: Architecture, parts: dict[str, Tensors], selectors: Sequence[Selector] = ()
) -> ModelWeights:
    shared = _Part(parts[SHARED])
    by_part = dict(zip(architecture.decoder_parts, selectors, strict=False))

    def stack(name: str, layers: list[str]) -> list[LayerWeights]:
        position_bias = shared.array(f"{name}.position_bias")
        windows = architecture.windows if name == "decoder" else ()
        return [
            _Part(parts[part], by_part.get(part)).layer(
                architecture, index, position_bias, windows[index] if windows else 0
            )
            for index, part in enumerate(layers)
        ]

    return ModelWeights(
        embedding=shared.linear("embedding").matrix,
        positions=shared.array("positions"),
        encoder=stack("encoder", architecture.encoder_parts),
        encoder_norm=shared.norm("encoder.norm"),
        decoder=stack("decoder", architecture.decoder_parts),
        decoder_norm=shared.norm("decoder.norm"),
        head=shared.linear("embedding" if architecture.tied_head else "head").matrix,
    )


class _Part:
    def __init__(self, tensors: Tensors, selector: Selector | None = None) -> None:
        self.tensors, self.selector = tensors, selector

    def has(self, linear: str) -> bool:
        return f"{linear}.weight" in self.tensors

    def array(self, name: str) -> np.ndarray | None:
        tensor = self.tensors.get(name)
        assert not isinstance(tensor, Matrix)
        return tensor

    def linear(self, name: str) -> Linear:
        matrix = self.tensors[f"{name}.weight"]
        assert isinstance(matrix, Matrix)
        return Linear(matrix, self.array(f"{name}.bias"))

    def norm(self, name: str) -> Norm | None:
        gain = self.array(f"{name}.gain")
        return None if gain is None else Norm(gain, self.array(f"{name}.bias"))

    def norms(self, *names: str) -> tuple[Norm, Norm] | None:
        first, second = map(self.norm, names)
        return (first, second) if first and second else None

    def attention(self, name: str) -> AttentionWeights:
        qkv, output = self.linear(f"{name}.qkv"), self.linear(f"{name}.output")
        head_norms = self.norms(f"{name}.query_norm", f"{name}.key_norm")
        return AttentionWeights(self.norm(f"{name}.norm"), qkv, output, head_norms=head_norms)

    def predictor(self, name: str) -> Predictor | None:
        if not self.has(f"{name}.scores"):
            return None
        residual = self.selector is not None and self.selector.input == "residual"
        return Predictor(self.linear(f"{name}.features"), self.linear(f"{name}.scores"), residual)

    def router(self, model: Architecture) -> Router | None:
        matrix, expert_of = self.array(ROUTER), self.array(EXPERT)
        if model.experts is None or matrix is None:
            return None
        if expert_of is None:  # still in the checkpoint's order
            expert_of = np.arange(model.neurons, dtype=np.int32) // model.expert_width
        return Router(model.experts, matrix, expert_of)

    def layer(
        self, model: Architecture, index: int, position_bias: np.ndarray | None, window: int
    ) -> LayerWeights:
        ffn = FeedForwardWeights(
            norm=self.norm("ffn.norm"),
            gate=self.linear(f"{SEGMENT}.gate"),
            up=self.linear(f"{SEGMENT}.up") if self.has(f"{SEGMENT}.up") else None,
            down=self.linear(f"{SEGMENT}.down"),
            predictor=self.predictor(f"{SEGMENT}.predictor"),
            gate_thresholds=self.array(f"{SEGMENT}.gate_thresholds"),
            router=self.router(model),
        )
        cross = self.attention("cross_attention") if self.has("cross_attention.qkv") else None
        own = replace(
            self.attention("attention"),
            position_bias=position_bias,
            window=window,
            rotates=model.rotates(index),
            deferred=model.blocks == "parallel",
        )
        return LayerWeights(own, cross, ffn, self.norms("attention.post_norm", "ffn.post_norm"))
