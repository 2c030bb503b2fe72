"""Where a token's time goes, and how many bytes it reads."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from ...runtime.bundle import Bundle
from ...runtime.cuda.hybrid import HybridBackend, Waits
from ...runtime.devices import Loaded
from ...runtime.disk.backend import DiskBackend
from ...runtime.disk.store import Traffic
from ...runtime.model.backend import FeedForward
from ...runtime.model.forward import Model, RunFeedForward, State, run_sparse
from ...runtime.placement import Placement, kv_bytes
from ...runtime.plan_report import planned_activation_share
from ...runtime.sampling import Sampler
from ...solver.cost import total_cost
from .workload import SAMPLING

PARTS = ("attention", "predictor", "ffn", "head", "overhead")
_PART_OF = {"extend": "attention", "attend": "attention", "predict": "predictor"} | {
    "finish": "attention",
    "route": "ffn",
    "sparse": "ffn",
    "dense": "ffn",
    "logits": "head",
}


class _Timed:
    """Stands in for a backend or one of its blocks, and adds up the time in each operation."""

    def __init__(self, inner: Any, seconds: dict[str, float], wait: Callable[[], None]) -> None:
        self._inner, self._seconds, self._wait = inner, seconds, wait

    def __getattr__(self, name: str) -> Any:
        target, seconds = getattr(self._inner, name), self._seconds
        if name in ("site", "attention", "feed_forward", "head"):
            return lambda *weights: _Timed(target(*weights), seconds, self._wait)
        if name not in _PART_OF:
            return target

        def timed(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = target(*arguments)
            self._wait()
            seconds[_PART_OF[name]] += time.perf_counter() - start
            return result

        setattr(self, name, timed)
        return timed


def profile(
    bundle: Bundle, loaded: Loaded, state: State, tokens: list[int], run_ffn: RunFeedForward
) -> dict[str, Any]:
    start, model = state.length, loaded.model
    gpu = _gpu_facts(bundle, loaded, state, tokens, run_ffn)
    state.length = start
    host = model.backend.cpu if isinstance(model.backend, HybridBackend) else model.backend
    if isinstance(host, DiskBackend):
        host.store.traffic = Traffic()
    seconds = _time_parts(model, state, tokens, run_ffn)
    disk = None
    if isinstance(host, DiskBackend) and loaded.placement:
        disk = _disk_facts(bundle, loaded.placement, host, len(tokens), run_ffn)
    state.length = start
    shares, ffn_bytes = _count_neurons(bundle, model, state, tokens, run_ffn)
    architecture, weights = bundle.architecture, bundle.weights
    predictors = sum(layer.ffn.predictor_bytes for layer in weights.decoder)
    positions = start + len(tokens) // 2 + state.source_length
    read = {
        "attention": _attention_bytes(bundle)
        + architecture.layers * kv_bytes(architecture, positions),
        "predictor": predictors if run_ffn is run_sparse else 0,
        "ffn": ffn_bytes - predictors,
        "head": weights.head.data.nbytes,
        "overhead": 0,
    }
    return shares | {
        "gpu": gpu,
        "disk": disk,
        "bytes_per_token": sum(read.values()),
        "parts": {part: {"seconds": seconds[part], "bytes": read[part]} for part in PARTS},
        "bottleneck": max(PARTS, key=seconds.__getitem__),
    }


def _disk_facts(
    bundle: Bundle, placement: Placement, host: DiskBackend, tokens: int, run_ffn: RunFeedForward
) -> dict[str, Any]:
    layout = bundle.layout if run_ffn is run_sparse else bundle.layout.as_dense()
    cost, traffic = total_cost(layout.problem_of(placement), placement.choices), host.store.traffic
    return {
        "ram_budget": placement.ram_limit,
        "bytes": cost.disk_bytes,
        "direct": host.is_direct,
        "speed": placement.hardware.disk,
        "estimated_tokens_per_second": 1 / cost.seconds,
        "neurons_per_token": traffic.neurons / tokens,
        "cache_hit_share": traffic.hits / max(1, traffic.neurons),
        "reads_per_token": traffic.reads / tokens,
        "bytes_per_token": traffic.bytes / tokens,
        "wait_seconds": traffic.wait_seconds / tokens,
    }


def _gpu_facts(
    bundle: Bundle, loaded: Loaded, state: State, tokens: list[int], run_ffn: RunFeedForward
) -> dict[str, float] | None:
    backend, placement, start = loaded.model.backend, loaded.placement, state.length
    if placement is None or not isinstance(backend, HybridBackend):
        return None
    waits = backend.waits = Waits()
    for token in tokens:
        loaded.model.step(state, token, run_ffn)
    backend.waits, state.length = None, start
    hot, counts = placement.gpu_neurons, Counter[str]()

    def run_and_count(index: int, ffn: FeedForward) -> None:
        run_ffn(index, ffn)
        kept = ffn.activity().kept
        counts.update(all=int(kept.sum()), gpu=int(kept[: hot[index]].sum()))

    for token in tokens:
        loaded.model.step(state, token, run_and_count)
    problem = bundle.layout.problem_of(placement)
    return {
        "activation_share": counts["gpu"] / max(1, counts["all"]),
        "planned_activation_share": planned_activation_share(problem, placement),
        "cpu_wait_seconds": waits.cpu / len(tokens),
        "gpu_wait_seconds": waits.gpu / len(tokens),
    }


def _time_parts(
    model: Model, state: State, tokens: list[int], run_ffn: RunFeedForward
) -> dict[str, float]:
    seconds, sampler = dict.fromkeys(PARTS, 0.0), Sampler(SAMPLING)
    backend: Any = _Timed(model.backend, seconds, model.backend.synchronize)
    timed = Model(model.weights, backend)
    start = time.perf_counter()
    for token in tokens:
        sampler.choose(timed.step(state, token, run_ffn), ())
    overhead = time.perf_counter() - start - sum(seconds.values())
    return {
        part: (overhead if part == "overhead" else seconds[part]) / len(tokens) for part in PARTS
    }


def _count_neurons(
    bundle: Bundle, model: Model, state: State, tokens: list[int], run_ffn: RunFeedForward
) -> tuple[dict[str, float], float]:
    counts, previous = Counter[str](), dict[int, np.ndarray]()

    def run_and_count(index: int, ffn: FeedForward) -> None:
        run_ffn(index, ffn)
        activity = ffn.activity()
        selected, kept = int(activity.selected.sum()), int(activity.kept.sum())
        counts.update(selected=selected, firing=int(np.count_nonzero(activity.activations)))
        counts.update(bytes=bundle.weights.decoder[index].ffn.bytes_read(selected, kept))
        if index in previous:
            counts.update(again=int((previous[index] & activity.selected).sum()), later=selected)
        previous[index] = activity.selected

    for token in tokens:
        model.step(state, token, run_and_count)
    architecture = bundle.architecture
    neurons = len(tokens) * architecture.layers * architecture.routed_neurons
    shares = {
        "routed_share": architecture.routed_neurons
        / architecture.neurons,  # the next two are of these
        "selected_share": counts["selected"] / neurons,
        "firing_share": counts["firing"] / neurons,
        "overlap": counts["again"] / max(1, counts["later"]),
    }
    return shares, counts["bytes"] / len(tokens)


def _attention_bytes(bundle: Bundle) -> int:
    total, query_rows = 0, bundle.architecture.heads * bundle.architecture.head_size
    for layer in bundle.weights.decoder:
        total += layer.attention.qkv.bytes + layer.attention.output.bytes
        if cross := layer.cross_attention:
            total += query_rows * cross.qkv.matrix.row_bytes + cross.output.bytes
    return total
