"""An FFN in float, and a selection of its neurons, as the runtime computes them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn import functional

from ..runtime.architecture import SEGMENT, Architecture

Tensors = dict[str, Tensor]

ROWS_AT_ONCE = 1024  # bounds the [tokens, neurons] temporaries
_HAS_ONEDNN = torch.backends.mkldnn.is_available()
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
    "relu2": lambda x: x.relu().square(),
    "drelu": functional.relu,
}


def activate(model: Architecture, x: Tensor) -> Tensor:
    if model.activation == "fatrelu":
        return x.masked_fill(x < model.activation_threshold, 0)
    return _ACTIVATIONS[model.activation](x)


def linear(tensors: Tensors, name: str, x: Tensor) -> Tensor:
    return product(x, tensors[f"{name}.weight"], tensors.get(f"{name}.bias"))


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A large float32 one goes to oneDNN: on AMD processors MKL reaches only half its speed."""
    exact = torch.get_float32_matmul_precision() == "highest" and x.dtype == torch.float32
    large = x.numel() * len(weight) >= 2**30 and weight.is_contiguous()
    if exact and large and x.is_cpu and _HAS_ONEDNN and not torch.is_grad_enabled():
        return functional.linear(x.to_mkldnn(), weight, bias).to_dense()
    return functional.linear(x, weight, bias)


def normalize(model: Architecture, tensors: Tensors, name: str, x: Tensor) -> Tensor:
    """`x` itself where the architecture has no such norm."""
    gain, bias = tensors.get(f"{name}.gain"), tensors.get(f"{name}.bias")
    if gain is None:
        return x
    if model.norm == "layer":
        return functional.layer_norm(x, gain.shape, gain, bias, model.norm_epsilon)
    return functional.rms_norm(x, list(gain.shape), gain, model.norm_epsilon)


def predict(predictor: Tensors, x: Tensor) -> Tensor:
    """A score for each neuron; it is selected if that is positive."""
    return linear(predictor, "scores", linear(predictor, "features", x).relu())


@dataclass(frozen=True)
class Selection:
    """A selector with its weights. With neither field it is dense."""

    predictor: Tensors | None = None
    gate_thresholds: Tensor | None = None

    def masks(self, x: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
        """Whose gate rows are read, and whose other rows."""
        selected = torch.ones_like(gates, dtype=torch.bool)
        if self.predictor:
            selected = predict(self.predictor, x) > 0
        if self.gate_thresholds is None:
            return selected, selected
        return selected, selected & (gates.abs() > self.gate_thresholds)


@dataclass(frozen=True)
class FeedForward:
    model: Architecture
    tensors: Tensors

    def normalize(self, residual: Tensor) -> Tensor:
        return normalize(self.model, self.tensors, "ffn.norm", residual)

    def gates(self, x: Tensor) -> Tensor:
        return activate(self.model, linear(self.tensors, f"{SEGMENT}.gate", x))

    def ups(self, x: Tensor) -> Tensor:
        if not self.model.gated:
            return x.new_ones(1, 1)
        ups = linear(self.tensors, f"{SEGMENT}.up", x)
        return ups.relu() if self.model.activation == "drelu" else ups

    def activations(self, x: Tensor) -> Tensor:
        return self.gates(x) * self.ups(x)

    def down(self, activations: Tensor) -> Tensor:
        down = self.tensors[f"{SEGMENT}.down.weight"]
        output = activations @ down if torch.is_grad_enabled() else product(activations, down.T)
        return output + self.tensors.get(f"{SEGMENT}.down.bias", 0)

    @cached_property
    def down_norms(self) -> Tensor:
        return self.tensors[f"{SEGMENT}.down.weight"].norm(dim=1)
