"""What the solver decided, as a bundle stores it."""

from pathlib import Path
from typing import Literal

from ...solver.cost import Choice, keeps_together
from ...solver.hardware import Hardware
from ...solver.strategies import Objective
from ..model.blocks import STRIPE, FeedForwardSpec, Size
from ..model.kv import Kv
from ..model.precision import Weights
from ..model.spec import ModelSpec
from ..system.errors import HotcoldError
from ..system.files import Record, read_json

DEFAULT_CONTEXT = 4096
APART = "a layer is not on the same device as the keys and values that it borrows"


class Placement(Record, frozen=True, kw_only=True):
    version: Literal[1] = 1
    weights: Weights
    context: Size
    slots: Size
    kv: Kv = "f16"
    vram_budgets: tuple[int, ...]  # one for each GPU
    ram_budget: int | None
    ram_at_hand: int | None = None  # if that, with no budget given, put neurons on the disk
    hardware: Hardware
    objective: Objective
    optimal: bool
    choices: list[Choice]  # the encoder if there is one, each decoder layer, then the head

    @property
    def uses_gpu(self) -> bool:
        return any(choice.uses_gpu for choice in self.choices)

    @property
    def spills(self) -> bool:
        return any(choice.spill for choice in self.choices)

    @property
    def ram_limit(self) -> int | None:
        return self.ram_at_hand if self.ram_budget is None else self.ram_budget

    @property
    def gpu_neurons(self) -> list[int]:
        """For each of the decoder's FFNs."""
        return [choice.gpu_neurons for choice in self.choices if choice.cut]


def read_placement(path: Path, spec: ModelSpec) -> Placement:
    remedy = "Run `hotcold solve` on its folder."
    placement = read_json(path, Placement, 1, remedy)

    def is_sound(choice: Choice, ffn: FeedForwardSpec | None) -> bool:
        whole, gate_rows, spill = choice.gpu_neurons, choice.gpu_gate_rows, choice.spill
        if spill and not (choice.cut and placement.hardware.disk and whole == gate_rows):
            return False
        return (
            (choice.cut is None) == (ffn is None)
            and 0 <= choice.gpu < len(placement.vram_budgets)
            and 0 <= whole <= gate_rows <= (ffn.neurons if ffn else 0) - choice.disk_neurons
            and (choice.dense_on_gpu or gate_rows == whole)
            and (not spill or (spill.neurons > 0 and 0 <= spill.cached <= spill.neurons))
            and (not spill or spill.run in (1, ffn.expert_run if ffn and ffn.experts else STRIPE))
        )

    ffns = [None] * spec.has_encoder + [layer.ffn for layer in spec.decoder] + [None]
    if len(placement.choices) != len(ffns) or not all(map(is_sound, placement.choices, ffns)):
        raise HotcoldError(f"{path} is damaged (its cuts do not fit the model). {remedy}")
    if not keeps_together(placement.choices, lenders(spec)):
        raise HotcoldError(f"{path} is damaged ({APART}). {remedy}")
    return placement


def lenders(spec: ModelSpec) -> dict[int, int]:
    """For each step whose attention has no keys and values of its own, the step that has them."""
    first = int(spec.has_encoder)
    return {
        step: first + attention.lender
        for step, layer in enumerate(spec.decoder, first)
        if (attention := layer.attention) and attention.lender is not None
    }


def choose_context(spec: ModelSpec, requested: int | None) -> int:
    if requested is not None and not 1 <= requested <= spec.max_context:
        raise HotcoldError(
            f"A context of {requested:,} tokens is outside this model's range. "
            f"Choose from 1 to {spec.max_context:,}."
        )
    return requested or min(DEFAULT_CONTEXT, spec.max_context)
