"""From a user's budgets to a placement."""

import json
import re
from dataclasses import dataclass, replace
from typing import get_args

import msgspec

from ...solver.cost import Problem, all_in_ram
from ...solver.hardware import DEFAULT_PROFILE, GIB, MIB, PROFILES, Hardware
from ...solver.ilp import DoesNotFit, OutOfTime
from ...solver.strategies import BaselineSpeeds, Objective, least_ram, solve, solve_with_baselines
from ..model.kv import Kv, check_kv
from ..model.precision import Weights
from ..system.errors import HotcoldError, first_line
from ..system.files import check_version, user_path
from ..system.ram import ram_at_hand
from .layout import SHORT_CONTEXT, Layout
from .stored import Placement, choose_context

WORTHWHILE_SPEEDUP = 1.1  # under this, sparsity is said to gain little
_SIZE = re.compile(r"(\d+(?:\.\d*|,\d\d?)?|\.\d+) *(?:([kmgt])(i?)b?|(b))?", re.IGNORECASE)
_USABLE_VRAM = 0.9  # of a card, when no budget is given: the display needs some


def parse_size(size: str | float, what: str) -> int:
    """A bare number is GiB, as in PowerInfer. So is "8G" or "8 GB": cards are sold that way."""
    match = _SIZE.fullmatch(str(size).strip())
    if not match or len(match[1]) > 20:
        raise HotcoldError(f"{size!r} is not a {what}. Give a size such as 8GiB, 500MiB or 0.")
    unit = 1 if match[4] else 1024 ** ("kmgt".index((match[2] or "g").lower()) + 1)
    count = float(match[1].replace(",", ".")) * unit
    if count > 1024 * GIB * 16:
        raise HotcoldError(f"{size!r} is too large a {what}; a bare number is GiB. Add a unit.")
    return int(count)


def parse_budgets(budgets: str | float) -> tuple[int, ...]:
    """One for each GPU. A comma between two digits is a decimal comma."""
    sizes = re.split(r"(?<!\d),|,(?!\d)", str(budgets))
    return tuple(parse_size(size, "VRAM budget") for size in sizes)


def show_size(count: float) -> str:
    for unit, size in (("GiB", GIB), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def check_objective(name: str) -> Objective:
    known: tuple[Objective, ...] = get_args(Objective)
    if name not in known:
        raise HotcoldError(f"{name!r} is not an objective. Choose from {', '.join(known)}.")
    return name


class _Profile(msgspec.Struct):
    version: int = 1  # people write these by hand, so it may be left out


def find_hardware(name: str) -> Hardware:
    if profile := PROFILES.get(name.lower()):
        return profile
    path = user_path(name)
    if not path.is_file():
        raise HotcoldError(
            f"{name!r} is neither a hardware profile nor a file. Choose from {', '.join(PROFILES)}."
        )
    with path.open("rb") as file:
        content = file.read(MIB)  # far more than any profile
    try:
        text = content.decode(json.detect_encoding(content), "replace")
        check_version(path, msgspec.json.decode(text, type=_Profile, strict=False).version, 1)
        return msgspec.json.decode(text, type=Hardware, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise HotcoldError(
            f"{path} is not a hardware profile ({first_line(error)}). "
            "It needs vram_bytes, gpu_bytes_per_second and cpu_bytes_per_second, as JSON."
        ) from None


@dataclass(frozen=True)
class Budget:
    vram: tuple[int, ...]  # for each GPU
    ram: int | None
    hardware: Hardware
    context: int | None
    slots: int
    ram_at_hand: int | None = None  # the limit if `ram` is not given
    kv: Kv = "f16"

    @property
    def ram_limit(self) -> int | None:
        return self.ram_at_hand if self.ram is None else self.ram

    @staticmethod
    def parse(
        vram: str | float | None = None,
        ram: str | float | None = None,
        hardware: str | None = None,
        context: int | None = None,
        slots: int = 1,
        kv: str = "f16",
    ) -> "Budget":
        """With neither a VRAM budget nor hardware, the plan is for the CPU alone.

        Named hardware is taken to be another machine, so this one's RAM does not limit it.
        """
        if not 1 <= slots <= 1024:
            raise HotcoldError(f"{slots} is not a number of slots. Choose from 1 to 1,024.")
        profile = find_hardware(hardware or DEFAULT_PROFILE)
        whole_card = int(_USABLE_VRAM * profile.vram_bytes) if hardware else 0
        vram_bytes = (whole_card,) if vram is None else parse_budgets(vram)
        ram_bytes = None if ram is None else parse_size(ram, "RAM budget")
        at_hand = None if hardware else ram_at_hand()
        return Budget(vram_bytes, ram_bytes, profile, context, slots, at_hand, check_kv(kv))


def with_disk_if_needed(problem: Problem, budget: Budget, afresh: bool = False) -> Hardware:
    """A profile that names no disk gets this machine's."""
    hardware, ram = budget.hardware, budget.ram_limit
    if hardware.disk or ram is None or all_in_ram(problem).ram_bytes <= ram:
        return hardware
    from ..system.disk_speed import disk_speed

    return msgspec.structs.replace(hardware, disk=disk_speed(afresh))


def place(
    layout: Layout, weights: Weights, budget: Budget, objective: Objective = "time"
) -> Placement:
    return _place(layout, weights, budget, objective, compared=False)[0]


def place_with_baselines(
    layout: Layout, weights: Weights, budget: Budget, objective: Objective = "time"
) -> tuple[Placement, BaselineSpeeds]:
    """The baselines have the same budgets. The least time solves them anyway."""
    return _place(layout, weights, budget, objective, compared=True)


def _place(
    layout: Layout, weights: Weights, budget: Budget, objective: Objective, compared: bool
) -> tuple[Placement, BaselineSpeeds]:
    context, ram = choose_context(layout.spec, budget.context), budget.ram_limit
    problem = layout.problem(weights, context, budget.slots, budget.hardware, budget.kv)
    problem = replace(problem, hardware=with_disk_if_needed(problem, budget))
    arguments = problem, budget.vram, ram, objective
    try:
        solution, speeds = solve_with_baselines(*arguments) if compared else (solve(*arguments), {})
    except OutOfTime:
        raise HotcoldError(
            "The solver ran out of time before it found a placement within these budgets, or "
            "showed that there is none. Give a little more with --ram-budget or --vram-budget."
        ) from None
    except DoesNotFit:
        vram = f"{show_size(sum(budget.vram))} of VRAM and " if any(budget.vram) else ""
        available = " that is available" if budget.ram is None else ""
        raise HotcoldError(
            f"The model does not fit {vram}the {show_size(ram or 0)} of RAM{available}, even with "
            f"its neurons on the disk. The smallest --ram-budget that works is "
            f"{_rounded_up(least_ram(problem, budget.vram, objective))}; a shorter context (-c) or "
            "fewer --slots would lower that."
        ) from None
    placement = Placement(
        weights=weights,
        context=context,
        slots=budget.slots,
        kv=budget.kv,
        vram_budgets=budget.vram,
        ram_budget=budget.ram,
        ram_at_hand=budget.ram_at_hand if any(c.spill for c in solution.choices) else None,
        hardware=problem.hardware,
        objective=objective,
        optimal=solution.optimal,
        choices=solution.choices,
    )
    return placement, speeds


def _rounded_up(size: int) -> str:
    unit, name = (MIB, "MiB") if size >= 100 * MIB else (1024, "KiB")
    return f"{-(-size // unit)}{name}"


def cpu_seconds(layout: Layout, weights: Weights) -> float:
    """For a token of a short text with no GPU, estimated on the default profile. For ratios."""
    context = min(SHORT_CONTEXT, layout.spec.max_context)
    problem = layout.problem(weights, context, 1, PROFILES[DEFAULT_PROFILE])
    return all_in_ram(problem).seconds
