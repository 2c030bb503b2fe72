"""Which errors of an FFN change the model's predictions, and so where neurons are best spent."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ...runtime.system.progress import progress
from .ffn import Ffn
from .network import Block, Network

WINDOWS = 10
_DAMPING = 0.05
_SPREAD = 0.5  # a layer's share of the firing goes as this power of its stake
_WIDEST = 2.0  # and stays within about this factor of the mean


def measure(network: Network, windows: Tensor) -> Iterator[tuple[int, Tensor, float, float]]:
    """For each layer from the last: a matrix M such that |error @ M|² is about the KL that an
    error in its FFN's output causes, how much of that a typical routed neuron carries, and the
    share of their gates that are positive.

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
) -> tuple[Tensor, float, float]:
    """Replaces `gradients`, of the block's outputs, with those of its inputs."""
    rows, energies, tokens = [], defaultdict[Ffn, list[Tensor]](list), Counter[Ffn]()

    def note(unit: Ffn, _: object, given: tuple[Tensor]) -> None:
        if len(activations := given[0].detach()[1:]):  # an expert may have had just that one
            energies[unit].append(activations.float().square().mean(0))
            tokens[unit] += len(activations)

    hooks = [unit.down.register_forward_pre_hook(partial(note, unit)) for unit in block.ffn.units]
    signs: list[Tensor] = []
    for unit in block.ffn.units:
        hooks.append(unit.gate.register_forward_hook(lambda *call: signs.append(call[2] > 0)))
    for index, hidden in enumerate(inputs):
        summed = block.summed(hidden.requires_grad_())
        at_ffn, gradients[index] = torch.autograd.grad(
            block.finish(summed), (summed, hidden), gradients[index]
        )
        rows.append(at_ffn[0, 1:].float())
    for hook in hooks:
        hook.remove()
    found = torch.cat(rows)
    fisher = found.T @ found / len(found)
    fisher.diagonal().add_(fisher.diagonal().mean() * (_DAMPING + len(fisher) / len(found) / 4))
    values, vectors = torch.linalg.eigh(fisher.cpu().nan_to_num())
    metric = (vectors * values.clamp(min=1e-30).sqrt()) @ vectors.T
    typical = found.new_zeros(())
    for unit, by_window in energies.items():
        reach = (metric.to(found.device) @ unit.down.weight.float()).norm(dim=0)
        # Each token's largest few would dominate a plain mean, and those are the easy ones to keep.
        sizes = torch.stack(by_window).median(0).values.sqrt()
        typical += tokens[unit] / tokens.total() * (sizes * reach).mean()
    return metric, typical.square().item(), torch.cat(signs).float().mean().item()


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


def lowered(limits: list[float], useful: dict[int, float], firing: float) -> list[float]:
    """Some layers' limits go down to what is `useful`, as far as a mean of `firing` allows."""
    total = sum(useful.get(index, limit) for index, limit in enumerate(limits))
    extra = max(0, firing * len(limits) - total) / max(1, len(useful))
    return [min(useful.get(index, limit) + extra, limit) for index, limit in enumerate(limits)]
