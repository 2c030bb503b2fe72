"""One section of one layer: which of its units are in RAM, and where.

Layers with equal sections draw on one fixed store of slots, so no moment needs more RAM than any
other. A unit that is missing is read into a spare slot and computed there. To keep a large unit,
the layer frees another slot instead, and nothing is copied. A small one is copied there, since
spare slots that stay side by side let one read bring in several neighbours.
"""

import numpy as np

from ....solver.hardware import MIB, Disk
from ....solver.spill import Section
from ...system.direct_files import PAGE, DirectFile, page_aligned
from ..cpu.records import Structure, address_of
from . import reading, slotting
from .read_queue import ReadQueue

_LARGE_UNIT = 2**16  # bytes, from which a read of its own costs little more than its share
_LONGEST_READ = MIB  # so that several are under way at once


class Slots:
    def __init__(self, section: Section, held: int, spare: int) -> None:
        self.section, self.taken = section, np.zeros(held + spare, np.uint8)
        size = len(self.taken) * section.unit_bytes
        self.memory = page_aligned(size + PAGE)[:size]  # kernels read a little past a row
        self.first_spare = held if section.unit_bytes < _LARGE_UNIT else 0


class Units:
    def __init__(
        self, file: DirectFile, slots: Slots, neurons: int, queue: ReadQueue, disk: Disk
    ) -> None:
        self.file, self.slots, self.section, self.queue = file, slots, slots.section, queue
        count, size = len(self.section.units(range(neurons))), self.section.unit_bytes
        self.seconds_each = disk.read_seconds + size / disk.bytes_per_second
        self.slot_of, self._tickets = np.full(count, -1, np.int32), np.full(count, -1, np.int64)
        self._table = Structure(
            reading.UNIT_TABLE,
            owner=(self.slot_of, self._tickets, slots, file),
            queue=queue.record.address,
            descriptor=file.descriptor,
            unit_bytes=size,
            group=self.section.group,
            count=count,
            slots=address_of(self.slot_of),
            tickets=address_of(self._tickets),
            longest=_LONGEST_READ // size,
            gap=int(disk.gap_bytes // size),
            memory=address_of(slots.memory),
            taken=address_of(slots.taken),
            slot_count=len(slots.taken),
        )
        self._table.fields["address"] = self._table.address
        queue.tables[self._table.address] = self

    def matrix_fields(self, offset: int, first: int) -> dict[str, int]:
        """For the rows at `offset` in each record, of the neurons from `first` on."""
        base, stride = address_of(self.slots.memory) + offset, self.section.stride
        places = {"places": self._table.address, "first_place": first}
        return {"base": base, "stride": stride, "locate": reading.locate.address} | places

    def fetch(self, wanted: np.ndarray, order: np.ndarray, to_stay: bool = False) -> int:
        """Start on the missing units of a mask, while there are slots. Returns the bytes."""
        fields = self._table.fields
        fields["planned_units"] = 0
        free = 0 if to_stay else self.slots.first_spare
        slotting.plan.run(
            self._table.address, address_of(wanted), address_of(order), len(order), free
        )
        self.queue.start()
        return int(fields["planned_units"]) * self.section.unit_bytes

    def keep_only(self, held: np.ndarray) -> None:
        """All its reads must have ended."""
        assert not self._table.fields["lost"]
        slotting.release.run(self._table.address, address_of(held), self.slots.first_spare)

    def read(self, first: int, count: int, slot: int) -> None:
        """One planned read, where there is no AIO."""
        size = self.section.unit_bytes
        self.file.read_into(self.slots.memory[slot * size :][: count * size], first * size)
