"""What a GPU needs for a mixture of experts, beside the neurons' rows."""

from ..model.weights import Norm, Router
from .gpu import DeviceArray, DeviceMatrix, Launch
from .source import TILE, WARPS, WEIGHTINGS
from .workspace import Workspace


class GpuExperts:
    def __init__(self, work: Workspace, router: Router, norm: Norm | None, routes: bool) -> None:
        """Unless it `routes`, the routing comes from the CPU with the hidden states."""
        self.work, self.experts = work, router.experts
        self.source = work.normalized(None if router.experts.early else norm)
        self.router = work.gpu.vector(router.matrix if routes else None)
        self.expert_of = work.gpu.vector(router.expert_of)
        self.members = work.gpu.vector(router.members()[0])

    def bind_route(self, tokens: int) -> list[Launch]:
        work, experts, logits = self.work, self.experts, self.work.buffers["activations"]
        scoring = (*self.source, self.router, experts.count, logits)
        choosing = (experts.count, experts.routed, WEIGHTINGS.index(experts.weighting))
        return [
            work.gpu.bind("score_experts", (-(-experts.count // WARPS), tokens), *scoring),
            work.gpu.bind("route", (tokens,), logits, *choosing, work.packet.routing(tokens)),
        ]

    def multiply(
        self, tokens: int, matrix: DeviceMatrix, neurons: slice, outcome: int, transposed: bool
    ) -> Launch:
        """From `inputs` to `activations`, or if `transposed` from there to `sums`."""
        work, model, count = self.work, self.work.model, self.experts.count
        names = ("activations", "sums") if transposed else ("inputs", "activations")
        inputs, outputs = (work.buffers[name] for name in names)
        columns = model.hidden if transposed else model.expert_width
        grid = (count * -(-columns // TILE), -(-tokens // TILE))
        rows = (*matrix.arguments, neurons.start, neurons.stop)
        groups = (self.members, count, model.expert_width, work.packet.routing(tokens))
        result = (transposed, outcome, *work.activation, outputs)
        arguments = (inputs, tokens, model.hidden, *rows, *groups, *result)
        return work.gpu.bind("multiply_experts", grid, *arguments)

    @property
    def selection(self) -> tuple[DeviceArray, DeviceArray]:
        """For `fire`."""
        return self.expert_of, self.work.packet.routing(1)
