"""A mixture of experts, in native code: routing, and finding the routed experts' neurons."""

import numpy as np

from ...jit.native import floats, helper, integers, native
from .elementwise import NO_SINK, add, add_multiple, clear, copy, dot, scale, sigmoid, softmax
from .linear import at, divide_up, normalize_chunk
from .pool import run_tasks
from .records import FEED_FORWARD, WORKSPACE, Pointer

WEIGHTINGS = ("softmax", "normalized-softmax", "normalized-sigmoid")
_SOFTMAX, _NORMALIZED_SOFTMAX, _NORMALIZED_SIGMOID = range(len(WEIGHTINGS))
STRIPE = 128  # longer than a plain FFN's, since stripes lie far apart and each is a jump


@helper
def routing_of(work: Pointer, block: Pointer, token: int) -> np.ndarray:
    """Each expert's weight. At most the spec's `routed` are positive: the buffers hold no more."""
    return floats(at(work.routing, token), block.experts)


@helper
def members_of(members: Pointer, expert: int) -> tuple[int, int]:
    """The address of the list of an expert's neurons, and its length."""
    bounds = integers(members.starts + 4 * expert, 2)
    return members.neurons + 4 * bounds[0], bounds[1] - bounds[0]


@helper
def _experts_per_task(work: Pointer) -> int:
    return 8 if work.threads <= 4 else 2


@native(int, int, WORKSPACE, FEED_FORWARD)
def score_experts(task: int, thread: int, work: Pointer, block: Pointer) -> None:
    step, inputs = _experts_per_task(work), work.hidden if block.early_router else work.inputs
    for token in range(work.tokens):
        logits = floats(at(work.router_logits, token), block.scored + block.shared_gate)
        for expert in range(task * step, min((task + 1) * step, len(logits))):
            row = floats(block.router + 4 * expert * work.width, work.width)
            logits[expert] = dot(row, floats(at(inputs, token), work.width))


@helper
def _choose(block: Pointer, logits: np.ndarray, merits: np.ndarray, weights: np.ndarray) -> None:
    """`merits` is scratch."""
    copy(logits, merits)
    if block.weighting == _NORMALIZED_SIGMOID:
        sigmoid(logits)
    else:
        softmax(logits, NO_SINK)
    if block.choice_bias:
        copy(logits, merits)
        add(merits, floats(block.choice_bias, block.scored))
    clear(weights)
    for _ in range(block.chosen):
        best = -1
        for expert in range(block.scored):
            if weights[expert] == 0 and (best < 0 or merits[expert] > merits[best]):
                best = expert
        weights[best] = 1
    total = np.float32(0)
    for expert in range(block.scored):
        weights[expert] *= logits[expert]
        total += weights[expert]
    scale(weights, block.routing_scale / (np.float32(1) if block.weighting == _SOFTMAX else total))


@native(int, int, WORKSPACE, FEED_FORWARD, int)
def route_token(token: int, thread: int, work: Pointer, block: Pointer, sparse: int) -> None:
    scored, weights = block.scored, routing_of(work, block, token)
    logits = floats(at(work.router_logits, token), scored + block.shared_gate)
    if block.router_bias:
        add(logits, floats(block.router_bias, len(logits)))
    _choose(block, logits[:scored], floats(at(work.scratch, thread), scored), weights)
    sigmoid(logits[scored:])
    weights[scored:] = logits[scored] if block.shared_gate else np.float32(1)
    if sparse and block.routing_thresholds:
        for expert, limit in enumerate(floats(block.routing_thresholds, block.experts)):
            weights[expert] = 0 if weights[expert] <= limit else weights[expert]


@native(WORKSPACE, FEED_FORWARD, int)
def run_router(work: Pointer, block: Pointer, sparse: int) -> None:
    if not block.early_router:
        normalize_chunk(work, block.norm, work.width)
    tasks = divide_up(block.scored + block.shared_gate, _experts_per_task(work))
    run_tasks(work.pool, work.functions.score_experts, tasks, (work, block))
    run_tasks(work.pool, work.functions.route_token, work.tokens, (work, block, sparse))


@native(WORKSPACE, FEED_FORWARD)
def add_biases(work: Pointer, block: Pointer) -> None:
    width = block.down.width
    for token in range(work.tokens):
        for expert, weight in enumerate(routing_of(work, block, token)):
            if weight > 0:
                bias = floats(block.expert_biases + 4 * expert * width, width)
                add_multiple(floats(at(work.hidden, token), width), bias, weight)


@helper
def deal_routed(
    work: Pointer, block: Pointer, members: Pointer, token: int, portion: int, target: int
) -> int:
    """List at `target` a portion's stripes of each of a token's experts, and count them.

    A neuron's portion does not depend on the routing, so a batch shares the rows that it can.
    """
    count = 0
    for expert, weight in enumerate(routing_of(work, block, token)):
        if weight > 0:
            neurons, total = members_of(members, expert)
            # In turns, or one portion would get all the hottest stripes.
            turn = (portion + expert) % block.portions
            for first in range(turn * STRIPE, total, block.portions * STRIPE):
                size = min(STRIPE, total - first)
                copy(integers(neurons + 4 * first, size), integers(target + 4 * count, size))
                count += size
    return count


@helper
def weigh(
    work: Pointer, block: Pointer, token: int, neurons: np.ndarray, factors: np.ndarray
) -> None:
    weights, expert_of = routing_of(work, block, token), integers(block.expert_of, block.gate.rows)
    for i in range(len(neurons)):
        factors[i] *= weights[np.uint32(expert_of[np.uint32(neurons[i])])]
