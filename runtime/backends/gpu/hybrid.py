"""Runs each block where the placement puts it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....solver.cost import Choice, keeps_together
from ....solver.hardware import Hardware
from ...model.backend import Attention, FeedForward, Head, Mixer, Rows, Run
from ...model.batch import Batch
from ...model.blocks import CHUNK, Activation
from ...model.cache import State
from ...model.traffic import Adapting, SlowTier, Traffic, traffic_of
from ...model.weights import (
    AttentionWeights,
    FeedForwardWeights,
    Linear,
    Matrix,
    MixerWeights,
    Norm,
)
from ...placement.gpu_memory import GPU_BATCH, longest_chunk
from ...placement.stored import APART, lenders
from ..cpu.backend import CpuBackend
from . import driver
from .adapting import Swapper
from .attention import GpuAttention
from .card import Gpu
from .graphs import has_graphs
from .head import GpuHead
from .hidden import HiddenStates
from .mixers import GpuMixer
from .paths import ALL_FAST
from .rows import GpuRows
from .split_ffn import SplitFeedForward, Waits
from .tally import Tally
from .workspace import Workspace

_STREAMED_PIECE = 512  # tokens between other streams' steps, if each piece copies the cold weights


class HybridBackend:
    def __init__(
        self,
        cpu: CpuBackend,
        choices: list[Choice],
        planned: dict[int, int],
        hardware: Hardware,
        fast: frozenset[str] = ALL_FAST,
        frequencies: Sequence[np.ndarray | None] = (),
        adapt: bool = False,
    ) -> None:
        """`planned` is the bytes to allocate on each GPU. To `adapt`, it needs the `frequencies`:
        for each step, how often calibration routed to each neuron, or else selected it."""
        if not keeps_together(choices, lenders(cpu.spec)):
            raise ValueError(APART)
        self.cpu, self.choices, self.hardware, self.context = cpu, choices, hardware, cpu.context
        self.fast = fast if has_graphs(driver.load().cupy.cuda.runtime) else fast - {"graphs"}
        self.workspaces = {
            index: Workspace(Gpu(index, size, self.fast), cpu.spec, cpu.context)
            for index, size in planned.items()
        }
        self.hidden, self.from_ram = HiddenStates(cpu), Traffic()
        self.frequencies = frequencies or [None] * len(choices)
        self.adapts = adapt and "streaming" in self.fast and not any(c.spill for c in choices)
        self.swappers = {i: Swapper(work, self.from_ram) for i, work in self.workspaces.items()}
        self.on_cpu: list[Tally] = []  # of the FFNs that no GPU has a part in
        self.waits: Waits | None = None  # set this to measure them, at some cost in speed
        self.streams_from = 0.0  # from so many tokens, a prompt needs none of the CPU's neurons
        # The CPU's buffers hold a short chunk, and so do rings that a later layer is yet to read.
        borrows_a_ring = any(own.window and own.lender is not None for own in cpu.spec.attentions)
        on_gpus = all(choice.dense_on_gpu for choice in choices[:-1]) and not borrows_a_ring
        long = on_gpus and "streaming" in self.fast
        self._longest = longest_chunk(cpu.spec, cpu.context) if long else CHUNK

    def piece(self, alone: bool) -> int:
        chunk = self._longest if self.streams_from <= self._longest else CHUNK
        if alone:
            return chunk
        if 0 < self.streams_from <= chunk and "streaming" in self.fast:
            return min(chunk, max(_STREAMED_PIECE, int(self.streams_from) + 1))
        return self.cpu.piece(alone) if self.streams_from else CHUNK

    def split(self, batch: Batch) -> Iterator[Batch]:
        rows = GPU_BATCH if "batches" in self.fast else 1
        for piece in batch.split(self._longest, rows):
            yield from [piece] if len(piece) >= self.streams_from else piece.split(CHUNK, rows)

    def load(self, batch: Batch, hidden: np.ndarray) -> None:
        for swapper in self.swappers.values():
            swapper.before(batch)
        for tally in self.on_cpu if batch.mode != "prefill" else ():
            tally.expect(len(batch), batch.mode == "sparse")
        self.hidden.load(batch, hidden)

    def read(self) -> np.ndarray:
        self.hidden.move_to(None)
        return self.hidden.on_host()

    def synchronize(self) -> None:
        if self.hidden.holder:
            self.hidden.holder.gpu.synchronize()

    def device(self, step: int) -> _Device:
        return _Device(self, step)

    @property
    def traffic(self) -> Mapping[SlowTier, Traffic]:
        return {"ram": self.from_ram, **traffic_of(self.cpu)}

    def start_afresh(self) -> None:
        for own in *self.swappers.values(), self.cpu:
            if isinstance(own, Adapting):
                own.start_afresh()


class _Device:
    def __init__(self, backend: HybridBackend, step: int) -> None:
        choice, cpu, self.frequencies = (
            backend.choices[step],
            backend.cpu.device(step),
            backend.frequencies[step],
        )
        self.backend, self.choice, self.cpu = backend, choice, cpu
        self.work = backend.workspaces[choice.gpu] if choice.dense_on_gpu else None
        self.takes_shortcuts = not self.work
        self.rows = GpuRows(self.work) if self.work else cpu

    def attention(self, weights: AttentionWeights) -> Attention:
        work = self.work
        block = GpuAttention(work, weights) if work else self.cpu.attention(weights)
        return _Fetching(self.backend.hidden, work, block)

    def feed_forward(self, weights: FeedForwardWeights) -> FeedForward:
        backend = self.backend
        if not self.choice.uses_gpu:
            backend.streams_from = np.inf
            if self.choice.cut:  # an encoder has none, and decodes nothing
                backend.on_cpu.append(
                    Tally(weights, self.choice.cut, self.frequencies, backend.from_ram)
                )
            return _Fetching(backend.hidden, None, self.cpu.feed_forward(weights))
        ffn = SplitFeedForward(backend, weights, self.choice, self.cpu, self.frequencies)
        backend.streams_from = max(backend.streams_from, ffn.streams_from)
        return ffn

    def mixer(self, weights: MixerWeights) -> Mixer:
        block = GpuMixer(self.work, weights) if self.work else self.cpu.mixer(weights)
        return _Fetching(self.backend.hidden, self.work, block)

    def head(self, norm: Norm | None, matrix: Matrix) -> Head:
        work = self.work
        block = GpuHead(work, norm, matrix) if work else self.cpu.head(norm, matrix)
        return _Fetching(self.backend.hidden, work, block)

    def normalize(self, norm: Norm | None, source: Rows, target: Rows) -> Run:
        return self._fetching(self.rows.normalize(norm, source, target))

    def project(
        self, norm: Norm | None, linear: Linear, source: Rows, target: Rows, add: bool
    ) -> Run:
        return self._fetching(self.rows.project(norm, linear, source, target, add))

    def add(self, source: Rows, target: Rows, factor: float) -> Run:
        return self._fetching(self.rows.add(source, target, factor))

    def scale(self, rows: Rows, factor: float) -> Run:
        return self._fetching(self.rows.scale(rows, factor))

    def activate(self, activation: Activation, gates: Rows, ups: Rows | None) -> Run:
        return self._fetching(self.rows.activate(activation, gates, ups))

    def upload(self, values: Callable[[Batch], np.ndarray], target: Rows) -> Run:
        return self._fetching(self.rows.upload(values, target))

    def _fetching(self, run: Run) -> Run:
        """The spare buffers stay behind when the hidden states move: only this step uses them."""

        def fetch_and_run(batch: Batch) -> None:
            self.backend.hidden.move_to(self.work)
            run(batch)

        return fetch_and_run


@dataclass
class _Fetching:
    """A block on one device, which fetches the hidden states before each of its operations."""

    hidden: HiddenStates
    work: Workspace | None
    block: Any

    def new_state(self) -> State:
        return self.block.new_state()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        operation = getattr(self.block, name)

        def fetch_and_run(*arguments: Any) -> Any:
            self.hidden.move_to(self.work)
            return operation(*arguments)

        return fetch_and_run
