"""What was asked for, and the record of what came of it."""

import math
from typing import Literal

from ...runtime.model.blocks import FeedForwardSpec
from ...runtime.system.errors import HotcoldError
from ...runtime.system.files import Record
from ..sources.families.family import parse_activation
from .ffn import RECTIFIERS, Activation

RECORD, KIND = "finetune.json", "converted model"
FEWEST_TOKENS = 2048
_FATRELU_THRESHOLD = 0.01  # ProSparse's


class Recipe(Record, frozen=True, kw_only=True):
    """A run with another recipe starts afresh."""

    activation: Activation
    sparsity: float | None  # None: half of a ReLU model's firing
    tokens: int | None  # the budget is one of these two
    minutes: float | None
    end_to_end: float  # that phase's share of it

    def __post_init__(self) -> None:
        if self.sparsity is not None and not 0 < self.sparsity <= 0.99:
            raise HotcoldError(f"A sparsity of {self.sparsity} is impossible. Give 0.01 to 0.99.")
        if self.tokens is not None and self.minutes is not None:
            raise HotcoldError("There are two budgets. Give --tokens or --minutes, not both.")
        if self.tokens is not None and self.tokens < FEWEST_TOKENS:
            raise HotcoldError(f"{self.tokens} tokens are too few. Give {FEWEST_TOKENS} or more.")
        if self.minutes is not None and not 0 < self.minutes < math.inf:
            raise HotcoldError(f"{self.minutes} minutes are no budget. Give a positive number.")
        if not 0 <= self.end_to_end < 1:
            raise HotcoldError("--end-to-end is a share of the budget. Give 0 or more, under 1.")


class Training(Record, frozen=True, kw_only=True):
    """The end-to-end phase's settings, which may change when a run is resumed."""

    learning_rate: float
    l1: float
    batch: int
    accumulate: int

    def __post_init__(self) -> None:
        if not 0 < self.learning_rate < math.inf or not 0 <= self.l1 < math.inf:
            raise HotcoldError("Give a --learning-rate above 0, and an --l1 of 0 or more.")
        if min(self.batch, self.accumulate) < 1:
            raise HotcoldError("A step needs some text. Give --batch and --accumulate 1 or more.")


class Score(Record, frozen=True, kw_only=True):
    """On the held-out windows of one source."""

    source: str
    tokens: int
    perplexity: float
    original_perplexity: float
    kl: float
    sparsity: float  # the share of activations that are exactly zero
    text_fingerprint: str | None = None


class Converted(Record, frozen=True, kw_only=True):
    kind: Literal["hotcold converted model"] = "hotcold converted model"
    version: Literal[1] = 1
    fingerprint: str
    model: str  # a hub name, or a folder's own name
    identity: str
    original_activation: Activation
    recipe: Recipe
    training: Training
    text_tokens: dict[str, int]  # available from each source
    layer_tokens: int
    end_to_end_tokens: int
    seconds: float
    device: str
    precision: str
    processes: int
    libraries: dict[str, str]
    after_layers: list[Score]
    held_out: list[Score]
    layer_sparsity: list[float]


def choose_activation(text: str | None, ffn: FeedForwardSpec) -> Activation:
    if text is None:
        own = Activation(ffn.activation, ffn.activation_threshold)
        return own if own.name in RECTIFIERS else Activation("relu")
    name, _, threshold = text.lower().partition(":")
    if name not in ("relu", "fatrelu", "drelu"):
        raise HotcoldError(f"finetune does not make {text!r}. Choose relu, fatrelu or drelu.")
    if name == "drelu" and not ffn.gated:
        raise HotcoldError("drelu needs an up matrix, and this model has none. Choose relu.")
    if name == "fatrelu" and not threshold:
        return Activation(name, _FATRELU_THRESHOLD)
    return Activation(name, parse_activation(text).get("activation_threshold", 0.0))
