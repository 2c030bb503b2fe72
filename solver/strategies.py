"""What to place for: the least time, or one of the baselines that it is compared with."""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, product
from typing import Literal, TypeVar

from msgspec.structs import replace

from .cost import (
    Choice,
    Cut,
    Problem,
    Segment,
    Step,
    all_in_ram,
    gpu_activations,
    handover_seconds,
    step_cost,
    total_cost,
    whole_on,
)
from .hardware import MIB
from .ilp import DoesNotFit, Entry, OutOfTime, Program, Solution, pick
from .spill import Spill

Objective = Literal["time", "layers", "attention", "powerinfer"]
BASELINES: dict[Objective, str] = {
    "layers": "whole layers, as llama.cpp offloads them",
    "attention": "attention on the GPU, FFNs on the CPU",
    "powerinfer": "PowerInfer's objective",
}
BaselineSpeeds = dict[Objective, float | None]  # estimated tokens/s; None if no plan was found

CUTS_PER_SEGMENT = 32
_CUTS_WITH_THREE_TIERS = 6  # for the GPU and for the disk, since every pair is a choice
_GATES_DECIDE = 0.9  # if they keep less than this share, it may pay to compute them before reading
_MICROSECONDS = 1e6

Value = TypeVar("Value")


def solve(
    problem: Problem,
    vram_budgets: Sequence[int],
    ram_budget: int | None = None,
    objective: Objective = "time",
    gap: float = 0.01,
    time_limit: float = 20,
) -> Solution:
    """The least time is never more than a baseline's, even within the gap."""
    if objective != "time":
        return _solve_for(objective, problem, vram_budgets, ram_budget, gap, time_limit)
    return solve_with_baselines(problem, vram_budgets, ram_budget, objective, gap, time_limit)[0]


def solve_with_baselines(
    problem: Problem,
    vram_budgets: Sequence[int],
    ram_budget: int | None = None,
    objective: Objective = "time",
    gap: float = 0.01,
    time_limit: float = 20,
) -> tuple[Solution, BaselineSpeeds]:
    """Each objective is solved once."""

    def seconds(plan: list[Choice]) -> float:
        return total_cost(problem, plan).seconds

    arguments = (problem, vram_budgets, ram_budget, gap, time_limit)
    solution = _solve_for(objective, *arguments)
    plans = {objective: solution.choices}
    for baseline in BASELINES:
        if baseline == objective or not any(vram_budgets):  # they differ in what the GPU gets
            plans[baseline] = solution.choices
            continue
        with suppress(DoesNotFit, OutOfTime):
            plans[baseline] = _solve_for(baseline, *arguments).choices
    if objective == "time":
        solution = Solution(min(plans.values(), key=seconds), solution.optimal)
    return solution, {b: 1 / seconds(plans[b]) if b in plans else None for b in BASELINES}


def least_ram(problem: Problem, vram_budgets: Sequence[int], objective: Objective = "time") -> int:
    """The smallest RAM budget that the objective can meet."""
    most = all_in_ram(problem).ram_bytes
    try:
        plan = _solve_for(objective, problem, vram_budgets, most - 1, 0.001, 20, frugal=True)
    except (DoesNotFit, OutOfTime):
        return most
    return total_cost(problem, plan.choices).ram_bytes


def _solve_for(
    objective: Objective,
    problem: Problem,
    vram_budgets: Sequence[int],
    ram_budget: int | None,
    gap: float,
    time_limit: float,
    frugal: bool = False,
) -> Solution:
    """If `frugal`, the objective's choices are priced by their RAM."""
    on_cpu, on_gpu = ([whole_on(step, gpu) for step in problem.steps] for gpu in (False, True))
    if ram_budget is not None and total_cost(problem, on_cpu).ram_bytes <= ram_budget:
        ram_budget = None  # it cannot bind
    most = total_cost(problem, on_gpu).vram_bytes
    room = {
        gpu: min(budget, most) - problem.gpu_overhead
        for gpu, budget in enumerate(vram_budgets)
        if budget > problem.gpu_overhead
    }
    if not room and ram_budget is None:
        return Solution(on_cpu, optimal=True)

    def pick_with(gpus: list[int], vram: dict[int, int]) -> Solution:
        ram = None if ram_budget is None else ram_budget - problem.host_bytes
        spills = ram is not None and problem.hardware.disk is not None
        menus = _menus(objective, problem, gpus, vram, spills)
        if frugal:
            menus = [[Entry(e.choice, e.cost, e.cost.ram_bytes / MIB) for e in m] for m in menus]
            return pick(Program(menus, vram, ram, 0, 1, problem.lenders), gap, time_limit)
        handover = 0 if objective == "powerinfer" else handover_seconds(problem.hardware)
        program = Program(menus, vram, ram, handover * _MICROSECONDS, lenders=problem.lenders)
        return pick(program, gap, time_limit)

    if not room:
        return pick_with([0] * len(problem.steps), {})
    largest = max(room, key=room.__getitem__)
    on_largest = [largest] * len(problem.steps)
    pooled = pick_with(on_largest, {largest: sum(room.values())})
    if total_cost(problem, pooled.choices).vram_bytes <= vram_budgets[largest]:
        return pooled
    # That was as if the GPUs were one. Now give each its run of steps, and solve within those.
    return pick_with(_runs(problem, pooled.choices, room), room)


def _runs(problem: Problem, choices: list[Choice], room: dict[int, int]) -> list[int]:
    """A GPU for each step, so that all fill to about the same share."""
    sizes = _vram_with_borrowers(problem, choices)
    ends = [sum(sizes) * end / sum(room.values()) for end in accumulate(room.values())]
    middles = [end - size / 2 for end, size in zip(accumulate(sizes), sizes, strict=True)]
    gpus = [list(room)[sum(middle > end for end in ends[:-1])] for middle in middles]
    return _as_lenders(problem, gpus)


def _vram_with_borrowers(problem: Problem, choices: list[Choice]) -> list[int]:
    """Each step's, with a borrower's counted as its lender's."""
    pairs = zip(problem.steps, choices, strict=True)
    sizes = [step_cost(step, choice, problem.hardware).vram_bytes for step, choice in pairs]
    for borrower, lender in problem.lenders.items():
        sizes[lender] += sizes[borrower]
        sizes[borrower] = 0
    return sizes


def _as_lenders(problem: Problem, by_step: list[Value]) -> list[Value]:
    lenders = problem.lenders
    return [by_step[lenders.get(step, step)] for step in range(len(by_step))]


def _dense_parts_in_order(problem: Problem, gpus: list[int], room: dict[int, int]) -> list[bool]:
    """PowerInfer's rule for which are on a GPU: they go first, while they fit."""
    dense_only = [replace(whole_on(step, gpu=False), dense_on_gpu=True) for step in problem.steps]
    left, fits = dict(room), []
    for gpu, size in zip(gpus, _vram_with_borrowers(problem, dense_only), strict=True):
        left[gpu] = left.get(gpu, 0) - size
        fits.append(left[gpu] >= 0)
    return _as_lenders(problem, fits)


def _menus(
    objective: Objective, problem: Problem, gpus: list[int], room: dict[int, int], spills: bool
) -> list[list[Entry]]:
    menus, in_order = [], _dense_parts_in_order(problem, gpus, room)
    cuts = _CUTS_WITH_THREE_TIERS if spills and room else CUTS_PER_SEGMENT
    for step, gpu, fits in zip(problem.steps, gpus, in_order, strict=True):
        on_cpu = whole_on(step, gpu=False)
        dense_only = replace(on_cpu, dense_on_gpu=True)
        if not room:
            choices = [on_cpu]
        elif objective == "time":
            choices = every_choice(step, cuts)
        elif objective == "powerinfer":
            choices = _powerinfer_choices(problem, step, fits, cuts)
        else:
            choices = [on_cpu, whole_on(step, gpu=True) if objective == "layers" else dense_only]
        if spills and step.segment:
            choices += _spilling(step.segment, choices, cuts)
        menus.append([_entry(objective, problem, step, replace(c, gpu=gpu)) for c in choices])
    return menus


def _entry(objective: Objective, problem: Problem, step: Step, choice: Choice) -> Entry:
    cost = step_cost(step, choice, problem.hardware)
    if objective == "powerinfer":  # it says nothing of the disk, so there the time breaks ties
        price = bool(choice.spill) * cost.seconds - gpu_activations(step, choice)
    else:
        price = cost.seconds * _MICROSECONDS
    return Entry(choice, cost, price)


def _counts(segment: Segment, cuts: int) -> list[int]:
    return [*range(0, segment.neurons, math.ceil(segment.neurons / cuts)), segment.neurons]


def every_choice(step: Step, cuts: int = CUTS_PER_SEGMENT) -> list[Choice]:
    """Hot neurons alone; or, beside the dense parts, with every gate row, or gate rows alone."""
    if not (segment := step.segment):
        return [Choice(False), Choice(True)]
    counts = _counts(segment, cuts)
    choices = [Choice(on_gpu, Cut(n, n)) for on_gpu in (False, True) for n in counts]
    # Away from the dense parts, the gates would cost a transfer of their own.
    choices += [Choice(True, cut) for n in counts for cut in (Cut(n, segment.neurons), Cut(0, n))]
    return list(dict.fromkeys(choices))


def _spilling(segment: Segment, choices: list[Choice], cuts: int) -> list[Choice]:
    """Those choices, with each number of their last neurons on the disk."""
    kinds = [Spill(0, True, run=segment.run)]
    if segment.kept.sum() < _GATES_DECIDE * segment.selected.sum():
        kinds += [Spill(0, False), replace(kinds[0], gates_apart=True)]
    counts = [segment.neurons - first for first in _counts(segment, cuts)[:-1]]
    return [
        replace(choice, spill=replace(kind, neurons=count))
        for choice, count, kind in product(choices, counts, kinds)
        if choice.gpu_gate_rows == choice.gpu_neurons <= segment.neurons - count
    ]


def _powerinfer_choices(
    problem: Problem, step: Step, dense_on_gpu: bool, cuts: int
) -> list[Choice]:
    """No neurons, or enough that computing them all on the GPU would repay a synchronisation."""
    if not (segment := step.segment):
        return [Choice(dense_on_gpu)]
    hardware = problem.hardware
    saved = 1 / hardware.cpu_bytes_per_second - 1 / hardware.gpu_bytes_per_second
    each = saved * sum(segment.neuron_bytes)
    enough = (n for n in _counts(segment, cuts) if n * each >= hardware.sync_seconds)
    return [Choice(dense_on_gpu, Cut(n, n)) for n in dict.fromkeys([0, *enough])]
