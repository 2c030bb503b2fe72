"""Random weights on which the real selectors and routers pick neurons as often as is wanted."""

from statistics import NormalDist

import numpy as np

from ...runtime.model.blocks import ROUTER
from ...runtime.model.formats import Format, encode
from ...runtime.model.precision import Weights, matrix_format
from ...runtime.model.selector import EXPERT, KEPT, SELECTED, Selector
from ...runtime.model.spec import ModelSpec
from ..estimates import selection_frequencies
from ..workdir import hottest_first

SELECTED_SHARE = 0.2  # of the neurons; half of those are active
ACTIVE_SHARE = 0.4  # of a routed expert's neurons
_ROUTER_BIAS = 0.6  # of the hottest expert, in standard deviations; the coldest has its negative
_OUTPUT_SCALE = 0.1  # keeps the embedding dominant, so that every token selects afresh


def _quantiles(shares: np.ndarray) -> np.ndarray:
    return np.array([NormalDist().inv_cdf(share) for share in shares.tolist()])


class RandomWeights:
    """For FFNs that are all alike. Rows come from a few pools, which saves quantising each."""

    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        self.spec, self.weights, (self.ffn,) = spec, weights, set(spec.ffns)
        self.selector = Selector(kind="predicted", width=spec.hidden // 4)
        selected = selection_frequencies(self.ffn.neurons, SELECTED_SHARE)
        self.vectors = {SELECTED: selected, KEPT: selected / 2}
        self.pools: dict[tuple[str, Format], np.ndarray] = {}

    def part(self, part: str, seed: int) -> dict[str, np.ndarray]:
        shapes, random = self.spec.tensors(part), np.random.default_rng([1, seed])
        if part in self.spec.ffn_parts:
            shapes |= self.selector.tensors(self.ffn)
        arrays = {}
        for name, shape in shapes.items():
            if name.endswith(".weight"):
                format = matrix_format(part, name, self.weights)
                arrays[name] = self._rows(name.split(".")[-2], format, shape[0], random)
            else:
                # No biases and a gain of 1, so that PowerInfer's kind of predictor picks the same.
                plain = np.full(shape, name.endswith(".gain"), np.float32)
                arrays[name] = self.vectors.get(name, plain)
        return arrays

    def _rows(
        self, role: str, format: Format, count: int, random: np.random.Generator
    ) -> np.ndarray:
        role = "output" if role == "down" else role
        pool = self._pool(role if role in ("scores", "embedding", "output") else "input", format)
        rows = random.choice(len(pool), count, replace=False)
        return pool if role == "scores" else pool[rows]

    def _pool(self, role: str, format: Format) -> np.ndarray:
        if (role, format) not in self.pools:
            self.pools[role, format] = encode(self._floats(role), format)
        return self.pools[role, format]

    def _floats(self, role: str) -> np.ndarray:
        spec, random = self.spec, np.random.default_rng(list(role.encode()))
        if role != "scores":
            rows = max(self.ffn.neurons, spec.vocabulary if role != "output" else 0)
            scale = {"embedding": spec.hidden**0.5, "input": 1, "output": _OUTPUT_SCALE}[role]
            floats = random.standard_normal((rows, spec.hidden), dtype=np.float32)
            return floats * np.float32(scale / spec.hidden**0.5)
        # Features are rectified standard normals. A row's mean then sets how often it is positive.
        width = self.selector.width or 0
        mean, spread = (2 * np.pi) ** -0.5, (0.5 - 0.5 / np.pi) ** 0.5
        noise = random.standard_normal((self.ffn.neurons, width), dtype=np.float32)
        offsets = _quantiles(self.vectors[SELECTED])
        offsets *= spread / (mean * width**0.5)
        return (noise - noise.mean(1, keepdims=True) + offsets[:, None]) / width**0.5


class RandomExperts(RandomWeights):
    """Gate-first. Every embedding value has a mean of 1, so a row's sum acts as its bias."""

    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        (ffn,) = set(spec.ffns)
        assert ffn.experts and not ffn.experts.shared
        self.spec, self.ffn, self.weights, self.pools = spec, ffn, weights, {}
        self.selector, count = Selector(kind="gate-first"), ffn.experts.count
        self.biases = np.linspace(_ROUTER_BIAS, -_ROUTER_BIAS, count)
        logits = np.random.default_rng(0).standard_normal((50_000, count)) + self.biases
        routed = (np.argsort(-logits).argsort() < ffn.experts.routed).mean(0, np.float32)
        self.active = np.tile(selection_frequencies(ffn.expert_width, ACTIVE_SHARE), count)
        selected = routed.repeat(ffn.expert_width)
        vectors = {SELECTED: selected, KEPT: selected * self.active}
        self.order = hottest_first(ffn, vectors)
        self.vectors = {name: values[self.order] for name, values in vectors.items()}
        self.vectors[EXPERT] = (self.order // ffn.expert_width).astype(np.int32)

    def part(self, part: str, seed: int) -> dict[str, np.ndarray]:
        arrays, random = super().part(part, seed), np.random.default_rng([2, seed])
        if part in self.spec.ffn_parts:
            arrays[ROUTER] = self._biased_rows(random, self.biases)
        return arrays

    def _rows(
        self, role: str, format: Format, count: int, random: np.random.Generator
    ) -> np.ndarray:
        if role != "gate":
            return super()._rows(role, format, count, random)
        # Experts swap rows, but only those of one rank, which are active equally often.
        by_expert = np.arange(count).reshape(-1, self.ffn.expert_width)
        return self._pool(role, format)[random.permuted(by_expert, axis=0).ravel()[self.order]]

    def _floats(self, role: str) -> np.ndarray:
        if role == "gate":
            return self._biased_rows(np.random.default_rng(3), _quantiles(self.active))
        floats = super()._floats(role)
        return floats - floats.mean(1, keepdims=True) + (role == "embedding")

    def _biased_rows(self, random: np.random.Generator, biases: np.ndarray) -> np.ndarray:
        hidden = self.spec.hidden
        noise = random.standard_normal((len(biases), hidden), dtype=np.float32) / hidden**0.5
        return noise - noise.mean(1, keepdims=True) + (biases[:, None] / hidden).astype(np.float32)
