"""The FFN block, in native code.

For one token the neurons are dealt out to a fixed number of *parts*, in stripes, so that each part
gets its share of the hot ones. Parts are summed in order: the thread count changes no result.
"""

import math

import numpy as np

from ..formats import GROUP
from .elementwise import DRELU, activate, add, multiply, rectify
from .linear import PROMPT_ROWS, at, divide_up, multiply_rows, normalize_chunk, pack, project_token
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
    project_token(work, block.features, work.inputs, work.features)
    features = floats(work.features.address, block.features.rows)
    for i in range(len(features)):
        features[i] = max(features[i], np.float32(0))
    pack(work, work.features.address, len(features))
    project_token(work, block.scores, work.features, work.scores)


@helper
def _multiply_neurons(work: Record, matrix: Record, neurons: int, count: int, output: int) -> None:
    rows = (matrix.base, matrix.stride, matrix.blocks, neurons, count)
    call(matrix.dot, rows + (work.inputs.address, 0, 1, output, 0))
    if matrix.bias:
        values, bias = floats(output, count), floats(matrix.bias, matrix.rows)
        for i, neuron in enumerate(integers(neurons, count)):
            values[i] += bias[neuron]


@helper
def _select(work: Record, part: int, neurons: int, mask: int) -> int:
    selected = integers(at(work.selected, part), neurons)
    count = np.uint64(0)  # unsigned, or Numba would allow for a negative index at every store
    for stripe in range(part * STRIPE, neurons, work.parts * STRIPE):
        scores = floats((mask or work.scores.address) + 4 * stripe, min(STRIPE, neurons - stripe))
        for i in range(len(scores)):
            selected[count] = stripe + i  # kept only if the count moves on, which saves a branch
            count += np.uint64((scores[i] > 0) | (mask == 0))
    return int(np.int64(count))


@helper
def _keep(work: Record, part: int, count: int, thresholds: int, neurons: int) -> int:
    selected, kept = integers(at(work.selected, part), count), integers(at(work.kept, part), count)
    factors, limits = floats(at(work.factors, part), count), floats(thresholds, neurons)
    remaining = 0
    for i in range(count):
        kept[remaining], factors[remaining] = selected[i], factors[i]
        remaining += thresholds == 0 or not abs(factors[i]) <= limits[selected[i]]
    return remaining


@helper
def _take_given_gates(work: Record, block: Record, part: int, count: int) -> int:
    """A GPU has already computed the activated gates of the first neurons."""
    selected, factors = (
        integers(at(work.selected, part), count),
        floats(at(work.factors, part), count),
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


@native(int, int, WORKSPACE, FEED_FORWARD, int)
def run_part(part: int, thread: int, work: Record, block: Record, sparse: int) -> None:
    gate, down, factors = block.gate, block.down, at(work.factors, part)
    selected = _select(work, part, gate.rows, block.mask if sparse else 0)
    given = _take_given_gates(work, block, part, selected)
    rest, rest_factors = at(work.selected, part) + 4 * given, factors + 4 * given
    _multiply_neurons(work, gate, rest, selected - given, rest_factors)
    activate(work.activation, work.activation_threshold, floats(rest_factors, selected - given))
    kept = _keep(work, part, selected, block.thresholds if sparse else 0, gate.rows)
    if block.up.base:
        _multiply_neurons(work, block.up, at(work.kept, part), kept, at(work.scratch, thread))
        _multiply_by_ups(work, floats(factors, kept), floats(at(work.scratch, thread), kept))
    neurons, count = at(work.kept, part), kept
    if sparse and work.activation == DRELU:
        neurons, factors, count = _drop_zeros(neurons, factors, count, at(work.scratch, thread))
    rows = (down.base, down.stride, down.blocks, neurons, count)
    call(down.add, rows + (factors, at(work.partial_sums, part)))
    counts = integers(at(work.counts, part), 2)
    counts[0], counts[1] = selected, kept


@native(WORKSPACE, FEED_FORWARD, int, int)
def run_token(work: Record, block: Record, sparse: int, normalized: int) -> None:
    if not normalized:  # else the predictor has just done it
        normalize_chunk(work, block.norm)
    run_tasks(work.pool, work.functions.run_part, work.parts, (work, block, sparse))
    total = floats(work.partial_sums.address, work.width)
    for part in range(1, work.parts):
        add(total, floats(at(work.partial_sums, part), work.width))
    _add_output(work, block, np.int64(0), total)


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
