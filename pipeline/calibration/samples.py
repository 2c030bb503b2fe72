"""Cutting documents into the sequences that are traced and scored."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import cycle, islice
from typing import TypeVar

import numpy as np

from ...data.sources import Document, Message
from ...data.traces import Sample
from ...runtime.model.batch import Batch
from ...runtime.model.forward import Model
from ...runtime.text.chat_template import ChatTemplateError
from ...runtime.text.tokenizer import Tokenizer

T = TypeVar("T")

WINDOW = 512
SHARD_TOKENS = 4096  # go through all the layers together; the unit of memory and of resuming
SHORTEST_WINDOW = 16
LONGEST_OUTPUT = 96  # tokens of the model's own
_ANSWERS_AT_ONCE = 8  # which then share one reading of the weights
_PASSAGE, _LONGEST_CHAT = 4000, 100_000  # characters
_LONGEST_SOURCE = 192  # tokens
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


def take(samples: Iterator[Sample], wanted: int, size: Callable[[Sample], int]) -> list[Sample]:
    taken, total = [], 0
    while total < wanted and (sample := next(samples, None)):
        taken.append(sample)
        total += size(sample)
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


def windows(tokenizer: Tokenizer, encoded: Iterable[list[int]], window: int) -> Iterator[Sample]:
    """Documents end to end, in windows whose first half is the prompt."""
    opening = tokenizer.encode("")[:1]  # the beginning-of-text token, if the model uses one
    pending, stride = list[int](), window - len(opening)
    for tokens in encoded:
        pending += tokens
        while len(pending) > stride:
            yield Sample(opening + pending[: stride + 1], prompt=window // 2)
            del pending[:stride]
    if len(pending) > min(stride // 2, SHORTEST_WINDOW):
        yield Sample(opening + pending, prompt=len(opening + pending) // 2)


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

    def __init__(self, model: Model, tokenizer: Tokenizer, context: int) -> None:
        self.model, self.settings, self.context = model, tokenizer.settings, context
        self.caches = [model.new_cache() for _ in range(_ANSWERS_AT_ONCE)]

    def continue_(self, prompt: list[int], source: list[int]) -> list[int]:
        return self._continue_together(prompt, [source])[0]

    def answers(self, sources: Iterable[list[int]]) -> Iterator[Sample]:
        remaining = iter(sources)
        while some := list(islice(remaining, _ANSWERS_AT_ONCE)):
            outputs = self._continue_together([self.settings.start_token], some)
            samples = (
                Sample(tokens, 1, source) for tokens, source in zip(outputs, some, strict=True)
            )
            yield from (sample for sample in samples if sample.scored)

    def _continue_together(self, prompt: list[int], sources: list[list[int]]) -> list[list[int]]:
        longest, outputs = min(len(prompt) + LONGEST_OUTPUT, self.context + 1), {}
        for cache, source in zip(self.caches, sources, strict=False):
            self.model.start(cache, source)
            outputs[cache] = [*prompt, int(np.argmax(self.model.prefill(cache, prompt)))]
        while going := {
            cache: tokens[-1:]
            for cache, tokens in outputs.items()
            if tokens[-1] not in self.settings.end_tokens and len(tokens) < longest
        }:
            logits = self.model.forward(Batch.decode(going, dense=True))
            for cache, row in zip(going, logits, strict=True):
                outputs[cache].append(int(np.argmax(row)))
        return list(outputs.values())
