"""How much each matrix matters, from a backward pass with one layer in memory at a time.

The loss is that of tokens drawn from the model's own predictions. Its squared gradients then
measure how fast the KL divergence grows with an error (the Fisher information).
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...data.traces import Sample
from ...predictors.ffn import FeedForward, Inputs, Tensors
from ...predictors.routing import Routing
from ...runtime.model.blocks import DOWN, GATE, UP
from ...runtime.model.spec import HEAD
from ..float_model import FloatModel, Project, positions_of, project_exactly

MATRICES = ("attention.qkv.weight", "attention.output.weight", GATE, UP, DOWN)
_HEAD_ROWS = 128  # of logits at a time
_HEAVIEST_TOKEN = 100  # times the median


@dataclass
class Sums:
    """Over tokens. An error E in a matrix costs about sum(rows[r] * E[r]' hessian E[r]) / 2."""

    hessians: Tensors = field(default_factory=dict)  # up shares the gate's
    rows: Tensors = field(default_factory=dict)
    ffn_outputs: float = 0  # |gradient|² times |residual|²

    def add(self, name: str, along: Tensor, across: Tensor, routing: Routing | None = None) -> None:
        """A token's gradient for the matrix is the outer product of `across` and `along`.

        Experts share a Hessian, so that one which few tokens reach is still quantised well.
        """
        squares, sizes = across.square(), along.square().sum(1)
        weights = squares.sum(1)
        rows = routing.total(squares * sizes[:, None]) if routing else sizes @ squares
        self.rows[name] = self.rows.get(name, 0) + rows
        # A first token can outweigh all the others together, and would leave them no say.
        heaviest = _HEAVIEST_TOKEN * (weights * sizes).median()
        weights = weights.minimum(heaviest / sizes.clamp(min=1e-30))
        scaled, key = along * weights.sqrt()[:, None], hessian_name(name)
        if key not in self.hessians:
            self.hessians[key] = along.new_zeros(along.shape[1], along.shape[1])
        self.hessians[key].addmm_(scaled.T, scaled)


def hessian_name(matrix: str) -> str:
    return GATE if matrix == UP else matrix


class _Products(TorchFunctionMode):
    """Notes the input and the output of each product with one of a layer's matrices."""

    def __init__(self, layer: Tensors) -> None:
        super().__init__()
        self.names = {id(layer[name]): name for name in MATRICES if name in layer}
        self.found: dict[str, tuple[Tensor, Tensor]] = {}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if len(args) > 1 and (name := self.names.get(id(args[1]))):
            self.found[name] = args[0].detach(), result
        return result


def through_head(model: FloatModel, hidden: Tensor, sums: Sums, seed: int) -> Tensor:
    """The gradient for the last layer's output."""
    generator, gradients = torch.Generator(hidden.device).manual_seed(seed), []
    for rows in hidden.split(_HEAD_ROWS):
        with torch.enable_grad():
            states = model.normalize_output(rows := rows.detach().requires_grad_())
            logits = model.logits(states)
        errors = logits.detach().softmax(-1)
        drawn = torch.multinomial(errors, 1, generator=generator)
        errors.scatter_add_(1, drawn, -torch.ones_like(errors[:, :1]))
        sums.add(HEAD, states.detach() * model.spec.logit_scale, errors)
        gradients += torch.autograd.grad(logits, rows, errors)
    return torch.cat(gradients)


def through_layer(
    model: FloatModel,
    index: int,
    layer: Tensors,
    samples: list[Sample],
    memory: Tensor | None,
    hidden: Tensor,
    gradient: Tensor,
    sums: Sums,
    project: Project = project_exactly,
) -> Tensor:
    """From the gradient for a layer's output, the one for its input `hidden`."""
    hidden = hidden.detach().requires_grad_()
    given: list[Inputs] = []

    def run_ffn(_: int, ffn: FeedForward, inputs: Inputs) -> Tensor:
        given.append(inputs)
        return ffn.output(ffn.normalize(inputs.residuals), inputs.routing)

    with torch.enable_grad(), _Products(layer) as products:
        output = model.run_layer(index, layer, hidden, samples, memory, run_ffn, project)
    inputs, outputs = zip(*products.found.values(), strict=True)
    result, *gradients = torch.autograd.grad(output, [hidden, *outputs], gradient)
    for name, x, slope in zip(products.found, inputs, gradients, strict=True):
        along, across = (slope, x) if name == DOWN else (x, slope)  # down is transposed
        sums.add(name, along, across, given[0].routing if name in (GATE, UP, DOWN) else None)
        if name == DOWN:  # position 0 always runs densely
            later = positions_of([sample.inputs for sample in samples]).to(slope.device) > 0
            sizes = given[0].residuals[later].detach().square().sum(1)
            sums.ffn_outputs += float(slope[later].square().sum(1) @ sizes)
    return result
