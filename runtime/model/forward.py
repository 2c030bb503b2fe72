"""The forward pass, the same for every family and backend: a list of operations on a batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from .backend import Activity, Attention, Backend, Device, FeedForward, Mixer, Rows
from .batch import Batch
from .cache import Cache
from .composing import Steps, around, mixer_steps, token_input_steps
from .head import Logits
from .weights import (
    AttentionWeights,
    FeedForwardWeights,
    MixerWeights,
    ModelWeights,
    TokenInputWeights,
)


@dataclass(frozen=True)
class Operation:
    # A mixer counts as attention.
    kind: Literal["attention", "router", "predictor", "ffn", "other", "head"]
    run: Callable[[Batch], object]
    read: Callable[[Batch], int] = lambda _: 0  # the bytes that it has just read, for one token
    ffn: FeedForward | None = None  # if it is one of an FFN's three
    index: int = 0  # of that FFN


# Runs an operation in the pass's place, to time it or to look at what it did.
Intercept = Callable[[Operation, Batch], None]


@dataclass(slots=True)
class Outcome:
    """Of one decoded row. It can be asked until the next row's is taken."""

    _backend: Backend
    _logits: np.ndarray
    _refine: Callable[[int], None]
    _row: int

    def logits(self) -> np.ndarray:
        """Only now is its ranking used, which may depend on what the rows before it led to."""
        self._refine(self._row)
        return self._logits[self._row]

    def hidden(self) -> np.ndarray:
        """The last layer's output, before the final norm."""
        return self._backend.read()[self._row]


def watching(note: Callable[[Cache, int, Activity], None]) -> Intercept:
    """Gives `note` each decoded token's cache, each FFN's index, and what that did for it."""

    def intercept(operation: Operation, batch: Batch) -> None:
        operation.run(batch)
        if operation.ffn and operation.kind == "ffn" and batch.mode != "prefill":
            for row, cache in enumerate(batch.caches):
                note(cache, operation.index, operation.ffn.activity(batch, row))

    return intercept


class Model:
    def __init__(self, weights: ModelWeights, backend: Backend) -> None:
        self.spec, self.weights, self.backend = weights.spec, weights, backend
        self._stateful: list[tuple[AttentionWeights | MixerWeights, Attention | Mixer]] = []
        self._encoder = _Encoder(weights, backend) if weights.encoder else None
        first, self._ffn_count = bool(weights.encoder), 0
        self._operations = [
            operation
            for index in range(len(weights.decoder))
            for operation in self._layer(backend.device(first + index), index)
        ]
        self._head = Logits(weights, backend.device(first + len(weights.decoder)))

    def new_cache(self) -> Cache:
        """On a GPU, only as many as the placement has slots."""
        blocks = {own.name: (own.spec, block.new_state()) for own, block in self._stateful}
        return Cache(dict(blocks), self.backend.context)

    def forward(self, batch: Batch, intercept: Intercept | None = None) -> np.ndarray:
        """Append the batch's tokens to their caches. Returns a row for each wanted logits."""
        logits: list[np.ndarray] = []

        def run_head(piece: Batch) -> None:
            logits.append(self._head.compute(piece))

        for piece in self.backend.split(batch):
            self._run_layers(piece, intercept)
            if piece.logits and intercept:
                intercept(Operation("head", run_head, self._head.bytes_read), piece)
            elif piece.logits:
                run_head(piece)
        if len(logits) == 1:
            return logits[0]
        return np.concatenate([np.empty((0, self.spec.vocabulary), np.float32), *logits])

    def outcomes(self, batch: Batch, intercept: Intercept | None = None) -> Iterator[Outcome]:
        """`forward` for decoding, with a row at a time to look at. All of them must be taken."""
        for piece in self.backend.split(batch):
            self._run_layers(piece, intercept)
            logits, refine = self._head.begin(piece)
            yield from (Outcome(self.backend, logits, refine, row) for row in range(len(piece)))

    def start(
        self, cache: Cache, source: Sequence[int] = (), encoded: np.ndarray | None = None
    ) -> None:
        """Empty the cache, and give it the encoder's reading of `source` if there is an encoder.

        `encoded` is that reading, before its last norm, if it is at hand.
        """
        cache.set_source(len(source) if self._encoder else 0)
        if self._encoder:
            if len(source) > cache.context:
                raise IndexError(f"positions up to {len(source)} are outside the cache")
            encoded = self._encoder.run(source) if encoded is None else encoded
            self._encoder.store(cache, source, encoded)

    def prefill(self, cache: Cache, tokens: Sequence[int]) -> np.ndarray:
        """The logits of what follows."""
        return self.forward(Batch.prefill(cache, tokens))[0]

    def decode(
        self, cache: Cache, token: int, dense: bool = False, intercept: Intercept | None = None
    ) -> np.ndarray:
        """The logits of what follows."""
        return self.forward(Batch.decode({cache: [token]}, dense), intercept)[0]

    def _run_layers(self, piece: Batch, intercept: Intercept | None) -> None:
        for cache, position in zip(piece.caches, piece.positions, strict=True):
            cache.grow_to(position + 1)
        self.backend.load(piece, self._embed(piece))
        for operation in self._operations:
            if intercept:
                intercept(operation, piece)
            else:
                operation.run(piece)

    def _embed(self, batch: Batch) -> np.ndarray:
        return self.weights.embed(batch.tokens, batch.positions)

    def _layer(self, device: Device, index: int) -> list[Operation]:
        first, operations, last = list[Operation](), list[Operation](), list[Operation]()
        hidden = Rows("hidden", self.spec.hidden)
        for weights in self.weights.decoder[index]:
            match weights:
                case MixerWeights():
                    self._stateful.append((weights, mixer := device.mixer(weights)))
                    operations += _composed("attention", mixer_steps(device, weights, mixer))
                    continue
                case TokenInputWeights():
                    steps = token_input_steps(device, weights, self._embed)
                    operations += _composed("other", steps)
                    continue
                case AttentionWeights():
                    routing, own = list[Operation](), self._attention(device, weights)
                    last += own[1:]
                    del own[1:]
                case FeedForwardWeights():
                    routing, own = self._feed_forward(device, weights)
                    if weights.router and weights.router.experts.early:
                        first, routing = routing, []
            opening, entering, leaving = (_composed("other", s) for s in around(device, weights))
            operations += opening + routing + entering + own + leaving
            if norm := weights.post_norm:
                operations.append(Operation("other", device.normalize(norm, hidden, hidden)))
        if (scale := self.weights.layer_scales.get(index)) is not None:
            last.append(Operation("other", device.scale(hidden, scale)))
        return first + operations + last

    def _attention(self, device: Device, weights: AttentionWeights) -> list[Operation]:
        attention = device.attention(weights)
        if weights.spec.lender is None:
            self._stateful.append((weights, attention))
        if self._encoder and not weights.spec.causal:
            self._encoder.add_reader(device, weights)
        own = _attention_operations(weights, attention)
        if not (weights.coarse and device.takes_shortcuts):
            return own
        coarse = _attention_operations(weights.coarse, device.attention(weights.coarse))
        return list(map(_by_mode, own, coarse))

    def _feed_forward(
        self, device: Device, weights: FeedForwardWeights
    ) -> tuple[list[Operation], list[Operation]]:
        """Any routing, and the rest."""
        ffn, index, routing, rest = device.feed_forward(weights), self._ffn_count, [], []
        self._ffn_count += 1
        if weights.router:
            read = partial(_router_bytes, weights)
            routing.append(Operation("router", ffn.route, read, ffn, index))
        if weights.predictor:
            read = partial(_predictor_bytes, weights)
            rest.append(Operation("predictor", ffn.predict, read, ffn, index))
        rest.append(Operation("ffn", ffn.compute, partial(_ffn_bytes, weights, ffn), ffn, index))
        if weights.router and weights.router.expert_biases is not None:
            rest.append(Operation("other", ffn.add_biases))
        return routing, rest


def _composed(kind: Literal["attention", "other"], steps: Steps) -> list[Operation]:
    return [Operation(kind, steps, lambda _: steps.bytes)] if steps.runs else []


def _attention_operations(weights: AttentionWeights, attention: Attention) -> list[Operation]:
    """A deferred block has a second, which ends its layer."""

    def read(batch: Batch) -> int:
        positions = weights.spec.held(batch.positions[0] + 1, batch.caches[0].source_length)
        return weights.bytes_read(positions)

    finish = [Operation("attention", attention.finish)] if weights.deferred else []
    return [Operation("attention", attention.attend, read), *finish]


def _by_mode(usual: Operation, sparse: Operation) -> Operation:
    def chosen(batch: Batch) -> Operation:
        return sparse if batch.mode == "sparse" else usual

    return replace(usual, run=lambda b: chosen(b).run(b), read=lambda b: chosen(b).read(b))


def _router_bytes(weights: FeedForwardWeights, batch: Batch) -> int:
    return weights.router_bytes


def _predictor_bytes(weights: FeedForwardWeights, batch: Batch) -> int:
    return weights.predictor_bytes * (batch.mode == "sparse")


def _ffn_bytes(weights: FeedForwardWeights, ffn: FeedForward, batch: Batch) -> int:
    done = ffn.activity(batch, 0)
    read = done.selected, done.kept, done.summed(weights) if batch.mode == "sparse" else done.kept
    return weights.bytes_read(*(int(np.count_nonzero(rows)) for rows in read))


class _Encoder:
    """Goes a layer at a time, since every token attends to all the others."""

    def __init__(self, weights: ModelWeights, backend: Backend) -> None:
        self.weights, self.backend, device = weights, backend, backend.device(0)
        self.layers: list[tuple[Attention, FeedForward]] = []
        self.readers: list[Attention] = []
        self.scratch = Cache({}, backend.context)
        for attention, ffn in weights.encoder:
            assert isinstance(attention, AttentionWeights) and isinstance(ffn, FeedForwardWeights)
            self.layers.append((device.attention(attention), device.feed_forward(ffn)))
        state = self.layers[0][0].new_state()  # one serves each layer in turn
        self.scratch.states = {f"{part}/attention": state for part in weights.spec.encoder_parts}

    def add_reader(self, device: Device, cross_attention: AttentionWeights) -> None:
        """Its keys and values come from the encoder's output, after the encoder's last norm."""
        weights = replace(cross_attention, norm=self.weights.encoder_norm)
        self.readers.append(device.attention(weights))

    def run(self, source: Sequence[int]) -> np.ndarray:
        hidden = self.weights.embed(source, range(len(source)))
        self.scratch.set_source(len(source))
        pieces = self._pieces(self.scratch, source, hidden)
        for attention, ffn in self.layers:
            for piece, rows in pieces:
                self.backend.load(piece, rows)
                attention.store(piece)
            for piece, rows in pieces:
                self.backend.load(piece, rows)
                attention.attend(piece)
                ffn.compute(piece)
                rows[:] = self.backend.read()
        return hidden

    def store(self, cache: Cache, source: Sequence[int], hidden: np.ndarray) -> None:
        for piece, rows in self._pieces(cache, source, hidden):
            self.backend.load(piece, rows)
            for reader in self.readers:
                reader.store(piece)

    def _pieces(
        self, cache: Cache, source: Sequence[int], hidden: np.ndarray
    ) -> list[tuple[Batch, np.ndarray]]:
        pieces = self.backend.split(Batch.prefill(cache, source))
        return [(piece, hidden[piece.positions[0] :][: len(piece)]) for piece in pieces]
