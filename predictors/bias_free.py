"""Predictors in PowerInfer's form: second relu(first p) >= 0, where p is the raw residual.

With no biases, such a predictor sees only p's direction. But a model's residuals lie in a narrow
cone, so some row `gauge` has gauge . p close to p's size. An ordinary predictor is fitted on
p / (gauge . p), where that product is 1, and each bias then becomes a multiple of that row.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import torch
from torch import Tensor

from ..runtime.model.blocks import SEGMENT, FeedForwardSpec
from ..runtime.model.formats import BLOCK
from .ffn import ROWS_AT_ONCE, FeedForward, Inputs
from .mlp import PredictorFitter
from .options import Ranking, quantiles, rows_to_fit
from .products import product
from .routing import Routing

_RIDGE = 1e-3
_GAUGE_SHARDS = 4  # enough for one row. They wait in memory, so that each is read only once.
_LEAST_GAUGE = 0.25  # of a residual's size, for the rare one outside the cone
_OPENING_REPEATS = 4  # a sequence has one first token, and a miss there harms all the others
_GAUGE_GAIN = 8  # a little above the largest of the other hidden units
_SHRINK = 8  # PowerInfer holds the hidden layer in float16, and a first token's is huge


@dataclass(frozen=True)
class BiasFree:
    first: Tensor  # [width, hidden]
    second: Tensor  # [neurons, width]

    def scores(self, residuals: Tensor) -> Tensor:
        return product(product(residuals, self.first).relu(), self.second)


def bias_free_width(spec: FeedForwardSpec) -> int:
    """A quarter of the hidden size, in the steps of PowerInfer's GPU kernels."""
    return 64 * max(1, round(min(spec.hidden, spec.neurons) / 256))


def fit_bias_free(
    ffn: FeedForward, shards: Iterator[tuple[Tensor, Tensor]], recall: float, scratch: Path
) -> BiasFree:
    """A shard is the residuals at position 0, for which PowerInfer also predicts, and the rest.

    Part of the first shard is held out, to set the threshold that gives `recall`.
    """
    early = list(islice(shards, _GAUGE_SHARDS))
    openings = torch.cat([own for own, _ in early]).repeat(_OPENING_REPEATS, 1)
    first, *others = (rest for _, rest in early)
    gauge = _fit_gauge([openings, first, *others])
    later = (torch.cat([own.repeat(_OPENING_REPEATS, 1), rest]) for own, rest in shards)
    split = rows_to_fit(len(first))
    held_out, ranking = first[split:], Ranking(ffn, _inputs(first[split:]))

    def gauged(residuals: Tensor) -> Tensor:
        return (residuals @ gauge).maximum(_LEAST_GAUGE * _sizes(residuals))[:, None]

    examples = (
        (chunk / gauged(chunk), Routing.trivial(chunk), ranking.stakes(_inputs(chunk)))
        for shard in chain([openings, first[:split]], others, later)
        for chunk in shard.split(ROWS_AT_ONCE)
    )
    fitter = PredictorFitter(_with_norm_folded(ffn), examples, scratch)
    blocks = bias_free_width(ffn.spec) // BLOCK
    (fitted,) = fitter.fit([blocks * (BLOCK - 1)]).values()
    features = fitted["features.weight"].addr(fitted["features.bias"], gauge)
    scores = BiasFree(features, fitted["scores.weight"]).scores(held_out) / gauged(held_out)
    needed = (scores + fitted["scores.bias"])[ranking.active]
    bias = fitted["scores.bias"] - next(iter(quantiles(needed, [1 - recall])), 0)
    # One hidden unit in each quantisation block is the gauge, and carries a share of that bias.
    # A single unit would need weights so large that they would cost their block its precision.
    hidden = _closing_each_block(features, _GAUGE_GAIN * gauge)
    second = _closing_each_block(fitted["scores.weight"].T, bias / (_GAUGE_GAIN * blocks)).T
    return BiasFree(hidden / _SHRINK, second)


def _closing_each_block(rows: Tensor, last: Tensor) -> Tensor:
    blocks = rows.unflatten(0, (-1, BLOCK - 1))
    return torch.cat([blocks, last.expand(len(blocks), 1, -1)], 1).flatten(0, 1)


def _inputs(residuals: Tensor) -> Inputs:
    return Inputs(residuals, Routing.trivial(residuals))


def _sizes(residuals: Tensor) -> Tensor:
    return residuals.square().mean(1).sqrt().clamp(min=1e-20)


def _fit_gauge(shards: list[Tensor]) -> Tensor:
    gram = total = torch.zeros(())
    for residuals in shards:
        directions = residuals / _sizes(residuals)[:, None]
        gram, total = gram + directions.T @ directions, total + directions.sum(0)
    gram.diagonal().add_(_RIDGE * gram.diagonal().median() + 1e-6)
    return torch.linalg.solve(gram.double(), total.double()).float()


def _with_norm_folded(ffn: FeedForward) -> FeedForward:
    """Its gate, for inputs that already have a size of about 1."""
    weight, bias = (f"{SEGMENT}.gate.{kind}" for kind in ("weight", "bias"))
    tensors, gate = ffn.tensors, ffn.tensors[weight]
    folded = {weight: gate * tensors["ffn.norm.gain"]}
    if ffn.spec.norm.kind == "layer":
        folded[weight] -= folded[weight].mean(1, keepdim=True)
        folded[bias] = gate @ tensors["ffn.norm.bias"] + tensors.get(bias, 0)
    return FeedForward(ffn.spec, folded)
