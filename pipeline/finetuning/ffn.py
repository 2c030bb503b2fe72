"""A trainable FFN, and what holds it at a chosen sparsity."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.nn import functional

RECTIFIERS = ("relu", "relu2", "fatrelu", "drelu")
ENOUGH_TOKENS = 32  # in a step, for an expert to learn at the full rate
_SOFTNESS = 0.2  # the width of the step that gradients see, in each gate's standard deviations
_SAMPLED_ROWS = 128  # enough for a gate's spread, or for the share that fire


@dataclass(frozen=True)
class Activation:
    name: str
    threshold: float = 0.0  # of fatrelu

    def __call__(self, gates: Tensor) -> Tensor:
        if self.name == "silu":
            return functional.silu(gates)
        if self.name in ("gelu", "gelu_tanh"):
            return functional.gelu(gates, approximate="none" if self.name == "gelu" else "tanh")
        passed = gates.masked_fill(gates < self.threshold, 0) if self.threshold else gates.relu()
        return passed.square() if self.name == "relu2" else passed


class _Rectify(torch.autograd.Function):
    """A ReLU whose gradient reaches idle neurons, and does not ask for more of them to fire.

    More firing always lowers the error, so each firing gets a price: the one at which moving all
    thresholds together gains nothing. What remains trades a firing for a more useful one.
    """

    @staticmethod
    def forward(context: FunctionCtx, gates: Tensor, threshold: float, spread: Tensor) -> Tensor:
        context.save_for_backward(gates - threshold if threshold else gates, spread)
        return Activation("fatrelu", threshold)(gates)

    @staticmethod
    def backward(context: FunctionCtx, *gradients: Tensor) -> tuple[Tensor, None, None]:
        gates, spread = context.saved_tensors  # type: ignore[attr-defined]
        soft = (gates * (1 / (_SOFTNESS * spread)).to(gates.dtype)).sigmoid_()
        gradient = gradients[0] * soft
        near = soft.addcmul_(soft, soft, value=-1)  # the slope of the soft count of firings
        price = -(gradient.sum(0) * spread).sum() / near.sum(0).float().sum().clamp(min=1e-6)
        return gradient.addcmul_(near, (price / spread).to(gates.dtype)), None, None


def sample_rows(rows: Tensor) -> Tensor:
    """Evenly spaced, and without the first, which in a window is unlike the rest."""
    return rows[1 :: max(1, len(rows) // _SAMPLED_ROWS)]


def spread_of(gates: Tensor) -> Tensor:
    """Each gate's standard deviation, estimated so that a few huge values count little."""
    return 1.25 * (gates - gates.mean(0)).abs().mean(0).float() + 1e-6


class Ffn(nn.Module):
    """down(activation(gate x) * up x). It stands in for the FFN of every family, or an expert."""

    constant: Tensor

    def __init__(self, hidden: int, neurons: int, gated: bool, bias: bool, activation: Activation):
        super().__init__()
        self.activation = activation
        self.gate = nn.Linear(hidden, neurons, bias, device="meta")
        self.up = nn.Linear(hidden, neurons, bias, device="meta") if gated else None
        self.down = nn.Linear(neurons, hidden, bias, device="meta")
        # Its product with an input is about 1, so it gives a threshold to a gate with no bias.
        self.register_buffer("constant", torch.zeros(hidden))
        # Of the latest call:
        self.firing, self.spread = torch.ones(()), torch.ones(())
        self.l1 = torch.zeros(())  # if it is wanted
        self.tokens = 0
        self.wants_l1 = False

    @property
    def units(self) -> list["Ffn"]:
        """This, where a mixture has its experts."""
        return [self]

    @property
    def trust(self) -> float:
        """How much of a step it takes. Adam would move an expert as far for one token as for a
        thousand, and on for steps after it."""
        return min(1, self.tokens / ENOUGH_TOKENS)

    def activations(self, x: Tensor) -> Tensor:
        gates = self.gate(x)
        if self.training:
            self.spread = spread_of(sample_rows(gates.detach()))
            passed = _Rectify.apply(gates, self.activation.threshold, self.spread)
            passed = passed.square() if self.activation.name == "relu2" else passed
        else:
            passed = self.activation(gates)
        if self.up is None:
            return passed
        return passed * (self.up(x).relu() if self.activation.name == "drelu" else self.up(x))

    def forward(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        """`weights`, [tokens, 1], are an expert's from the router."""
        activations = self.activations(x.flatten(0, -2))
        self.tokens = len(activations)
        counted = sample_rows(activations) if self.training else activations
        self.firing = counted.count_nonzero() / counted.numel()
        if self.wants_l1:
            # Relative to each token's L2 norm, or shrinking `up` and growing `down` would do.
            rows = sample_rows(activations).float()
            self.l1 = (rows.abs().mean(1) * (rows.square().mean(1) + 1e-12).rsqrt()).mean()
        return self.down(activations if weights is None else activations * weights).view_as(x)

    @torch.no_grad()
    def raise_thresholds(self, amounts: Tensor) -> None:
        if self.gate.bias is None:
            self.gate.weight.addr_(amounts, self.constant, alpha=-1)
        else:
            self.gate.bias.sub_(amounts)

    def steer(self, firing: Tensor, wanted: float, rate: float = 1) -> None:
        """Move all thresholds so that the share that fires goes from `firing` toward `wanted`."""
        shares = torch.stack([firing, firing.new_tensor(wanted)]).clamp(1e-4, 1 - 1e-4)
        found, aim = torch.special.ndtri(shares)  # as if each gate were normally distributed
        self.raise_thresholds(rate * (found - aim).clamp(-0.25, 0.25) * self.spread)


def ridge(inputs: Tensor, outputs: Tensor, prior: Tensor, strength: float) -> Tensor:
    """The least-squares map from `inputs` to `outputs`, drawn toward `prior`."""
    inputs = inputs.float()  # in bfloat16, rounding would outweigh the ridge
    gram = inputs.T @ inputs
    pull = strength * (gram.diagonal() + gram.diagonal().median()) / 2 + 1e-12
    gram.diagonal().add_(pull)
    return torch.linalg.solve(gram, inputs.T @ outputs.float() + pull[:, None] * prior)


def adam(module: nn.Module, rates: dict[str, float]) -> torch.optim.Adam:
    """Each tensor's rate is a share of its own typical size, so that one number suits any model.

    `rates` scales it by the name of the tensor's own module.
    """
    groups = []
    for name, tensor in module.named_parameters():
        size = max(tensor.detach().square().mean().sqrt().item(), 1e-3)
        scale = next((rates[part] for part in name.split(".") if part in rates), 1)
        groups.append({"params": [tensor.requires_grad_()], "size": size * scale})
    fused = tensor.device.type in ("cpu", "cuda")
    return torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12, fused=fused)


def set_rate(
    optimizer: torch.optim.Optimizer, peak: float, step: int, done: float, units: Iterable[Ffn]
) -> None:
    """A short warm-up, a plateau, then a straight line to zero when `done` is 1."""
    trusts = {tensor: unit.trust for unit in units for tensor in unit.parameters()}
    for group in optimizer.param_groups:
        group["lr"] = group["size"] * peak * min((step + 1) / 10, 1, (1 - done) / 0.7)
        group["lr"] *= trusts.get(group["params"][0], 1)
