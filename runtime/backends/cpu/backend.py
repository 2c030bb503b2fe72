"""The CPU backend, which makes one native call for each block."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from ....solver.cost import Cut
from ...model.backend import Activity
from ...model.batch import BATCH, PIECE, Batch
from ...model.blocks import CHUNK
from ...model.spec import ModelSpec
from ...model.weights import (
    AttentionWeights,
    FeedForwardWeights,
    Linear,
    Matrix,
    MixerWeights,
    Norm,
)
from . import experts, feed_forward, linear, prefilling, records
from .elementwise import ACTIVATIONS
from .records import Structure, address_of, matrix_fields, norm_fields
from .row_operations import RowOperations
from .stateful import CpuAttention, CpuMixer
from .workspace import Workspace, as_input, padded

Lists = tuple[np.ndarray, ...]  # each with a row for every portion of every token


class CpuBackend:
    def __init__(self, spec: ModelSpec, context: int, threads: int) -> None:
        self.spec, self.context = spec, context
        self.work = Workspace(spec, context, threads)

    def piece(self, alone: bool) -> int:
        return CHUNK if alone else PIECE

    def split(self, batch: Batch) -> Iterator[Batch]:
        return batch.split(CHUNK, BATCH)

    def load(self, batch: Batch, hidden: np.ndarray) -> None:
        self.work.load(batch, hidden)

    def read(self) -> np.ndarray:
        return self.work.read()

    def synchronize(self) -> None:
        pass

    def device(self, step: int) -> CpuDevice:
        return CpuDevice(self.work)


class CpuDevice(RowOperations):
    takes_shortcuts = True

    def attention(self, weights: AttentionWeights) -> CpuAttention:
        return CpuAttention(self.work, weights)

    def feed_forward(self, weights: FeedForwardWeights, cut: Cut | None = None) -> CpuFeedForward:
        """The neurons past a GPU's cut."""
        first, gate_rows = (cut.neurons, cut.gate_rows) if cut else (0, 0)
        return CpuFeedForward(self.work, weights.between(first, None), first, gate_rows - first)

    def mixer(self, weights: MixerWeights) -> CpuMixer:
        return CpuMixer(self.work, weights)

    def head(self, norm: Norm | None, matrix: Matrix) -> _Head:
        return _Head(self.work, norm, matrix)


def _router_fields(weights: FeedForwardWeights, first: int) -> tuple[dict[str, Any], Any]:
    """For the layer's neurons from `first` on, with the lists that the fields point to."""
    if (router := weights.router) is None:
        return {}, None
    lists = {"members": router.members(slice(first, first + weights.gate.matrix.rows))}
    if weights.predictor:
        is_whole = weights.gate.matrix.rows == len(router.expert_of)
        lists["scored_members"] = lists["members"] if is_whole else router.members()
    fields = {
        "experts": router.experts.count,
        "scored": router.experts.scored,
        "chosen": router.experts.chosen,
        "weighting": experts.WEIGHTINGS.index(router.experts.weighting),
        "early_router": router.experts.early,
        "shared_gate": router.experts.shared_gate,
        "routing_scale": router.experts.scale,
        "router": address_of(router.matrix),
        "router_bias": address_of(router.bias),
        "choice_bias": address_of(router.choice_bias),
        "expert_biases": address_of(router.expert_biases),
        "routing_thresholds": address_of(router.thresholds),
        "expert_of": address_of(router.expert_of[first:]),
    }
    return fields | {name: tuple(map(address_of, pair)) for name, pair in lists.items()}, lists


class CpuFeedForward:
    """A layer's neurons from `first` on. A GPU supplies the gates of the first `given` of those."""

    def __init__(
        self,
        work: Workspace,
        weights: FeedForwardWeights,
        first: int,
        given: int = 0,
        elsewhere: Mapping[str, dict[str, int]] = {},
    ) -> None:
        """`elsewhere` has the fields of any matrix whose rows are not where its weights say."""
        self.work, self.spec, self.first = work, weights.spec, first
        spec, predictor, buffers = weights.spec, weights.predictor, work.buffers
        self.portions = feed_forward.count_portions(spec.routed_neurons, spec.hidden)
        formats = [each.matrix.format for each in (weights.gate, weights.up) if each]
        shares_rows = not weights.router and weights.down.matrix.format != "f16"
        router_fields, self.member_lists = _router_fields(weights, self.first)
        block = Structure(
            records.FEED_FORWARD,
            owner=(weights, self.member_lists),
            activation=ACTIVATIONS.index(spec.activation),
            activation_threshold=spec.activation_threshold,
            portions=self.portions,
            expert_width=spec.expert_width,
            first_input_read=0 if "f16" in formats else padded(spec.hidden),
            input_words=as_input(spec.hidden),
            norm=norm_fields(weights.norm),
            predictor_norm=norm_fields(weights.predictor_norm),
            gate=matrix_fields(weights.gate, "dot") | elsewhere.get("gate", {}),
            up=matrix_fields(weights.up, "dot") | elsewhere.get("up", {}),
            down=matrix_fields(weights.down, "add", "combine", *["add_together"] * shares_rows)
            | elsewhere.get("down", {}),
            features=matrix_fields(predictor.features if predictor else None, "dot"),
            scores=matrix_fields(predictor.scores if predictor else None, "dot"),
            thresholds=address_of(weights.gate_thresholds),
            contribution_thresholds=address_of(weights.contribution_thresholds),
            mask=address_of(buffers["scores"][0, self.first :] if predictor else None),
            given=given,
            given_gates=address_of(buffers["gates"][0, self.first :]),
            **router_fields,
        )
        self.run_decode = work.bind(feed_forward.run_decode, block)
        self.run_prefill = work.bind(prefilling.run_prefill, block)
        if predictor:
            self.run_predictor = work.bind(feed_forward.run_predictor, block)
        if weights.router:
            self.run_router = work.bind(experts.run_router, block)
        if weights.router and weights.router.expert_biases is not None:
            self.run_biases = work.bind(experts.add_biases, block)
        self.predictor_normalizes = bool(predictor) and weights.predictor_norm is weights.norm

    def route(self, batch: Batch) -> None:
        """Into `routing`, where it serves all of this layer's neurons."""
        self.run_router(batch.mode == "sparse")

    def routing(self, batch: Batch) -> np.ndarray:
        """Weights [rows, experts], zero if not routed. A writable view."""
        return self.work.buffers["routing"][: len(batch), : self.spec.expert_count]

    def predict(self, batch: Batch) -> None:
        if batch.mode == "sparse":
            self.run_predictor()

    def scores(self, batch: Batch) -> np.ndarray:
        """The predictor's, [rows, all the layer's neurons]. A writable view."""
        return self.work.buffers["scores"][: len(batch), : self.spec.neurons]

    def gates(self, batch: Batch) -> np.ndarray:
        """Where a GPU supplies the activated gates up to its cut. Shaped as `scores`."""
        return self.work.buffers["gates"][: len(batch), : self.spec.neurons]

    def compute(self, batch: Batch) -> None:
        self.run(batch, self.predictor_normalizes and batch.mode == "sparse")

    def run(self, batch: Batch, normalized: bool = False) -> None:
        """`compute`, for when a GPU has predicted. `normalized` reuses the workspace's inputs."""
        if batch.mode == "prefill":
            self.run_prefill(normalized)
        else:
            sparse = batch.mode == "sparse"
            self.run_decode(feed_forward.SPARSE if sparse else feed_forward.DENSE, normalized)

    def add_biases(self, batch: Batch) -> None:
        self.run_biases()

    def kept_by_gates(self, batch: Batch, normalized: bool) -> np.ndarray:
        """Which neurons a sparse `run` would keep: [rows, all the layer's neurons]."""
        self.run_decode(feed_forward.GATES_ONLY, normalized)
        counts, _, kept, _ = self.lists(batch)
        slots, places = np.nonzero(np.arange(kept.shape[1]) < counts[:, 1:])
        mask = np.zeros((len(batch), self.spec.neurons), bool)
        mask[slots // self.portions, self.first + kept[slots, places]] = True
        return mask

    def lists(self, batch: Batch) -> Lists:
        """Views of the counts, selected neurons, kept neurons and factors of what it decoded."""
        buffers, slots = self.work.buffers, len(batch) * self.portions
        counts = buffers["counts"][:slots, :2].view(np.int32)
        filled = np.s_[:slots, : counts.max()]
        selected, kept = (buffers[name][filled].view(np.int32) for name in ("selected", "kept"))
        return counts, selected, kept, buffers["factors"][filled]

    def activity(self, batch: Batch, row: int, lists: Lists = ()) -> Activity:
        activity, own = Activity.none(self.spec.neurons), np.s_[row * self.portions :]
        counts, selected, kept, factors = (
            rows[own][: self.portions] for rows in lists or self.lists(batch)
        )
        places = np.arange(kept.shape[1])
        activity.selected[self.first + selected[places < counts[:, :1]]] = True
        filled = places < counts[:, 1:]
        activity.kept[active := self.first + kept[filled]] = True
        activity.activations[active] = factors[filled]
        return activity


class _Head:
    def __init__(self, work: Workspace, norm: Norm | None, matrix: Matrix) -> None:
        block = Structure(
            records.HEAD,
            owner=(norm, matrix),
            norm=norm_fields(norm),
            matrix=matrix_fields(Linear(matrix), "dot"),
        )
        self.work, self.run = work, work.bind(linear.run_head, block)
        self.block, self.rows = block, work.buffers["logits"][:, : matrix.rows]

    def logits(self, batch: Batch) -> np.ndarray:
        self.run()
        return self.rows[: 1 if batch.mode == "prefill" else len(batch)]

    def listed(self, batch: Batch, row: int, tokens: np.ndarray) -> np.ndarray:
        rows = tokens.astype(np.int32)
        self._run_listed(row, address_of(rows), len(rows), address_of(self.rows))
        return self.rows[0, : len(rows)]

    @cached_property
    def _run_listed(self) -> Callable[..., None]:
        run = self.work.bind(linear.run_listed_head, self.block)
        return partial(run, linear.multiply_listed.address)
