"""Counts a model's bytes for the solver, and stores what it decides."""

from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Literal

import numpy as np

from ..solver.cost import Choice, Problem, Segment, Step
from ..solver.hardware import Hardware
from .architecture import SEGMENT, SHARED, Architecture, Record, Shapes, Size
from .errors import HotcoldError
from .files import read_json
from .formats import Format, row_bytes
from .manifest import PLACEMENT, Selector, matrix_format

DEFAULT_CONTEXT = 4096
_TYPICAL_POSITIONS = 256  # how full the KV cache is taken to be, for time estimates
_TOKENS_PER_ENCODING = 32  # the encoder runs once for about this many decoded tokens
_SCRATCH_TOKENS = 192


class Placement(Record, frozen=True, kw_only=True):
    version: Literal[1] = 1
    weights: Format
    context: Size
    slots: Size
    vram_budget: int
    ram_budget: int | None
    hardware: Hardware
    optimal: bool
    choices: list[Choice]  # the encoder if there is one, each decoder layer, then the head

    @property
    def uses_gpu(self) -> bool:
        return any(c.dense_on_gpu or any(cut.gate_rows for cut in c.cuts) for c in self.choices)


def read_placement(folder: Path, model: Architecture) -> Placement:
    path, remedy = folder / PLACEMENT, "Run `hotcold solve` on its folder."
    placement = read_json(path, Placement, 1, remedy)
    segments = [0] * model.has_encoder + [1] * model.layers + [0]
    cuts = [cut for choice in placement.choices for cut in choice.cuts]
    if [len(choice.cuts) for choice in placement.choices] != segments or not all(
        0 <= cut.neurons <= cut.gate_rows <= model.neurons for cut in cuts
    ):
        raise HotcoldError(f"{path} is damaged (its cuts do not fit the model). {remedy}")
    return placement


def choose_context(model: Architecture, requested: int | None) -> int:
    if requested is not None and not 1 <= requested <= model.max_context:
        raise HotcoldError(
            f"A context of {requested:,} tokens is outside this model's range. "
            f"Choose from 1 to {model.max_context:,}."
        )
    return requested or min(DEFAULT_CONTEXT, model.max_context)


def kv_bytes(model: Architecture, positions: int) -> int:
    """For one attention block."""
    return 2 * model.kv_heads * positions * row_bytes(model.head_size, "f16")


def stored_bytes(part: str, shapes: Shapes, weights: Format) -> int:
    return sum(
        shape[0] * row_bytes(shape[1], matrix_format(part, name, weights))
        if name.endswith(".weight")
        else 4 * prod(shape)
        for name, shape in shapes.items()
    )


@dataclass(frozen=True)
class Layout:
    """All that placing a model depends on. The lists are by decoder layer, hottest neuron first."""

    model: Architecture
    selectors: list[Selector]
    selected: list[np.ndarray]
    kept: list[np.ndarray]

    def problem(self, weights: Format, context: int, slots: int, hardware: Hardware) -> Problem:
        model = self.model
        steps = [self._layer(index, weights, context, slots) for index in range(model.layers)]
        if model.has_encoder:
            size = sum(stored_bytes(p, model.shapes(p), weights) for p in model.encoder_parts)
            steps.insert(0, Step("encoder", size, size, size / _TOKENS_PER_ENCODING))
        head = stored_bytes(SHARED, {"head.weight": (model.vocabulary, model.hidden)}, weights)
        head_in_ram = 0 if model.tied_head else head  # the embedding is there anyway
        steps.append(Step("head", head, head_in_ram, head))
        host = stored_bytes(SHARED, model.shapes(SHARED), weights) - head_in_ram
        return Problem(steps, host, self._scratch_bytes(context), hardware)

    def _layer(self, index: int, weights: Format, context: int, slots: int) -> Step:
        model, part = self.model, self.model.decoder_parts[index]
        row = row_bytes(model.hidden, matrix_format(part, f"{SEGMENT}.gate.weight", weights))
        segment = Segment(self.selected[index], self.kept[index], row, other_rows=1 + model.gated)
        shapes = model.shapes(part) | self.selectors[index].shapes(model)
        dense = stored_bytes(part, shapes, weights) - model.neurons * row * (1 + segment.other_rows)
        blocks = 1 + model.has_encoder
        size = dense + blocks * slots * kv_bytes(model, context)
        read = dense + blocks * kv_bytes(model, min(context, _TYPICAL_POSITIONS))
        if model.has_encoder:  # decoding does not read the cross-attention's key and value rows
            read -= 2 * model.kv_heads * model.head_size * row
        return Step(f"layer {index}", size, size, read, (segment,))

    def _scratch_bytes(self, context: int) -> int:
        """An estimate of the float buffers for one chunk of a prompt, on a few threads."""
        model = self.model
        widest = max(model.hidden, model.heads * model.head_size)
        per_token = 8 * widest + 2 * model.neurons + context + 2048
        return 4 * (_SCRATCH_TOKENS * per_token + 2 * model.vocabulary + context * model.head_size)
