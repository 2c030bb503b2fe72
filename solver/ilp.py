"""The placement with the least time per token, as an integer linear program.

Each step gets a list of choices, priced by the cost model, and the program picks one for each.
So the cost model need not be linear, and the optimum is exact for it on the grid of cuts.
"""

import math
from dataclasses import dataclass
from itertools import pairwise, product

import pulp

from .cost import (
    Choice,
    Cost,
    Cut,
    Problem,
    Segment,
    Step,
    handover_seconds,
    step_cost,
    total_cost,
    whole_on,
)
from .hardware import MIB

CUTS_PER_SEGMENT = 32
_MICROSECONDS = 1e6  # with MiB, units that keep the coefficients near 1

Menu = list[tuple[Choice, Cost]]


class DoesNotFit(Exception):
    """No placement meets both budgets."""


@dataclass(frozen=True)
class Solution:
    choices: list[Choice]
    optimal: bool  # within the gap; false if the time ran out first


def solve(
    problem: Problem,
    vram_budget: int,
    ram_budget: int | None = None,
    gap: float = 0.002,
    time_limit: float = 30,
) -> Solution:
    on_cpu = [whole_on(step, gpu=False) for step in problem.steps]
    on_gpu = [whole_on(step, gpu=True) for step in problem.steps]
    if ram_budget is not None and total_cost(problem, on_cpu).ram_bytes <= ram_budget:
        ram_budget = None  # it cannot bind
    vram_left = min(vram_budget, total_cost(problem, on_gpu).vram_bytes) - problem.gpu_overhead
    if vram_left <= 0:
        if ram_budget is not None:
            raise DoesNotFit
        return Solution(on_cpu, optimal=True)

    menus = [priced_choices(step, problem) for step in problem.steps]
    ram_left = None
    if ram_budget is None:
        menus = [_without_dominated(menu) for menu in menus]
    else:
        ram_left = ram_budget - problem.host_bytes - problem.scratch_bytes
    margin = 0
    while True:
        limits = (vram_left - margin, None if ram_left is None else ram_left - margin)
        solution = _pick(problem, menus, *limits, gap, time_limit)
        cost = total_cost(problem, solution.choices)
        if cost.vram_bytes <= vram_budget and (ram_budget is None or cost.ram_bytes <= ram_budget):
            return solution
        margin = 4 * margin + 1  # the solver's tolerance let a few bytes through


def priced_choices(step: Step, problem: Problem) -> Menu:
    cuts = product(*(_cuts(segment) for segment in step.segments))
    choices = [Choice(on_gpu, cut) for cut, on_gpu in product(cuts, (False, True))]
    return [(choice, step_cost(step, choice, problem.hardware)) for choice in choices]


def _cuts(segment: Segment) -> list[Cut]:
    """Hot neurons alone, hot neurons with every gate row, or gate rows alone."""
    size = math.ceil(segment.neurons / CUTS_PER_SEGMENT)
    counts = [*range(0, segment.neurons, size), segment.neurons]
    cuts = (cut for n in counts for cut in (Cut(n, n), Cut(n, segment.neurons), Cut(0, n)))
    return list(dict.fromkeys(cuts))


def _without_dominated(menu: Menu) -> Menu:
    """Drop what takes more VRAM without being faster. The device matters to the neighbours."""
    kept: Menu = []
    fastest = {False: math.inf, True: math.inf}
    for choice, cost in sorted(menu, key=lambda entry: (entry[1].vram_bytes, entry[1].seconds)):
        if cost.seconds < fastest[choice.dense_on_gpu]:
            fastest[choice.dense_on_gpu] = cost.seconds
            kept.append((choice, cost))
    return kept


def _pick(
    problem: Problem, menus: list[Menu], vram: int, ram: int | None, gap: float, time_limit: float
) -> Solution:
    program = pulp.LpProblem("placement", pulp.LpMinimize)
    steps = [
        [
            (program.add_variable(f"pick_{step}_{index}", cat=pulp.LpBinary), choice, cost)
            for index, (choice, cost) in enumerate(menu)
        ]
        for step, menu in enumerate(menus)
    ]
    every = [(pick, cost) for step in steps for pick, _, cost in step]
    for step in steps:
        program += pulp.lpSum(pick for pick, _, _ in step) == 1
    program += pulp.lpSum(cost.vram_bytes / MIB * pick for pick, cost in every) <= vram / MIB
    if ram is not None:
        program += pulp.lpSum(cost.ram_bytes / MIB * pick for pick, cost in every) <= ram / MIB

    on_gpu = [pulp.lpSum(pick for pick, choice, _ in s if choice.dense_on_gpu) for s in steps]
    handovers = [program.add_variable(f"handover_{step}", 0, 1) for step in range(len(steps) - 1)]
    for handover, (before, after) in zip(handovers, pairwise(on_gpu), strict=True):
        program += handover >= before - after
        program += handover >= after - before
    seconds = pulp.lpSum(cost.seconds * pick for pick, cost in every)
    program += _MICROSECONDS * (
        seconds + handover_seconds(problem.hardware) * pulp.lpSum(handovers)
    )

    program.solve(pulp.HiGHS(msg=False, timeLimit=time_limit, gapRel=gap, presolve="off"))
    if program.sol_status not in (pulp.LpSolutionOptimal, pulp.LpSolutionIntegerFeasible):
        raise DoesNotFit
    choices = [max(step, key=lambda entry: entry[0].value())[1] for step in steps]
    return Solution(choices, optimal=program.sol_status == pulp.LpSolutionOptimal)
