"""Attention, the head and an FFN's hot neurons, on a GPU."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import numpy as np

from ....solver.cost import Cut
from ...model.backend import Activity, Rows
from ...model.batch import Batch
from ...model.blocks import AttentionSpec
from ...model.weights import AttentionWeights, FeedForwardWeights, Linear, Matrix, Norm
from ...placement.gpu_memory import PORTIONS
from .card import DeviceArray, Launch
from .experts import GpuExperts
from .launches import Launcher
from .source import ACTIVATE, ADD, CAUSAL, MULTIPLY, PREPARATIONS, SET, THREADS
from .workspace import RELU, DeviceLinear, Source, Workspace, activation_of

_NO_UP = None, None, 0, None  # a matrix's arguments, and its bias


class GpuKeysAndValues:
    """One attention block's state, laid out as attention.cu says."""

    def __init__(self, work: Workspace, spec: AttentionSpec) -> None:
        self.gpu, self.heads = work.gpu, 2 * spec.kv_heads
        self.capacity = spec.capacity(work.context)
        size = msgspec.structs.replace(spec, kv="f16").state_bytes(work.context)
        self.halves: DeviceArray = work.gpu.allocate(size // 2, np.uint16)
        self.width = size // 2 // self.heads // self.capacity

    def copy_from(self, other: GpuKeysAndValues, length: int) -> None:
        stride = self.halves.nbytes // 2 // self.heads
        if count := stride // self.capacity * min(length, self.capacity):
            self.gpu.use()
            grid = (-(-count // THREADS), self.heads)
            self.gpu.bind("copy_heads", grid, other.halves, self.halves, stride, count)()

    def save(self, length: int) -> np.ndarray:
        """All of it, in one transfer: only a window's ring is saved, and that is small."""
        self.gpu.use()
        return self.halves.get(stream=self.gpu.stream)

    def load(self, saved: np.ndarray) -> None:
        self.gpu.copy_in(self.halves, saved)

    def read_rows(self, first: int, count: int) -> np.ndarray:
        self.gpu.use()
        runs = [run.get(stream=self.gpu.stream) for run in self._runs(first, count)]
        return np.reshape(runs, (self.heads, count, self.width))

    def write_rows(self, first: int, rows: np.ndarray) -> None:
        for run, values in zip(self._runs(first, rows.shape[1]), rows, strict=True):
            self.gpu.copy_in(run, values.ravel())

    def _runs(self, first: int, count: int) -> list[DeviceArray]:
        """Those rows of each head."""
        starts = (head * self.capacity + first for head in range(self.heads))
        return [self.halves[row * self.width : (row + count) * self.width] for row in starts]


class GpuAttention(Launcher):
    def __init__(self, work: Workspace, weights: AttentionWeights) -> None:
        super().__init__(work)
        self.spec, self.name, self.deferred = weights.spec, weights.name, weights.deferred
        self.source = work.normalized(weights.norm)
        self.qkv, self.output = work.linear(weights.qkv), work.linear(weights.output)
        self.position_bias = work.gpu.vector(weights.position_bias)
        self.sinks = work.gpu.vector(weights.sinks)
        # Each one's gain, bias and length, and how many runs of such lengths a token has.
        self.head_norms, self.normalized_runs = list[Any](), 0
        sizes = (self.spec.query_rows, self.spec.key_rows, self.spec.key_rows)
        for norm, rows in zip(weights.head_norms, sizes, strict=True):
            self.head_norms += (
                (*work.norm_vectors(norm), len(norm.gain)) if norm else (None, None, 0)
            )
            self.normalized_runs += rows // len(norm.gain) if norm else 0

    def new_state(self) -> GpuKeysAndValues:
        return GpuKeysAndValues(self.work, self.spec)

    def store(self, batch: Batch) -> None:
        self._run(batch, True, None)

    def attend(self, batch: Batch) -> None:
        causal, stores = self.spec.causal, self.spec.causal and self.spec.lender is None
        self._run(batch, stores, CAUSAL if causal else batch.caches[0].source_length)

    def finish(self, batch: Batch) -> None:
        """The mixed values have waited in their buffer, which an FFN does not touch."""
        self.launch(len(batch), "finish", lambda: self._bind_output(len(batch)))

    def _run(self, batch: Batch, store: bool, visible: int | None) -> None:
        """Store the batch's keys and values if `store`, then attend unless `visible` is None."""
        tokens, key = len(batch), (batch.caches[0].states[self.name], store, visible)
        self.launch(tokens, key, lambda: self._bind(tokens, *key))

    def _bind(
        self, tokens: int, state: GpuKeysAndValues, store: bool, visible: int | None
    ) -> list[Launch]:
        work, spec, qkv = self.work, self.spec, self.work.buffers["qkv"]
        queries, width = spec.query_rows, spec.qkv_rows
        stop = width if store or spec.gated else queries
        rows = range(queries if visible is None else 0, stop)
        launches = work.project(self.source, tokens, self.qkv, rows, qkv, width)

        if self.normalized_runs:
            grid, parts = (self.normalized_runs, tokens), (qkv, width, queries, spec.key_rows)
            norms = (PREPARATIONS.index(spec.norm.kind), float(spec.norm.epsilon), *self.head_norms)
            launches.append(work.gpu.bind("normalize_heads", grid, *parts, *norms))
        sizes = (width, spec.heads, spec.kv_heads, spec.head_size)
        table = work.rotary_tables[spec.rotary] if spec.rotary else None
        positions = (spec.rotated, state.capacity, work.packet.position)
        heads = (qkv, table, state.halves, *sizes, *positions)
        fused = store and tokens == 1 and visible is not None
        if store and not fused:
            launches.append(work.gpu.bind("store_heads", (spec.kv_heads, tokens), *heads))
        if visible is None:
            return launches
        scaling = (float(spec.scale), float(spec.score_growth), spec.growth_period)
        scoring = (*scaling, float(spec.score_cap), self.position_bias, spec.max_distance)
        mixing = (self.sinks, spec.gated, work.buffers["mixed"])
        attend = (*heads, fused, visible, spec.window, *scoring, *mixing)
        launches.append(work.gpu.bind("attend", (spec.heads, tokens), *attend))
        return launches if self.deferred else launches + self._bind_output(tokens)

    def _bind_output(self, tokens: int) -> list[Launch]:
        work, rows = self.work, range(self.spec.hidden)
        mixed = Source(work.buffers["mixed"], self.spec.query_rows, self.spec.query_rows)
        hidden = work.packet.hidden(tokens)
        return work.project(mixed, tokens, self.output, rows, hidden, len(rows), True)


class GpuHead(Launcher):
    def __init__(self, work: Workspace, norm: Norm | None, matrix: Matrix) -> None:
        super().__init__(work)
        self.source, self.linear = work.normalized(norm), work.linear(Linear(matrix))
        self.pinned = work.gpu.cupyx.empty_pinned(matrix.rows, np.float32)

    def logits(self, batch: Batch) -> np.ndarray:
        work, rows, logits = self.work, range(len(self.pinned)), self.work.buffers["logits"]

        def bind() -> list[Launch]:
            last = self.source.from_token(len(batch) - 1)
            return work.project(last, 1, self.linear, rows, logits)

        self.launch(len(batch), "logits", bind)
        logits.get(stream=work.gpu.stream, out=self.pinned, blocking=False)
        work.gpu.stream.synchronize()
        return self.pinned[None]


class HotNeurons(Launcher):
    """The GPU's side of an FFN. Its result waits in `sums` until `merge`."""

    def __init__(self, work: Workspace, weights: FeedForwardWeights, cut: Cut, leads: bool) -> None:
        """If it `leads`, it also has any router and predictor."""
        super().__init__(work)
        self.spec, self.weights, self.cut = weights.spec, weights, cut
        self.source = work.normalized(weights.norm, self.spec.hidden)
        self.activation = activation_of(self.spec)
        self.gate = work.linear(weights.gate, cut.gate_rows)
        self.up = work.linear(weights.up, cut.neurons) if weights.up else None
        self.down = work.linear(weights.down, cut.neurons)
        self.thresholds = work.gpu.vector(weights.gate_thresholds)
        self.contribution_thresholds = work.gpu.vector(weights.contribution_thresholds)
        self.gates = work.packet.gates(self.spec.neurons)
        self.scores = work.packet.scores(self.spec.neurons)
        self.experts = GpuExperts(work, weights, leads) if weights.router else None
        if leads and (predictor := weights.predictor):
            self.predictor = work.linear(predictor.features), work.linear(predictor.scores)

    def route(self, batch: Batch) -> None:
        assert self.experts
        tokens, sparse = len(batch), batch.mode == "sparse"
        self.launch(tokens, ("route", sparse), partial(self.experts.bind_route, tokens, sparse))

    def add_biases(self, batch: Batch) -> None:
        assert self.experts
        self.launch(len(batch), "biases", partial(self.experts.bind_biases, len(batch)))

    def predict(self, batch: Batch) -> None:
        work, (features, scores) = self.work, self.predictor

        def bind() -> list[Launch]:
            width = scores.matrix.width
            source = work.normalized(self.weights.predictor_norm, self.spec.hidden)
            first = work.project(source, 1, features, range(width), work.buffers["activations"])
            rectified = Source(work.buffers["activations"], width, width, "rectified")
            if self.experts:
                return [*first, self._bind_routed_scores(rectified, scores)]
            return first + work.project(rectified, 1, scores, range(self.spec.neurons), self.scores)

        self.launch(1, "predict", bind)

    def gates_of_cold_neurons(self, batch: Batch) -> None:
        rows, sparse = range(self.cut.neurons, self.cut.gate_rows), batch.mode == "sparse"
        self.launch(1, ("gates", sparse), lambda: [self._bind_activate(rows, sparse, True)])

    def pack(self, names: tuple[str, ...], unpack: bool = False) -> None:
        """The routed neurons' "scores" or "gates", into the packet's lists or back from them."""
        experts, values = self.experts, {"scores": self.scores, "gates": self.gates}
        assert experts

        def bind() -> list[Launch]:
            return [experts.bind_packing(values[n], i, unpack) for i, n in enumerate(names)]

        self.launch(1, (names, unpack), bind)

    def compute(self, batch: Batch, with_cold: bool = False) -> int:
        """Returns how many partial sums it leaves. `with_cold` streams the other neurons in."""
        if len(batch) > 1:
            return self._prefill(len(batch), with_cold)
        portions, sparse = min(PORTIONS, -(-self.cut.neurons // 64)), batch.mode == "sparse"
        if portions:
            self.launch(1, ("token", sparse), lambda: self._bind_token(sparse, portions))
        return portions

    def merge(
        self, batch: Batch, portions: int, keep: bool = True, with_bias: bool = False
    ) -> None:
        work, tokens, width = self.work, len(batch), self.spec.hidden

        def bind() -> list[Launch]:
            added = (self.down.bias if with_bias else None, work.buffers["sums"], portions)
            return [work.bind_elementwise("merge", tokens, Rows("hidden", width), keep, *added)]

        if portions or with_bias:
            self.launch(tokens, ("merge", keep, with_bias), bind)

    def add_activity(self, batch: Batch, activity: Activity) -> None:
        neurons, experts, sparse = self.spec.neurons, self.spec.expert_count, batch.mode == "sparse"
        self.work.start_download(1, 2 * neurons, experts)
        packet, hot = self.work.finish_download(), slice(self.cut.neurons)
        activity.activations[hot] = gates = packet.gates(neurons)[hot]
        predicted = sparse and self.weights.predictor
        activity.selected[hot] = packet.scores(neurons)[hot] > 0 if predicted else True
        if router := self.weights.router:
            activity.selected[hot] &= packet.routing(1, experts)[router.expert_of[hot]] > 0
        thresholded = sparse and self.thresholds is not None
        passed = gates.view(np.int32) != 0  # a negative zero did: see `up_factor`
        activity.kept[hot] = passed if thresholded else activity.selected[hot]

    def _bind_routed_scores(self, features: Source, scores: DeviceLinear) -> Launch:
        """As gates with a ReLU, since that kernel skips rows and only a score's sign matters."""
        assert self.experts
        matrices = (*scores.matrix.arguments, scores.bias, *_NO_UP)
        selection = (None, None, None, *self.experts.selection)
        output = (*RELU, True, 0, self.spec.neurons, self.scores)
        arguments = (*features.arguments, *matrices, *selection, *output)
        return self.work.bind_rows("activate_rows", self.spec.neurons, scores.matrix, *arguments)

    def _bind_activate(self, rows: range, sparse: bool, gates_only: bool) -> Launch:
        work, gate, up = self.work, self.gate, self.up
        ups = (*up.matrix.arguments, up.bias) if up else _NO_UP
        scores = self.scores if sparse and self.weights.predictor else None
        routing = self.experts.selection if self.experts else (None, None)
        thresholds = (self.thresholds, self.contribution_thresholds) if sparse else (None, None)
        selection = (scores, *thresholds, *routing)
        output = (*self.activation, gates_only, rows.start, rows.stop, self.gates)
        matrices = (*gate.matrix.arguments, gate.bias, *ups)
        arguments = (*self.source.arguments, *matrices, *selection, *output)
        return work.bind_rows("activate_rows", len(rows), gate.matrix, *arguments)

    def _bind_token(self, sparse: bool, portions: int) -> list[Launch]:
        work, down, count = self.work, self.down.matrix, self.cut.neurons
        columns = 32 * {"f16": 8, "q8_0": 16}.get(down.format, 32)  # of one warp
        grid = (-(-down.width // columns), portions)
        skip_zeros = sparse or self.experts is not None
        arguments = (down.width, self.gates, count, skip_zeros, work.buffers["sums"])
        return [
            self._bind_activate(range(count), sparse, False),
            work.gpu.bind("add_rows", grid, *down.arguments, *arguments),
        ]

    def _prefill(self, tokens: int, with_cold: bool) -> int:
        work, spec, hot = self.work, self.spec, self.cut.neurons
        linears = self.weights.gate, self.weights.up, self.weights.down
        step = min(work.streamed_rows(linear) for linear in linears if linear)
        starts = range(hot, spec.neurons, step) if with_cold else []
        runs = [slice(0, hot)] * bool(hot)
        runs += [slice(first, min(first + step, spec.neurons)) for first in starts]
        if not runs:
            return 0
        work.prepare(self.source, tokens, self.gate.matrix.format)()
        for index, run in enumerate(runs):
            self._multiply_run(tokens, run, ADD if index else SET)
        return spec.experts.routed if spec.experts else 1

    def _multiply_run(self, tokens: int, run: slice, outcome: int) -> None:
        work, weights, count = self.work, self.weights, run.stop - run.start
        width, activations = self.spec.hidden, work.buffers["activations"]

        def on_device(resident: DeviceLinear, stored: Linear) -> DeviceLinear:
            bias = None if resident.bias is None else resident.bias[run]
            is_hot = run.stop <= self.cut.neurons
            return DeviceLinear(resident.matrix if is_hot else work.stream(stored, run), bias)

        def multiply(linear: DeviceLinear, outcome: int, transposed: bool = False) -> Launch:
            if self.experts:
                return self.experts.multiply(tokens, linear, run, outcome, transposed)
            if transposed:
                factors, sums = (activations, count, tokens, count), work.buffers["sums"]
                return work.multiply(factors, linear, range(width), outcome, sums, width, True)
            inputs = (work.buffers["inputs"], width, tokens, width)
            output = (outcome, activations, count)
            return work.multiply(inputs, linear, range(count), *output, activation=self.activation)

        multiply(on_device(self.gate, weights.gate), ACTIVATE)()
        if self.up and weights.up:
            multiply(on_device(self.up, weights.up), MULTIPLY)()
        multiply(on_device(replace(self.down, bias=None), weights.down), outcome, transposed=True)()
