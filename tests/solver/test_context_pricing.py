"""Attention costs more in a longer context."""

import pytest
from hotcold.pipeline.bench.synthetic import shape_spec
from hotcold.runtime.placement.layout import Layout
from hotcold.solver.hardware import PROFILES


@pytest.mark.parametrize(("context", "positions"), [(100, 100), (400, 256), (8000, 4000)])
def test_a_layer_is_charged_for_the_keys_and_values_that_it_reads(context, positions):
    def read_bytes(context):
        layout = Layout.dense(shape_spec("7b", 1))
        return layout.problem("q4_0", context, 1, PROFILES["rtx4090"]).steps[0].read_bytes

    each = 2 * 8 * 128 * 2  # a key and a value for each of 8 heads, in float16
    assert read_bytes(context) - read_bytes(1) == (positions - 1) * each
