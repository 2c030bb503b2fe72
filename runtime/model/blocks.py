"""The kinds of block. Each states its tensors, its state for a sequence, and what a token reads."""

from collections.abc import Callable
from math import isqrt
from typing import Annotated, ClassVar, Literal

import numpy as np
from msgspec import Meta

from ..system.files import Record
from .kv import Kv, kv_row_bytes

Size = Annotated[int, Meta(ge=1, le=2**24)]
Count = Annotated[int, Meta(ge=0, le=2**24)]
Positive = Annotated[float, Meta(gt=0)]
# "relu2" is squared, "fatrelu" is zero below a threshold, and "drelu" also rectifies `up`.
# "clamped" is GPT-OSS's: g sigmoid(1.702 g) for g up to a threshold, times 1 + up within it.
Activation = Literal["relu", "silu", "gelu_tanh", "gelu", "relu2", "fatrelu", "drelu", "clamped"]
# What a chosen expert's output is multiplied by. "softmax" is over all that the router scores; the
# other two are scaled to sum to one over those that it chooses.
Weighting = Literal["softmax", "normalized-softmax", "normalized-sigmoid"]
Shapes = dict[str, tuple[int, ...]]  # those named `*.weight` are matrices with a weight format
StoredBytes = Callable[[Shapes], int]

CHUNK = 192  # tokens of a prompt that go through a layer together

SEGMENT = "ffn.0"  # an FFN's neurons, those of all its experts together
GATE, UP, DOWN = (f"{SEGMENT}.{matrix}.weight" for matrix in ("gate", "up", "down"))
ROUTER = "ffn.router"
ROUTER_BIAS, CHOICE_BIAS, EXPERT_BIASES = "ffn.router.bias", "ffn.choice_bias", "ffn.expert_biases"

STRIPE = 32  # of a plain FFN's neurons: neighbours that one thread decodes
_RUN = 128  # neurons: enough to read at full speed, and few enough to tell hot from cold


class Spec(Record, frozen=True, kw_only=True, omit_defaults=True):
    """Identities hash these, so a new field must default to what held before it."""


class NormSpec(Spec, frozen=True, kw_only=True):
    kind: Literal["rms", "layer"]
    epsilon: Positive

    def tensors(self, name: str, width: int) -> Shapes:
        vectors = ("gain", "bias") if self.kind == "layer" else ("gain",)
        return {f"{name}.{vector}": (width,) for vector in vectors}


class RotarySpec(Spec, frozen=True, kw_only=True):
    size: Size  # how many of a head's first values rotate
    theta: Positive = 10_000.0
    stretch: tuple[Positive, ...] = ()  # divides each pair's frequency
    gain: Positive = 1.0  # multiplies what is rotated

    def __post_init__(self) -> None:
        if self.size % 2:
            raise ValueError("rotary positions need an even size")
        if len(self.stretch) not in (0, self.size // 2):
            raise ValueError("RoPE scaling needs one factor for each rotated pair")

    def table(self, context: int) -> np.ndarray:
        """[position, the cosines then the sines] for pairs (i, i + size / 2)."""
        half = self.size // 2
        frequencies = self.theta ** (-np.arange(half) / half)
        angles = np.outer(np.arange(context), frequencies / (self.stretch or 1))
        return (self.gain * np.concatenate([np.cos(angles), np.sin(angles)], 1)).astype(np.float32)


class BlockSpec(Spec, frozen=True, kw_only=True, tag_field="kind"):
    """A block normalises the hidden states, computes, and adds its result to them."""

    name: ClassVar[str]  # with which its tensors' names begin; a layer has one block of each

    hidden: Size
    norm: NormSpec
    post_norm: bool = False  # it reads the hidden states as they are, and normalises the sum
    input_norm: bool = True
    output_norm: bool = False  # on its result, before that is added

    @property
    def width(self) -> int:
        """The model's."""
        return self.hidden

    @property
    def framed(self) -> bool:
        """Whether more happens to its result than being added to the hidden states."""
        return self.output_norm

    @property
    def scratch_width(self) -> int:
        """Of the widest rows that it works on, outside the kernels of attention and FFNs."""
        return self.width * self.framed

    def norms(self) -> Shapes:
        names = ["post_norm" if self.post_norm else "norm"] * self.input_norm
        found = (
            self.norm.tensors(f"{self.name}.{name}", self.width)
            for name in names + ["output_norm"] * self.output_norm
        )
        return {name: shape for shapes in found for name, shape in shapes.items()}

    def tensors(self) -> Shapes:
        """In its layer's part."""
        return self.norms()

    def tables(self) -> Shapes:
        """Those of its tensors that stay in RAM, since a token reads one row."""
        return {}

    def stack_tensors(self) -> Shapes:
        """Those that all the encoder's layers share, or all the decoder's."""
        return {}

    def read_bytes(self, stored: StoredBytes, positions: int) -> int:
        """To decode one token densely after so many."""
        return stored(self.tensors())

    def state_bytes(self, context: int) -> int:
        """What it keeps of one sequence."""
        return 0

    def held(self, length: int, source_length: int) -> int:
        """How many tokens that state stands for."""
        return length

    def shortest_prefix(self, reached: int, context: int) -> int:
        """How far back a sequence can be cut that has once been `reached` tokens long."""
        return 0

    def forgets(self, context: int) -> bool:
        """Whether new tokens can destroy what it kept of earlier ones."""
        return self.shortest_prefix(context, context) > 0


class AttentionSpec(BlockSpec, frozen=True, kw_only=True, tag="attention"):
    name: ClassVar[str] = "attention"

    heads: Size
    kv_heads: Size
    head_size: Size
    scale: Positive
    causal: bool = True  # else it sees the whole of the encoder's input
    window: Count = 0  # a token sees this many positions, its own included; 0 is all
    rotary: RotarySpec | None = None
    max_distance: Count = 0  # with relative positions: those further apart share one bias
    qkv_bias: bool = False
    output_bias: bool = False
    head_norms: bool = False  # on each query and key, before it rotates
    wide_norms: bool = False  # those norms span all the heads
    value_norm: bool = False  # on each value
    gated: bool = False  # last come rows whose sigmoids multiply the heads' outputs
    sinks: bool = False  # each head has one more score, which has no value
    score_cap: Annotated[float, Meta(ge=0)] = 0.0  # a score s becomes cap * tanh(s / cap)
    # Scores grow with the query's position p, by 1 + growth * ln(1 + p // period).
    score_growth: Annotated[float, Meta(ge=0)] = 0.0
    growth_period: Size = 1
    # The decoder's layer whose keys and values it reads, having only queries of its own.
    lender: Count | None = None
    kv: Kv = "f16"  # a choice of each run, so never stored

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.kv_heads} KV heads do not divide {self.heads} heads")
        if self.rotated > self.head_size:
            raise ValueError("rotary positions need a size within the head's")
        if self.window and not self.causal:
            raise ValueError("only causal attention has a window")
        if self.wide_norms and not self.head_norms:
            raise ValueError("only norms that are there can be wide")

    @property
    def rotated(self) -> int:
        return self.rotary.size if self.rotary else 0

    @property
    def query_rows(self) -> int:
        return self.heads * self.head_size

    @property
    def key_rows(self) -> int:
        """As many as of values."""
        return self.kv_heads * self.head_size if self.lender is None else 0

    @property
    def qkv_rows(self) -> int:
        return (1 + self.gated) * self.query_rows + 2 * self.key_rows

    def scales(self, positions: np.ndarray) -> np.ndarray:
        """Of the scores of queries at these positions."""
        return self.scale * (1 + self.score_growth * np.log1p(positions // self.growth_period))

    def tensors(self) -> Shapes:
        name, shapes = self.name, super().tensors()
        shapes[f"{name}.qkv.weight"] = (self.qkv_rows, self.hidden)
        shapes[f"{name}.output.weight"] = (self.hidden, self.query_rows)
        if self.qkv_bias:
            shapes[f"{name}.qkv.bias"] = (self.qkv_rows,)
        if self.output_bias:
            shapes[f"{name}.output.bias"] = (self.hidden,)
        for kind, rows in ("query", self.query_rows), ("key", self.key_rows):
            if rows and self.head_norms:
                size = rows if self.wide_norms else self.head_size
                shapes |= self.norm.tensors(f"{name}.{kind}_norm", size)
        if self.value_norm and self.key_rows:
            shapes |= self.norm.tensors(f"{name}.value_norm", self.head_size)
        if self.sinks:
            shapes[f"{name}.sinks"] = (self.heads,)
        return shapes

    def stack_tensors(self) -> Shapes:
        reach = self.max_distance
        return {"position_bias": (self.heads, 2 * reach + 1)} if reach else {}

    def capacity(self, context: int) -> int:
        """Position p is kept at p % capacity. A whole chunk is stored before any of it attends."""
        return min(context, self.window + CHUNK - 1) if self.window else context

    def read_bytes(self, stored: StoredBytes, positions: int) -> int:
        return stored(self.tensors()) + self._kv_bytes(min(positions, self.window or positions))

    def state_bytes(self, context: int) -> int:
        return self._kv_bytes(self.capacity(context)) if self.lender is None else 0

    def held(self, length: int, source_length: int) -> int:
        return length if self.causal else source_length

    def shortest_prefix(self, reached: int, context: int) -> int:
        overwritten = reached - self.capacity(context)
        return overwritten + self.window - 1 if overwritten > 0 else 0

    def _kv_bytes(self, positions: int) -> int:
        return 2 * self.kv_heads * positions * kv_row_bytes(self.head_size, self.kv)


class CrossAttentionSpec(AttentionSpec, frozen=True, kw_only=True, tag="cross_attention"):
    """Its keys and values come from the encoder's output."""

    name: ClassVar[str] = "cross_attention"

    causal: bool = False

    def read_bytes(self, stored: StoredBytes, positions: int) -> int:
        rows = self.qkv_rows - self.query_rows
        unread: Shapes = {f"{self.name}.qkv.weight": (rows, self.hidden)}
        return super().read_bytes(stored, positions) - stored(unread)


class ExpertsSpec(Spec, frozen=True, kw_only=True):
    """An FFN's neurons form equal groups, of which a router picks the highest for each token."""

    count: Size
    routed: Size
    weighting: Weighting
    shared: Count = 0  # the last so many take every token, unweighted; both counts include them
    early: bool = False  # the router reads the layer's raw input, not the FFN's normalised one
    scale: Positive = 1.0  # multiplies the chosen ones' weights
    shared_gate: bool = False  # the sigmoid of one more of the router's rows weighs the shared
    bias: bool = False  # on the router's logits
    choice_bias: bool = False  # added to the sigmoids for choosing, and not for weighing

    def __post_init__(self) -> None:
        if not self.shared < self.routed <= self.count:
            raise ValueError(f"cannot route to {self.chosen} of {self.scored} experts")
        if self.shared_gate and not self.shared:
            raise ValueError("there is no shared expert to gate")
        if self.choice_bias and self.weighting != "normalized-sigmoid":
            raise ValueError("only a sigmoid router has a bias for choosing")

    @property
    def scored(self) -> int:
        """How many the router has a row for."""
        return self.count - self.shared

    @property
    def chosen(self) -> int:
        """How many of those it picks."""
        return self.routed - self.shared

    def tensors(self, width: int) -> Shapes:
        """The router's."""
        rows = self.scored + self.shared_gate
        shapes: Shapes = {ROUTER: (rows, width)}
        shapes |= {ROUTER_BIAS: (rows,)} if self.bias else {}
        return shapes | ({CHOICE_BIAS: (self.scored,)} if self.choice_bias else {})


class MlpSpec(BlockSpec, frozen=True, kw_only=True, tag="mlp"):
    """A small FFN that every token uses whole."""

    name: ClassVar[str] = "mlp"

    neurons: Size
    activation: Literal["relu", "relu2", "silu", "gelu", "gelu_tanh"]
    gated: bool

    def tensors(self) -> Shapes:
        inputs = ["mlp.gate.weight"] + ["mlp.up.weight"] * self.gated
        shapes: Shapes = dict.fromkeys(inputs, (self.neurons, self.hidden))
        return super().tensors() | shapes | {"mlp.output.weight": (self.hidden, self.neurons)}


class FeedForwardSpec(BlockSpec, frozen=True, kw_only=True, tag="ffn"):
    """down(activation(gate x) * up x), with `up` only if it is gated."""

    name: ClassVar[str] = "ffn"

    neurons: Size  # of all the experts together
    activation: Activation
    activation_threshold: Annotated[float, Meta(ge=0)] = 0.0  # of "fatrelu" and "clamped"
    gated: bool
    bias: bool = False
    experts: ExpertsSpec | None = None
    # The model's width, where the neurons work in a latent space that is only `hidden` wide.
    # The router reads the normalised input before it is projected there.
    outer: Count = 0
    beside: MlpSpec | None = None  # it reads the same hidden states, and their results are summed
    sum_norm: bool = False  # on that sum

    def __post_init__(self) -> None:
        if self.activation in ("drelu", "clamped") and not self.gated:
            raise ValueError(f"{self.activation} needs an FFN with an up matrix")
        if self.experts and self.neurons % self.experts.count:
            raise ValueError("the experts do not fit the FFN")
        if self.experts and (self.post_norm or (self.experts.early and self.framed)):
            raise ValueError("experts need a pre-norm FFN, and early routing an unframed one")
        if 0 < self.outer < self.hidden or (self.beside and self.beside.hidden != self.width):
            raise ValueError("the FFN's widths do not fit together")
        if self.sum_norm and not self.beside:
            raise ValueError("there is no sum to normalise")

    @property
    def width(self) -> int:
        return self.outer or self.hidden

    @property
    def framed(self) -> bool:
        return bool(self.output_norm or self.outer or self.beside)

    @property
    def scratch_width(self) -> int:
        return max(super().scratch_width, self.beside.neurons if self.beside else 0)

    @property
    def exact_zeros(self) -> bool:
        """Whether a neuron that is not active gives exactly zero, as with any kind of ReLU."""
        return self.activation in ("relu", "relu2", "fatrelu", "drelu")

    @property
    def expert_count(self) -> int:
        """Zero without experts."""
        return self.experts.count if self.experts else 0

    @property
    def expert_width(self) -> int:
        """How many neurons an expert has. A plain FFN counts as one expert."""
        return self.neurons // self.experts.count if self.experts else self.neurons

    @property
    def routed_neurons(self) -> int:
        """How many neurons a token could use."""
        return self.expert_width * self.experts.routed if self.experts else self.neurons

    @property
    def expert_run(self) -> int:
        """A bundle stores an expert's neurons in runs of this many, a divisor of its width."""
        if not self.experts:
            return 1
        width = self.expert_width
        small = [size for size in range(1, isqrt(width) + 1) if width % size == 0]
        divisors = small + [width // size for size in small]
        return min(divisors, key=lambda size: max(size / _RUN, _RUN / size))

    def even_routing(self) -> np.ndarray:
        """How often each neuron's expert would be routed, if the router had no favourites."""
        shares = np.ones(self.neurons, np.float32)
        if experts := self.experts:
            shares[: experts.scored * self.expert_width] = experts.chosen / experts.scored
        return shares

    def rows(self, neurons: int) -> Shapes:
        """Of so many neurons. Down is stored transposed, so each is one row of every matrix."""
        return dict.fromkeys(
            (GATE, UP, DOWN) if self.gated else (GATE, DOWN), (neurons, self.hidden)
        )

    def vectors(self) -> Shapes:
        """What a device needs beside the rows, to compute any of the neurons."""
        shapes = {} if self.post_norm or self.framed else self.norms()
        for matrix in self.rows(0) if self.bias else ():
            if not (matrix == DOWN and self.experts):
                size = self.hidden if matrix == DOWN else self.neurons
                shapes[matrix.replace(".weight", ".bias")] = (size,)
        return shapes

    def undivided(self) -> Shapes:
        """What stays with the rest of the layer, wherever the neurons are."""
        shapes = self.norms() if self.post_norm or self.framed else {}
        shapes |= self.experts.tensors(self.width) if self.experts else {}
        if self.experts and self.bias:  # down's, which are due even if no neuron is active
            shapes[EXPERT_BIASES] = (self.experts.count, self.hidden)
        if self.outer:
            shapes["ffn.to_latent.weight"] = (self.hidden, self.outer)
            shapes["ffn.from_latent.weight"] = (self.outer, self.hidden)
        shapes |= self.beside.tensors() if self.beside else {}
        return shapes | (self.norm.tensors("ffn.sum_norm", self.width) if self.sum_norm else {})

    def tensors(self) -> Shapes:
        return super().tensors() | self.undivided() | self.rows(self.neurons) | self.vectors()

    def read_bytes(self, stored: StoredBytes, positions: int) -> int:
        return stored(self.tensors() | self.rows(self.routed_neurons))
