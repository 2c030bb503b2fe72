"""What the benchmark needs of an engine, and hotcold's own."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ...data.traces import Sample
from ...runtime.backends.cpu.backend import CpuBackend
from ...runtime.backends.disk.backend import DiskBackend
from ...runtime.bundle.reader import Bundle
from ...runtime.generate.sampling import Sampler
from ...runtime.jit.target import KERNELS
from ...runtime.loading.building import Loaded, load
from ...runtime.loading.placements import Devices
from ...runtime.model.forward import Model
from ..evaluation.against_dense import scoring_context
from ..evaluation.scoring import scored_together
from .profile import amdahl, forget_text, profile
from .workload import SAMPLING, Workload


@dataclass(frozen=True)
class Job:
    bundle: Path
    workload: Workload
    threads: int
    peer_file: Path | None = None
    binary: Path | None = None
    devices: Devices = field(default_factory=Devices)
    vram_bytes: tuple[int, ...] | None = None  # the first engine's budgets, if it uses a GPU
    kind: str = ""  # of engine, if that is not its name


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
    prefill: Callable[[], object], decode: Callable[[int], object], tokens: Iterable[int]
) -> Timing:
    tokens, start = list(tokens), time.perf_counter()
    prefill()
    middle = time.perf_counter()
    for token in tokens:
        decode(token)
    return Timing(middle - start, (time.perf_counter() - middle) / len(tokens))


class Hotcold:
    dense = False

    def __init__(self, job: Job) -> None:
        self.bundle, self.workload, self.threads = Bundle(job.bundle), job.workload, job.threads
        self.loaded = self.load(job)
        self.model, placement = self.loaded.model, self.loaded.placement
        self.vram_bytes = placement.vram_budgets if placement and placement.uses_gpu else None
        self.cache, self.sampler = self.model.new_cache(), Sampler(SAMPLING)
        if job.workload.earlier:
            self.model.prefill(self.cache, job.workload.earlier)
        self.earlier = self.cache.snapshot()

    def load(self, job: Job) -> Loaded:
        return load(self.bundle, job.workload.context, job.threads, job.devices, dense=self.dense)

    def rewind(self) -> None:
        forget_text(self.model)
        if self.workload.earlier:
            self.cache.restore(self.earlier)

    def prefill(self) -> None:
        if not self.workload.earlier:
            self.model.start(self.cache, self.workload.source)
        self.sampler.choose(self.model.prefill(self.cache, self.workload.prompt), ())

    def decode(self, token: int) -> None:
        self.sampler.choose(self.model.decode(self.cache, token, self.dense), ())

    def run(self) -> dict[str, Timing]:
        self.rewind()
        return {KERNELS: time_round(self.prefill, self.decode, self.workload.decoded)}

    def score(self, samples: list[Sample]) -> Iterator[tuple[int, int, np.ndarray]]:
        backend = CpuBackend(self.bundle.spec, scoring_context(self.bundle), self.threads)
        model = Model(self.model.weights, backend)
        return scored_together(model, samples, self.dense)

    def facts(self) -> dict[str, Any]:
        self.rewind()
        self.prefill()
        facts = profile(self.bundle, self.loaded, self.cache, self.workload.decoded, self.dense)
        return facts | {"notice": self.loaded.notice, "serial": self._serial()}

    def _serial(self) -> dict[str, Any] | None:
        """What no more threads would shorten. None with a GPU or a disk to wait for."""
        if type(backend := self.model.backend) is not CpuBackend:
            return None
        (whole,) = self.run().values()
        with backend.work.pool.dry():
            (alone,) = self.run().values()
        pairs = zip(("prefill", "decode"), astuple(whole), astuple(alone), strict=True)
        return {name: amdahl(total, serial, self.threads) for name, total, serial in pairs}


class HotcoldDense(Hotcold):
    """On a GPU it is split by whole layers, as a dense engine would be. With too little RAM it
    keeps what fits, and streams the rest."""

    dense = True

    def __init__(self, job: Job) -> None:
        budget = ",".join(f"{size}B" for size in job.vram_bytes or [0])
        devices = replace(
            job.devices,
            device="cuda" if job.vram_bytes else "cpu",
            vram_budget=budget,
            objective="layers",
            adapt=False,
        )
        super().__init__(replace(job, devices=devices))


class HotcoldRandom(Hotcold):
    """Its bundle is `shuffled_bundle`'s, whose placement must not be solved again."""

    def load(self, job: Job) -> Loaded:
        placement = self.bundle.placement
        backend = DiskBackend(self.bundle, placement, job.threads, adapt=False)
        return Loaded(Model(self.bundle.weights, backend), placement, "")
