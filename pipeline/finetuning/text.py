"""The windows of text to fit on, and those held out."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from inspect import signature
from itertools import count, islice, takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import DynamicCache

from ...data.sources import Document, Source
from ...runtime.system.errors import HotcoldError
from ...runtime.system.files import user_path
from ...runtime.system.progress import progress
from ...runtime.text.chat_template import ChatTemplateError
from ...runtime.text.tokenizer import Tokenizer
from ..calibration.samples import encode_document, windows
from ..calibration.splits import draw_documents
from .network import Network

BUILT_IN, OWN = "built-in text", "the model's own text"
_HELD_OUT_WINDOWS = 6  # of each source, and no more than a tenth of it
_OWN_LENGTH, _OWN_AT_ONCE, _TOP_K = 192, 128, 40


@dataclass(frozen=True)
class Text:
    """Tokens as [windows, window], by source."""

    fit: dict[str, Tensor]
    held_out: dict[str, Tensor]

    def mixed(self, wanted: int) -> Tensor:
        """The first `wanted` windows of a mix in which none is repeated."""
        wanted = min(wanted, sum(map(len, self.fit.values())))
        new = (rows[turn] for rows, turn in self._turns() if turn < len(rows))
        return torch.stack(list(islice(new, wanted))).long()

    def endless(self) -> Iterator[tuple[Tensor, bool]]:
        """Each source from its end, which `mixed` is least likely to have used, and whether the
        window comes for the first time."""
        for rows, turn in self._turns():
            yield rows[-1 - turn % len(rows)].long(), turn < len(rows)

    def _turns(self) -> Iterator[tuple[Tensor, int]]:
        """Sources take turns by the root of their size, so that a small one is not drowned."""
        sources = [(rows, count()) for rows in self.fit.values()]
        weights = [len(rows) ** 0.5 for rows, _ in sources]
        owed = [0.0] * len(sources)
        while True:
            owed = [debt + weight for debt, weight in zip(owed, weights, strict=True)]
            owed[chosen := owed.index(max(owed))] -= sum(weights)
            rows, turns = sources[chosen]
            yield rows, next(turns)


def draw(sources: Sequence[Source], tokens: int, quiet: bool = False) -> dict[str, list[Document]]:
    """The built-in text is always mixed in: a model forgets chat and code if it sees none."""
    read = tokens // 10  # it reads far more than it is asked for
    drawn = (draw_documents(sources, read, quiet) if sources else []) + draw_documents([], read)
    # The record may be published, so it has no local paths.
    names = [source.name for source in sources]
    names = [Path(n).name or n if user_path(n).exists() else n for n in names]
    names = [f"{name} ({i + 1})" if names.count(name) > 1 else name for i, name in enumerate(names)]
    return dict(zip([*names, BUILT_IN], drawn, strict=True))


def cut_text(
    tokenizer: Tokenizer, drawn: dict[str, list[Document]], window: int, tokens: int
) -> Text:
    """Up to `tokens` from each source. The built-in text is scored only if it is alone."""
    text = Text({}, {})
    for name, documents in drawn.items():
        encoded = (encode_document(tokenizer, document) for document in documents)
        rows = _pack(tokenizer, encoded, window, tokens // window + 1 + _HELD_OUT_WINDOWS)
        if len(rows) < 2:
            raise HotcoldError(
                f"{name} gives under {2 * window} tokens. Give more text, or leave it out."
            )
        scored = name != BUILT_IN or len(drawn) == 1
        held = min(_HELD_OUT_WINDOWS, max(1, len(rows) // 10)) if scored else 0
        text.fit[name] = rows[held:]
        if scored:
            text.held_out[name] = rows[:held]
    return text


def _pack(tokenizer: Tokenizer, encoded: Iterator[list[int]], window: int, most: int) -> Tensor:
    whole = (s.inputs for s in windows(tokenizer, encoded, window) if len(s.inputs) == window)
    rows = [torch.tensor(tokens, dtype=torch.int32) for tokens in islice(whole, most)]
    return torch.stack(rows) if rows else torch.empty(0, window, dtype=torch.int32)


def write_own_text(network: Network, tokenizer: Tokenizer, seeds: Tensor, tokens: int) -> Tensor:
    """The original's samples: both sides of chats, or else what follows a few words of `seeds`."""
    opening, length = _chat_opening(tokenizer), min(_OWN_LENGTH, network.window)
    written, choose = list[list[int]](), random.Random(0)
    with network.whole() as model, progress("Writing the model's own text", tokens) as advance:
        generator = torch.Generator(network.device).manual_seed(0)
        while (missing := tokens // length + 1 - len(written)) > 0:
            rows = range(min(_OWN_AT_ONCE, missing))
            fits = 0 < len(opening) < length // 2
            prompts = [opening if fits else choose.choice(seeds)[:8].tolist() for _ in rows]
            start = torch.tensor(prompts, device=network.device)
            written += sample(model, start, length, generator, network.spec.logit_scale).tolist()
            advance(length * len(rows))
    return _pack(tokenizer, iter(written), network.window, len(written))


def sample(
    model: Any, start: Tensor, length: int, generator: torch.Generator, logit_scale: float = 1
) -> Tensor:
    """Does not stop at an end token, so a chat goes on to further turns.

    `generate` gives the head a strided input, for which torch on a CPU copies the head for each
    row of the batch: gigabytes.
    """
    renamed = "cache" in signature(model.forward).parameters  # within transformers 5
    cache = {"cache" if renamed else "past_key_values": DynamicCache(config=model.config)}
    tokens, fed = functional.pad(start, (0, length - start.shape[1])), 0
    for end in range(start.shape[1], length):
        states = model.base_model(tokens[:, fed:end], **cache).last_hidden_state
        best = model.lm_head(states[:, -1]).topk(_TOP_K)
        chances = (logit_scale * best.values.float()).nan_to_num().softmax(-1)
        chosen = torch.multinomial(chances, 1, generator=generator)
        tokens[:, end], fed = best.indices.gather(1, chosen)[:, 0], end
    return tokens


def _chat_opening(tokenizer: Tokenizer) -> list[int]:
    """The template up to the user's first word."""
    if tokenizer.chat_template is None:
        return []
    try:
        one, other = (
            tokenizer.encode_chat([{"role": "user", "content": word}], add_generation_prompt=False)
            for word in ("Why", "1")
        )
    except ChatTemplateError:
        return []
    return [a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]
