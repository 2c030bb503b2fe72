"""The one description of a model, shared by the pipeline and the runtime."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Size = Annotated[int, Meta(ge=1, le=2**24)]
Depth = Annotated[int, Meta(ge=0, le=1024)]
Positive = Annotated[float, Meta(gt=0)]
Activation = Literal["relu", "silu", "gelu_tanh"]
Shapes = dict[str, tuple[int, ...]]

SHARED = "shared"  # the part with everything outside the layers
SEGMENT = "ffn.0"  # an FFN is a list of segments; without experts it has one


class Record(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """Base of everything that is stored as JSON."""


class Architecture(Record, frozen=True, kw_only=True):
    """A pre-norm transformer. Its FFN is down(activation(gate x) * up x); `up` only if gated."""

    vocabulary: Size
    hidden: Size
    layers: Depth
    encoder_layers: Depth = 0
    max_context: Size

    norm: Literal["rms", "layer"]
    norm_epsilon: Positive

    positions: Literal["rotary", "learned", "relative"]
    rope_theta: Positive = 10_000.0
    max_distance: Size = 1  # relative positions further apart than this share one bias

    heads: Size
    kv_heads: Size
    head_size: Size
    attention_scale: Positive
    attention_bias: bool = False

    neurons: Size
    activation: Activation
    gated: bool
    ffn_bias: bool = False

    tied_head: bool
    logit_scale: Positive = 1.0

    def __post_init__(self) -> None:
        if self.layers == 0:
            raise ValueError("the model has no layers")
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.kv_heads} KV heads do not divide {self.heads} heads")
        if self.positions == "rotary" and self.head_size % 2:
            raise ValueError("rotary positions need an even head size")

    @property
    def has_encoder(self) -> bool:
        return self.encoder_layers > 0

    @property
    def decoder_parts(self) -> list[str]:
        return [f"decoder.{layer}" for layer in range(self.layers)]

    @property
    def encoder_parts(self) -> list[str]:
        return [f"encoder.{layer}" for layer in range(self.encoder_layers)]

    @property
    def parts(self) -> list[str]:
        """The units in which weights are read and stored."""
        return [SHARED, *self.encoder_parts, *self.decoder_parts]

    @property
    def parameters(self) -> int:
        shapes = (shape for part in self.parts for shape in self.shapes(part).values())
        return sum(shape[0] * shape[1] for shape in shapes if len(shape) == 2)

    def shapes(self, part: str) -> Shapes:
        """Every tensor of a part. Those named `*.weight` are matrices with a weight format."""
        if part == SHARED:
            return self._shared_shapes()
        shapes = self._attention_shapes("attention") | self._ffn_shapes()
        if self.has_encoder and part.startswith("decoder"):
            shapes |= self._attention_shapes("cross_attention")
        return shapes

    def _shared_shapes(self) -> Shapes:
        shapes: Shapes = {"embedding.weight": (self.vocabulary, self.hidden)}
        if not self.tied_head:
            shapes["head.weight"] = (self.vocabulary, self.hidden)
        if self.positions == "learned":
            shapes["positions"] = (self.max_context, self.hidden)
        for stack in ("decoder", "encoder") if self.has_encoder else ("decoder",):
            shapes |= self._norm_shapes(f"{stack}.norm")
            if self.positions == "relative":
                shapes[f"{stack}.position_bias"] = (self.heads, 2 * self.max_distance + 1)
        return shapes

    def _norm_shapes(self, name: str) -> Shapes:
        kinds = ("gain", "bias") if self.norm == "layer" else ("gain",)
        return {f"{name}.{kind}": (self.hidden,) for kind in kinds}

    def _attention_shapes(self, name: str) -> Shapes:
        qkv_rows = (self.heads + 2 * self.kv_heads) * self.head_size
        shapes = self._norm_shapes(f"{name}.norm")
        shapes[f"{name}.qkv.weight"] = (qkv_rows, self.hidden)
        shapes[f"{name}.output.weight"] = (self.hidden, self.heads * self.head_size)
        if self.attention_bias:
            shapes |= {f"{name}.qkv.bias": (qkv_rows,), f"{name}.output.bias": (self.hidden,)}
        return shapes

    def _ffn_shapes(self) -> Shapes:
        shapes = self._norm_shapes("ffn.norm")
        for matrix in ("gate", "up", "down") if self.gated else ("gate", "down"):
            # Down is stored transposed, so that a neuron is one row of each matrix.
            shapes[f"{SEGMENT}.{matrix}.weight"] = (self.neurons, self.hidden)
            if self.ffn_bias:
                size = self.hidden if matrix == "down" else self.neurons
                shapes[f"{SEGMENT}.{matrix}.bias"] = (size,)
        return shapes
