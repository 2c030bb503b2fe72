"""The second phase: train all the layers together, on one process or several."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ...runtime.system.errors import HotcoldError
from ...runtime.system.progress import progress
from .budget import autocast
from .ffn import Ffn, adam, set_rate
from .held_out import HeldOut
from .layerwise import Layerwise
from .network import Block
from .recipe import Training
from .text import Text
from .weights import load_state, save_state

Batch = list[tuple[Tensor, bool]]  # windows, and whether each is new

STATE = ".training.pt"
_TEXT_SHARE = 0.5  # of the loss is the next token's; the rest is the KL from the original
_STEERING = 0.15  # gentle, since a step's few windows are not typical of all the text
_L1_RISE = 0.5  # of the phase


class Stack(nn.Module):
    def __init__(self, blocks: list[Block], recompute: bool = False) -> None:
        super().__init__()
        self.layers, self.blocks, self.recompute = nn.ModuleList(blocks), blocks, recompute

    def forward(self, hidden: Tensor) -> Tensor:
        for block in self.blocks:
            if self.recompute:
                hidden = checkpoint(block, hidden, use_reentrant=False)
            else:
                hidden = block(hidden)
        return hidden

    def learn(self, on: bool, with_l1: bool = False) -> None:
        """Only our FFNs go into training mode: dropout would make the two models differ."""
        for block in self.blocks:
            for unit in block.ffn.train(on).units:
                unit.wants_l1 = with_l1


def l1_weight(peak: float, done: float) -> float:
    """Rises along a sine, as in ProSparse, and then stays."""
    return peak * math.sin(math.pi / 2 * min(1, done / _L1_RISE)) ** 2


@dataclass
class Position:
    began: float  # on the clock
    steps: int = 0
    windows: int = 0
    done: float = 0.0


class EndToEnd:
    def __init__(
        self, layers: Layerwise, training: Training, accelerator: Accelerator, recompute: bool
    ) -> None:
        self.network, self.recipe, self.clock = layers.network, layers.recipe, layers.clock
        self.training, self.accelerator, self.firing = training, accelerator, layers.firing()
        self.path: Path = layers.folder / STATE
        indices = range(self.network.depth)
        self.teacher = Stack([self.network.block(index) for index in indices])
        self.student = Stack([layers.block(index) for index in indices], recompute).float()
        self.optimizer, self.position = adam(self.student, {}), Position(self.clock.seconds)
        if self.path.is_file():
            state = load_state(self.path)
            self.student.load_state_dict(state["weights"])
            self.optimizer.load_state_dict(state["optimizer"])
            self.position = Position(**state["position"])
            self.clock.set(state["seconds"])
        # Under several processes, this averages the gradients.
        self.shared: Any = accelerator.prepare_model(self.student, device_placement=False)

    def run(self, text: Text, held_out: HeldOut | None, save_seconds: float) -> None:
        """Only the main process has `held_out`, and saves."""
        at, batch, processes = self.position, self.training.batch, self.accelerator.num_processes
        windows, saved = islice(text.endless(), at.windows, None), self.clock.seconds
        bar = progress("Training end to end", 1) if held_out else nullcontext(lambda _: None)
        with bar as advance:
            advance(at.done)
            while at.done < 1:
                drawn = list(islice(windows, processes * self.training.accumulate * batch))
                ours = drawn[self.accelerator.process_index :: processes]
                self._step([ours[start : start + batch] for start in range(0, len(ours), batch)])
                at.steps, at.windows = at.steps + 1, at.windows + len(drawn)
                before, at.done = at.done, self._done(at.windows * self.network.window)
                advance(at.done - before)
                if held_out and (at.done >= 1 or self.clock.seconds >= saved + save_seconds):
                    self._save(held_out)
                    saved = self.clock.seconds

    def _done(self, tokens: int) -> float:
        recipe = self.recipe
        if recipe.tokens:
            return tokens / (recipe.end_to_end * recipe.tokens)
        seconds = recipe.end_to_end * 60 * (recipe.minutes or 0)
        # The processes' clocks differ, and they must agree on when to stop.
        spent = torch.tensor(self.clock.seconds - self.position.began, device=self.network.device)
        return self.accelerator.reduce(spent, "mean").item() / seconds

    def _step(self, batches: list[Batch]) -> None:
        accelerator, at = self.accelerator, self.position
        ffns = [block.ffn for block in self.student.blocks]
        units = [unit for ffn in ffns for unit in ffn.units]
        l1, firing, tokens = l1_weight(self.training.l1, at.done), [], []
        self.student.learn(True, with_l1=l1 > 0)
        for index, batch in enumerate(batches):
            with nullcontext() if index + 1 == len(batches) else accelerator.no_sync(self.shared):
                loss = self._loss(batch)
                if l1:
                    loss = loss + l1 * torch.stack([ffn.l1 for ffn in ffns]).mean()
                accelerator.backward(loss / len(batches))
            firing.append(torch.stack([ffn.firing for ffn in ffns]))
            tokens.append([unit.tokens for unit in units])
        self.student.learn(False)
        # Every process has the same gradients, so all stop together, before any weight is spoilt.
        if not nn.utils.clip_grad_norm_(self.student.parameters(), 1).isfinite():
            raise self._diverged()
        self._pool(units, torch.tensor(tokens, device=self.network.device).sum(0))
        set_rate(self.optimizer, self.training.learning_rate, at.steps, at.done, units)
        self.optimizer.step()
        self.optimizer.zero_grad()
        shares = accelerator.reduce(torch.stack(firing).mean(0), "mean")
        for ffn, share, wanted in zip(ffns, shares, self.firing, strict=True):
            ffn.steer(share, wanted, _STEERING)

    def _pool(self, units: list[Ffn], tokens: Tensor) -> None:
        """Every process must go by the same figures, or their weights would drift apart."""
        counts = self.accelerator.reduce(tokens, "sum").tolist()
        joined = self.accelerator.reduce(torch.cat([unit.spread for unit in units]), "mean")
        spreads = joined.split([len(unit.spread) for unit in units])
        for unit, count, spread in zip(units, counts, spreads, strict=True):
            unit.tokens, unit.spread = count, spread

    def _loss(self, batch: Batch) -> Tensor:
        network = self.network
        tokens = torch.stack([window for window, _ in batch]).to(network.device)
        hidden = network.embed(tokens)
        wanted = network.logits(self.teacher(hidden)).softmax(-1, dtype=torch.float32)
        with autocast(network.device, network.dtype):
            logits = network.logits(self.shared(hidden))
        # Both terms are cross-entropies, so one blended target serves for the two. Text that
        # comes round again would be learnt by heart, so there the original alone teaches.
        shares = wanted.new_tensor([_TEXT_SHARE * new for _, new in batch])[:, None, None]
        following = tokens[:, 1:, None]
        wanted[:, :-1].mul_(1 - shares).scatter_add_(2, following, shares.expand_as(following))
        return functional.cross_entropy(logits.flatten(0, 1).float(), wanted.flatten(0, 1))

    def _save(self, held_out: HeldOut) -> None:
        passage = held_out.start.through(self.student.blocks)
        if not passage.finite:
            raise self._diverged()
        if self.position.done < 1:
            held_out.report(f"Step {self.position.steps}", passage)
        save_state(
            self.path,
            weights=self.student.state_dict(),
            optimizer=self.optimizer.state_dict(),
            position=vars(self.position),
            seconds=self.clock.seconds,
        )

    def _diverged(self) -> HotcoldError:
        return HotcoldError(
            f"The loss turned NaN at step {self.position.steps + 1}. The last good checkpoint is "
            "kept: run this again with a lower --learning-rate to go on from it."
        )
