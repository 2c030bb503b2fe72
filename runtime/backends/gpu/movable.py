"""A split FFN whose neurons can change places, so that other ones are on the GPU.

The GPU always has the first places. All that a neuron owns moves with it, on both devices, so no
kernel knows of this. The CPU works on a copy of its rows, which is the RAM that the plan gives it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ....solver.cost import Cut
from ...model.weights import FeedForwardWeights, Linear
from ..cpu.backend import CpuFeedForward
from .card import DeviceArray
from .hot_neurons import HotNeurons
from .tally import Tally
from .uploading import DeviceMatrix


@dataclass(frozen=True)
class _Table:
    """Something that has a row, or a number, for each neuron."""

    stored: np.ndarray  # by neuron; the other two are by place
    on_host: np.ndarray
    host_places: range
    on_gpu: DeviceMatrix | DeviceArray
    gpu_places: range


@dataclass
class Changes:
    """Each is a table, places in it, and their new contents."""

    on_host: list[tuple[np.ndarray, Any, np.ndarray]] = field(default_factory=list)
    on_gpu: list[tuple[DeviceMatrix | DeviceArray, np.ndarray, np.ndarray]] = field(
        default_factory=list
    )


def _copy(values: np.ndarray | None) -> Any:
    return None if values is None else values.copy()


def writable(weights: FeedForwardWeights, first: int, predicts: bool) -> FeedForwardWeights:
    """With the rows from `first` on: the pages before those are never touched, and take no RAM."""

    def from_row(linear: Linear, row: int) -> Linear:
        data = np.empty(linear.matrix.data.shape, np.uint8)
        data[row:] = linear.matrix.data[row:]
        return Linear(replace(linear.matrix, data=data), _copy(linear.bias))

    predictor, router = weights.predictor, weights.router
    if predictor and predicts:
        predictor = replace(predictor, scores=from_row(predictor.scores, 0))
    return replace(
        weights,
        gate=from_row(weights.gate, first),
        up=weights.up and from_row(weights.up, first),
        down=from_row(weights.down, first),
        predictor=predictor,
        router=router and replace(router, expert_of=router.expert_of.copy()),
        gate_thresholds=_copy(weights.gate_thresholds),
        contribution_thresholds=_copy(weights.contribution_thresholds),
    )


class Movable:
    def __init__(
        self, stored: FeedForwardWeights, hot: HotNeurons, cold: CpuFeedForward, tally: Tally
    ) -> None:
        self._tally = tally
        self._hot, self._cold, self._stored = hot, cold, stored
        self.place_of = np.arange(stored.spec.neurons)
        self._tables = list(_tables(stored, hot.cold_weights, hot, hot.cut))

    def bytes_to_move(self, neurons: int) -> int:
        """The most that goes to the GPU when so many of one expert swap with as many of another."""
        hot = self._hot.cut.neurons
        sizes = ((4 + t.stored[:1].nbytes) * (1 + (len(t.gpu_places) > hot)) for t in self._tables)
        members = 16 * self._stored.spec.expert_width if self._hot.experts else 0
        return neurons * sum(sizes) + members

    def changes(self, neurons: np.ndarray, places: np.ndarray) -> Changes:
        """That put these neurons in those places. It only reads, so any thread can call it."""
        changes = Changes([(self.place_of, neurons, places)])
        for table in self._tables:
            here = (places >= table.host_places.start) & (places < table.host_places.stop)
            if here.any():
                changes.on_host.append((table.on_host, places[here], table.stored[neurons[here]]))
            if (there := places < table.gpu_places.stop).any():
                changes.on_gpu.append((table.on_gpu, places[there], table.stored[neurons[there]]))
        if self._hot.experts:
            self._list_members(neurons, places, changes)
        return changes

    def _list_members(self, neurons: np.ndarray, places: np.ndarray, changes: Changes) -> None:
        experts, stored, router = (
            self._hot.experts,
            self._stored.router,
            self._hot.cold_weights.router,
        )
        assert experts and stored and router
        router = replace(router, expert_of=router.expert_of.copy())
        router.expert_of[places] = stored.expert_of[neurons]
        new = {
            "members": router.members(np.s_[self._hot.cut.neurons :]),
            "scored_members": router.members(),
        }
        for name, arrays in self._cold.member_lists.items():
            changes.on_host += [(old, ..., own) for old, own in zip(arrays, new[name], strict=True)]
        changes.on_host.append((self._tally.cold_by_expert, ..., self._tally.cold_bytes(router)))
        listed, before = new["scored_members"][0], experts.by_expert.reshape(-1)
        changes.on_host.append((before, ..., listed))
        if len(changed := np.flatnonzero(listed != before)):
            changes.on_gpu.append((experts.members, changed, listed[changed]))


def _tables(
    stored: FeedForwardWeights, own: FeedForwardWeights, hot: HotNeurons, cut: Cut
) -> Iterator[_Table]:
    every, nowhere, cold = (
        range(stored.spec.neurons),
        range(0),
        range(cut.neurons, stored.spec.neurons),
    )
    vectors: list[tuple[Any, Any, Any]] = [
        (stored.gate_thresholds, own.gate_thresholds, hot.thresholds),
        (stored.contribution_thresholds, own.contribution_thresholds, hot.contribution_thresholds),
    ]
    for name, rows in ("gate", cut.gate_rows), ("up", cut.neurons), ("down", cut.neurons):
        first, second, third = (getattr(side, name) for side in (stored, own, hot))
        if first:
            yield _Table(first.matrix.data, second.matrix.data, cold, third.matrix, range(rows))
            vectors += [(first.bias, second.bias, third.bias)] * (name != "down")
    if stored.router and own.router and hot.experts:
        vectors.append((stored.router.expert_of, own.router.expert_of, hot.experts.expert_of))
    yield from (_Table(a, b, every, c, every) for a, b, c in vectors if a is not None)
    if stored.predictor and own.predictor:
        first, second = stored.predictor.scores, own.predictor.scores
        third = hot.predictor[1] if hot.predictor else None
        on_host, on_gpu = (nowhere, every) if third else (every, nowhere)
        yield _Table(first.matrix.data, second.matrix.data, on_host, third and third.matrix, on_gpu)
        if first.bias is not None and second.bias is not None:
            yield _Table(first.bias, second.bias, on_host, third and third.bias, on_gpu)
