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
from ...predictors.options import FEWEST_VISITS
from ...predictors.products import gram, product, routed_products
from ...predictors.routing import Routing
from ...runtime.model.blocks import DOWN, GATE, UP, FeedForwardSpec
from ...runtime.model.spec import HEAD, LayerSpec
from ..float_model import LOGIT_ROWS, FloatModel, Project, positions_of, project_exactly

_DENSE = (
    "attention.qkv attention.output mixer.input mixer.output mlp.gate mlp.up mlp.output "
    "ffn.to_latent ffn.from_latent"
)
_NEURONS = GATE, UP, DOWN
MATRICES = (*(f"{name}.weight" for name in _DENSE.split()), *_NEURONS)
_SAME_INPUT = {UP: GATE, "mlp.up.weight": "mlp.gate.weight"}
_HEAVIEST_TOKEN = 100  # times the median


@dataclass
class Sums:
    """Over tokens. An error E in a matrix costs about sum(rows[r] * E[r]' hessian E[r]) / 2."""

    hessians: Tensors = field(default_factory=dict)  # up shares the gate's
    rows: Tensors = field(default_factory=dict)
    ffn_outputs: float = 0  # |gradient|² times |residual|²
    visits: Tensor | None = None  # to each expert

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
        key = hessian_name(name)
        self.hessians[key] = gram(along * weights.sqrt()[:, None]).add_(self.hessians.get(key, 0))

    def cautious_rows(self, name: str) -> Tensor:
        """Other text may favour a rare expert, so the visits that it lacks count as typical."""
        if self.visits is None or name not in _NEURONS:
            return self.rows[name]
        rows, visits = self.rows[name].view(len(self.visits), -1), self.visits.float()
        lacking = (visits.mean().clamp(max=FEWEST_VISITS) - visits).clamp(min=0)
        return (rows + lacking[:, None] * rows.mean() / visits.mean()).flatten()


def hessian_name(matrix: str) -> str:
    return _SAME_INPUT.get(matrix, matrix)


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
        if len(args) > 1:
            several = function is routed_products
            for weight, own in (
                zip(args[1], result, strict=True) if several else [(args[1], result)]
            ):
                if name := self.names.get(id(weight)):
                    self.found[name] = args[0].detach(), own
        return result


class _GradientOnly(torch.autograd.Function):
    """In place of a product with down, whose result nothing would read."""

    @staticmethod
    def forward(context: Any, activations: Tensor, down: Tensor) -> Tensor:
        context.down = down
        return activations.new_zeros(len(activations), down.shape[1])

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return product(gradients[0], context.down), None


def _ends_with_down(spec: LayerSpec, layer: Tensors) -> bool:
    """Whether a plain FFN's result is just added to the layer's."""
    ffn, norms = spec.blocks[-1], {f"ffn.{name}_norm.gain" for name in ("output", "sum", "post")}
    plain = isinstance(ffn, FeedForwardSpec) and not (ffn.experts or ffn.outer)
    return plain and not norms & layer.keys()


def through_head(model: FloatModel, hidden: Tensor, sums: Sums, seed: int) -> Tensor:
    """The gradient for the last layer's output."""
    generator, gradients = torch.Generator(hidden.device).manual_seed(seed), []
    for rows in hidden.split(LOGIT_ROWS):
        with torch.enable_grad():
            states = model.normalize_output(rows := rows.detach().requires_grad_())
            logits = model.logits(states)
        errors = logits.detach().softmax(-1)
        chances = torch.rand(len(rows), 1, generator=generator, device=rows.device)
        drawn = torch.searchsorted(errors.cumsum(1), chances).clamp(max=errors.shape[1] - 1)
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
        activations = ffn.activations(ffn.normalize(inputs.residuals), inputs.routing)
        if not _ends_with_down(model.spec.decoder[index], layer):
            return ffn.down(activations, inputs.routing)
        output = _GradientOnly.apply(activations, layer[DOWN])
        products.found[DOWN] = activations.detach(), output
        return output

    with torch.enable_grad(), _Products(layer) as products:
        output = model.run_layer(index, layer, hidden, samples, memory, run_ffn, project)
    inputs, outputs = zip(*products.found.values(), strict=True)
    result, *gradients = torch.autograd.grad(output, [hidden, *outputs], gradient)
    for name, x, slope in zip(products.found, inputs, gradients, strict=True):
        along, across = (slope, x) if name == DOWN else (x, slope)  # down is transposed
        sums.add(
            name,
            along,
            across,
            given[0].routing if name in _NEURONS and given[0].routing.count > 1 else None,
        )
        if name == DOWN:  # position 0 always runs densely
            later = positions_of([sample.inputs for sample in samples]).to(slope.device) > 0
            sizes = given[0].residuals[later].detach().square().sum(1)
            sums.ffn_outputs += float(slope[later].square().sum(1) @ sizes)
            visits = given[0].routing.visits
            sums.visits = visits if sums.visits is None else sums.visits + visits
    return result
