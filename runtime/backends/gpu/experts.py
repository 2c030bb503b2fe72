"""What a GPU needs for a mixture of experts, beside the neurons' rows."""

import numpy as np

from ...model.backend import Rows
from ...model.weights import FeedForwardWeights
from .card import DeviceArray, Launch
from .source import THREADS, TILE, WARPS, WEIGHTINGS
from .workspace import DeviceLinear, Workspace, activation_of


class GpuExperts:
    def __init__(self, work: Workspace, weights: FeedForwardWeights, routes: bool) -> None:
        """Unless it `routes`, the routing comes from the CPU with the hidden states."""
        router = weights.router
        assert router
        self.work, self.spec, self.experts = work, weights.spec, router.experts
        self.source = work.normalized(None if router.experts.early else weights.norm)
        if routes:
            self.router = work.gpu.vector(router.matrix), work.gpu.vector(router.bias)
            self.choice_bias = work.gpu.vector(router.choice_bias)
            self.thresholds = work.gpu.vector(router.thresholds)
            self.biases = work.gpu.vector(router.expert_biases)
        self.expert_of = work.gpu.vector(router.expert_of)
        self._by_expert = router.members()[0].reshape(self.experts.count, -1)
        self.members = work.gpu.vector(self._by_expert)

    def bind_route(self, tokens: int, sparse: bool) -> list[Launch]:
        work, experts, scores = self.work, self.experts, self.work.buffers["activations"]
        rows = experts.scored + experts.shared_gate
        scoring = (*self.source.arguments, *self.router, rows, self.choice_bias, experts.scored)
        counts = (rows, experts.scored, experts.chosen, experts.shared)
        weighing = (WEIGHTINGS.index(experts.weighting), float(experts.scale))
        choosing = (*counts, *weighing, self.thresholds if sparse else None, self._routing(tokens))
        return [
            work.gpu.bind("score_experts", (-(-rows // WARPS), tokens), *scoring, scores),
            work.gpu.bind("route", (tokens,), scores, *choosing),
        ]

    def bind_biases(self, tokens: int) -> list[Launch]:
        hidden = Rows("hidden", self.spec.hidden)
        weighted = (self.biases, self._routing(tokens), self.experts.count)
        return [self.work.bind_elementwise("add_expert_biases", tokens, hidden, *weighted)]

    def routed_neurons(self, routing: np.ndarray) -> np.ndarray:
        """For one token's routing, in the order in which their values are packed."""
        return self._by_expert[routing > 0].ravel()

    def bind_packing(self, values: DeviceArray, index: int, unpack: bool = False) -> Launch:
        """Between `values`, one for each neuron, and the packet's list of that index."""
        work, width = self.work, self.spec.expert_width
        lists = (values, work.packet.packed(self.spec, index), unpack)
        groups = (self.members, width, self._routing(1), self.experts.count)
        grid = (-(-width // THREADS), self.experts.routed)
        return work.gpu.bind("pack_routed", grid, *lists, *groups)

    def multiply(
        self, tokens: int, linear: DeviceLinear, neurons: slice, outcome: int, transposed: bool
    ) -> Launch:
        """From `inputs` to `activations`, or if `transposed` from there to `sums`."""
        work, spec, count = self.work, self.spec, self.experts.count
        names = ("activations", "sums") if transposed else ("inputs", "activations")
        inputs, outputs = (work.buffers[name] for name in names)
        columns = spec.hidden if transposed else spec.expert_width
        grid = (count * -(-columns // TILE), -(-tokens // TILE))
        rows = (*linear.matrix.arguments, linear.bias, neurons.start, neurons.stop)
        groups = (self.members, count, spec.expert_width, self._routing(tokens))
        result = (transposed, outcome, *activation_of(spec), outputs)
        arguments = (inputs, tokens, spec.hidden, *rows, *groups, *result)
        return work.gpu.bind("multiply_experts", grid, *arguments)

    @property
    def selection(self) -> tuple[DeviceArray, DeviceArray]:
        """For `activate_rows`."""
        return self.expert_of, self._routing(1)

    def _routing(self, tokens: int) -> DeviceArray:
        return self.work.packet.routing(tokens, self.experts.count)
