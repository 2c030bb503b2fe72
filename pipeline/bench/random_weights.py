"""Random weights on which the real selectors and routers pick neurons as often as is wanted."""

from statistics import NormalDist

import numpy as np

from ...runtime.architecture import EXPERT, ROUTER, SEGMENT, Architecture
from ...runtime.manifest import Selector, Weights, matrix_format
from ...runtime.model.formats import Format, encode
from ..estimates import selection_frequencies
from ..work import hottest_first

SELECTED = 0.2  # of the neurons; half of those fire
FIRING = 0.4  # of a routed expert's neurons
_ROUTER_BIAS = 0.6  # of the hottest expert, in standard deviations; the coldest has its negative
_OUTPUT_SCALE = 0.1  # keeps the embedding dominant, so that every token selects afresh


def _quantiles(shares: np.ndarray) -> np.ndarray:
    return np.array([NormalDist().inv_cdf(share) for share in shares.tolist()])


class RandomWeights:
    """Matrices take their rows from a few encoded pools, which is far quicker than encoding."""

    def __init__(self, model: Architecture, weights: Weights) -> None:
        self.model, self.weights = model, weights
        self.selector = Selector(kind="predicted", width=model.hidden // 4)
        selected = selection_frequencies(model.neurons, SELECTED)
        self.vectors = {f"{SEGMENT}.selected": selected, f"{SEGMENT}.kept": selected / 2}
        self.pools: dict[tuple[str, Format], np.ndarray] = {}

    def part(self, part: str, seed: int) -> dict[str, np.ndarray]:
        shapes, random = self.model.shapes(part), np.random.default_rng([1, seed])
        if part in self.model.decoder_parts:
            shapes |= self.selector.shapes(self.model)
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
        model, random = self.model, np.random.default_rng(list(role.encode()))
        if role != "scores":
            rows = max(model.neurons, model.vocabulary if role != "output" else 0)
            scale = {"embedding": model.hidden**0.5, "input": 1, "output": _OUTPUT_SCALE}[role]
            floats = random.standard_normal((rows, model.hidden), dtype=np.float32)
            return floats * np.float32(scale / model.hidden**0.5)
        # Features are rectified standard normals. A row's mean then sets how often it is positive.
        width = self.selector.width or 0
        mean, spread = (2 * np.pi) ** -0.5, (0.5 - 0.5 / np.pi) ** 0.5
        noise = random.standard_normal((model.neurons, width), dtype=np.float32)
        offsets = _quantiles(self.vectors[f"{SEGMENT}.selected"])
        offsets *= spread / (mean * width**0.5)
        return (noise - noise.mean(1, keepdims=True) + offsets[:, None]) / width**0.5


class RandomExperts(RandomWeights):
    """Gate-first. Every embedding value has a mean of 1, so a row's sum acts as its bias."""

    def __init__(self, model: Architecture, weights: Weights) -> None:
        assert model.experts
        self.model, self.weights, self.pools = model, weights, {}
        self.selector, count = Selector(kind="gate-first"), model.experts.count
        self.biases = np.linspace(_ROUTER_BIAS, -_ROUTER_BIAS, count)
        logits = np.random.default_rng(0).standard_normal((50_000, count)) + self.biases
        routed = (np.argsort(-logits).argsort() < model.experts.routed).mean(0, np.float32)
        self.firing = np.tile(selection_frequencies(model.expert_width, FIRING), count)
        selected = routed.repeat(model.expert_width)
        vectors = {f"{SEGMENT}.selected": selected, f"{SEGMENT}.kept": selected * self.firing}
        self.order = hottest_first(model, vectors)
        self.vectors = {name: values[self.order] for name, values in vectors.items()}
        self.vectors[EXPERT] = (self.order // model.expert_width).astype(np.int32)

    def part(self, part: str, seed: int) -> dict[str, np.ndarray]:
        arrays, random = super().part(part, seed), np.random.default_rng([2, seed])
        if part in self.model.decoder_parts:
            arrays[ROUTER] = self._biased_rows(random, self.biases)
        return arrays

    def _rows(
        self, role: str, format: Format, count: int, random: np.random.Generator
    ) -> np.ndarray:
        if role != "gate":
            return super()._rows(role, format, count, random)
        # Experts swap rows, but only those of one rank, which fire equally often.
        by_expert = np.arange(count).reshape(-1, self.model.expert_width)
        return self._pool(role, format)[random.permuted(by_expert, axis=0).ravel()[self.order]]

    def _floats(self, role: str) -> np.ndarray:
        if role == "gate":
            return self._biased_rows(np.random.default_rng(3), _quantiles(self.firing))
        floats = super()._floats(role)
        return floats - floats.mean(1, keepdims=True) + (role == "embedding")

    def _biased_rows(self, random: np.random.Generator, biases: np.ndarray) -> np.ndarray:
        hidden = self.model.hidden
        noise = random.standard_normal((len(biases), hidden), dtype=np.float32) / hidden**0.5
        return noise - noise.mean(1, keepdims=True) + (biases[:, None] / hidden).astype(np.float32)
