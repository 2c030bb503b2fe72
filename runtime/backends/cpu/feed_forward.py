"""An FFN for decoding, in native code.

The neurons are dealt out to a fixed number of *portions*, in stripes, so that each
gets its share of the hot ones. They are summed in order: the thread count changes no result.

In a batch each token keeps its own selection, so the others change no result either. Within a
portion they take each matrix in turn, and a row that one has read is in the cache for the rest.

With experts, only the routed ones' neurons are dealt out.
"""

import math

import numpy as np

from ...jit.native import call, floats, helper, integers, native
from ...model.blocks import STRIPE
from .elementwise import DRELU, activate, activate_ups, add, multiply, rectify
from .experts import deal_routed, weigh
from .linear import (
    at,
    divide_up,
    located,
    multiply_listed_rows,
    normalize_chunk,
    pack,
    project_whole,
)
from .pool import run_tasks
from .records import FEED_FORWARD, WORKSPACE, Pointer

_FEWEST_SHARING = 3  # tokens that repay unpacking down's rows into memory
_SUMMED_COLUMNS = 256
DENSE, SPARSE, GATES_ONLY = range(3)  # how to decode


def count_portions(neurons: int, width: int) -> int:
    """Enough to keep many threads busy, but each well worth its own partial sum."""
    return min(16, 4 * math.ceil(neurons * width / 2**19))


@native(WORKSPACE, FEED_FORWARD)
def run_predictor(work: Pointer, block: Pointer) -> None:
    normalize_chunk(work, block.predictor_norm, block.gate.width)
    project_whole(work, block.features, work.inputs, work.tokens, work.features)
    for token in range(work.tokens):
        rectify(floats(at(work.features, token), block.features.rows), np.float32(0))
        pack(work, at(work.features, token), block.features.rows)
    if block.router:
        run_tasks(work.pool, work.functions.score_portion, block.portions, (work, block))
    else:
        project_whole(work, block.scores, work.features, work.tokens, work.scores)


@native(int, int, WORKSPACE, FEED_FORWARD)
def score_portion(portion: int, thread: int, work: Pointer, block: Pointer) -> None:
    """The predictor's scores for routed neurons. The others' stay as they were."""
    for token in range(work.tokens):
        slot = _slot(block, token, portion)
        neurons, values = at(work.selected, slot), at(work.factors, slot)
        count = deal_routed(work, block, block.scored_members, token, portion, neurons)
        features = at(work.features, token)
        multiply_listed_rows(
            work, thread, block.scores, neurons, count, features, np.int64(1), values, count
        )
        scores, found = floats(at(work.scores, token), block.scores.rows), floats(values, count)
        for i, neuron in enumerate(integers(neurons, count)):
            scores[neuron] = found[i]


@helper
def _slot(block: Pointer, token: int, portion: int) -> int:
    """Their row in the buffers that have one for each."""
    return token * block.portions + portion


@helper
def _counts(work: Pointer, slot: int) -> np.ndarray:
    """How many neurons are selected, kept, and given their gates by a GPU."""
    return integers(at(work.counts, slot), 3)


@helper
def _select(work: Pointer, block: Pointer, slot: int, portion: int, mask: int) -> int:
    neurons = block.gate.rows
    selected = integers(at(work.selected, slot), neurons)
    count = np.uint64(0)  # unsigned, or Numba would allow for a negative index at every store
    for stripe in range(portion * STRIPE, neurons, block.portions * STRIPE):
        scores = floats((mask or work.scores.address) + 4 * stripe, min(STRIPE, neurons - stripe))
        for i in range(len(scores)):
            selected[count] = stripe + i  # kept only if the count moves on, which saves a branch
            count += np.uint64((scores[i] > 0) | (mask == 0))
    return int(np.int64(count))


@helper
def _select_routed(work: Pointer, block: Pointer, token: int, portion: int, mask: int) -> int:
    listed = at(work.selected, _slot(block, token, portion))
    count = deal_routed(work, block, block.members, token, portion, listed)
    if not mask:
        return count
    selected, scores, remaining = integers(listed, count), floats(mask, block.gate.rows), 0
    for i in range(count):
        selected[remaining] = neuron = selected[i]
        remaining += scores[neuron] > 0
    return remaining


@helper
def _keep(work: Pointer, slot: int, count: int, thresholds: int, neurons: int) -> int:
    selected, kept = integers(at(work.selected, slot), count), integers(at(work.kept, slot), count)
    factors, limits = floats(at(work.factors, slot), count), floats(thresholds, neurons)
    remaining = 0
    for i in range(count):
        kept[remaining], factors[remaining] = selected[i], factors[i]
        remaining += thresholds == 0 or not abs(factors[i]) <= limits[selected[i]]
    return remaining


@helper
def _take_given_gates(work: Pointer, block: Pointer, token: int, slot: int, count: int) -> int:
    """A GPU has already computed the activated gates of the first neurons. They go first."""
    selected, factors = (
        integers(at(work.selected, slot), count),
        floats(at(work.factors, slot), count),
    )
    gates, taken = floats(block.given_gates + token * work.scores.stride, block.given), 0
    for i in range(count if block.given else 0):
        if selected[i] < block.given:
            selected[taken], selected[i] = selected[i], selected[taken]
            factors[taken] = gates[selected[taken]]
            taken += 1
    return taken


@helper
def _multiply_by_ups(block: Pointer, gates: np.ndarray, ups: np.ndarray) -> None:
    activate_ups(block.activation, block.activation_threshold, ups)
    multiply(gates, ups)


@helper
def _clear_small(block: Pointer, neurons: np.ndarray, factors: np.ndarray) -> None:
    limits = floats(block.contribution_thresholds, block.gate.rows)
    for i in range(len(neurons)):
        factors[i] *= np.float32(abs(factors[i]) > limits[np.uint32(neurons[i])])  # a NaN stays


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
def _run_gates(
    work: Pointer, thread: int, block: Pointer, portion: int, mask: int, thresholds: int
) -> None:
    gate, together = block.gate, 1 if mask or block.router else work.tokens
    for token in range(work.tokens):
        slot, own_mask = _slot(block, token, portion), mask and mask + token * work.scores.stride
        counts = _counts(work, slot)
        if block.router:
            counts[0] = _select_routed(work, block, token, portion, own_mask)
        else:
            counts[0] = _select(work, block, slot, portion, own_mask)
        counts[2] = _take_given_gates(work, block, np.int64(token), slot, np.int64(counts[0]))
    for token in range(work.tokens):
        slot = _slot(block, token, portion)
        counts = _counts(work, slot)
        selected, given = np.int64(counts[0]), np.int64(counts[2])
        rest, factors = at(work.selected, slot) + 4 * given, at(work.factors, slot) + 4 * given
        if token % together == 0:
            inputs, stride = at(work.inputs, token), block.portions * work.factors.stride
            multiply_listed_rows(
                work, thread, gate, rest, selected - given, inputs, together, factors, stride
            )
        activate(block.activation, block.activation_threshold, floats(factors, selected - given))
        if block.router and block.contribution_thresholds:
            listed, gates = at(work.selected, slot), at(work.factors, slot)
            weigh(work, block, token, integers(listed, selected), floats(gates, selected))
        counts[1] = _keep(work, slot, selected, thresholds, gate.rows)


@helper
def _run_ups(work: Pointer, thread: int, block: Pointer, portion: int, together: int) -> None:
    scratch, stride = at(work.scratch, thread), work.factors.stride
    for token in range(work.tokens):
        slot = _slot(block, token, portion)
        kept, ups = np.int64(_counts(work, slot)[1]), scratch + token % together * stride
        if token % together == 0:
            neurons, inputs = at(work.kept, slot), at(work.inputs, token)
            multiply_listed_rows(
                work, thread, block.up, neurons, kept, inputs, together, ups, stride
            )
        _multiply_by_ups(block, floats(at(work.factors, slot), kept), floats(ups, kept))


@native(int, int, WORKSPACE, FEED_FORWARD, int)
def run_portion(portion: int, thread: int, work: Pointer, block: Pointer, mode: int) -> None:
    down, scratch, sparse = block.down, at(work.scratch, thread), mode != DENSE
    mask, thresholds = block.mask if sparse else 0, block.thresholds if sparse else 0
    _run_gates(work, thread, block, portion, mask, thresholds)
    if mode == GATES_ONLY:
        return
    if block.up.base:
        together = 1 if mask or thresholds or block.router else work.tokens
        _run_ups(work, thread, block, portion, together)
    drops = sparse and (block.contribution_thresholds != 0 or block.activation == DRELU)
    alike = not (mask or thresholds or drops) and down.add_together != 0
    if alike and work.tokens >= _FEWEST_SHARING:
        count, step = np.int64(_counts(work, portion)[1]), block.portions
        rows = located(work, thread, down, at(work.kept, portion), count)
        given = (at(work.factors, portion), step * work.factors.stride, work.tokens)
        sums = (at(work.partial_sums, portion), step * work.partial_sums.stride)
        call(down.add_together, rows + given + sums)
        return
    for token in range(work.tokens):
        slot = _slot(block, token, portion)
        neurons, factors = at(work.kept, slot), at(work.factors, slot)
        count = np.int64(_counts(work, slot)[1])
        if block.router and not block.contribution_thresholds:  # else the gates were weighed
            weigh(work, block, token, integers(neurons, count), floats(factors, count))
        if sparse and block.contribution_thresholds:
            _clear_small(block, integers(neurons, count), floats(factors, count))
        if drops:
            neurons, factors, count = _drop_zeros(neurons, factors, count, scratch)
        rows = located(work, thread, down, neurons, count)
        call(down.add, rows + (factors, at(work.partial_sums, slot)))


@native(int, int, WORKSPACE, FEED_FORWARD)
def sum_portions(task: int, thread: int, work: Pointer, block: Pointer) -> None:
    """Some columns of every token's, added to its hidden state."""
    first = 4 * _SUMMED_COLUMNS * task
    width = min(_SUMMED_COLUMNS, block.down.width - _SUMMED_COLUMNS * task)
    for token in range(work.tokens):
        total = floats(at(work.partial_sums, _slot(block, token, np.int64(0))) + first, width)
        for portion in range(1, block.portions):
            add(total, floats(at(work.partial_sums, _slot(block, token, portion)) + first, width))
        if block.down.bias:
            add(total, floats(block.down.bias + first, width))
        add(floats(at(work.hidden, token) + first, width), total)


@native(WORKSPACE, FEED_FORWARD, int, int)
def run_decode(work: Pointer, block: Pointer, mode: int, normalized: int) -> None:
    if not normalized:  # else the predictor has just done it
        normalize_chunk(work, block.norm, block.gate.width)
    run_tasks(work.pool, work.functions.run_portion, block.portions, (work, block, mode))
    if mode != GATES_ONLY:
        tasks = divide_up(block.down.width, _SUMMED_COLUMNS)
        run_tasks(work.pool, work.functions.sum_portions, tasks, (work, block))
