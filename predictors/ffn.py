"""An FFN in float, and a selection of its neurons, as the runtime computes them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import wrap_torch_function

from ..runtime.model.blocks import (
    CHOICE_BIAS,
    DOWN,
    EXPERT_BIASES,
    ROUTER,
    ROUTER_BIAS,
    SEGMENT,
    FeedForwardSpec,
    NormSpec,
)
from .routing import Routing

Tensors = dict[str, Tensor]

ROWS_AT_ONCE = 1024  # bounds the [tokens, neurons] temporaries
_HAS_ONEDNN = torch.backends.mkldnn.is_available()
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
    "relu2": lambda x: x.relu().square(),
    "drelu": functional.relu,
}


def activate(spec: FeedForwardSpec, x: Tensor) -> Tensor:
    if spec.activation == "fatrelu":
        return x.masked_fill(x < spec.activation_threshold, 0)
    if spec.activation == "clamped":
        x = x.clamp(max=spec.activation_threshold)
        return x * (1.702 * x).sigmoid()
    return ACTIVATIONS[spec.activation](x)


def activate_ups(spec: FeedForwardSpec, ups: Tensor) -> Tensor:
    if spec.activation == "clamped":
        return 1 + ups.clamp(-spec.activation_threshold, spec.activation_threshold)
    return ups.relu() if spec.activation == "drelu" else ups


def linear(tensors: Tensors, name: str, x: Tensor) -> Tensor:
    return product(x, tensors[f"{name}.weight"], tensors.get(f"{name}.bias"))


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A large float32 one goes to oneDNN: on AMD processors MKL reaches only half its speed."""
    exact = torch.get_float32_matmul_precision() == "highest" and x.dtype == torch.float32
    large = x.numel() * len(weight) >= 2**30 and weight.is_contiguous()
    if exact and large and x.is_cpu and _HAS_ONEDNN and not torch.is_grad_enabled():
        return functional.linear(x.to_mkldnn(), weight, bias).to_dense()
    return functional.linear(x, weight, bias)


def normalize(spec: NormSpec | None, tensors: Tensors, name: str, x: Tensor) -> Tensor:
    """`x` itself where the model has no such norm."""
    gain, bias = tensors.get(f"{name}.gain"), tensors.get(f"{name}.bias")
    if gain is None or spec is None:
        return x
    if spec.kind == "layer":
        return functional.layer_norm(x, gain.shape, gain, bias, spec.epsilon)
    return functional.rms_norm(x, list(gain.shape), gain, spec.epsilon)


# These two are single operations to a torch function mode, which is how gradients are watched.
@wrap_torch_function(lambda x, *_: (x,))
def routed_product(x: Tensor, weight: Tensor, routing: Routing) -> Tensor:
    """With the rows of each token's experts only."""
    if routing.count == 1:
        return product(x, weight)
    inputs = x.index_select(0, routing.by_expert // routing.experts.shape[1])
    return _each_by_its_expert(inputs, weight.chunk(routing.count), routing).flatten(1)


@wrap_torch_function(lambda factors, *_: (factors,))
def routed_sum(factors: Tensor, rows: Tensor, routing: Routing) -> Tensor:
    """For each token, its experts' rows times their factors, added up."""
    if routing.count == 1:
        return product(factors, rows.T)
    inputs = factors.reshape(routing.experts.numel(), -1).index_select(0, routing.by_expert)
    return _each_by_its_expert(inputs, rows.T.chunk(routing.count, 1), routing).sum(1)


def _each_by_its_expert(inputs: Tensor, weights: Sequence[Tensor], routing: Routing) -> Tensor:
    """From rows in the order of `routing.by_expert`, [tokens, routed, outputs]."""
    found = torch.cat(list(map(product, inputs.split(routing.visits.tolist()), weights)))
    return found.index_select(0, routing.by_expert.argsort()).view(*routing.experts.shape, -1)


def routed_linear(tensors: Tensors, name: str, x: Tensor, routing: Routing) -> Tensor:
    weight, bias = tensors[f"{name}.weight"], tensors.get(f"{name}.bias")
    result = routed_product(x, weight, routing)
    return result if bias is None else result + routing.pick(bias)


def predict(predictor: Tensors, x: Tensor, routing: Routing) -> Tensor:
    """A score for each routed neuron; it is selected if that is positive."""
    return routed_linear(predictor, "scores", linear(predictor, "features", x).relu(), routing)


@dataclass(frozen=True)
class Selection:
    """A selector with its weights, as the runtime has them. With no field it is dense."""

    predictor: Tensors | None = None
    gate_thresholds: Tensor | None = None
    contribution_thresholds: Tensor | None = None
    routing_thresholds: Tensor | None = None

    def masks(self, x: Tensor, routing: Routing, gates: Tensor) -> tuple[Tensor, Tensor]:
        """Whose gate rows are read, and whose up rows."""
        selected = torch.ones_like(gates, dtype=torch.bool)
        if self.predictor:
            selected = predict(self.predictor, x, routing) > 0
        if self.routing_thresholds is not None:
            routed = routing.weights > self.routing_thresholds[routing.experts]
            selected &= routed.repeat_interleave(gates.shape[1] // routed.shape[1], 1)
        if self.gate_thresholds is None:
            return selected, selected
        sizes = gates.abs() if self.contribution_thresholds is None else routing.weigh(gates.abs())
        return selected, selected & (sizes > routing.pick(self.gate_thresholds))

    def summed(self, kept: Tensor, routing: Routing, activations: Tensor) -> Tensor:
        """Whose down rows are read."""
        if self.contribution_thresholds is None:
            return kept
        return kept & (activations.abs() > routing.pick(self.contribution_thresholds))


@dataclass(frozen=True)
class Inputs:
    """What an FFN is given."""

    residuals: Tensor  # [tokens, hidden], before its norm; or in its latent space
    routing: Routing

    def __len__(self) -> int:
        return len(self.residuals)

    def __getitem__(self, tokens: slice) -> "Inputs":
        return Inputs(self.residuals[tokens], self.routing[tokens])

    def chunks(self) -> list["Inputs"]:
        return [self[first : first + ROWS_AT_ONCE] for first in range(0, len(self), ROWS_AT_ONCE)]


@dataclass(frozen=True)
class FeedForward:
    """Its values for neurons are [tokens, routed neurons], as `Routing` lays them out."""

    spec: FeedForwardSpec
    tensors: Tensors

    def inputs(self, residuals: Tensor, layer_inputs: Tensor) -> Inputs:
        spec, tensors = self.spec, self.tensors
        if not (spec.experts or spec.outer):
            return Inputs(residuals, Routing.trivial(residuals))
        x, routing = (
            normalize(spec.norm, tensors, "ffn.norm", residuals),
            Routing.trivial(residuals),
        )
        if experts := spec.experts:
            biases = tensors.get(ROUTER_BIAS), tensors.get(CHOICE_BIAS)
            read = layer_inputs if experts.early else x
            routing = Routing.choose(experts, tensors[ROUTER], read, *biases)
        return Inputs(linear(tensors, "ffn.to_latent", x) if spec.outer else residuals, routing)

    def normalize(self, residual: Tensor) -> Tensor:
        norm = None if self.spec.outer else self.spec.norm
        return normalize(norm, self.tensors, "ffn.norm", residual)

    def chunks(self, inputs: Inputs) -> Iterator[tuple[Tensor, Routing]]:
        """Normalised."""
        return ((self.normalize(chunk.residuals), chunk.routing) for chunk in inputs.chunks())

    def gates(self, x: Tensor, routing: Routing) -> Tensor:
        return activate(self.spec, routed_linear(self.tensors, f"{SEGMENT}.gate", x, routing))

    def ups(self, x: Tensor, routing: Routing) -> Tensor:
        """All that a gate is multiplied by, which includes its expert's weight."""
        if not self.spec.gated:
            width = self.spec.expert_width
            return (
                routing.weights.repeat_interleave(width, 1)
                if self.spec.experts
                else x.new_ones(1, 1)
            )
        ups = routed_linear(self.tensors, f"{SEGMENT}.up", x, routing)
        return routing.weigh(activate_ups(self.spec, ups))

    def activations(self, x: Tensor, routing: Routing) -> Tensor:
        return self.gates(x, routing) * self.ups(x, routing)

    def down(self, activations: Tensor, routing: Routing) -> Tensor:
        output = routed_sum(activations, self.tensors[DOWN], routing)
        if (biases := self.tensors.get(EXPERT_BIASES)) is not None:
            return output + routing.weigh(routing.pick(biases)).unflatten(
                1, (-1, len(biases.T))
            ).sum(1)
        return output + self.tensors.get(f"{SEGMENT}.down.bias", 0)

    def output(self, x: Tensor, routing: Routing) -> Tensor:
        return self.down(self.activations(x, routing), routing)

    @cached_property
    def down_norms(self) -> Tensor:
        return self.tensors[DOWN].norm(dim=1)
