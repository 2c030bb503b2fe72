"""Which format each of a model's matrices has, given one word for them all."""

from collections.abc import Container
from typing import Literal

from msgspec.structs import replace

from .blocks import DOWN, GATE, UP
from .formats import Format
from .spec import HEAD, SHARED, ModelSpec

Weights = Literal["f16", "q8_0", "q4_0", "mixed", "mxfp4"]  # a whole bundle's
SCREEN = "screen.weight"  # a coarse copy of the head
COARSE = "coarse.weight"  # ends the name of a four-bit copy of one of attention's projections


def default_weights(spec: ModelSpec, may_mix: bool = True) -> Weights:
    """Small models lose too much at four bits. Without a ReLU, fewer bits beat fewer neurons."""
    if spec.parameters < 1e9:
        return "q8_0"
    return "mixed" if may_mix and not spec.exact_zeros else "q4_0"


def matrix_format(part: str, name: str, weights: Weights, narrowed: Container[str] = ()) -> Format:
    """The format of one matrix. `mixed` is `q4_0` with some matrices, "part/name", narrowed.

    `mxfp4` is for neurons alone, as in the checkpoints that have it.
    """
    if name == SCREEN:
        return "q3"
    if name.endswith(COARSE):
        return "q4_0"
    if weights == "mxfp4":
        return "mxfp4" if name in (GATE, UP, DOWN) else "q8_0"
    if weights == "mixed":
        if f"{part}/{name}" in narrowed:
            return "q4_0" if part == SHARED else "q3"
        weights = "q4_0"
    if ".predictor." in name and weights == "f16":
        return "q8_0"
    if part == SHARED and weights == "q4_0":
        return "q8_0"
    return weights


def as_stored(spec: ModelSpec, narrowed: Container[str]) -> ModelSpec:
    """A narrowed head is a copy: the embedding costs no time, so it keeps its bits."""
    return replace(spec, tied_head=False) if f"{SHARED}/{HEAD}" in narrowed else spec
