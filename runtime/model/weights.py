"""A model's weights, arranged as the backends take them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from .blocks import AttentionSpec, ExpertsSpec, FeedForwardSpec, MlpSpec, NormSpec, Shapes
from .formats import Format, decode
from .mixers import MixerSpec, TokenInputSpec
from .spec import ModelSpec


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
    spec: NormSpec
    gain: np.ndarray
    bias: np.ndarray | None = None


@dataclass(frozen=True)
class Screen:
    """A coarse copy of the head."""

    matrix: Matrix
    scale: float  # what its logits are multiplied by
    shortlist: int  # how many of the best are then computed exactly


@dataclass(frozen=True)
class MlpWeights:
    spec: MlpSpec
    norm: Norm | None
    gate: Linear
    up: Linear | None
    output: Linear
    output_norm: Norm | None


@dataclass(frozen=True)
class Frame:
    """What surrounds a `framed` block, whose own kernels then have no norm."""

    norm: Norm | None
    output_norm: Norm | None
    latent: tuple[Linear, Linear] | None = None  # into that space, and back
    beside: MlpWeights | None = None
    sum_norm: Norm | None = None


@dataclass(frozen=True)
class MixerWeights:
    spec: MixerSpec
    norm: Norm | None
    input: Linear
    output: Linear
    convolution: np.ndarray  # [taps, channels]
    convolution_bias: np.ndarray | None
    # A recurrent one's. Only Mamba-2 has skips.
    step_bias: np.ndarray | None
    rates: np.ndarray | None
    skips: np.ndarray | None
    inner_gain: np.ndarray | None
    name: str  # of its state in a cache


@dataclass(frozen=True)
class TokenInputWeights:
    spec: TokenInputSpec
    norm: Norm | None
    table: Matrix
    embedding: Linear
    embedding_norm: Norm | None
    gate: Linear
    output: Linear
    output_norm: Norm | None


@dataclass(frozen=True)
class AttentionWeights:
    spec: AttentionSpec
    norm: Norm | None
    qkv: Linear
    output: Linear
    position_bias: np.ndarray | None = None  # [heads, key position - query position]
    # For the queries, keys and values. Each acts on runs as long as its gain.
    head_norms: tuple[Norm | None, Norm | None, Norm | None] = (None, None, None)
    deferred: bool = False  # its result is added after the FFN's, as in a parallel layer
    post_norm: Norm | None = None
    name: str = ""  # of the state in a cache that it reads: its own, or its lender's
    sinks: np.ndarray | None = None
    frame: Frame | None = None
    coarse: AttentionWeights | None = None  # the same with four-bit copies, for sparse decoding

    def bytes_read(self, positions: int) -> int:
        """For one token that attends to so many."""

        def stored(shapes: Shapes) -> int:
            total = 0
            for name, shape in shapes.items():
                matrix = (self.qkv if ".qkv." in name else self.output).matrix
                total += shape[0] * matrix.row_bytes if len(shape) == 2 else 4 * shape[0]
            return total

        return self.spec.read_bytes(stored, positions)


@dataclass(frozen=True)
class Predictor:
    """Selects the neurons for which scores(relu(features(x))) is positive."""

    features: Linear
    scores: Linear
    residual: bool = False  # x is the FFN's input before its norm


@dataclass(frozen=True)
class Router:
    """Gives each token its experts. Only their neurons can be selected."""

    experts: ExpertsSpec
    matrix: np.ndarray  # floats [scored experts and any shared gate, the model's width]
    expert_of: np.ndarray  # int32, for each of the layer's neurons
    # In sparse decoding, an expert whose weight is no larger than its own counts as not routed.
    thresholds: np.ndarray | None = None
    bias: np.ndarray | None = None
    choice_bias: np.ndarray | None = None
    expert_biases: np.ndarray | None = None  # [experts, hidden], each added times its weight

    def members(self, neurons: slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        """Places in `neurons`, listed by expert. Expert e's are from starts[e] to starts[e + 1]."""
        expert_of = self.expert_of[neurons]
        # NumPy sorts short integers by radix.
        places = np.argsort(expert_of.astype(np.min_scalar_type(self.experts.count)), kind="stable")
        starts = np.searchsorted(expert_of[places], np.arange(self.experts.count + 1))
        return places.astype(np.int32), starts.astype(np.int32)


@dataclass(frozen=True)
class FeedForwardWeights:
    spec: FeedForwardSpec  # of the whole FFN
    norm: Norm | None
    gate: Linear
    up: Linear | None
    down: Linear  # transposed: a row per neuron
    predictor: Predictor | None = None
    # A neuron whose activation is no larger in magnitude skips its up and down rows.
    gate_thresholds: np.ndarray | None = None
    router: Router | None = None
    post_norm: Norm | None = None
    name: str = ""
    # One whose factor is no larger skips its down row. Gates are then weighed by the routing
    # before they meet their thresholds.
    contribution_thresholds: np.ndarray | None = None
    frame: Frame | None = None

    @property
    def predictor_norm(self) -> Norm | None:
        return None if self.predictor and self.predictor.residual else self.norm

    def between(self, first: int, stop: int | None) -> FeedForwardWeights:
        """Some of the neurons. The predictor and the router still cover them all."""
        own = slice(first, stop)

        def cut(linear: Linear, bias_by_row: bool = True) -> Linear:
            bias = linear.bias[own] if bias_by_row and linear.bias is not None else linear.bias
            return Linear(replace(linear.matrix, data=linear.matrix.data[own]), bias)

        def cut_vector(vector: np.ndarray | None) -> np.ndarray | None:
            return None if vector is None else vector[own]

        return replace(
            self,
            gate=cut(self.gate),
            up=self.up and cut(self.up),
            down=cut(self.down, False),
            gate_thresholds=cut_vector(self.gate_thresholds),
            contribution_thresholds=cut_vector(self.contribution_thresholds),
        )

    @property
    def dense_bytes(self) -> int:
        """For one token that uses every neuron, or with experts every routed one."""
        neurons = self._routed(self.gate.matrix.rows)
        return self.bytes_read(neurons, neurons, neurons) + self.router_bytes

    @property
    def predictor_bytes(self) -> int:
        """For one token."""
        if self.predictor is None:
            return 0
        return self.predictor.features.bytes + self._routed(self.predictor.scores.bytes)

    @property
    def router_bytes(self) -> int:
        return self.router.matrix.nbytes if self.router else 0

    def bytes_read(self, gates: int, ups: int, downs: int) -> int:
        """For so many rows of each matrix."""
        rows = zip((gates, ups, downs), (self.gate, self.up, self.down), strict=True)
        return sum(count * linear.matrix.row_bytes for count, linear in rows if linear)

    def _routed(self, count: int) -> int:
        experts = self.router and self.router.experts
        return count * experts.routed // experts.count if experts else count


LayerWeights = list[AttentionWeights | MixerWeights | FeedForwardWeights | TokenInputWeights]


@dataclass(frozen=True)
class ModelWeights:
    spec: ModelSpec
    embedding: Matrix
    positions: np.ndarray | None
    encoder: list[LayerWeights]
    encoder_norm: Norm | None
    decoder: list[LayerWeights]
    decoder_norm: Norm | None
    head: Matrix
    screen: Screen | None = None
    layer_scales: dict[int, float] = field(default_factory=dict)  # by the decoder's layer

    @property
    def ffns(self) -> list[FeedForwardWeights]:
        """The decoder's."""
        return [b for layer in self.decoder for b in layer if isinstance(b, FeedForwardWeights)]

    def embed(self, tokens: Sequence[int], positions: Sequence[int]) -> np.ndarray:
        hidden = self.embedding.floats(np.asarray(tokens))
        if self.spec.embedding_scale != 1:
            hidden *= self.spec.embedding_scale
        if self.positions is not None:
            hidden += self.positions[list(positions)]
        return hidden
