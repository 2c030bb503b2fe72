"""The blocks on a GPU. They only queue work; a token's launches are bound once and reused."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial

import numpy as np

from ...solver.cost import Cut
from ..model.backend import Activity
from ..model.formats import BLOCK, blocks_in
from ..model.weights import AttentionWeights, FeedForwardWeights, Linear, Matrix, Norm
from .experts import GpuExperts
from .gpu import DeviceArray, Launch
from .memory import PARTS
from .source import ACTIVATE, ACTIVATIONS, ADD, FORMATS, MULTIPLY, PREPARATIONS, SET, THREADS
from .workspace import DeviceLinear, Source, Workspace


class _Block:
    def __init__(self, work: Workspace) -> None:
        self.work = work
        self._bound: dict[Hashable, list[Launch]] = {}

    def _launch(self, tokens: int, key: Hashable, bind: Callable[[], list[Launch]]) -> None:
        if tokens == 1 and key not in self._bound:
            self._bound[key] = bind()
        for launch in self._bound[key] if tokens == 1 else bind():
            launch()


def new_cache(work: Workspace) -> DeviceArray:
    size = blocks_in(work.model.head_size) * BLOCK
    return work.gpu.allocate(2 * work.model.kv_heads * work.context * size, np.uint16)


def copy_cache(work: Workspace, source: DeviceArray, target: DeviceArray, length: int) -> None:
    size = blocks_in(work.model.head_size) * BLOCK
    if length:
        work.gpu.use()
        grid = (-(-length * size // THREADS), 2 * work.model.kv_heads)
        work.gpu.bind("copy_heads", grid, source, target, work.context * size, length * size)()


class GpuAttention(_Block):
    def __init__(self, work: Workspace, weights: AttentionWeights) -> None:
        super().__init__(work)
        self.source = work.normalized(weights.norm)
        self.qkv, self.output = work.linear(weights.qkv), work.linear(weights.output)
        self.position_bias = work.gpu.vector(weights.position_bias)
        self.head_norms = [v for norm in weights.head_norms or () for v in work.norm_vectors(norm)]
        self.window, self.deferred = weights.window, weights.deferred
        self.rotated = work.model.rotated if weights.rotates else 0

    def run(self, tokens: int, cache: DeviceArray, store: bool, visible: int | None) -> None:
        """Store the chunk's keys and values if `store`, then attend unless `visible` is None."""
        key = id(cache), store, visible  # the bound launches keep the cache, and so its id
        self._launch(tokens, key, lambda: self._bind(tokens, cache, store, visible))

    def finish(self, tokens: int) -> None:
        """The mixed values have waited in their buffer, which an FFN does not touch."""
        self._launch(tokens, "finish", lambda: self._bind_output(tokens))

    def _bind(
        self, tokens: int, cache: DeviceArray, store: bool, visible: int | None
    ) -> list[Launch]:
        work, model, buffers = self.work, self.work.model, self.work.buffers
        queries = model.heads * model.head_size
        width = queries + 2 * model.kv_heads * model.head_size
        rows = range(queries if visible is None else 0, width if store else queries)
        launches = work.project(self.source, tokens, self.qkv, rows, buffers["qkv"], width)

        sizes = (model.heads, model.kv_heads, model.head_size)
        if self.head_norms:
            grid = (model.heads + model.kv_heads, tokens)
            norms = (PREPARATIONS.index(model.norm), *self.head_norms, float(model.norm_epsilon))
            launches.append(work.gpu.bind("normalize_heads", grid, buffers["qkv"], *sizes, *norms))
        positions = (self.rotated, work.context, work.packet.position)
        heads = (buffers["qkv"], buffers["rotary"], cache, *sizes, *positions)
        fused = store and tokens == 1 and visible is not None
        if store and not fused:
            launches.append(work.gpu.bind("store_heads", (model.kv_heads, tokens), *heads))
        if visible is None:
            return launches
        scoring = (float(model.attention_scale), self.position_bias, model.max_distance)
        attend = (*heads, fused, visible, self.window, *scoring, buffers["mixed"])
        launches.append(work.gpu.bind("attend", (model.heads, tokens), *attend))
        return launches if self.deferred else launches + self._bind_output(tokens)

    def _bind_output(self, tokens: int) -> list[Launch]:
        work, rows = self.work, range(self.work.model.hidden)
        mixed = work.buffer_as_input("mixed", self.output.matrix.width)
        hidden = work.packet.hidden(tokens)
        return work.project(mixed, tokens, self.output, rows, hidden, len(rows), True)


class GpuPostNorm(_Block):
    def __init__(self, work: Workspace, norm: Norm) -> None:
        super().__init__(work)
        self.source = work.normalized(norm)

    def apply(self, tokens: int) -> None:
        def bind() -> list[Launch]:
            unrounded, hidden = FORMATS.index("f16"), self.work.packet.hidden(tokens)
            return [self.work.gpu.bind("prepare", (tokens,), *self.source, unrounded, hidden)]

        self._launch(tokens, "apply", bind)


class GpuHead(_Block):
    def __init__(self, work: Workspace, norm: Norm | None, matrix: Matrix) -> None:
        super().__init__(work)
        self.norm, self.linear = norm, work.linear(Linear(matrix))
        work.normalized(norm)  # uploads it now
        self.pinned = work.gpu.cupyx.empty_pinned(matrix.rows, np.float32)

    def logits(self, tokens: int) -> np.ndarray:
        work, rows, logits = self.work, range(len(self.pinned)), self.work.buffers["logits"]

        def bind() -> list[Launch]:
            return work.project(
                work.normalized(self.norm, tokens - 1), 1, self.linear, rows, logits
            )

        self._launch(tokens, "logits", bind)
        logits.get(stream=work.gpu.stream, out=self.pinned, blocking=False)
        work.gpu.stream.synchronize()
        return self.pinned * work.model.logit_scale


class HotNeurons(_Block):
    """The GPU's part of an FFN. Its result waits in `sums` until `merge`."""

    def __init__(self, work: Workspace, weights: FeedForwardWeights, cut: Cut, leads: bool) -> None:
        """If it `leads`, it also has any router and predictor."""
        super().__init__(work)
        self.weights, self.cut, self.source = weights, cut, work.normalized(weights.norm)
        self.gate = work.linear(weights.gate, cut.gate_rows)
        self.up = work.linear(weights.up, cut.neurons) if weights.up else None
        self.down = work.linear(weights.down, cut.neurons)
        self.thresholds = work.gpu.vector(weights.gate_thresholds)
        self.parts = 0  # how many partial sums are waiting
        self.experts = weights.router and GpuExperts(work, weights.router, weights.norm, leads)
        if leads and (predictor := weights.predictor):
            self.predictor = work.linear(predictor.features), work.linear(predictor.scores)

    def route(self, tokens: int) -> None:
        assert self.experts
        self._launch(tokens, "route", partial(self.experts.bind_route, tokens))

    def predict(self) -> None:
        work, (features, scores) = self.work, self.predictor

        def bind() -> list[Launch]:
            width, neurons = scores.matrix.width, range(work.model.neurons)
            source = self.source if self.weights.predictor_norm else work.normalized(None)
            first = work.project(source, 1, features, range(width), work.buffers["activations"])
            rectified = work.buffer_as_input("activations", width, "rectified")
            if self.experts:
                return [*first, self._bind_routed_scores(rectified, scores)]
            return first + work.project(rectified, 1, scores, neurons, work.packet.scores)

        self._launch(1, "predict", bind)

    def gates_of_cold_neurons(self, sparse: bool) -> None:
        rows = range(self.cut.neurons, self.cut.gate_rows)
        self._launch(1, ("gates", sparse), lambda: [self._bind_fire(rows, sparse, None)])

    def compute(self, tokens: int, sparse: bool, with_cold: bool = False) -> None:
        """`with_cold` streams the other neurons of a prompt in from RAM."""
        count = self.cut.neurons
        if tokens > 1:
            self._compute_prompt(tokens, with_cold)
        elif count:
            self.parts = min(PARTS, -(-count // 64))
            self._launch(1, ("token", sparse), lambda: self._bind_token(sparse))
        else:
            self.parts = 0

    def merge(self, tokens: int, keep: bool = True, with_bias: bool = False) -> None:
        work, count = self.work, tokens * self.work.model.hidden

        def bind() -> list[Launch]:
            hidden = (work.packet.hidden(tokens), count, work.model.hidden, keep)
            added = (self.down.bias if with_bias else None, work.buffers["sums"], self.parts)
            return [work.gpu.bind("merge", (-(-count // THREADS),), *hidden, *added)]

        if self.parts or with_bias:
            self._launch(tokens, ("merge", keep, with_bias), bind)

    def add_activity(self, activity: Activity, sparse: bool) -> None:
        self.work.start_download(1, "gates")
        packet, hot = self.work.finish_download(), slice(self.cut.neurons)
        activity.activations[hot] = packet.gates[hot]
        predicted = sparse and self.weights.predictor
        activity.selected[hot] = packet.scores[hot] > 0 if predicted else True
        if router := self.weights.router:
            activity.selected[hot] &= packet.routing(1)[router.expert_of[hot]] > 0
        thresholded = sparse and self.thresholds is not None
        passed = packet.gates[hot].view(np.int32) != 0  # a negative zero did: see `up_factor`
        activity.kept[hot] = passed if thresholded else activity.selected[hot]

    def _bind_routed_scores(self, features: Source, scores: DeviceLinear) -> Launch:
        """As gates with a ReLU, since `fire` can skip rows and only a score's sign matters."""
        assert self.experts
        work, relu = self.work, (ACTIVATIONS.index("relu"), 0.0)
        matrices = (*scores.matrix.arguments, scores.bias, None, None, None)
        selection = (None, None, *self.experts.selection)
        output = (*relu, 0, work.model.neurons, work.packet.scores)
        arguments = (*features, *matrices, *selection, *output)
        return work.bind_rows("fire", work.model.neurons, scores.matrix, *arguments)

    def _bind_fire(self, rows: range, sparse: bool, up: DeviceLinear | None) -> Launch:
        work, gate = self.work, self.gate
        ups = (up.matrix.payload, up.matrix.scales, up.bias) if up else (None, None, None)
        scores = work.packet.scores if sparse and self.weights.predictor else None
        routing = self.experts.selection if self.experts else (None, None)
        selection = (scores, self.thresholds if sparse else None, *routing)
        output = (*work.activation, rows.start, rows.stop, work.packet.gates)
        arguments = (*self.source, *gate.matrix.arguments, gate.bias, *ups, *selection, *output)
        return work.bind_rows("fire", len(rows), gate.matrix, *arguments)

    def _bind_token(self, sparse: bool) -> list[Launch]:
        work, down, count = self.work, self.down.matrix, self.cut.neurons
        columns = 32 * {"f16": 8, "q8_0": 16, "q4_0": 32}[down.format]  # of one warp
        grid = (-(-down.width // columns), self.parts)
        skip_zeros = sparse or self.experts is not None
        arguments = (down.width, work.packet.gates, count, skip_zeros, work.buffers["sums"])
        return [
            self._bind_fire(range(count), sparse, self.up),
            work.gpu.bind("add_rows", grid, *down.arguments, *arguments),
        ]

    def _compute_prompt(self, tokens: int, with_cold: bool) -> None:
        work, weights, hot = self.work, self.weights, self.cut.neurons
        step = work.streamed_rows(weights.gate)
        starts = range(hot, work.model.neurons, step) if with_cold else []
        runs = [slice(0, hot)] * bool(hot)
        runs += [slice(first, min(first + step, work.model.neurons)) for first in starts]
        slots = weights.router.experts.routed if weights.router else 1
        self.parts = slots if runs else 0
        if runs:
            work.prepare(self.source, tokens, self.gate.matrix)()
        for index, run in enumerate(runs):
            self._multiply_run(tokens, run, ADD if index else SET)

    def _multiply_run(self, tokens: int, run: slice, outcome: int) -> None:
        work, weights, count = self.work, self.weights, run.stop - run.start
        width, activations = work.model.hidden, work.buffers["activations"]

        def on_device(resident: DeviceLinear, stored: Linear) -> DeviceLinear:
            bias = None if resident.bias is None else resident.bias[run]
            is_hot = run.stop <= self.cut.neurons
            return DeviceLinear(resident.matrix if is_hot else work.stream(stored, run), bias)

        def multiply(linear: DeviceLinear, outcome: int, transposed: bool = False) -> Launch:
            if self.experts:
                return self.experts.multiply(tokens, linear.matrix, run, outcome, transposed)
            if transposed:
                factors, sums = (activations, count, tokens, count), work.buffers["sums"]
                return work.multiply(factors, linear, range(width), outcome, sums, width, True)
            inputs = (work.buffers["inputs"], width, tokens, width)
            return work.multiply(inputs, linear, range(count), outcome, activations, count)

        multiply(on_device(self.gate, weights.gate), ACTIVATE)()
        if self.up and weights.up:
            multiply(on_device(self.up, weights.up), MULTIPLY)()
        multiply(on_device(replace(self.down, bias=None), weights.down), outcome, transposed=True)()
