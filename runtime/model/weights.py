"""A model's weights, arranged as the backends take them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from .blocks import ROUTER, SEGMENT, AttentionSpec, ExpertsSpec, FeedForwardSpec, NormSpec, Shapes
from .formats import Format, decode
from .precision import SCREEN
from .selector import (
    CONTRIBUTION_THRESHOLDS,
    EXPERT,
    FEATURES,
    ROUTING_THRESHOLDS,
    SCORES,
    THRESHOLDS,
    Selector,
)
from .shortcuts import BY_INPUT, NO_SHORTCUTS, Shortcuts
from .spec import SHARED, ModelSpec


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
class ByInput:
    """A projection again, transposed. An input within its threshold of its centre counts as that,
    and its row is not read."""

    linear: Linear  # its bias includes what the centres give
    centres: np.ndarray
    thresholds: np.ndarray


@dataclass(frozen=True)
class Screen:
    """A coarse copy of the head."""

    matrix: Matrix
    scale: float  # what its logits are multiplied by
    shortlist: int  # how many of the best are then computed exactly


@dataclass(frozen=True)
class AttentionWeights:
    spec: AttentionSpec
    norm: Norm | None
    qkv: Linear
    output: Linear
    position_bias: np.ndarray | None = None  # [heads, key position - query position]
    head_norms: tuple[Norm, Norm] | None = None  # for each query, and each key
    deferred: bool = False  # its result is added after the FFN's, as in a parallel layer
    post_norm: Norm | None = None
    name: str = ""  # of its state in a cache
    qkv_by_input: ByInput | None = None
    output_by_input: ByInput | None = None

    def dense_bytes(self, positions: int) -> int:
        """For one token that attends to so many."""

        def stored(shapes: Shapes) -> int:
            total = 0
            for name, shape in shapes.items():
                matrix = (self.qkv if ".qkv." in name else self.output).matrix
                total += shape[0] * matrix.row_bytes if len(shape) == 2 else 4 * shape[0]
            return total

        return self.spec.read_bytes(stored, positions)

    def skipped_bytes(self, inputs_read: Sequence[int]) -> int:
        """If the two projections read so many of their inputs."""
        total, copies = 0, (self.qkv_by_input, self.output_by_input)
        for usual, copy, read in zip((self.qkv, self.output), copies, inputs_read, strict=True):
            if copy:
                matrix = copy.linear.matrix
                total += matrix.width * usual.matrix.row_bytes - read * matrix.row_bytes
        return total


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
    matrix: np.ndarray  # floats [scored experts, hidden]
    expert_of: np.ndarray  # int32, for each of the layer's neurons
    # In sparse decoding, an expert whose weight is no larger than its own counts as not routed.
    thresholds: np.ndarray | None = None

    def members(self, neurons: slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        """Places in `neurons`, listed by expert. Expert e's are from starts[e] to starts[e + 1]."""
        expert_of = self.expert_of[neurons]
        places = np.argsort(expert_of, kind="stable")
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
    def decides_after_up(self) -> bool:
        """Whether sparse decoding reads only those down rows whose factor is not zero."""
        return self.contribution_thresholds is not None or self.spec.activation == "drelu"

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


LayerWeights = list[AttentionWeights | FeedForwardWeights]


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


def arrange(
    spec: ModelSpec,
    parts: dict[str, Tensors],
    selectors: Sequence[Selector] = (),
    shortcuts: Shortcuts = NO_SHORTCUTS,
) -> ModelWeights:
    shared, by_part = _Part(parts[SHARED]), dict(zip(spec.ffn_parts, selectors, strict=False))

    def layer(part: str) -> LayerWeights:
        own, stack, parallel = _Part(parts[part]), part.partition(".")[0], spec.layer(part).parallel
        position_bias = shared.array(f"{stack}.position_bias")
        return [
            own.ffn(block, part, by_part.get(part))
            if isinstance(block, FeedForwardSpec)
            else own.attention(block, part, position_bias, parallel)
            for block in spec.layer(part).blocks
        ]

    screen = None
    if shortcuts.shortlist:
        coarse = shared.linear(SCREEN.removesuffix(".weight")).matrix
        screen = Screen(coarse, shortcuts.screen_scale, shortcuts.shortlist)
    return ModelWeights(
        spec=spec,
        embedding=shared.linear("embedding").matrix,
        positions=shared.array("positions"),
        encoder=list(map(layer, spec.encoder_parts)),
        encoder_norm=shared.norm(spec.final_norm, "encoder.norm"),
        decoder=list(map(layer, spec.decoder_parts)),
        decoder_norm=shared.norm(spec.final_norm, "decoder.norm"),
        head=shared.linear("embedding" if spec.tied_head else "head").matrix,
        screen=screen,
    )


@dataclass(frozen=True)
class _Part:
    tensors: Tensors

    def array(self, name: str) -> np.ndarray | None:
        tensor = self.tensors.get(name)
        assert not isinstance(tensor, Matrix)
        return tensor

    def linear(self, name: str) -> Linear:
        matrix = self.tensors[f"{name}.weight"]
        assert isinstance(matrix, Matrix)
        return Linear(matrix, self.array(f"{name}.bias"))

    def norm(self, spec: NormSpec | None, name: str) -> Norm | None:
        gain = self.array(f"{name}.gain")
        return None if gain is None or not spec else Norm(spec, gain, self.array(f"{name}.bias"))

    def attention(
        self, spec: AttentionSpec, part: str, position_bias: np.ndarray | None, deferred: bool
    ) -> AttentionWeights:
        name = spec.name
        query, key = (self.norm(spec.norm, f"{name}.{kind}_norm") for kind in ("query", "key"))
        return AttentionWeights(
            spec=spec,
            norm=self.norm(spec.norm, f"{name}.norm"),
            qkv=self.linear(f"{name}.qkv"),
            output=self.linear(f"{name}.output"),
            position_bias=position_bias if spec.max_distance else None,
            head_norms=(query, key) if query and key else None,
            deferred=deferred,
            post_norm=self.norm(spec.norm, f"{name}.post_norm"),
            name=f"{part}/{name}",
            qkv_by_input=self._by_input(f"{name}.qkv.{BY_INPUT}"),
            output_by_input=self._by_input(f"{name}.output.{BY_INPUT}"),
        )

    def _by_input(self, name: str) -> ByInput | None:
        centres, thresholds = self.array(f"{name}.centres"), self.array(f"{name}.thresholds")
        if centres is None or thresholds is None:
            return None
        return ByInput(self.linear(name), centres, thresholds)

    def ffn(
        self, spec: FeedForwardSpec, part: str, selector: Selector | None
    ) -> FeedForwardWeights:
        predictor = None
        if f"{SCORES}.weight" in self.tensors:
            residual = selector is not None and selector.input == "residual"
            predictor = Predictor(self.linear(FEATURES), self.linear(SCORES), residual)
        return FeedForwardWeights(
            spec=spec,
            norm=self.norm(spec.norm, "ffn.norm"),
            gate=self.linear(f"{SEGMENT}.gate"),
            up=self.linear(f"{SEGMENT}.up") if spec.gated else None,
            down=self.linear(f"{SEGMENT}.down"),
            predictor=predictor,
            gate_thresholds=self.array(THRESHOLDS),
            router=self._router(spec),
            post_norm=self.norm(spec.norm, "ffn.post_norm"),
            name=f"{part}/{spec.name}",
            contribution_thresholds=self.array(CONTRIBUTION_THRESHOLDS),
        )

    def _router(self, spec: FeedForwardSpec) -> Router | None:
        matrix, expert_of = self.array(ROUTER), self.array(EXPERT)
        if spec.experts is None or matrix is None:
            return None
        if expert_of is None:  # still in the checkpoint's order
            expert_of = np.arange(spec.neurons, dtype=np.int32) // spec.expert_width
        return Router(spec.experts, matrix, expert_of, self.array(ROUTING_THRESHOLDS))
