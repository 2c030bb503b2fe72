"""Comparing logits with those of transformers."""

import numpy as np
import tiny
import torch
from hotcold.data.traces import Sample
from hotcold.pipeline.float_model import FloatModel
from hotcold.pipeline.sources.checkpoint import Checkpoint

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
