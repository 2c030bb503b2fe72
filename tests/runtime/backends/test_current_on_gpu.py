"""Today's families on GPUs, against transformers and within the planned memory.

A few stand for the rest on the emulator. A real card takes them all, as does HOTCOLD_TEST_ALL=1.
"""

import current
import numpy as np
import pytest
import tiny
from hotcold.pipeline.quantizing.quantizer import dense_model
from hotcold.pipeline.sources.checkpoint import Checkpoint
from hotcold.runtime.model.batch import Batch
from hotcold.runtime.placement.layout import Layout
from placed import everywhere, within_plan
from random_blocks import THOROUGH
from stock_logits import CONTEXT, assert_logits_match, random_sample

# Whether the dense parts are on the GPU, and the shares of the neurons and gate rows that are.
SHARES = {"whole": (True, 1, 1), "GPU leads": (True, 0.3, 0.7), "CPU leads": (False, 0.4, 0.4)}
QUICK = [
    ("nemotron-3-super", "GPU leads"),
    ("gpt-oss", "CPU leads"),
    ("qwen3.5-moe", "whole"),
    ("gemma-4-e2b", "GPU leads"),
]
EVERY = [(name, where) for name in current.CONFIGS for where in SHARES]


@pytest.mark.parametrize(("name", "where"), EVERY if THOROUGH else QUICK)
def test_logits_match_transformers(gpus, tmp_path, name, where):
    gpus()
    folder, reference = current.save_checkpoint(name, tmp_path / "model"), current.make_model(name)
    weights = dense_model(Checkpoint(str(folder)), "f16", tmp_path, CONTEXT).weights
    layout, choices = Layout.dense(weights.spec), everywhere(weights.spec, *SHARES[where])
    if THOROUGH:  # a whole chunk and part of one, which wraps a window's ring
        assert_logits_match(within_plan(weights, layout, choices, CONTEXT), reference, 230)
    model = within_plan(weights, layout, choices, CONTEXT, slots=2)

    one, other = (random_sample("", length).inputs for length in (27, 5))
    branch = one[:23] + other[:2]
    wanted = [tiny.reference_logits(reference, tokens) for tokens in (one, other, branch)]

    def check(logits, expected):
        np.testing.assert_allclose(logits, expected, atol=0.01 * wanted[0].std())

    first, second = model.new_cache(), model.new_cache()
    check(model.prefill(first, one[:23]), wanted[0][22])  # the windows are 21 long
    prefix = first.snapshot()
    model.prefill(first, one[23:25])
    model.prefill(second, other[:4])
    together = model.forward(Batch.decode({first: one[25:], second: other[4:]}, dense=True))
    check(together, np.concatenate([wanted[0][25:], wanted[1][4:]]))
    for cache in (second, first):
        cache.restore(prefix)
        check(model.prefill(cache, branch[23:]), wanted[2][-1])
    model.start(first)
    check(model.prefill(first, other), wanted[1][-1])
