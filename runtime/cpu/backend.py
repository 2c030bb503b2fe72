"""The CPU backend: owns the buffers, and makes one native call for each block."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...solver.cost import Cut
from ..architecture import Architecture
from ..model.backend import BATCH, CHUNK, Activity, rotary_table
from ..model.formats import BLOCK, GROUP, blocks_in
from ..model.weights import AttentionWeights, FeedForwardWeights, Linear, Matrix, Norm
from . import attention, experts, feed_forward, linear, records
from .elementwise import ACTIVATIONS
from .groups import INPUT_BYTES_PER_GROUP
from .kernels import kernel
from .native import Native
from .pool import Pool
from .records import Structure, address_of, aligned_zeros, matrix_fields, norm_fields
from .rows import COMBINE_ROWS

Lists = tuple[np.ndarray, ...]  # each with a row for every part of every sequence


def _buffer_shapes(model: Architecture, context: int, threads: int) -> dict[str, tuple[int, int]]:
    def groups(width: int) -> int:
        return -(-width // GROUP)

    def as_input(width: int) -> int:
        return groups(width) * INPUT_BYTES_PER_GROUP // 4

    parts = feed_forward.count_parts(model.routed_neurons, model.hidden)
    per_part = model.neurons // parts + feed_forward.STRIPE
    if model.experts:
        per_part = model.experts.routed * (model.expert_width // parts + experts.STRIPE)
    input_size = as_input(max(model.hidden, model.heads * model.head_size))
    slots, tiles = BATCH * parts, threads * attention.QUERY_TILE
    scratch = max(COMBINE_ROWS * GROUP, CHUNK * linear.PROMPT_ROWS, BATCH * (per_part + 32))
    shapes = {
        "hidden": (CHUNK, model.hidden),
        "inputs": (CHUNK, input_size),
        "qkv": (CHUNK, (model.heads + 2 * model.kv_heads) * model.head_size),
        "activations": (CHUNK, model.expert_width),
        "outputs": (CHUNK, groups(model.hidden) * GROUP),
        "held": (CHUNK if model.blocks == "parallel" else 1, model.hidden),
        "router_logits": (CHUNK, model.expert_count),
        "routing": (CHUNK, model.expert_count),
        "gathered": (CHUNK if model.experts else 1, input_size),
        "features": (BATCH, as_input(model.neurons)),
        "scores": (BATCH, model.neurons),
        "gates": (1, model.neurons),
        "logits": (BATCH, model.vocabulary),
        "counts": (slots, 3),
        "selected": (slots, per_part),
        "kept": (slots, per_part),
        "factors": (slots, per_part),
        "partial_sums": (slots, groups(model.hidden) * GROUP),
        "scratch": (threads, scratch),
        "queries": (tiles, blocks_in(model.head_size) * BLOCK),
        "shares": (tiles, context),
        "mixed": (tiles, groups(model.head_size) * GROUP),
    }
    # One more cache line takes the kernels' overrun, and keeps rows from sharing cache sets.
    return {name: (rows, count + 16) for name, (rows, count) in shapes.items()}


def _expert_settings(model: Architecture) -> dict[str, int]:
    if model.experts is None:
        return {}
    return {
        "experts": model.experts.count,
        "routed": model.experts.routed,
        "weighting": experts.WEIGHTINGS.index(model.experts.weighting),
        "early_router": model.experts.early,
    }


def _function_addresses(model: Architecture) -> dict[str, int]:
    functions = {
        "pack_input": kernel("pack_input"),
        "store_halves": kernel("store_halves"),
        "dot_halves": kernel("dot"),
        "add_halves": kernel("add"),
        "combine_halves": kernel("combine"),
        "project_rows": linear.project_rows,
        "attend_head": attention.attend_head,
        "run_part": feed_forward.run_part,
        "activate_neurons": feed_forward.activate_neurons,
        "combine_columns": feed_forward.combine_columns,
    }
    if model.experts:
        functions |= {"score_experts": experts.score_experts, "score_part": feed_forward.score_part}
    return {name: function.address for name, function in functions.items()}


class CpuBackend:
    chunk, batch = CHUNK, BATCH

    def __init__(self, architecture: Architecture, context: int, threads: int) -> None:
        model = self.architecture = architecture
        self.context = context
        self.pool = Pool(threads)
        self.parts = feed_forward.count_parts(model.routed_neurons, model.hidden)
        shapes = _buffer_shapes(model, context, threads)
        self.buffers = {name: aligned_zeros(*shape) for name, shape in shapes.items()}
        longest = max(context, model.hidden, *(count for _, count in shapes.values()))
        every_row = np.arange(longest, dtype=np.int32)
        rotary = rotary_table(model, context) if model.positions == "rotary" else None
        self.work = Structure(
            records.WORKSPACE,
            owner=(every_row, rotary),
            pool=self.pool.address,
            threads=threads,
            width=model.hidden,
            centred=model.norm == "layer",
            epsilon=model.norm_epsilon,
            heads=model.heads,
            kv_heads=model.kv_heads,
            head_size=model.head_size,
            attention_scale=model.attention_scale,
            max_distance=model.max_distance,
            activation=ACTIVATIONS.index(model.activation),
            activation_threshold=model.activation_threshold,
            parts=self.parts,
            every_row=address_of(every_row),
            rotary=address_of(rotary),
            rotated=model.rotated,
            functions=_function_addresses(model),
            **_expert_settings(model),
            **{name: (address_of(rows), rows.strides[0]) for name, rows in self.buffers.items()},
        )
        self.tokens, self.stepping = 0, False
        self._positions = np.zeros(BATCH, np.int64)

    def load(self, hidden: np.ndarray, start: int, prompt: bool = False) -> None:
        self._check(start, start + len(hidden))
        self._load(hidden, stepping=len(hidden) == 1 and not prompt, start=start, positions=0)

    def load_batch(self, hidden: np.ndarray, positions: Sequence[int]) -> None:
        self._check(min(positions), max(positions) + 1)
        self._positions[: len(hidden)] = positions
        self._load(hidden, stepping=True, start=0, positions=address_of(self._positions))

    def _check(self, start: int, stop: int) -> None:
        if not 0 <= start < stop <= self.context:
            raise IndexError(f"positions up to {stop} are outside the KV cache")

    def _load(self, hidden: np.ndarray, stepping: bool, start: int, positions: int) -> None:
        self.buffers["hidden"][: len(hidden), : self.architecture.hidden] = hidden
        self.tokens, self.stepping, fields = len(hidden), stepping, self.work.fields
        fields["tokens"], fields["stepping"] = self.tokens, stepping
        fields["start"], fields["positions"] = start, positions

    def join_caches(self, caches: Sequence[Structure], visible: Sequence[int]) -> Structure:
        pairs = zip(caches, visible, strict=True)
        table = np.array([(c.fields["keys"], c.fields["values"], n) for c, n in pairs], np.int64)
        joined = Structure(records.CACHE, owner=(table, caches))
        joined.fields[...] = caches[0].fields
        joined.fields["each"] = address_of(table)
        return joined

    def read(self) -> np.ndarray:
        return self.buffers["hidden"][: self.tokens, : self.architecture.hidden].copy()

    def routing(self) -> np.ndarray:
        """The last `route`'s weights [tokens, experts], zero if not routed. A writable view."""
        return self.buffers["routing"][: self.tokens, : self.architecture.expert_count]

    def bind(self, function: Native, block: Structure) -> Callable[..., None]:
        """A block's native function, with the workspace and the block as its first arguments."""
        run, wake, work = function.run, self.pool.wake, self.work.address

        def bound(*arguments: int) -> None:
            wake()
            run(work, block.address, *arguments)

        return bound

    def synchronize(self) -> None:
        pass

    def site(self, step: int) -> CpuBackend:
        return self

    def new_cache(self) -> Structure:
        heads, blocks = self.architecture.kv_heads, blocks_in(self.architecture.head_size)
        halves = aligned_zeros(2 * heads, self.context * blocks * BLOCK, np.float16)
        return Structure(
            records.CACHE,
            owner=halves,
            keys=address_of(halves),
            values=address_of(halves[heads:]),
            head_stride=halves.strides[0],
            stride=2 * BLOCK * blocks,
            blocks=blocks,
        )

    def copy_cache(self, source: Structure, target: Structure, length: int) -> None:
        filled = length * blocks_in(self.architecture.head_size) * BLOCK
        target.owner[:, :filled] = source.owner[:, :filled]

    def attention(self, weights: AttentionWeights) -> _Attention:
        return _Attention(self, weights)

    def feed_forward(self, weights: FeedForwardWeights, cut: Cut | None = None) -> CpuFeedForward:
        """The neurons past a GPU's cut."""
        first, gate_rows = (cut.neurons, cut.gate_rows) if cut else (0, 0)
        return CpuFeedForward(self, weights.between(first, None), first, gate_rows - first)

    def post_norm(self, norm: Norm) -> _PostNorm:
        return _PostNorm(self, norm)

    def head(self, norm: Norm | None, matrix: Matrix) -> _Head:
        return _Head(self, norm, matrix)


class _Attention:
    def __init__(self, backend: CpuBackend, weights: AttentionWeights) -> None:
        query_norm, key_norm = weights.head_norms or (None, None)
        block = Structure(
            records.ATTENTION,
            owner=weights,
            norm=norm_fields(weights.norm),
            qkv=matrix_fields(weights.qkv, "dot"),
            output=matrix_fields(weights.output, "dot"),
            position_bias=address_of(weights.position_bias),
            query_norm=norm_fields(query_norm),
            key_norm=norm_fields(key_norm),
            window=weights.window,
            rotates=weights.rotates,
            deferred=weights.deferred,
        )
        self.backend = backend  # it owns the buffers
        self.run = backend.bind(attention.run_attention, block)
        if weights.deferred:
            self.add_held = backend.bind(attention.finish_attention, block)

    def store(self, cache: Structure) -> None:
        self.run(cache.address, True, attention.NONE)

    def attend(self, cache: Structure, visible: int) -> None:
        self.run(cache.address, False, visible)

    def extend(self, cache: Structure) -> None:
        self.run(cache.address, True, attention.CAUSAL)

    def finish(self) -> None:
        self.add_held()


def _router_fields(weights: FeedForwardWeights, first: int) -> tuple[dict[str, Any], Any]:
    """For the layer's neurons from `first` on, with the lists that the fields point to."""
    if (router := weights.router) is None:
        return {}, None
    lists = {"members": router.members(slice(first, first + weights.gate.matrix.rows))}
    if weights.predictor:
        is_whole = weights.gate.matrix.rows == len(router.expert_of)
        lists["scored_members"] = lists["members"] if is_whole else router.members()
    fields = {
        "router": address_of(router.matrix),
        "expert_of": address_of(router.expert_of[first:]),
    }
    return fields | {name: tuple(map(address_of, pair)) for name, pair in lists.items()}, lists


class CpuFeedForward:
    """A layer's neurons from `first` on. A GPU supplies the gates of the first `given` of those."""

    def __init__(
        self, backend: CpuBackend, weights: FeedForwardWeights, first: int, given: int = 0
    ) -> None:
        self.backend, self.first = backend, first
        predictor, buffers = weights.predictor, backend.buffers
        router_fields, lists = _router_fields(weights, self.first)
        block = Structure(
            records.FEED_FORWARD,
            owner=(weights, lists),
            norm=norm_fields(weights.norm),
            predictor_norm=norm_fields(weights.predictor_norm),
            gate=matrix_fields(weights.gate, "dot"),
            up=matrix_fields(weights.up, "dot"),
            down=matrix_fields(weights.down, "add", "combine"),
            features=matrix_fields(predictor.features if predictor else None, "dot"),
            scores=matrix_fields(predictor.scores if predictor else None, "dot"),
            thresholds=address_of(weights.gate_thresholds),
            mask=address_of(buffers["scores"][0, self.first :] if predictor else None),
            given=given,
            given_gates=address_of(buffers["gates"][0, self.first :]),
            **router_fields,
        )
        self.run_step = backend.bind(feed_forward.run_step, block)
        self.run_prompt = backend.bind(feed_forward.run_prompt, block)
        self.run_predictor = predictor and backend.bind(feed_forward.run_predictor, block)
        if weights.router:
            self.run_router = backend.bind(experts.run_router, block)
        self.normalized, self.shares_input = False, weights.predictor_norm is weights.norm

    def route(self) -> None:
        """Into `CpuBackend.routing`, where it serves every part of this layer."""
        self.run_router()

    def dense(self, normalized: bool = False) -> None:
        """`normalized` takes the inputs that another part of this FFN has just used."""
        if self.backend.stepping:
            self.run_step(feed_forward.DENSE, normalized)
        else:
            self.run_prompt(normalized)

    def predict(self) -> None:
        if self.run_predictor:
            self.run_predictor()
            self.normalized = self.shares_input

    def scores(self) -> np.ndarray:
        return self.backend.buffers["scores"][0, : self.backend.architecture.neurons]

    def supply(self, scores: np.ndarray, gates: np.ndarray) -> None:
        """In place of `predict`: a GPU's scores, and its activated gates up to the cut's."""
        self.scores()[:] = scores
        self.backend.buffers["gates"][0, : len(gates)] = gates
        self.normalized = False

    def sparse(self, normalized: bool = False) -> None:
        self.run_step(feed_forward.SPARSE, normalized or self.normalized)

    def run_gates(self) -> None:
        """Only as much of `sparse` as shows in `activity` which neurons it would keep."""
        self.run_step(feed_forward.GATES_ONLY, False)

    def lists(self) -> Lists:
        """The last step's counts, selected neurons, kept neurons and factors, as views."""
        buffers, slots = self.backend.buffers, self.backend.tokens * self.backend.parts
        counts = buffers["counts"][:slots, :2].view(np.int32)
        filled = np.s_[:slots, : counts.max()]
        selected, kept = (buffers[name][filled].view(np.int32) for name in ("selected", "kept"))
        return counts, selected, kept, buffers["factors"][filled]

    def activity(self, sequence: int = 0, lists: Lists = ()) -> Activity:
        backend, activity = self.backend, Activity.none(self.backend.architecture.neurons)
        own = slice(sequence * backend.parts, (sequence + 1) * backend.parts)
        counts, selected, kept, factors = (rows[own] for rows in lists or self.lists())
        places = np.arange(kept.shape[1])
        activity.selected[self.first + selected[places < counts[:, :1]]] = True
        filled = places < counts[:, 1:]
        activity.kept[fired := self.first + kept[filled]] = True
        activity.activations[fired] = factors[filled]
        return activity


class _PostNorm:
    def __init__(self, backend: CpuBackend, norm: Norm) -> None:
        block = Structure(records.NORM, owner=norm, **norm_fields(norm))
        self.backend, self.run = backend, backend.bind(linear.run_post_norm, block)

    def apply(self) -> None:
        self.run()


class _Head:
    def __init__(self, backend: CpuBackend, norm: Norm | None, matrix: Matrix) -> None:
        block = Structure(
            records.HEAD,
            owner=(norm, matrix),
            norm=norm_fields(norm),
            matrix=matrix_fields(Linear(matrix), "dot"),
        )
        self.backend, self.run = backend, backend.bind(linear.run_head, block)

    def logits(self) -> np.ndarray:
        model = self.backend.architecture
        self.run()
        rows = slice(self.backend.tokens) if self.backend.work.fields["positions"] else 0
        return self.backend.buffers["logits"][rows, : model.vocabulary] * model.logit_scale
