"""Grammars and schemas without a model: a small tokenizer, and ways to walk a constraint."""

import json
from itertools import product

import llguidance
import numpy as np
import pytest
import tokenizers
from hotcold.runtime.text.grammar import constraint, trial
from hotcold.runtime.text.settings import TextSettings
from hotcold.runtime.text.tokenizer import Tokenizer

PROSE = "The quick brown fox jumps over the lazy dog, and then it runs far from the old farm. "
END = 0


def small_tokenizer(folder):
    """As Qwen3's, it has added tokens that are not special. Some tokens span JSON's items."""
    texts = [PROSE, '["red", "green", "red"]', "[1, 1, 2, 10]", '{"a": [true, true]}', "<p></p>"]
    special, added = ["<|end|>", "<|start|>"], ["<think>", "</think>", "[TOOL]"]
    return trained_tokenizer(folder, 400, texts, special, added, {})


def trained_tokenizer(folder, size, texts, special, added, names):
    """The first of the `special` tokens is END."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    bytewise = tokenizers.pre_tokenizers.ByteLevel
    tokenizer.pre_tokenizer = bytewise(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=special,
        initial_alphabet=bytewise.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_tokens(added)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = TextSettings(end_tokens=(END,), special_tokens=names)
    return Tokenizer(folder, settings, tokenizer.get_vocab_size())


class Writer:
    def __init__(self, tokenizer):
        self.tokenizer, self._grammars = tokenizer, constraint.Grammars(tokenizer)
        self._end = tokenizer.settings.end_tokens[0]

    def compile(self, gbnf=None, schema=None):
        """In this process, which is quicker."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(constraint, "_translate_elsewhere", _translate_here)
            return self._grammars.compile(gbnf, schema)

    def can_write(self, constraint, text):
        constraint = constraint.copy()
        for token in self.tokenizer.encode(text, add_special_tokens=False):
            if not constraint.allowed()[token]:
                return False
            constraint.advance(token)
        return bool(constraint.allowed()[self._end])

    def samples(self, constraint, count=8):
        """Texts of random tokens, with a growing liking for those that close something."""
        texts = map(self.tokenizer.token_bytes, range(self.tokenizer.vocabulary))
        closing = np.array([text in (b'"', b"]", b"}", b",", b"@", b"<|end|>") for text in texts])
        for seed in range(count):
            random, walked, tokens = np.random.default_rng(seed), constraint.copy(), []
            for step in range(400):
                weights = walked.allowed() * np.where(closing, 2 + step, 1)
                tokens.append(int(random.choice(len(weights), p=weights / weights.sum())))
                if tokens[-1] == self._end or walked.advance(tokens[-1]):
                    yield self.tokenizer.decode(tokens)
                    break


def _translate_here(request, check):
    return trial.translate(*json.loads(request))


def accepted(compiled, texts):
    """Those that llguidance's grammar matches, byte by byte."""
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), compiled, log_level=0)
    assert not matcher.get_error()
    copies = {text: matcher.deep_copy() for text in texts}
    return [t for t, m in copies.items() if m.consume_tokens(list(t.encode())) and m.is_accepting()]


def all_texts(letters, longest):
    return ["".join(text) for size in range(longest + 1) for text in product(letters, repeat=size)]
