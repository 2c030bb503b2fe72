"""MLP predictors: started from a whitened SVD of the gate matrix, then trained."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..runtime.model.blocks import GATE, SEGMENT
from .ffn import ROWS_AT_ONCE, FeedForward, Tensors
from .products import routed_products
from .routing import Routing
from .streamed import by_row, pieces

EPOCHS, BATCH = 6, 128
FEATURE_RATE, SCORE_RATE = 0.015, 0.009  # the first is relative to the size of a weight
_SHIFT = 3.0  # features have unit variance, so with this bias the ReLU starts out linear
_RIDGE = 1e-2  # keeps the weights tame in directions that the inputs hardly use


class _Rows:
    def __init__(self, path: Path, dtype: type) -> None:
        self.path, self.dtype, self.count = path, dtype, 0
        path.write_bytes(b"")

    def append(self, rows: Tensor) -> None:
        with self.path.open("ab") as file:
            file.write(rows.cpu().numpy().astype(self.dtype).tobytes())
        self.count += len(rows)

    def mapped(self) -> Tensor:
        return torch.from_numpy(np.memmap(self.path, self.dtype, "r+").reshape(self.count, -1))


class PredictorFitter:
    """Works on whitened inputs, where the SVD is the best linear fit and Adam converges fast."""

    def __init__(
        self, ffn: FeedForward, examples: Iterable[tuple[Tensor, Routing, Tensor]], scratch: Path
    ) -> None:
        """An example is inputs, their routing, and the relative harm in skipping each neuron.

        They wait in files in `scratch`, so that more of them take no more memory.
        """
        inputs, stakes = (
            _Rows(scratch / ".inputs", np.float32),
            _Rows(scratch / ".stakes", np.float16),
        )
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
            centred = chunk.to(self.device) - self.mean
            covariance.addmm_(centred.T, centred, alpha=1 / len(self.whitened))
        spread = covariance.diagonal().sqrt().clamp(min=1e-6)
        correlation = (covariance / spread / spread[:, None]).double()
        correlation.diagonal().add_(_RIDGE)
        root = torch.linalg.cholesky(correlation)
        self.whitening = root.inverse().float() / spread
        for chunk in chunks:
            chunk.copy_((chunk.to(self.device) - self.mean) @ self.whitening.T)

        self.gate, self.unwhitening = ffn.tensors[GATE], spread[:, None] * root.float()
        # A neuron counts as often as it is routed, whatever the scale of its row.
        shares = (self.routing.visits / inputs.count).repeat_interleave(ffn.spec.expert_width)
        gram, means, squares = torch.zeros_like(covariance), [], []
        for rows, gate in pieces(self.gate, ROWS_AT_ONCE):
            means.append(gate @ self.mean)
            whitened = gate @ self.unwhitening
            squares.append(torch.linalg.vector_norm(whitened, dim=1).square())
            directions = functional.normalize(whitened, dim=1, out=whitened)
            directions *= shares[rows, None].sqrt()
            gram.addmm_(directions.T, directions)
        self.gate_means = torch.cat(means) + ffn.tensors.get(f"{SEGMENT}.gate.bias", 0)
        self.gate_squares = torch.cat(squares)  # once whitened
        self.basis = torch.linalg.eigh(gram).eigenvectors.flip(1).T

    def fit(self, width: int) -> Tensors:
        features, total = self.basis[:width].clone(), self.gate_squares
        projection = self.unwhitening @ features.T
        scores = by_row(self.gate, lambda gate: gate @ projection)
        # Dividing by what the SVD misses turns an estimate of the gate into a logit.
        missed = (total - scores.square().sum(1)).maximum(0.02 * total).sqrt().clamp(min=1e-12)
        sharpness = 1.7 / missed
        weights = [
            features,
            features.new_full((len(features),), _SHIFT),
            scores.mul_(sharpness[:, None]),
            (self.gate_means * sharpness).clamp(-30, 30),
        ]
        self._train(weights)
        features, feature_bias, scores, score_bias = (weight.detach() for weight in weights)
        features = features @ self.whitening
        return {
            "features.weight": features,
            "features.bias": feature_bias - features @ self.mean,
            "scores.weight": scores,
            "scores.bias": score_bias - _SHIFT * scores.sum(1),
        }

    @torch.enable_grad()
    def _train(self, weights: list[Tensor]) -> None:
        features, feature_bias, scores, score_bias = (w.requires_grad_() for w in weights)
        generator, tokens = torch.Generator().manual_seed(0), len(self.whitened)
        # A step moves every expert's weights, so it takes more tokens where each sees few of them.
        size = round(BATCH * (self.routing.count / self.routing.experts.shape[1]) ** 0.5)
        batches = [
            batch
            for _ in range(EPOCHS)
            for batch in torch.randperm(tokens, generator=generator).split(size)
        ]
        rates = [FEATURE_RATE * features.shape[1] ** -0.5, SCORE_RATE]
        groups = [{"params": [features]}, {"params": [feature_bias, scores, score_bias]}]
        optimizer = torch.optim.Adam(groups, fused=True)
        for step, batch in enumerate(batches):
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * min((step + 1) / 20, 1 - step / len(batches))
            inputs = self.whitened[batch].to(self.device)
            hidden = functional.linear(inputs, features, feature_bias).relu()
            routing = self.routing[batch]
            (logits,) = routed_products(hidden - _SHIFT, [scores], routing)
            logits = logits + routing.pick(score_bias)
            # Cross-entropy in which a miss costs its stake and a selection costs 1. A logit then
            # estimates the log of the expected stake, so one threshold suits all neurons.
            stakes = self.stakes[batch].to(self.device).float()
            gradient = logits.detach().clamp(min=-20).sigmoid() * (1 + stakes) - stakes
            optimizer.zero_grad()
            logits.backward(gradient / len(batch))
            optimizer.step()
