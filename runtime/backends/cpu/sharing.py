"""Adding multiples of the same rows for several decoded tokens, with each row unpacked once."""

from collections.abc import Callable

from ...jit.simd import Value
from ...jit.target import LANES
from ...model.batch import BATCH
from ...model.formats import GROUP
from .groups import QuantizedGroup, centred_pairs, paired_multipliers
from .products import FLOATS, VECTOR_BYTES, WORDS, add_short_products, in_order


def add_groups_to_each(
    groups: list[QuantizedGroup],
    factors: Callable[[Value], list[Value]],
    output: Callable[[Value], Value],
    tokens: Value,
) -> None:
    """Exactly what `add_groups` gives each token, since the sums are the same integers."""
    code, pairs, places = tokens.code, len(groups) // 2, GROUP // LANES
    levels = code.allocate(WORDS, places * pairs)
    for pair, (first, second) in enumerate(zip(groups[::2], groups[1::2], strict=True)):
        for place, both in enumerate(centred_pairs(first, second)):
            code.store(levels + (place * pairs + pair) * VECTOR_BYTES, both)
    multipliers, scales = code.allocate(WORDS, BATCH * (pairs + 1)), [g.scales for g in groups]

    def own(token: Value, index: int) -> Value:
        return multipliers + (token * (pairs + 1) + index) * VECTOR_BYTES

    with code.loop(0, tokens) as token:  # apart from the rest, since each is one long chain
        step, rounded = paired_multipliers(scales, factors(token))
        for index, value in enumerate([*rounded, step]):
            code.store(own(token, index), value)
    with code.loop(0, tokens) as token:
        rounded = [code.load(own(token, pair), WORDS) for pair in range(pairs)]
        step, floats, start = code.load(own(token, pairs), FLOATS), output(token), in_order(levels)
        for place in range(places):
            total = code.constant(WORDS, 0)
            for pair, multiplier in enumerate(rounded):
                both = code.load(start + (place * pairs + pair) * VECTOR_BYTES, WORDS)
                total = add_short_products(total, multiplier, both)
            address = floats + place * VECTOR_BYTES
            code.store(address, total.to_float().times_plus(step, code.load(address, FLOATS)))
