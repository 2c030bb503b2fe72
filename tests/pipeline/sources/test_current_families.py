"""Today's families against transformers, on tiny random models."""

import current
import numpy as np
import pytest
import tiny
from hotcold.pipeline.quantizing.quantizer import dense_model
from hotcold.pipeline.sources.checkpoint import Checkpoint
from hotcold.runtime.backends.twin import ReferenceBackend
from hotcold.runtime.model.batch import Batch
from hotcold.runtime.model.forward import Model
from stock_logits import CONTEXT, assert_float_logits_match, assert_logits_match, random_sample


@pytest.mark.parametrize("name", current.CONFIGS)
def test_logits_match_transformers(tmp_path, name):
    folder, reference = current.save_checkpoint(name, tmp_path / "model"), current.make_model(name)
    assert_float_logits_match(folder, reference)
    cpu = dense_model(Checkpoint(str(folder)), "f16", tmp_path, CONTEXT)
    assert_logits_match(cpu, reference, 230)
    assert_batches_and_prefixes_match(cpu, reference)
    assert_logits_match(Model(cpu.weights, ReferenceBackend(cpu.spec, CONTEXT)), reference, 40)


def assert_batches_and_prefixes_match(model, reference):
    one, other = (random_sample("", length).inputs for length in (50, 34))
    branch = one[:30] + other[:10]
    wanted = [tiny.reference_logits(reference, tokens) for tokens in (one, other, branch)]

    def check(logits, expected):
        np.testing.assert_allclose(logits, expected, atol=0.01 * wanted[0].std())

    first, second = model.new_cache(), model.new_cache()
    model.prefill(first, one[:30])
    prefix = first.snapshot()
    model.prefill(first, one[30:47])
    model.prefill(second, other[:32])
    together = model.forward(Batch.decode({first: one[47:], second: other[32:]}, dense=True))
    check(together, np.concatenate([wanted[0][47:], wanted[1][32:]]))
    for cache in (second, first):
        cache.restore(prefix)
        check(model.prefill(cache, branch[30:]), wanted[2][-1])
    model.start(first)
    check(model.prefill(first, other), wanted[1][-1])
