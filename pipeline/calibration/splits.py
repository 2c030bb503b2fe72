"""Choosing the calibration samples: to fit on, to tune thresholds on, and to test on."""

import random
from collections.abc import Callable, Iterator, Sequence
from itertools import chain

from ...data.builtin import builtin_documents, builtin_prompts
from ...data.sources import Document, Source, read_source
from ...data.traces import Sample
from ...runtime.model.spec import ModelSpec
from ...runtime.system.errors import HotcoldError
from ...runtime.system.progress import notify, progress, track
from ...runtime.text.tokenizer import Tokenizer
from ..estimates import FEWEST_TOKENS, held_out_tokens
from .samples import (
    LONGEST_OUTPUT,
    SHORTEST_WINDOW,
    WINDOW,
    Author,
    encode_document,
    interleave,
    passages,
    take,
    tasks,
    text_of,
    windows,
)

_CHARACTERS_PER_TOKEN = 100  # how much more text is read than used, to draw a varied sample
_CHEAP_PARAMETERS = 400e6  # smaller models answer the built-in prompts themselves


def draw_documents(
    sources: Sequence[Source], tokens: int, quiet: bool = False
) -> list[list[Document]]:
    """From the start of each source, shuffled. With no source, the built-in text."""
    drawn = []
    streams = (read_source(source, quiet) for source in sources)
    for documents in streams if sources else [builtin_documents()]:
        chosen, room = [], _CHARACTERS_PER_TOKEN * max(tokens, 20_000)
        for document in passages(documents):
            chosen.append(document)
            if (room := room - len(text_of(document))) < 0:
                break
        random.Random(0).shuffle(chosen)
        drawn.append(chosen)
    return drawn


def make_splits(
    spec: ModelSpec,
    tokenizer: Tokenizer,
    drawn: list[list[Document]],
    builtin: bool,
    tokens: int,
    author: Callable[[], Author],
) -> dict[str, list[Sample]]:
    """`tokens` to fit on, and held-out samples beside them. Short text shrinks all three."""
    wanted = held_out_tokens(spec, tokens) | {"fit": tokens}
    total = sum(wanted.values())
    # Each kind takes two samples to spare, since each held-out set ends on a whole one.
    if spec.has_encoder:
        sources = interleave(tasks(tokenizer, documents, spec.max_context) for documents in drawn)
        chosen = _take_with_progress(author().answers(sources), total + 2 * LONGEST_OUTPUT)
    else:
        encoded = [_encode(tokenizer, documents, total) for documents in drawn]
        if builtin and spec.parameters < _CHEAP_PARAMETERS:
            encoded[0] += _own_replies(tokenizer, author(), total)
            random.Random(0).shuffle(encoded[0])
        available = min(total, sum(len(document) for document in chain(*encoded)))
        window = min(WINDOW, spec.max_context, max(SHORTEST_WINDOW, available // 8))
        samples = interleave(windows(tokenizer, documents, window) for documents in encoded)
        chosen = take(samples, total + 2 * WINDOW, _size)

    found = sum(map(_size, chosen))
    remaining, share = iter(chosen), min(1, found / total)
    splits = {name: take(remaining, max(1, int(share * wanted[name])), _size) for name in wanted}
    fitted = sum(map(_size, splits["fit"]))
    if fitted < FEWEST_TOKENS // 2:
        raise HotcoldError(
            f"The calibration text gives only {found} tokens. "
            "Give some pages of text at least, or leave out --data to use the built-in text."
        )
    if fitted < 0.7 * tokens:
        notify(f"The text gives {fitted:,} of the {tokens:,} tokens wanted. More would fit better.")
    return splits


def _size(sample: Sample) -> int:
    return len(sample.inputs)


def _encode(tokenizer: Tokenizer, documents: list[Document], tokens: int) -> list[list[int]]:
    encoded, room = [], tokens + 3 * WINDOW
    for document in documents:
        encoded.append(encode_document(tokenizer, document))
        if (room := room - len(encoded[-1])) < 0:
            break
    return encoded


def _own_replies(tokenizer: Tokenizer, author: Author, tokens: int) -> list[list[int]]:
    prompts = builtin_prompts()
    chats = random.Random(0).sample(prompts, min(len(prompts), tokens // 600))
    encoded = [tokenizer.encode_chat(chat, add_generation_prompt=True) for chat in chats]
    fitting = [prompt for prompt in encoded if len(prompt) < author.context]
    return [
        author.continue_(prompt, []) for prompt in track(fitting, "Writing the model's replies")
    ]


def _take_with_progress(samples: Iterator[Sample], wanted: int) -> list[Sample]:
    with progress("Writing the model's outputs", wanted) as advance:

        def size(sample: Sample) -> int:
            advance(_size(sample))
            return _size(sample)

        return take(samples, wanted, size)
