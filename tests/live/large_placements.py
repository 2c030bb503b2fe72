"""The solver on synthetic shapes, for docs/measurements.md.

It prints its estimates for the 7B on two cards, and how long it takes to place a 70B.
"""

import time

import numpy as np
from hotcold.pipeline.bench.random_weights import SELECTED_SHARE
from hotcold.pipeline.bench.synthetic import SHAPES
from hotcold.pipeline.estimates import selection_frequencies
from hotcold.pipeline.sources.families import describe
from hotcold.runtime.model.selector import Selector
from hotcold.runtime.placement.budget import Budget, place
from hotcold.runtime.placement.layout import Layout
from hotcold.solver.cost import total_cost

SEVENTY_B = SHAPES["7b"] | {
    "hidden_size": 8192,
    "intermediate_size": 28_672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}


def layout_of(config, varied=False):
    """With the frequencies of `bench --synthetic`, or with half to one and a half times those."""
    spec = describe(config).spec
    count = len(spec.ffns)
    scales = np.random.default_rng(0).uniform(0.5, 1.5, count) if varied else np.ones(count)
    selected = [selection_frequencies(spec.ffns[0].neurons, SELECTED_SHARE * s) for s in scales]
    selectors = [Selector(kind="predicted", width=spec.hidden // 4)] * count
    return Layout(spec, selectors, selected, [each / 2 for each in selected])


if __name__ == "__main__":
    layout = layout_of(SHAPES["7b"])
    for card in "rtx2080ti", "rtx4090":
        for objective in "time", "powerinfer":
            budget = Budget.parse(hardware=card, context=512)
            placement = place(layout, "f16", budget, objective)
            seconds = total_cost(layout.problem_of(placement), placement.choices).seconds
            print(f"7B, {card}, {objective}: an estimated {1 / seconds:.1f} tokens/s")
    for varied in False, True:
        layout = layout_of(SEVENTY_B, varied)
        for gib in 2, 4, 8, 12, 16, 24, 30, 36:
            start = time.perf_counter()
            placement = place(layout, "q4_0", Budget.parse(gib, hardware="rtx4090", context=512))
            seconds = time.perf_counter() - start
            print(f"70B, {varied=}, {gib} GiB: {seconds:.1f} s, within 1%: {placement.optimal}")
