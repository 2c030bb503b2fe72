"""Tiny random mixtures of experts, as the backends take them."""

from dataclasses import replace

import numpy as np
from hotcold.runtime.architecture import Experts
from hotcold.runtime.model.weights import LayerWeights, ModelWeights, Router
from test_kernels import architecture


def mixture(hidden, width, count=6, routed=2, weighting="softmax", early=False, **changes):
    experts = Experts(count=count, routed=routed, weighting=weighting, early=early)
    return architecture(hidden, count * width, experts=experts, **changes)


def expert_ffn(random, model, predicted=True):
    """Its experts' runs are shuffled, as a bundle's are."""
    ffn, run = random.ffn(model), model.expert_run
    runs = random.rng.permutation(np.arange(0, model.neurons, run) // model.expert_width)
    matrix = 2 * random.floats(model.experts.count, model.hidden) / model.hidden**0.5
    return replace(
        ffn,
        **{name: replace(getattr(ffn, name), bias=None) for name in ("gate", "up", "down")},
        predictor=ffn.predictor if predicted else None,
        router=Router(model.experts, matrix, runs.repeat(run).astype(np.int32)),
    )


def expert_model(random, model):
    """Every other layer has a predictor."""
    layers = [
        LayerWeights(random.attention(model), None, expert_ffn(random, model, index % 2 == 0))
        for index in range(model.layers)
    ]
    embedding = random.linear(model.vocabulary, model.hidden).matrix
    return ModelWeights(embedding, None, [], None, layers, random.norm(model.hidden), embedding)
