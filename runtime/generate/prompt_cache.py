"""Prefixes of prompts that outlive their slots.

A prefix is stored as its cache's spans, each named by a hash of all the tokens up to its end. So
prompts share what they have in common, and a longer one adds only what is new. Keeping and loading
are generators of the bytes moved, so that other streams can take their steps in between.
"""

import hashlib
from collections.abc import Callable, Collection, Generator, Iterator
from dataclasses import dataclass

import numpy as np

from ..model.cache import Arrays, Cache, Span
from .tiers import Key, Tier

# Tokens in a span. A window's ring must still hold the whole page in which the window begins.
PAGE = 128


@dataclass(frozen=True)
class PromptCache:
    tiers: list[Tier]  # the fastest first
    identity: bytes  # of all but the tokens that a cache's values depend on
    check: Callable[[], None]  # raises if what has been computed cannot be trusted


class Prefixes:
    """Of one prompt, between the tiers and the cache in which that prompt is computed."""

    def __init__(self, store: PromptCache, prompt: list[int], cache: Cache) -> None:
        self._tiers, self._check, self._cache = store.tiers, store.check, cache
        self._tokens = np.array(prompt, "<u4")
        self._digests = [store.identity]  # of all before each page
        for start in range(0, len(prompt) - PAGE + 1, PAGE):
            page = self._tokens[start : start + PAGE].tobytes()
            self._digests.append(hashlib.sha256(self._digests[-1] + page).digest())
        self._keys: dict[Span, Key] = {}
        self._failed: set[Key] = set()

    def longest(self) -> int:
        """That can be loaded. The last token is left, since it is needed for its logits."""
        held = self._held()
        lengths = {key.length for key in held if 0 < key.length < len(self._tokens)}
        for length in sorted(lengths, reverse=True):
            if all(self._key(span) in held for span in reversed(self._spans(length))):
                return length
        return 0

    def seen(self) -> int:
        """How far some stored prompt is the same, in whole pages. That may not be loadable."""
        held, starts = self._held(), range(0, len(self._tokens) - PAGE + 1, PAGE)
        pages = (Span(0, start, start + PAGE) for start in starts)
        return max((page.stop for page in pages if self._key(page) in held), default=0)

    def load(self, length: int, in_place: int) -> Generator[int, None, bool]:
        """Whether it could. The cache was last given `in_place` of this prompt's tokens."""
        spans = self._spans(length)
        self._cache.truncate(0)
        self._touch(spans)
        for span in spans:
            if span.window == 0 and span.stop <= in_place:
                continue
            if (arrays := self._get(self._key(span))) is None:
                return False
            self._cache.write(span, arrays)
            yield self._cache.span_bytes(span)
        self._cache.resume(spans)
        return True

    def keep(self, length: int) -> Iterator[int]:
        """In each tier that has room for the whole of it, if the cache still holds that prefix."""
        spans = self._spans(length)
        self._touch(spans)
        if not self._cache.holds(spans):
            return
        self._check()
        size, keys = sum(map(self._cache.span_bytes, spans)), set(map(self._key, spans))
        tiers = [tier for tier in self._tiers if size <= tier.limit]
        lasting = tiers[-1].contents() if tiers else ()  # faster tiers need no copy of these
        for span in spans:
            if tiers and (key := self._key(span)) not in lasting:
                arrays = self._cache.read(span)
                tiers = [tier for tier in tiers if tier.put(key, arrays, keys)]
                yield self._cache.span_bytes(span)
        self._touch(spans)

    def _spans(self, length: int) -> list[Span]:
        return self._cache.spans(length, PAGE)

    def _key(self, span: Span) -> Key:
        if span not in self._keys:
            pages = span.stop // PAGE
            rest = self._tokens[pages * PAGE : span.stop].tobytes()
            kind = f"{span.window} {span.start} {span.stop} ".encode()
            digest = hashlib.sha256(kind + self._digests[pages] + rest).hexdigest()
            self._keys[span] = Key(span.stop, digest[:32])
        return self._keys[span]

    def _held(self) -> Collection[Key]:
        return {key for tier in self._tiers for key in tier.contents()} - self._failed

    def _get(self, key: Key) -> Arrays | None:
        for tier in self._tiers:
            if (arrays := tier.get(key)) is not None:
                return arrays
        self._failed.add(key)
        return None

    def _touch(self, spans: list[Span]) -> None:
        for tier in self._tiers:
            tier.touch([self._key(span) for span in spans])
