"""The ways in which one FFN could select its neurons, each with its time and its error."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from ..runtime.model.formats import BLOCK, Format, row_bytes
from ..runtime.model.selector import Selector
from ..solver.cost import read_cost
from .ffn import FeedForward, Inputs, Selection, Tensors, predict
from .mlp import PredictorFitter

LEVELS = 40  # thresholds tried for each selector
_MOST_ACTIVE = 0.5  # above this share a predictor has too little to skip to pay for itself
RANKING_ROWS = 2048
FEWEST_VISITS = 32  # an expert that fewer of those rows reach is rare: too little known to prune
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
    """The options, and the tensors that they need.

    A rare expert's neurons have an infinite `leverage`, and are always gate-first at a threshold
    of zero.
    """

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
        rare, bias = leverage.isinf(), predictor["scores.bias"] - option.threshold
        predictor["scores.weight"] = predictor["scores.weight"].masked_fill(rare[:, None], 0)
        predictor["scores.bias"] = bias.masked_fill(rare, 1)
        return Selection(predictor, torch.zeros_like(leverage))


def predictor_widths(hidden: int, neurons: int) -> list[int]:
    widths = {-(-hidden // (fraction * BLOCK)) * BLOCK for fraction in (16, 8, 4)}
    # One that is as large as the gate matrix can save nothing.
    return sorted(width for width in widths if width * (hidden + neurons) < hidden * neurons)


def rows_to_fit(rows: int) -> int:
    """Of a trace's first shard. The rest are held out for ranking."""
    return rows - max(1, min(RANKING_ROWS, rows // 2))


def find_options(
    ffn: FeedForward, inputs: Iterator[Inputs], scratch: Path, format: Format = "q8_0"
) -> LayerOptions:
    """Options are ranked on part of the first chunk, and predictors are fitted on the rest.

    Their times are for rows that are stored in `format`.
    """
    first = next(inputs)
    split = rows_to_fit(len(first))
    ranking = Ranking(ffn, first[split:])
    options = [
        Option(Selector(kind="dense"), 0, time=1, error=0, recall=1),
        *ranking.gate_first(format),
    ]
    tensors = {"leverage": ranking.leverage}
    widths = predictor_widths(ffn.spec.hidden, ffn.spec.routed_neurons)
    if widths and not ranking.rare.all() and 0 < ranking.active.float().mean() <= _MOST_ACTIVE:
        examples = (
            (ffn.normalize(chunk.residuals), chunk.routing, ranking.stakes(chunk))
            for shard in chain([first[:split]], inputs)
            for chunk in shard.chunks()
        )
        fitter = PredictorFitter(ffn, examples, scratch)
        for width in widths:
            predictor = fitter.fit(width)
            options += ranking.predicted(predictor, format)
            tensors |= {f"{width}.{name}": tensor for name, tensor in predictor.items()}
    return LayerOptions(options, tensors)


def _harm(ffn: FeedForward, inputs: Inputs, activations: Tensor) -> Tensor:
    """The squared error from skipping each neuron alone, relative to the residual stream."""
    sizes = inputs.residuals.norm(dim=1, keepdim=True).clamp(min=1e-12)
    return (activations * inputs.routing.pick(ffn.down_norms) / sizes).square()


def quantiles(values: Tensor, shares: np.ndarray | list[float]) -> list[float]:
    flat = values.flatten().cpu().numpy()
    if len(flat) > 10**6:
        flat = np.random.default_rng(0).choice(flat, 10**6)
    return np.quantile(flat, shares).tolist() if len(flat) else []


class Ranking:
    """Its tables are [tokens, routed neurons]."""

    def __init__(self, ffn: FeedForward, inputs: Inputs) -> None:
        self.ffn, self.x, self.routing = ffn, ffn.normalize(inputs.residuals), inputs.routing
        self.gates, ups = ffn.gates(self.x, self.routing), ffn.ups(self.x, self.routing)
        self.open = self.gates != 0
        self.active = self.open & (ups != 0)  # fewer only with dReLU
        self.harm = _harm(ffn, inputs, self.gates * ups)
        self.typical_stake = self.harm[self.active].sqrt().mean().clamp(min=1e-20)
        self.mass = self.active if ffn.spec.exact_zeros else (self.gates * ups).abs()
        self.visits = self.routing.visits.repeat_interleave(ffn.spec.expert_width)
        # What one unit of each neuron's gate typically adds to the output.
        squares = self.routing.total(ups.square().expand_as(self.gates)) / self.visits
        leverage = (squares.sqrt() * ffn.down_norms).clamp(min=1e-12)
        rare = self.visits < (FEWEST_VISITS if ffn.spec.experts else 0)
        self.leverage, self.rare = leverage.masked_fill(rare, torch.inf), self.routing.pick(rare)

    def stakes(self, inputs: Inputs) -> Tensor:
        """The root of the harm, since the harm itself is too heavy-tailed to learn from."""
        activations = self.ffn.activations(self.ffn.normalize(inputs.residuals), inputs.routing)
        harm = _harm(self.ffn, inputs, activations)
        return _TYPICAL_STAKE * (harm.sqrt() / self.typical_stake).clamp(max=10)

    def gate_first(self, format: Format) -> list[Option]:
        scores = (self.gates.abs() * self.routing.pick(self.leverage)).where(self.open, 0)
        shares = np.linspace(0, 1, LEVELS, endpoint=False)[1:]
        thresholds = [0.0, *quantiles(scores[self.active & ~self.rare], shares)]
        return self._options(Selector(kind="gate-first"), scores, thresholds, format)

    def predicted(self, predictor: Tensors, format: Format) -> list[Option]:
        scores = predict(predictor, self.x, self.routing).masked_fill_(self.rare, torch.inf)
        selector = Selector(kind="predicted", width=len(predictor["features.bias"]))
        shares = np.geomspace(0.8, float(self.active.float().mean()) / 2, LEVELS)
        thresholds = quantiles(scores[scores.isfinite()], 1 - shares)
        return self._options(selector, scores, thresholds, format)

    def _options(
        self, selector: Selector, scores: Tensor, thresholds: list[float], format: Format
    ) -> list[Option]:
        """One for each of the rising thresholds that a neuron's score must pass."""
        spec, tokens, levels = self.ffn.spec, len(scores), len(thresholds) + 1
        # A row for each visit to an expert, saying where in that expert's `sums` its neurons go.
        places = torch.bucketize(scores, scores.new_tensor(thresholds)).view(-1, spec.expert_width)
        places += levels * self.routing.experts.reshape(-1, 1)

        def lost(values: Tensor) -> np.ndarray:
            """[threshold, neuron]: the sum over the tokens that fall short of it."""
            sums = scores.new_zeros(self.routing.count, levels, spec.expert_width)
            sums.flatten(0, 1).scatter_add_(0, places, values.float().view_as(places))
            return sums.cumsum(1).transpose(0, 1).flatten(1).cpu().numpy()

        row = row_bytes(spec.hidden, format)
        visits = self.visits.cpu().numpy()

        def cost(reads: np.ndarray) -> np.ndarray:
            """In streamed rows for a token. Rows are scattered only within a routed expert."""
            return read_cost(reads / visits.clip(1), row) @ visits / (row * tokens)

        active, mass, harm = lost(self.active), lost(self.mass).sum(1), lost(self.harm).sum(1)
        opened = lost(self.open)  # with dReLU, more than are active
        selected = visits - lost(torch.ones_like(scores)) if selector.width else visits
        rows = cost(selected) + spec.gated * cost(opened[-1] - opened) + cost(active[-1] - active)
        rows += (selector.width or 0) * (spec.hidden + spec.routed_neurons) / spec.hidden
        return [
            Option(
                selector,
                threshold,
                time=float(rows[index] / (spec.routed_neurons * (2 + spec.gated))),
                error=float(harm[index] / tokens),
                recall=1 - float(mass[index] / max(mass[-1], 1e-20)),
            )
            for index, threshold in enumerate(thresholds)
        ]
