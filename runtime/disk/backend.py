"""The CPU backend, with some layers' coldest neurons left on the disk."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...solver.cost import Cut
from ..bundle import Bundle
from ..cpu.backend import CpuBackend, CpuFeedForward, Lists
from ..model.backend import Activity
from ..model.weights import FeedForwardWeights, Linear
from ..placement import Placement
from . import neuron_files
from .store import ColdLayer, Store


class DiskBackend(CpuBackend):
    def __init__(self, bundle: Bundle, placement: Placement, threads: int) -> None:
        model, disk = bundle.architecture, placement.hardware.disk
        super().__init__(model, placement.context, threads)
        assert disk
        spills = {step: c.spill for step, c in enumerate(placement.choices) if c.spill}
        parts = dict(enumerate(model.decoder_parts, model.has_encoder))
        ffns = dict(enumerate((layer.ffn for layer in bundle.weights.decoder), model.has_encoder))
        files = neuron_files.provide(bundle, {parts[s]: spills[s].gates for s in spills})
        sizes = {
            step: sum(m.matrix.row_bytes for m in _on_disk(ffns[step], spill.gates).values())
            for step, spill in spills.items()
        }
        self.store = Store(disk, max(sizes[step] * spills[step].neurons for step in spills))
        self.layers = {
            step: ColdLayer(files[parts[step]], model.neurons, sizes[step], spill, self.store)
            for step, spill in spills.items()
        }
        self._ffns = ffns

    @property
    def is_direct(self) -> bool:
        return all(layer.file.direct for layer in self.layers.values())

    def site(self, step: int) -> Any:
        return _Site(self, step) if step in self.layers else self

    def read_ahead(self, after: int, sparse: bool) -> None:
        """Start on the next layer, if it will need all its neurons whatever the token is."""
        later = [step for step in self.layers if step > after]
        if not later and not self.stepping:
            return
        step = min(later or self.layers)
        layer, ffn = self.layers[step], self._ffns[step]
        if not ffn.router and not (sparse and _chooses_late(ffn, layer)):
            self.store.start(layer, np.ones(len(layer.rows), bool), cached=False)


def _on_disk(ffn: FeedForwardWeights, with_gate: bool) -> dict[str, Linear]:
    names = neuron_files.stored_matrices(ffn.up is not None, with_gate)
    return {name: getattr(ffn, name) for name in names}


def _chooses_late(ffn: FeedForwardWeights, layer: ColdLayer) -> bool:
    """Whether the FFN's own input decides which neurons are read."""
    return ffn.predictor is not None or not layer.spill.gates


@dataclass
class _Site:
    backend: DiskBackend
    step: int

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)

    def feed_forward(self, weights: FeedForwardWeights, cut: Cut | None = None) -> _FeedForward:
        layer = self.backend.layers[self.step]
        return _FeedForward(self.backend, self.step, layer, weights, cut.neurons if cut else 0)


def _in_buffer(whole: FeedForwardWeights, layer: ColdLayer) -> FeedForwardWeights:
    """The cold neurons, with their rows where the store puts them."""
    cold, start = whole.between(layer.first, None), 0
    matrices: dict[str, Any] = {}
    for name, linear in _on_disk(cold, layer.spill.gates).items():
        rows = layer.rows[:, start : (start := start + linear.matrix.row_bytes)]
        bias = None if name == "down" else linear.bias  # the resident neurons add down's
        matrices[name] = Linear(replace(linear.matrix, data=rows), bias)
    return replace(cold, **matrices)


class _FeedForward:
    """Computes the resident neurons while the cold ones are read, and those afterwards."""

    def __init__(
        self,
        backend: DiskBackend,
        step: int,
        layer: ColdLayer,
        weights: FeedForwardWeights,
        first: int,
    ) -> None:
        self.backend, self.step, self.layer, self.weights = backend, step, layer, weights
        self.resident = CpuFeedForward(backend, weights.between(first, layer.first), first)
        self.cold = CpuFeedForward(backend, _in_buffer(weights, layer), layer.first)
        self.predict, self.scores = self.resident.predict, self.resident.scores
        self.supply = self.resident.supply
        self.resident_lists: Lists = ()

    def route(self) -> None:
        self.resident.route()
        if not self.backend.stepping or not _chooses_late(self.weights, self.layer):
            self._start(self._routed())  # with an early router, this overlaps the attention

    def dense(self) -> None:
        self._run(self._routed(), sparse=False)

    def sparse(self) -> None:
        backend, first, tokens = self.backend, self.layer.first, self.backend.tokens
        if not self.layer.spill.gates:
            self.cold.run_gates()
            wanted = np.array([self.cold.activity(row).kept[first:] for row in range(tokens)])
        else:
            wanted = self._routed()
            if self.weights.predictor:
                wanted &= backend.buffers["scores"][:tokens, first : first + wanted.shape[1]] > 0
        self._run(wanted, sparse=True)

    def activity(self, sequence: int = 0) -> Activity:
        one = self.resident.activity(sequence, self.resident_lists)
        other = self.cold.activity(sequence)
        return Activity(
            one.selected | other.selected,
            one.kept | other.kept,
            one.activations + other.activations,
        )

    def _routed(self) -> np.ndarray:
        """[tokens, cold neurons]"""
        if router := self.weights.router:
            return (self.backend.routing() > 0)[:, router.expert_of[self.layer.first :]]
        return np.ones((self.backend.tokens, len(self.layer.rows)), bool)

    def _start(self, wanted: np.ndarray) -> None:
        self.backend.store.start(
            self.layer, np.asarray(wanted.any(0)), cached=self.backend.stepping
        )

    def _run(self, wanted: np.ndarray, sparse: bool) -> None:
        backend = self.backend
        self._start(wanted)
        (self.resident.sparse if sparse else self.resident.dense)()
        if backend.stepping:  # the cold neurons' lists are about to replace these
            self.resident_lists = tuple(rows.copy() for rows in self.resident.lists())
        backend.store.finish()
        (self.cold.sparse if sparse else self.cold.dense)(normalized=True)
        backend.read_ahead(self.step, sparse)
