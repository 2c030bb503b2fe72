"""Choosing the calibration samples: to fit on, to tune thresholds on, and to test on."""

import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice

from ...data.builtin import builtin_documents, builtin_prompts
from ...data.sources import Document, Source, read_source
from ...data.traces import Sample
from ...runtime.model.spec import ModelSpec
from ...runtime.system.errors import HotcoldError
from ...runtime.system.progress import notify, progress, track
from ...runtime.text.tokenizer import Tokenizer
from ..estimates import FEWEST_TOKENS, TUNING_PROMPT, held_out_tokens, writes_replies
from .samples import (
    LONGEST_OUTPUT,
    SHORTEST_WINDOW,
    WINDOW,
    Author,
    T,
    encode_document,
    interleave,
    passages,
    take,
    tasks,
    text_of,
    windows,
)

_CHARACTERS_PER_TOKEN = 100  # how much more text is read than used, to draw a varied sample
_POOL = 2_000_000  # characters of a source that are always read. The test set is from those.
_TEXT_PER_TEST = 5  # of short text, the test set takes a fifth
_FEWEST_WINDOWS = {"test": 6, "tune": 4, "fit": 8}  # so short text gets short ones

Drawn = list[list[Document]]  # for each source


def read_documents(sources: Sequence[Source], tokens: int, quiet: bool = False) -> Drawn:
    """The start of each source. With no source, the built-in text."""
    streams = [read_source(source, quiet) for source in sources] or [iter(builtin_documents())]
    return [_first(passages(own), max(_POOL, _CHARACTERS_PER_TOKEN * tokens)) for own in streams]


def draw_documents(sources: Sequence[Source], tokens: int, quiet: bool = False) -> Drawn:
    return list(map(shuffled, read_documents(sources, tokens, quiet)))


def shuffled(items: list[T]) -> list[T]:
    random.Random(0).shuffle(items := list(items))
    return items


def _first(documents: Iterable[Document], characters: int) -> list[Document]:
    chosen = []
    for document in documents:
        chosen.append(document)
        if (characters := characters - len(text_of(document))) < 0:
            break
    return chosen


def make_splits(
    spec: ModelSpec,
    tokenizer: Tokenizer,
    read: Drawn,
    builtin: bool,
    tokens: int,
    author: Callable[[], Author],
) -> dict[str, list[Sample]]:
    """`tokens` to fit on, and two sets that are held out. Short text shrinks all three.

    The test set is taken first, and is the same whatever `tokens` is.
    """
    drawn = []
    for documents in read:
        pool = _first(documents, _POOL)
        drawn.append(shuffled(pool) + shuffled(documents[len(pool) :]))
    wanted = held_out_tokens(spec, tokens) | {"fit": tokens}
    if spec.has_encoder:
        splits = _answers(spec, tokenizer, drawn, wanted, author())
    else:
        own = builtin and writes_replies(spec)
        replies = _own_replies(tokenizer, author(), tokens) if own else []
        splits = _windows(spec, tokenizer, drawn, wanted, replies)
    if (fitted := sum(map(_size, splits["fit"]))) < FEWEST_TOKENS // 2:
        raise HotcoldError(
            f"The calibration text gives only {sum(map(_size, chain(*splits.values())))} tokens. "
            "Give some pages of text at least, or leave out --data to use the built-in text."
        )
    if fitted < 0.7 * tokens:
        notify(f"The text gives {fitted:,} of the {tokens:,} tokens wanted. More would fit better.")
    return splits


def _windows(
    spec: ModelSpec,
    tokenizer: Tokenizer,
    drawn: Drawn,
    wanted: dict[str, int],
    replies: list[list[int]],
) -> dict[str, list[Sample]]:
    """The `replies` are mixed into the text to fit on."""
    enough = _TEXT_PER_TEST * wanted["test"] + wanted["tune"] + wanted["fit"] + WINDOW
    texts = [
        deque(take(map(partial(encode_document, tokenizer), own), enough, len)) for own in drawn
    ]

    def cut(split: str, share: float, longest: int = WINDOW, prompt: float = 0.5) -> list[Sample]:
        """From no more than that share of what is left of each source."""
        limits = [int(share * sum(map(len, text))) for text in texts]
        tokens = max(1, min(wanted[split], sum(limits)))
        fewest = _FEWEST_WINDOWS[split]
        window = min(longest, spec.max_context, max(SHORTEST_WINDOW, tokens // fewest))
        found = (windows(tokenizer, own, window, prompt) for own in map(_draining, texts, limits))
        return take(interleave(found), tokens, _size)

    splits = {"test": cut("test", 1 / _TEXT_PER_TEST)}
    share = wanted["tune"] / (wanted["tune"] + wanted["fit"])
    splits["tune"] = cut("tune", share, WINDOW // 2, TUNING_PROMPT)
    if replies:
        texts[0] = deque(shuffled(take(iter(texts[0]), wanted["fit"] + WINDOW, len) + replies))
    return splits | {"fit": cut("fit", 1)}


def _draining(documents: deque[list[int]], limit: int) -> Iterator[list[int]]:
    """A few tokens at a time, so that what is not used stays in `documents`."""
    limit = max(limit, 2 * SHORTEST_WINDOW)
    while documents and limit > 0:
        first = documents.popleft()
        if first[SHORTEST_WINDOW:]:
            documents.appendleft(first[SHORTEST_WINDOW:])
        limit -= len(first[:SHORTEST_WINDOW])
        yield first[:SHORTEST_WINDOW]


def _answers(
    spec: ModelSpec, tokenizer: Tokenizer, drawn: Drawn, wanted: dict[str, int], author: Author
) -> dict[str, list[Sample]]:
    sources = interleave(tasks(tokenizer, documents, spec.max_context) for documents in drawn)
    first = list(islice(sources, wanted["test"]))  # enough to tell whether the text is short
    answers, total = author.answers(chain(first, sources)), wanted["tune"] + wanted["fit"]
    with progress("Writing the model's outputs", wanted["test"] + total) as advance:

        def size(sample: Sample) -> int:
            advance(_size(sample))
            return _size(sample)

        test = take(islice(answers, max(1, len(first) // _TEXT_PER_TEST)), wanted["test"], size)
        rest = take(answers, total + LONGEST_OUTPUT, size)
    share, remaining = min(1, sum(map(_size, rest)) / total), iter(rest)
    return {"test": test} | {
        split: take(remaining, max(1, int(share * wanted[split])), _size)
        for split in ("tune", "fit")
    }


def _size(sample: Sample) -> int:
    return len(sample.inputs)


def _own_replies(tokenizer: Tokenizer, author: Author, tokens: int) -> list[list[int]]:
    prompts = builtin_prompts()
    chats = random.Random(0).sample(prompts, min(len(prompts), tokens // 400))
    encoded = [tokenizer.encode_chat(chat, add_generation_prompt=True) for chat in chats]
    fitting = [prompt for prompt in encoded if len(prompt) < author.context]
    replies = author.continuations((prompt, []) for prompt in fitting)
    return [next(replies).tokens for _ in track(fitting, "Writing the model's replies")]
