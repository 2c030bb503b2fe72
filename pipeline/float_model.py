"""The float forward pass in torch, with one layer in memory at a time."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from ..data.traces import Sample
from ..predictors.ffn import FeedForward, Inputs, linear, normalize
from ..predictors.products import product, rough
from ..predictors.streamed import AnyMatrix, look_up
from ..runtime.model.spec import EMBEDDING, HEAD, SHARED, ModelSpec
from ..runtime.system.errors import HotcoldError, first_line
from .sources.checkpoint import Checkpoint, Tensors
from .torch_blocks.attention import positions_in
from .torch_blocks.layer import Layer

_LARGE = 1e9  # parameters
_MOST_ENCODED = 2**28  # bytes
LOGIT_ROWS, _COMPARED_ROWS = 512, 8  # a streamed head is read again for each lot of logits

# Takes an FFN's index in `spec.ffns`, that FFN and what it is given; returns its output.
RunFeedForward = Callable[[int, FeedForward, Inputs], Tensor]
# Takes a decoder layer's index and its output.
AfterLayer = Callable[[int, Tensor], None]
# Takes a decoder's part, its tensors, the name of a projection in its attention, and the input.
Project = Callable[[str, Tensors, str, Tensor], Tensor]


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


def rough_products(spec: ModelSpec) -> AbstractContextManager[None]:
    """Where float precision is not needed. Only a large model can spare all that bfloat16 loses."""
    return rough(bfloat16=spec.parameters >= _LARGE)


def dense_output(ffn: FeedForward, inputs: Inputs) -> Tensor:
    return torch.cat([ffn.output(x, routing) for x, routing in ffn.chunks(inputs)])


def _run_dense(index: int, ffn: FeedForward, inputs: Inputs) -> Tensor:
    return dense_output(ffn, inputs)


def project_exactly(part: str, layer: Tensors, name: str, x: Tensor) -> Tensor:
    return linear(layer, name, x)


def positions_of(sequences: list[list[int]]) -> Tensor:
    return positions_in([len(sequence) for sequence in sequences])


def scored_rows(samples: list[Sample]) -> Tensor:
    return torch.cat([torch.arange(len(sample.inputs)) >= sample.prompt for sample in samples])


def divergences(
    logits: Callable[[Tensor], Tensor],
    states: Tensor,
    other_logits: Callable[[Tensor], Tensor],
    others: Tensor,
) -> Tensor:
    """For each token, the KL of the other's prediction from the first's."""
    lots = zip(states.split(LOGIT_ROWS), others.split(LOGIT_ROWS), strict=True)
    return torch.cat([row_divergences(other_logits(other), logits(one)) for one, other in lots])


def row_divergences(others: Tensor, logits: Tensor) -> Tensor:
    found = logits.new_empty(len(logits))
    for first in range(0, len(found), _COMPARED_ROWS):
        rows = slice(first, first + _COMPARED_ROWS)
        p, q = logits[rows].log_softmax(-1), others[rows].log_softmax(-1)
        found[rows] = (p.exp() * (p - q)).sum(1)
    return found


class FloatModel:
    """Sequences lie end to end in one [tokens, hidden] tensor, so nothing is padded."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.checkpoint, self.device = checkpoint, device
        self.spec = checkpoint.spec
        self._encoded: dict[tuple[int, ...], Tensor] = {}

    def load(self, part: str) -> Tensors:
        return {name: tensor.to(self.device) for name, tensor in self.checkpoint.load(part).items()}

    @cached_property
    def shared(self) -> Tensors:
        return self.load(SHARED)

    @cached_property
    def head(self) -> AnyMatrix:
        return self.shared[EMBEDDING if self.spec.tied_head else HEAD]

    def final_states(
        self,
        samples: list[Sample],
        run_ffn: RunFeedForward = _run_dense,
        after_layer: AfterLayer = lambda *_: None,
        memory: Tensor | None = None,
        project: Project = project_exactly,
    ) -> Tensor:
        """What the head reads, for every input. `memory` is `encode`'s result, if it is at hand."""
        memory = self.encode(samples) if memory is None else memory
        hidden = self.embed([sample.inputs for sample in samples])
        for index, part in enumerate(self.spec.decoder_parts):
            hidden = self.run_layer(
                index, self.load(part), hidden, samples, memory, run_ffn, project
            )
            after_layer(index, hidden)
        return self.normalize_output(hidden)

    def run_layer(
        self,
        index: int,
        layer: Tensors,
        hidden: Tensor,
        samples: list[Sample],
        memory: Tensor | None,
        run_ffn: RunFeedForward = _run_dense,
        project: Project = project_exactly,
    ) -> Tensor:
        """The decoder's layer of that index, whose tensors are `layer`."""
        ffn_index = sum(bool(earlier.ffn) for earlier in self.spec.decoder[:index])
        inputs, run = [sample.inputs for sample in samples], partial(run_ffn, ffn_index)
        encoded = None if memory is None else (memory, [len(sample.source) for sample in samples])
        return self._run_blocks(f"decoder.{index}", layer, hidden, inputs, run, encoded, project)

    def normalize_output(self, hidden: Tensor) -> Tensor:
        hidden = hidden[:, : self.spec.hidden]  # without any keys and values that were lent
        if not hidden.isfinite().all():
            raise HotcoldError(
                "The model's activations are not finite. Check that the checkpoint is not damaged."
            )
        return normalize(self.spec.final_norm, self.shared, "decoder.norm", hidden)

    def encode(self, samples: list[Sample]) -> Tensor | None:
        if not self.spec.has_encoder:
            return None
        sources = [sample.source for sample in samples]
        if all(tuple(source) in self._encoded for source in sources):
            hidden = torch.cat([self._encoded[tuple(source)] for source in sources]).to(self.device)
        else:
            hidden = self._run_encoder(sources)
        return normalize(self.spec.final_norm, self.shared, "encoder.norm", hidden)

    def encode_ahead(self, sources: list[list[int]]) -> list[np.ndarray]:
        """Each one's states before the last norm. While they are few, `encode` will reuse them."""
        found = self._run_encoder(sources).cpu().split(list(map(len, sources)))
        if sum(each.nbytes for each in self._encoded.values()) < _MOST_ENCODED:
            self._encoded |= zip(map(tuple, sources), found, strict=True)
        return [each.numpy() for each in found]

    def _run_encoder(self, sources: list[list[int]]) -> Tensor:
        hidden = self.embed(sources)
        for part in self.spec.encoder_parts:
            hidden = self._run_blocks(part, self.load(part), hidden, sources, dense_output)
        return hidden

    def logits(self, states: Tensor) -> Tensor:
        return self.capped(product(states * self.spec.logit_scale, self.head))

    def capped(self, logits: Tensor) -> Tensor:
        cap = self.spec.logit_cap
        return cap * (logits / cap).tanh() if cap else logits

    def divergence(self, states: Tensor, other: "FloatModel", others: Tensor) -> float:
        """The KL of another model's final states from these, summed over the tokens."""
        return float(divergences(self.logits, states, other.logits, others).sum())

    def embed(self, sequences: list[list[int]]) -> Tensor:
        tokens = [token for sequence in sequences for token in sequence]
        hidden = look_up(self.shared[EMBEDDING], tokens) * self.spec.embedding_scale
        if self.spec.learned_positions:
            hidden += self.shared["positions"][positions_of(sequences)]
        return hidden

    def _run_blocks(
        self,
        part: str,
        layer: Tensors,
        hidden: Tensor,
        sequences: list[list[int]],
        run_ffn: Callable[[FeedForward, Inputs], Tensor],
        encoded: tuple[Tensor, list[int]] | None = None,
        project: Project = project_exactly,
    ) -> Tensor:
        """`encoded` is the encoder's output, and the length of each sequence in it."""
        bias = self.shared.get(f"{part.partition('.')[0]}.position_bias")
        given = sequences, encoded, self.embed, run_ffn, partial(project, part)
        return Layer(self.spec, part, layer, bias, *given).run(hidden)
