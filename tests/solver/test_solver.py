import dataclasses
from itertools import product
from unittest import mock

import numpy as np
import pulp
import pytest
from hotcold import pipeline
from hotcold.runtime import HotcoldError
from hotcold.runtime.placement.budget import find_hardware, parse_budgets, parse_size
from hotcold.runtime.system.direct_files import merged
from hotcold.solver import strategies
from hotcold.solver.cost import (
    Choice,
    Cut,
    Problem,
    Segment,
    Spill,
    Step,
    all_in_ram,
    disk_cost,
    step_cost,
    total_cost,
    vram_by_gpu,
    whole_on,
)
from hotcold.solver.hardware import GIB, MIB, PROFILES, Disk, Hardware
from hotcold.solver.ilp import DoesNotFit, OutOfTime
from hotcold.solver.strategies import BASELINES, least_ram, solve
from msgspec.structs import replace
from random_blocks import THOROUGH

SEEDS = range(8 if THOROUGH else 4)  # of the problems that are slow to solve


def random_problem(seed, layers, neurons, row_bytes):
    rng = np.random.default_rng(seed)

    def layer(index):
        kept = np.sort(rng.uniform(0, 1, neurons) ** 3)[::-1]
        selected = np.ones(neurons) if rng.uniform() < 0.3 else np.minimum(1, 2 * kept)
        size = int(rng.uniform(0.5, 2) * neurons * row_bytes)
        segment = Segment(selected, kept, row_bytes, int(rng.integers(1, 3)))
        return Step(f"layer {index}", size, size, size * rng.uniform(0.3, 1), segment)

    hardware = Hardware(
        vram_bytes=GIB,
        gpu_bytes_per_second=rng.uniform(50e9, 500e9),
        cpu_bytes_per_second=30e9,
        sync_seconds=rng.uniform(0, 40e-6),
        reserve_bytes=MIB,
    )
    head = Step("head", neurons * row_bytes, 0, neurons * row_bytes)
    problem = Problem([*map(layer, range(layers)), head], MIB, 1000, hardware)
    return problem, total_cost(problem, [whole_on(step, True) for step in problem.steps]), rng


def every_choice(step):
    if not step.segment:
        return [Choice(True), Choice(False)]
    count = step.segment.neurons
    pairs = product(range(count + 1), repeat=2)
    cuts = [Cut(n, g) for n, g in pairs if n <= g and (n in (0, g) or g == count)]
    plain = [cut for cut in cuts if cut.neurons == cut.gate_rows]
    return [Choice(True, cut) for cut in cuts] + [Choice(False, cut) for cut in plain]


@pytest.mark.parametrize("seed", range(30))
def test_matches_brute_force(seed):
    problem, whole, rng = random_problem(seed, layers=2, neurons=4, row_bytes=MIB)
    vram = int(rng.uniform(0, 1.1) * whole.vram_bytes)
    ram = int(rng.uniform(0.2, 1.1) * whole.vram_bytes) if seed % 2 else None
    costs = (total_cost(problem, list(plan)) for plan in product(*map(every_choice, problem.steps)))
    times = [c.seconds for c in costs if c.vram_bytes <= vram and c.ram_bytes <= (ram or np.inf)]
    if not times:
        with pytest.raises(DoesNotFit):
            solve(problem, [vram], ram)
        return
    solution = solve(problem, [vram], ram, gap=0)
    assert solution.optimal
    assert total_cost(problem, solution.choices).seconds == pytest.approx(min(times), rel=1e-7)


def every_spill(step, choice):
    yield choice
    if not step.segment or choice.gpu_gate_rows != choice.gpu_neurons:
        return
    most = step.segment.neurons - choice.gpu_neurons
    kinds = [(True, False)]
    if step.segment.kept.sum() < 0.9 * step.segment.selected.sum():
        kinds += [(False, False), (True, True)]
    for count, (gates, apart) in product(range(1, most + 1), kinds):
        yield replace(choice, spill=Spill(count, gates, gates_apart=apart))


@pytest.mark.parametrize("seed", range(8))
def test_three_tiers_match_brute_force(seed):
    problem, whole, rng = random_problem(seed, layers=2, neurons=3, row_bytes=MIB)
    problem = dataclasses.replace(problem, hardware=replace(problem.hardware, disk=Disk(1e9, 1e-3)))
    vram = int(rng.uniform(0, 0.5) * whole.vram_bytes) * (seed % 2)
    menus = [[c for one in every_choice(s) for c in every_spill(s, one)] for s in problem.steps]
    menus = [[c for c in menu if vram or not c.uses_gpu] for menu in menus]
    costs = [c for plan in product(*menus) if (c := total_cost(problem, plan)).vram_bytes <= vram]
    least = min(cost.ram_bytes for cost in costs)
    assert least_ram(problem, [vram]) == least
    with pytest.raises(DoesNotFit):
        solve(problem, [vram], least - 1)
    for ram in (least, least + int(rng.uniform(1, 5) * MIB)):
        found = total_cost(problem, solve(problem, [vram], ram, gap=0).choices)
        assert found.ram_bytes <= ram
        assert found.seconds == pytest.approx(min(c.seconds for c in costs if c.ram_bytes <= ram))


@pytest.mark.parametrize("frequency", [0.02, 0.2, 0.7, 1.0])
def test_the_disk_cost_is_that_of_the_merged_reads(frequency):
    disk, wanted = Disk(1e9, 20e-6), np.random.default_rng(0).random(10**5) < frequency
    reads = merged(7168 * np.flatnonzero(wanted), 7168, disk.gap_bytes, 512)
    expected = disk_cost(np.full(10**5, frequency), 7168, disk).sum()
    assert reads[:, 1].sum() + len(reads) * disk.gap_bytes == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("seed", SEEDS)
def test_never_exceeds_the_budget_even_by_one_byte(seed):
    problem, whole, rng = random_problem(seed, layers=4, neurons=5000, row_bytes=2304)
    budget = int(rng.uniform(0.1, 1) * whole.vram_bytes)
    for _ in range(3):
        used = total_cost(problem, solve(problem, [budget]).choices).vram_bytes
        assert 0 < used <= budget
        budget = used - 1


def test_no_budget_uses_no_gpu_and_a_large_one_is_no_slower_than_all_on_it():
    problem, whole, _ = random_problem(0, layers=3, neurons=1000, row_bytes=2304)
    for budget in (0, problem.gpu_overhead):
        assert total_cost(problem, solve(problem, [budget]).choices).vram_bytes == 0
    assert total_cost(problem, solve(problem, [10**15], gap=0).choices).seconds <= whole.seconds


@pytest.mark.parametrize("seed", SEEDS)
def test_never_worse_than_a_baseline_and_each_is_what_it_says(seed):
    problem, whole, rng = random_problem(seed, layers=6, neurons=3000, row_bytes=2304)
    budgets = [int(rng.uniform(0.1, 1) * whole.vram_bytes)]
    plans = {name: solve(problem, budgets, objective=name).choices for name in ["time", *BASELINES]}
    costs = {name: total_cost(problem, plan) for name, plan in plans.items()}
    assert all(cost.vram_bytes <= budgets[0] for cost in costs.values())
    assert costs["time"].seconds == min(cost.seconds for cost in costs.values())
    for step, choice in zip(problem.steps, plans["layers"], strict=True):
        assert choice == whole_on(step, choice.dense_on_gpu)
    assert not any(choice.gpu_gate_rows for choice in plans["attention"])
    dense_first = [choice.dense_on_gpu for choice in plans["powerinfer"]]
    assert dense_first == sorted(dense_first, reverse=True)


@pytest.mark.parametrize("seed", range(6 if THOROUGH else 3))
def test_several_gpus_take_runs_of_layers_within_their_own_budgets(seed):
    problem, whole, rng = random_problem(seed, layers=8, neurons=3000, row_bytes=2304)
    budgets = [int(share * whole.vram_bytes) for share in rng.uniform(0.15, 0.35, 3)]
    choices = solve(problem, budgets).choices
    assert [choice.gpu for choice in choices] == sorted(choice.gpu for choice in choices)
    used = vram_by_gpu(problem, choices)
    assert len(used) == 3 and all(used[gpu] <= budgets[gpu] for gpu in used)
    alone = total_cost(problem, solve(problem, budgets[:1]).choices)
    assert total_cost(problem, choices).seconds < alone.seconds


def test_a_second_gpu_is_left_alone_when_one_is_enough():
    problem, whole, _ = random_problem(0, layers=4, neurons=3000, row_bytes=2304)
    choices = solve(problem, [whole.vram_bytes // 2, whole.vram_bytes], gap=0).choices
    assert list(vram_by_gpu(problem, choices)) == [1]


def test_a_time_out_with_no_solution_is_not_taken_for_a_misfit():
    problem, whole, _ = random_problem(0, layers=3, neurons=1000, row_bytes=2304)
    solution = solve(problem, [whole.vram_bytes // 2], time_limit=1e-9)
    assert not solution.optimal
    assert total_cost(problem, solution.choices).vram_bytes <= whole.vram_bytes // 2


def never_in_time(monkeypatch):
    monkeypatch.setattr(pulp.LpProblem, "solve", lambda *_: None)  # which leaves it "not solved"


@pytest.mark.parametrize("seed", SEEDS)
def test_a_time_out_with_a_ram_budget_gives_a_placement_if_there_is_one(seed, monkeypatch):
    problem, whole, rng = random_problem(seed, layers=3, neurons=8, row_bytes=MIB)
    if seed % 4:
        disk = replace(problem.hardware, disk=Disk(1e9, 1e-3))
        problem = dataclasses.replace(problem, hardware=disk)
    vram = int(rng.uniform(0.2, 0.6) * whole.vram_bytes) * (1 - seed % 2)
    least = least_ram(problem, [vram])
    with pytest.raises(DoesNotFit):
        solve(problem, [vram], least - 1, time_limit=1e-9)
    tight = total_cost(problem, solve(problem, [vram], least, time_limit=1e-9).choices)
    assert tight.ram_bytes <= least and tight.vram_bytes <= vram

    never_in_time(monkeypatch)
    roomy = (least + all_in_ram(problem).ram_bytes) // 2
    solution = solve(problem, [vram], roomy)
    found = total_cost(problem, solution.choices)
    assert found.ram_bytes <= roomy and found.vram_bytes <= vram and not solution.optimal


def test_a_time_out_that_settles_nothing_is_called_a_time_out(checkpoint, monkeypatch):
    never_in_time(monkeypatch)
    with pytest.raises(HotcoldError, match="ran out of time"):
        pipeline.plan(checkpoint("opt"), ram_budget="1KiB", hardware="rtx4090")


def test_a_baseline_that_runs_out_of_time_does_not_lose_the_plan(hotcold, bundle):
    def only_the_least_time(objective, *arguments, real=strategies._solve_for):
        if objective != "time":
            raise OutOfTime
        return real(objective, *arguments)

    with mock.patch.object(strategies, "_solve_for", only_the_least_time):
        result = hotcold("solve", bundle, "--vram-budget", "8GiB")
    assert result.status == 0 and result.out.count("none found") == len(BASELINES)


@pytest.mark.parametrize("objective", ["time", "layers"])
def test_each_baseline_is_solved_once(hotcold, bundle, objective):
    with mock.patch.object(strategies, "_solve_for", wraps=strategies._solve_for) as solving:
        hotcold("solve", bundle, "--vram-budget", "8GiB", "--objective", objective)
    assert sorted(call.args[0] for call in solving.call_args_list) == sorted(
        {objective, *BASELINES}
    )


def test_a_report_solves_each_baseline_once_for_each_budget(hotcold, bundle):
    with mock.patch.object(strategies, "_solve_for", wraps=strategies._solve_for) as solving:
        budgets = hotcold("report", bundle, "--json").json["vram_budgets"]
    solved = [call.args[2] for call in solving.call_args_list if call.args[0] == "attention"]
    assert solved == [(budget,) for budget in budgets if budget]


def test_running_out_of_time_is_never_called_optimal(monkeypatch):
    real = pulp.LpProblem.solve

    def time_out(program, solver):
        real(program, solver)  # PuLP leaves `status` at optimal when HiGHS stops early
        program.sol_status = pulp.LpSolutionIntegerFeasible

    problem, whole, _ = random_problem(0, layers=3, neurons=1000, row_bytes=2304)
    monkeypatch.setattr(pulp.LpProblem, "solve", time_out)
    assert not solve(problem, [whole.vram_bytes // 2]).optimal


def test_budgets_for_several_gpus():
    assert parse_budgets("12GiB,8GiB") == parse_budgets("12, 8") == (12 * GIB, 8 * GIB)
    assert parse_budgets("7,5GiB") == (7.5 * GIB,)


def test_a_split_layer_costs_its_slower_side_and_a_synchronisation():
    hardware = Hardware(
        vram_bytes=0,
        gpu_bytes_per_second=1000,
        cpu_bytes_per_second=100,
        sync_seconds=0.5,
        gpu_layer_seconds=0,
    )
    step = Step("layer", 70, 60, 50, Segment(np.ones(4), np.ones(4), row_bytes=10, other_rows=2))
    cost = step_cost(step, Choice(True, Cut(3, 3)), hardware)
    assert (cost.vram_bytes, cost.ram_bytes) == (70 + 90, 30)
    assert cost.seconds == pytest.approx(50 / 1000 + max(90 / 1000, 30 / 100) + 0.5)


@pytest.mark.parametrize(
    ("text", "size"),
    [("8", 8 * GIB), ("8G", 8 * GIB), ("8 GB", 8 * GIB), ("7,5GiB", 7.5 * GIB), (" 0 ", 0),
     ("512mib", 512 * MIB), ("100B", 100), (0.5, GIB / 2)],
)  # fmt: skip
def test_budgets_as_people_type_them(text, size):
    assert parse_size(text, "budget") == size


@pytest.mark.parametrize(
    "text", ["", "lots", "-1", "nan", "inf", "8 GiB RAM", "1,024MiB", "8000000"]
)
def test_nonsense_budgets(text):
    with pytest.raises(HotcoldError, match="budget"):
        parse_size(text, "budget")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_hardware_from_a_file(tmp_path, encoding):
    text = '{"vram_bytes": 8e9, "gpu_bytes_per_second": 2e11, "cpu_bytes_per_second": 3e10}'
    (tmp_path / "pc.json").write_text(text, encoding)
    assert find_hardware(str(tmp_path / "pc.json")).gpu_bytes_per_second == 2e11
    assert find_hardware("RTX4090") is PROFILES["rtx4090"]


def test_a_large_layer_is_charged_only_the_buffer_that_it_is_read_through():
    problem, _, _ = random_problem(0, layers=1, neurons=512, row_bytes=8 * MIB)
    problem = dataclasses.replace(problem, hardware=replace(problem.hardware, disk=Disk(1e9, 1e-3)))
    least = problem.host_bytes + problem.steps[0].ram_bytes + 512 * MIB
    assert least_ram(problem, [0]) == pytest.approx(least, abs=24 * MIB)
    assert total_cost(problem, solve(problem, [0], least).choices).disk_bytes >= 8 * GIB


def with_lenders(problem, lenders):
    steps = [dataclasses.replace(s, lender=lenders.get(i)) for i, s in enumerate(problem.steps)]
    return dataclasses.replace(problem, steps=steps)


def are_together(choices, lenders):
    places = [(c.dense_on_gpu, c.dense_on_gpu and c.gpu) for c in choices]
    return all(places[borrower] == places[lender] for borrower, lender in lenders.items())


def test_a_borrower_stays_with_its_lender_at_the_least_cost():
    bound = 0
    for seed in range(6):
        free, whole, _ = random_problem(seed, layers=3, neurons=1, row_bytes=MIB)
        problem, vram = with_lenders(free, {2: 0}), whole.vram_bytes // 2
        plans = product(*map(every_choice, problem.steps))
        costs = [(total_cost(problem, plan), are_together(plan, {2: 0})) for plan in plans]
        best = min(c.seconds for c, together in costs if together and c.vram_bytes <= vram)
        choices = solve(problem, [vram], gap=0).choices
        assert are_together(choices, {2: 0})
        assert total_cost(problem, choices).seconds == pytest.approx(best, rel=1e-7)
        bound += best > min(c.seconds for c, _ in costs if c.vram_bytes <= vram)
    assert bound


@pytest.mark.parametrize("objective", ["time", *BASELINES, "out of time"])
@pytest.mark.parametrize("shares", [[0.2], [0.35], [0.4, 0.4]])
def test_every_objective_keeps_borrowers_with_their_lenders(monkeypatch, objective, shares):
    if objective == "out of time":
        objective = "time"
        never_in_time(monkeypatch)
    lenders = {4: 1, 5: 2, 6: 1, 7: 2}
    problem, whole, _ = random_problem(1, layers=8, neurons=4, row_bytes=MIB)
    budgets = [int(share * whole.vram_bytes) for share in shares]
    choices = solve(with_lenders(problem, lenders), budgets, objective=objective).choices
    used = vram_by_gpu(problem, choices)
    assert are_together(choices, lenders)
    assert used and all(size <= budgets[gpu] for gpu, size in used.items())


@pytest.mark.parametrize("count", [1, 232, 233, 700, 1000])
def test_the_disks_totals_equal_a_sum_over_its_neurons(count):
    kept, disk = np.random.default_rng(0).random(1000), Disk(1e9, 20e-6)
    segment = Segment(np.sqrt(kept), kept, row_bytes=2048, other_rows=2)
    for gates, needed, record in (True, segment.selected, 6144), (False, kept, 4096):
        wanted = pytest.approx(disk_cost(needed[-count:], record, disk).sum())
        (section,) = segment.sections(spill := Spill(count, gates))
        assert segment.disk_read_cost(section, spill, disk) == wanted


@pytest.mark.parametrize(("kept", "apart"), [(0.02, True), (0.17, False)])
def test_gates_are_read_first_only_where_few_of_them_fire(kept, apart):
    problem, _, _ = random_problem(0, layers=1, neurons=64, row_bytes=4096)
    segment = Segment(np.full(64, 0.2), np.full(64, kept), row_bytes=4096, other_rows=2)
    step, hardware = problem.steps[0], replace(problem.hardware, disk=Disk(1e7, 1e-3))
    step = dataclasses.replace(step, segment=segment)
    choices = (
        Choice(False, Cut(0, 0), spill=Spill(64, True, gates_apart=a)) for a in (False, True)
    )
    together, in_turn = (step_cost(step, choice, hardware).seconds for choice in choices)
    assert (in_turn < together) == apart
