"""Attention on a GPU. Its kernels leave parts of a head's result, and a last one joins them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from ...model.batch import Batch
from ...model.blocks import CHUNK
from ...model.kv import padded_size
from ...model.weights import AttentionWeights
from ...placement.gpu_memory import MOST_SPLITS, PROMPT_PARTS
from .card import Launch
from .kv_cache import GpuKeysAndValues
from .launches import Launcher
from .source import CAUSAL, PREPARATIONS, SHARED_BYTES, WARPS
from .workspace import Source, Workspace

_SHORTEST_SPAN = 64  # positions; also those of a prompt's tile
_WIDEST_TILED = 256  # of a head. A wider one takes the plain kernel for prompts.


@dataclass(frozen=True)
class _Piece:
    """A decoded row, or some of a prompt's."""

    first: int
    tokens: int
    state: GpuKeysAndValues
    visible: int
    prompt_end: int = 0  # the positions that a prompt's piece sees


class GpuAttention(Launcher):
    def __init__(self, work: Workspace, weights: AttentionWeights) -> None:
        super().__init__(work.gpu)
        self.work, self.spec = work, weights.spec
        self.name, self.deferred = weights.name, weights.deferred
        self.source = work.normalized(weights.norm)
        self.qkv, self.output = work.linear(weights.qkv), work.linear(weights.output)
        self.position_bias = work.gpu.vector(weights.position_bias)
        self.sinks = work.gpu.vector(weights.sinks)
        # Each one's gain, bias and length, and how many runs of such lengths a token has.
        self.head_norms, self.normalized_runs = list[Any](), 0
        sizes = (self.spec.query_rows, self.spec.key_rows, self.spec.key_rows)
        for norm, rows in zip(weights.head_norms, sizes, strict=True):
            self.head_norms += (
                (*work.norm_vectors(norm), len(norm.gain)) if norm else (None, None, 0)
            )
            self.normalized_runs += rows // len(norm.gain) if norm else 0
        self.splits = "attention" in work.gpu.fast
        self.width, self.capacity = (
            padded_size(self.spec.head_size),
            self.spec.capacity(work.context),
        )

    def new_state(self) -> GpuKeysAndValues:
        return GpuKeysAndValues(self.work, self.spec)

    def store(self, batch: Batch) -> None:
        rows = range(self.spec.query_rows, self.spec.qkv_rows)
        self.launch(batch, rows, partial(self._bind_inputs, batch, rows))
        for piece in self._pieces(batch):
            self.launch(batch, ("store", piece), partial(self._bind_store, piece))

    def attend(self, batch: Batch) -> None:
        spec = self.spec
        stores = spec.causal and spec.lender is None
        rows = range(spec.qkv_rows if stores or spec.gated else spec.query_rows)
        self.launch(batch, rows, partial(self._bind_inputs, batch, rows))
        bind = self._bind_prompt if batch.mode == "prefill" else self._bind_token
        for piece in self._pieces(batch):
            self.launch(batch, piece, partial(bind, piece, stores))
        if batch.mode != "prefill":
            self.launch(batch, "join", lambda: [self._bind_join(0, len(batch), self._token_parts)])
        if not self.deferred:
            self.finish(batch)

    def finish(self, batch: Batch) -> None:
        """If it is deferred, the mixed values have waited in a buffer that no FFN touches."""

        def bind() -> list[Launch]:
            work, rows = self.work, range(self.spec.hidden)
            mixed = Source(work.buffers["mixed"], self.spec.query_rows, self.spec.query_rows)
            hidden = work.packet.hidden(len(batch))
            return work.project(mixed, batch, self.output, rows, hidden, len(rows), True)

        self.launch(batch, "finish", bind)

    def _pieces(self, batch: Batch) -> list[_Piece]:
        """In order, since each may see the last. A window's ring has room for one chunk."""
        causal, size = self.spec.causal, CHUNK if batch.mode == "prefill" else 1
        pieces = []
        for first in range(0, len(batch), size):
            cache, tokens = batch.caches[first], min(size, len(batch) - first)
            end = batch.positions[first] + tokens if causal else cache.source_length
            sees = CAUSAL if causal else end, end if batch.mode == "prefill" else 0
            pieces.append(_Piece(first, tokens, cache.states[self.name], *sees))
        return pieces

    def _bind_inputs(self, batch: Batch, rows: range) -> list[Launch]:
        work, spec, qkv = self.work, self.spec, self.work.buffers["qkv"]
        launches = work.project(self.source, batch, self.qkv, rows, qkv, spec.qkv_rows)
        if self.normalized_runs:
            grid, sizes = (self.normalized_runs, len(batch)), (spec.query_rows, spec.key_rows)
            norms = (PREPARATIONS.index(spec.norm.kind), float(spec.norm.epsilon), *self.head_norms)
            launches.append(
                self.gpu.bind("normalize_heads", grid, qkv, spec.qkv_rows, *sizes, *norms)
            )
        return launches

    def _bind_store(self, piece: _Piece) -> list[Launch]:
        grid = (-(-2 * self.spec.kv_heads // WARPS), piece.tokens)
        return [self._bind("store_heads", grid, piece)]

    @property
    def _token_parts(self) -> int:
        return min(MOST_SPLITS, -(-self.capacity // _SHORTEST_SPAN)) if self.splits else WARPS

    def _bind_token(self, piece: _Piece, stores: bool) -> list[Launch]:
        spec, parts = self.spec, self._token_parts
        if not self.splits:
            return [self._bind("attend", (spec.heads, 1), piece, parts, stores)]
        runs = -(-spec.heads // spec.kv_heads // (4 if spec.head_size <= 256 else 2))
        grid = (parts, spec.kv_heads * runs)
        return [self._bind("attend_split", grid, piece, parts, stores, _SHORTEST_SPAN)]

    def _bind_prompt(self, piece: _Piece, stores: bool) -> list[Launch]:
        spec, launches = self.spec, self._bind_store(piece) if stores else []
        if "prefill" in self.gpu.fast and self.width <= _WIDEST_TILED:
            most = 1 if spec.window else PROMPT_PARTS // 2
            span = -(-self.work.context // (most * _SHORTEST_SPAN)) * _SHORTEST_SPAN
            spans, rows = -(-piece.prompt_end // span), piece.tokens * spec.heads // spec.kv_heads
            grid, parts = (
                (-(-rows // (64 if self.width <= 128 else 32)), spans * spec.kv_heads),
                2 * spans,
            )
            launches.append(self._bind("attend_tiles", grid, piece, parts, span=span))
        else:
            launches.append(self._bind("attend", (spec.heads, piece.tokens), piece, parts := WARPS))
        return [*launches, self._bind_join(piece.first, piece.tokens, parts)]

    def _bind(
        self,
        kernel: str,
        grid: tuple[int, int],
        piece: _Piece,
        parts: int = 0,
        stores: bool = False,
        span: int = 0,
    ) -> Launch:
        work, spec = self.work, self.spec
        row, skipped = (0, piece.first) if piece.prompt_end else (piece.first, 0)
        qkv = work.buffers["qkv"][piece.first * spec.qkv_rows :]
        table = work.rotary_tables[spec.rotary] if spec.rotary else None
        partials = work.buffers["activations"][row * spec.heads * parts * (self.width + 2) :]
        arguments = (
            *(qkv, work.packet.positions[row:], skipped, piece.tokens),
            *(piece.state.bytes, spec.kv == "q8_0", self.capacity, table, spec.rotated),
            *(spec.qkv_rows, spec.heads, spec.kv_heads, spec.head_size),
            *(stores, piece.visible, spec.window),
            *(float(spec.scale), float(spec.score_growth), spec.growth_period),
            *(float(spec.score_cap), self.position_bias, spec.max_distance, span, parts, partials),
        )
        return self.gpu.bind(kernel, grid, *arguments, shared=SHARED_BYTES.get(kernel, 0))

    def _bind_join(self, first: int, tokens: int, parts: int) -> Launch:
        spec, buffers = self.spec, self.work.buffers
        gates = buffers["qkv"][(first + 1) * spec.qkv_rows - spec.query_rows :]
        heads = (buffers["activations"], parts, spec.head_size, spec.kv == "q8_0", self.sinks)
        output = (
            gates if spec.gated else None,
            spec.qkv_rows,
            buffers["mixed"][first * spec.query_rows :],
        )
        return self.gpu.bind("finish_heads", (spec.heads, tokens), *heads, *output)
