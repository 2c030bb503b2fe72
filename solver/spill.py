"""How a layer's neurons lie on the disk, and the RAM that they take when they are read."""

import math
from dataclasses import dataclass

from msgspec import Struct

from .hardware import MIB

SECTOR = 512  # direct reads start and end on these
_SMALLEST_UNIT = 4 * SECTOR  # bytes, so that padding to sectors wastes little
_LARGEST_BUFFER = 512 * MIB
_UNIT_TABLES = 32  # bytes that say where a unit is, and how often it is used


class Spill(Struct, frozen=True, forbid_unknown_fields=True):
    """RAM has no room for `neurons` of a segment, which at the start are its last."""

    neurons: int
    gates: bool  # else their gate rows stay in RAM, and decide which are read
    cached: int = 0  # it has room for so many of them after all; only older placements say so
    gates_apart: bool = False  # gate rows are read first, and decide which other rows are
    run: int = 1  # so many neighbours are always selected together


@dataclass(frozen=True)
class Section:
    """Some of each neuron's rows, side by side in one file. `group` neurons make a unit."""

    gates: bool
    others: bool  # up and down
    record_bytes: int
    group: int

    @property
    def stride(self) -> int:
        """A record, padded so that a unit is whole sectors."""
        step = SECTOR // math.gcd(SECTOR, self.group)
        return -(-self.record_bytes // step) * step

    @property
    def unit_bytes(self) -> int:
        return self.group * self.stride

    @property
    def most_at_once(self) -> int:
        """Units. A layer with more than this on the disk is read in turns."""
        return max(1, _LARGEST_BUFFER // self.unit_bytes)

    def units(self, neurons: range) -> range:
        return range(neurons.start // self.group, -(-neurons.stop // self.group))

    def cold_units(self, spill: Spill) -> int:
        return -(-(spill.neurons - spill.cached) // self.group)

    def ram_bytes(self, neurons: range, spill: Spill) -> int:
        """For the layer's `neurons` that no GPU has."""
        held = len(self.units(neurons)) - self.cold_units(spill)
        return held * self.unit_bytes + self.units(neurons).stop * _UNIT_TABLES

    def buffer_bytes(self, spill: Spill) -> int:
        """What the missing units are read into. Layers with equal sections share one."""
        return min(self.cold_units(spill), self.most_at_once) * (self.unit_bytes + _UNIT_TABLES)


def sections(gate_bytes: int, other_bytes: int, spill: Spill) -> list[Section]:
    """In the order in which they are read."""

    def section(gates: bool, others: bool) -> Section:
        record = gates * gate_bytes + others * other_bytes
        fewest = 2 ** ((_SMALLEST_UNIT - 1) // record).bit_length()
        return Section(gates, others, record, spill.run if gates and spill.run > 1 else fewest)

    if spill.gates and not spill.gates_apart:
        return [section(True, True)]
    return [section(True, False)] * spill.gates + [section(False, True)]
