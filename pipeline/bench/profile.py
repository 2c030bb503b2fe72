"""Where a token's time goes, and how many bytes it reads."""

import time
from collections import Counter
from dataclasses import asdict
from typing import Any

import numpy as np

from ...runtime.backends.disk.backend import DiskBackend
from ...runtime.backends.gpu.hybrid import HybridBackend
from ...runtime.backends.gpu.split_ffn import Waits
from ...runtime.bundle.reader import Bundle
from ...runtime.generate.sampling import Sampler
from ...runtime.loading.building import Loaded
from ...runtime.model.backend import Activity
from ...runtime.model.batch import Batch
from ...runtime.model.cache import Cache
from ...runtime.model.forward import Intercept, Model, Operation, watching
from ...runtime.model.traffic import Adapting
from ...runtime.placement.explaining import planned_activation_share
from ...runtime.placement.stored import Placement
from ...solver.cost import total_cost
from .workload import SAMPLING

USES = ("attention", "predictor", "ffn", "head", "overhead")  # of time and of bytes
_USE_OF = {"router": "ffn", "other": "overhead"}  # other operations are named as their uses are


class _Replay:
    """Decodes the same tokens from the same point, as often as it is asked."""

    def __init__(self, model: Model, cache: Cache, tokens: list[int], dense: bool) -> None:
        self.model, self.cache, self.tokens, self.dense = model, cache, tokens, dense
        self.start = cache.snapshot()

    def run(self, intercept: Intercept | None = None) -> float:
        """The seconds that it took, with sampling."""
        self.cache.restore(self.start)
        sampler, start = Sampler(SAMPLING), time.perf_counter()
        for token in self.tokens:
            sampler.choose(self.model.decode(self.cache, token, self.dense, intercept), ())
        return time.perf_counter() - start


def forget_text(model: Model) -> None:
    """Rounds repeat their tokens, which a hot set that adapts would learn by heart."""
    if isinstance(model.backend, Adapting):
        model.backend.start_afresh()


def profile(
    bundle: Bundle, loaded: Loaded, cache: Cache, tokens: list[int], dense: bool
) -> dict[str, Any]:
    model = loaded.model
    replay = _Replay(model, cache, tokens, dense)
    gpu = _gpu_facts(bundle, loaded, replay)
    host = model.backend.cpu if isinstance(model.backend, HybridBackend) else model.backend
    forget_text(model)
    before = _disk_totals(host) if isinstance(host, DiskBackend) else {}
    seconds, disk = _time_uses(replay), None
    if isinstance(host, DiskBackend) and loaded.placement:
        each = {name: (n - before[name]) / len(tokens) for name, n in _disk_totals(host).items()}
        disk = _disk_facts(bundle, loaded.placement, host, each, dense)
    read = _count_bytes(replay)
    return _count_neurons(replay) | {
        "gpu": gpu,
        "disk": disk,
        "bytes_per_token": sum(read.values()),
        "parts": {use: {"seconds": seconds[use], "bytes": read[use]} for use in USES},
        "bottleneck": max(USES, key=seconds.__getitem__),
    }


def amdahl(seconds: float, serial: float, threads: int) -> dict[str, float]:
    """The serial share of one thread's time, and the most that 16 could gain on that one."""
    share = min(1, serial / (serial + (seconds - serial) * threads))
    return {"share": share, "most_speedup_on_16": 1 / (share + (1 - share) / 16)}


def _disk_totals(host: DiskBackend) -> dict[str, float]:
    tier = host.tier
    waited = tier.queue.waited_seconds / host.work.pool.threads
    counts = {"neurons": tier.missed_neurons, "reads": tier.queue.planned, "waited": waited}
    return asdict(tier.traffic) | counts


def _disk_facts(
    bundle: Bundle, placement: Placement, host: DiskBackend, each: dict[str, float], dense: bool
) -> dict[str, Any]:
    layout = bundle.layout.as_dense() if dense else bundle.layout
    cost = total_cost(layout.problem_of(placement), placement.choices)
    return {
        "ram_budget": placement.ram_limit,
        "bytes": cost.disk_bytes,
        "direct": host.is_direct,
        "speed": placement.hardware.disk,
        "estimated_tokens_per_second": 1 / cost.seconds,
        "neurons_per_token": each["neurons"],
        "cache_hit_share": 1 - each["missed_bytes"] / max(1, each["needed_bytes"]),
        "reads_per_token": each["reads"],
        "bytes_per_token": each["slow_bytes"],
        "wait_seconds": each["waited"],
    }


def _gpu_facts(bundle: Bundle, loaded: Loaded, replay: _Replay) -> dict[str, float] | None:
    backend, placement = loaded.model.backend, loaded.placement
    if placement is None or not isinstance(backend, HybridBackend):
        return None
    waits = backend.waits = Waits()
    replay.run()
    backend.waits = None
    hot, counts = placement.gpu_neurons, Counter[str]()

    def count(_: Cache, index: int, activity: Activity) -> None:
        counts.update(all=int(activity.kept.sum()), gpu=int(activity.kept[: hot[index]].sum()))

    replay.run(watching(count))
    problem = bundle.layout.problem_of(placement)
    return {
        "activation_share": counts["gpu"] / max(1, counts["all"]),
        "planned_activation_share": planned_activation_share(problem, placement),
        "cpu_wait_seconds": waits.cpu / len(replay.tokens),
        "gpu_wait_seconds": waits.gpu / len(replay.tokens),
    }


def _time_uses(replay: _Replay) -> dict[str, float]:
    seconds = dict.fromkeys(USES, 0.0)

    def timed(operation: Operation, batch: Batch) -> None:
        start = time.perf_counter()
        operation.run(batch)
        replay.model.backend.synchronize()
        seconds[_USE_OF.get(operation.kind, operation.kind)] += time.perf_counter() - start

    untimed = replay.run(timed) - sum(seconds.values())
    seconds["overhead"] += untimed
    return {use: total / len(replay.tokens) for use, total in seconds.items()}


def _count_neurons(replay: _Replay) -> dict[str, float]:
    counts, previous, ffns = Counter[str](), dict[int, np.ndarray](), replay.model.weights.ffns

    def count(_: Cache, index: int, activity: Activity) -> None:
        selected = int(activity.selected.sum())
        counts.update(selected=selected, active=int(np.count_nonzero(activity.activations)))
        if index in previous:
            counts.update(again=int((previous[index] & activity.selected).sum()), later=selected)
        previous[index] = activity.selected

    replay.run(watching(count))
    routed, tokens = sum(ffn.spec.routed_neurons for ffn in ffns), len(replay.tokens)
    return {
        "routed_share": routed / sum(ffn.spec.neurons for ffn in ffns),  # the next two are of these
        "selected_share": counts["selected"] / (tokens * routed),
        "firing_share": counts["active"] / (tokens * routed),
        "overlap": counts["again"] / max(1, counts["later"]),
    }


def _count_bytes(replay: _Replay) -> dict[str, float]:
    read = dict.fromkeys(USES, 0)

    def counted(operation: Operation, batch: Batch) -> None:
        operation.run(batch)
        read[_USE_OF.get(operation.kind, operation.kind)] += operation.read(batch)

    replay.run(counted)
    return {use: total / len(replay.tokens) for use, total in read.items()}
