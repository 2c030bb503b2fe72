"""What a GPU needs for a mixture of experts, beside the neurons' rows."""

from ...model.weights import FeedForwardWeights
from .card import DeviceArray, DeviceMatrix, Launch
from .source import TILE, WARPS, WEIGHTINGS
from .workspace import Workspace, activation_of


class GpuExperts:
    def __init__(self, work: Workspace, weights: FeedForwardWeights, routes: bool) -> None:
        """Unless it `routes`, the routing comes from the CPU with the hidden states."""
        router = weights.router
        assert router
        self.work, self.spec, self.experts = work, weights.spec, router.experts
        self.source = work.normalized(None if router.experts.early else weights.norm)
        self.router = work.gpu.vector(router.matrix if routes else None)
        self.thresholds = work.gpu.vector(router.thresholds if routes else None)
        self.expert_of = work.gpu.vector(router.expert_of)
        self.members = work.gpu.vector(router.members()[0])

    def bind_route(self, tokens: int, sparse: bool) -> list[Launch]:
        work, experts, logits = self.work, self.experts, self.work.buffers["activations"]
        scoring = (*self.source, self.router, experts.scored, logits)
        counts = (experts.scored, experts.chosen, experts.shared)
        thresholds = self.thresholds if sparse else None
        choosing = (*counts, WEIGHTINGS.index(experts.weighting), thresholds, self._routing(tokens))
        return [
            work.gpu.bind("score_experts", (-(-experts.scored // WARPS), tokens), *scoring),
            work.gpu.bind("route", (tokens,), logits, *choosing),
        ]

    def multiply(
        self, tokens: int, matrix: DeviceMatrix, neurons: slice, outcome: int, transposed: bool
    ) -> Launch:
        """From `inputs` to `activations`, or if `transposed` from there to `sums`."""
        work, spec, count = self.work, self.spec, self.experts.count
        names = ("activations", "sums") if transposed else ("inputs", "activations")
        inputs, outputs = (work.buffers[name] for name in names)
        columns = spec.hidden if transposed else spec.expert_width
        grid = (count * -(-columns // TILE), -(-tokens // TILE))
        rows = (*matrix.arguments, neurons.start, neurons.stop)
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
