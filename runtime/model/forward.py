"""The forward pass, the same for every family and backend."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import numpy as np

from .backend import Activity, Backend, Batching, FeedForward, KVCache, Site
from .weights import LayerWeights, ModelWeights, Norm

# How to run the FFN of a decoder layer, given its index.
RunFeedForward = Callable[[int, FeedForward], None]
# Takes a sequence's place in the batch, a layer's index, and what that layer's FFN did for it.
Watch = Callable[[int, int, Activity], None]


def run_dense(index: int, ffn: FeedForward) -> None:
    ffn.dense()


def run_sparse(index: int, ffn: FeedForward) -> None:
    ffn.predict()
    ffn.sparse()


@dataclass
class State:
    """One sequence's KV caches, and how far they are filled."""

    caches: list[KVCache]
    source_caches: list[KVCache]  # the encoder's output, as each decoder layer reads it
    encoder_cache: KVCache  # shared by the encoder's layers
    length: int = 0
    source_length: int = 0


class _Layer:
    def __init__(self, site: Site, weights: LayerWeights, source_norm: Norm | None) -> None:
        self.new_cache, self.copy_cache = site.new_cache, site.copy_cache
        self.attention = site.attention(weights.attention)
        self.ffn = site.feed_forward(weights.ffn)
        self.parallel = weights.attention.deferred
        experts = weights.ffn.router and weights.ffn.router.experts
        self.routes_early = bool(experts and experts.early)
        self.routes_late = bool(experts and not experts.early)
        self.post_norms = [site.post_norm(norm) for norm in weights.post_norms or ()]
        if weights.cross_attention and source_norm:
            self.cross_attention = site.attention(weights.cross_attention)
            # Its keys and values come from the encoder's output, after the encoder's last norm.
            self.source = site.attention(replace(weights.cross_attention, norm=source_norm))


class Model:
    def __init__(self, weights: ModelWeights, backend: Backend) -> None:
        self.weights = weights
        self.backend, self._batching = backend, backend if isinstance(backend, Batching) else None
        self.encoder = [_Layer(backend.site(0), layer, None) for layer in weights.encoder]
        steps = count(1 if self.encoder else 0)
        self.decoder = [
            _Layer(backend.site(next(steps)), layer, weights.encoder_norm)
            for layer in weights.decoder
        ]
        self.head = backend.site(next(steps)).head(weights.decoder_norm, weights.head)

    def new_state(self) -> State:
        """On a GPU, only as many as the placement has slots."""
        return State(
            caches=[layer.new_cache() for layer in self.decoder],
            source_caches=[layer.new_cache() for layer in self.decoder if self.encoder],
            encoder_cache=self.encoder[0].new_cache() if self.encoder else None,
        )

    def begin(self, state: State, prompt: Sequence[int], source: Sequence[int] = ()) -> np.ndarray:
        """Start `state` afresh with a dense prompt. Returns the logits of what follows it."""
        state.length = 0
        if self.encoder:
            self._encode(state, source)
        return self.extend(state, prompt)

    def extend(self, state: State, prompt: Sequence[int]) -> np.ndarray:
        """Append more prompt, densely. Returns the logits of what follows it."""
        for first in range(0, len(prompt), self.backend.chunk):
            self._decode(state, prompt[first : first + self.backend.chunk], run_dense, prompt=True)
        return self.head.logits()

    def step(self, state: State, token: int, run_ffn: RunFeedForward = run_sparse) -> np.ndarray:
        """Append one token. Returns the logits of what follows it."""
        self._decode(state, [token], run_ffn)
        return self.head.logits()

    def step_batch(
        self,
        states: Sequence[State],
        tokens: Sequence[int],
        dense: bool = False,
        watch: Watch | None = None,
    ) -> np.ndarray:
        """Append one token to each state. Row i of the result is exactly what `step` gives."""

        def run_ffn(batch: range, index: int, ffn: FeedForward) -> None:
            (run_dense if dense else run_sparse)(index, ffn)
            if watch:
                for row, sequence in enumerate(batch):
                    watch(sequence, index, ffn.activity(row))

        size, logits = self._batching.batch if self._batching else 1, []
        for first in range(0, len(states), size):
            own = slice(first, first + size)
            run = partial(run_ffn, range(len(states))[own])
            logits.append(self._step_together(states[own], tokens[own], run))
        return np.concatenate(logits) if logits[1:] else logits[0]

    def _step_together(
        self, states: Sequence[State], tokens: Sequence[int], run_ffn: RunFeedForward
    ) -> np.ndarray:
        if len(states) == 1 or not (backend := self._batching):
            return self.step(states[0], tokens[0], run_ffn)[None]
        positions, sources = [s.length for s in states], [s.source_length for s in states]

        def joined(each: Iterable[list[KVCache]]) -> list[KVCache]:
            return [backend.join_caches(caches, sources) for caches in zip(*each, strict=True)]

        backend.load_batch(self._embed(tokens, positions), positions)
        caches = joined(s.caches for s in states), joined(s.source_caches for s in states)
        self._run_layers(State(*caches, None, source_length=max(sources)), run_ffn)
        for state in states:
            state.length += 1
        return self.head.logits()

    def copy_prefix(self, source: State, target: State, length: int) -> None:
        """Make `target` a copy of the first `length` positions of `source`."""
        for layer, one, other in zip(self.decoder, source.caches, target.caches, strict=True):
            layer.copy_cache(one, other, length)
        for layer, one, other in zip(
            self.decoder, source.source_caches, target.source_caches, strict=False
        ):
            layer.copy_cache(one, other, source.source_length)
        target.length, target.source_length = length, source.source_length

    def _decode(
        self, state: State, tokens: Sequence[int], run_ffn: RunFeedForward, prompt: bool = False
    ) -> None:
        positions = range(state.length, state.length + len(tokens))
        self.backend.load(self._embed(tokens, positions), state.length, prompt)
        self._run_layers(state, run_ffn)
        state.length += len(tokens)

    def _run_layers(self, state: State, run_ffn: RunFeedForward) -> None:
        for index, layer in enumerate(self.decoder):
            if layer.routes_early:
                layer.ffn.route()
            layer.attention.extend(state.caches[index])
            if self.encoder:
                layer.cross_attention.attend(state.source_caches[index], state.source_length)
            if layer.post_norms:
                layer.post_norms[0].apply()
            if layer.routes_late:
                layer.ffn.route()
            run_ffn(index, layer.ffn)
            if layer.parallel:
                layer.attention.finish()
            if layer.post_norms:
                layer.post_norms[1].apply()

    def _encode(self, state: State, source: Sequence[int]) -> None:
        hidden, cache = self._embed(source, range(len(source))), state.encoder_cache
        for layer in self.encoder:
            for _ in self._chunks(hidden):
                layer.attention.store(cache)
            for chunk in self._chunks(hidden):
                layer.attention.attend(cache, len(source))
                layer.ffn.dense()
                chunk[:] = self.backend.read()
        for _ in self._chunks(hidden):
            for layer, cache in zip(self.decoder, state.source_caches, strict=True):
                layer.source.store(cache)
        state.source_length = len(source)

    def _chunks(self, hidden: np.ndarray) -> Iterator[np.ndarray]:
        """Load each chunk of `hidden` into the backend in turn."""
        for start in range(0, len(hidden), self.backend.chunk):
            chunk = hidden[start : start + self.backend.chunk]
            self.backend.load(chunk, start)
            yield chunk

    def _embed(self, tokens: Sequence[int], positions: Sequence[int]) -> np.ndarray:
        hidden = self.weights.embedding.floats(np.asarray(tokens))
        if self.weights.positions is not None:
            hidden += self.weights.positions[list(positions)]
        return hidden
