"""An FFN in float, and a selection of its neurons, as the runtime computes them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..runtime.model.blocks import (
    CHOICE_BIAS,
    DOWN,
    EXPERT_BIASES,
    GATE,
    ROUTER,
    ROUTER_BIAS,
    SEGMENT,
    FeedForwardSpec,
    NormSpec,
)
from .products import product, routed_products, routed_sum
from .routing import Routing
from .streamed import Streamed, by_row

Tensors = dict[str, Tensor | Any]  # experts and tables of tokens may be `Streamed`

ROWS_AT_ONCE = 1024  # bounds the [tokens, neurons] temporaries
_NARROW = 8192  # neurons, with which twice as many rows fit that bound
_STREAMED_VALUES = 2**26  # the bound where each chunk reads the experts again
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


def normalize(spec: NormSpec | None, tensors: Tensors, name: str, x: Tensor) -> Tensor:
    """`x` itself where the model has no such norm."""
    gain, bias = tensors.get(f"{name}.gain"), tensors.get(f"{name}.bias")
    if gain is None or spec is None:
        return x
    if spec.kind == "layer":
        return functional.layer_norm(x, gain.shape, gain, bias, spec.epsilon)
    return functional.rms_norm(x, list(gain.shape), gain, spec.epsilon)


def routed_linears(tensors: Tensors, names: list[str], x: Tensor, routing: Routing) -> list[Tensor]:
    results = routed_products(x, [tensors[f"{name}.weight"] for name in names], routing)
    biases = (tensors.get(f"{name}.bias") for name in names)
    return [
        result if bias is None else result + routing.pick(bias)
        for result, bias in zip(results, biases, strict=True)
    ]


def predict(predictor: Tensors, x: Tensor, routing: Routing) -> Tensor:
    """A score for each routed neuron; it is selected if that is positive."""
    features = linear(predictor, "features", x).relu()
    return routed_linears(predictor, ["scores"], features, routing)[0]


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

    def __getitem__(self, tokens: slice | Tensor) -> "Inputs":
        return Inputs(self.residuals[tokens], self.routing[tokens])

    def thinned(self, step: int) -> "Inputs":
        """The last of every so many tokens, since a window's first is unlike the others."""
        return self[step - 1 :: step] if step > 1 else self

    def chunks(self, rows: int = ROWS_AT_ONCE) -> list["Inputs"]:
        return [self[first : first + rows] for first in range(0, len(self), rows)]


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

    @property
    def rows_at_once(self) -> int:
        if not isinstance(self.tensors[GATE], Streamed):
            return ROWS_AT_ONCE * (1 + (self.spec.routed_neurons <= _NARROW))
        return max(ROWS_AT_ONCE, _STREAMED_VALUES // self.spec.routed_neurons)

    def chunks(self, inputs: Inputs) -> Iterator[tuple[Tensor, Routing]]:
        """Normalised."""
        chunks = inputs.chunks(self.rows_at_once)
        return ((self.normalize(chunk.residuals), chunk.routing) for chunk in chunks)

    def gates(self, x: Tensor, routing: Routing) -> Tensor:
        return activate(self.spec, *routed_linears(self.tensors, [f"{SEGMENT}.gate"], x, routing))

    def gates_and_ups(self, x: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """The ups are all that a gate is multiplied by, which includes its expert's weight."""
        spec = self.spec
        if spec.gated:
            names = [f"{SEGMENT}.gate", f"{SEGMENT}.up"]
            gates, ups = routed_linears(self.tensors, names, x, routing)
            gates = activate(spec, gates)
            return gates, routing.weigh(activate_ups(spec, ups))
        if spec.experts:
            return self.gates(x, routing), routing.weights.repeat_interleave(spec.expert_width, 1)
        return self.gates(x, routing), x.new_ones(1, 1)

    def activations(self, x: Tensor, routing: Routing) -> Tensor:
        return torch.mul(*self.gates_and_ups(x, routing))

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
        return by_row(self.tensors[DOWN], partial(torch.norm, dim=1))
