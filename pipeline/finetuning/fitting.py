"""Fitting one sparse FFN to given inputs and outputs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .budget import autocast
from .ffn import Ffn, adam, set_rate

BATCH = 512  # tokens
_RATE, _RATE_WIDTH = 0.022, 576  # a wider model gets less, by the root of its width
_RATES = {"up": 0.6, "down": 2.0}
_GENTLER = 0.3  # for an FFN that starts as the original
_RAMP = 0.4  # of the steps, to reach the sparsity
_FIRST_IDLE = 0.6  # the share of tokens that each neuron of a gated FFN starts idle for
_SOLVED_ROWS, _RIDGE = 16_384, 0.02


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
    ffn: Ffn, examples: Examples, firing: float, pace: Iterable[float], was_smooth: bool
) -> None:
    """Train `ffn`, in float32, so that the share `firing` of its neurons fire."""
    batches, hidden = examples.batches(BATCH), examples.inputs.shape[1]
    precision = examples.inputs.device, examples.inputs.dtype
    _transform_output(ffn, examples.metric)
    with torch.no_grad():
        x, targets, weights = next(examples.batches(_SOLVED_ROWS))
        ffn.constant = _ridge(x, torch.ones_like(x[:, :1]), ffn.constant[:, None], 1e-3)[:, 0]
        if was_smooth:
            _start_rectified(ffn, x, targets, weights)
    rate = _RATE * min(1, _RATE_WIDTH / hidden) ** 0.5 * (1 if was_smooth else _GENTLER)
    optimizer, first = adam(ffn.train(), _RATES), firing
    for step, done in enumerate(pace):
        x, targets, weights = next(batches)
        with autocast(*precision):
            output = ffn(x)
        output.backward((output.detach() - targets) * weights.square())  # of the squared error
        set_rate(optimizer, rate, step, done)
        optimizer.step()
        optimizer.zero_grad()
        first = first if step else ffn.firing.item()
        ffn.steer(ffn.firing, firing + (first - firing) * max(0, 1 - done / _RAMP) ** 2)
    _transform_output(ffn.eval().requires_grad_(False), torch.linalg.inv(examples.metric))


@torch.no_grad()
def _transform_output(ffn: Ffn, matrix: Tensor) -> None:
    for tensor in ffn.down.parameters():
        tensor.copy_(matrix @ tensor)


def _start_rectified(ffn: Ffn, x: Tensor, targets: Tensor, weights: Tensor) -> None:
    """A bare swap of the activation leaves many neurons dead. Wake them, and solve for `down`."""
    if ffn.up is not None:
        with autocast(x.device, x.dtype):
            gates = ffn.gate(x[:2048])
        idle = gates.float().kthvalue(int(_FIRST_IDLE * len(gates)), 0).values
        ffn.raise_thresholds(idle - ffn.activation.threshold)
    with autocast(x.device, x.dtype):
        activations = torch.cat([ffn.activations(rows) for rows in x.split(BATCH)])
    wanted = targets if ffn.down.bias is None else targets - ffn.down.bias.to(x.dtype)
    solved = _ridge(activations.mul_(weights), wanted * weights, ffn.down.weight.T, _RIDGE)
    ffn.down.weight.copy_(solved.T)


def _ridge(inputs: Tensor, outputs: Tensor, prior: Tensor, strength: float) -> Tensor:
    """The least-squares map from `inputs` to `outputs`, drawn toward `prior`."""
    inputs = inputs.float()  # in bfloat16, rounding would outweigh the ridge
    gram = inputs.T @ inputs
    ridge = strength * (gram.diagonal() + gram.diagonal().median()) / 2 + 1e-12
    gram.diagonal().add_(ridge)
    return torch.linalg.solve(gram, inputs.T @ outputs.float() + ridge[:, None] * prior)
