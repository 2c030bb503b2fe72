"""Which format each of a model's matrices has, given one word for them all."""

from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from .blocks import DOWN, GATE, UP
from .formats import UNEVEN_LEVELS, Format
from .spec import EMBEDDING, HEAD, SHARED, ModelSpec

Weights = Literal["f16", "q8_0", "q4_0", "mixed", "mxfp4", "nl4", "nl3", "nl2"]  # a bundle's
SCREEN = "screen.weight"  # a coarse copy of the head
COARSE = "coarse.weight"  # ends the name of a four-bit copy of one of attention's projections


@dataclass(frozen=True)
class Mix:
    """What `mixed` weights are made of."""

    narrowed: frozenset[str] = frozenset()  # the matrices in the narrower format, as "part/name"
    even: bool = False  # q4_0 and q3, in place of nl4 and nl3

    @property
    def formats(self) -> tuple[Format, Format]:
        return ("q4_0", "q3") if self.even else ("nl4", "nl3")


NOTHING_NARROWED = Mix()


def default_weights(spec: ModelSpec, calibrated: bool = True) -> Weights:
    """Small models lose too much at four bits. Without a ReLU, fewer bits beat fewer neurons."""
    if spec.parameters < 1e9:
        return "q8_0"
    if not calibrated:
        return "q4_0"
    return "nl4" if spec.exact_zeros else "mixed"


def matrix_format(part: str, name: str, weights: Weights, mix: Mix = NOTHING_NARROWED) -> Format:
    """The format of one matrix. `mxfp4` is for neurons alone, as in checkpoints that have it."""
    if name == SCREEN:
        return "q3"
    if name.endswith(COARSE):
        return "q4_0"
    if weights == "mxfp4":
        return "mxfp4" if name in (GATE, UP, DOWN) else "q8_0"
    if weights == "mixed":
        (wide, narrow), narrowed = mix.formats, f"{part}/{name}" in mix.narrowed
        if part == SHARED:
            return wide if narrowed else "q8_0"
        return narrow if narrowed else wide
    if weights in UNEVEN_LEVELS and (name == HEAD or ".predictor." in name):
        return "nl4"
    if ".predictor." in name and weights == "f16":
        return "q8_0"
    return "q8_0" if part == SHARED and weights != "f16" else weights


def as_stored(spec: ModelSpec, weights: Weights, mix: Mix = NOTHING_NARROWED) -> ModelSpec:
    """A head in fewer bits is a copy: the embedding costs no time, so it keeps its bits."""
    head, embedding = (matrix_format(SHARED, name, weights, mix) for name in (HEAD, EMBEDDING))
    return spec if head == embedding else replace(spec, tied_head=False)
