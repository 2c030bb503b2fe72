"""An FFN for a prompt, in native code: every routed neuron, in tiles of tokens.

Each token *visits* its experts, and a plain FFN counts as one expert that all visit. The visits are
listed by expert. First all their activations are computed, and then each group of columns adds up
its experts in order. So there are two parallel steps, however many experts there are.
"""

import math

import numpy as np

from ...jit.native import call, floats, helper, integers, native
from ...model.formats import GROUP
from .elementwise import activate, activate_ups, add, add_multiple, copy, multiply
from .experts import members_of, routing_of
from .linear import PROMPT_ROWS, at, divide_up, located, multiply_listed_rows, normalize_chunk
from .pool import run_tasks
from .records import FEED_FORWARD, WORKSPACE, Pointer

_EXPERT_ROWS = 4 * PROMPT_ROWS  # in one task, to repay gathering the expert's tokens
_FEWEST_TOKENS = 24  # in one task, to repay unpacking down's rows


@helper
def _experts(block: Pointer) -> int:
    return block.experts if block.router else 1


@helper
def _neurons(work: Pointer, block: Pointer, expert: int) -> tuple[int, int]:
    """The address of their list, and its length."""
    if not block.router:
        return work.every_row, block.gate.rows
    neurons, count = members_of(block.members, expert)
    return neurons, int(np.int64(count))


@helper
def _visits(work: Pointer, expert: int) -> tuple[int, np.ndarray]:
    """The first one's row in `activations`, and each one's token."""
    bounds = integers(work.first_visits.address + 4 * expert, 2)
    return int(np.int64(bounds[0])), integers(
        work.visitors.address + 4 * bounds[0], bounds[1] - bounds[0]
    )


@helper
def _list_visits(work: Pointer, block: Pointer) -> None:
    starts, count = integers(work.first_visits.address, _experts(block) + 1), 0
    visitors = integers(work.visitors.address, work.visitors.stride // 4)
    for expert in range(_experts(block)):
        starts[expert] = count
        for token in range(work.tokens if _neurons(work, block, expert)[1] else 0):
            if not block.router or routing_of(work, block, token)[expert] > 0:
                visitors[count] = token
                count += 1
    starts[-1] = count


@helper
def _gather(work: Pointer, block: Pointer, tokens: np.ndarray, target: int) -> None:
    """Their inputs. Quantised matrices read only the eight-bit form that follows the floats."""
    first, size = block.first_input_read, block.input_words - block.first_input_read
    for row, token in enumerate(tokens):
        source, own = at(work.inputs, token), target + row * work.inputs.stride
        copy(integers(source + 4 * first, size), integers(own + 4 * first, size))


@native(int, int, WORKSPACE, FEED_FORWARD, int, int)
def activate_neurons(
    task: int, thread: int, work: Pointer, block: Pointer, each: int, step: int
) -> None:
    """`each` expert has so many tasks, of `step` neurons."""
    expert, start = task // each, task % each * step
    neurons, total = _neurons(work, block, expert)
    first_visit, visitors = _visits(work, expert)
    tokens, inputs = len(visitors), work.inputs.address
    if not tokens or start >= total:
        return
    if tokens < work.tokens:
        inputs = at(work.gathered, thread)
        _gather(work, block, visitors, inputs)

    # Worked on in the thread's own memory: in `activations`, threads would fight over cache lines.
    gates, stride = at(work.scratch, thread), int(np.int64(4 * PROMPT_ROWS))
    ups = gates + tokens * stride
    for first in range(start, min(start + step, total), PROMPT_ROWS):
        own, count = neurons + 4 * first, min(PROMPT_ROWS, total - first)
        multiply_listed_rows(work, thread, block.gate, own, count, inputs, tokens, gates, stride)
        if block.up.base:
            multiply_listed_rows(work, thread, block.up, own, count, inputs, tokens, ups, stride)
        for token in range(tokens):
            values, factors = (
                floats(gates + token * stride, count),
                floats(ups + token * stride, count),
            )
            activate(block.activation, block.activation_threshold, values)
            if block.up.base:
                activate_ups(block.activation, block.activation_threshold, factors)
                multiply(values, factors)
            copy(values, floats(at(work.activations, first_visit + token) + 4 * first, count))


@native(int, int, WORKSPACE, FEED_FORWARD, int)
def combine_columns(task: int, thread: int, work: Pointer, block: Pointer, step: int) -> None:
    """One group of columns for `step` tokens, added to their hidden states."""
    down, groups = block.down, divide_up(block.down.width, GROUP)
    group, first_token, sums = task % groups, task // groups * step, at(work.sums, thread)
    column, width = 4 * GROUP * group, min(GROUP, down.width - group * GROUP)
    for expert in range(_experts(block)):
        first_visit, visitors = _visits(work, expert)
        skipped = count = 0
        for token in visitors:
            skipped += token < first_token
            count += first_token <= token < first_token + step
        if count:
            neurons, total = _neurons(work, block, expert)
            rows = located(work, thread, down, neurons, total) + (group,)
            factors = (at(work.activations, first_visit + skipped), work.activations.stride, count)
            call(
                down.combine, rows + factors + (sums - column, 4 * GROUP, at(work.scratch, thread))
            )
        for row, token in enumerate(visitors[skipped : skipped + count]):
            weight = routing_of(work, block, token)[expert] if block.router else np.float32(1)
            hidden = floats(at(work.hidden, token) + column, width)
            add_multiple(hidden, floats(sums + 4 * GROUP * row, width), weight)
    for token in range(first_token, min(first_token + step, work.tokens) if down.bias else 0):
        add(floats(at(work.hidden, token) + column, width), floats(down.bias + column, width))


@native(WORKSPACE, FEED_FORWARD, int)
def run_prefill(work: Pointer, block: Pointer, normalized: int) -> None:
    if not normalized:
        normalize_chunk(work, block.norm, block.gate.width)
    _list_visits(work, block)
    step = _EXPERT_ROWS if block.router else PROMPT_ROWS
    each, functions = divide_up(block.expert_width, step), work.functions
    run_tasks(
        work.pool, functions.activate_neurons, _experts(block) * each, (work, block, each, step)
    )
    # Split the tokens too, just enough that the column groups divide evenly among the threads.
    groups = divide_up(block.down.width, GROUP)
    step = divide_up(work.tokens, work.threads // math.gcd(groups, work.threads))
    step = max(_FEWEST_TOKENS, step)
    tasks = groups * divide_up(work.tokens, step)
    run_tasks(work.pool, functions.combine_columns, tasks, (work, block, step))
