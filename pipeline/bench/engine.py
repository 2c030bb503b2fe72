"""What the benchmark needs of an engine, and hotcold's own."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ...runtime.bundle import Bundle
from ...runtime.cpu.target import KERNELS
from ...runtime.engine import load_model
from ...runtime.model import run_dense, run_sparse
from ...runtime.sampling import Sampler
from .profile import profile
from .workload import SAMPLING, Workload


@dataclass(frozen=True)
class Job:
    bundle: Path
    workload: Workload
    threads: int
    peer_file: Path | None = None
    binary: Path | None = None


@dataclass(frozen=True)
class Timing:
    prefill_seconds: float  # with the first token's logits and sampling
    token_seconds: float  # for each token after that


class BenchEngine(Protocol):
    def __init__(self, job: Job) -> None: ...

    def run(self) -> dict[str, Timing]:
        """One round in each of its settings. The best setting is what gets reported."""

    def facts(self) -> dict[str, Any]: ...


def time_round(
    prefill: Callable[[], object], step: Callable[[int], object], tokens: Iterable[int]
) -> Timing:
    tokens, start = list(tokens), time.perf_counter()
    prefill()
    middle = time.perf_counter()
    for token in tokens:
        step(token)
    return Timing(middle - start, (time.perf_counter() - middle) / len(tokens))


class Hotcold:
    run_ffn = staticmethod(run_sparse)

    def __init__(self, job: Job) -> None:
        self.bundle, self.workload = Bundle(job.bundle), job.workload
        self.model = load_model(self.bundle, job.workload.context, job.threads)
        self.state, self.sampler = self.model.new_state(), Sampler(SAMPLING)
        if job.workload.earlier:
            self.model.begin(self.state, job.workload.earlier)

    def prefill(self) -> None:
        work = self.workload
        if work.earlier:
            self.state.length = len(work.earlier)
            self.sampler.choose(self.model.extend(self.state, work.prompt), ())
        else:
            self.sampler.choose(self.model.begin(self.state, work.prompt, work.source), ())

    def step(self, token: int) -> None:
        self.sampler.choose(self.model.step(self.state, token, self.run_ffn), ())

    def run(self) -> dict[str, Timing]:
        return {KERNELS: time_round(self.prefill, self.step, self.workload.decoded)}

    def facts(self) -> dict[str, Any]:
        """After a round, whose prompt is still in the cache."""
        self.state.length -= len(self.workload.decoded)
        return profile(self.bundle, self.model, self.state, self.workload.decoded, self.run_ffn)


class HotcoldDense(Hotcold):
    run_ffn = staticmethod(run_dense)
