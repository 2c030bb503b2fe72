"""A model as a list of layers, and a layer as a list of blocks. Pipeline and runtime share it."""

from operator import attrgetter
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from .blocks import (
    AttentionSpec,
    CrossAttentionSpec,
    FeedForwardSpec,
    NormSpec,
    Positive,
    Shapes,
    Size,
    Spec,
)
from .kv import Kv
from .mixers import ConvolutionSpec, DeltaNetSpec, Mamba2Spec, MixerSpec, TokenInputSpec

SHARED = "shared"  # the part with everything outside the layers
EMBEDDING, HEAD = "embedding.weight", "head.weight"
LAYER_SCALE = "scale"
MOST_LAYERS = 1024

Block = (
    AttentionSpec
    | CrossAttentionSpec
    | ConvolutionSpec
    | Mamba2Spec
    | DeltaNetSpec
    | FeedForwardSpec
    | TokenInputSpec
)


class LayerSpec(Spec, frozen=True, kw_only=True):
    blocks: tuple[Block, ...]
    parallel: bool = False  # its attention and its FFN both read its input
    scaled: bool = False  # it ends by multiplying the hidden states by a number of its own

    def __post_init__(self) -> None:
        names = [block.name for block in self.blocks]
        if not names or len(set(names)) < len(names):
            raise ValueError("a layer needs blocks, and at most one of each kind")
        if "ffn" in names and names[names.index("ffn") + 1 :] not in ([], ["token_input"]):
            raise ValueError("a layer's FFN is its last block but for the token's input")
        for block in self.blocks:
            if block.post_norm and (block.framed or block.name in ("mixer", "token_input")):
                raise ValueError(f"this {block.name} cannot be followed by a norm")
            if isinstance(block, MixerSpec | CrossAttentionSpec) and block.framed:
                raise ValueError(f"the result of this {block.name} cannot be normalised")
        if self.parallel and (
            names != ["attention", "ffn"]
            or any(block.post_norm or block.framed for block in self.blocks)
            or (self.ffn and self.ffn.experts)
        ):
            raise ValueError("a parallel layer has pre-norm attention, and an FFN without experts")

    @property
    def ffn(self) -> FeedForwardSpec | None:
        return next((block for block in self.blocks if isinstance(block, FeedForwardSpec)), None)

    @property
    def attention(self) -> AttentionSpec | None:
        """To its own sequence."""
        return next((block for block in self.blocks if type(block) is AttentionSpec), None)

    def tensors(self) -> Shapes:
        shapes = {name: shape for block in self.blocks for name, shape in block.tensors().items()}
        return shapes | ({LAYER_SCALE: (1,)} if self.scaled else {})

    def state_bytes(self, context: int) -> int:
        return sum(block.state_bytes(context) for block in self.blocks)


Stack = Annotated[tuple[LayerSpec, ...], Meta(max_length=MOST_LAYERS)]


class ModelSpec(Spec, frozen=True, kw_only=True):
    vocabulary: Size
    hidden: Size
    max_context: Size
    tied_head: bool
    embedding_scale: Positive = 1.0
    logit_scale: Positive = 1.0
    logit_cap: Annotated[float, Meta(ge=0)] = 0.0  # a logit z becomes cap * tanh(z / cap)
    learned_positions: bool = False
    final_norm: NormSpec | None  # after the encoder too
    encoder: Stack = ()
    decoder: Stack

    def __post_init__(self) -> None:
        if not self.decoder:
            raise ValueError("the model has no layers")
        if not self.ffns or not any(layer.attention for layer in self.decoder):
            raise ValueError("the decoder needs attention in some layer, and an FFN in some")
        if any(block.width != self.hidden for block in self.blocks):
            raise ValueError(f"a block is not {self.hidden} wide, as the model is")
        for block in (block for layer in self.decoder for block in layer.blocks):
            crosses = isinstance(block, CrossAttentionSpec)
            if isinstance(block, AttentionSpec) and block.causal == crosses:
                raise ValueError("a decoder's own attention is causal, and no other")
            if crosses and not self.encoder:
                raise ValueError("cross-attention needs an encoder")
        if self.encoder:
            self._check_encoder()
        for index, layer in enumerate(self.decoder):
            self._check_layer(index, layer)
        self.tensors(SHARED)

    def _check_layer(self, index: int, layer: LayerSpec) -> None:
        if any(b.vocabulary < self.vocabulary for b in layer.blocks if type(b) is TokenInputSpec):
            raise ValueError(f"layer {index} has no input for some tokens")
        if (own := layer.attention) and own.lender is not None:
            other = self.decoder[own.lender].attention if own.lender < index else None
            same = ("kv_heads", "head_size", "window", "kv")
            if (
                not other
                or not other.key_rows
                or attrgetter(*same)(own) != attrgetter(*same)(other)
            ):
                raise ValueError(f"layer {index} cannot read the keys of layer {own.lender}")

    def _check_encoder(self) -> None:
        first, attention, ffn = self.encoder[0], self.encoder[0].attention, self.encoder[0].ffn
        if set(self.encoder) != {first} or first.blocks != (attention, ffn) or first.parallel:
            raise ValueError("an encoder's layers are all alike: attention, then an FFN")
        if (attention and attention.causal) or (ffn and ffn.experts):
            raise ValueError("an encoder has neither causal attention nor experts")
        if not self.final_norm or any(block.post_norm or block.framed for block in self.blocks):
            raise ValueError("an encoder needs pre-norm blocks and a final norm")

    @property
    def has_encoder(self) -> bool:
        return bool(self.encoder)

    @property
    def blocks(self) -> list[Block]:
        return [block for layer in self.encoder + self.decoder for block in layer.blocks]

    @property
    def attentions(self) -> list[AttentionSpec]:
        """Of every kind, and the encoder's too."""
        return [block for block in self.blocks if isinstance(block, AttentionSpec)]

    @property
    def ffns(self) -> list[FeedForwardSpec]:
        """The decoder's. Selectors, traces and cuts are listed in this order."""
        return [ffn for layer in self.decoder if (ffn := layer.ffn)]

    @property
    def scratch_width(self) -> int:
        """Of the rows that blocks are composed in. Zero if none is."""
        widest = max(block.scratch_width for block in self.blocks)
        return widest and max(widest, self.hidden)

    @property
    def exact_zeros(self) -> bool:
        return all(ffn.exact_zeros for ffn in self.ffns)

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(block, MixerSpec) for block in self.blocks)

    @property
    def has_experts(self) -> bool:
        return any(ffn.experts for ffn in self.ffns)

    @property
    def parts(self) -> list[str]:
        """The units in which weights are read and stored."""
        return [SHARED, *self.encoder_parts, *self.decoder_parts]

    @property
    def encoder_parts(self) -> list[str]:
        return [f"encoder.{index}" for index in range(len(self.encoder))]

    @property
    def decoder_parts(self) -> list[str]:
        return [f"decoder.{index}" for index in range(len(self.decoder))]

    @property
    def ffn_parts(self) -> list[str]:
        """Where each of `ffns` is."""
        return [f"decoder.{index}" for index, layer in enumerate(self.decoder) if layer.ffn]

    def layer(self, part: str) -> LayerSpec:
        stack, _, index = part.partition(".")
        return (self.encoder if stack == "encoder" else self.decoder)[int(index)]

    def ffn(self, part: str) -> FeedForwardSpec:
        ffn = self.layer(part).ffn
        assert ffn
        return ffn

    def tensors(self, part: str) -> Shapes:
        if part != SHARED:
            return self.layer(part).tensors()
        shapes: Shapes = {EMBEDDING: (self.vocabulary, self.hidden)}
        if not self.tied_head:
            shapes[HEAD] = (self.vocabulary, self.hidden)
        if self.learned_positions:
            shapes["positions"] = (self.max_context, self.hidden)
        return shapes | self.stack_tensors()

    def stack_tensors(self) -> Shapes:
        """The shared part's vectors, which any layer may need."""
        shapes: Shapes = {}
        for stack, layers in (("decoder", self.decoder), ("encoder", self.encoder)):
            if layers and self.final_norm:
                shapes |= self.final_norm.tensors(f"{stack}.norm", self.hidden)
            for block in {block: None for layer in layers for block in layer.blocks}:
                for name, shape in block.stack_tensors().items():
                    if shapes.setdefault(f"{stack}.{name}", shape) != shape:
                        raise ValueError(f"the {stack}'s layers disagree on the shape of {name}")
        return shapes

    def with_kv(self, kv: Kv) -> "ModelSpec":
        """With the decoder's keys and values cached in that format."""

        def changed(layer: LayerSpec) -> LayerSpec:
            own = layer.attention
            blocks = (replace(own, kv=kv) if own and b is own else b for b in layer.blocks)
            return replace(layer, blocks=tuple(blocks))

        return self if kv == "f16" else replace(self, decoder=tuple(map(changed, self.decoder)))

    def state_bytes(self, context: int) -> int:
        """For one sequence."""
        return sum(layer.state_bytes(context) for layer in self.decoder)

    def snapshot_bytes(self, context: int) -> int:
        """How much of that a snapshot copies."""
        return sum(block.state_bytes(context) for block in self.blocks if block.forgets(context))

    @property
    def parameters(self) -> int:
        shapes = (shape for part in self.parts for shape in self.tensors(part).values())
        return sum(shape[0] * shape[1] for shape in shapes if len(shape) == 2)

    @property
    def active_parameters(self) -> int:
        """Without the experts that a token is not routed to."""
        idle = (ffn.rows(ffn.neurons - ffn.routed_neurons).values() for ffn in self.ffns)
        return self.parameters - sum(rows * width for shapes in idle for rows, width in shapes)
