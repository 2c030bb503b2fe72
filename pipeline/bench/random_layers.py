"""Random weights for a model of any blocks. Nothing selects neurons, so it shows dense speed."""

import numpy as np

from ...runtime.model.blocks import ROUTER
from ...runtime.model.formats import Format, encode
from ...runtime.model.precision import Weights, matrix_format
from ...runtime.model.selector import EXPERT, KEPT, SELECTED, Selector
from ...runtime.model.spec import EMBEDDING, ModelSpec
from ..workdir import hottest_first

_POOL_ROWS = 2048
_EMBEDDING_SCALE = 100  # keeps the embedding dominant, so that every token is routed afresh


class RandomLayers:
    selector = Selector(kind="dense")

    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        self.spec, self.weights = spec, weights
        self.pools: dict[tuple[int, Format, float], np.ndarray] = {}

    def part(self, part: str, seed: int) -> dict[str, np.ndarray]:
        random, arrays = np.random.default_rng([3, seed]), {}
        for name, shape in self.spec.tensors(part).items():
            if name.endswith(".weight"):
                scale = _EMBEDDING_SCALE if name == EMBEDDING else shape[1] ** -0.5
                pool = self._pool(shape[1], matrix_format(part, name, self.weights), scale)
                arrays[name] = pool[random.integers(_POOL_ROWS, size=shape[0])]
            elif name == ROUTER:
                arrays[name] = random.standard_normal(shape, np.float32) / shape[1] ** 0.5
            else:
                arrays[name] = np.full(shape, "bias" not in name, np.float32)
        if part not in self.spec.ffn_parts:
            return arrays
        ffn = self.spec.ffn(part)
        order = hottest_first(ffn, dict.fromkeys((SELECTED, KEPT), ffn.even_routing()))
        arrays |= dict.fromkeys((SELECTED, KEPT), ffn.even_routing()[order])
        return arrays | {EXPERT: (order // ffn.expert_width).astype(np.int32)}

    def _pool(self, width: int, format: Format, scale: float) -> np.ndarray:
        """A matrix's rows are drawn from one, which saves quantising each."""
        if (key := (width, format, scale)) not in self.pools:
            floats = np.random.default_rng(width).standard_normal((_POOL_ROWS, width), np.float32)
            self.pools[key] = encode(floats * np.float32(scale), format)
        return self.pools[key]
