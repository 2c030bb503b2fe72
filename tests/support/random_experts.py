"""Tiny random mixtures of experts, as the backends take them."""

from dataclasses import replace

import numpy as np
from hotcold.runtime.model.blocks import ExpertsSpec
from hotcold.runtime.model.weights import ModelWeights, Router
from random_blocks import model_spec

WEIGHTINGS = ["softmax", "normalized-softmax", "normalized-sigmoid"]


def mixture(
    hidden, width, count=6, routed=2, weighting="softmax", early=False, shared=0, **changes
):
    experts = ExpertsSpec(
        count=count, routed=routed, weighting=weighting, early=early, shared=shared
    )
    return model_spec(hidden, count * width, experts=experts, **changes)


def expert_ffn(random, model, predicted=True):
    """Its experts' runs are shuffled, as a bundle's are."""
    ffn, spec = random.ffn(model), model.ffns[0]
    runs = random.rng.permutation(np.arange(0, spec.neurons, spec.expert_run) // spec.expert_width)
    matrix = 2 * random.floats(spec.experts.scored, spec.hidden) / spec.hidden**0.5
    return replace(
        ffn,
        **{name: replace(getattr(ffn, name), bias=None) for name in ("gate", "up", "down")},
        predictor=ffn.predictor if predicted else None,
        router=Router(spec.experts, matrix, runs.repeat(spec.expert_run).astype(np.int32)),
    )


def expert_model(random, model):
    """Every other layer has a predictor."""
    layers = [
        [random.attention(layer.attention, str(index)), expert_ffn(random, model, index % 2 == 0)]
        for index, layer in enumerate(model.decoder)
    ]
    embedding, norm = (
        random.linear(model.vocabulary, model.hidden).matrix,
        random.norm(model.hidden),
    )
    return ModelWeights(model, embedding, None, [], None, layers, norm, embedding)
