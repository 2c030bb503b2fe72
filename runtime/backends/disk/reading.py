"""Native code that keeps reads from the disk under way, and waits for them.

Reads are numbered in the order in which they are wanted. The threads that compute also submit and
collect them, between their tasks: a thread of its own would have to take a core from one of those.
"""

import errno
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.extending import intrinsic

from ...jit.atomics import fetch_add, load, pause, store
from ...jit.native import call, helper, integers, native, words, words_of
from ...jit.simd import I64
from ..cpu.records import Pointer, structure

DEPTH, LOT = 224, 32  # reads under way, too few to block Linux's queue; and submitted together
_MOST_BYTES = 2**23  # under way, since some disks report no read until all that they have are done
_SPINS, _NAP_MICROSECONDS = 2000, 20  # of a thread that waits while another is collecting
REQUEST_WORDS, EVENT_WORDS = 8, 4  # of struct iocb and struct io_event, in <linux/aio_abi.h>

# Words that threads share. Each read whose number is below ARRIVED has ended. Those from URGENT on
# are only guesses, and wait for the others. FAILED is the table of one that gave a bad RESULT.
ARRIVED, URGENT, PLANNED, SUBMITTED, UNDER_WAY, BYTES_UNDER_WAY, BUSY, WAITED = range(8)
FAILED, RESULT, SHARED_WORDS = range(8, 11)
# A read's words: which table, its first unit and how many, and the first of as many slots.
TABLE, FIRST, COUNT, SLOT, ENDED, READ_WORDS = range(6)

QUEUE = structure(
    "shared reads capacity clock clock_kind nap "
    # Linux's AIO. Without a context, Python's threads do the reading.
    "context pump system_call submit collect requests pointers events"
)
# A section of a layer. For each unit: its slot or -1, and the number of the read that filled it.
UNIT_TABLE = structure(
    "address queue descriptor unit_bytes group count slots tickets longest gap planned_units "
    "lost "  # set if a kernel asks for a unit that nobody has planned to read
    "memory taken slot_count"  # the store of slots, and a byte for each
)


@intrinsic
def _result_of(_: Any, function: Any, arguments: Any) -> Any:
    """Of C's `syscall`, whose arguments vary."""

    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        kind = ir.FunctionType(I64, [I64], var_arg=True).as_pointer()
        return builder.call(builder.inttoptr(values[0], kind), words_of(builder, values[1]))

    return types.int64(types.int64, arguments), build


def _reader_of(dtype: np.dtype) -> Any:
    """A function from an address to the record there."""

    @intrinsic
    def record_at(_: Any, address: Any) -> Any:
        def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
            return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

        return from_dtype(dtype)(types.int64), build

    return record_at


queue_at, _table = _reader_of(QUEUE), _reader_of(UNIT_TABLE)


@helper
def read_words(queue: Pointer, number: int) -> np.ndarray:
    return words(queue.reads + 8 * READ_WORDS * (number % queue.capacity), READ_WORDS)


@helper
def _size(queue: Pointer, number: int) -> int:
    read = read_words(queue, number)
    return read[COUNT] * _table(read[TABLE]).unit_bytes


@helper
def _describe(queue: Pointer, number: int, index: int) -> None:
    """Fill in one request of a lot."""
    read = read_words(queue, number)
    table, request = _table(read[TABLE]), queue.requests + 8 * REQUEST_WORDS * index
    fields, size = words(request, REQUEST_WORDS), table.unit_bytes
    fields[0], fields[2] = number, table.descriptor << 32  # an opcode of zero is a read
    fields[3], fields[4] = table.memory + read[SLOT] * size, read[COUNT] * size
    fields[5] = read[FIRST] * size


@helper
def _end(queue: Pointer, number: int, result: int) -> None:
    shared, read = words(queue.shared, SHARED_WORDS), read_words(queue, number)
    if result != _size(queue, number):
        shared[FAILED], shared[RESULT] = read[TABLE], result
    read[ENDED], arrived = 1, shared[ARRIVED]
    while arrived < shared[SUBMITTED] and read_words(queue, arrived)[ENDED]:
        arrived += 1
    store(queue.shared, ARRIVED, (arrived,))


@helper
def _collect(queue: Pointer, least: int) -> None:
    shared = words(queue.shared, SHARED_WORDS)
    arguments = (queue.collect, queue.context, least, DEPTH, queue.events, 0)
    for index in range(_result_of(queue.system_call, arguments)):  # none, if a signal came
        event = words(queue.events + 8 * EVENT_WORDS * index, EVENT_WORDS)
        shared[UNDER_WAY] -= 1
        shared[BYTES_UNDER_WAY] -= _size(queue, event[0])
        _end(queue, event[0], event[2])


@helper
def _submit(queue: Pointer) -> None:
    shared = words(queue.shared, SHARED_WORDS)
    stop = shared[URGENT] if shared[ARRIVED] < shared[URGENT] else shared[PLANNED]
    while shared[SUBMITTED] < stop and shared[UNDER_WAY] + LOT <= DEPTH:
        first, size, count = shared[SUBMITTED], shared[BYTES_UNDER_WAY], 0
        while count < min(LOT, stop - first) and size < _MOST_BYTES:
            _describe(queue, first + count, count)
            size += _size(queue, first + count)
            count += 1
        if not count:
            return
        taken = _result_of(queue.system_call, (queue.submit, queue.context, count, queue.pointers))
        if taken > 0:
            shared[SUBMITTED] += taken
            shared[UNDER_WAY] += taken
            for number in range(first, first + taken):
                shared[BYTES_UNDER_WAY] += _size(queue, number)
        elif shared[UNDER_WAY]:  # it may only be short of room
            return
        else:
            shared[SUBMITTED] += 1
            _end(queue, first, np.int64(-errno.EIO))


@native(QUEUE, int)
def pump(queue: Pointer, awaited: int) -> None:
    """Submit what there is room for. Then, if so many reads have not yet ended, await one."""
    shared = words(queue.shared, SHARED_WORDS)
    if load(queue.shared, BUSY) or fetch_add(queue.shared, BUSY, 1):
        return
    if shared[UNDER_WAY] and shared[SUBMITTED] < shared[PLANNED]:
        _collect(queue, np.int64(0))
    _submit(queue)
    if shared[UNDER_WAY] and shared[ARRIVED] < awaited:
        _collect(queue, np.int64(1))
        _submit(queue)
    store(queue.shared, BUSY, (0,))


@native(QUEUE)
def keep_going(queue: Pointer) -> None:
    if queue.pump and load(queue.shared, SUBMITTED) < load(queue.shared, PLANNED):
        call(queue.pump, (queue, 0))


@helper
def _nanoseconds(queue: Pointer, scratch: int) -> int:
    if not queue.clock:
        return 0
    call(queue.clock, (queue.clock_kind, scratch))
    return words(scratch, 2)[0] * 10**9 + words(scratch, 2)[1]


@native(UNIT_TABLE, int, int, int, int)
def locate(table: Pointer, first: int, neurons: int, count: int, rows: int) -> None:
    """List the rows in memory of neurons that are numbered from `first`, once they are there."""
    slots, tickets = integers(table.slots, table.count), words(table.tickets, table.count)
    listed, found = integers(neurons, count), integers(rows, count)
    group, awaited, queue = np.uint32(table.group), 0, queue_at(table.queue)
    for i in range(count):
        neuron = np.uint32(first + listed[i])
        unit = np.uint32(neuron // group)
        if slots[unit] < 0:
            table.lost = 1
        found[i] = max(0, slots[unit]) * group + (neuron - unit * group)
        awaited = max(awaited, tickets[unit] + 1)
    if queue.pump and load(queue.shared, SUBMITTED) < load(queue.shared, PLANNED):
        call(queue.pump, (queue, 0))
    if load(queue.shared, ARRIVED) >= awaited:
        return
    start, spins = _nanoseconds(queue, rows + 4 * count), 0
    while load(queue.shared, ARRIVED) < awaited:
        if queue.pump:
            call(queue.pump, (queue, awaited))
        spins += 1
        if spins > _SPINS and queue.nap:
            call(queue.nap, (_NAP_MICROSECONDS,))
        pause()
    fetch_add(queue.shared, WAITED, _nanoseconds(queue, rows + 4 * count) - start)
