"""Counts a model's bytes for the solver."""

from dataclasses import dataclass, replace
from functools import partial
from math import prod

import numpy as np

from ...solver.cost import Problem, Segment, Step, read_cost
from ...solver.hardware import Hardware
from ..model.batch import BATCH
from ..model.blocks import CHUNK, EXPERT_BIASES, GATE, SEGMENT, STRIPE, FeedForwardSpec, Shapes
from ..model.formats import row_bytes
from ..model.kv import Kv
from ..model.precision import COARSE, NOTHING_NARROWED, Mix, Weights, as_stored, matrix_format
from ..model.selector import EXPERT, Selector
from ..model.shortcuts import NO_SHORTCUTS, Shortcuts
from ..model.spec import HEAD, LAYER_SCALE, SHARED, LayerSpec, ModelSpec
from .gpu_memory import ALIGNMENT, SLACK, scratch_bytes, spare_widths
from .stored import Placement, lenders

SHORT_CONTEXT = 256  # a prompt alone is taken to fill this much
_TOKENS_PER_ENCODING = 32  # the encoder runs once for about this many decoded tokens
_NEVER = 1e-9  # a frequency that can be divided by


def typical_positions(context: int) -> int:
    """How many a token attends to, on average over a text that grows to fill the context."""
    return max(min(context, SHORT_CONTEXT), context // 2)


def stored_bytes(part: str, shapes: Shapes, weights: Weights, mix: Mix = NOTHING_NARROWED) -> int:
    return sum(
        shape[0] * row_bytes(shape[1], matrix_format(part, name, weights, mix))
        if name.endswith(".weight")
        else 4 * prod(shape)
        for name, shape in shapes.items()
    )


@dataclass(frozen=True)
class Layout:
    """All that placing a model depends on. The lists are by FFN, hottest neuron first."""

    spec: ModelSpec
    selectors: list[Selector]
    selected: list[np.ndarray]
    kept: list[np.ndarray]
    mix: Mix = NOTHING_NARROWED  # if the weights are mixed
    summed: list[np.ndarray] | None = None  # by default, as `kept`
    shortcuts: Shortcuts = NO_SHORTCUTS

    @staticmethod
    def dense(spec: ModelSpec) -> "Layout":
        routed = [ffn.even_routing() for ffn in spec.ffns]
        return Layout(spec, [Selector(kind="dense")] * len(routed), routed, routed)

    def as_dense(self) -> "Layout":
        return replace(Layout.dense(self.spec), mix=self.mix)

    def problem_of(self, placement: Placement) -> Problem:
        return self.problem(
            placement.weights, placement.context, placement.slots, placement.hardware, placement.kv
        )

    def problem(
        self, weights: Weights, context: int, slots: int, hardware: Hardware, kv: Kv = "f16"
    ) -> Problem:
        spec = as_stored(self.spec, weights, self.mix)
        cached = spec.with_kv(kv)
        steps = [
            self._layer(p, cached.layer(p), weights, context, slots) for p in spec.decoder_parts
        ]
        if spec.has_encoder:
            size = sum(
                stored_bytes(p, spec.tensors(p), weights, self.mix) for p in spec.encoder_parts
            )
            held = size + spec.encoder[0].state_bytes(context)  # one serves each layer in turn
            vram = held + len(spec.encoder) * SLACK
            steps.insert(0, Step("encoder", vram, held, size / _TOKENS_PER_ENCODING))
        for step, lender in lenders(spec).items():
            steps[step] = replace(steps[step], lender=lender)
        shared = partial(stored_bytes, SHARED, weights=weights, mix=self.mix)
        head = shared({HEAD: (spec.vocabulary, spec.hidden)})
        head_in_ram = 0 if spec.tied_head else head  # the embedding is there anyway
        screen, read = shared(self.shortcuts.at(weights).tensors(spec, SHARED)), float(head)
        if screen:
            share = self.shortcuts.shortlist / spec.vocabulary
            read = screen + spec.vocabulary * read_cost(share, head / spec.vocabulary)
        in_ram, saved = head_in_ram + screen, round(head - read)
        steps.append(Step("head", head + SLACK, in_ram, read, shortcut_bytes=saved))
        host = shared(spec.tensors(SHARED)) - head_in_ram + cpu_scratch_bytes(spec, context)
        host += slots * cached.snapshot_bytes(context)
        for part in spec.decoder_parts:
            host += stored_bytes(part, _on_host(spec.layer(part)), weights, self.mix)
        return Problem(steps, host, scratch_bytes(spec, context), hardware)

    def _layer(
        self, part: str, layer: LayerSpec, weights: Weights, context: int, slots: int
    ) -> Step:
        size = partial(stored_bytes, part, weights=weights, mix=self.mix)
        whole = [block for block in layer.blocks if block is not layer.ffn]
        dense = {name: shape for block in whole for name, shape in block.tensors().items()}
        dense = {name: shape for name, shape in dense.items() if name not in _on_host(layer)}
        read = sum(block.read_bytes(size, typical_positions(context)) for block in whole)
        segment, always_in_ram = None, 0
        if ffn := layer.ffn:
            index = self.spec.ffn_parts.index(part)
            selector = self.selectors[index]
            dense |= ffn.undivided() | selector.predictor(ffn.hidden, ffn.neurons)
            dense |= selector.routing(ffn)
            vectors = size(_vectors(ffn, selector, ffn.neurons))
            read += size(_read_beside_rows(ffn, selector))
            always_in_ram = vectors + size(dict.fromkeys(selector.frequencies, (ffn.neurons,)))
            gate = size({GATE: (1, ffn.hidden)})
            segment = Segment(
                self.selected[index],
                self.kept[index],
                row_bytes=gate,
                other_rows=1 + ffn.gated,
                vector_bytes=vectors + SLACK,
                other_bytes=size(ffn.rows(1)) - gate,
                routed=_routed(ffn, selector, self.selected[index]),
                summed=self.summed[index] if self.summed else None,
                run=_selected_together(ffn, selector),
            )
        state = slots * layer.state_bytes(context)
        padding = max(SLACK, ALIGNMENT * len(dense))
        padding += slots * sum(-block.state_bytes(context) % ALIGNMENT for block in whole)
        vram, ram = (
            size(dense) + state + padding,
            size(dense) + state + always_in_ram,
        )
        name = f"layer {self.spec.decoder_parts.index(part)}"
        copies = self.shortcuts.at(weights).tensors(self.spec, part)
        saved = size({name.replace(COARSE, "weight"): s for name, s in copies.items()}) - size(
            copies
        )
        return Step(name, vram, ram + size(copies), read - saved, segment, saved)


def _vectors(ffn: FeedForwardSpec, selector: Selector, neurons: int) -> Shapes:
    """With experts: each neuron's expert, and each expert's list of neurons."""
    lists: Shapes = {EXPERT: (2, neurons)} if ffn.experts else {}
    return ffn.vectors() | selector.thresholds(neurons) | lists


def _read_beside_rows(ffn: FeedForwardSpec, selector: Selector) -> Shapes:
    """For one token. Of what each neuron or expert has, only the routed ones' is read."""
    routed = ffn.routed_neurons
    shapes = ffn.undivided() | selector.predictor(ffn.hidden, routed)
    shapes |= _vectors(ffn, selector, routed)
    if ffn.experts and ffn.bias:
        shapes |= {name: (routed,) for name in ffn.vectors() if name.startswith(SEGMENT)}
        shapes[EXPERT_BIASES] = (ffn.experts.routed, ffn.hidden)
    return shapes


def _on_host(layer: LayerSpec) -> Shapes:
    """What stays in RAM wherever the layer runs."""
    tables = {name: shape for block in layer.blocks for name, shape in block.tables().items()}
    return tables | ({LAYER_SCALE: (1,)} if layer.scaled else {})


def _routed(ffn: FeedForwardSpec, selector: Selector, selected: np.ndarray) -> np.ndarray | float:
    """How often each neuron's expert is routed: a guess, if a predictor hides that."""
    if not ffn.experts:
        return 1.0
    if selector.kind != "predicted":
        return np.maximum(selected, _NEVER)
    hottest = selected.reshape(-1, ffn.expert_run).max(1).repeat(ffn.expert_run)
    return np.maximum(hottest, ffn.routed_neurons / ffn.neurons)


def _selected_together(ffn: FeedForwardSpec, selector: Selector) -> int:
    if selector.kind == "predicted":
        return 1
    return ffn.expert_run if ffn.experts else STRIPE


def cpu_scratch_bytes(spec: ModelSpec, context: int) -> int:
    """An estimate of the float buffers for one chunk of a prompt, on a few threads."""
    widest = max(spec.hidden, *(attention.query_rows for attention in spec.attentions))
    held = spec.hidden * any(layer.parallel for layer in spec.decoder)
    per_token = 8 * widest + held + 2 * max(ffn.routed_neurons for ffn in spec.ffns) + 2304
    for_experts = 0
    if routed := [ffn for ffn in spec.ffns if ffn.experts]:
        per_token += 6 * widest + 2 * max(ffn.expert_count for ffn in routed)
        for_experts = BATCH * max(ffn.neurons + 3 * ffn.routed_neurons for ffn in routed)
    tables = context * sum(table.size for table in {a.rotary for a in spec.attentions} if table)
    per_token += 3 * spec.scratch_width // 2  # the spare buffers' rows, as a matrix's inputs
    spare = CHUNK * sum(spare_widths(spec).values())
    return 4 * (
        CHUNK * per_token + spare + for_experts + 2 * spec.vocabulary + 8 * context + tables
    )
