"""Sparse against dense on generated answers, which skipping harms more than perplexity shows."""

import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import numpy as np

from ...runtime.bundle.reader import Bundle
from ...runtime.generate.runner import check_finite
from ...runtime.loading.building import load
from ...runtime.loading.placements import Devices
from ...runtime.model.batch import Batch
from ...runtime.model.cache import Cache
from ...runtime.model.forward import Model
from ...runtime.system.errors import HotcoldError
from ...runtime.system.progress import notify, progress
from ...runtime.text.tokenizer import Tokenizer

AT_ONCE = 8  # questions that are decoded together
_EXAMPLES = 2  # worked ones before each question, if the context has room
_SLACK = 1.5  # a reply may be this many times as long as the longest worked one
_FACTS = 8
_NAMES = "Anna Ben Carl Dora Emma Fred Gina Hugo Iris Jack Kate Leo Mary Nina Oscar Paul"
_NUMBER = re.compile(r"-?\d+(?:[.,]\d+)*")

Reply = list[int]


@dataclass(frozen=True)
class Question:
    text: str
    opening: str  # a reply is begun with this, so that it goes on to work and not to the answer
    working: str  # the rest of a right reply
    answer: int


@dataclass(frozen=True)
class Prompt:
    source: list[int]  # for an encoder
    tokens: list[int]


@dataclass(frozen=True)
class Answers:
    """To the questions of one kind."""

    questions: int
    dense_accuracy: float
    sparse_accuracy: float
    only_dense_right: int
    only_sparse_right: int
    identical_replies: int


def _arithmetic(draw: random.Random) -> Question:
    """Hard enough that a 1B model is unsure: with one-digit factors it gets them all right."""
    start, taken, factor = draw.randint(51, 99), draw.randint(11, 39), draw.randint(12, 29)
    left = start - taken
    working = f" {start} - {taken} = {left}. Then {left} * {factor} = {left * factor}."
    text = f"Subtract {taken} from {start}, then multiply by {factor}."
    return Question(text, "First,", working, left * factor)


def _retrieval(draw: random.Random) -> Question:
    names = draw.sample(_NAMES.split(), _FACTS)
    codes = dict(zip(names, draw.sample(range(1000, 10_000), _FACTS), strict=True))
    facts, name = ", ".join(f"{name} {code}" for name, code in codes.items()), draw.choice(names)
    text = f"Codes: {facts}. What is the code of {name}?"
    return Question(text, "The", f" code of {name} is {codes[name]}.", codes[name])


KINDS: dict[str, Callable[[random.Random], Question]] = {
    "arithmetic": _arithmetic,
    "retrieval": _retrieval,
}


def make_questions(kind: str, count: int, seed: str = "asked") -> list[Question]:
    """Always the same, and a larger count only adds to them."""
    draw = random.Random(f"{kind} {seed}")
    return [KINDS[kind](draw) for _ in range(count)]


def evaluate_answers(
    bundle: str | Path,
    questions: int,
    *,
    threads: int | None = None,
    devices: Devices | None = None,
) -> dict[str, Answers]:
    """By kind, how the same bundle answers so many `questions` sparse and dense."""
    if questions < len(KINDS):
        raise HotcoldError(f"Cannot ask {questions} questions. Ask for {len(KINDS)} or more.")
    opened = Bundle(bundle)
    asked = {
        kind: make_questions(kind, len(range(first, questions, len(KINDS))))
        for first, kind in enumerate(KINDS)
    }
    prompts = {kind: fitting_prompts(opened, kind, own) for kind, own in asked.items()}
    context = max(_context(*pair) for pair in prompts.values())
    loaded = load(opened, context, threads, devices or Devices(), AT_ONCE + 1)
    notify(loaded.notice)
    replier, results = Replier(opened, loaded.model), {}
    with progress("Answering questions", questions) as advance:
        for kind, own in asked.items():
            replies = []
            for pair in replier.replies(*prompts[kind]):
                replies.append(pair)
                advance(1)
            results[kind] = mark(opened.tokenizer, own, replies)
    return results


def fitting_prompts(
    bundle: Bundle, kind: str, questions: list[Question]
) -> tuple[list[Prompt], int]:
    """With as many examples as fit, and the most tokens that a reply may have."""
    spec, tokenizer = bundle.spec, bundle.tokenizer
    examples = make_questions(kind, _EXAMPLES, "shown")
    longest = int(_SLACK * max(len(tokenizer.encode(e.working, False)) for e in examples))
    for shown in reversed(range(_EXAMPLES + 1)):
        prompts = [_prompt(tokenizer, spec.has_encoder, examples[:shown], q) for q in questions]
        if (needed := _context(prompts, longest)) <= spec.max_context:
            return prompts, longest
    raise HotcoldError(
        f"A question and its reply take {needed} tokens, and this model's context is "
        f"{spec.max_context}. Score it with --data only."
    )


def _context(prompts: list[Prompt], longest: int) -> int:
    return max(max(len(prompt.source), len(prompt.tokens) + longest) for prompt in prompts)


def _prompt(
    tokenizer: Tokenizer, has_encoder: bool, examples: list[Question], question: Question
) -> Prompt:
    opening = tokenizer.encode(question.opening, add_special_tokens=False)
    if tokenizer.chat_template:
        messages = []
        for example in examples:
            messages.append({"role": "user", "content": example.text})
            messages.append({"role": "assistant", "content": example.opening + example.working})
        messages.append({"role": "user", "content": question.text})
        tokens = tokenizer.encode_chat(messages, add_generation_prompt=True)
    else:
        shown = "".join(f"Q: {e.text}\nA: {e.opening}{e.working}\n\n" for e in examples)
        text = f"{shown}Q: {question.text}\nA:"
        if not has_encoder:
            return Prompt([], tokenizer.encode(f"{text} {question.opening}"))
        tokens = tokenizer.encode(text)
    if has_encoder:
        return Prompt(tokens, [tokenizer.settings.start_token, *opening])
    return Prompt([], tokens + opening)


class Replier:
    """Greedy. Each prompt is computed once for both paths, and what all begin with once in all."""

    def __init__(self, bundle: Bundle, model: Model) -> None:
        self.bundle, self.model = bundle, model
        self._common, *self._caches = (model.new_cache() for _ in range(AT_ONCE + 1))

    def replies(self, prompts: list[Prompt], longest: int) -> Iterator[tuple[Reply, Reply]]:
        """For each prompt, the dense path's and the sparse one's."""
        model, common = self.model, [] if self.bundle.spec.has_encoder else _common_start(prompts)
        if common:
            model.start(self._common)
            model.forward(Batch.prefill(self._common, common, logits=False))
        for start in range(0, len(prompts), AT_ONCE):
            firsts = {}
            for cache, prompt in zip(self._caches, prompts[start:], strict=False):
                if common:
                    cache.restore(self._common.snapshot())
                else:
                    model.start(cache, prompt.source)
                firsts[cache] = self._best(model.prefill(cache, prompt.tokens[len(common) :]))
            prompted = [cache.snapshot() for cache in firsts]
            dense = self._decode(firsts, longest, dense=True)
            for snapshot in prompted:
                snapshot.cache.restore(snapshot)
            yield from zip(dense, self._decode(firsts, longest, dense=False), strict=True)

    def _decode(self, firsts: dict[Cache, int], longest: int, dense: bool) -> list[Reply]:
        replies = {cache: [token] for cache, token in firsts.items()}
        for _ in range(longest - 1):
            going = {cache: own[-1:] for cache, own in replies.items() if not self._ends(own[-1])}
            if not going:
                break
            logits = self.model.forward(Batch.decode(going, dense))
            for cache, row in zip(going, logits, strict=True):
                replies[cache].append(self._best(row))
        return list(replies.values())

    def _best(self, logits: np.ndarray) -> int:
        return int(check_finite(logits, self.bundle).argmax())

    def _ends(self, token: int) -> bool:
        """A reply is one line: after it, a model without a template makes up more questions."""
        tokenizer = self.bundle.tokenizer
        special = token in tokenizer.settings.end_tokens or tokenizer.is_special(token)
        return special or b"\n" in tokenizer.token_bytes(token)


def _common_start(prompts: list[Prompt]) -> list[int]:
    """It leaves each its last token, whose logits are wanted."""
    columns = zip(*(prompt.tokens[:-1] for prompt in prompts), strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]


def is_right(tokenizer: Tokenizer, question: Question, reply: Reply) -> bool:
    """By its last number. One that begins in the first token came from the dense prefill."""
    numbers = list(_NUMBER.finditer(tokenizer.decode(reply)))
    if not numbers or numbers[-1].start() < len(tokenizer.decode(reply[:1])):
        return False
    return numbers[-1][0].replace(",", "") == str(question.answer)


def mark(
    tokenizer: Tokenizer, questions: list[Question], replies: Sequence[tuple[Reply, Reply]]
) -> Answers:
    """`replies` are the dense path's and the sparse one's, for each question."""
    right = [
        (is_right(tokenizer, question, dense), is_right(tokenizer, question, sparse))
        for question, (dense, sparse) in zip(questions, replies, strict=True)
    ]
    return Answers(
        questions=len(right),
        dense_accuracy=sum(dense for dense, _ in right) / len(right),
        sparse_accuracy=sum(sparse for _, sparse in right) / len(right),
        only_dense_right=right.count((True, False)),
        only_sparse_right=right.count((False, True)),
        identical_replies=sum(dense == sparse for dense, sparse in replies),
    )
