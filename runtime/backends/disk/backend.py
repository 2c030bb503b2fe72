"""The CPU backend, with some layers' coldest neurons left on the disk."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ....solver.cost import Cut
from ...bundle.reader import Bundle
from ...model.backend import Activity
from ...model.batch import Batch
from ...model.weights import FeedForwardWeights, Linear
from ...placement.stored import Placement
from ..cpu.backend import CpuBackend, CpuDevice, CpuFeedForward, Lists
from . import neuron_files
from .store import ColdLayer, Store, Window


class DiskBackend(CpuBackend):
    def __init__(self, bundle: Bundle, placement: Placement, threads: int) -> None:
        spec, disk = bundle.spec, placement.hardware.disk
        super().__init__(spec, placement.context, threads)
        assert disk
        spills = {step: c.spill for step, c in enumerate(placement.choices) if c.spill}
        steps = [step for step, choice in enumerate(placement.choices) if choice.cut]
        parts = dict(zip(steps, spec.ffn_parts, strict=True))
        ffns = dict(zip(steps, bundle.weights.ffns, strict=True))
        files = neuron_files.provide(bundle, {parts[s]: spills[s].gates for s in spills})
        sizes = {
            step: sum(m.matrix.row_bytes for m in _on_disk(ffns[step], spill.gates).values())
            for step, spill in spills.items()
        }
        self.store = Store(disk, max(sizes[step] * spills[step].neurons for step in spills))
        self.layers = {
            step: ColdLayer(
                files[parts[step]], ffns[step].spec.neurons, sizes[step], spill, self.store
            )
            for step, spill in spills.items()
        }
        self._ffns = ffns

    @property
    def is_direct(self) -> bool:
        return all(layer.file.direct for layer in self.layers.values())

    def device(self, step: int) -> CpuDevice:
        return _Device(self, step) if step in self.layers else super().device(step)

    def read_ahead(self, batch: Batch, after: int) -> None:
        """Start on the next layer, if it will need all its neurons whatever the token is."""
        later = [step for step in self.layers if step > after]
        if not later and batch.mode == "prefill":
            return
        step = min(later or self.layers)
        layer, ffn = self.layers[step], self._ffns[step]
        if not ffn.router and not (batch.mode == "sparse" and _chooses_late(ffn, layer)):
            window = layer.windows[0]
            self.store.start(window, np.ones(len(window.rows), bool), cached=False)


def _on_disk(ffn: FeedForwardWeights, with_gate: bool) -> dict[str, Linear]:
    names = neuron_files.stored_matrices(ffn.up is not None, with_gate)
    return {name: getattr(ffn, name) for name in names}


def _chooses_late(ffn: FeedForwardWeights, layer: ColdLayer) -> bool:
    """Whether the FFN's own input decides which neurons are read."""
    return ffn.predictor is not None or not layer.spill.gates


class _Device(CpuDevice):
    def __init__(self, backend: DiskBackend, step: int) -> None:
        super().__init__(backend.work)
        self.backend, self.step = backend, step

    def feed_forward(self, weights: FeedForwardWeights, cut: Cut | None = None) -> CpuFeedForward:
        return _FeedForward(self.backend, self.step, weights, cut.neurons if cut else 0)


def _in_buffer(whole: FeedForwardWeights, window: Window, with_gate: bool) -> FeedForwardWeights:
    """Its neurons, with their rows where the store puts them."""
    cold, start = whole.between(window.first, window.stop), 0
    matrices: dict[str, Any] = {}
    for name, linear in _on_disk(cold, with_gate).items():
        rows = window.rows[:, start : (start := start + linear.matrix.row_bytes)]
        bias = None if name == "down" else linear.bias  # the resident neurons add down's
        matrices[name] = Linear(replace(linear.matrix, data=rows), bias)
    return replace(cold, **matrices)


class _FeedForward(CpuFeedForward):
    """Computes the resident neurons while the cold ones are read, and those afterwards."""

    def __init__(
        self, backend: DiskBackend, step: int, weights: FeedForwardWeights, first: int
    ) -> None:
        layer, work = backend.layers[step], backend.work
        super().__init__(work, weights.between(first, layer.first), first)
        self.backend, self.step, self.layer, self.weights = backend, step, layer, weights
        self.cold = {
            window: CpuFeedForward(
                work, _in_buffer(weights, window, layer.spill.gates), window.first
            )
            for window in layer.windows
        }
        self.earlier_lists: list[
            Lists
        ] = []  # the resident neurons', then each window's but the last

    def route(self, batch: Batch) -> None:
        super().route(batch)
        if batch.mode != "sparse" or not _chooses_late(self.weights, self.layer):
            window = self.layer.windows[0]  # an early router's reads overlap the attention
            self._start(batch, window, self._routed(batch, window))

    def run(self, batch: Batch, normalized: bool = False) -> None:
        # Before any neuron has changed the hidden states, from which gates are computed.
        wanted = {window: self._wanted(batch, window) for window in self.cold}
        self.earlier_lists = []
        for window, cold in self.cold.items():
            self._start(batch, window, wanted[window])
            if window is self.layer.windows[0]:
                super().run(batch, normalized)
            if batch.mode != "prefill":  # this window's lists are about to replace these
                self.earlier_lists.append(tuple(rows.copy() for rows in self.lists(batch)))
            self.backend.store.finish()
            cold.run(batch, normalized=True)
        self.backend.read_ahead(batch, self.step)

    def activity(self, batch: Batch, row: int, lists: Lists = ()) -> Activity:
        resident, *others = self.earlier_lists
        total = super().activity(batch, row, resident)
        for cold, own in zip(self.cold.values(), [*others, ()], strict=True):
            more = cold.activity(batch, row, own)
            total = Activity(
                total.selected | more.selected,
                total.kept | more.kept,
                total.activations + more.activations,
            )
        return total

    def _wanted(self, batch: Batch, window: Window) -> np.ndarray:
        """[rows, its neurons]"""
        sparse, cold, own = (
            batch.mode == "sparse",
            self.cold[window],
            np.s_[window.first : window.stop],
        )
        if sparse and not self.layer.spill.gates:
            cold.run_gates()
            return np.array([cold.activity(batch, row).kept[own] for row in range(len(batch))])
        if sparse and self.weights.predictor:
            return self._routed(batch, window) & (self.scores(batch)[:, own] > 0)
        return self._routed(batch, window)

    def _routed(self, batch: Batch, window: Window) -> np.ndarray:
        if router := self.weights.router:
            return (self.routing(batch) > 0)[:, router.expert_of[window.first : window.stop]]
        return np.ones((len(batch), len(window.rows)), bool)

    def _start(self, batch: Batch, window: Window, wanted: np.ndarray) -> None:
        cached = batch.mode != "prefill"
        self.backend.store.start(window, np.asarray(wanted.any(0)), cached=cached)
