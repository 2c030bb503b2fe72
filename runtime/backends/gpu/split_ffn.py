"""An FFN on both devices at once: hot neurons on the GPU, and cold ones on the CPU."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ....solver.cost import Choice, Cut
from ...model.backend import Activity
from ...model.batch import Batch
from ...model.formats import BLOCK, BLOCK_BYTES
from ...model.weights import FeedForwardWeights
from ..cpu.backend import CpuDevice, CpuFeedForward
from .adapting import Follower
from .bus import Packet
from .hot_neurons import HotNeurons
from .movable import Movable, writable
from .tally import Tally

if TYPE_CHECKING:
    from .hybrid import HybridBackend


@dataclass
class Waits:
    """Seconds for which each side of split FFNs has stood idle, waiting for the other."""

    cpu: float = 0
    gpu: float = 0


class SplitFeedForward:
    """The device with the layer's dense parts leads: it routes, predicts and adds up the result."""

    def __init__(
        self,
        backend: HybridBackend,
        weights: FeedForwardWeights,
        choice: Choice,
        cpu: CpuDevice,
        frequencies: np.ndarray | None,
    ) -> None:
        self.backend, self.spec, self.predicted = backend, weights.spec, bool(weights.predictor)
        self.work, self.led_by_gpu = backend.workspaces[choice.gpu], choice.dense_on_gpu
        self.hidden, neurons = backend.hidden, self.spec.neurons
        self.cut = choice.cut or Cut(neurons, neurons)  # an encoder is never split
        chooses = bool(weights.router or weights.predictor)
        adapts = backend.adapts and chooses and 0 < self.cut.neurons < neurons
        own = writable(weights, self.cut.neurons, not self.led_by_gpu) if adapts else weights
        self.hot = HotNeurons(self.work, weights, self.cut, self.led_by_gpu, own)
        self.cold = cpu.feed_forward(own, self.cut)
        self.tally, self.follower = Tally(own, self.cut, frequencies, backend.from_ram), None
        if adapts:
            assert frequencies is not None
            movable = Movable(weights, self.hot, self.cold, self.tally)
            self.follower = Follower(movable, self.hot, frequencies)
            backend.swappers[choice.gpu].followers.append(self.follower)
        self.all_on_gpu = self.led_by_gpu and self.cut.neurons == neurons
        # From this many tokens, copying a cold weight takes less time than the CPU's work on it.
        copy_seconds = BLOCK_BYTES[weights.gate.matrix.format] / BLOCK
        copy_seconds /= backend.hardware.transfer_bytes_per_second
        copy_seconds *= neurons / self.spec.routed_neurons  # every expert is copied
        self.streams_from = max(2, copy_seconds * backend.hardware.cpu_multiplies_per_second)
        if choice.spill:  # the disk is slower than either
            self.streams_from = np.inf
        elif self.all_on_gpu:
            self.streams_from = 0

    def route(self, batch: Batch) -> None:
        self._leader().route(batch)

    def predict(self, batch: Batch) -> None:
        if batch.mode == "sparse":
            self._leader().predict(batch)

    def compute(self, batch: Batch) -> None:
        streams = batch.mode == "prefill" and len(batch) >= self.streams_from
        if self.all_on_gpu or streams:
            self.hidden.move_to(self.work, None if self.led_by_gpu else self._cpu_routing(batch))
            self.hot.merge(batch, self.hot.compute(batch, with_cold=True), with_bias=True)
        elif self.led_by_gpu:
            self._compute_from_gpu(batch)
        else:
            self._compute_from_cpu(batch)
        self._count(batch, on_host=not (self.led_by_gpu and (self.all_on_gpu or streams)))

    def add_biases(self, batch: Batch) -> None:
        self._leader().add_biases(batch)

    def activity(self, batch: Batch, row: int) -> Activity:
        neurons = self.spec.neurons
        activity = Activity.none(neurons) if self.all_on_gpu else self.cold.activity(batch, row)
        self.hot.add_activity(batch, row, activity)
        return activity

    def _count(self, batch: Batch, on_host: bool) -> None:
        """`on_host` if the CPU has seen the routing or the scores."""
        used, sparse = None, batch.mode == "sparse"
        if on_host and self.spec.experts:
            used = self.cold.routing(batch) > 0
        elif on_host and sparse and self.predicted:
            used = self.cold.scores(batch) > 0
        if batch.mode != "prefill":
            self.tally.expect(len(batch), sparse) if used is None else self.tally.count(used)
        if self.follower and used is not None:
            self.follower.observe(used)
        elif self.follower and self.spec.experts:
            self.follower.fetch_routing(batch)

    def _leader(self) -> HotNeurons | CpuFeedForward:
        """With the hidden states fetched."""
        self.hidden.move_to(self.work if self.led_by_gpu else None)
        return self.hot if self.led_by_gpu else self.cold

    def _cpu_routing(self, batch: Batch) -> np.ndarray | None:
        return self.cold.routing(batch) if self.spec.experts else None

    def _compute_from_gpu(self, batch: Batch) -> None:
        self.hidden.move_to(self.work)
        given = ("scores",) * (batch.mode == "sparse" and self.predicted)
        if batch.mode != "prefill" and self.cut.gate_rows > self.cut.neurons:
            self.hot.gates_of_cold_neurons(batch)
            given += ("gates",)
        self._start_download(batch, given)
        portions = self.hot.compute(batch)  # queued behind the download, so it overlaps the CPU
        self._take_download(batch, given)
        self._compute_cold(batch, self.cold.run)
        self.hidden.send(self.work)
        self.hot.merge(batch, portions)

    def _start_download(self, batch: Batch, given: tuple[str, ...]) -> None:
        """The hidden states, any routing, and what the GPU has `given` for the cold neurons."""
        spec = self.spec
        if spec.experts:
            self.hot.pack(batch, given)
            before, after = 0, spec.expert_count + len(given) * spec.routed_neurons
        else:
            before, after = spec.neurons * (2 if "gates" in given else len(given)), 0
        self.work.bus.start_download(batch, before, after)

    def _take_download(self, batch: Batch, given: tuple[str, ...]) -> None:
        packet, spec, tokens = self._wait_for_download(), self.spec, len(batch)
        self.backend.cpu.load(batch, self.hidden.within(packet))
        if experts := self.hot.experts:
            routing = self.cold.routing(batch)
            routing[:] = packet.routing(*routing.shape).reshape(routing.shape)
        for index, name in enumerate(given):
            target = getattr(self.cold, name)(batch)
            if not experts:
                target[:] = getattr(packet, name)(*target.shape).reshape(target.shape)
                continue
            for row, packed in enumerate(packet.packed(tokens, spec, index).reshape(tokens, -1)):
                routed = experts.routed_neurons(routing[row])
                target[row, routed] = packed[: len(routed)]

    def _compute_from_cpu(self, batch: Batch) -> None:
        work, cpu = self.work, self.backend.cpu
        self.hidden.move_to(None)
        work.gpu.use()
        self._send_selection(batch)
        self.hot.merge(batch, self.hot.compute(batch), keep=False)
        work.bus.start_download(batch)
        self._compute_cold(batch, self.cold.compute)
        hidden, own = cpu.read(), np.s_[:, : self.spec.hidden]
        hidden[own] += self.hidden.within(self._wait_for_download())[own]
        cpu.load(batch, hidden)

    def _send_selection(self, batch: Batch) -> None:
        """The hidden states, with any routing and scores that the CPU has made."""
        scores = self.cold.scores(batch) if batch.mode == "sparse" and self.predicted else None
        if scores is None or not (experts := self.hot.experts):
            return self.hidden.send(self.work, scores, self._cpu_routing(batch))
        routing = self.cold.routing(batch)
        packed = np.zeros((len(batch), self.spec.routed_neurons), np.float32)
        for row, routed in enumerate(map(experts.routed_neurons, routing)):
            packed[row, : len(routed)] = scores[row, routed]
        self.hidden.send(self.work, routing=np.concatenate([routing, packed], None))
        self.hot.pack(batch, ("scores",), unpack=True)

    def _compute_cold(self, batch: Batch, compute: Callable[[Batch], None]) -> None:
        waits, gpu = self.backend.waits, self.work.gpu
        gpu.hurry()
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
        start, packet = time.perf_counter(), self.work.bus.finish_download()
        if self.backend.waits:
            self.backend.waits.cpu += time.perf_counter() - start
        return packet
