"""The forward pass, the same for every family and backend."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from .backend import Activity, Backend, FeedForward, KVCache, Site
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
        self.post_norms = [site.post_norm(norm) for norm in weights.post_norms or ()]
        if weights.cross_attention and source_norm:
            self.cross_attention = site.attention(weights.cross_attention)
            # Its keys and values come from the encoder's output, after the encoder's last norm.
            self.source = site.attention(replace(weights.cross_attention, norm=source_norm))


class Model:
    def __init__(self, weights: ModelWeights, backend: Backend) -> None:
        self.weights = weights
        self.backend = backend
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
            self._decode(state, prompt[first : first + self.backend.chunk], run_dense)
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
        logits = []
        for sequence, (state, token) in enumerate(zip(states, tokens, strict=True)):

            def run_ffn(index: int, ffn: FeedForward, sequence: int = sequence) -> None:
                (run_dense if dense else run_sparse)(index, ffn)
                if watch:
                    watch(sequence, index, ffn.activity())

            logits.append(self.step(state, token, run_ffn))
        return np.stack(logits)

    def copy_prefix(self, source: State, target: State, length: int) -> None:
        """Make `target` a copy of the first `length` positions of `source`."""
        for layer, one, other in zip(self.decoder, source.caches, target.caches, strict=True):
            layer.copy_cache(one, other, length)
        for layer, one, other in zip(
            self.decoder, source.source_caches, target.source_caches, strict=False
        ):
            layer.copy_cache(one, other, source.source_length)
        target.length, target.source_length = length, source.source_length

    def _decode(self, state: State, tokens: Sequence[int], run_ffn: RunFeedForward) -> None:
        self.backend.load(self._embed(tokens, state.length), state.length)
        for index, layer in enumerate(self.decoder):
            layer.attention.extend(state.caches[index])
            if self.encoder:
                layer.cross_attention.attend(state.source_caches[index], state.source_length)
            if layer.post_norms:
                layer.post_norms[0].apply()
            run_ffn(index, layer.ffn)
            if layer.parallel:
                layer.attention.finish()
            if layer.post_norms:
                layer.post_norms[1].apply()
        state.length += len(tokens)

    def _encode(self, state: State, source: Sequence[int]) -> None:
        hidden, cache = self._embed(source, 0), state.encoder_cache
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

    def _embed(self, tokens: Sequence[int], start: int) -> np.ndarray:
        hidden = self.weights.embedding.floats(np.asarray(tokens))
        if self.weights.positions is not None:
            hidden += self.weights.positions[start : start + len(tokens)]
        return hidden
