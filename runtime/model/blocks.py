"""The kinds of block. Each states its tensors, its state for a sequence, and what a token reads."""

from collections.abc import Callable
from math import isqrt
from typing import Annotated, ClassVar, Literal

import numpy as np
from msgspec import Meta

from ..system.files import Record
from .formats import row_bytes

Size = Annotated[int, Meta(ge=1, le=2**24)]
Count = Annotated[int, Meta(ge=0, le=2**24)]
Positive = Annotated[float, Meta(gt=0)]
# "relu2" is squared, "fatrelu" is zero below a threshold, and "drelu" also rectifies `up`.
Activation = Literal["relu", "silu", "gelu_tanh", "gelu", "relu2", "fatrelu", "drelu"]
# What a chosen expert's output is multiplied by. "softmax" is over all that the router scores; the
# other two are scaled to sum to one over those that it chooses.
Weighting = Literal["softmax", "normalized-softmax", "normalized-sigmoid"]
Shapes = dict[str, tuple[int, ...]]  # those named `*.weight` are matrices with a weight format
StoredBytes = Callable[[Shapes], int]

CHUNK = 192  # tokens of a prompt that go through a layer together

SEGMENT = "ffn.0"  # an FFN's neurons, those of all its experts together
GATE, UP, DOWN = (f"{SEGMENT}.{matrix}.weight" for matrix in ("gate", "up", "down"))
ROUTER = "ffn.router"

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

    def tensors(self) -> Shapes:
        """In its layer's part."""
        norm = "post_norm" if self.post_norm else "norm"
        return self.norm.tensors(f"{self.name}.{norm}", self.hidden)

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

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.kv_heads} KV heads do not divide {self.heads} heads")
        if self.rotated > self.head_size:
            raise ValueError("rotary positions need a size within the head's")
        if self.window and not self.causal:
            raise ValueError("only causal attention has a window")

    @property
    def rotated(self) -> int:
        return self.rotary.size if self.rotary else 0

    @property
    def query_rows(self) -> int:
        return self.heads * self.head_size

    @property
    def qkv_rows(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size

    def tensors(self) -> Shapes:
        name, shapes = self.name, super().tensors()
        shapes[f"{name}.qkv.weight"] = (self.qkv_rows, self.hidden)
        shapes[f"{name}.output.weight"] = (self.hidden, self.query_rows)
        if self.qkv_bias:
            shapes[f"{name}.qkv.bias"] = (self.qkv_rows,)
        if self.output_bias:
            shapes[f"{name}.output.bias"] = (self.hidden,)
        for kind in ("query", "key") if self.head_norms else ():
            shapes |= self.norm.tensors(f"{name}.{kind}_norm", self.head_size)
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
        return self._kv_bytes(self.capacity(context))

    def held(self, length: int, source_length: int) -> int:
        return length if self.causal else source_length

    def shortest_prefix(self, reached: int, context: int) -> int:
        overwritten = reached - self.capacity(context)
        return overwritten + self.window - 1 if overwritten > 0 else 0

    def _kv_bytes(self, positions: int) -> int:
        return 2 * self.kv_heads * positions * row_bytes(self.head_size, "f16")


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

    def __post_init__(self) -> None:
        if not self.shared < self.routed <= self.count:
            raise ValueError(f"cannot route to {self.chosen} of {self.scored} experts")

    @property
    def scored(self) -> int:
        """How many the router has a row for."""
        return self.count - self.shared

    @property
    def chosen(self) -> int:
        """How many of those it picks."""
        return self.routed - self.shared


class FeedForwardSpec(BlockSpec, frozen=True, kw_only=True, tag="ffn"):
    """down(activation(gate x) * up x), with `up` only if it is gated."""

    name: ClassVar[str] = "ffn"

    neurons: Size  # of all the experts together
    activation: Activation
    activation_threshold: Annotated[float, Meta(ge=0)] = 0.0  # of "fatrelu"
    gated: bool
    bias: bool = False
    experts: ExpertsSpec | None = None

    def __post_init__(self) -> None:
        if self.activation == "drelu" and not self.gated:
            raise ValueError("drelu needs an FFN with an up matrix")
        if self.experts and self.neurons % self.experts.count:
            raise ValueError("the experts do not fit the FFN")
        if self.experts and (self.post_norm or self.bias or not self.gated):
            raise ValueError("experts need a pre-norm, gated FFN without biases")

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
        shapes = {} if self.post_norm else super().tensors()
        for matrix in self.rows(0) if self.bias else ():
            size = self.hidden if matrix == DOWN else self.neurons
            shapes[matrix.replace(".weight", ".bias")] = (size,)
        return shapes

    def undivided(self) -> Shapes:
        """What stays with the rest of the layer, wherever the neurons are."""
        router: Shapes = {ROUTER: (self.experts.scored, self.hidden)} if self.experts else {}
        return (super().tensors() if self.post_norm else {}) | router

    def tensors(self) -> Shapes:
        return super().tensors() | self.undivided() | self.rows(self.neurons) | self.vectors()

    def read_bytes(self, stored: StoredBytes, positions: int) -> int:
        return stored(self.tensors() | self.rows(self.routed_neurons))


Block = AttentionSpec | CrossAttentionSpec | FeedForwardSpec
