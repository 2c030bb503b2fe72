"""Which device holds a batch's hidden states, and moving them to the one that needs them."""

import numpy as np

from ...model.batch import Batch
from ...model.blocks import CHUNK
from ..cpu.backend import CpuBackend
from .bus import Packet
from .workspace import Workspace


class HiddenStates:
    def __init__(self, cpu: CpuBackend) -> None:
        self._cpu = cpu
        self.holder: Workspace | None = None  # None is the CPU

    def load(self, batch: Batch, hidden: np.ndarray) -> None:
        self.holder, self._batch = None, batch
        self._put(hidden)

    def on_host(self) -> np.ndarray:
        return self._long if len(self._batch) > CHUNK else self._cpu.read()

    def move_to(self, work: Workspace | None, routing: np.ndarray | None = None) -> None:
        """Between two GPUs it goes through the host, as consumer cards do anyway."""
        if self.holder is work:
            return
        if self.holder:
            self.holder.bus.start_download(self._batch)
            self._put(self.within(self.holder.bus.finish_download()))
        if work:
            work.gpu.use()
            self.send(work, routing=routing)
        self.holder = work

    def send(
        self, work: Workspace, scores: np.ndarray | None = None, routing: np.ndarray | None = None
    ) -> None:
        work.bus.upload(self._batch, self.on_host(), scores, routing)

    def within(self, packet: Packet) -> np.ndarray:
        return packet.hidden(len(self._batch)).reshape(len(self._batch), -1)

    def _put(self, hidden: np.ndarray) -> None:
        batch = self._batch
        if len(batch) > CHUNK:  # of a long chunk the CPU computes at most the last token's logits
            self._long, hidden = hidden.copy(), hidden[-1:]
            batch = Batch(batch.mode, batch.caches[-1:], batch.positions[-1:], batch.tokens[-1:])
        self._cpu.load(batch, hidden)
