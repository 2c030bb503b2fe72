"""The ways in which one FFN could select its neurons, each with its time and its error."""

from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from itertools import chain, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from ..runtime.model.blocks import FeedForwardSpec
from ..runtime.model.formats import BLOCK, Format
from ..runtime.model.selector import Selector
from .ffn import FeedForward, Inputs, Selection, Tensors, predict
from .mlp import PredictorFitter
from .prices import LARGEST_PREDICTOR, Use, neuron_price, row_price

LEVELS = 40  # thresholds tried for each selector
_MOST_ACTIVE = 0.5  # above this share a predictor has too little to skip to pay for itself
RANKING_ROWS = 2048
FEWEST_VISITS = 32  # an expert that fewer of those rows reach is rare: too little known to prune
_RANKED_VALUES, _CACHED = 2**22, 2**16
_TYPICAL_STAKE = 10.0
# What a neuron must be expected to contribute, as multiples of the last threshold, once its gate
# is known and once its expert's weight is. If up were Gaussian, and scattered rows cost no more
# than others, the first would be 1.3.
_GATE_RATIOS, _ROUTING_RATIOS = (0, 0.7, 1.3), (0, 0.8, 1.3, 2)


class Option(Struct, frozen=True):
    selector: Selector
    threshold: float  # on a predictor's score, or on a neuron's contribution, expected or known
    time: float  # as a share of the dense FFN's
    error: float  # squared, relative to the residual stream
    recall: float
    gate_ratio: float = 0  # of a "contribution" selector's earlier thresholds to that one
    routing_ratio: float = 0

    @property
    def is_exact(self) -> bool:
        """On any text: a predictor that has missed nothing so far still can."""
        return self.selector.kind != "predicted" and self.threshold == 0


class LayerOptions:
    """The options, and the tensors that they need.

    A rare expert's neurons have an infinite `leverage`, and are always gate-first at a threshold
    of zero.
    """

    def __init__(self, options: list[Option], tensors: Mapping[str, Tensor]) -> None:
        self.options, self.tensors = options, tensors

    def selection(self, option: Option) -> Selection:
        if option.selector.kind == "dense":
            return Selection()
        leverage = self.tensors["leverage"]
        if option.selector.kind == "gate-first":
            return Selection(gate_thresholds=option.threshold / leverage)
        if option.selector.kind == "contribution":
            return self._by_contribution(option)
        prefix = f"{option.selector.width}."
        predictor = {
            name.removeprefix(prefix): self.tensors[name]
            for name in self.tensors
            if name.startswith(prefix)
        }
        rare, bias = leverage.isinf(), predictor["scores.bias"] - option.threshold
        predictor["scores.weight"] = predictor["scores.weight"].masked_fill(rare[:, None], 0)
        predictor["scores.bias"] = bias.masked_fill(rare, 1)
        return Selection(predictor, torch.zeros_like(leverage))

    def _by_contribution(self, option: Option) -> Selection:
        threshold, strengths = option.threshold, self.tensors.get("expert_strengths")
        return Selection(
            gate_thresholds=option.gate_ratio * threshold / self.tensors["gate_leverage"],
            contribution_thresholds=threshold / self.tensors["down_leverage"],
            routing_thresholds=(
                None if strengths is None else option.routing_ratio * threshold / strengths
            ),
        )


def predictor_widths(hidden: int, neurons: int) -> list[int]:
    widths = {-(-hidden // (fraction * BLOCK)) * BLOCK for fraction in (16, 8, 4)}
    # One that is as large as the gate matrix can save nothing.
    return sorted(width for width in widths if width * (hidden + neurons) < hidden * neurons)


def is_crowded(spec: FeedForwardSpec) -> bool:
    """Every neuron is active for every token, so a few tokens say much about each."""
    return not (spec.exact_zeros or spec.experts)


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
    step = (len(first) - split) * ffn.spec.neurons // _RANKED_VALUES * is_crowded(ffn.spec)
    ranking = Ranking(ffn, first[split:].thinned(min(step, 4)))
    options = [
        Option(Selector(kind="dense"), 0, time=1, error=0, recall=1),
        *ranking.gate_first(format),
    ]
    tensors = {"leverage": ranking.leverage}
    if ffn.spec.gated:
        found, leverages = ranking.by_contribution(format)
        options, tensors = options + found, tensors | leverages
    widths = predictor_widths(ffn.spec.hidden, ffn.spec.routed_neurons)
    widths = [width for width in widths if width * ffn.spec.neurons <= LARGEST_PREDICTOR]
    if widths and not ranking.rare.all() and 0 < ranking.active.float().mean() <= _MOST_ACTIVE:
        examples = (
            (ffn.normalize(chunk.residuals), chunk.routing, ranking.stakes(chunk))
            for shard in chain([first[:split]], inputs)
            for chunk in shard.chunks(ffn.rows_at_once)
        )
        fitter = PredictorFitter(ffn, examples, scratch)
        for width, predictor in fitter.fit(widths).items():
            options += ranking.predicted(predictor, format)
            tensors |= {f"{width}.{name}": tensor for name, tensor in predictor.items()}
    return LayerOptions(options, tensors)


def _harm(ffn: FeedForward, inputs: Inputs, activations: Tensor) -> Tensor:
    """The squared error from skipping each neuron alone, relative to the residual stream."""
    return (activations * inputs.routing.pick(ffn.down_norms) / _sizes(inputs)).square()


def _sizes(inputs: Inputs) -> Tensor:
    return inputs.residuals.norm(dim=1, keepdim=True).clamp(min=1e-12)


def quantiles(values: Tensor, shares: np.ndarray | list[float]) -> list[float]:
    flat = values.flatten().cpu().numpy()
    if len(flat) > 10**6:
        flat = np.random.default_rng(0).choice(flat, 10**6)
    return np.quantile(flat, shares).tolist() if len(flat) else []


class _Passing(NamedTuple):
    """Under how many of the rising thresholds each of a neuron's three rows is read."""

    gate: Tensor
    up: Tensor
    down: Tensor


def _places(scores: Tensor, thresholds: list[float]) -> Tensor:
    """How many of the thresholds each is over."""
    if not scores.is_cpu:
        return torch.bucketize(scores, scores.new_tensor(thresholds)).to(torch.uint8)
    flat, places = scores.numpy().ravel(), np.zeros(scores.numel(), np.uint8)
    for first in range(0, len(flat), _CACHED):  # counting is six times as fast as a search
        for threshold in thresholds:
            places[first : first + _CACHED] += (flat[first : first + _CACHED] > threshold).view(
                np.uint8
            )
    return torch.from_numpy(places).view(scores.shape)


class Ranking:
    """Its tables are [tokens, routed neurons]."""

    def __init__(self, ffn: FeedForward, inputs: Inputs) -> None:
        self.ffn, self.x, self.routing = ffn, ffn.normalize(inputs.residuals), inputs.routing
        self.gates, ups = ffn.gates_and_ups(self.x, self.routing)
        self.ups, self.open = ups, self.gates != 0
        self.active = self.open & (ups != 0)  # fewer only with dReLU
        self.harm = _harm(ffn, inputs, self.gates * ups)
        self.inputs = inputs
        self.typical_stake = self.harm[self.active].sqrt().mean().clamp(min=1e-20)
        self.mass = self.active if ffn.spec.exact_zeros else (self.gates * ups).abs()
        self.visits = self.routing.visits.repeat_interleave(ffn.spec.expert_width)
        # What one unit of each neuron's gate typically adds to the output.
        squares = self.routing.total(ups.square().expand_as(self.gates)) / self.visits
        leverage = (squares.sqrt() * ffn.down_norms).clamp(min=1e-12)
        rare = self.visits < (FEWEST_VISITS if ffn.spec.experts else 0)
        self.leverage, self.rare = leverage.masked_fill(rare, torch.inf), self.routing.pick(rare)

    @cached_property
    def coherence(self) -> float:
        """A whole expert's neurons pull together: by so many times the sum of their harms."""
        output = self.ffn.down(self.gates * self.ups, self.routing)
        whole = (output / _sizes(self.inputs)).square().sum()
        return max(1.0, float(whole / self.harm.sum().clamp(min=1e-30)))

    def stakes(self, inputs: Inputs) -> Tensor:
        """The root of the harm, since the harm itself is too heavy-tailed to learn from."""
        activations = self.ffn.activations(self.ffn.normalize(inputs.residuals), inputs.routing)
        harm = _harm(self.ffn, inputs, activations)
        return _TYPICAL_STAKE * (harm.sqrt() / self.typical_stake).clamp(max=10)

    def gate_first(self, format: Format) -> list[Option]:
        scores = (self.gates.abs() * self.routing.pick(self.leverage)).where(self.open, 0)
        shares = np.linspace(0, 1, LEVELS, endpoint=False)[1:]
        thresholds = [0.0, *quantiles(scores[self.active & ~self.rare], shares)]
        places = _places(scores, thresholds)
        passing = _Passing(torch.full_like(places, len(thresholds)), places, places)
        return self._options(Selector(kind="gate-first"), passing, thresholds, format)

    def by_contribution(self, format: Format) -> tuple[list[Option], Tensors]:
        """With the leverages: what a unit at each of the three checks is expected to add."""
        spec, routing, rare = self.ffn.spec, self.routing, self.leverage.isinf()
        weights = routing.weigh(torch.ones_like(self.gates)).clamp(min=1e-20)

        def typical(values: Tensor) -> Tensor:
            squares = routing.total((values / weights).square()) / self.visits
            sizes = (squares.sqrt() * self.ffn.down_norms).clamp(min=1e-12)
            return sizes.masked_fill(rare, torch.inf)

        def sized(values: Tensor, leverage: Tensor) -> Tensor:
            return (values.abs() * routing.pick(leverage)).where(values != 0, 0)

        activations = self.gates * self.ups
        tensors = {
            "gate_leverage": typical(self.ups),
            "down_leverage": self.ffn.down_norms.clamp(min=1e-12).masked_fill(rare, torch.inf),
        }
        known = sized(activations, tensors["down_leverage"])
        shares = np.linspace(0, 1, LEVELS, endpoint=False)[1:]
        if not (thresholds := quantiles(known[self.active & ~self.rare], shares)):
            return [], {}

        def early(scores: Tensor, ratio: float) -> Tensor:
            return _places(scores, [ratio * threshold for threshold in thresholds])

        by_gate = sized(self.gates * weights, tensors["gate_leverage"])
        gates = {ratio: early(by_gate, ratio) for ratio in _GATE_RATIOS}
        experts = {0.0: early(weights, 0)}
        if Selector(kind="contribution").routing(spec):
            assert spec.experts
            strengths = typical(activations).view(routing.count, -1).square().mean(1).sqrt()
            strengths[spec.experts.scored :] = torch.inf  # a shared one's weight says nothing
            tensors["expert_strengths"] = strengths
            by_weight = sized(weights, strengths.repeat_interleave(spec.expert_width))
            experts = {ratio: early(by_weight, ratio) for ratio in _ROUTING_RATIOS}
        options, last = [], _places(known, thresholds)
        for gate_ratio, routing_ratio in product(gates, experts):
            kept = experts[routing_ratio].minimum(gates[gate_ratio])
            passing = _Passing(experts[routing_ratio], kept, kept.minimum(last))
            found = self._options(Selector(kind="contribution"), passing, thresholds, format)
            options += [
                replace(o, gate_ratio=gate_ratio, routing_ratio=routing_ratio) for o in found
            ]
        return options, tensors

    def predicted(self, predictor: Tensors, format: Format) -> list[Option]:
        scores = predict(predictor, self.x, self.routing).masked_fill_(self.rare, torch.inf)
        selector = Selector(kind="predicted", width=len(predictor["features.bias"]))
        shares = np.geomspace(0.8, float(self.active.float().mean()) / 2, LEVELS)
        thresholds = quantiles(scores[scores.isfinite()], 1 - shares)
        places = _places(scores, thresholds)
        return self._options(selector, _Passing(places, places, places), thresholds, format)

    def _options(
        self, selector: Selector, passing: _Passing, thresholds: list[float], format: Format
    ) -> list[Option]:
        """One for each threshold."""
        spec, tokens, levels = self.ffn.spec, len(self.gates), len(thresholds) + 1
        visits, starts = self.visits.cpu().numpy(), levels * self.routing.experts.reshape(-1, 1)

        @lru_cache(1)
        def indices(places: Tensor) -> Tensor:
            """A row for each visit to an expert: where in that expert's sums its neurons go."""
            return places.view(-1, spec.expert_width).long().add_(starts)

        def lost(values: Tensor, places: Tensor) -> np.ndarray:
            """[threshold, neuron]: the sum over the tokens that fall short of it."""
            sums = self.gates.new_zeros(self.routing.count, levels, spec.expert_width)
            sums.flatten(0, 1).scatter_add_(0, own := indices(places), values.float().view_as(own))
            return sums.cumsum(1).transpose(0, 1).flatten(1).cpu().numpy()

        def passed(wanted: Tensor, places: Tensor) -> np.ndarray:
            short = lost(wanted, places)
            return short[-1] - short

        def price(use: Use, reads: np.ndarray, chances: np.ndarray) -> np.ndarray:
            """For a token. Rows are scattered only within an expert that is read."""
            prices = row_price(use, spec.hidden, format, reads / chances.clip(1))
            return (prices * chances).sum(1) / tokens

        selected = passed(torch.ones_like(self.open), passing.gate)
        chances = visits if selector.width else selected
        time = price("dot", selected, chances)
        time += spec.gated * price("dot", passed(self.open, passing.up), chances)
        time += price("add", passed(self.active, passing.down), chances)
        predictor = (selector.width or 0) * (spec.hidden + spec.routed_neurons) / spec.hidden
        time += predictor * row_price("dot", spec.hidden, format, 1.0)
        time /= spec.routed_neurons * neuron_price(spec.hidden, format, spec.gated)
        mass, harm = (lost(values, passing.down).sum(1) for values in (self.mass, self.harm))
        if spec.experts and not selector.width:
            harm += (self.coherence - 1) * lost(self.harm, passing.gate).sum(1)
        return [
            Option(
                selector,
                threshold,
                time=float(time[index]),
                error=float(harm[index] / tokens),
                recall=1 - float(mass[index] / max(mass[-1], 1e-20)),
            )
            for index, threshold in enumerate(thresholds)
        ]
