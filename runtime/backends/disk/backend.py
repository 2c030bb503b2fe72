"""The CPU backend, with some of each layer's neurons left on the disk."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ....solver.cost import Cut
from ....solver.spill import Section, Spill, sections
from ...bundle.reader import Bundle
from ...model.traffic import SlowTier, Traffic
from ...model.weights import FeedForwardWeights
from ...placement.stored import Placement
from ...system.progress import track
from ..cpu.backend import CpuBackend, CpuDevice, CpuFeedForward
from . import neuron_files, reading
from .feed_forward import DiskFeedForward, Tier
from .read_queue import ReadQueue
from .residents import Residents
from .units import Slots, Units


class DiskBackend(CpuBackend):
    def __init__(
        self, bundle: Bundle, placement: Placement, threads: int, adapt: bool = True
    ) -> None:
        super().__init__(bundle.spec, placement.context, threads)
        layers, disk = _spilled_layers(bundle, placement), placement.hardware.disk
        assert disk
        files = neuron_files.provide(
            bundle, [(one.part, s) for one in layers for s in one.sections]
        )
        self.is_direct = all(file.direct for file in files.values())
        held, spare = Counter[Section](), Counter[Section]()
        for layer in layers:
            for section in layer.sections:
                cold = section.cold_units(layer.spill)
                held[section] += len(section.units(layer.neurons)) - cold
                spare[section] = max(spare[section], min(cold, section.most_at_once))
        self.slots = {section: Slots(section, held[section], spare[section]) for section in held}
        most = max(len(s.units(layer.neurons)) for layer in layers for s in layer.sections)
        memories = [slots.memory for slots in self.slots.values()]
        queue = ReadQueue(3 * most, self.is_direct, memories)
        self.work.pool.set_chore(reading.keep_going.address, queue.record)
        self.tier, self.layers = Tier(queue), dict[int, DiskFeedForward]()
        for layer in layers:
            residents = []
            for section in layer.sections:
                file, slots = files[layer.part, section], self.slots[section]
                units = Units(file, slots, layer.neurons.stop, queue, disk)
                shares = layer.selected if section.gates else layer.kept
                residents.append(
                    Residents(
                        units, layer.weights, layer.neurons, layer.spill, shares if adapt else None
                    )
                )
            self.layers[layer.step] = DiskFeedForward(
                self.work, self.tier, layer.weights, layer.neurons, layer.spill, residents
            )
        for ffn in track(list(self.layers.values()), "Reading the resident neurons"):
            ffn.start_afresh()

    def start_afresh(self) -> None:
        for ffn in self.layers.values():
            ffn.start_afresh()

    @property
    def traffic(self) -> Mapping[SlowTier, Traffic]:
        return {"disk": self.tier.traffic}

    @property
    def turns(self) -> dict[int, list[int]]:
        """For each layer that is read in several, the neuron at which each starts."""
        starts = {step: [w.start for w in ffn.windows] for step, ffn in self.layers.items()}
        return {step: own for step, own in starts.items() if len(own) > 1}

    def device(self, step: int) -> CpuDevice:
        return _Device(self.layers[step]) if step in self.layers else super().device(step)


class _Device(CpuDevice):
    def __init__(self, ffn: DiskFeedForward) -> None:
        super().__init__(ffn.work)
        self._ffn = ffn

    def feed_forward(self, weights: FeedForwardWeights, cut: Cut | None = None) -> CpuFeedForward:
        assert self._ffn.first == (cut.neurons if cut else 0)
        return self._ffn


@dataclass(frozen=True)
class _Layer:
    step: int
    part: str
    weights: FeedForwardWeights
    neurons: range  # that no GPU has
    spill: Spill
    selected: np.ndarray
    kept: np.ndarray

    @property
    def sections(self) -> list[Section]:
        weights = self.weights
        return sections(weights.bytes_read(1, 0, 0), weights.bytes_read(0, 1, 1), self.spill)


def _spilled_layers(bundle: Bundle, placement: Placement) -> list[_Layer]:
    choices = [(step, choice) for step, choice in enumerate(placement.choices) if choice.cut]
    layout, layers = bundle.layout, []
    for index, (step, choice) in enumerate(choices):
        if choice.spill:
            part, weights = bundle.spec.ffn_parts[index], bundle.weights.ffns[index]
            neurons = range(choice.gpu_neurons, weights.spec.neurons)
            shares = layout.selected[index], layout.kept[index]
            layers.append(_Layer(step, part, weights, neurons, choice.spill, *shares))
    return layers
