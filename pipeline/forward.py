"""The float forward pass in torch, with one layer in memory at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from ..data.traces import Sample
from ..predictors.ffn import FeedForward, Inputs, linear, normalize, product
from ..runtime.architecture import SHARED, Architecture
from ..runtime.errors import HotcoldError, first_line
from ..runtime.model.backend import rotary_table
from .checkpoint import Checkpoint, Tensors

_LARGE = 1e9  # parameters
_LOGIT_ROWS = 128

# Takes a decoder layer's index, its FFN and what that is given; returns its output.
RunFeedForward = Callable[[int, FeedForward, Inputs], Tensor]


def choose_device(name: str) -> torch.device:
    if name == "auto":
        with suppress(HotcoldError):  # torch may see a card that it has no kernels for
            return choose_device("cuda" if torch.cuda.is_available() else "cpu")
        return torch.device("cpu")
    try:
        torch.ones(1, device=name).exp().cpu()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise HotcoldError(
            f"torch cannot use the device {name!r} ({first_line(error)}). Choose cpu or auto."
        ) from None
    return torch.device(name)


@contextmanager
def rough_products(model: Architecture) -> Iterator[None]:
    """Lets a large model's products round their inputs to bfloat16, where that is faster."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium" if model.parameters >= _LARGE else before)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def dense_output(ffn: FeedForward, inputs: Inputs) -> Tensor:
    return torch.cat([ffn.output(x, routing) for x, routing in ffn.chunks(inputs)])


def _run_dense(index: int, ffn: FeedForward, inputs: Inputs) -> Tensor:
    return dense_output(ffn, inputs)


def positions_of(sequences: list[list[int]]) -> Tensor:
    return torch.cat([torch.arange(len(sequence)) for sequence in sequences])


def scored_rows(samples: list[Sample]) -> Tensor:
    return torch.cat([torch.arange(len(sample.inputs)) >= sample.prompt for sample in samples])


class FloatModel:
    """Sequences lie end to end in one [tokens, hidden] tensor, so nothing is padded."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.checkpoint, self.device = checkpoint, device
        self.architecture = checkpoint.architecture

    def load(self, part: str) -> Tensors:
        return {name: tensor.to(self.device) for name, tensor in self.checkpoint.load(part).items()}

    @cached_property
    def shared(self) -> Tensors:
        return self.load(SHARED)

    @cached_property
    def head(self) -> Tensor:
        return self.shared["embedding.weight" if self.architecture.tied_head else "head.weight"]

    def final_states(
        self,
        samples: list[Sample],
        run_ffn: RunFeedForward = _run_dense,
        after_layer: Callable[[], None] = lambda: None,
        memory: Tensor | None = None,
    ) -> Tensor:
        """What the head reads, for every input. `memory` is `encode`'s result, if it is at hand."""
        memory = self.encode(samples) if memory is None else memory
        hidden = self.embed([sample.inputs for sample in samples])
        for index, part in enumerate(self.architecture.decoder_parts):
            hidden = self.run_layer(index, self.load(part), hidden, samples, memory, run_ffn)
            after_layer()
        return self.normalize_output(hidden)

    def run_layer(
        self,
        index: int,
        layer: Tensors,
        hidden: Tensor,
        samples: list[Sample],
        memory: Tensor | None,
        run_ffn: RunFeedForward = _run_dense,
    ) -> Tensor:
        model, inputs = self.architecture, [sample.inputs for sample in samples]
        before, ffn = hidden, FeedForward(model, layer)
        hidden = hidden + self._self_attention("decoder", layer, hidden, inputs, index)
        if memory is not None:
            hidden = hidden + self._cross_attention(layer, hidden, memory, samples)
        hidden = normalize(model, layer, "attention.post_norm", hidden)
        residuals = before if model.blocks == "parallel" else hidden
        hidden = hidden + run_ffn(index, ffn, ffn.inputs(residuals, before))
        return normalize(model, layer, "ffn.post_norm", hidden)

    def normalize_output(self, hidden: Tensor) -> Tensor:
        if not hidden.isfinite().all():
            raise HotcoldError(
                "The model's activations are not finite. Check that the checkpoint is not damaged."
            )
        return normalize(self.architecture, self.shared, "decoder.norm", hidden)

    def encode(self, samples: list[Sample]) -> Tensor | None:
        model, sources = self.architecture, [sample.source for sample in samples]
        if not model.has_encoder:
            return None
        hidden = self.embed(sources)
        for index, part in enumerate(model.encoder_parts):
            layer, before = self.load(part), hidden
            hidden = hidden + self._self_attention("encoder", layer, hidden, sources, index)
            ffn = FeedForward(model, layer)
            hidden = hidden + dense_output(ffn, ffn.inputs(hidden, before))
        return normalize(model, self.shared, "encoder.norm", hidden)

    def logits(self, states: Tensor) -> Tensor:
        return product(states * self.architecture.logit_scale, self.head)

    def divergence(self, states: Tensor, other: "FloatModel", others: Tensor) -> float:
        """The KL of another model's final states from these, summed over the tokens."""
        total = 0.0
        for one, rows in zip(states.split(_LOGIT_ROWS), others.split(_LOGIT_ROWS), strict=True):
            p, q = self.logits(one).log_softmax(-1), other.logits(rows).log_softmax(-1)
            total += float((p.exp() * (p - q)).sum())
        return total

    def embed(self, sequences: list[list[int]]) -> Tensor:
        tokens = torch.tensor([token for sequence in sequences for token in sequence])
        hidden = self.shared["embedding.weight"][tokens]
        if "positions" in self.shared:
            hidden += self.shared["positions"][positions_of(sequences)]
        return hidden

    def _heads(self, layer: Tensors, name: str, x: Tensor) -> list[Tensor]:
        """Queries, keys and values, each [1, heads, tokens, head_size]."""
        model = self.architecture
        heads = linear(layer, f"{name}.qkv", x).view(1, len(x), -1, model.head_size).transpose(1, 2)
        queries, keys, values = heads.split([model.heads, model.kv_heads, model.kv_heads], 1)
        queries = normalize(model, layer, f"{name}.query_norm", queries)
        return [queries, normalize(model, layer, f"{name}.key_norm", keys), values]

    def _self_attention(
        self,
        stack: str,
        layer: Tensors,
        hidden: Tensor,
        sequences: list[list[int]],
        index: int,
    ) -> Tensor:
        model, lengths = self.architecture, [len(sequence) for sequence in sequences]
        steps = torch.arange(max(lengths), device=self.device)
        distance = steps - steps[:, None]
        bias = torch.zeros(1, 1, *distance.shape, device=self.device)
        if model.positions == "relative":
            reach = model.max_distance
            bias = (
                bias
                + self.shared[f"{stack}.position_bias"][:, distance.clamp(-reach, reach) + reach]
            )
        if stack == "decoder":
            bias = bias.masked_fill(distance > 0, -torch.inf)
            if window := model.window(index):
                bias = bias.masked_fill(distance <= -window, -torch.inf)

        x = normalize(model, layer, "attention.norm", hidden)
        queries, keys, values = self._heads(layer, "attention", x)
        if model.rotates(index):
            table = torch.from_numpy(rotary_table(model, max(lengths)))[positions_of(sequences)]
            queries, keys = (_rotate(heads, table.to(self.device)) for heads in (queries, keys))
        mixed = self._attend(queries, keys, values, lengths, lengths, bias)
        return linear(layer, "attention.output", mixed)

    def _cross_attention(
        self, layer: Tensors, hidden: Tensor, memory: Tensor, samples: list[Sample]
    ) -> Tensor:
        x = normalize(self.architecture, layer, "cross_attention.norm", hidden)
        queries, _, _ = self._heads(layer, "cross_attention", x)
        _, keys, values = self._heads(layer, "cross_attention", memory)
        lengths = [len(s.inputs) for s in samples], [len(s.source) for s in samples]
        return linear(
            layer, "cross_attention.output", self._attend(queries, keys, values, *lengths)
        )

    def _attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        query_lengths: list[int],
        key_lengths: list[int],
        bias: Tensor | None = None,
    ) -> Tensor:
        split = (
            queries.split(query_lengths, 2),
            keys.split(key_lengths, 2),
            values.split(key_lengths, 2),
        )
        mixed = [
            functional.scaled_dot_product_attention(
                q,
                k,
                v,
                None if bias is None else bias[..., : q.shape[2], : k.shape[2]],
                scale=self.architecture.attention_scale,
                enable_gqa=True,
            )
            for q, k, v in zip(*split, strict=True)
        ]
        return torch.cat(mixed, 2)[0].transpose(0, 1).flatten(1)


def _rotate(heads: Tensor, table: Tensor) -> Tensor:
    cos, sin = table.chunk(2, -1)
    first, second, rest = heads.tensor_split([cos.shape[-1], table.shape[-1]], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)
