"""Which experts each token goes to.

A value for each neuron is held only for those that a token reaches, as [tokens, routed neurons]:
its experts' neurons side by side. An FFN without experts counts as one expert that takes every
token, so there that is all of its neurons.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from ..runtime.model.blocks import ExpertsSpec


@dataclass(frozen=True)
class Routing:
    count: int  # of all the experts
    experts: Tensor  # [tokens, routed], rising along a row
    weights: Tensor  # what each one's output is multiplied by

    @staticmethod
    def trivial(x: Tensor) -> "Routing":
        weights = x.new_ones(len(x), 1)
        return Routing(1, torch.zeros_like(weights, dtype=torch.long), weights)

    @staticmethod
    def choose(
        experts: ExpertsSpec,
        router: Tensor,
        x: Tensor,
        bias: Tensor | None = None,
        choice_bias: Tensor | None = None,
    ) -> "Routing":
        logits, gate = functional.linear(x, router, bias).tensor_split([experts.scored], 1)
        merits = logits if choice_bias is None else logits.sigmoid() + choice_bias
        chosen = merits.topk(experts.chosen).indices.sort().values
        if experts.weighting == "softmax":
            weights = logits.softmax(1).gather(1, chosen)
        elif experts.weighting == "normalized-softmax":
            weights = logits.gather(1, chosen).softmax(1)
        else:  # sigmoids themselves could all underflow
            weights = functional.logsigmoid(logits.gather(1, chosen)).softmax(1)
        shared = torch.arange(experts.scored, experts.count, device=x.device).expand(len(x), -1)
        gate = gate.sigmoid() if experts.shared_gate else x.new_ones(1, 1)
        weights = torch.cat([experts.scale * weights, gate.expand(shared.shape)], 1)
        return Routing(experts.count, torch.cat([chosen, shared], 1), weights)

    def __getitem__(self, tokens: slice | Tensor) -> "Routing":
        return Routing(self.count, self.experts[tokens], self.weights[tokens])

    @cached_property
    def visits(self) -> Tensor:
        """How many tokens each expert has."""
        return self.experts.flatten().bincount(minlength=self.count)

    @cached_property
    def by_expert(self) -> Tensor:
        """The places in the flattened `experts`: the first expert's, then the second's..."""
        return self.experts.flatten().argsort(stable=True)

    def pick(self, by_neuron: Tensor) -> Tensor:
        """From [neurons], what broadcasts to [tokens, routed neurons]."""
        if self.count == 1:
            return by_neuron
        # Unlike indexing, this has a gradient that does not depend on how threads are scheduled.
        return functional.embedding(self.experts, by_neuron.view(self.count, -1)).flatten(1)

    def total(self, values: Tensor) -> Tensor:
        """From [tokens, routed neurons], each neuron's sum."""
        if self.count == 1:
            return values.sum(0, dtype=torch.float32)
        rows = values.float().reshape(self.experts.numel(), -1)
        sums = rows.new_zeros(self.count, rows.shape[1])
        return sums.index_add_(0, self.experts.flatten(), rows).flatten()

    def weigh(self, values: Tensor) -> Tensor:
        """[tokens, routed neurons] times each one's expert's weight."""
        if self.count == 1:
            return values
        by_expert = values.unflatten(1, (self.weights.shape[1], -1))
        return (by_expert * self.weights[..., None]).flatten(1)
