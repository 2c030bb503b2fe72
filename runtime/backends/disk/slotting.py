"""Native code that gives slots to units, plans the reads that fill them, and frees them."""

import numpy as np

from ...jit.atomics import store
from ...jit.native import helper, integers, native, octets, words
from ..cpu.elementwise import copy
from ..cpu.records import Pointer
from .reading import (
    COUNT,
    ENDED,
    FIRST,
    PLANNED,
    SHARED_WORDS,
    SLOT,
    TABLE,
    UNIT_TABLE,
    queue_at,
    read_words,
)


@helper
def _next_free(taken: np.ndarray, slot: int) -> int:
    while slot < len(taken) and taken[slot]:
        slot += 1
    return slot


@helper
def _can_extend(table: Pointer, read: np.ndarray, unit: int) -> bool:
    """Whether it is worth reading on to `unit`, all on the way are missing, and they have room."""
    more, slot = unit + 1 - read[FIRST] - read[COUNT], read[SLOT] + read[COUNT]
    if not 0 < more <= min(table.gap + 1, table.longest - read[COUNT], table.slot_count - slot):
        return False
    slots, taken = integers(table.slots, table.count), octets(table.taken, table.slot_count)
    in_the_way = 0
    for step in range(more):
        in_the_way += slots[unit - step] >= 0 or taken[slot + step] != 0
    return in_the_way == 0


@native(UNIT_TABLE, int, int, int, int)
def plan(table: Pointer, wanted: int, order: int, length: int, free: int) -> None:
    """Queue reads for the missing units of a mask, in an order, into slots from `free` on."""
    slots, tickets = integers(table.slots, table.count), words(table.tickets, table.count)
    mask, taken = octets(wanted, table.count), octets(table.taken, table.slot_count)
    queue = queue_at(table.queue)
    planned = first = words(queue.shared, SHARED_WORDS)[PLANNED]
    read = read_words(queue, planned)
    for unit in integers(order, length):
        if not mask[unit] or slots[unit] >= 0:
            continue
        if planned == first or not _can_extend(table, read, np.int64(unit)):
            free = _next_free(taken, free)
            if free == len(taken):
                break
            read = read_words(queue, planned)
            read[TABLE], read[FIRST], read[COUNT] = table.address, unit, 0
            read[SLOT], read[ENDED] = free, 0
            planned += 1
        for each in range(read[FIRST] + read[COUNT], unit + 1):
            slots[each], tickets[each] = read[SLOT] + read[COUNT], planned - 1
            taken[slots[each]] = 1
            read[COUNT] += 1
            table.planned_units += 1
    store(queue.shared, PLANNED, (planned,))


@native(UNIT_TABLE, int, int)
def release(table: Pointer, held: int, homes: int) -> None:
    """Free the slots of all units but those of a mask, and move those below any `homes`."""
    slots, mask = integers(table.slots, table.count), octets(held, table.count)
    taken, size, free = octets(table.taken, table.slot_count), table.unit_bytes, 0
    for unit in range(table.count):
        if slots[unit] >= 0 and not mask[unit]:
            taken[slots[unit]], slots[unit] = 0, -1
    for unit in range(table.count if homes else 0):
        if slots[unit] >= homes:
            free = _next_free(taken, free)
            source, target = table.memory + slots[unit] * size, table.memory + free * size
            copy(octets(source, size), octets(target, size))
            taken[slots[unit]], taken[free], slots[unit] = 0, 1, free
