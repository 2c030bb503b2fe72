"""A placement's figures, and the reasons for its choices."""

from typing import Any

import numpy as np
from msgspec.structs import replace

from ...solver.cost import (
    Choice,
    Problem,
    Step,
    all_in_ram,
    gpu_activations,
    gpu_share,
    step_cost,
    total_cost,
    vram_by_gpu,
    whole_on,
)
from ..model.traffic import SlowTier
from .layout import Layout
from .stored import Placement


def describe(layout: Layout, placement: Placement) -> dict[str, Any]:
    problem = layout.problem_of(placement)
    cost = total_cost(problem, placement.choices)
    cpu_only = all_in_ram(problem)
    by_gpu = vram_by_gpu(problem, placement.choices)
    pairs = list(zip(problem.steps, placement.choices, strict=True))
    return {
        "weights": placement.weights,
        "context": placement.context,
        "slots": placement.slots,
        "hardware": placement.hardware.name,
        "objective": placement.objective,
        "vram_budgets": placement.vram_budgets,
        "vram_bytes": cost.vram_bytes,
        "vram_bytes_by_gpu": [by_gpu.get(gpu, 0) for gpu in range(len(placement.vram_budgets))],
        "fits_entirely": all(c == replace(whole_on(s, True), gpu=c.gpu) for s, c in pairs),
        "gpu_activation_share": planned_activation_share(problem, placement),
        "vram_overhead_bytes": problem.gpu_overhead,
        "ram_bytes": cost.ram_bytes,
        "ram_budget": placement.ram_limit,
        "disk_bytes": cost.disk_bytes,
        "disk": placement.hardware.disk if placement.spills else None,
        "gpu_neurons": placement.gpu_neurons,
        "disk_neurons": [choice.disk_neurons for choice in placement.choices if choice.cut],
        "estimated_tokens_per_second": 1 / cost.seconds,
        "estimated_cpu_tokens_per_second": 1 / cpu_only.seconds,
        "optimal": placement.optimal,
        "steps": [_describe_step(problem, step, choice, placement) for step, choice in pairs],
    }


def planned_activation_share(problem: Problem, placement: Placement) -> float:
    pairs = zip(problem.steps, placement.choices, strict=True)
    total = sum(float(step.segment.kept.sum()) for step in problem.steps if step.segment)
    return sum(gpu_activations(step, choice) for step, choice in pairs) / (total or 1)


def planned_hit_rates(problem: Problem, placement: Placement) -> dict[SlowTier, float]:
    """On the calibration text, before any adapting: for each slow tier in use, the share of the
    FFNs' bytes that the tier above it holds. The disk's is of the layers that use it."""
    everywhere, on_gpu, beside_disk, on_disk = np.zeros(4)
    for step, choice in zip(problem.steps, placement.choices, strict=True):
        if segment := step.segment:
            gates, others = map(np.multiply, (segment.selected, segment.kept), segment.neuron_bytes)
            everywhere += gates.sum() + others.sum()
            on_gpu += gates[: choice.gpu_gate_rows].sum() + others[: choice.gpu_neurons].sum()
            if spill := choice.spill:
                needed = (segment.selected if spill.gates else segment.kept)[choice.gpu_neurons :]
                needed = needed * sum(each.record_bytes for each in segment.sections(spill))
                beside_disk += needed.sum()
                on_disk += needed[-spill.neurons :].sum()
    rates: dict[SlowTier, float] = {"ram": float(on_gpu / everywhere)} if on_gpu else {}
    return rates | ({"disk": float(1 - on_disk / beside_disk)} if beside_disk else {})


def _describe_step(
    problem: Problem, step: Step, choice: Choice, placement: Placement
) -> dict[str, Any]:
    cost = step_cost(step, choice, problem.hardware)
    return {
        "name": step.name,
        "dense_parts": "gpu" if choice.dense_on_gpu else "cpu",
        "gpu": choice.gpu if choice.uses_gpu else None,
        "neurons": step.segment.neurons if step.segment else 0,
        "gpu_neurons": choice.gpu_neurons,
        "gpu_gate_rows": choice.gpu_gate_rows,
        "disk_neurons": choice.disk_neurons,
        "disk_gate_rows": choice.disk_neurons if choice.spill and choice.spill.gates else 0,
        "gpu_share": gpu_share(step, choice),
        "vram_bytes": cost.vram_bytes,
        "estimated_seconds": cost.seconds,
        "why": _reason(problem, step, choice, placement),
    }


def _reason(problem: Problem, step: Step, choice: Choice, placement: Placement) -> str:
    if choice.spill and not choice.uses_gpu:
        return "RAM saves more elsewhere"
    if not any(placement.vram_budgets):
        return "no VRAM budget"
    if max(placement.vram_budgets) <= problem.gpu_overhead:
        return "the reserve takes the whole budget"
    if placement.objective != "time":
        return f"by the {placement.objective} objective"
    if step.lender is not None and not choice.dense_on_gpu:
        return f"with the KV cache of {problem.steps[step.lender].name}"
    if replace(choice, gpu=0) == whole_on(step, gpu=True):
        return "all of it is worth its VRAM" if step.segment else "read whole, so worth its VRAM"
    if choice.gpu_gate_rows > choice.gpu_neurons:
        return "gate rows are read most often"
    if choice.gpu_neurons:
        return "hot neurons pay for the split"
    if choice.dense_on_gpu:
        return "attention saves more per byte"
    alone = step_cost(step, Choice(True, choice.cut), problem.hardware).vram_bytes
    if alone + problem.gpu_overhead > max(placement.vram_budgets):
        return "too large for the budget"
    return "runs once per prompt" if step.name == "encoder" else "VRAM saves more elsewhere"
