"""The FFN block, in native code.

For a step the neurons are dealt out to a fixed number of *parts*, in stripes, so that each part
gets its share of the hot ones. Parts are summed in order: the thread count changes no result.

In a batch each sequence keeps its own selection, so the others change no result either. Within a
part they take each matrix in turn, and a row that one has read is in the cache for the rest.
"""

import math

import numpy as np

from ..formats import GROUP
from .elementwise import DRELU, activate, add, multiply, rectify
from .linear import PROMPT_ROWS, at, divide_up, multiply_rows, normalize_chunk, pack, project_whole
from .native import call, floats, helper, integers, native
from .pool import run_tasks
from .records import FEED_FORWARD, WORKSPACE, Record

STRIPE = 32


def count_parts(neurons: int, width: int) -> int:
    """Enough to keep many threads busy, but each well worth its own partial sum."""
    return min(16, 4 * math.ceil(neurons * width / 2**19))


@native(WORKSPACE, FEED_FORWARD)
def run_predictor(work: Record, block: Record) -> None:
    normalize_chunk(work, block.norm)
    project_whole(work, block.features, work.inputs, work.tokens, work.features)
    for token in range(work.tokens):
        rectify(floats(at(work.features, token), block.features.rows), np.float32(0))
        pack(work, at(work.features, token), block.features.rows)
    project_whole(work, block.scores, work.features, work.tokens, work.scores)


@helper
def _slot(work: Record, token: int, part: int) -> int:
    """Their row in the buffers that have one for each."""
    return token * work.parts + part


@helper
def _counts(work: Record, slot: int) -> np.ndarray:
    """How many neurons are selected, kept, and given their gates by a GPU."""
    return integers(at(work.counts, slot), 3)


@helper
def _multiply_neurons(
    work: Record,
    matrix: Record,
    neurons: int,
    count: int,
    first: int,
    tokens: int,
    outputs: int,
    stride: int,
) -> None:
    rows = (matrix.base, matrix.stride, matrix.blocks, neurons, count)
    call(matrix.dot, rows + (at(work.inputs, first), work.inputs.stride, tokens, outputs, stride))
    for token in range(tokens if matrix.bias else 0):
        values, bias = floats(outputs + token * stride, count), floats(matrix.bias, matrix.rows)
        for i, neuron in enumerate(integers(neurons, count)):
            values[i] += bias[neuron]


@helper
def _select(work: Record, slot: int, part: int, neurons: int, mask: int) -> int:
    selected = integers(at(work.selected, slot), neurons)
    count = np.uint64(0)  # unsigned, or Numba would allow for a negative index at every store
    for stripe in range(part * STRIPE, neurons, work.parts * STRIPE):
        scores = floats((mask or work.scores.address) + 4 * stripe, min(STRIPE, neurons - stripe))
        for i in range(len(scores)):
            selected[count] = stripe + i  # kept only if the count moves on, which saves a branch
            count += np.uint64((scores[i] > 0) | (mask == 0))
    return int(np.int64(count))


@helper
def _keep(work: Record, slot: int, count: int, thresholds: int, neurons: int) -> int:
    selected, kept = integers(at(work.selected, slot), count), integers(at(work.kept, slot), count)
    factors, limits = floats(at(work.factors, slot), count), floats(thresholds, neurons)
    remaining = 0
    for i in range(count):
        kept[remaining], factors[remaining] = selected[i], factors[i]
        remaining += thresholds == 0 or not abs(factors[i]) <= limits[selected[i]]
    return remaining


@helper
def _take_given_gates(work: Record, block: Record, slot: int, count: int) -> int:
    """A GPU has already computed the activated gates of the first neurons."""
    selected, factors = (
        integers(at(work.selected, slot), count),
        floats(at(work.factors, slot), count),
    )
    gates, taken = floats(block.given_gates, block.given), 0
    while taken < count and selected[taken] < block.given:
        factors[taken] = gates[selected[taken]]
        taken += 1
    return taken


@helper
def _multiply_by_ups(work: Record, gates: np.ndarray, ups: np.ndarray) -> None:
    if work.activation == DRELU:
        rectify(ups, np.float32(0))
    multiply(gates, ups)


@helper
def _drop_zeros(neurons: int, factors: int, count: int, scratch: int) -> tuple[int, int, int]:
    """The same three arguments, in `scratch`, without the neurons whose factor is zero."""
    old_neurons, old_factors = integers(neurons, count), floats(factors, count)
    new_neurons, new_factors = integers(scratch, count), floats(scratch + 4 * count, count)
    remaining = 0
    for i in range(count):
        new_neurons[remaining], new_factors[remaining] = old_neurons[i], old_factors[i]
        remaining += old_factors[i] != 0
    return scratch, scratch + 4 * count, remaining


@helper
def _run_gates(work: Record, block: Record, part: int, mask: int, thresholds: int) -> None:
    gate, together = block.gate, 1 if mask else work.tokens
    for token in range(work.tokens):
        slot, own_mask = _slot(work, token, part), mask and mask + token * work.scores.stride
        counts = _counts(work, slot)
        counts[0] = _select(work, slot, part, gate.rows, own_mask)
        counts[2] = _take_given_gates(work, block, slot, np.int64(counts[0]))
    for token in range(work.tokens):
        slot = _slot(work, token, part)
        counts = _counts(work, slot)
        selected, given = np.int64(counts[0]), np.int64(counts[2])
        rest, factors = at(work.selected, slot) + 4 * given, at(work.factors, slot) + 4 * given
        if token % together == 0:
            stride = work.parts * work.factors.stride
            _multiply_neurons(work, gate, rest, selected - given, token, together, factors, stride)
        activate(work.activation, work.activation_threshold, floats(factors, selected - given))
        counts[1] = _keep(work, slot, selected, thresholds, gate.rows)


@helper
def _run_ups(work: Record, block: Record, part: int, together: int, scratch: int) -> None:
    stride = work.factors.stride
    for token in range(work.tokens):
        slot = _slot(work, token, part)
        kept, ups = np.int64(_counts(work, slot)[1]), scratch + token % together * stride
        if token % together == 0:
            _multiply_neurons(
                work, block.up, at(work.kept, slot), kept, token, together, ups, stride
            )
        _multiply_by_ups(work, floats(at(work.factors, slot), kept), floats(ups, kept))


@native(int, int, WORKSPACE, FEED_FORWARD, int)
def run_part(part: int, thread: int, work: Record, block: Record, sparse: int) -> None:
    down, scratch = block.down, at(work.scratch, thread)
    mask, thresholds = block.mask if sparse else 0, block.thresholds if sparse else 0
    _run_gates(work, block, part, mask, thresholds)
    if block.up.base:
        _run_ups(work, block, part, 1 if mask or thresholds else work.tokens, scratch)
    for token in range(work.tokens):
        slot = _slot(work, token, part)
        neurons, factors = at(work.kept, slot), at(work.factors, slot)
        count = np.int64(_counts(work, slot)[1])
        if sparse and work.activation == DRELU:
            neurons, factors, count = _drop_zeros(neurons, factors, count, scratch)
        rows = (down.base, down.stride, down.blocks, neurons, count)
        call(down.add, rows + (factors, at(work.partial_sums, slot)))


@native(WORKSPACE, FEED_FORWARD, int, int)
def run_step(work: Record, block: Record, sparse: int, normalized: int) -> None:
    if not normalized:  # else the predictor has just done it
        normalize_chunk(work, block.norm)
    run_tasks(work.pool, work.functions.run_part, work.parts, (work, block, sparse))
    for token in range(work.tokens):
        total = floats(at(work.partial_sums, token * work.parts), work.width)
        for part in range(1, work.parts):
            add(total, floats(at(work.partial_sums, _slot(work, token, part)), work.width))
        _add_output(work, block, token, total)


@helper
def _add_output(work: Record, block: Record, token: int, output: np.ndarray) -> None:
    if block.down.bias:
        add(output, floats(block.down.bias, work.width))
    add(floats(at(work.hidden, token), work.width), output)


@native(int, int, WORKSPACE, FEED_FORWARD)
def activate_neurons(task: int, thread: int, work: Record, block: Record) -> None:
    first, tokens = task * PROMPT_ROWS, work.tokens
    count = min(PROMPT_ROWS, block.gate.rows - first)
    gates, gate_stride = work.activations.address + 4 * first, work.activations.stride
    ups, up_stride = at(work.scratch, thread), np.int64(4 * PROMPT_ROWS)
    multiply_rows(work, block.gate, first, count, work.inputs, tokens, gates, gate_stride)
    if block.up.base:
        multiply_rows(work, block.up, first, count, work.inputs, tokens, ups, up_stride)
    for token in range(tokens):
        values = floats(gates + token * gate_stride, count)
        activate(work.activation, work.activation_threshold, values)
        if block.up.base:
            _multiply_by_ups(work, values, floats(ups + token * up_stride, count))


@native(int, int, WORKSPACE, FEED_FORWARD, int)
def combine_columns(task: int, thread: int, work: Record, block: Record, step: int) -> None:
    down, groups = block.down, divide_up(work.width, GROUP)
    first = task // groups * step
    rows = (down.base, down.stride, down.blocks, down.rows, task % groups)
    factors = (at(work.activations, first), work.activations.stride, min(step, work.tokens - first))
    outputs = (at(work.outputs, first), work.outputs.stride, at(work.scratch, thread))
    call(down.combine, rows + factors + outputs)


@native(WORKSPACE, FEED_FORWARD)
def run_prompt(work: Record, block: Record) -> None:
    normalize_chunk(work, block.norm)
    tasks = divide_up(block.gate.rows, PROMPT_ROWS)
    run_tasks(work.pool, work.functions.activate_neurons, tasks, (work, block))
    # Split the tokens too, just enough that the column groups divide evenly among the threads.
    groups = divide_up(work.width, GROUP)
    step = max(24, divide_up(work.tokens, work.threads // math.gcd(groups, work.threads)))
    tasks = groups * divide_up(work.tokens, step)
    run_tasks(work.pool, work.functions.combine_columns, tasks, (work, block, step))
    for token in range(work.tokens):
        _add_output(work, block, token, floats(at(work.outputs, token), work.width))
