"""Choosing the next token from logits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..system.errors import HotcoldError

BANNED = -1e9  # as a logit bias. It is finite, so that a grammar can still insist on the token.


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Greedy by default. The settings apply in the order in which they are listed."""

    logit_bias: Mapping[int, float] = field(default_factory=dict)  # added to these tokens' logits
    repeat_penalty: float = 1.0  # on the last `repeat_last_n` tokens, the prompt's included
    repeat_last_n: int = 64
    presence_penalty: float = 0.0  # taken from the logit of each token generated so far
    frequency_penalty: float = 0.0  # likewise, for each time that it was
    temperature: float = 0.0
    top_k: int = 0  # no limit
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, valid, expected in (
            ("repeat_penalty", 0.001 <= self.repeat_penalty <= 1000, "a number from 0.001 to 1000"),
            ("repeat_last_n", self.repeat_last_n >= 0, "0 or more"),
            ("presence_penalty", abs(self.presence_penalty) <= 2, "a number from -2 to 2"),
            ("frequency_penalty", abs(self.frequency_penalty) <= 2, "a number from -2 to 2"),
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", self.top_k >= 0, "0 (no limit) or more"),
            ("top_p", 0 <= self.top_p <= 1, "a number from 0 to 1"),
            ("min_p", 0 <= self.min_p <= 1, "a number from 0 to 1"),
            ("seed", self.seed is None or self.seed >= 0, "0 or more"),
        ):
            if not valid:
                raise HotcoldError(f"{name} cannot be {getattr(self, name)}. Give {expected}.")
        if not all(abs(bias) <= -BANNED for bias in self.logit_bias.values()):
            raise HotcoldError("A logit_bias is too large. Give -100 to ban a token.")


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def adjusted(
    logits: np.ndarray, history: Sequence[int], settings: Sampling, generated: Sequence[int] = ()
) -> np.ndarray:
    """With the biases and penalties."""
    if bias := settings.logit_bias:
        logits = logits.copy()
        logits[list(bias)] += list(bias.values())
    if settings.repeat_penalty != 1 and settings.repeat_last_n:
        logits, seen = logits.copy(), list(set(history[-settings.repeat_last_n :]))
        logits[seen] *= settings.repeat_penalty ** -np.sign(logits[seen])
    if generated and (settings.presence_penalty or settings.frequency_penalty):
        logits, (tokens, counts) = logits.copy(), np.unique(generated, return_counts=True)
        logits[tokens] -= settings.presence_penalty + settings.frequency_penalty * counts
    return logits


def candidates(
    logits: np.ndarray, history: Sequence[int], settings: Sampling, generated: Sequence[int] = ()
) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that may come next, and their probabilities."""
    logits = adjusted(logits, history, settings, generated)
    if settings.temperature < 1e-6:
        return np.array([logits.argmax()]), np.ones(1)

    if 0 < settings.top_k < len(logits):
        tokens = np.argpartition(logits, -settings.top_k)[-settings.top_k :]
    else:
        tokens = np.arange(len(logits))
    scores = logits[tokens].astype(np.float64)
    weights = np.exp((scores - scores.max()) / settings.temperature)  # the best token's is 1
    allowed = settings.top_p * weights.sum()

    # Neither filter can keep a token under this floor, and most tokens are: less to sort.
    floor = max(settings.min_p, (weights.sum() - allowed) / len(weights))
    keep = np.flatnonzero(weights >= min(floor, 1))
    if settings.top_p < 1:
        keep = keep[np.argsort(-weights[keep], kind="stable")]
        keep = keep[: 1 + np.searchsorted(weights[keep].cumsum(), allowed)]
    return tokens[keep], weights[keep] / weights[keep].sum()


class Sampler:
    def __init__(self, settings: Sampling) -> None:
        self.settings = settings
        self.random = np.random.default_rng(settings.seed)

    def choose(
        self, logits: np.ndarray, history: Sequence[int], generated: Sequence[int] = ()
    ) -> int:
        tokens, probabilities = candidates(logits, history, self.settings, generated)
        return int(tokens[0] if len(tokens) == 1 else self.random.choice(tokens, p=probabilities))
