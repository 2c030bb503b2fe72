"""The ways in which one layer could select its neurons, each with its time and its error."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from ..runtime.architecture import SEGMENT
from ..runtime.formats import BLOCK, row_bytes
from ..runtime.manifest import Selector, default_weights, matrix_format
from ..solver.cost import read_cost
from .ffn import ROWS_AT_ONCE, FeedForward, Selection, Tensors, predict
from .mlp import PredictorFitter

LEVELS = 40  # thresholds tried for each selector
_MOST_FIRING = 0.5  # above this share a predictor has too little to skip to pay for itself
RANKING_ROWS = 2048
_TYPICAL_STAKE = 10.0


class Option(Struct, frozen=True):
    selector: Selector
    threshold: float  # on a predictor's score, or on a gate's expected contribution
    time: float  # as a share of the dense FFN's
    error: float  # squared, relative to the residual stream
    recall: float

    @property
    def is_exact(self) -> bool:
        """On any text: a predictor that has missed nothing so far still can."""
        return self.selector.kind != "predicted" and self.threshold == 0


class LayerOptions:
    """The options, and the tensors that they need."""

    def __init__(self, options: list[Option], tensors: Tensors) -> None:
        self.options, self.tensors = options, tensors

    def selection(self, option: Option) -> Selection:
        if option.selector.kind == "dense":
            return Selection()
        leverage = self.tensors["leverage"]
        if option.selector.kind == "gate-first":
            return Selection(gate_thresholds=option.threshold / leverage)
        prefix = f"{option.selector.width}."
        predictor = {
            name.removeprefix(prefix): tensor
            for name, tensor in self.tensors.items()
            if name.startswith(prefix)
        }
        predictor["scores.bias"] = predictor["scores.bias"] - option.threshold
        return Selection(predictor, torch.zeros_like(leverage))


def predictor_widths(hidden: int, neurons: int) -> list[int]:
    widths = {-(-hidden // (fraction * BLOCK)) * BLOCK for fraction in (16, 8, 4)}
    # One that is as large as the gate matrix can save nothing.
    return sorted(width for width in widths if width * (hidden + neurons) < hidden * neurons)


def find_options(ffn: FeedForward, residuals: Iterator[Tensor], scratch: Path) -> LayerOptions:
    """Options are ranked on part of the first chunk, and predictors are fitted on the rest."""
    first = next(residuals)
    split = len(first) - max(1, min(RANKING_ROWS, len(first) // 2))
    ranking = _Ranking(ffn, first[split:])
    options = [Option(Selector(kind="dense"), 0, time=1, error=0, recall=1), *ranking.gate_first()]
    tensors = {"leverage": ranking.leverage}
    widths = predictor_widths(ffn.model.hidden, ffn.model.neurons)
    if widths and 0 < ranking.firing.float().mean() <= _MOST_FIRING:
        chunks = (
            rows
            for chunk in chain([first[:split]], residuals)
            for rows in chunk.split(ROWS_AT_ONCE)
        )
        examples = ((ffn.normalize(rows), ranking.stakes(rows)) for rows in chunks)
        fitter = PredictorFitter(ffn, examples, scratch)
        for width in widths:
            predictor = fitter.fit(width)
            options += ranking.predicted(predictor)
            tensors |= {f"{width}.{name}": tensor for name, tensor in predictor.items()}
    return LayerOptions(options, tensors)


def _harm(ffn: FeedForward, residuals: Tensor, activations: Tensor) -> Tensor:
    """The squared error from skipping each neuron alone, relative to the residual stream."""
    sizes = residuals.norm(dim=1, keepdim=True).clamp(min=1e-12)
    return (activations * ffn.down_norms / sizes).square()


def _quantiles(values: Tensor, shares: np.ndarray) -> list[float]:
    flat = values.flatten().cpu().numpy()
    if len(flat) > 10**6:
        flat = np.random.default_rng(0).choice(flat, 10**6)
    return np.quantile(flat, shares).tolist() if len(flat) else []


class _Ranking:
    def __init__(self, ffn: FeedForward, residuals: Tensor) -> None:
        self.ffn, self.inputs = ffn, ffn.normalize(residuals)
        self.gates, ups = ffn.gates(self.inputs), ffn.ups(self.inputs)
        self.open = self.gates != 0
        self.firing = self.open & (ups != 0)  # fewer only with dReLU
        self.harm = _harm(ffn, residuals, self.gates * ups)
        self.typical_stake = self.harm[self.firing].sqrt().mean().clamp(min=1e-20)
        self.mass = self.firing if ffn.model.exact_zeros else (self.gates * ups).abs()
        # What one unit of each neuron's gate typically adds to the output.
        self.leverage = (ups.square().mean(0).sqrt() * ffn.down_norms).clamp(min=1e-12)

    def stakes(self, residuals: Tensor) -> Tensor:
        """The root of the harm, since the harm itself is too heavy-tailed to learn from."""
        harm = _harm(self.ffn, residuals, self.ffn.activations(self.ffn.normalize(residuals)))
        return _TYPICAL_STAKE * (harm.sqrt() / self.typical_stake).clamp(max=10)

    def gate_first(self) -> list[Option]:
        scores = self.gates.abs() * self.leverage
        shares = np.linspace(0, 1, LEVELS, endpoint=False)[1:]
        thresholds = [0.0, *_quantiles(scores[self.firing], shares)]
        return self._options(Selector(kind="gate-first"), scores, thresholds)

    def predicted(self, predictor: Tensors) -> list[Option]:
        scores = predict(predictor, self.inputs)
        selector = Selector(kind="predicted", width=len(predictor["features.bias"]))
        shares = np.geomspace(0.8, float(self.firing.float().mean()) / 2, LEVELS)
        return self._options(selector, scores, _quantiles(scores, 1 - shares))

    def _options(self, selector: Selector, scores: Tensor, thresholds: list[float]) -> list[Option]:
        """One for each of the rising thresholds that a neuron's score must pass."""
        model, tokens = self.ffn.model, len(scores)
        passed = torch.bucketize(scores, scores.new_tensor(thresholds))

        def lost(values: Tensor) -> np.ndarray:
            """[threshold, neuron]: the sum over the tokens that fall short of it."""
            sums = scores.new_zeros(len(thresholds) + 1, model.neurons)
            return sums.scatter_add_(0, passed, values.float()).cumsum(0).cpu().numpy()

        firing, mass, harm = lost(self.firing), lost(self.mass).sum(1), lost(self.harm).sum(1)
        opened = lost(self.gates != 0)  # with dReLU, more than fire
        ups, downs = (opened[-1] - opened) / tokens, (firing[-1] - firing) / tokens
        selected = (
            1 - lost(torch.ones_like(scores)) / tokens if selector.width else np.ones_like(ups)
        )

        row = row_bytes(model.hidden, matrix_format("", SEGMENT, default_weights(model)))
        costs = read_cost(selected, row) + model.gated * read_cost(ups, row) + read_cost(downs, row)
        rows = costs.sum(1) / row
        rows += (selector.width or 0) * (model.hidden + model.neurons) / model.hidden
        return [
            Option(
                selector,
                threshold,
                time=float(rows[index] / (model.neurons * (2 + model.gated))),
                error=float(harm[index] / tokens),
                recall=1 - float(mass[index] / max(mass[-1], 1e-20)),
            )
            for index, threshold in enumerate(thresholds)
        ]
