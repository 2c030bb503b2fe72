"""Picks one choice for each step, as an integer linear program.

The choices come priced, so the cost model need not be linear, and the optimum is exact for it.
"""

from dataclasses import dataclass, field
from itertools import pairwise, product

import numpy as np
import pulp

from .cost import Choice, Cost, buffer_bytes, keeps_together
from .hardware import MIB

_SECOND_TRY_SECONDS = 60


class DoesNotFit(Exception):
    """No placement meets the budgets."""


class OutOfTime(Exception):
    """No placement was found, and nor was it shown that there is none."""


@dataclass(frozen=True)
class Entry:
    choice: Choice
    cost: Cost
    price: float  # what is minimised


@dataclass(frozen=True)
class Solution:
    choices: list[Choice]
    optimal: bool  # within the gap; false if the time ran out first


@dataclass(frozen=True)
class Program:
    menus: list[list[Entry]]  # for each step
    vram: dict[int, int]  # bytes for the choices on each GPU
    ram: int | None
    handover_price: float  # where successive steps' dense parts change between CPU and GPU
    buffer_price: float = 0  # for each MiB of the buffers that the disk is read into
    lenders: dict[int, int] = field(default_factory=dict)  # steps that must share a device


def pick(program: Program, gap: float, time_limit: float) -> Solution:
    menus = [_without_dominated(menu, program.ram is not None) for menu in program.menus]
    try:
        entries, optimal = _optimise(program, menus, gap, time_limit)
    except OutOfTime:
        # With a gap this wide, HiGHS stops at the first placement that it finds.
        entries = _greedy(program, menus) or _optimise(program, menus, 1e9, _SECOND_TRY_SECONDS)[0]
        optimal = False
    return Solution([entry.choice for entry in entries], optimal)


def _optimise(
    program: Program, menus: list[list[Entry]], gap: float, time_limit: float
) -> tuple[list[Entry], bool]:
    margin = 0
    while True:
        entries, optimal = _run(program, menus, margin, gap, time_limit)
        if _fits_ram(program, entries) and _fits_vram(program, entries):
            return entries, optimal
        margin = 4 * margin + 1  # the solver's tolerance let a few bytes through


def _ram(entries: list[Entry]) -> int:
    return sum(e.cost.ram_bytes for e in entries) + buffer_bytes(e.cost for e in entries)


def _fits_ram(program: Program, entries: list[Entry]) -> bool:
    return program.ram is None or _ram(entries) <= program.ram


def _fits_vram(program: Program, entries: list[Entry]) -> bool:
    return all(
        sum(e.cost.vram_bytes for e in entries if e.choice.gpu == gpu) <= limit
        for gpu, limit in program.vram.items()
    )


def _greedy(program: Program, menus: list[list[Entry]]) -> list[Entry] | None:
    """From the least VRAM, each step in turn saves what RAM it can, and then what time it can."""
    entries = [min(menu, key=lambda e: (e.cost.vram_bytes, e.cost.ram_bytes)) for menu in menus]

    def alternatives(step: int) -> list[list[Entry]]:
        plans = ([*entries[:step], entry, *entries[step + 1 :]] for entry in menus[step])
        fitting = (plan for plan in plans if _fits_vram(program, plan))
        return [p for p in fitting if keeps_together([e.choice for e in p], program.lenders)]

    for step in range(len(menus)):
        if not _fits_ram(program, entries):
            entries = min(alternatives(step), key=_ram, default=entries)
    if not (_fits_ram(program, entries) and _fits_vram(program, entries)):
        return None
    for step in range(len(menus)):
        plans = [plan for plan in alternatives(step) if _fits_ram(program, plan)]
        entries = min(plans, key=lambda plan: plan[step].price)
    return entries


def _without_dominated(menu: list[Entry], ram_counts: bool) -> list[Entry]:
    """Drop what takes more memory without being better. The device matters to the neighbours."""
    sections = {section for entry in menu for section in entry.cost.buffers}

    def measures(entry: Entry) -> tuple[float, ...]:
        cost, on_gpu = entry.cost, entry.choice.dense_on_gpu
        ram = (cost.ram_bytes, *(cost.buffers.get(s, 0) for s in sections)) if ram_counts else ()
        return (cost.vram_bytes, entry.price, *ram, on_gpu, not on_gpu)

    menu = sorted(menu, key=measures)
    table = np.array([measures(entry) for entry in menu])
    return [entry for i, entry in enumerate(menu) if not (table[:i] <= table[i]).all(1).any()]


def _run(
    program: Program, menus: list[list[Entry]], margin: int, gap: float, time_limit: float
) -> tuple[list[Entry], bool]:
    ilp = pulp.LpProblem("placement", pulp.LpMinimize)
    steps = [
        [(ilp.add_variable(f"pick_{i}_{j}", cat=pulp.LpBinary), e) for j, e in enumerate(menu)]
        for i, menu in enumerate(menus)
    ]
    every = [pair for step in steps for pair in step]
    for step in steps:
        ilp += pulp.lpSum(x for x, _ in step) == 1
    for gpu, limit in program.vram.items():  # in MiB, which keeps the coefficients near 1
        sizes = ((x, e.cost.vram_bytes / MIB) for x, e in every if e.choice.gpu == gpu)
        ilp += pulp.LpAffineExpression(sizes) <= max(0, limit - margin) / MIB
    sections = dict.fromkeys(section for _, entry in every for section in entry.cost.buffers)
    buffers = {section: ilp.add_variable(f"buffer_{i}", 0) for i, section in enumerate(sections)}
    buffer = pulp.lpSum(buffers.values())
    if program.ram is not None:
        for step, section in product(steps, sections):
            sizes = (
                (x, e.cost.buffers[section] / MIB) for x, e in step if section in e.cost.buffers
            )
            ilp += pulp.LpAffineExpression(sizes) <= buffers[section]
        sizes = ((x, entry.cost.ram_bytes / MIB) for x, entry in every)
        ilp += pulp.LpAffineExpression(sizes) + buffer <= (program.ram - margin) / MIB

    on_gpu = [pulp.lpSum(x for x, entry in step if entry.choice.dense_on_gpu) for step in steps]
    for borrower, lender in program.lenders.items():
        ilp += on_gpu[borrower] == on_gpu[lender]
    handovers = [ilp.add_variable(f"handover_{i}", 0, 1) for i in range(len(steps) - 1)]
    for handover, (before, after) in zip(handovers, pairwise(on_gpu), strict=True):
        ilp += handover >= before - after
        ilp += handover >= after - before
    prices = pulp.LpAffineExpression((x, entry.price) for x, entry in every)
    ilp += prices + program.handover_price * pulp.lpSum(handovers) + program.buffer_price * buffer

    ilp.solve(pulp.HiGHS(msg=False, timeLimit=time_limit, gapRel=gap))
    if ilp.sol_status not in (pulp.LpSolutionOptimal, pulp.LpSolutionIntegerFeasible):
        raise DoesNotFit if ilp.status == pulp.LpStatusInfeasible else OutOfTime
    entries = [max(step, key=lambda pair: pair[0].value())[1] for step in steps]
    return entries, ilp.sol_status == pulp.LpSolutionOptimal
