"""The tokens that every engine is fed. None chooses its own, so all do the same work."""

from dataclasses import dataclass, field
from itertools import cycle, islice

import numpy as np

from ...data.builtin import builtin_documents
from ...data.sources import Source, read_source
from ...runtime.bundle.reader import Bundle
from ...runtime.engine import load_model
from ...runtime.generate.sampling import Sampling
from ...runtime.system.errors import HotcoldError
from ..calibration.samples import Author, encode_document, passages, text_of

# llama.cpp's defaults. Each decoded token is sampled with them, and the choice is then set aside.
SAMPLING = Sampling(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05, seed=0)


@dataclass(frozen=True)
class Lengths:
    depth: int = 0  # tokens already in the KV cache, not timed
    prompt: int = 128
    decoded: int = 64

    @property
    def total(self) -> int:
        return self.depth + self.prompt + self.decoded

    def split(self, tokens: list[int]) -> "Workload":
        prompt_end = self.depth + self.prompt
        return Workload(tokens[: self.depth], tokens[self.depth : prompt_end], tokens[prompt_end:])


@dataclass(frozen=True)
class Workload:
    earlier: list[int]
    prompt: list[int]
    decoded: list[int]
    source: list[int] = field(default_factory=list)  # for an encoder

    @property
    def context(self) -> int:
        return max(len(self.source), len(self.earlier) + len(self.prompt) + len(self.decoded))

    @property
    def prefilled(self) -> int:
        return len(self.source or self.prompt)


def random_workload(vocabulary: int, lengths: Lengths) -> Workload:
    """Greedy decoding of random weights would loop, and flatter the caches."""
    return lengths.split(np.random.default_rng(0).integers(3, vocabulary, lengths.total).tolist())


def text_workload(bundle: Bundle, data: Source | None, lengths: Lengths) -> Workload:
    tokenizer, tokens = bundle.tokenizer, list[int]()
    documents = passages(read_source(data) if data else reversed(builtin_documents()))
    for document in documents:
        tokens += encode_document(tokenizer, text_of(document))
        if len(tokens) >= lengths.total:
            break
    tokens = list(islice(cycle(tokens), lengths.total))
    if not bundle.spec.has_encoder:
        return lengths.split((tokenizer.encode("")[:1] + tokens)[: lengths.total])

    if lengths.depth:
        raise HotcoldError("An encoder-decoder model has no earlier context. Leave out --depth.")
    prefix = max(tokenizer.settings.task_prefixes, default="")
    opening, ending = tokenizer.encode(prefix, add_special_tokens=False), tokenizer.encode("")
    source = (opening + tokens)[: max(1, lengths.prompt - len(ending))] + ending
    author = Author(load_model(bundle, lengths.total), tokenizer, lengths.total)
    start, *output = author.continue_([tokenizer.settings.start_token], source)
    return Workload([], [start], output[: lengths.decoded], source)
