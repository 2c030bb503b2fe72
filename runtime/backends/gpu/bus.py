"""The hidden states, and what goes with them, between the host and a GPU."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...model.batch import Batch
from ...model.blocks import FeedForwardSpec
from ...placement.gpu_memory import GPU_BATCH
from .card import DeviceArray, Gpu
from .launches import Launcher
from .source import THREADS


@dataclass(frozen=True)
class Packet:
    """Views of what crosses the bus, on either side of it. Each has a row for each token.

    It is [gates | scores | positions | hidden states | routing], with no gaps whatever the FFN's
    size, so that any transfer is one slice around the positions and the hidden states. Of experts'
    gates and scores only the routed ones cross, `packed` behind the routing.
    """

    whole: Any
    middle: int  # where the positions are
    width: int

    def gates(self, tokens: int, neurons: int) -> Any:
        return self.span(tokens, 2 * neurons)[: tokens * neurons]

    def scores(self, tokens: int, neurons: int) -> Any:
        return self.span(tokens, neurons)[: tokens * neurons]

    @property
    def positions(self) -> Any:
        """Of each decoded row, or of a prompt's first."""
        return self.span(0)

    def hidden(self, tokens: int) -> Any:
        return self.span(tokens)[GPU_BATCH:]

    def routing(self, tokens: int, experts: int) -> Any:
        return self.span(tokens, 0, experts)[GPU_BATCH + tokens * self.width :]

    def packed(self, tokens: int, spec: FeedForwardSpec, index: int) -> Any:
        """The first or second list of a value for each routed neuron."""
        start = spec.expert_count + index * spec.routed_neurons
        return self.routing(tokens, start + spec.routed_neurons)[tokens * start :]

    def span(self, tokens: int, before: int = 0, after: int = 0) -> Any:
        """With so many floats for each token ahead of the positions, and past the states."""
        stop = self.middle + GPU_BATCH + tokens * (self.width + after)
        return self.whole[self.middle - tokens * before : stop]


class Bus(Launcher):
    """A graph cannot hold CuPy's copies, so there a kernel reads or writes the pinned memory."""

    def __init__(self, gpu: Gpu, buffer: DeviceArray, middle: int, width: int) -> None:
        super().__init__(gpu)
        pinned = (gpu.cupyx.empty_pinned(buffer.nbytes // 4, np.float32) for _ in range(2))
        self.packet, self._outgoing, self._incoming = (
            Packet(whole, middle, width) for whole in (buffer, *pinned)
        )
        self.uploaded, self.downloaded = gpu.event(), gpu.event()
        self._wait_for_upload: Callable[[], None] | None = None  # if it may still be reading

    def upload(
        self,
        batch: Batch,
        hidden: np.ndarray,
        scores: np.ndarray | None = None,
        routing: np.ndarray | None = None,  # and any packed lists
    ) -> None:
        if self._wait_for_upload:
            self._wait_for_upload()
        outgoing, tokens, positions = self._outgoing, len(batch), batch.positions[:GPU_BATCH]
        outgoing.hidden(tokens)[:], outgoing.positions[: len(positions)] = hidden.ravel(), positions
        before, after = (0 if rows is None else rows.size // tokens for rows in (scores, routing))
        if scores is not None:
            outgoing.scores(tokens, before)[:] = scores.ravel()
        if routing is not None:
            outgoing.routing(tokens, after)[:] = routing.ravel()
        span = tokens, before, after
        if self._replays(batch):
            self._copy(batch, outgoing, self.packet, span)
            self._wait_for_upload = self.gpu.synchronize
        else:
            self.packet.span(*span).set(outgoing.span(*span), stream=self.gpu.stream)
            self._wait_for_upload = self.gpu.stream.record(self.uploaded).synchronize

    def start_download(self, batch: Batch, before: int = 0, after: int = 0) -> None:
        """Of that `Packet.span`."""
        span = len(batch), before, after
        if self._replays(batch):
            self._copy(batch, self.packet, self._incoming, span)
        else:
            target = self._incoming.span(*span)
            self.packet.span(*span).get(stream=self.gpu.stream, out=target, blocking=False)
        self.gpu.stream.record(self.downloaded)

    def finish_download(self) -> Packet:
        """Waits for the download only, not for what was launched after it."""
        self.downloaded.synchronize()
        self._wait_for_upload = None
        return self._incoming

    def _replays(self, batch: Batch) -> bool:
        return batch.mode != "prefill" and "graphs" in self.gpu.fast

    def _copy(self, batch: Batch, source: Packet, target: Packet, span: tuple[int, ...]) -> None:
        def bind() -> list[Any]:
            ends = source.span(*span), target.span(*span)
            count = ends[0].nbytes // 4
            grid, addresses = (-(-count // THREADS),), map(self.gpu.mapped, ends)
            return [self.gpu.bind("copy_words", grid, *addresses, count, 0)]

        self.launch(batch, (source is self.packet, span), bind)
