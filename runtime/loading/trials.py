"""Trying a GPU's paths against the CPU's NumPy twin, one more fast path at a time.

A kernel that faults spoils the GPU for its whole process, and one that hangs never returns. So
this is also a program, which prints a line for each trial: `python -m MODULE GPU KEPT PATH...`.
"""

import sys
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from ...solver.cost import Choice, Cut, vram_by_gpu
from ...solver.hardware import DEFAULT_PROFILE, MIB, PROFILES
from ..backends.cpu.backend import CpuBackend
from ..backends.gpu import driver
from ..backends.gpu.hybrid import HybridBackend
from ..backends.twin import ReferenceBackend
from ..model.forward import Model
from ..system.errors import first_line
from ..system.files import Record
from . import trial_model
from .trial_model import CONTEXT, NEURONS, SEQUENCES

PLAIN = "plain"
OPENED = "opened"  # the program's first line
# With so slow a CPU, every prompt streams its cold rows.
_HARDWARE = msgspec.structs.replace(
    PROFILES[DEFAULT_PROFILE], cpu_multiplies_per_second=1e6, reserve_bytes=0
)
_WHOLE, _SPLIT = Choice(True, Cut(NEURONS, NEURONS)), Choice(True, Cut(72, 130))


class Case(NamedTuple):
    name: str
    quantized: bool
    second_layer: Choice
    tolerance: float  # for a token's logits, over their length


# Quantised weights round their inputs to 8 bits, so there the least difference grows.
CASES = (
    Case("in float16", False, _WHOLE, 0.01),
    Case("quantised, with a split layer", True, _SPLIT, 0.15),
)


class Trial(Record, frozen=True, kw_only=True):
    path: str
    # "skipped" if the card has no such path. "postponed" says nothing of it: memory ran out.
    status: Literal["passed", "failed", "skipped", "postponed"]
    error: float | None = None  # the largest, if it finished with finite logits
    reason: str = ""


def try_paths(gpu: int, kept: frozenset[str], paths: Sequence[str]) -> Iterator[Trial]:
    """Each with those `kept` and those that have passed since. It ends at the first failure."""
    for path in paths:
        try:
            trial = _try(gpu, path, kept | {path} - {PLAIN})
        except MemoryError as error:
            trial = Trial(path=path, status="postponed", reason=first_line(error))
        except Exception as error:  # CuPy's errors share no base class
            trial = Trial(path=path, status="failed", reason=first_line(error))
        yield trial
        if trial.status == "passed":
            kept |= {path} - {PLAIN}
        elif trial.status != "skipped":
            return


def _try(gpu: int, path: str, fast: frozenset[str]) -> Trial:
    worst = 0.0
    for case in CASES:
        backend, weights = _backend(gpu, case, fast), trial_model.weights(case.quantized)
        if path != PLAIN and path not in backend.fast:
            return Trial(path=path, status="skipped", reason="this card cannot run it")
        for stage, logits in trial_model.run(Model(weights, backend)).items():
            error = difference(logits, _wanted(case.quantized)[stage])
            if not np.isfinite(error):
                reason = f"{stage} is not finite, {case.name}"
                return Trial(path=path, status="failed", reason=reason)
            if error > case.tolerance:
                reason = f"{stage} is off by {error:.0%}, {case.name}"
                return Trial(path=path, status="failed", error=error, reason=reason)
            worst = max(worst, error)
    return Trial(path=path, status="passed", error=worst)


def _backend(gpu: int, case: Case, fast: frozenset[str]) -> HybridBackend:
    steps = _WHOLE, case.second_layer, _WHOLE, Choice(True), Choice(True)
    choices = [msgspec.structs.replace(choice, gpu=gpu) for choice in steps]
    problem = trial_model.layout().problem("f16", CONTEXT, SEQUENCES, _HARDWARE)
    planned = {gpu: vram_by_gpu(problem, choices)[gpu] + MIB}  # for its predictors' wider formats
    cpu = CpuBackend(trial_model.weights(case.quantized).spec, CONTEXT, 1)
    return HybridBackend(cpu, choices, planned, _HARDWARE, fast=fast)


def difference(found: np.ndarray, wanted: np.ndarray) -> float:
    """In the worst row, over that row's length."""
    return float((np.linalg.norm(found - wanted, axis=1) / np.linalg.norm(wanted, axis=1)).max())


@cache
def _wanted(quantized: bool) -> dict[str, np.ndarray]:
    weights = trial_model.weights(quantized)
    return trial_model.run(Model(weights, ReferenceBackend(weights.spec, CONTEXT)))


def _main(gpu: str, kept: str, *paths: str) -> None:
    driver.find_cards([int(gpu)])
    print(OPENED, flush=True)
    for trial in try_paths(int(gpu), frozenset(kept.split()), paths):
        print(msgspec.json.encode(trial).decode(), flush=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
