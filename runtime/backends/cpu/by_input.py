"""A projection that skips its small inputs, in native code. Its matrix has a row for each input."""

import numpy as np

from ...jit.native import call, floats, helper, integers, native
from .elementwise import add, copy
from .linear import at, divide_up
from .pool import run_tasks
from .records import BY_INPUT, WORKSPACE, Pointer

PORTIONS = 8  # of the inputs. They are summed in order, so the thread count changes no result.


@native(int, int, WORKSPACE, BY_INPUT)
def add_inputs(portion: int, thread: int, work: Pointer, block: Pointer) -> None:
    matrix = block.matrix
    size = divide_up(matrix.rows, PORTIONS)
    centres, limits = floats(block.centres, matrix.rows), floats(block.thresholds, matrix.rows)
    listed, values = at(work.scratch, thread), at(work.scratch, thread) + 4 * size
    rows, factors = integers(listed, size), floats(values, size)
    for token in range(work.tokens):
        inputs, count = floats(at(work.inputs, token), matrix.rows), 0
        for row in range(portion * size, min((portion + 1) * size, matrix.rows)):
            rows[count], factors[count] = row, inputs[row] - centres[row]
            count += not abs(factors[count]) <= limits[row]
        slot = token * PORTIONS + portion
        integers(at(work.counts, slot), 2)[block.tally] = count
        chosen = (matrix.base, matrix.stride, matrix.blocks, listed, np.int64(count))
        call(matrix.add, chosen + (values, at(work.partial_sums, slot)))


@helper
def project_by_input(work: Pointer, block: Pointer, outputs: Pointer) -> None:
    run_tasks(work.pool, block.task, PORTIONS, (work, block))
    width = block.matrix.width
    for token in range(work.tokens):
        total = floats(at(outputs, token), width)
        copy(floats(block.matrix.bias, width), total)
        for slot in range(token * PORTIONS, (token + 1) * PORTIONS):
            add(total, floats(at(work.partial_sums, slot), width))
