from itertools import product

import numpy as np
import pytest
from hotcold.runtime import HotcoldError
from hotcold.runtime.planning import find_hardware, parse_size
from hotcold.solver.cost import Choice, Cut, Problem, Segment, Step, step_cost, total_cost, whole_on
from hotcold.solver.hardware import GIB, MIB, PROFILES, Hardware
from hotcold.solver.ilp import DoesNotFit, solve


def random_problem(seed, layers, neurons, row_bytes):
    rng = np.random.default_rng(seed)

    def layer(index):
        kept = np.sort(rng.uniform(0, 1, neurons) ** 3)[::-1]
        selected = np.ones(neurons) if rng.uniform() < 0.3 else np.minimum(1, 2 * kept)
        size = int(rng.uniform(0.5, 2) * neurons * row_bytes)
        segment = Segment(selected, kept, row_bytes, int(rng.integers(1, 3)))
        return Step(f"layer {index}", size, size, size * rng.uniform(0.3, 1), (segment,))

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
    cuts = [()]
    for segment in step.segments:
        pairs = product(range(segment.neurons + 1), repeat=2)
        cuts = [(Cut(n, g),) for n, g in pairs if n <= g and (n in (0, g) or g == segment.neurons)]
    return [Choice(on_gpu, cut) for on_gpu in (False, True) for cut in cuts]


@pytest.mark.parametrize("seed", range(30))
def test_matches_brute_force(seed):
    problem, whole, rng = random_problem(seed, layers=2, neurons=4, row_bytes=MIB)
    vram = int(rng.uniform(0, 1.1) * whole.vram_bytes)
    ram = int(rng.uniform(0.2, 1.1) * whole.vram_bytes) if seed % 2 else None
    costs = (total_cost(problem, list(plan)) for plan in product(*map(every_choice, problem.steps)))
    times = [c.seconds for c in costs if c.vram_bytes <= vram and c.ram_bytes <= (ram or np.inf)]
    if not times:
        with pytest.raises(DoesNotFit):
            solve(problem, vram, ram)
        return
    solution = solve(problem, vram, ram, gap=0)
    assert solution.optimal
    assert total_cost(problem, solution.choices).seconds == pytest.approx(min(times), rel=1e-7)


@pytest.mark.parametrize("seed", range(8))
def test_never_exceeds_the_budget_even_by_one_byte(seed):
    problem, whole, rng = random_problem(seed, layers=4, neurons=5000, row_bytes=2304)
    budget = int(rng.uniform(0.1, 1) * whole.vram_bytes)
    for _ in range(3):
        used = total_cost(problem, solve(problem, budget).choices).vram_bytes
        assert 0 < used <= budget
        budget = used - 1


def test_no_budget_uses_no_gpu_and_a_large_one_is_no_slower_than_all_on_it():
    problem, whole, _ = random_problem(0, layers=3, neurons=1000, row_bytes=2304)
    for budget in (0, problem.gpu_overhead):
        assert total_cost(problem, solve(problem, budget).choices).vram_bytes == 0
    assert total_cost(problem, solve(problem, 10**15, gap=0).choices).seconds <= whole.seconds


def test_a_split_layer_costs_its_slower_side_and_a_synchronisation():
    hardware = Hardware(
        vram_bytes=0,
        gpu_bytes_per_second=1000,
        cpu_bytes_per_second=100,
        sync_seconds=0.5,
        layer_seconds=0,
    )
    step = Step("layer", 70, 60, 50, (Segment(np.ones(4), np.ones(4), row_bytes=10, other_rows=2),))
    cost = step_cost(step, Choice(True, (Cut(3, 3),)), hardware)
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
