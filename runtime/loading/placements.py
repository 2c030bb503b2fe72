"""Which placement a run takes: the shipped one, one cached for these budgets, or a new one."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace

import msgspec

from ...solver.cost import Problem, all_in_ram, total_cost, vram_by_gpu
from ...solver.hardware import DEFAULT_PROFILE, PROFILES, Hardware
from ...solver.strategies import Objective
from ..bundle.reader import Bundle
from ..model.kv import check_kv
from ..placement.budget import (
    Budget,
    check_objective,
    find_hardware,
    parse_size,
    place,
    with_disk_if_needed,
)
from ..placement.stored import Placement, read_placement
from ..system.errors import HotcoldError
from ..system.files import cache_root, write_json
from ..system.ram import ram_at_hand

_COST_MODEL = 4  # raise this when prices change, so that cached placements are solved again


@dataclass(frozen=True, kw_only=True)
class Devices:
    """Where to run. With no budget: as it was solved if that fits, else in the free memory."""

    device: str = "auto"
    vram_budget: str | float | None = None
    ram_budget: str | float | None = None
    hardware: str | None = None
    objective: Objective = "time"
    reset_gpu_index: bool = False  # solve again, whatever was shipped or cached
    kv: str | None = None  # "f16" or "q8_0"; by default as it was solved
    adapt: bool = True  # let the hot neurons follow the conversation, within the same budgets


class Chooser:
    def __init__(
        self, bundle: Bundle, context: int, slots: int, devices: Devices, dense: bool = False
    ) -> None:
        """With `dense`, it places for computing every neuron, which needs no predictors."""
        self.bundle, self.context, self.devices, self.dense = bundle, context, devices, dense
        self.objective = check_objective(devices.objective)
        self.layout = bundle.layout.as_dense() if dense else bundle.layout
        self.hardware = find_hardware(devices.hardware) if devices.hardware else None
        # A budget given now wins. The one that it was solved for holds only if that much is free.
        ram, at_hand = bundle.placement.ram_budget, ram_at_hand()
        if devices.ram_budget is not None:
            ram = parse_size(devices.ram_budget, "RAM budget")
        elif ram is not None and ram > at_hand:
            ram = None
        profile = self.hardware or PROFILES[DEFAULT_PROFILE]
        kv = check_kv(devices.kv or bundle.placement.kv)
        self.budget = Budget(
            (0,), ram, profile, context, slots, at_hand if ram is None else None, kv
        )

    @property
    def fits_in_ram(self) -> bool:
        return all_in_ram(self._problem(self.budget)).ram_bytes <= (self.budget.ram_limit or 0)

    def without_gpu(self) -> Placement | None:
        """None if it all fits in RAM."""
        return None if self.fits_in_ram else self.solved((0,), self.budget.hardware)

    def shipped(self, free_vram: tuple[int, ...]) -> Placement | None:
        """One solved with no VRAM budget states no wish, and one with a disk was for another."""
        placement, slots = self.bundle.placement, self.budget.slots
        placement = msgspec.structs.replace(
            placement, context=self.context, slots=slots, kv=self.budget.kv
        )
        if not any(placement.vram_budgets) or placement.spills:
            return None
        if self.objective != "time" or self.devices.reset_gpu_index:
            return None
        # One from an earlier release was charged for smaller buffers, and keeps its neurons.
        as_solved = self.vram_needed(self.bundle.placement)
        allowed = tuple(
            max(size, as_solved.get(i, 0)) for i, size in enumerate(placement.vram_budgets)
        )
        fits = self._fits(placement, free_vram) and self._fits(placement, allowed)
        return placement if fits else None

    def solved(self, vram: tuple[int, ...], hardware: Hardware) -> Placement:
        budget, afresh = (
            replace(self.budget, vram=vram, hardware=hardware),
            self.devices.reset_gpu_index,
        )
        budget = replace(
            budget, hardware=with_disk_if_needed(self._problem(budget), budget, afresh)
        )
        # RAM that is plenty changes nothing, so it must not defeat the cache.
        limits = replace(budget, ram_at_hand=None) if self.fits_in_ram else budget
        key = (_COST_MODEL, self.bundle.manifest.fingerprint, self.dense, limits, self.objective)
        name = hashlib.sha256(msgspec.json.encode(key)).hexdigest()[:32]
        path = cache_root() / "placements" / f"{name}.json"
        if not afresh:
            with suppress(HotcoldError, OSError):
                cached = read_placement(path, self.bundle.spec)
                if cached.context == self.context and self._fits(cached, vram):
                    return cached
        placement = place(self.layout, self.bundle.manifest.weights, budget, self.objective)
        with suppress(OSError):
            write_json(path, placement)
        return placement

    def vram_needed(self, placement: Placement) -> dict[int, int]:
        return vram_by_gpu(self.layout.problem_of(placement), placement.choices)

    def _problem(self, budget: Budget) -> Problem:
        weights = self.bundle.manifest.weights
        return self.layout.problem(weights, self.context, budget.slots, budget.hardware, budget.kv)

    def _fits(self, placement: Placement, vram: tuple[int, ...]) -> bool:
        ram = total_cost(self.layout.problem_of(placement), placement.choices).ram_bytes
        needed = self.vram_needed(placement).items()
        return ram <= (self.budget.ram_limit or 0) and all(
            gpu < len(vram) and size <= vram[gpu] for gpu, size in needed
        )
