"""The first phase: convert each FFN in turn, with only its layer in memory.

An FFN is given what the converted layers before it produce, and aims at the original's residual
stream. So it also makes up for their errors.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ...runtime.system.errors import HotcoldError
from ...runtime.system.progress import notify, progress
from . import sensitivity
from .budget import PASSES, Clock, by_clock, by_steps, fit_batch
from .fitting import Examples, fit
from .held_out import HeldOut, Passage
from .network import Block, Network
from .recipe import Recipe
from .rectifying_experts import MOST_LINEAR
from .weights import load_state, save_state

_REPORTS = 3
_MOST_FIRING = 0.95
_FIRST_TOKEN_WEIGHT = 2.0  # every later token attends to it


@dataclass(frozen=True)
class Layerwise:
    network: Network
    recipe: Recipe
    folder: Path
    clock: Clock

    def block(self, index: int) -> Block:
        """A converted layer."""
        block = self.network.block(index, self.recipe.activation)
        block.ffn.load_state_dict(load_state(self._path("layer", index))["ffn"])
        return block

    def firing(self) -> list[float]:
        """The share of each layer's neurons that is to fire."""
        return load_state(self._path("shares"))["firing"]

    def run(self, windows: Tensor, held_out: HeldOut) -> Passage:
        """Gives the held-out text's passage through the converted layers."""
        network, layers = self.network, self.network.depth
        left = [index for index in range(layers) if not self._path("layer", index).is_file()]
        needed = [self._path("shares"), *(self._path("metric", index) for index in left)]
        if all(map(Path.is_file, needed)):
            self.clock.set(load_state(self._path("shares"))["seconds"])
        else:
            self._share_out(windows[: sensitivity.WINDOWS], held_out)
        if not left:
            self.clock.set(load_state(self._path("layer", layers - 1))["seconds"])
            return held_out.start.through(map(self.block, range(layers)))
        original = torch.cat([network.embed(tokens[None]) for tokens in windows])
        converted, passage = original.clone(), held_out.start
        with progress("Converting layer by layer", layers) as advance:
            for index, firing in enumerate(self.firing()):
                if (path := self._path("layer", index)).is_file():
                    block = self.block(index)
                    _apply(network.block(index), original)
                    _apply(block, converted)
                    passage = passage.through([block])
                    self.clock.set(load_state(path)["seconds"])  # catching up is not charged
                else:
                    block = self._convert(index, firing, original, converted)
                    passage = passage.through([block])
                    when = f"Layer {index + 1} of {layers}"
                    notify(f"{when}: {passage.layer_sparsity[-1]:.1%} zeros on held-out text.")
                    if (index + 1) % -(-layers // _REPORTS) == 0 and index + 1 < layers:
                        rest = map(network.block, range(index + 1, layers))
                        held_out.report(when, passage.through(rest))
                advance(1)
        return passage

    def _path(self, *name: object) -> Path:
        return self.folder / f".{'-'.join(map(str, name))}.pt"

    def _share_out(self, windows: Tensor, held_out: HeldOut) -> None:
        now = [1 - sparsity for sparsity in held_out.original.layer_sparsity]
        mean = sum(now) / len(now)
        wanted = mean / 2 if self.recipe.sparsity is None else 1 - self.recipe.sparsity
        if wanted >= mean and self.recipe.activation == self.network.activation:
            raise HotcoldError(
                f"{1 - mean:.1%} of this model's activations are zero already. "
                "Ask for a higher --sparsity, or prepare it as it is."
            )
        stakes, useful = [0.0] * len(now), dict[int, float]()
        for index, metric, stakes[index], positive in sensitivity.measure(self.network, windows):
            save_state(self._path("metric", index), metric=metric)
            if self.network.spec.ffns[index].experts:  # their start has no use for more than this
                useful[index] = positive + MOST_LINEAR
        limits = [min(share if wanted < mean else 1, _MOST_FIRING) for share in now]
        limits = sensitivity.lowered(limits, useful, wanted)
        save_state(
            self._path("shares"),
            firing=sensitivity.share_out(stakes, wanted, limits),
            seconds=self.clock.seconds,
        )

    def _convert(self, index: int, firing: float, original: Tensor, converted: Tensor) -> Block:
        """Also takes both residual streams past the layer."""
        block = self.network.block(index)
        metric = load_state(self._path("metric", index))["metric"].to(self.network.device)
        examples = _examples(block, metric, original, converted)
        ffn, batch = block.ffn.float(), fit_batch(self.network.spec.ffns[index])
        fit(ffn, self.recipe.activation, examples, firing, batch, self._pace(index, batch))
        if not all(tensor.isfinite().all() for tensor in ffn.parameters()):
            raise HotcoldError(
                f"The loss turned NaN in layer {index + 1}; the layers before it are kept. Check "
                "that the checkpoint is not damaged, or ask for a lower --sparsity."
            )
        ffn.to(self.network.dtype)
        for rest, x in zip(converted, examples.inputs.view_as(converted), strict=True):
            rest.copy_(block.finish(rest + block.layout.scale * ffn(x)))
        save_state(self._path("layer", index), ffn=ffn.state_dict(), seconds=self.clock.seconds)
        return block

    def _pace(self, index: int, batch: int) -> Iterator[float]:
        share = 1 - self.recipe.end_to_end
        if self.recipe.tokens:  # text that memory or the sources lack is made up for in passes
            return by_steps(int(PASSES * share * self.recipe.tokens) // batch)
        end, layers = share * 60 * (self.recipe.minutes or 0), self.network.depth
        start = load_state(self._path("shares"))["seconds"]
        return by_clock(self.clock, start + (end - start) * (index + 1) / layers)


def _apply(block: Callable[[Tensor], Tensor], stream: Tensor) -> None:
    for hidden in stream.split(1):
        hidden.copy_(block(hidden))


def _examples(block: Block, metric: Tensor, original: Tensor, converted: Tensor) -> Examples:
    """Takes `original` past the layer, and `converted` up to where the FFN's output is added."""
    inputs, targets = torch.empty_like(original), torch.empty_like(original)
    sizes = original.new_empty(original.shape[:2])
    metric = (metric / metric.diagonal().mean()).to(original.dtype)
    for index in range(len(original)):
        wanted = block.summed(original[index : index + 1])[0]
        inputs[index], converted[index] = (
            t[0] for t in block.around_ffn(converted[index : index + 1])
        )
        targets[index] = (wanted - converted[index]) / block.layout.scale @ metric
        # The next norm divides an error by the residual's size, which for a few tokens is huge.
        sizes[index] = torch.maximum(wanted.norm(dim=1), converted[index].norm(dim=1))
        original[index] = block.finish(wanted)
    weights = (sizes.median() / sizes).clamp(max=2)
    weights[:, 0] *= _FIRST_TOKEN_WEIGHT
    return Examples(
        inputs.flatten(0, 1), targets.flatten(0, 1), weights.view(-1, 1), metric.float()
    )
