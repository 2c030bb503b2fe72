"""Runs each block where the placement puts it, and a split FFN on both devices at once."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....solver.cost import Choice, Cut, keeps_together
from ....solver.hardware import Hardware
from ...model.backend import Activity, Attention, FeedForward, Head, Mixer, Rows, Run
from ...model.batch import Batch
from ...model.blocks import CHUNK, Activation
from ...model.cache import State
from ...model.formats import BLOCK, BLOCK_BYTES
from ...model.weights import (
    AttentionWeights,
    FeedForwardWeights,
    Linear,
    Matrix,
    MixerWeights,
    Norm,
)
from ...placement.stored import APART, lenders
from ..cpu.backend import CpuBackend, CpuDevice, CpuFeedForward
from . import blocks
from .card import Gpu
from .mixers import GpuMixer
from .paths import ALL_FAST
from .rows import GpuRows
from .workspace import Packet, Workspace


@dataclass
class Waits:
    """Seconds for which each side of split FFNs has stood idle, waiting for the other."""

    cpu: float = 0
    gpu: float = 0


class HybridBackend:
    def __init__(
        self,
        cpu: CpuBackend,
        choices: list[Choice],
        planned: dict[int, int],
        hardware: Hardware,
        fast: frozenset[str] = ALL_FAST,
    ) -> None:
        """`planned` is the bytes to allocate on each GPU."""
        self.fast = fast
        if not keeps_together(choices, lenders(cpu.spec)):
            raise ValueError(APART)
        self.cpu, self.choices, self.hardware, self.context = cpu, choices, hardware, cpu.context
        self.workspaces = {
            index: Workspace(Gpu(index, size), cpu.spec, cpu.context)
            for index, size in planned.items()
        }
        self.holder: Workspace | None = None  # of the hidden states; None is the CPU
        self.waits: Waits | None = None  # set this to measure them, at some cost in speed

    def split(self, batch: Batch) -> Iterator[Batch]:
        """The decode kernels take one row."""
        return batch.split(CHUNK, 1)

    def load(self, batch: Batch, hidden: np.ndarray) -> None:
        self.cpu.load(batch, hidden)
        self.holder, self.loaded = None, batch

    def read(self) -> np.ndarray:
        self.move_to(None)
        return self.cpu.read()

    def synchronize(self) -> None:
        if self.holder:
            self.holder.gpu.stream.synchronize()

    def device(self, step: int) -> _Device:
        return _Device(self, self.choices[step], self.cpu.device(step))

    def move_to(self, work: Workspace | None, routing: np.ndarray | None = None) -> None:
        """Between two GPUs it goes through the host, as consumer cards do anyway."""
        if self.holder is work:
            return
        if self.holder:
            self.holder.start_download(len(self.loaded))
            self.cpu.load(self.loaded, self.hidden_in(self.holder.finish_download()))
        if work:
            work.gpu.use()
            self.send(work, routing=routing)
        self.holder = work

    def send(
        self, work: Workspace, scores: np.ndarray | None = None, routing: np.ndarray | None = None
    ) -> None:
        work.upload(self.cpu.read(), self.loaded.positions[0], scores, routing)

    def hidden_in(self, packet: Packet) -> np.ndarray:
        return packet.hidden(len(self.loaded)).reshape(len(self.loaded), -1)


class _Device:
    def __init__(self, backend: HybridBackend, choice: Choice, cpu: CpuDevice) -> None:
        self.backend, self.choice, self.cpu = backend, choice, cpu
        self.work = backend.workspaces[choice.gpu] if choice.dense_on_gpu else None
        self.takes_shortcuts = not self.work
        self.rows = GpuRows(self.work) if self.work else cpu

    def attention(self, weights: AttentionWeights) -> Attention:
        work = self.work
        block = blocks.GpuAttention(work, weights) if work else self.cpu.attention(weights)
        return _Fetching(self.backend, work, block)

    def feed_forward(self, weights: FeedForwardWeights) -> FeedForward:
        if self.choice.uses_gpu:
            return _FeedForward(self.backend, weights, self.choice, self.cpu)
        return _Fetching(self.backend, None, self.cpu.feed_forward(weights))

    def mixer(self, weights: MixerWeights) -> Mixer:
        block = GpuMixer(self.work, weights) if self.work else self.cpu.mixer(weights)
        return _Fetching(self.backend, self.work, block)

    def head(self, norm: Norm | None, matrix: Matrix) -> Head:
        work = self.work
        block = blocks.GpuHead(work, norm, matrix) if work else self.cpu.head(norm, matrix)
        return _Fetching(self.backend, work, block)

    def normalize(self, norm: Norm | None, source: Rows, target: Rows) -> Run:
        return self._fetching(self.rows.normalize(norm, source, target))

    def project(
        self, norm: Norm | None, linear: Linear, source: Rows, target: Rows, add: bool
    ) -> Run:
        return self._fetching(self.rows.project(norm, linear, source, target, add))

    def add(self, source: Rows, target: Rows, factor: float) -> Run:
        return self._fetching(self.rows.add(source, target, factor))

    def scale(self, rows: Rows, factor: float) -> Run:
        return self._fetching(self.rows.scale(rows, factor))

    def activate(self, activation: Activation, gates: Rows, ups: Rows | None) -> Run:
        return self._fetching(self.rows.activate(activation, gates, ups))

    def upload(self, values: Callable[[Batch], np.ndarray], target: Rows) -> Run:
        return self._fetching(self.rows.upload(values, target))

    def _fetching(self, run: Run) -> Run:
        """The spare buffers stay behind when the hidden states move: only this step uses them."""

        def fetch_and_run(batch: Batch) -> None:
            self.backend.move_to(self.work)
            run(batch)

        return fetch_and_run


@dataclass
class _Fetching:
    """A block on one device, which fetches the hidden states before each of its operations."""

    backend: HybridBackend
    work: Workspace | None
    block: Any

    def new_state(self) -> State:
        return self.block.new_state()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        operation = getattr(self.block, name)

        def fetch_and_run(*arguments: Any) -> Any:
            self.backend.move_to(self.work)
            return operation(*arguments)

        return fetch_and_run


class _FeedForward:
    """The device with the layer's dense parts leads: it routes, predicts and adds up the result."""

    def __init__(
        self, backend: HybridBackend, weights: FeedForwardWeights, choice: Choice, cpu: CpuDevice
    ) -> None:
        self.backend, self.spec, self.predicted = backend, weights.spec, bool(weights.predictor)
        self.work, self.led_by_gpu = backend.workspaces[choice.gpu], choice.dense_on_gpu
        neurons = self.spec.neurons
        self.cut = choice.cut or Cut(neurons, neurons)  # an encoder is never split
        self.hot = blocks.HotNeurons(self.work, weights, self.cut, leads=self.led_by_gpu)
        self.cold = cpu.feed_forward(weights, self.cut)
        self.all_on_gpu = self.led_by_gpu and self.cut.neurons == neurons
        # From this many tokens, copying a cold weight takes less time than the CPU's work on it.
        copy_seconds = BLOCK_BYTES[weights.gate.matrix.format] / BLOCK
        copy_seconds /= backend.hardware.transfer_bytes_per_second
        copy_seconds *= neurons / self.spec.routed_neurons  # every expert is copied
        self.streams_from = max(2, copy_seconds * backend.hardware.cpu_multiplies_per_second)
        if choice.spill:  # the disk is slower than either
            self.streams_from = np.inf

    def route(self, batch: Batch) -> None:
        self._leader().route(batch)

    def predict(self, batch: Batch) -> None:
        if batch.mode == "sparse":
            self._leader().predict(batch)

    def compute(self, batch: Batch) -> None:
        if self.all_on_gpu or len(batch) >= self.streams_from:
            self.backend.move_to(self.work, None if self.led_by_gpu else self._cpu_routing(batch))
            self.hot.merge(batch, self.hot.compute(batch, with_cold=True), with_bias=True)
        elif self.led_by_gpu:
            self._compute_from_gpu(batch)
        else:
            self._compute_from_cpu(batch)

    def add_biases(self, batch: Batch) -> None:
        self._leader().add_biases(batch)

    def activity(self, batch: Batch, row: int) -> Activity:
        neurons = self.spec.neurons
        activity = Activity.none(neurons) if self.all_on_gpu else self.cold.activity(batch, row)
        self.hot.add_activity(batch, activity)
        return activity

    def _leader(self) -> blocks.HotNeurons | CpuFeedForward:
        """With the hidden states fetched."""
        self.backend.move_to(self.work if self.led_by_gpu else None)
        return self.hot if self.led_by_gpu else self.cold

    def _cpu_routing(self, batch: Batch) -> np.ndarray | None:
        return self.cold.routing(batch) if self.spec.experts else None

    def _compute_from_gpu(self, batch: Batch) -> None:
        backend, work = self.backend, self.work
        backend.move_to(work)
        given = ("scores",) * (batch.mode == "sparse" and self.predicted)
        if batch.mode != "prefill" and self.cut.gate_rows > self.cut.neurons:
            self.hot.gates_of_cold_neurons(batch)
            given += ("gates",)
        self._start_download(batch, given)
        portions = self.hot.compute(batch)  # queued behind the download, so it overlaps the CPU
        self._take_download(batch, given)
        self._compute_cold(batch, self.cold.run)
        backend.send(work)
        self.hot.merge(batch, portions)

    def _start_download(self, batch: Batch, given: tuple[str, ...]) -> None:
        """The hidden states, any routing, and what the GPU has `given` for the cold neurons."""
        spec = self.spec
        if spec.experts:
            self.hot.pack(given)
            before, after = 0, spec.expert_count + len(given) * spec.routed_neurons
        else:
            before, after = spec.neurons * (2 if "gates" in given else len(given)), 0
        self.work.start_download(len(batch), before, after)

    def _take_download(self, batch: Batch, given: tuple[str, ...]) -> None:
        packet, spec, cpu = self._wait_for_download(), self.spec, self.backend.cpu
        cpu.load(batch, self.backend.hidden_in(packet))
        if experts := self.hot.experts:
            routing = self.cold.routing(batch)
            routing[:] = packet.routing(*routing.shape).reshape(routing.shape)
            for index, name in enumerate(given):
                routed = experts.routed_neurons(routing[0])
                cpu.work.buffers[name][0, routed] = packet.packed(spec, index)[: len(routed)]
        elif given:
            self.cold.supply(batch, packet.scores(spec.neurons), packet.gates(spec.neurons))

    def _compute_from_cpu(self, batch: Batch) -> None:
        backend, work, cpu = self.backend, self.work, self.backend.cpu
        backend.move_to(None)
        work.gpu.use()
        scores = self.cold.scores(batch)[0] if batch.mode == "sparse" and self.predicted else None
        if scores is not None and (experts := self.hot.experts):
            routing = self.cold.routing(batch)[0]
            packed = np.concatenate([routing, scores[experts.routed_neurons(routing)]])
            backend.send(work, routing=packed[None])
            self.hot.pack(("scores",), unpack=True)
        else:
            backend.send(work, scores, self._cpu_routing(batch))
        self.hot.merge(batch, self.hot.compute(batch), keep=False)
        work.start_download(len(batch))
        self._compute_cold(batch, self.cold.compute)
        hidden, own = cpu.read(), np.s_[:, : self.spec.hidden]
        hidden[own] += backend.hidden_in(self._wait_for_download())[own]
        cpu.load(batch, hidden)

    def _compute_cold(self, batch: Batch, compute: Callable[[Batch], None]) -> None:
        waits, gpu = self.backend.waits, self.work.gpu
        self.work.flush()
        if waits is None:
            return compute(batch)
        # The second event passes right behind the first unless the GPU has run out of work.
        hot_done = gpu.stream.record(gpu.cupy.cuda.Event())
        compute(batch)
        cold_done, start = gpu.stream.record(gpu.cupy.cuda.Event()), time.perf_counter()
        cold_done.synchronize()
        waits.cpu += time.perf_counter() - start
        waits.gpu += gpu.cupy.cuda.get_elapsed_time(hot_done, cold_done) / 1000

    def _wait_for_download(self) -> Packet:
        start, packet = time.perf_counter(), self.work.finish_download()
        if self.backend.waits:
            self.backend.waits.cpu += time.perf_counter() - start
        return packet
