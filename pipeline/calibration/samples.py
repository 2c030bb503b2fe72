"""Cutting documents into the sequences that are traced and scored."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import cycle, repeat
from typing import TypeVar

import numpy as np

from ...data.sources import Document, Message
from ...data.traces import Sample
from ...runtime.model.batch import BATCH, Batch
from ...runtime.model.cache import Cache
from ...runtime.model.forward import Model
from ...runtime.text.chat_template import ChatTemplateError
from ...runtime.text.tokenizer import Tokenizer

T = TypeVar("T")
Opening = tuple[list[int], list[int]]  # a prompt, and a source for any encoder
Encode = Callable[[list[list[int]]], list[np.ndarray]]

WINDOW = 512
SHARD_TOKENS = 4096  # go through all the layers together; the unit of memory and of resuming
SHORTEST_WINDOW = 16
LONGEST_OUTPUT = 96  # tokens of the model's own
_PASSAGE, _LONGEST_CHAT = 4000, 100_000  # characters
_LONGEST_SOURCE, _ENCODED_TOKENS = 192, 4096
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[\"A-Z])|\n")


def interleave(streams: Iterable[Iterable[T]]) -> Iterator[T]:
    """One from each in turn, until all have run out."""
    active = [iter(stream) for stream in streams]
    while active:
        for stream in list(active):
            try:
                yield next(stream)
            except StopIteration:
                active.remove(stream)


def take(items: Iterator[T], wanted: int, size: Callable[[T], int]) -> list[T]:
    taken, total = [], 0
    while total < wanted and (item := next(items, None)) is not None:
        taken.append(item)
        total += size(item)
    return taken


def in_shards(samples: Iterable[Sample]) -> Iterator[list[Sample]]:
    remaining = iter(samples)
    while shard := take(remaining, SHARD_TOKENS, lambda sample: len(sample.inputs)):
        yield shard


def passages(documents: Iterable[Document]) -> Iterator[Document]:
    """Long texts in pieces, so that none is tokenised whole or crowds out the others."""
    for document in documents:
        if isinstance(document, str):
            yield from (document[i : i + _PASSAGE] for i in range(0, len(document), _PASSAGE))
        else:
            yield _opening_of(document)


def _opening_of(chat: list[Message]) -> list[Message]:
    kept, room = [], _LONGEST_CHAT
    for message in chat:
        kept.append(message | {"content": message["content"][:room]})
        if (room := room - len(message["content"])) <= 0:
            break
    return kept


def text_of(document: Document) -> str:
    return document if isinstance(document, str) else "\n".join(m["content"] for m in document)


def encode_document(tokenizer: Tokenizer, document: Document) -> list[int]:
    if not isinstance(document, str):
        try:
            return tokenizer.encode_chat(document, add_generation_prompt=False)
        except ChatTemplateError:  # a strict template, but the words are still worth having
            document = text_of(document)
    ending = "" if document[-1:].isspace() or len(document) == _PASSAGE else "\n\n"
    return tokenizer.encode(document + ending, add_special_tokens=False)


def windows(
    tokenizer: Tokenizer, encoded: Iterable[list[int]], window: int, prompt: float = 0.5
) -> Iterator[Sample]:
    """Documents end to end, in windows of which that share is the prompt."""
    opening = tokenizer.encode("")[:1]  # the beginning-of-text token, if the model uses one
    pending, stride = list[int](), window - len(opening)
    for tokens in encoded:
        pending += tokens
        while len(pending) > stride:
            yield Sample(opening + pending[: stride + 1], int(prompt * window))
            del pending[:stride]
    if len(pending) > min(stride // 2, SHORTEST_WINDOW):
        yield Sample(opening + pending, int(prompt * len(opening + pending)))


def tasks(tokenizer: Tokenizer, documents: Iterable[Document], context: int) -> Iterator[list[int]]:
    """Inputs for an encoder: each task prefix in turn, on a sentence or on a few to summarise."""
    sentences = (
        sentence.strip()
        for document in documents
        for sentence in _SENTENCE_END.split(text_of(document))
        if len(sentence.strip()) >= 20 and not sentence.strip().startswith("=")  # no headings
    )
    recent: list[str] = []
    prefixes = cycle(sorted(tokenizer.settings.task_prefixes, key=_summarises) or [""])
    for prefix, sentence in zip(prefixes, sentences, strict=False):
        recent = [*recent[-3:], sentence]
        tokens = tokenizer.encode(prefix + (" ".join(recent) if _summarises(prefix) else sentence))
        limit = min(_LONGEST_SOURCE, context)
        yield tokens if len(tokens) <= limit else tokens[: limit - 1] + tokens[-1:]


def _summarises(prefix: str) -> bool:
    return prefix.startswith("summar")


class Author:
    """Writes the dense model's own greedy outputs."""

    def __init__(
        self, model: Model, tokenizer: Tokenizer, context: int, encode: Encode | None = None
    ) -> None:
        """`encode` stands in for the model's encoder, and is given many sources at once."""
        self.model, self.settings, self.context = model, tokenizer.settings, context
        self.caches, self.encode = [model.new_cache() for _ in range(BATCH)], encode

    def continue_(self, prompt: list[int], source: list[int]) -> list[int]:
        return next(self.continuations([(prompt, source)])).tokens

    def answers(self, sources: Iterable[list[int]]) -> Iterator[Sample]:
        found = self.continuations(([self.settings.start_token], source) for source in sources)
        return (sample for sample in found if sample.scored)

    def continuations(self, openings: Iterable[Opening]) -> Iterator[Sample]:
        """Of each prompt and source, in order. A batch of them shares each reading of the weights,
        and one that ends makes way for the next."""
        remaining, waiting, going = (
            self._encoded(iter(openings)),
            deque[Sample](),
            dict[Cache, Sample](),
        )
        while True:
            free = [cache for cache in self.caches if cache not in going]
            for cache, ((prompt, source), encoded) in zip(free, remaining, strict=False):
                self.model.start(cache, source, encoded)
                if prompt[:-1]:
                    self.model.forward(Batch.prefill(cache, prompt[:-1], logits=False))
                going[cache] = Sample(list(prompt), len(prompt), source)
                waiting.append(going[cache])
            if not going:
                return
            last = {cache: sample.tokens[-1:] for cache, sample in going.items()}
            logits = self.model.forward(Batch.decode(last, dense=True))
            for sample, row in zip(going.values(), logits, strict=True):
                sample.tokens.append(int(np.argmax(row)))
            going = {cache: sample for cache, sample in going.items() if not self._ended(sample)}
            while waiting and self._ended(waiting[0]):
                yield waiting.popleft()

    def _encoded(self, openings: Iterator[Opening]) -> Iterator[tuple[Opening, np.ndarray | None]]:
        if not self.encode:
            yield from zip(openings, repeat(None))
            return
        while some := take(openings, _ENCODED_TOKENS, lambda opening: len(opening[1])):
            yield from zip(some, self.encode([source for _, source in some]), strict=True)

    def _ended(self, sample: Sample) -> bool:
        longest = min(sample.prompt + LONGEST_OUTPUT, self.context + 1)
        return sample.tokens[-1] in self.settings.end_tokens or len(sample.tokens) >= longest
