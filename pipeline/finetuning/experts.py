"""A trainable mixture of experts: a fixed router, and an `Ffn` for each expert."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...predictors.routing import Routing
from ...runtime.model.blocks import FeedForwardSpec
from .ffn import ENOUGH_TOKENS, Activation, Ffn


class Experts(nn.Module):
    """The router is not trained: nothing here would keep its load balanced."""

    router: Tensor

    def __init__(self, spec: FeedForwardSpec, activation: Activation) -> None:
        super().__init__()
        assert spec.experts
        self.spec, shape = spec.experts, (spec.hidden, spec.expert_width, spec.gated, spec.bias)
        self.units = [Ffn(*shape, activation) for _ in range(spec.expert_count)]
        self.experts = nn.ModuleList(self.units)
        self.register_buffer("router", torch.empty(self.spec.scored, spec.hidden, device="meta"))
        # Of the latest call, among the routed neurons:
        self.firing, self.l1 = torch.ones(()), torch.zeros(())

    def deal(self, x: Tensor, fewest: int) -> Iterator[tuple[Ffn, int, Tensor, Tensor]]:
        """Each expert, how many tokens are routed to it, their rows of `x`, and their weights.

        One with under `fewest` borrows those that came nearest to choosing it, at no weight.
        """
        routing = Routing.choose(self.spec, self.router, x)
        weights = routing.weights.new_zeros(len(x), self.spec.count)
        weights = weights.scatter(1, routing.experts, routing.weights)
        scores = functional.linear(x.detach(), self.router).float().log_softmax(1)
        nearness = functional.pad(scores, (0, self.spec.shared))
        order = nearness.scatter(1, routing.experts, 1).T.argsort(descending=True, stable=True)
        for index, (expert, own) in enumerate(
            zip(self.units, routing.visits.tolist(), strict=True)
        ):
            rows = order[index, : max(own, fewest)]
            yield expert, own, rows, weights[rows, index, None]

    def forward(self, hidden: Tensor) -> Tensor:
        x = hidden.flatten(0, -2)
        output = torch.zeros_like(x, dtype=torch.float32)
        # With borrowed tokens every expert's gates have a spread, and its weights a gradient,
        # which several processes need in order to average them.
        for expert, own, rows, weights in self.deal(x, ENOUGH_TOKENS if self.training else 0):
            if len(rows):
                output.index_add_(0, rows, expert(x.index_select(0, rows), weights).float())
            expert.tokens = own
        routed, total = [unit for unit in self.units if unit.tokens], len(x) * self.spec.routed
        self.firing = torch.stack([unit.firing * unit.tokens for unit in routed]).sum() / total
        self.l1 = torch.stack([unit.l1 * unit.tokens for unit in routed]).sum() / total
        return output.to(x.dtype).view_as(hidden)

    def steer(self, firing: Tensor, wanted: float, rate: float = 1) -> None:
        """By the layer's share, so that some experts may be more active than others."""
        for unit in self.units:
            unit.steer(firing, wanted, rate * unit.trust)
