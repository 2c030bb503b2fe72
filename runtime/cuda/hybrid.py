"""Runs each block where the placement puts it, and a split FFN on both devices at once."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...solver.cost import Choice, Cut
from ...solver.hardware import Hardware
from ..cpu.backend import CpuBackend
from ..model.backend import Activity, Attention, FeedForward, Head, KVCache, PostNorm
from ..model.formats import BLOCK, BLOCK_BYTES
from ..model.weights import AttentionWeights, FeedForwardWeights, Matrix, Norm
from . import blocks
from .gpu import Gpu
from .source import CAUSAL
from .workspace import Workspace


@dataclass
class Waits:
    """Seconds for which each side of split FFNs has stood idle, waiting for the other."""

    cpu: float = 0
    gpu: float = 0


class HybridBackend:
    def __init__(
        self, cpu: CpuBackend, choices: list[Choice], planned: dict[int, int], hardware: Hardware
    ) -> None:
        """`planned` is the bytes to allocate on each GPU."""
        self.cpu, self.choices, self.hardware, self.chunk = cpu, choices, hardware, cpu.chunk
        self.workspaces = {
            index: Workspace(Gpu(index, size), cpu.architecture, cpu.context)
            for index, size in planned.items()
        }
        self.holder: Workspace | None = None  # of the hidden states; None is the CPU
        self.tokens = self.start = 0
        self.waits: Waits | None = None  # set this to measure them, at some cost in speed

    def load(self, hidden: np.ndarray, start: int, prompt: bool = False) -> None:
        self.cpu.load(hidden, start)  # a GPU takes any single token for a step, so the CPU must too
        self.holder, self.tokens, self.start = None, len(hidden), start

    def read(self) -> np.ndarray:
        self.move_to(None)
        return self.cpu.read()

    def synchronize(self) -> None:
        if self.holder:
            self.holder.gpu.stream.synchronize()

    def site(self, step: int) -> _Site:
        return _Site(self, self.choices[step], self.cpu.site(step))

    def move_to(self, work: Workspace | None) -> None:
        """Between two GPUs it goes through the host, as consumer cards do anyway."""
        if self.holder is work:
            return
        if self.holder:
            self.holder.start_download(self.tokens)
            self.receive(self.holder.finish_download())
        if work:
            work.gpu.use()
            self.send(work)
        self.holder = work

    def send(self, work: Workspace, scores: np.ndarray | None = None) -> None:
        work.upload(self.cpu.read(), self.start, scores, self.cpu.routing())

    def receive(self, packet: Any) -> None:
        self.cpu.load(self.as_rows(packet), self.start)
        routing = self.cpu.routing()
        routing[:] = packet.routing(self.tokens).reshape(routing.shape)

    def as_rows(self, packet: Any) -> np.ndarray:
        return packet.hidden(self.tokens).reshape(self.tokens, -1)


class _Site:
    def __init__(self, backend: HybridBackend, choice: Choice, cpu: CpuBackend) -> None:
        self.backend, self.choice, self.cpu = backend, choice, cpu
        self.work = backend.workspaces[choice.gpu] if choice.dense_on_gpu else None

    def new_cache(self) -> KVCache:
        return blocks.new_cache(self.work) if self.work else self.cpu.new_cache()

    def copy_cache(self, source: KVCache, target: KVCache, length: int) -> None:
        if self.work:
            blocks.copy_cache(self.work, source, target, length)
        else:
            self.cpu.copy_cache(source, target, length)

    def attention(self, weights: AttentionWeights) -> Attention:
        if self.work:
            return _Attention(self.backend, blocks.GpuAttention(self.work, weights))
        return _Fetching(self.backend, self.cpu.attention(weights))

    def feed_forward(self, weights: FeedForwardWeights) -> FeedForward:
        if self.choice.uses_gpu:
            return _FeedForward(self.backend, weights, self.choice, self.cpu)
        return _Fetching(self.backend, self.cpu.feed_forward(weights))

    def post_norm(self, norm: Norm) -> PostNorm:
        if self.work:
            return _PostNorm(self.backend, blocks.GpuPostNorm(self.work, norm))
        return _Fetching(self.backend, self.cpu.post_norm(norm))

    def head(self, norm: Norm | None, matrix: Matrix) -> Head:
        if self.work:
            return _Head(self.backend, blocks.GpuHead(self.work, norm, matrix))
        return _Fetching(self.backend, self.cpu.head(norm, matrix))


@dataclass
class _Fetching:
    """A CPU block that fetches the hidden states before each of its operations."""

    backend: HybridBackend
    block: Any

    def __getattr__(self, name: str) -> Any:
        self.backend.move_to(None)
        return getattr(self.block, name)


@dataclass
class _Attention:
    backend: HybridBackend
    block: blocks.GpuAttention

    def store(self, cache: KVCache) -> None:
        self._run(cache, True, None)

    def attend(self, cache: KVCache, visible: int) -> None:
        self._run(cache, False, visible)

    def extend(self, cache: KVCache) -> None:
        self._run(cache, True, CAUSAL)

    def finish(self) -> None:
        self.backend.move_to(self.block.work)
        self.block.finish(self.backend.tokens)

    def _run(self, cache: KVCache, store: bool, visible: int | None) -> None:
        self.backend.move_to(self.block.work)
        self.block.run(self.backend.tokens, cache, store, visible)


@dataclass
class _PostNorm:
    backend: HybridBackend
    block: blocks.GpuPostNorm

    def apply(self) -> None:
        self.backend.move_to(self.block.work)
        self.block.apply(self.backend.tokens)


@dataclass
class _Head:
    backend: HybridBackend
    block: blocks.GpuHead

    def logits(self) -> np.ndarray:
        self.backend.move_to(self.block.work)
        return self.block.logits(self.backend.tokens)


class _FeedForward:
    def __init__(
        self, backend: HybridBackend, weights: FeedForwardWeights, choice: Choice, cpu: CpuBackend
    ) -> None:
        self.backend, self.predicted = backend, weights.predictor is not None
        self.work, self.led_by_gpu = backend.workspaces[choice.gpu], choice.dense_on_gpu
        neurons = weights.gate.matrix.rows
        self.cut = choice.cut or Cut(neurons, neurons)  # an encoder is never split
        self.hot = blocks.HotNeurons(self.work, weights, self.cut, leads=self.led_by_gpu)
        self.cold = cpu.feed_forward(weights, self.cut)
        self.all_on_gpu = self.led_by_gpu and self.cut.neurons == neurons
        # From this many tokens, copying a cold weight takes less time than the CPU's work on it.
        copy_seconds = BLOCK_BYTES[weights.gate.matrix.format] / BLOCK
        copy_seconds /= backend.hardware.transfer_bytes_per_second
        copy_seconds *= neurons / self.work.model.routed_neurons  # every expert is copied
        self.streams_from = max(2, copy_seconds * backend.hardware.cpu_multiplies_per_second)
        if choice.spill:  # the disk is slower than either
            self.streams_from = np.inf
        self.was_sparse = False

    def route(self) -> None:
        self.backend.move_to(self.work if self.led_by_gpu else None)
        if self.led_by_gpu:
            self.hot.route(self.backend.tokens)
        else:
            self.cold.route()

    def predict(self) -> None:
        if self.predicted:
            self.backend.move_to(self.work if self.led_by_gpu else None)
            (self.hot if self.led_by_gpu else self.cold).predict()

    def dense(self) -> None:
        self._run(sparse=False)

    def sparse(self) -> None:
        self._run(sparse=True)

    def activity(self, sequence: int = 0) -> Activity:
        activity = (
            Activity.none(self.work.model.neurons) if self.all_on_gpu else self.cold.activity()
        )
        self.hot.add_activity(activity, self.was_sparse)
        return activity

    def _run(self, sparse: bool) -> None:
        tokens, self.was_sparse = self.backend.tokens, sparse
        if self.all_on_gpu or tokens >= self.streams_from:
            self.backend.move_to(self.work)
            self.hot.compute(tokens, sparse, with_cold=True)
            self.hot.merge(tokens, with_bias=True)
        elif self.led_by_gpu:
            self._run_from_gpu(tokens, sparse)
        else:
            self._run_from_cpu(tokens, sparse)

    def _run_from_gpu(self, tokens: int, sparse: bool) -> None:
        backend, work = self.backend, self.work
        backend.move_to(work)
        first = "scores" if sparse and self.predicted else "position"
        if tokens == 1 and self.cut.gate_rows > self.cut.neurons:
            self.hot.gates_of_cold_neurons(sparse)
            first = "gates"
        work.start_download(tokens, first)
        self.hot.compute(tokens, sparse)  # queued behind the download, so it overlaps the CPU
        packet = self._wait_for_download()
        backend.receive(packet)
        self.cold.supply(packet.scores, packet.gates)
        self._compute_cold(sparse)
        backend.send(work)
        self.hot.merge(tokens)

    def _run_from_cpu(self, tokens: int, sparse: bool) -> None:
        backend, work, cpu = self.backend, self.work, self.backend.cpu
        backend.move_to(None)
        work.gpu.use()
        backend.send(work, self.cold.scores() if sparse and self.predicted else None)
        self.hot.compute(tokens, sparse)
        self.hot.merge(tokens, keep=False)
        work.start_download(tokens)
        self._compute_cold(sparse)
        cpu.load(cpu.read() + backend.as_rows(self._wait_for_download()), backend.start)

    def _compute_cold(self, sparse: bool) -> None:
        run = self.cold.sparse if sparse else self.cold.dense
        waits, gpu = self.backend.waits, self.work.gpu
        self.work.flush()
        if waits is None:
            return run()
        # The second event passes right behind the first unless the GPU has run out of work.
        hot_done = gpu.stream.record(gpu.cupy.cuda.Event())
        run()
        cold_done, start = gpu.stream.record(gpu.cupy.cuda.Event()), time.perf_counter()
        cold_done.synchronize()
        waits.cpu += time.perf_counter() - start
        waits.gpu += gpu.cupy.cuda.get_elapsed_time(hot_done, cold_done) / 1000

    def _wait_for_download(self) -> Any:
        start, packet = time.perf_counter(), self.work.finish_download()
        if self.backend.waits:
            self.backend.waits.cpu += time.perf_counter() - start
        return packet
