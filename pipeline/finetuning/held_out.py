"""Perplexity and sparsity on text that is never fitted on."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

from ...data.traces import Sample
from ...runtime.system.errors import HotcoldError
from ...runtime.system.progress import notify
from ..evaluation.scoring import text_fingerprint
from .budget import autocast
from .network import Block, Network
from .recipe import Score
from .text import Text


class Passage:
    """The held-out windows on their way through a model, a layer at a time."""

    def __init__(self, network: Network, states: list[Tensor], firing: list[Tensor]) -> None:
        self.network, self.states = network, states
        self.firing = firing  # for each layer so far, by window

    @torch.no_grad()
    def through(self, blocks: Iterable[Block]) -> "Passage":
        states, firing = list(self.states), list(self.firing)
        for block in blocks:
            firing.append(torch.zeros(len(states)))
            for index, hidden in enumerate(states):
                with autocast(self.network.device, self.network.dtype):
                    states[index] = block(hidden)
                firing[-1][index] = block.ffn.firing.item()
        return Passage(self.network, states, firing)

    @property
    def finite(self) -> bool:
        return all(hidden.isfinite().all() for hidden in self.states)

    @property
    def layer_sparsity(self) -> list[float]:
        return [1 - shares.mean().item() for shares in self.firing]


class HeldOut:
    def __init__(self, network: Network, text: Text) -> None:
        self.network = network
        self._sources = [name for name, rows in text.held_out.items() for _ in rows]
        self._fingerprints = {
            name: text_fingerprint([Sample(tokens, prompt=0) for tokens in rows.tolist()])
            for name, rows in text.held_out.items()
        }
        self._windows = torch.cat(list(text.held_out.values())).long().to(network.device)
        self.start = Passage(network, [network.embed(row[None]) for row in self._windows], [])
        self.original = self.start.through(map(network.block, range(network.depth)))
        if not self.original.finite:
            raise HotcoldError(
                "The model's activations are not finite. Check that the checkpoint is not damaged."
            )

    @torch.no_grad()
    def report(self, when: str, passage: Passage) -> list[Score]:
        """For a passage that has been through every layer."""
        firing, by_source = torch.stack(passage.firing).mean(0), dict[str, list[list[float]]]()
        for index, tokens in enumerate(self._windows):
            ours, theirs = (
                self._log_probabilities(p.states[index]) for p in (passage, self.original)
            )
            losses = [functional.nll_loss(side, tokens[1:]).item() for side in (ours, theirs)]
            kl = functional.kl_div(ours, theirs, reduction="batchmean", log_target=True).item()
            by_source.setdefault(self._sources[index], []).append(
                [*losses, kl, firing[index].item()]
            )
        scores = []
        for source, rows in by_source.items():
            means = torch.tensor(rows).mean(0)
            score = Score(
                source=source,
                tokens=len(rows) * (self._windows.shape[1] - 1),
                perplexity=means[0].exp().item(),
                original_perplexity=means[1].exp().item(),
                kl=means[2].item(),
                sparsity=1 - means[3].item(),
                text_fingerprint=self._fingerprints[source],
            )
            notify(
                f"{when}, on {source}: perplexity {score.perplexity:.2f} (originally "
                f"{score.original_perplexity:.2f}), KL {score.kl:.3f}, {score.sparsity:.1%} zeros."
            )
            scores.append(score)
        return scores

    def _log_probabilities(self, hidden: Tensor) -> Tensor:
        with autocast(self.network.device, self.network.dtype):
            return self.network.logits(hidden)[0, :-1].float().log_softmax(-1)
