"""A start for smooth experts with a rectifier in their place, found without training.

Each expert sees a fraction of the text, so a fit from scratch would learn that by heart. This
keeps to the original's weights instead. A ReLU already follows a SiLU where the gate is positive.
Below zero a SiLU is small and nearly flat, so what a ReLU drops is close to one linear map of the
input. A few neurons that matter little are made always active, to carry most of that map.
"""

import torch
from torch import Tensor

from .experts import Experts
from .ffn import Activation, Ffn, ridge

MOST_LINEAR = 0.12  # of an expert's neurons carry the map; more would displace some that matter
_LEAST_LINEAR = 0.1  # of the active ones, even if the others' thresholds must rise for it
_LINEAR_GATE = 2.0  # their gates' value, which is far enough from zero to stay above it
_FEWEST_ROWS, _SAMPLED_ROWS = 512, 1024
_RIDGE = 1.0


def rectify_experts(
    ffn: Experts, activation: Activation, x: Tensor, weights: Tensor, firing: float
) -> None:
    """So that up to the share `firing` are active. `weights` are those of each token's error."""
    gates = _routed_gates(ffn, activation, x[:_SAMPLED_ROWS].float())
    spare = firing - (gates > activation.threshold).float().mean().item()
    linear = min(max(spare, _LEAST_LINEAR * firing), MOST_LINEAR)
    linear = 0 if activation.name == "drelu" else linear  # which would rectify the map too
    # One threshold for all: holding each expert to the same share loses far more. It is never
    # lowered, since a negative gate would then act with the wrong sign.
    least = gates.kthvalue(max(1, int((1 - firing + linear) * len(gates)))).values.item()
    threshold = max(0, least - activation.threshold)
    for expert, own, rows, routed in ffn.deal(x.float(), _FEWEST_ROWS):
        routed[own:] = routed[:own].min() if own else 1  # a borrowed token counts as the least
        count = int(linear * expert.down.in_features)
        _rectify(expert, activation, x[rows].float(), weights[rows] * routed, threshold, count)


def _routed_gates(ffn: Experts, activation: Activation, x: Tensor) -> Tensor:
    found = []
    for expert, _, rows, _ in ffn.deal(x, 0):
        found.append(expert.gate(x[rows]))
        if expert.up and activation.name == "drelu":
            found[-1].masked_fill_(expert.up(x[rows]) <= 0, -torch.inf)
    return torch.cat(found).flatten()


def _rectify(
    expert: Ffn, activation: Activation, x: Tensor, weights: Tensor, threshold: float, linear: int
) -> None:
    assert expert.up
    gates, ups, down = expert.gate(x), expert.up(x) * weights, expert.down.weight
    wanted, ones = expert.activation(gates) * ups, x @ expert.constant[:, None]
    expert.activation = activation
    expert.raise_thresholds(gates.new_full((gates.shape[1],), threshold))
    passed = ups.relu() if activation.name == "drelu" else ups
    found = activation(gates - threshold * ones) * passed
    targets = wanted @ down.T
    if linear:
        taken = _carry_linear_map(expert, ups, wanted, found, linear)
        found[:, taken] = _LINEAR_GATE * ones * (x @ expert.up.weight[taken].T) * weights
    down.copy_(ridge(found, targets, down.T, _RIDGE).T)


def _carry_linear_map(
    expert: Ffn, ups: Tensor, wanted: Tensor, found: Tensor, count: int
) -> Tensor:
    """Gives the neurons that it took. `wanted` and `found` are the old activations and the new."""
    assert expert.up
    down, energies = expert.down.weight, ups.square().sum(0) + 1e-20

    def nearest(missing: Tensor) -> tuple[Tensor, Tensor]:
        """The constant gates that give most of it, and the squared error that they leave."""
        gates = (missing * ups).sum(0) / energies
        return gates, (missing - gates * ups).square().sum(0)

    (gates, kept_error), (whole, taken_error) = nearest(wanted - found), nearest(wanted)
    reach = down.square().sum(0)
    taken = ((taken_error - kept_error) * reach * energies.rsqrt()).argsort()[:count]
    gates[taken] = whole[taken]
    outputs = (ups[:_SAMPLED_ROWS] * gates) @ down.T
    directions = _main_directions(outputs, count)
    size = reach.mean().sqrt() + 1e-10  # of a column, so that Adam's steps suit these too
    expert.up.weight[taken] = (directions.T @ down * gates) @ expert.up.weight / size / _LINEAR_GATE
    expert.gate.weight[taken] = _LINEAR_GATE * expert.constant
    down[:, taken] = directions * size
    return taken


def _main_directions(rows: Tensor, count: int) -> Tensor:
    """Near enough to the first right singular vectors, by subspace iteration. [columns, count]"""
    generator = torch.Generator().manual_seed(0)
    basis = torch.randn(rows.shape[1], count, generator=generator).to(rows.device)
    for _ in range(4):
        basis = torch.linalg.qr(rows.T @ (rows @ basis)).Q
    return basis
