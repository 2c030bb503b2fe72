"""Native code that every block shares: norms, dense projections and the head."""

import numpy as np

from ...jit.native import call, floats, helper, integers, native
from ...model.formats import BLOCK, GROUP
from .elementwise import add, clear, copy, multiply, standardize
from .pool import run_tasks
from .records import BUFFER, HEAD, MATRIX, NORM, WORKSPACE, Pointer

PROMPT_ROWS = 64  # rows in one task of a prompt: they stay in the cache while the tokens pass
_TASKS_PER_THREAD, _TASK_BYTES = 16, 2**17


@helper
def at(buffer: Pointer, row: int) -> int:
    return buffer.address + row * buffer.stride


@helper
def divide_up(count: int, size: int) -> int:
    return (count + size - 1) // size


@helper
def pack(work: Pointer, address: int, width: int) -> None:
    """Make `width` floats an input that any matrix can multiply."""
    clear(floats(address + 4 * width, -width % GROUP))
    call(work.functions.pack_input, (address, divide_up(width, BLOCK)))


@helper
def apply_norm(norm: Pointer, source: np.ndarray, target: np.ndarray) -> None:
    """`source` may be `target`."""
    if not norm.gain:
        copy(source, target)
        return
    standardize(source, target, norm.centred, norm.epsilon)
    multiply(target, floats(norm.gain, len(target)))
    if norm.bias:
        add(target, floats(norm.bias, len(target)))


@helper
def _prepare(work: Pointer, norm: Pointer, source: int, width: int, row: int) -> None:
    apply_norm(norm, floats(source, width), floats(at(work.inputs, row), width))
    pack(work, at(work.inputs, row), width)


@native(int, int, WORKSPACE, NORM, BUFFER, int)
def prepare_input(
    token: int, thread: int, work: Pointer, norm: Pointer, source: Pointer, width: int
) -> None:
    _prepare(work, norm, at(source, token), width, token)


@helper
def prepare_inputs(work: Pointer, norm: Pointer, source: Pointer, width: int) -> None:
    """Each token's row, normalised, into `inputs`."""
    run_tasks(work.pool, work.functions.prepare_input, work.tokens, (work, norm, source, width))


@helper
def normalize_chunk(work: Pointer, norm: Pointer, width: int) -> None:
    prepare_inputs(work, norm, work.hidden, width)


@helper
def located(
    work: Pointer, thread: int, matrix: Pointer, neurons: int, count: int
) -> tuple[int, int, int, int, int]:
    """A kernel's first arguments for the listed neurons. Waits for any that are being read."""
    if matrix.locate:
        rows = at(work.located, thread)
        call(matrix.locate, (matrix.places, matrix.first_place, neurons, count, rows))
        neurons = rows
    return matrix.base, matrix.stride, matrix.blocks, neurons, count


@helper
def multiply_listed_rows(
    work: Pointer,
    thread: int,
    matrix: Pointer,
    neurons: int,
    count: int,
    inputs: int,
    tokens: int,
    outputs: int,
    stride: int,
) -> None:
    """Several tokens' `inputs` are as far apart as the rows of `work.inputs`."""
    rows = located(work, thread, matrix, neurons, count)
    call(matrix.dot, rows + (inputs, work.inputs.stride, tokens, outputs, stride))
    for token in range(tokens if matrix.bias else 0):
        values, bias = floats(outputs + token * stride, count), floats(matrix.bias, matrix.rows)
        for i, neuron in enumerate(integers(neurons, count)):
            values[i] += bias[neuron]


@helper
def multiply_rows(
    work: Pointer,
    matrix: Pointer,
    first: int,
    count: int,
    inputs: Pointer,
    tokens: int,
    outputs: int,
    output_stride: int,
) -> None:
    """A run of rows, with their biases."""
    rows = (
        matrix.base + first * matrix.stride,
        matrix.stride,
        matrix.blocks,
        work.every_row,
        count,
    )
    call(matrix.dot, rows + (inputs.address, inputs.stride, tokens, outputs, output_stride))
    if matrix.bias:
        for token in range(tokens):
            bias = floats(matrix.bias + 4 * first, count)
            add(floats(outputs + token * output_stride, count), bias)


@native(int, int, WORKSPACE, MATRIX, int, int, int, BUFFER, int, BUFFER, int)
def project_rows(
    task: int,
    thread: int,
    work: Pointer,
    matrix: Pointer,
    start: int,
    stop: int,
    step: int,
    inputs: Pointer,
    tokens: int,
    outputs: Pointer,
    adds: int,
) -> None:
    first = start + task * step
    count, target = min(step, stop - first), outputs.address + 4 * first
    if tokens == 1 and not adds:
        multiply_rows(work, matrix, first, count, inputs, tokens, target, outputs.stride)
        return
    # Tiles store a few floats at a time, and threads would fight over the outputs' cache lines.
    own, stride = at(work.scratch, thread), 4 * step
    multiply_rows(work, matrix, first, count, inputs, tokens, own, stride)
    for token in range(tokens):
        products, row = floats(own + token * stride, count), target + token * outputs.stride
        if adds:
            add(floats(row, count), products)
        else:
            copy(products, floats(row, count))


@helper
def project(
    work: Pointer,
    matrix: Pointer,
    start: int,
    stop: int,
    inputs: Pointer,
    tokens: int,
    outputs: Pointer,
    adds: int,
) -> None:
    """outputs[t, start:stop] = those rows of the matrix times inputs[t], or += if it `adds`."""
    step = PROMPT_ROWS
    if tokens == 1:
        # Small tasks end together; but each starts without its first rows prefetched.
        most = _TASKS_PER_THREAD * work.threads
        rounds = min(most, divide_up((stop - start) * matrix.stride, _TASK_BYTES))
        step = 16 * divide_up(stop - start, 16 * work.threads * divide_up(rounds, work.threads))
    arguments = (work, matrix, start, stop, step, inputs, tokens, outputs, adds)
    run_tasks(work.pool, work.functions.project_rows, divide_up(stop - start, step), arguments)


@helper
def project_whole(
    work: Pointer, matrix: Pointer, inputs: Pointer, tokens: int, outputs: Pointer
) -> None:
    project(work, matrix, np.int64(0), matrix.rows, inputs, tokens, outputs, np.int64(0))


@native(WORKSPACE, HEAD)
def run_head(work: Pointer, head: Pointer) -> None:
    """For each decoded token, or for a prefill's last."""
    count = work.tokens if work.decoding else 1
    for row in range(count):
        _prepare(work, head.norm, at(work.hidden, work.tokens - count + row), work.width, row)
    project_whole(work, head.matrix, work.inputs, count, work.logits)


@native(int, int, WORKSPACE, MATRIX, int, int, int)
def multiply_listed(
    task: int, thread: int, work: Pointer, matrix: Pointer, rows: int, count: int, outputs: int
) -> None:
    first = task * PROMPT_ROWS
    own = (matrix.base, matrix.stride, matrix.blocks, rows + 4 * first)
    inputs = (min(PROMPT_ROWS, count - first), work.inputs.address, 0, 1)
    call(matrix.dot, own + inputs + (outputs + 4 * first, 0))


@native(WORKSPACE, HEAD, int, int, int, int, int)
def run_listed_head(
    work: Pointer, head: Pointer, task: int, token: int, rows: int, count: int, outputs: int
) -> None:
    _prepare(work, head.norm, at(work.hidden, token), work.width, np.int64(0))
    arguments = (work, head.matrix, rows, count, outputs)
    run_tasks(work.pool, task, divide_up(count, PROMPT_ROWS), arguments)
