"""The GPU's side of an FFN."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from ....solver.cost import Cut
from ...model.backend import Activity, Rows
from ...model.batch import Batch
from ...model.kv import padded_size
from ...model.weights import FeedForwardWeights, Linear
from ...placement.gpu_memory import PORTIONS
from .card import Launch
from .experts import GpuExperts
from .launches import Launcher
from .source import ACTIVATE, ADD, MULTIPLY, SET, TOGETHER
from .workspace import RELU, DeviceLinear, Source, Workspace, activation_of

_NO_UP = None, None, 0, None  # a matrix's arguments, and its bias
_NO_ROUTING = None, None, 0


class HotNeurons(Launcher):
    """Its result waits in `sums` until `merge`."""

    def __init__(
        self,
        work: Workspace,
        weights: FeedForwardWeights,
        cut: Cut,
        leads: bool,
        cold_weights: FeedForwardWeights | None = None,
    ) -> None:
        """If it `leads`, it also has any router and predictor. The CPU may have its own weights."""
        super().__init__(work.gpu)
        self.work, self.spec, self.weights, self.cut = work, weights.spec, weights, cut
        self.cold_weights = cold_weights or weights
        self.source = work.normalized(weights.norm, self.spec.hidden)
        self.activation = activation_of(self.spec)
        self.gate = work.linear(weights.gate, cut.gate_rows)
        self.up = work.linear(weights.up, cut.neurons) if weights.up else None
        self.down = work.linear(weights.down, cut.neurons)
        self.thresholds = work.gpu.vector(weights.gate_thresholds)
        self.contribution_thresholds = work.gpu.vector(weights.contribution_thresholds)
        self.experts = GpuExperts(work, weights, leads) if weights.router else None
        predictor = weights.predictor if leads else None
        self.predictor = predictor and (
            work.linear(predictor.features),
            work.linear(predictor.scores),
        )

    def route(self, batch: Batch) -> None:
        assert self.experts
        sparse = batch.mode == "sparse"
        self.launch(batch, "route", partial(self.experts.bind_route, len(batch), sparse))

    def add_biases(self, batch: Batch) -> None:
        assert self.experts
        self.launch(batch, "biases", partial(self.experts.bind_biases, len(batch)))

    def predict(self, batch: Batch) -> None:
        self.launch(batch, "predict", partial(self._bind_predict, len(batch)))

    def gates_of_cold_neurons(self, batch: Batch) -> None:
        rows = range(self.cut.neurons, self.cut.gate_rows)
        self.launch(batch, "gates", partial(self._bind_activate, batch, rows, True))

    def pack(self, batch: Batch, names: tuple[str, ...], unpack: bool = False) -> None:
        """The routed neurons' "scores" or "gates", into the packet's lists or back from them."""
        experts, tokens = self.experts, len(batch)
        assert experts

        def bind() -> list[Launch]:
            values = (getattr(self.work.packet, name)(tokens, self.spec.neurons) for name in names)
            return [experts.bind_packing(tokens, own, i, unpack) for i, own in enumerate(values)]

        self.launch(batch, (names, unpack), bind)

    def compute(self, batch: Batch, with_cold: bool = False) -> int:
        """Returns how many partial sums it leaves. `with_cold` streams the other neurons in."""
        if batch.mode == "prefill":
            return self._prefill(len(batch), with_cold)
        if portions := min(PORTIONS, -(-self.cut.neurons // 64)):
            self.launch(batch, "decode", partial(self._bind_decode, batch, portions))
        return portions

    def merge(
        self, batch: Batch, portions: int, keep: bool = True, with_bias: bool = False
    ) -> None:
        def bind() -> list[Launch]:
            work, hidden = self.work, Rows("hidden", self.spec.hidden)
            added = (self.down.bias if with_bias else None, work.buffers["sums"], portions)
            return [work.bind_elementwise("merge", len(batch), hidden, keep, *added)]

        if portions or with_bias:
            self.launch(batch, ("merge", keep, with_bias), bind)

    def add_activity(self, batch: Batch, row: int, activity: Activity) -> None:
        neurons, experts, sparse = self.spec.neurons, self.spec.expert_count, batch.mode == "sparse"
        self.work.bus.start_download(batch, 2 * neurons, experts)
        packet, tokens, hot = self.work.bus.finish_download(), len(batch), slice(self.cut.neurons)
        activity.activations[hot] = gates = packet.gates(tokens, neurons)[row * neurons :][hot]
        scores = packet.scores(tokens, neurons)[row * neurons :][hot]
        activity.selected[hot] = scores > 0 if sparse and self.weights.predictor else True
        if router := self.cold_weights.router:
            routing = packet.routing(tokens, experts)[row * experts :]
            activity.selected[hot] &= routing[router.expert_of[hot]] > 0
        thresholded = sparse and self.thresholds is not None
        passed = gates.view(np.int32) != 0  # a negative zero did: see `up_factor`
        activity.kept[hot] = passed if thresholded else activity.selected[hot]

    def _bind_predict(self, tokens: int) -> list[Launch]:
        assert self.predictor
        work, (first, second), neurons = self.work, self.predictor, self.spec.neurons
        width, scores = second.matrix.width, work.packet.scores(tokens, neurons)
        source = work.normalized(self.weights.predictor_norm, self.spec.hidden)
        features = Source(work.buffers["activations"], width, width, "rectified")
        launches = work.project_rows(source, tokens, first, range(width), features.values, width)
        if not self.experts:
            return launches + work.project_rows(
                features, tokens, second, range(neurons), scores, neurons
            )
        # As gates with a ReLU, since that kernel skips rows and only a score's sign matters.
        matrices = (*second.matrix.arguments, second.bias, *_NO_UP)
        selection = (None, None, None, *self.experts.selection(tokens))
        arguments = (*matrices, *selection, *RELU, True, 0, neurons, scores, neurons)
        return launches + work.bind_rows(
            "activate_rows", features, tokens, neurons, second, *arguments
        )

    def _bind_activate(self, batch: Batch, rows: range, gates_only: bool) -> list[Launch]:
        work, gate, up, neurons = self.work, self.gate, self.up, self.spec.neurons
        tokens, sparse = len(batch), batch.mode == "sparse"
        ups = (*up.matrix.arguments, up.bias) if up else _NO_UP
        scores = work.packet.scores(tokens, neurons) if sparse and self.weights.predictor else None
        routing = self.experts.selection(tokens) if self.experts else _NO_ROUTING
        thresholds = (self.thresholds, self.contribution_thresholds) if sparse else (None, None)
        output = (gates_only, rows.start, rows.stop, work.packet.gates(tokens, neurons), neurons)
        matrices = (*gate.matrix.arguments, gate.bias, *ups)
        arguments = (*matrices, scores, *thresholds, *routing, *self.activation, *output)
        return work.bind_rows("activate_rows", self.source, tokens, len(rows), gate, *arguments)

    def _bind_decode(self, batch: Batch, portions: int) -> list[Launch]:
        work, down, count, tokens = self.work, self.down.matrix, self.cut.neurons, len(batch)
        columns = 32 * (8 if down.format == "f16" else 16)  # of one warp
        grid = (-(-down.width // columns), portions * -(-tokens // TOGETHER))
        factors = (work.packet.gates(tokens, self.spec.neurons), self.spec.neurons, count)
        skip_zeros = batch.mode == "sparse" or self.experts is not None
        arguments = (down.width, *factors, skip_zeros, tokens, portions, work.buffers["sums"])
        kernel = "add_rows" if tokens == 1 else "add_rows_batch"
        launches = self._bind_activate(batch, range(count), False)
        return [*launches, self.gpu.bind(kernel, grid, *down.arguments, *arguments)]

    def _prefill(self, tokens: int, with_cold: bool) -> int:
        work, spec, hot = self.work, self.spec, self.cut.neurons
        linears = self.weights.gate, self.weights.up, self.weights.down
        step = min(work.uploader.run_rows(linear.matrix) for linear in linears if linear)
        starts = range(hot, spec.neurons, step) if with_cold else []
        runs = [range(hot)] * bool(hot)
        runs += [range(first, min(first + step, spec.neurons)) for first in starts]
        if not runs:
            return 0
        self.gpu.run([work.pack(self.source, tokens, self.gate.matrix.format)])
        if self.experts:
            self.gpu.run([self.experts.bind_visits(tokens)])
        for index, run in enumerate(runs):
            self._multiply_run(tokens, run, ADD if index else SET)
        return spec.experts.routed if spec.experts else 1

    def _multiply_run(self, tokens: int, run: range, outcome: int) -> None:
        work, weights, experts = self.work, self.cold_weights, self.experts
        stride = padded_size(self.spec.expert_width if experts else len(run))
        activations, sums = (
            (work.buffers["activations"], stride),
            (work.buffers["sums"], self.spec.hidden),
        )

        def multiply(
            linear: DeviceLinear, stored: Linear, outcome: int, down: bool = False
        ) -> None:
            own = slice(run.start, run.stop)
            is_hot = run.stop <= self.cut.neurons
            matrix = linear.matrix if is_hot else work.uploader.stream(stored.matrix, own)
            linear = DeviceLinear(matrix, None if linear.bias is None else linear.bias[own])
            source, target = (activations, sums) if down else (work.packed_for(matrix), activations)
            rows, groups = (run, experts.groups(tokens)) if experts else (range(len(run)), None)
            how = (down, outcome, self.activation, groups)
            self.gpu.run([work.multiply(source, target, tokens, linear, rows, *how)])

        multiply(self.gate, weights.gate, ACTIVATE)
        if self.up and weights.up:
            multiply(self.up, weights.up, MULTIPLY)
        multiply(replace(self.down, bias=None), weights.down, outcome, down=True)
