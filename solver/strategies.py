"""What to place for: the least time, or one of the baselines that it is compared with."""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, product
from typing import Literal

from msgspec.structs import replace

from .cost import (
    Choice,
    Cut,
    Problem,
    Segment,
    Step,
    gpu_activations,
    handover_seconds,
    step_cost,
    total_cost,
    whole_on,
)
from .ilp import DoesNotFit, Entry, Program, Solution, pick

Objective = Literal["time", "layers", "attention", "powerinfer"]
BASELINES: dict[Objective, str] = {
    "layers": "whole layers, as llama.cpp offloads them",
    "attention": "attention on the GPU, FFNs on the CPU",
    "powerinfer": "PowerInfer's objective",
}

CUTS_PER_SEGMENT = 32
_MICROSECONDS = 1e6


def solve(
    problem: Problem,
    vram_budgets: Sequence[int],
    ram_budget: int | None = None,
    objective: Objective = "time",
    gap: float = 0.01,
    time_limit: float = 20,
) -> Solution:
    """The least time is never more than a baseline's, even within the gap."""
    arguments = (problem, vram_budgets, ram_budget, gap, time_limit)
    solution = _solve_for(objective, *arguments)
    plans = [solution.choices]
    for baseline in BASELINES if objective == "time" else ():
        with suppress(DoesNotFit):
            plans.append(_solve_for(baseline, *arguments).choices)
    return Solution(
        min(plans, key=lambda plan: total_cost(problem, plan).seconds), solution.optimal
    )


def _solve_for(
    objective: Objective,
    problem: Problem,
    vram_budgets: Sequence[int],
    ram_budget: int | None,
    gap: float,
    time_limit: float,
) -> Solution:
    on_cpu, on_gpu = ([whole_on(step, gpu) for step in problem.steps] for gpu in (False, True))
    if ram_budget is not None and total_cost(problem, on_cpu).ram_bytes <= ram_budget:
        ram_budget = None  # it cannot bind
    most = total_cost(problem, on_gpu).vram_bytes
    room = {
        gpu: min(budget, most) - problem.gpu_overhead
        for gpu, budget in enumerate(vram_budgets)
        if budget > problem.gpu_overhead
    }
    if not room:
        if ram_budget is not None:
            raise DoesNotFit
        return Solution(on_cpu, optimal=True)

    def pick_with(gpus: list[int], vram: dict[int, int]) -> Solution:
        menus = _menus(objective, problem, gpus, vram)
        ram = None if ram_budget is None else ram_budget - problem.host_bytes
        handover = 0 if objective == "powerinfer" else handover_seconds(problem.hardware)
        return pick(Program(menus, vram, ram, handover * _MICROSECONDS), gap, time_limit)

    largest = max(room, key=room.__getitem__)
    on_largest = [largest] * len(problem.steps)
    pooled = pick_with(on_largest, {largest: sum(room.values())})
    if total_cost(problem, pooled.choices).vram_bytes <= vram_budgets[largest]:
        return pooled
    # That was as if the GPUs were one. Now give each its run of steps, and solve within those.
    return pick_with(_runs(problem, pooled.choices, room), room)


def _runs(problem: Problem, choices: list[Choice], room: dict[int, int]) -> list[int]:
    """A GPU for each step, so that all fill to about the same share."""
    pairs = zip(problem.steps, choices, strict=True)
    sizes = [step_cost(step, choice, problem.hardware).vram_bytes for step, choice in pairs]
    ends = [sum(sizes) * end / sum(room.values()) for end in accumulate(room.values())]
    middles = [end - size / 2 for end, size in zip(accumulate(sizes), sizes, strict=True)]
    return [list(room)[sum(middle > end for end in ends[:-1])] for middle in middles]


def _menus(
    objective: Objective, problem: Problem, gpus: list[int], room: dict[int, int]
) -> list[list[Entry]]:
    menus, left = [], dict(room)
    for step, gpu in zip(problem.steps, gpus, strict=True):
        on_cpu = whole_on(step, gpu=False)
        dense_only = replace(on_cpu, dense_on_gpu=True)
        if objective == "time":
            choices = every_choice(step)
        elif objective == "powerinfer":  # dense parts go first, in order, while they fit
            left[gpu] -= step_cost(step, dense_only, problem.hardware).vram_bytes
            choices = _powerinfer_choices(problem, step, dense_on_gpu=left[gpu] >= 0)
        else:
            choices = [on_cpu, whole_on(step, gpu=True) if objective == "layers" else dense_only]
        menus.append([_entry(objective, problem, step, replace(c, gpu=gpu)) for c in choices])
    return menus


def _entry(objective: Objective, problem: Problem, step: Step, choice: Choice) -> Entry:
    cost = step_cost(step, choice, problem.hardware)
    price = (
        -gpu_activations(step, choice)
        if objective == "powerinfer"
        else cost.seconds * _MICROSECONDS
    )
    return Entry(choice, cost, price)


def _counts(segment: Segment) -> list[int]:
    return [
        *range(0, segment.neurons, math.ceil(segment.neurons / CUTS_PER_SEGMENT)),
        segment.neurons,
    ]


def every_choice(step: Step) -> list[Choice]:
    """Hot neurons alone; or, beside the dense parts, with every gate row, or gate rows alone."""

    def cuts(segment: Segment, dense_on_gpu: bool) -> list[Cut]:
        found = [Cut(count, count) for count in _counts(segment)]
        if dense_on_gpu:  # else the gates would cost a transfer of their own
            found += [cut for n in _counts(segment) for cut in (Cut(n, segment.neurons), Cut(0, n))]
        return list(dict.fromkeys(found))

    return [
        Choice(on_gpu, combination)
        for on_gpu in (False, True)
        for combination in product(*(cuts(segment, on_gpu) for segment in step.segments))
    ]


def _powerinfer_choices(problem: Problem, step: Step, dense_on_gpu: bool) -> list[Choice]:
    """No neurons, or enough that computing them all on the GPU would repay a synchronisation."""
    hardware = problem.hardware
    saved = 1 / hardware.cpu_bytes_per_second - 1 / hardware.gpu_bytes_per_second

    def cuts(segment: Segment) -> list[Cut]:
        each = saved * segment.row_bytes * (1 + segment.other_rows)
        enough = (n for n in _counts(segment) if n * each >= hardware.sync_seconds)
        return [Cut(n, n) for n in dict.fromkeys([0, *enough])]

    return [Choice(dense_on_gpu, combination) for combination in product(*map(cuts, step.segments))]
