"""Comparing logits with those of transformers."""

import numpy as np
import tiny
import torch
from hotcold.data.traces import Sample
from hotcold.pipeline.float_model import FloatModel
from hotcold.pipeline.sources.checkpoint import Checkpoint
from hotcold.runtime.model.batch import Batch

CONTEXT = 240


def random_sample(name, length):
    """Longer than one chunk of a prompt, and than the reach of T5's position buckets."""
    rng = np.random.default_rng(length)
    source = rng.integers(3, tiny.VOCABULARY, length - 3).tolist() if "t5" in name else []
    return Sample(rng.integers(3, tiny.VOCABULARY, length).tolist(), length - 10, source)


def float_logits(folder, samples, activation=None):
    model = FloatModel(Checkpoint(str(folder), activation), torch.device("cpu"))
    return model.logits(model.final_states(samples)).numpy()


def assert_logits_match(model, reference, length):
    sample, state = random_sample("", length), model.new_cache()
    logits = [model.prefill(state, sample.inputs[: sample.prompt])]
    logits += [model.decode(state, token, dense=True) for token in sample.inputs[sample.prompt :]]
    wanted = tiny.reference_logits(reference, sample.inputs)
    np.testing.assert_allclose(logits, wanted[sample.prompt - 1 :], atol=0.01 * wanted.std())


def assert_float_logits_match(folder, reference, activation=None):
    samples = [random_sample("", length) for length in (12, 100, 31)]
    wanted = np.concatenate([tiny.reference_logits(reference, s.inputs) for s in samples])
    np.testing.assert_allclose(float_logits(folder, samples, activation), wanted, atol=2e-4)


def assert_batches_and_prefixes_match(model, reference, *, lengths, batched_from, shared, branched):
    """Two texts end in one batch. Then the first's `shared` tokens go on with `branched` others."""
    one, other = (random_sample("", length).inputs for length in lengths)
    one_stop, other_stop = batched_from
    branch = one[:shared] + other[:branched]
    wanted = [tiny.reference_logits(reference, tokens) for tokens in (one, other, branch)]

    def check(logits, expected):
        np.testing.assert_allclose(logits, expected, atol=0.01 * wanted[0].std())

    first, second = model.new_cache(), model.new_cache()
    check(model.prefill(first, one[:shared]), wanted[0][shared - 1])
    prefix = first.snapshot()
    model.prefill(first, one[shared:one_stop])
    model.prefill(second, other[:other_stop])
    batch = Batch.decode({first: one[one_stop:], second: other[other_stop:]}, dense=True)
    check(model.forward(batch), np.concatenate([wanted[0][one_stop:], wanted[1][other_stop:]]))
    for cache in (second, first):
        cache.restore(prefix)
        check(model.prefill(cache, branch[shared:]), wanted[2][-1])
    model.start(first)
    check(model.prefill(first, other), wanted[1][-1])
