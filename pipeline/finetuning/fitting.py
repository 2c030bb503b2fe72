"""Fitting one sparse FFN to given inputs and outputs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .budget import autocast
from .experts import Experts
from .ffn import RECTIFIERS, Activation, Ffn, adam, ridge, set_rate
from .rectifying_experts import rectify_experts

_RATE, _RATE_WIDTH = 0.022, 576  # a wider model gets less, by the root of its width
_RATES = {"up": 0.6, "down": 2.0}
_GENTLER = 0.3  # for an FFN that starts as the original, or near it
_RAMP = 0.4  # of the steps, to reach the sparsity
_FIRST_IDLE = 0.6  # the share of tokens that each neuron of a gated FFN starts idle for
_SOLVED_ROWS, _RIDGE = 16_384, 0.02
_ROWS_AT_ONCE = 512


@dataclass(frozen=True)
class Examples:
    inputs: Tensor  # [tokens, hidden]
    targets: Tensor  # the same, times `metric`
    weights: Tensor  # [tokens, 1], for each error before it is squared
    metric: Tensor

    def batches(self, size: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Endless, in shuffled passes."""
        generator, count = torch.Generator().manual_seed(0), len(self.inputs)
        while True:
            order = torch.randperm(count, generator=generator).to(self.inputs.device)
            for rows in order.tensor_split(max(1, count // size)):
                rows = rows[:size]  # of one size, so that oneDNN prepares its kernels once
                yield self.inputs[rows], self.targets[rows], self.weights[rows]


def fit(
    ffn: Ffn | Experts,
    activation: Activation,
    examples: Examples,
    firing: float,
    batch: int,
    pace: Iterable[float],
) -> None:
    """Give `ffn` the activation, and train it in float32 so that the share `firing` is active."""
    batches, hidden = examples.batches(batch), examples.inputs.shape[1]
    precision = examples.inputs.device, examples.inputs.dtype
    _transform_output(ffn, examples.metric)
    near = _start(ffn, activation, examples, firing)
    rate = _RATE * min(1, _RATE_WIDTH / hidden) ** 0.5 * (_GENTLER if near else 1)
    optimizer, first = adam(ffn.train(), _RATES), firing
    for step, done in enumerate(pace):
        x, targets, weights = next(batches)
        with autocast(*precision):
            output = ffn(x)
        output.backward((output.detach() - targets) * weights.square())  # of the squared error
        set_rate(optimizer, rate, step, done, ffn.units)
        optimizer.step()
        optimizer.zero_grad()
        first = first if step else ffn.firing.item()
        ffn.steer(ffn.firing, firing + (first - firing) * max(0, 1 - done / _RAMP) ** 2)
    _transform_output(ffn.eval().requires_grad_(False), torch.linalg.inv(examples.metric))


@torch.no_grad()
def _transform_output(ffn: Ffn | Experts, matrix: Tensor) -> None:
    for unit in ffn.units:
        for tensor in unit.down.parameters():
            tensor.copy_(matrix @ tensor)


@torch.no_grad()
def _start(ffn: Ffn | Experts, activation: Activation, examples: Examples, firing: float) -> bool:
    """Swaps the activation. Gives whether the weights have stayed near the original's."""
    x, targets, weights = next(examples.batches(_SOLVED_ROWS))
    first = ffn.units[0]
    constant = ridge(x, torch.ones_like(x[:, :1]), first.constant[:, None], 1e-3)[:, 0]
    for unit in ffn.units:
        unit.constant = constant.clone()
    if first.activation.name in RECTIFIERS:
        for unit in ffn.units:
            unit.activation = activation
    elif isinstance(ffn, Experts):
        rectify_experts(ffn, activation, x, weights, firing)
    else:
        ffn.activation = activation
        _start_rectified(ffn, x, targets, weights)
        return False
    return True


def _start_rectified(ffn: Ffn, x: Tensor, targets: Tensor, weights: Tensor) -> None:
    """A bare swap of the activation leaves many neurons dead. Wake them, and solve for `down`."""
    if ffn.up is not None:
        with autocast(x.device, x.dtype):
            gates = ffn.gate(x[:2048])
        idle = gates.float().kthvalue(int(_FIRST_IDLE * len(gates)), 0).values
        ffn.raise_thresholds(idle - ffn.activation.threshold)
    with autocast(x.device, x.dtype):
        activations = torch.cat([ffn.activations(rows) for rows in x.split(_ROWS_AT_ONCE)])
    wanted = targets if ffn.down.bias is None else targets - ffn.down.bias.to(x.dtype)
    solved = ridge(activations.mul_(weights), wanted * weights, ffn.down.weight.T, _RIDGE)
    ffn.down.weight.copy_(solved.T)
