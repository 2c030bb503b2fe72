"""Blocks that project the hidden states, work on the result, and project it back."""

from typing import ClassVar

from .blocks import Activation, BlockSpec, Shapes, Size, StoredBytes

TILE = 32  # a recurrent head's state is stored in tiles of so many of its values


class MixerSpec(BlockSpec, frozen=True, kw_only=True):
    """It starts with a causal convolution of each channel, and its state cannot be rewound."""

    name: ClassVar[str] = "mixer"

    taps: Size  # of the convolution; the last is the token's own
    convolution_bias: bool = False
    bias: bool = False  # of both projections

    @property
    def input_rows(self) -> int:
        raise NotImplementedError

    @property
    def channels(self) -> int:
        """How many are convolved."""
        raise NotImplementedError

    @property
    def inner(self) -> int:
        """The width of what is projected back."""
        raise NotImplementedError

    @property
    def state_floats(self) -> int:
        return (self.taps - 1) * self.channels

    @property
    def scratch_width(self) -> int:
        return self.input_rows

    def tensors(self) -> Shapes:
        shapes = super().tensors() | {
            "mixer.input.weight": (self.input_rows, self.hidden),
            "mixer.output.weight": (self.hidden, self.inner),
            "mixer.convolution": (self.taps, self.channels),
        }
        if self.convolution_bias:
            shapes["mixer.convolution.bias"] = (self.channels,)
        if self.bias:
            shapes |= {"mixer.input.bias": (self.input_rows,), "mixer.output.bias": (self.hidden,)}
        return shapes

    def read_bytes(self, stored: StoredBytes, positions: int) -> int:
        return stored(self.tensors()) + self.state_bytes(positions)

    def state_bytes(self, context: int) -> int:
        return 4 * self.state_floats

    def shortest_prefix(self, reached: int, context: int) -> int:
        return reached


class ConvolutionSpec(MixerSpec, frozen=True, kw_only=True, tag="convolution"):
    """LFM2's. From inputs b, c and u in that order: c * convolution(b * u)."""

    @property
    def input_rows(self) -> int:
        return 3 * self.hidden

    @property
    def channels(self) -> int:
        return self.hidden

    @property
    def inner(self) -> int:
        return self.hidden


class RecurrentSpec(MixerSpec, frozen=True, kw_only=True):
    """Each head keeps a decaying sum of its keys times its values, which its queries read.

    Its inputs are the queries, keys and values, which are convolved and pass a SiLU; then a gate
    for each value; then each head's step. A state decays by exp(-rate * softplus(step + bias)).
    """

    heads: Size
    groups: Size  # of consecutive heads, which share a query and a key
    key_size: Size
    value_size: Size

    def __post_init__(self) -> None:
        if self.heads % self.groups:
            raise ValueError(f"{self.groups} groups do not divide {self.heads} heads")

    @property
    def inner(self) -> int:
        return self.heads * self.value_size

    @property
    def channels(self) -> int:
        return 2 * self.groups * self.key_size + self.inner

    @property
    def input_rows(self) -> int:
        return self.channels + self.inner + self.heads

    @property
    def norm_size(self) -> int:
        """How many outputs are normalised together."""
        raise NotImplementedError

    @property
    def state_floats(self) -> int:
        tiles = -(-self.value_size // TILE)
        return super().state_floats + self.heads * tiles * self.key_size * TILE

    def tensors(self) -> Shapes:
        by_head = dict.fromkeys(("mixer.step_bias", "mixer.rates"), (self.heads,))
        return super().tensors() | by_head | {"mixer.inner_norm.gain": (self.inner,)}


class Mamba2Spec(RecurrentSpec, frozen=True, kw_only=True, tag="mamba2"):
    """Queries are its C, keys its B and values its x. It gates, and then normalises each group."""

    @property
    def norm_size(self) -> int:
        return self.inner // self.groups

    def tensors(self) -> Shapes:
        return super().tensors() | {"mixer.skips": (self.heads,)}


class DeltaNetSpec(RecurrentSpec, frozen=True, kw_only=True, tag="delta_net"):
    """Gated DeltaNet. It writes what a value lacks, as strongly as a last input for each head
    says. It normalises each head, and then gates."""

    @property
    def input_rows(self) -> int:
        return super().input_rows + self.heads

    @property
    def norm_size(self) -> int:
        return self.value_size


LAYER_TABLE = "token_input.table.weight"


class TokenInputSpec(BlockSpec, frozen=True, kw_only=True, tag="token_input"):
    """Gemma 4 shows each layer its token again, through a gate:

    output(activation(gate x) * (table[token] + embedding_norm(embedding(the token's embedding))))
    """

    name: ClassVar[str] = "token_input"

    vocabulary: Size
    size: Size
    activation: Activation

    @property
    def scratch_width(self) -> int:
        return self.size

    def tables(self) -> Shapes:
        return {LAYER_TABLE: (self.vocabulary, self.size)}

    def tensors(self) -> Shapes:
        shapes = super().tensors() | self.norm.tensors("token_input.embedding_norm", self.size)
        shapes["token_input.embedding.weight"] = (self.size, self.hidden)
        shapes["token_input.gate.weight"] = (self.size, self.hidden)
        shapes["token_input.output.weight"] = (self.hidden, self.size)
        return shapes | self.tables()

    def read_bytes(self, stored: StoredBytes, positions: int) -> int:
        return stored(self.tensors() | {LAYER_TABLE: (1, self.size)})
