"""Today's families on GPUs, against transformers and within the planned memory.

A few stand for the rest on the emulator. A real card takes them all, as does HOTCOLD_TEST_ALL=1.
"""

import current
import pytest
from hotcold.pipeline.quantizing.quantizer import dense_model
from hotcold.pipeline.sources.checkpoint import Checkpoint
from hotcold.runtime.placement.layout import Layout
from placed import everywhere, within_plan
from random_blocks import THOROUGH
from stock_logits import (
    CONTEXT,
    assert_batches_and_prefixes_match,
    assert_logits_match,
)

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
    # The windows are 21 long.
    assert_batches_and_prefixes_match(
        model, reference, lengths=(27, 5), batched_from=(25, 4), shared=23, branched=2
    )
