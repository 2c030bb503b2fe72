"""What a GPU needs for a mixture of experts, beside the neurons' rows."""

import numpy as np

from ...model.backend import Rows
from ...model.weights import FeedForwardWeights
from .card import DeviceArray, Launch
from .source import THREADS, WARPS, WEIGHTINGS
from .workspace import Groups, Workspace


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
        self.by_expert = router.members()[0].reshape(self.experts.count, -1)
        self.members = work.gpu.vector(self.by_expert)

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
        return self.by_expert[routing > 0].ravel()

    def bind_packing(self, tokens: int, values: DeviceArray, index: int, unpack: bool) -> Launch:
        """Between `values`, one for each neuron, and the packet's list of that index."""
        work, width, slots = self.work, self.spec.expert_width, self.experts.routed
        lists = (values, work.packet.packed(tokens, self.spec, index), unpack)
        groups = (self.members, width, self._routing(tokens), self.experts.count, slots)
        return work.gpu.bind("pack_routed", (-(-width // THREADS), tokens * slots), *lists, *groups)

    def bind_visits(self, tokens: int) -> Launch:
        arguments = (self._routing(tokens), tokens, self.work.buffers["visits"])
        return self.work.gpu.bind("list_visits", (self.experts.count,), *arguments)

    def groups(self, tokens: int) -> Groups:
        """After `bind_visits`."""
        sizes = self.experts.count, self.spec.expert_width
        return Groups(self.work.buffers["visits"], self.members, *sizes, self._routing(tokens))

    def selection(self, tokens: int) -> tuple[DeviceArray, DeviceArray, int]:
        """For `activate_rows`."""
        return self.expert_of, self._routing(tokens), self.experts.count

    def _routing(self, tokens: int) -> DeviceArray:
        return self.work.packet.routing(tokens, self.experts.count)
