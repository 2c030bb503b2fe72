"""MLP predictors: started from a whitened SVD of the gate matrix, then trained."""

from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..runtime.model.blocks import GATE, SEGMENT
from .ffn import ROWS_AT_ONCE, FeedForward, Tensors
from .products import gram, product, routed_products
from .routing import Routing
from .streamed import by_row, pieces

BATCH = 128
_EPOCHS, _FEWEST_STEPS = (3, 8), 300  # more of them overfit, unless the text is short
_SAMPLED_TOKENS = 2048
FEATURE_RATE, SCORE_RATE = 0.022, 0.013  # the first is relative to the size of a weight
_SHIFT = 3.0  # features have unit variance, so with this bias the ReLU starts out linear
_RIDGE = 1e-2  # keeps the weights tame in directions that the inputs hardly use


class _Rows:
    def __init__(self, folder: Path, dtype: torch.dtype) -> None:
        self.file, self.dtype, self.count = TemporaryFile(dir=folder), dtype, 0  # noqa: SIM115

    def append(self, rows: Tensor) -> None:
        self.file.write(rows.to("cpu", self.dtype).contiguous().numpy().data)
        self.count += len(rows)

    def mapped(self) -> Tensor:
        with self.file:
            self.file.flush()
            found = torch.from_numpy(np.memmap(self.file, np.uint8, "r+"))
        return found.view(self.dtype).view(self.count, -1)


class PredictorFitter:
    """Works on whitened inputs, where the SVD is the best linear fit and Adam converges fast."""

    def __init__(
        self, ffn: FeedForward, examples: Iterable[tuple[Tensor, Routing, Tensor]], scratch: Path
    ) -> None:
        """An example is inputs, their routing, and the relative harm in skipping each neuron.

        They wait in files in `scratch`, so that more of them take no more memory.
        """
        inputs, stakes = _Rows(scratch, torch.float32), _Rows(scratch, torch.float16)
        experts, weights = [], []
        for x, routing, harm in examples:
            inputs.append(x)
            stakes.append(harm)
            experts.append(routing.experts)
            weights.append(routing.weights)
        self.routing = Routing(routing.count, torch.cat(experts), torch.cat(weights))
        self.stakes, self.whitened, self.device = stakes.mapped(), inputs.mapped(), x.device
        chunks = self.whitened.split(ROWS_AT_ONCE)
        self.mean = self.whitened.mean(0).to(self.device)
        covariance = self.mean.new_zeros(len(self.mean), len(self.mean))
        for chunk in chunks:
            covariance.add_(gram(chunk.to(self.device) - self.mean), alpha=1 / len(self.whitened))
        spread = covariance.diagonal().sqrt().clamp(min=1e-6)
        correlation = (covariance / spread / spread[:, None]).double()
        correlation.diagonal().add_(_RIDGE)
        root = torch.linalg.cholesky(correlation)
        self.whitening = root.inverse().float() / spread
        for chunk in chunks:
            chunk.copy_(product(chunk.to(self.device) - self.mean, self.whitening))

        self.gate, self.unwhitening = ffn.tensors[GATE], spread[:, None] * root.float()
        # A neuron counts as often as it is routed, whatever the scale of its row.
        shares = (self.routing.visits / inputs.count).repeat_interleave(ffn.spec.expert_width)
        overlaps, means, squares = torch.zeros_like(covariance), [], []
        for rows, gate in pieces(self.gate, ROWS_AT_ONCE):
            means.append(gate @ self.mean)
            whitened = product(gate, self.unwhitening.T)
            squares.append(torch.linalg.vector_norm(whitened, dim=1).square())
            directions = functional.normalize(whitened, dim=1, out=whitened)
            directions *= shares[rows, None].sqrt()
            overlaps += gram(directions)
        self.gate_means = torch.cat(means) + ffn.tensors.get(f"{SEGMENT}.gate.bias", 0)
        self.gate_squares = torch.cat(squares)  # once whitened
        self.basis = torch.linalg.eigh(overlaps).eigenvectors.flip(1).T

    def fit(self, widths: list[int]) -> dict[int, Tensors]:
        """Only the widest is trained at length. Each other starts from the one above it."""
        widest, *others = sorted(widths, reverse=True)
        trained = {widest: (weights := self._train(self._from_gate(widest), 1))}
        for width in others:
            trained[width] = weights = self._train(self._narrowed(weights, width), 1 / 3)
        return {width: self._unwhitened(*trained[width]) for width in widths}

    def _from_gate(self, width: int) -> list[Tensor]:
        features, total = self.basis[:width].clone(), self.gate_squares
        projection = self.unwhitening @ features.T
        scores = by_row(self.gate, lambda gate: gate @ projection)
        # Dividing by what the SVD misses turns an estimate of the gate into a logit.
        missed = (total - scores.square().sum(1)).maximum(0.02 * total).sqrt().clamp(min=1e-12)
        sharpness = 1.7 / missed
        return [
            features,
            features.new_full((len(features),), _SHIFT),
            scores.mul_(sharpness[:, None]),
            (self.gate_means * sharpness).clamp(-30, 30),
        ]

    def _narrowed(self, weights: list[Tensor], width: int) -> list[Tensor]:
        """The best linear fit of that rank to what they predict."""
        features, feature_bias, scores, score_bias = weights
        x = self.whitened[:: 1 + len(self.whitened) // _SAMPLED_TOKENS].to(self.device)
        hidden = functional.linear(x, features, feature_bias).relu()
        slopes = features * (hidden > 0).float().mean(0)[:, None]
        directions, root = torch.linalg.qr(slopes.T)
        loadings = scores @ root.T
        best = torch.linalg.eigh(loadings.T @ loadings).eigenvectors.flip(1)[:, :width]
        means = score_bias + scores @ (hidden.mean(0) - _SHIFT)
        return [
            (directions @ best).T.contiguous(),
            x.new_full((width,), _SHIFT),
            loadings @ best,
            means,
        ]

    def _unwhitened(
        self, features: Tensor, feature_bias: Tensor, scores: Tensor, score_bias: Tensor
    ) -> Tensors:
        features = features @ self.whitening
        return {
            "features.weight": features,
            "features.bias": feature_bias - features @ self.mean,
            "scores.weight": scores,
            "scores.bias": score_bias - _SHIFT * scores.sum(1),
        }

    @torch.enable_grad()
    def _train(self, weights: list[Tensor], effort: float) -> list[Tensor]:
        features, feature_bias, scores, score_bias = (w.requires_grad_() for w in weights)
        generator, tokens = torch.Generator().manual_seed(0), len(self.whitened)
        # A step moves every expert's weights, so it takes more tokens where each sees few of them.
        size = round(BATCH * (self.routing.count / self.routing.experts.shape[1]) ** 0.5)
        epochs = round(effort * np.clip(_FEWEST_STEPS * size / tokens, *_EPOCHS))
        batches = [
            batch
            for _ in range(epochs)
            for batch in torch.randperm(tokens, generator=generator).split(size)
        ]
        rates = [FEATURE_RATE * features.shape[1] ** -0.5, SCORE_RATE]
        groups = [{"params": [features]}, {"params": [feature_bias, scores, score_bias]}]
        optimizer = torch.optim.Adam(groups, fused=True)
        for step, batch in enumerate(batches):
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * min((step + 1) / 20, 1 - step / len(batches))
            inputs = self.whitened.index_select(0, batch).to(self.device)
            hidden = functional.linear(inputs, features, feature_bias).relu()
            routing = self.routing[batch]
            (logits,) = routed_products(hidden - _SHIFT, [scores], routing)
            logits = logits + routing.pick(score_bias)
            # Cross-entropy in which a miss costs its stake and a selection costs 1. A logit then
            # estimates the log of the expected stake, so one threshold suits all neurons.
            stakes = self.stakes.index_select(0, batch).to(self.device).float()
            chances = logits.detach().clamp_(min=-20).sigmoid_()
            gradient = chances.addcmul_(stakes, chances - 1).div_(len(batch))
            optimizer.zero_grad()
            logits.backward(gradient)
            optimizer.step()
        return [weight.detach() for weight in weights]
