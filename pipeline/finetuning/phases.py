"""One conversion's course: gather the text, run the two phases, and export."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

from ...data.sources import Source
from ...runtime.system.errors import HotcoldError
from ...runtime.system.progress import notify
from ...runtime.text.tokenizer import Tokenizer
from ..calibration.samples import WINDOW
from ..sources.checkpoint import Checkpoint
from . import budget
from .end_to_end import EndToEnd
from .export import export
from .held_out import HeldOut
from .layerwise import Layerwise
from .network import Block, Network
from .recipe import Converted, Recipe, Training
from .text import OWN, Text, cut_text, draw, write_own_text
from .weights import drop_damaged_states, load_state, save_state

_TEXT = ".text.pt"
_OWN_SHARE = 0.25  # of the first phase's tokens
_FEWEST_OWN = 4096  # fewer are not worth the wait: a small batch takes as many steps


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """The main process calls `lead`, and any others `assist`."""

    checkpoint: Checkpoint
    recipe: Recipe
    training: Training
    accelerator: Accelerator
    device: torch.device
    recompute: bool
    save_seconds: float
    clock: budget.Clock = field(default_factory=budget.Clock)

    def lead(self, folder: Path, sources: list[Source], name: str, fingerprint: str) -> Converted:
        drop_damaged_states(folder)
        layers = self._layers(folder)
        network, indices = layers.network, range(layers.network.depth)
        if (folder / _TEXT).is_file():
            notify("Resuming from the last checkpoint.")
        else:
            self._gather_text(folder, network, sources)
        text, layer_tokens = _read_text(folder)
        held_out = HeldOut(network, text)
        windows = text.mixed(max(2, layer_tokens // network.window))
        passage = layers.run(windows, held_out)
        scores = after_layers = held_out.report("After the layers", passage)

        blocks: Iterable[Block] = map(layers.block, indices)
        trained = 0
        self.call_others(folder if self.recipe.end_to_end else None)
        if self.recipe.end_to_end:
            phase = EndToEnd(layers, self.training, self.accelerator, self.recompute)
            phase.run(text, held_out, self.save_seconds)
            blocks, trained = phase.student.blocks, phase.position.windows * network.window
            passage = held_out.start.through(blocks)
            scores = held_out.report("After training", passage)
        export(self.checkpoint, network, blocks, self.recipe.activation, folder)
        return Converted(
            fingerprint=fingerprint,
            model=name,
            identity=self.checkpoint.identity,
            original_activation=network.activation,
            recipe=self.recipe,
            training=self.training,
            text_tokens={source: rows.numel() for source, rows in text.fit.items()},
            layer_tokens=windows.numel(),
            end_to_end_tokens=trained,
            seconds=round(self.clock.seconds, 1),
            device=self.device.type,
            precision=str(network.dtype).removeprefix("torch."),
            processes=self.accelerator.num_processes,
            libraries={n: metadata.version(n) for n in ("hotcold", "torch", "transformers")},
            after_layers=after_layers,
            held_out=scores,
            layer_sparsity=passage.layer_sparsity,
        )

    def call_others(self, folder: Path | None) -> None:
        """To train from what is in `folder`, or with None to go home."""
        broadcast_object_list([folder and str(folder.resolve())])

    def assist(self) -> None:
        (called,) = broadcast_object_list([None])
        if called is None:
            return
        if not (folder := Path(called)).is_dir():
            raise HotcoldError(f"This machine cannot see {folder}. Put -o on shared storage.")
        phase = EndToEnd(self._layers(folder), self.training, self.accelerator, self.recompute)
        phase.run(_read_text(folder)[0], None, self.save_seconds)

    def _layers(self, folder: Path) -> Layerwise:
        window = min(WINDOW, self.checkpoint.spec.max_context)
        network = Network(self.checkpoint, window, self.device, budget.choose_dtype(self.device))
        return Layerwise(network, self.recipe, folder, self.clock)

    def _gather_text(self, folder: Path, network: Network, sources: list[Source]) -> None:
        spec, files = self.checkpoint.spec, folder / ".tokenizer"
        tokenizer = Tokenizer(files, self.checkpoint.export_tokenizer(files), spec.vocabulary)
        at_once = self.accelerator.num_processes * self.training.batch
        layer_tokens, total = budget.plan_tokens(self.recipe, network, at_once)
        text = cut_text(tokenizer, draw(sources, total), network.window, total)
        own = int(_OWN_SHARE * layer_tokens)
        if own >= _FEWEST_OWN and budget.fits_whole(spec, self.device):
            text.fit[OWN] = write_own_text(network, tokenizer, text.mixed(1000), own)
        if (found := sum(rows.numel() for rows in text.fit.values())) < 0.7 * total:
            notify(
                f"The text gives {found:,} tokens, and the budget could use {total:,}. "
                "More --data would convert better."
            )
        save_state(folder / _TEXT, fit=text.fit, held_out=text.held_out, layer_tokens=layer_tokens)


def _read_text(folder: Path) -> tuple[Text, int]:
    state = load_state(folder / _TEXT)
    return Text(state["fit"], state["held_out"]), state["layer_tokens"]
