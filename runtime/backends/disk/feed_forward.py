"""An FFN whose rows come and go. Its kernels and sums are those of one that is wholly in RAM."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass, field, replace

import numpy as np

from ....solver.spill import Spill
from ...model.backend import Activity
from ...model.batch import Batch
from ...model.traffic import Traffic
from ...model.weights import FeedForwardWeights, Linear
from ..cpu.backend import CpuFeedForward, Lists
from ..cpu.workspace import Workspace
from .foresight import Foresight
from .neuron_files import stored_matrices
from .read_queue import ReadQueue
from .residents import Residents


@dataclass
class Tier:
    """What the layers share."""

    queue: ReadQueue
    traffic: Traffic = field(default_factory=Traffic)
    missed_neurons: int = 0  # prompts included
    layers: list[weakref.ref[DiskFeedForward]] = field(default_factory=list)
    begun: int | None = None  # the layer that has been given slots ahead of its turn
    unsettled: bool = False  # an error or an interruption has cut a layer short

    def layer(self, index: int) -> DiskFeedForward:
        layer = self.layers[index]()
        assert layer
        return layer

    def enter(self, index: int | None) -> None:
        """Afterwards, only that layer has slots beyond its own."""
        if self.unsettled:  # only what was held before can be trusted
            self.queue.clear()
            for layer in range(len(self.layers)):
                for residents in self.layer(layer).residents:
                    residents.units.keep_only(residents.held)
        self.unsettled = True
        if self.begun not in (None, index):
            self.layer(self.begun).settle(self.queue.planned)
        self.begun = None


class DiskFeedForward(CpuFeedForward):
    def __init__(
        self,
        work: Workspace,
        tier: Tier,
        weights: FeedForwardWeights,
        neurons: range,
        spill: Spill,
        residents: list[Residents],
    ) -> None:
        """`residents` has one for each section."""
        self.tier, self.index, self.weights, self.residents = (
            tier,
            len(tier.layers),
            weights,
            residents,
        )
        tier.layers.append(weakref.ref(self))
        super().__init__(work, weights.between(neurons.start, None), neurons.start)
        self.windows = {
            window: self._kernels(window, with_bias=window.start == neurons.start)
            for window in _windows(neurons, spill, residents)
        }
        self._first_window, self._earlier_lists = next(iter(self.windows)), list[Lists]()
        self._foresight = Foresight(weights, residents[0])

    def start_afresh(self) -> None:
        """Read in the neurons that the placement keeps in RAM."""
        self.tier.enter(None)
        for residents in self.residents:
            residents.start_afresh()
        self.settle(self.tier.queue.planned)
        self.tier.unsettled = False

    def route(self, batch: Batch) -> None:
        super().route(batch)
        router, sparse = self.weights.router, batch.mode == "sparse"
        if router and router.experts.early and not (sparse and self._chooses_late):
            self.tier.enter(self.index)  # its reads overlap the attention
            self._begin(batch, self._selected(batch, self.residents[0]))
            self.tier.unsettled = False

    def run(self, batch: Batch, normalized: bool = False) -> None:
        tier, sparse, self._earlier_lists = self.tier, batch.mode == "sparse", []
        tier.enter(self.index)
        for window, kernels in self.windows.items():
            if window is not self._first_window and batch.mode != "prefill":
                self._earlier_lists.append(tuple(rows.copy() for rows in self.lists(batch)))
            for residents in self.residents:
                if residents.units.section.gates or not sparse:
                    needed = self._selected(batch, residents)
                else:
                    needed = residents.any_in_unit(kernels.kept_by_gates(batch, normalized))
                    normalized = True
                self._fetch(batch, residents, needed, window)
            own_reads = tier.queue.hurry()
            if len(self.windows) == 1 and self._look_ahead(batch):
                normalized = False
            kernels.run(batch, normalized)
            normalized = True  # the hidden states have now changed
            self.settle(own_reads)
        self._stream_ahead(batch)
        tier.unsettled = False

    def settle(self, reads: int) -> None:
        """Once so many `reads` have ended. No result leaves the layer unless they all went well."""
        self.tier.queue.wait(reads)
        self.tier.queue.check()
        for residents in self.residents:
            residents.settle()

    def activity(self, batch: Batch, row: int, lists: Lists = ()) -> Activity:
        total = Activity.none(self.spec.neurons)
        for kernels, own in zip(self.windows.values(), [*self._earlier_lists, ()], strict=True):
            more = kernels.activity(batch, row, own)
            total = Activity(
                total.selected | more.selected,
                total.kept | more.kept,
                total.activations + more.activations,
            )
        return total

    @property
    def _chooses_late(self) -> bool:
        """Whether, in sparse decoding, more than its router decides what is read first."""
        return self.weights.predictor is not None or not self.residents[0].units.section.gates

    def _kernels(self, window: range, with_bias: bool) -> CpuFeedForward:
        own, elsewhere = self.weights.between(window.start, window.stop), {}
        for units in (residents.units for residents in self.residents):
            offset = 0
            for name in stored_matrices(self.spec.gated, units.section):
                elsewhere[name] = units.matrix_fields(offset, window.start)
                offset += getattr(own, name).matrix.row_bytes
        own = own if with_bias else replace(own, down=Linear(own.down.matrix))
        return CpuFeedForward(self.work, own, window.start, elsewhere=elsewhere)

    def _selected(self, batch: Batch, residents: Residents) -> np.ndarray:
        """By the router and the predictor: [rows, units]."""
        router, predicts = self.weights.router, self.weights.predictor and batch.mode == "sparse"
        routed = self.routing(batch) > 0 if router else None
        return residents.selected(routed, self.scores(batch) > 0 if predicts else None)

    def _fetch(self, batch: Batch, residents: Residents, needed: np.ndarray, window: range) -> None:
        section, traffic = residents.units.section, self.tier.traffic
        wanted, own = _union(needed), section.units(window)
        size = residents.units.fetch(wanted, residents.order(window, batch.mode == "prefill"))
        used = wanted[own.start : own.stop]
        missed = int(np.count_nonzero(used & ~residents.held[own.start : own.stop]))
        self.tier.missed_neurons += missed * section.group
        if batch.mode != "prefill":
            traffic.needed_bytes += int(np.count_nonzero(used)) * section.unit_bytes
            traffic.missed_bytes += missed * section.unit_bytes
            traffic.slow_bytes += size
        if residents is self.residents[0]:
            self._foresight.judge(wanted)
        if residents.expert_of is not None and window is self._first_window:
            residents.observe(self.routing(batch) > 0)
        elif residents.expert_of is None and batch.mode == "sparse" and len(self.windows) == 1:
            residents.observe(needed)

    def _begin(self, batch: Batch, needed: np.ndarray, guessed: bool = False) -> None:
        """Start on some units before this layer's turn, as far as there are slots."""
        residents, prefill, self.tier.begun = self.residents[0], batch.mode == "prefill", self.index
        size = residents.units.fetch(
            _union(needed), residents.order(self._first_window, prefill or guessed)
        )
        self.tier.traffic.slow_bytes += 0 if prefill else size

    def _look_ahead(self, batch: Batch) -> bool:
        """Start on what the next layer would choose for this one's input. Spoils the inputs."""
        if self.index + 1 == len(self.tier.layers):
            return False
        following = self.tier.layer(self.index + 1)
        guess = following._foresight.guess(batch, following, self)
        if guess is not None:
            following._begin(batch, guess, guessed=True)
        return guess is not None

    def _stream_ahead(self, batch: Batch) -> None:
        """Start on the next layer, if it will need all its neurons whatever the token is."""
        index = (self.index + 1) % len(self.tier.layers)
        following = self.tier.layer(index)
        if following.weights.router or (batch.mode == "sparse" and following._chooses_late):
            return
        if index or batch.mode != "prefill":
            following._begin(batch, following.residents[0].selected(None, None))


def _union(masks: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(masks[0] if len(masks) == 1 else masks.any(0))


def _windows(neurons: range, spill: Spill, residents: list[Residents]) -> list[range]:
    """The neurons, in spans whose missing units are sure to fit the buffers."""
    sections = [each.units.section for each in residents]
    if all(section.cold_units(spill) <= section.most_at_once for section in sections):
        return [neurons]
    whole = math.lcm(*(section.group for section in sections))
    size = max(1, min(s.most_at_once * s.group for s in sections) // whole) * whole
    starts = range(neurons.start // size * size, neurons.stop, size)
    return [range(max(start, neurons.start), min(start + size, neurons.stop)) for start in starts]
