"""Random weights for any spec."""

from dataclasses import replace

import numpy as np
from hotcold.runtime.model.arranging import arrange
from hotcold.runtime.model.blocks import ROUTER
from hotcold.runtime.model.formats import encode
from hotcold.runtime.model.precision import matrix_format
from hotcold.runtime.model.selector import EXPERT
from hotcold.runtime.model.weights import Matrix
from hotcold.runtime.placement.layout import Layout


def layout_of(spec, selectors=()):
    dense = Layout.dense(spec)
    return replace(dense, selectors=list(selectors) or dense.selectors)


def random_model(spec, selectors=(), format="f16"):
    """Its `ModelWeights`. Experts' neurons are shuffled, and a recurrent head forgets slowly."""
    rng = np.random.default_rng(0)

    def tensor(part, name, shape):
        values = rng.standard_normal(shape).astype(np.float32)
        if name.endswith(".weight"):
            own = matrix_format(part, name, format)
            return Matrix(encode(values / shape[1] ** 0.5, own), own, shape[1])
        if name == EXPERT:
            return (rng.permutation(shape[0]) // spec.ffn(part).expert_width).astype(np.int32)
        if name.endswith(("thresholds", "rates")):
            return 0.1 * abs(values)
        if name == ROUTER:
            return values / shape[1] ** 0.5
        return name.endswith((".gain", "scale")) + 0.3 * values

    shapes = {part: spec.tensors(part) for part in spec.parts}
    for part, selector in zip(spec.ffn_parts, selectors, strict=False):
        shapes[part] |= selector.tensors(spec.ffn(part))
    parts = {p: {n: tensor(p, n, size) for n, size in own.items()} for p, own in shapes.items()}
    return arrange(spec, parts, selectors)
