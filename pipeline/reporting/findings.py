"""The page's figures for a model that has selectors. Sizes and times are the solver's."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from ...runtime.bundle.manifest import FloatComparison
from ...runtime.placement.budget import (
    WORTHWHILE_SPEEDUP,
    Budget,
    place,
    place_with_baselines,
    show_size,
)
from ...runtime.placement.explaining import planned_hit_rates
from ...runtime.placement.stored import Placement
from ...runtime.system.progress import track
from ...solver.cost import Choice, all_in_ram, step_cost, total_cost, vram_by_gpu, whole_on
from ...solver.strategies import BASELINES
from .subject import Selectors

OURS, DENSE = "hotcold", "dense, whole layers"
USES = ("CUDA reserve and scratch", "KV cache", "Attention", "Predictors", "Neurons", "Head")
_BUDGETS, _NEARLY = 8, 0.9


@dataclass(frozen=True)
class Sweep:
    budgets: list[int]  # the last holds the whole model
    speeds: dict[str, list[float]]  # estimated tokens per second, by way of placing


class Findings:
    def __init__(self, selectors: Selectors, placement: Placement) -> None:
        layout = selectors.layout
        self.selectors, self.layout, self.placement = selectors, layout, placement
        self.problem = layout.problem_of(placement)
        self.dense_problem = layout.as_dense().problem_of(placement)
        self.frequencies = np.sort(np.concatenate(layout.kept).astype(float))[::-1].clip(0)
        self.all_on_gpu = [whole_on(step, gpu=True) for step in self.problem.steps]
        self.full_vram = total_cost(self.problem, self.all_on_gpu).vram_bytes
        self.speedup = all_in_ram(self.dense_problem).seconds / all_in_ram(self.problem).seconds
        self.speed = 1 / total_cost(self.problem, placement.choices).seconds
        self.hit_rates = planned_hit_rates(self.problem, placement)
        self.is_imported = any(selector.input == "residual" for selector in layout.selectors)
        self.sweep = self._sweep()

    @property
    def enough_vram(self) -> int:
        """The first budget tried that comes near the best speed."""
        speeds = self.sweep.speeds[OURS]
        pairs = zip(self.sweep.budgets, speeds, strict=True)
        return next(budget for budget, speed in pairs if speed >= _NEARLY * max(speeds))

    def verdict(self, measured: FloatComparison | None) -> list[str]:
        """On the VRAM that it needs, and its quality."""
        speeds, enough = self.sweep.speeds[OURS], self.enough_vram
        lines = [
            f"All of it fits in {show_size(self.full_vram)} of VRAM, for an estimated "
            f"{speeds[-1]:,.1f} tokens/s against {speeds[0]:,.1f} all in RAM.",
        ]
        if enough < self.full_vram:
            amount = show_size(enough) if enough else "The CPU alone"
            lines.append(f"{amount} gives at least {_NEARLY:.0%} of the best speed.")
        if measured:
            lines.append(
                f"Its measured KL from the float model is {measured.kl:.4f}, and it picks the "
                f"same token {measured.top1_agreement:.1%} of the time "
                f"(text fingerprint {measured.text_fingerprint or 'not recorded'})."
            )
        return lines

    def worth(self) -> str:
        if self.is_imported:
            return (
                "This bundle was imported, so the shares of neurons that it uses are assumed, and "
                "every speed here rests on them. `hotcold eval` and `hotcold bench` measure it."
            )
        worth = "pays" if self.speedup >= WORTHWHILE_SPEEDUP else "gains little"
        return (
            f"Sparsity {worth}: a token uses "
            f"{self.frequencies.mean():.0%} of the neurons, for an estimated {self.speedup:.2f} "
            "times the dense speed on a CPU."
        )

    def layer_times(self) -> list[float]:
        """Of each whole layer that has an FFN, on the CPU, as a share of the dense one's."""
        sparse, dense = (
            [
                step_cost(step, whole_on(step, gpu=False), problem.hardware).seconds
                for step in problem.steps
                if step.segment
            ]
            for problem in (self.problem, self.dense_problem)
        )
        return np.divide(sparse, dense).tolist()

    def vram_uses(self, choices: list[Choice]) -> dict[str, int]:
        """They add up to what the solver charges."""
        problem, spec, placement = self.problem, self.layout.spec, self.placement
        reserve, cache, attention, predictors, neurons, head = USES
        uses = Counter({reserve: len(vram_by_gpu(problem, choices)) * problem.gpu_overhead})
        pairs = zip(problem.steps, choices, strict=True)
        for number, (step, choice) in enumerate(pairs, -spec.has_encoder):
            dense = step.vram_bytes * choice.dense_on_gpu
            uses[neurons] += step_cost(step, choice, problem.hardware).vram_bytes - dense
            if not 0 <= number < len(spec.decoder):
                uses["Encoder" if number < 0 else head] += dense
            elif choice.dense_on_gpu:
                own = {cache: placement.slots * spec.decoder[number].state_bytes(placement.context)}
                own[predictors] = self.selectors.predictor_bytes(spec.decoder_parts[number])
                uses.update(own | {attention: dense - sum(own.values())})
        return {name: uses[name] for name in (*USES, *["Encoder"] * spec.has_encoder)}

    def _sweep(self) -> Sweep:
        """With no limit on RAM."""
        placement, dense = self.placement, self.layout.as_dense()
        sizes = np.linspace(self.problem.gpu_overhead, self.full_vram, _BUDGETS + 1)
        budgets = [0, *(round(size) for size in sizes)]
        base = Budget((0,), None, placement.hardware, placement.context, placement.slots)
        speeds: dict[str, list[float]] = {name: [] for name in (OURS, *BASELINES.values(), DENSE)}
        for vram in track(budgets, "Solving for each budget"):
            budget = replace(base, vram=(vram,))
            ours, baselines = place_with_baselines(self.layout, placement.weights, budget)
            speeds[OURS].append(1 / total_cost(self.problem, ours.choices).seconds)
            for name, speed in baselines.items():
                speeds[BASELINES[name]].append(speed or 0)
            plain = place(dense, placement.weights, budget, "layers")
            speeds[DENSE].append(1 / total_cost(self.dense_problem, plain.choices).seconds)
        return Sweep(budgets, speeds)
