"""Which errors of an FFN change the model's predictions, and so where neurons are best spent."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from ...runtime.system.progress import progress
from .network import Block, Network

WINDOWS = 10
_DAMPING = 0.05
_SPREAD = 0.5  # a layer's share of the firing goes as this power of its stake
_WIDEST = 2.0  # and stays within about this factor of the mean


def measure(network: Network, windows: Tensor) -> Iterator[tuple[int, Tensor, float]]:
    """For each layer from the last: a matrix M such that |error @ M|² is about the KL that an
    error in its FFN's output causes, and how much of that a typical neuron carries.

    This is the Fisher information, from one backward pass with a layer in memory at a time.
    """
    layers, generator = network.depth, torch.Generator().manual_seed(0)
    with progress("Weighing the layers", 3 * layers) as advance:
        inputs = [[network.embed(tokens[None]) for tokens in windows]]
        for block in map(network.block, range(layers)):
            inputs.append([block(hidden) for hidden in inputs[-1]])
            advance(1)
        gradients = [_from_head(network, hidden, generator) for hidden in inputs.pop()]
        for index in reversed(range(layers)):
            yield index, *_back_through(network.block(index), inputs.pop(), gradients)
            advance(2)


def _from_head(network: Network, hidden: Tensor, generator: torch.Generator) -> Tensor:
    logits = network.logits(hidden.requires_grad_())[0].float()
    draws = torch.rand(len(logits), 1, generator=generator).to(logits.device)
    sampled = torch.searchsorted(logits.detach().softmax(-1).cumsum(-1), draws)[:, 0]
    loss = functional.cross_entropy(logits, sampled.clamp(max=logits.shape[1] - 1), reduction="sum")
    return torch.autograd.grad(loss, hidden)[0]


def _back_through(
    block: Block, inputs: list[Tensor], gradients: list[Tensor]
) -> tuple[Tensor, float]:
    """Replaces `gradients`, of the block's outputs, with those of its inputs."""
    rows, energies = [], []
    hook = block.ffn.down.register_forward_pre_hook(
        lambda _, given: energies.append(given[0].detach()[1:].float().square().mean(0))
    )
    for index, hidden in enumerate(inputs):
        summed = block.summed(hidden.requires_grad_())
        at_ffn, gradients[index] = torch.autograd.grad(
            block.finish(summed), (summed, hidden), gradients[index]
        )
        rows.append(at_ffn[0, 1:].float())
    hook.remove()
    found = torch.cat(rows)
    fisher = found.T @ found / len(found)
    fisher.diagonal().add_(fisher.diagonal().mean() * (_DAMPING + len(fisher) / len(found) / 4))
    values, vectors = torch.linalg.eigh(fisher.cpu().nan_to_num())
    metric = (vectors * values.clamp(min=1e-30).sqrt()) @ vectors.T
    reach = (metric.to(found.device) @ block.ffn.down.weight.float()).norm(dim=0)
    # Each token's largest few would dominate a plain mean, and those are the easy ones to keep.
    typical = (torch.stack(energies).median(0).values.sqrt() * reach).mean()
    return metric, typical.square().item()


def share_out(stakes: list[float], firing: float, limits: list[float]) -> list[float]:
    """Each layer's share of firing neurons, none above its limit, for a mean of `firing`."""
    weights = torch.tensor(stakes).clamp(min=1e-30) ** _SPREAD
    weights = (weights / weights.median()).clamp(1 / _WIDEST, _WIDEST)
    low, high, most = 0.0, _WIDEST, torch.tensor(limits)
    for _ in range(40):
        middle = (low + high) / 2
        shares = torch.minimum(middle * weights, most)
        low, high = (middle, high) if shares.mean() < firing else (low, middle)
    return shares.tolist()
