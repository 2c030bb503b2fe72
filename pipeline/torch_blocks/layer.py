"""One layer's blocks, in turn.

Where later layers borrow a layer's keys and values, those travel as further columns of the hidden
states. So whatever stores hidden states between layers, or takes their gradients, has them too.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...predictors.ffn import ACTIVATIONS, FeedForward, Inputs, Tensors, linear, normalize
from ...predictors.streamed import look_up
from ...runtime.model.blocks import (
    AttentionSpec,
    BlockSpec,
    CrossAttentionSpec,
    FeedForwardSpec,
    MlpSpec,
)
from ...runtime.model.mixers import LAYER_TABLE, MixerSpec, TokenInputSpec
from ...runtime.model.spec import LAYER_SCALE, ModelSpec
from .attention import cross_attention, self_attention
from .mixers import mix


@dataclass
class Layer:
    model: ModelSpec
    part: str
    tensors: Tensors
    position_bias: Tensor | None
    sequences: list[list[int]]
    encoded: tuple[Tensor, list[int]] | None  # the encoder's output, and its sequences' lengths
    embed: Callable[[list[list[int]]], Tensor]
    run_ffn: Callable[[FeedForward, Inputs], Tensor]
    project: Callable[[Tensors, str, Tensor], Tensor]  # by one of attention's matrices

    def run(self, states: Tensor) -> Tensor:
        spec, widths = self.model.layer(self.part), _lent_widths(self.model)
        index = int(self.part.partition(".")[2])
        lenders = [lender for lender in widths if lender < index]
        before, *carried = states.split([self.model.hidden, *map(widths.get, lenders)], 1)
        hidden, self._lent = before, dict(zip(lenders, carried, strict=True))
        for block in spec.blocks:
            x = before if spec.parallel else hidden
            match block:
                case AttentionSpec():
                    result = self._attend(block, x, index if index in widths else None)
                case MixerSpec():
                    inputs = linear(self.tensors, "mixer.input", self._normalize(block, "norm", x))
                    mixed = mix(block, self.tensors, inputs, self._lengths)
                    result = linear(self.tensors, "mixer.output", mixed)
                case FeedForwardSpec():
                    result = self._feed_forward(block, x, before)
                case TokenInputSpec():
                    result = self._token_input(block, x)
            hidden = self._normalize(block, "post_norm", hidden + result)
        hidden = hidden * self.tensors[LAYER_SCALE] if spec.scaled else hidden
        return torch.cat([hidden, *self._lent.values()], 1) if self._lent else hidden

    @property
    def _lengths(self) -> list[int]:
        return [len(sequence) for sequence in self.sequences]

    def _normalize(self, block: BlockSpec, norm: str, x: Tensor) -> Tensor:
        return normalize(block.norm, self.tensors, f"{block.name}.{norm}", x)

    def _attend(self, block: AttentionSpec, x: Tensor, lends_as: int | None) -> Tensor:
        def project(tensors: Tensors) -> Tensor:
            return self.project(tensors, f"{block.name}.qkv", self._normalize(block, "norm", x))

        if isinstance(block, CrossAttentionSpec):
            assert self.encoded
            mixed = cross_attention(block, self.tensors, project, self._lengths, *self.encoded)
        else:
            borrowed = None if block.lender is None else self._lent[block.lender]
            mixed, held = self_attention(
                block,
                self.tensors,
                project(self.tensors),
                self._lengths,
                self.position_bias,
                borrowed,
            )
            if lends_as is not None:
                self._lent[lends_as] = held
        output = self.project(self.tensors, f"{block.name}.output", mixed)
        return self._normalize(block, "output_norm", output)

    def _feed_forward(self, block: FeedForwardSpec, x: Tensor, layer_input: Tensor) -> Tensor:
        ffn = FeedForward(block, self.tensors)
        result = self.run_ffn(ffn, ffn.inputs(x, layer_input))
        result = linear(self.tensors, "ffn.from_latent", result) if block.outer else result
        result = self._normalize(block, "output_norm", result)
        result = result + self._mlp(block.beside, x) if block.beside else result
        return self._normalize(block, "sum_norm", result)

    def _mlp(self, block: MlpSpec, x: Tensor) -> Tensor:
        x = self._normalize(block, "norm", x)
        gates = ACTIVATIONS[block.activation](linear(self.tensors, "mlp.gate", x))
        gates = gates * linear(self.tensors, "mlp.up", x) if block.gated else gates
        return self._normalize(block, "output_norm", linear(self.tensors, "mlp.output", gates))

    def _token_input(self, block: TokenInputSpec, x: Tensor) -> Tensor:
        embedded = linear(self.tensors, "token_input.embedding", self.embed(self.sequences))
        listed = look_up(self.tensors[LAYER_TABLE], [t for own in self.sequences for t in own])
        shown = listed + self._normalize(block, "embedding_norm", embedded)
        gates = linear(self.tensors, "token_input.gate", self._normalize(block, "norm", x))
        result = linear(
            self.tensors, "token_input.output", ACTIVATIONS[block.activation](gates) * shown
        )
        return self._normalize(block, "output_norm", result)


def _lent_widths(model: ModelSpec) -> dict[int, int]:
    """Of a token's keys and values, by the layer that lends them, in order."""
    borrowers = (block for block in model.attentions if block.lender is not None)
    return dict(sorted((b.lender or 0, 2 * b.kv_heads * b.head_size) for b in borrowers))
