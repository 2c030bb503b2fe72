"""From a user's budgets to a placement, and from a placement to its figures and reasons."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ..solver import ilp
from ..solver.cost import Choice, Problem, Step, gpu_share, step_cost, total_cost, whole_on
from ..solver.hardware import DEFAULT_PROFILE, GIB, PROFILES, Hardware
from .errors import HotcoldError, first_line
from .formats import Format
from .placement import Layout, Placement, choose_context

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


def show_size(count: float) -> str:
    for unit, size in (("GiB", GIB), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def find_hardware(name: str) -> Hardware:
    if profile := PROFILES.get(name.lower()):
        return profile
    path = Path(name).expanduser()
    if not path.is_file():
        raise HotcoldError(
            f"{name!r} is neither a hardware profile nor a file. Choose from {', '.join(PROFILES)}."
        )
    content = path.read_bytes()
    try:
        text = content.decode(
            "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        )
        return msgspec.json.decode(text, type=Hardware, strict=False)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise HotcoldError(
            f"{path} is not a hardware profile ({first_line(error)}). "
            "It needs vram_bytes, gpu_bytes_per_second and cpu_bytes_per_second, as JSON."
        ) from None


@dataclass(frozen=True)
class Budget:
    vram: int
    ram: int | None
    hardware: Hardware
    context: int | None
    slots: int

    @staticmethod
    def parse(
        vram: str | float | None = None,
        ram: str | float | None = None,
        hardware: str | None = None,
        context: int | None = None,
        slots: int = 1,
    ) -> "Budget":
        """With neither a VRAM budget nor hardware, the plan is for the CPU alone."""
        if not 1 <= slots <= 1024:
            raise HotcoldError(f"{slots} is not a number of slots. Choose from 1 to 1,024.")
        profile = find_hardware(hardware or DEFAULT_PROFILE)
        whole_card = int(_USABLE_VRAM * profile.vram_bytes) if hardware else 0
        vram_bytes = whole_card if vram is None else parse_size(vram, "VRAM budget")
        ram_bytes = None if ram is None else parse_size(ram, "RAM budget")
        return Budget(vram_bytes, ram_bytes, profile, context, slots)


def place(layout: Layout, weights: Format, budget: Budget) -> Placement:
    context = choose_context(layout.model, budget.context)
    problem = layout.problem(weights, context, budget.slots, budget.hardware)
    try:
        solution = ilp.solve(problem, budget.vram, budget.ram)
    except ilp.DoesNotFit:
        needed = total_cost(problem, [whole_on(step, gpu=False) for step in problem.steps])
        raise HotcoldError(
            f"The model does not fit {show_size(budget.vram)} of VRAM and "
            f"{show_size(budget.ram or 0)} of RAM: in RAM alone it takes "
            f"{show_size(needed.ram_bytes)}. Raise a budget, or shorten the context."
        ) from None
    return Placement(
        weights=weights,
        context=context,
        slots=budget.slots,
        vram_budget=budget.vram,
        ram_budget=budget.ram,
        hardware=budget.hardware,
        optimal=solution.optimal,
        choices=solution.choices,
    )


def describe(layout: Layout, placement: Placement) -> dict[str, Any]:
    problem = layout.problem(
        placement.weights, placement.context, placement.slots, placement.hardware
    )
    cost = total_cost(problem, placement.choices)
    cpu_only = total_cost(problem, [whole_on(step, gpu=False) for step in problem.steps])
    pairs = list(zip(problem.steps, placement.choices, strict=True))
    return {
        "weights": placement.weights,
        "context": placement.context,
        "slots": placement.slots,
        "hardware": placement.hardware.name,
        "vram_budget": placement.vram_budget,
        "vram_bytes": cost.vram_bytes,
        "vram_overhead_bytes": problem.gpu_overhead,
        "ram_bytes": cost.ram_bytes,
        "gpu_neurons": [sum(cut.neurons for cut in c.cuts) for c in placement.choices if c.cuts],
        "estimated_tokens_per_second": 1 / cost.seconds,
        "estimated_cpu_tokens_per_second": 1 / cpu_only.seconds,
        "optimal": placement.optimal,
        "steps": [_describe_step(problem, step, choice, placement) for step, choice in pairs],
    }


def _describe_step(
    problem: Problem, step: Step, choice: Choice, placement: Placement
) -> dict[str, Any]:
    cost = step_cost(step, choice, problem.hardware)
    return {
        "name": step.name,
        "dense_parts": "gpu" if choice.dense_on_gpu else "cpu",
        "neurons": sum(segment.neurons for segment in step.segments),
        "gpu_neurons": sum(cut.neurons for cut in choice.cuts),
        "gpu_gate_rows": sum(cut.gate_rows for cut in choice.cuts),
        "gpu_share": gpu_share(step, choice),
        "vram_bytes": cost.vram_bytes,
        "estimated_seconds": cost.seconds,
        "why": _reason(problem, step, choice, placement),
    }


def _reason(problem: Problem, step: Step, choice: Choice, placement: Placement) -> str:
    if placement.vram_budget == 0:
        return "no VRAM budget"
    if placement.vram_budget <= problem.gpu_overhead:
        return "the reserve takes the whole budget"
    if choice == whole_on(step, gpu=True):
        return "all of it is worth its VRAM" if step.segments else "read whole, so worth its VRAM"
    if any(cut.gate_rows > cut.neurons for cut in choice.cuts):
        return "gate rows are read most often"
    if any(cut.neurons for cut in choice.cuts):
        return "hot neurons pay for the split"
    if choice.dense_on_gpu:
        return "attention saves more per byte"
    alone = step_cost(step, Choice(True, choice.cuts), problem.hardware).vram_bytes
    if alone + problem.gpu_overhead > placement.vram_budget:
        return "too large for the budget"
    return "runs once per prompt" if step.name == "encoder" else "VRAM saves more elsewhere"
