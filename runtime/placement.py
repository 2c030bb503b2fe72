"""Counts a model's bytes for the solver, and stores what it decides."""

import re
from collections.abc import Container
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Literal

import numpy as np

from ..solver.cost import Choice, Problem, Segment, Step
from ..solver.hardware import Hardware
from ..solver.strategies import Objective
from .architecture import EXPERT, SEGMENT, SHARED, Architecture, Record, Shapes, Size
from .cuda.memory import SLACK, scratch_bytes
from .errors import HotcoldError
from .files import read_json
from .manifest import HEAD, Selector, Weights, as_stored, matrix_format
from .model.backend import BATCH, CHUNK
from .model.formats import row_bytes

DEFAULT_CONTEXT = 4096
_TYPICAL_POSITIONS = 256  # how full the KV cache is taken to be, for time estimates
_TOKENS_PER_ENCODING = 32  # the encoder runs once for about this many decoded tokens
_NEVER = 1e-9  # a frequency that can be divided by


class Placement(Record, frozen=True, kw_only=True):
    version: Literal[1] = 1
    weights: Weights
    context: Size
    slots: Size
    vram_budgets: tuple[int, ...]  # one for each GPU
    ram_budget: int | None
    ram_at_hand: int | None = None  # if that, with no budget given, put neurons on the disk
    hardware: Hardware
    objective: Objective
    optimal: bool
    choices: list[Choice]  # the encoder if there is one, each decoder layer, then the head

    @property
    def uses_gpu(self) -> bool:
        return any(choice.uses_gpu for choice in self.choices)

    @property
    def spills(self) -> bool:
        return any(choice.spill for choice in self.choices)

    @property
    def ram_limit(self) -> int | None:
        return self.ram_at_hand if self.ram_budget is None else self.ram_budget

    @property
    def gpu_neurons(self) -> list[int]:
        """For each decoder layer."""
        return [choice.gpu_neurons for choice in self.choices if choice.cut]


def read_placement(path: Path, model: Architecture) -> Placement:
    remedy = "Run `hotcold solve` on its folder."
    placement = read_json(path, Placement, 1, remedy)

    def is_sound(choice: Choice) -> bool:
        whole, gate_rows, spill = choice.gpu_neurons, choice.gpu_gate_rows, choice.spill
        if spill and not (choice.cut and placement.hardware.disk and whole == gate_rows):
            return False
        return (
            0 <= choice.gpu < len(placement.vram_budgets)
            and 0 <= whole <= gate_rows <= model.neurons - choice.disk_neurons
            and (choice.dense_on_gpu or gate_rows == whole)
            and (not spill or (spill.neurons > 0 and 0 <= spill.cached <= spill.neurons))
        )

    has_cut = [choice.cut is not None for choice in placement.choices]
    wanted = [False] * model.has_encoder + [True] * model.layers + [False]
    if has_cut != wanted or not all(map(is_sound, placement.choices)):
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


def stored_bytes(part: str, shapes: Shapes, weights: Weights, narrowed: Container[str] = ()) -> int:
    return sum(
        shape[0] * row_bytes(shape[1], matrix_format(part, name, weights, narrowed))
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
    narrowed: frozenset[str] = frozenset()  # if the weights are mixed

    @staticmethod
    def dense(model: Architecture) -> "Layout":
        """Any experts are taken to be routed equally often."""
        share = model.routed_neurons / model.neurons
        routed = [np.full(model.neurons, share, np.float32)] * model.layers
        return Layout(model, [Selector(kind="dense")] * model.layers, routed, routed)

    def as_dense(self) -> "Layout":
        return replace(Layout.dense(self.model), narrowed=self.narrowed)

    def problem_of(self, placement: Placement) -> Problem:
        return self.problem(
            placement.weights, placement.context, placement.slots, placement.hardware
        )

    def problem(self, weights: Weights, context: int, slots: int, hardware: Hardware) -> Problem:
        model = as_stored(self.model, self.narrowed if weights == "mixed" else ())
        cache = slots * kv_bytes(model, context)
        steps = [self._layer(index, weights, context, cache) for index in range(model.layers)]
        if model.has_encoder:
            size = sum(stored_bytes(p, model.shapes(p), weights) for p in model.encoder_parts)
            vram = size + cache + model.encoder_layers * SLACK
            steps.insert(0, Step("encoder", vram, size + cache, size / _TOKENS_PER_ENCODING))
        head = stored_bytes(
            SHARED, {HEAD: (model.vocabulary, model.hidden)}, weights, self.narrowed
        )
        head_in_ram = 0 if model.tied_head else head  # the embedding is there anyway
        steps.append(Step("head", head + SLACK, head_in_ram, head))
        host = stored_bytes(SHARED, model.shapes(SHARED), weights, self.narrowed) - head_in_ram
        host += self.cpu_scratch_bytes(context)
        return Problem(steps, host, scratch_bytes(model, context), hardware)

    def _layer(self, index: int, weights: Weights, context: int, cache: int) -> Step:
        model, part = self.model, self.model.decoder_parts[index]
        shapes = model.shapes(part) | self.selectors[index].shapes(model)

        def size(pattern: str, narrowed: Container[str] = self.narrowed) -> int:
            matching = {name: shape for name, shape in shapes.items() if re.match(pattern, name)}
            return stored_bytes(part, matching, weights, narrowed)

        dense_parts = r"(cross_)?attention\.|ffn\.(post_norm|router)|.*\.predictor\."
        dense, dense_on_gpu = size(dense_parts), size(dense_parts, ())  # a GPU widens q3
        vectors = size(r"ffn\.norm|.*\.(gate|up|down)\.bias|.*\.gate_thresholds")
        vectors += 2 * size(EXPERT)  # and each expert's list of neurons
        statistics = size(r".*\.(selected|kept)$")
        row = row_bytes(model.hidden, matrix_format(part, f"{SEGMENT}.gate.weight", weights))
        frequencies = self.selected[index], self.kept[index]
        gate, other = (
            size(rf"{SEGMENT}\.({m})\.weight") // model.neurons for m in ("gate", "up|down")
        )
        rows = row, 1 + model.gated
        segment = Segment(*frequencies, *rows, vectors + SLACK, (gate, other), self._routed(index))
        blocks = 1 + model.has_encoder
        positions = min(context, _TYPICAL_POSITIONS, model.window(index) or context)
        read = dense + vectors + blocks * kv_bytes(model, positions)
        by_neuron = size(r".*\.(predictor\.scores\.|gate_thresholds)") + 2 * size(EXPERT)
        read -= by_neuron * (model.neurons - model.routed_neurons) // model.neurons
        if model.has_encoder:  # decoding does not read the cross-attention's key and value rows
            read -= 2 * model.kv_heads * model.head_size * row
        vram, ram = dense_on_gpu + SLACK, dense + vectors + statistics
        sizes = vram + blocks * cache, ram + blocks * cache, read
        return Step(f"layer {index}", *sizes, segment, widening=dense_on_gpu - dense)

    def _routed(self, index: int) -> np.ndarray | float:
        """How often each neuron's expert is routed: a guess, if a predictor hides that."""
        model, selected = self.model, self.selected[index]
        if not model.experts:
            return 1.0
        if self.selectors[index].kind != "predicted":
            return np.maximum(selected, _NEVER)
        hottest = selected.reshape(-1, model.expert_run).max(1).repeat(model.expert_run)
        return np.maximum(hottest, model.routed_neurons / model.neurons)

    def cpu_scratch_bytes(self, context: int) -> int:
        """An estimate of the float buffers for one chunk of a prompt, on a few threads."""
        model = self.model
        widest = max(model.hidden, model.heads * model.head_size)
        held = model.hidden if model.blocks == "parallel" else 0
        per_token = 8 * widest + held + 2 * model.expert_width + context + 2048
        for_experts = 0
        if model.experts:
            per_token += 3 * widest // 2 + 2 * model.experts.count
            for_experts = BATCH * (model.neurons + 3 * model.routed_neurons)  # scores, selections
        return 4 * (
            CHUNK * per_token + for_experts + 2 * model.vocabulary + context * model.head_size
        )
