"""The one description of a model, shared by the pipeline and the runtime."""

from math import isqrt
from typing import Annotated, Literal

from msgspec import Meta, Struct

Size = Annotated[int, Meta(ge=1, le=2**24)]
Depth = Annotated[int, Meta(ge=0, le=1024)]
Positive = Annotated[float, Meta(gt=0)]
Window = Annotated[int, Meta(ge=0, le=2**24)]
# "relu2" is squared, "fatrelu" is zero below a threshold, and "drelu" also rectifies `up`.
Activation = Literal["relu", "silu", "gelu_tanh", "gelu", "relu2", "fatrelu", "drelu"]
Shapes = dict[str, tuple[int, ...]]

SHARED = "shared"  # the part with everything outside the layers
SEGMENT = "ffn.0"  # an FFN's neurons, those of all its experts together
ROUTER = "ffn.router"
EXPERT = f"{SEGMENT}.expert"  # each stored neuron's

_RUN = 128  # neurons: enough to read at full speed, and few enough to tell hot from cold


class Record(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """Base of everything that is stored as JSON."""


class Experts(Record, frozen=True, kw_only=True):
    """An FFN's neurons form equal groups, of which a router picks the highest for each token."""

    count: Size
    routed: Size
    # What a routed expert's output is multiplied by. "softmax" is over all the experts; the other
    # two are scaled to sum to one over those that are routed.
    weighting: Literal["softmax", "normalized-softmax", "normalized-sigmoid"]
    early: bool = False  # the router reads the layer's raw input, not the FFN's normalised one


class Architecture(Record, frozen=True, kw_only=True):
    """A transformer. Its FFN is down(activation(gate x) * up x); `up` only if gated."""

    vocabulary: Size
    hidden: Size
    layers: Depth
    encoder_layers: Depth = 0
    max_context: Size

    norm: Literal["rms", "layer"]
    norm_epsilon: Positive
    # "parallel": attention and FFN both read the layer's input.
    # "post-norm": blocks read the residual as it is, and it is normalised after each.
    blocks: Literal["pre-norm", "parallel", "post-norm"] = "pre-norm"
    final_norm: bool = True

    positions: Literal["rotary", "learned", "relative"]
    rope_theta: Positive = 10_000.0
    rope_size: Size | None = None  # how much of each head rotates, if not all
    rope_stretch: tuple[Positive, ...] = ()  # divides each pair's frequency
    rope_gain: Positive = 1.0  # multiplies what is rotated
    unrotated_layers: tuple[Depth, ...] = ()  # decoder layers that have no positions at all
    max_distance: Size = 1  # relative positions further apart than this share one bias

    heads: Size
    kv_heads: Size
    head_size: Size
    attention_scale: Positive
    qkv_bias: bool = False
    output_bias: bool = False
    head_norms: bool = False  # on each query and key, before it rotates
    windows: tuple[Window, ...] = ()  # how many positions each decoder layer sees; 0 is all

    neurons: Size  # of all the experts together
    experts: Experts | None = None
    activation: Activation
    activation_threshold: Annotated[float, Meta(ge=0)] = 0.0  # of "fatrelu"
    gated: bool
    ffn_bias: bool = False

    tied_head: bool
    logit_scale: Positive = 1.0

    def __post_init__(self) -> None:
        if self.layers == 0:
            raise ValueError("the model has no layers")
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.kv_heads} KV heads do not divide {self.heads} heads")
        if self.rotated % 2 or self.rotated > self.head_size:
            raise ValueError("rotary positions need an even size, within the head's")
        if len(self.rope_stretch) not in (0, self.rotated // 2):
            raise ValueError("RoPE scaling needs one factor for each rotated pair")
        if len(self.windows) not in (0, self.layers):
            raise ValueError(f"{len(self.windows)} attention windows for {self.layers} layers")
        if self.activation == "drelu" and not self.gated:
            raise ValueError("drelu needs an FFN with an up matrix")
        if self.has_encoder and (self.blocks != "pre-norm" or not self.final_norm):
            raise ValueError("an encoder needs pre-norm blocks and a final norm")
        if experts := self.experts:
            if self.neurons % experts.count or experts.routed > experts.count:
                raise ValueError("the experts do not fit the FFN")
            if self.has_encoder or self.blocks != "pre-norm" or self.ffn_bias or not self.gated:
                raise ValueError("experts need a pre-norm decoder, and a gated FFN without biases")

    @property
    def exact_zeros(self) -> bool:
        """Whether a neuron that does not fire gives exactly zero, as with any kind of ReLU."""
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
        width = self.expert_width
        small = [size for size in range(1, isqrt(width) + 1) if width % size == 0]
        divisors = small + [width // size for size in small]
        return min(divisors, key=lambda size: max(size / _RUN, _RUN / size))

    @property
    def rotated(self) -> int:
        """How many of a head's first values rotate."""
        return (self.rope_size or self.head_size) if self.positions == "rotary" else 0

    def rotates(self, layer: int) -> bool:
        return self.positions == "rotary" and layer not in self.unrotated_layers

    def window(self, layer: int) -> int:
        return self.windows[layer] if self.windows else 0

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

    @property
    def active_parameters(self) -> int:
        """Without the experts that a token is not routed to."""
        return self.parameters - 3 * self.layers * self.hidden * (
            self.neurons - self.routed_neurons
        )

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
            if self.final_norm:
                shapes |= self._norm_shapes(f"{stack}.norm", self.hidden)
            if self.positions == "relative":
                shapes[f"{stack}.position_bias"] = (self.heads, 2 * self.max_distance + 1)
        return shapes

    def _norm_shapes(self, name: str, width: int) -> Shapes:
        kinds = ("gain", "bias") if self.norm == "layer" else ("gain",)
        return {f"{name}.{kind}": (width,) for kind in kinds}

    def _block_norm_shapes(self, block: str) -> Shapes:
        name = "post_norm" if self.blocks == "post-norm" else "norm"
        return self._norm_shapes(f"{block}.{name}", self.hidden)

    def _attention_shapes(self, name: str) -> Shapes:
        qkv_rows = (self.heads + 2 * self.kv_heads) * self.head_size
        shapes = self._block_norm_shapes(name)
        shapes[f"{name}.qkv.weight"] = (qkv_rows, self.hidden)
        shapes[f"{name}.output.weight"] = (self.hidden, self.heads * self.head_size)
        if self.qkv_bias:
            shapes[f"{name}.qkv.bias"] = (qkv_rows,)
        if self.output_bias:
            shapes[f"{name}.output.bias"] = (self.hidden,)
        for kind in ("query", "key") if self.head_norms else ():
            shapes |= self._norm_shapes(f"{name}.{kind}_norm", self.head_size)
        return shapes

    def _ffn_shapes(self) -> Shapes:
        shapes = self._block_norm_shapes("ffn")
        if self.experts:
            shapes[ROUTER] = (self.experts.count, self.hidden)
        for matrix in ("gate", "up", "down") if self.gated else ("gate", "down"):
            # Down is stored transposed, so that a neuron is one row of each matrix.
            shapes[f"{SEGMENT}.{matrix}.weight"] = (self.neurons, self.hidden)
            if self.ffn_bias:
                size = self.hidden if matrix == "down" else self.neurons
                shapes[f"{SEGMENT}.{matrix}.bias"] = (size,)
        return shapes
