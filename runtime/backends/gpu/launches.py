"""Blocks on a GPU only queue work. Decoding's launches are bound once and reused."""

from collections.abc import Callable, Hashable

from ...model.batch import Batch
from .card import Gpu, Launch


class Launcher:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._bound: dict[Hashable, list[Launch]] = {}

    def launch(self, batch: Batch, key: Hashable, bind: Callable[[], list[Launch]]) -> None:
        """`bind` may depend on the key, and on the batch's length and mode."""
        if batch.mode == "prefill":
            return self.gpu.run(bind())
        key = key, len(batch), batch.mode
        if key not in self._bound:
            self._bound[key] = bind()
        self.gpu.repeat(self._bound[key])
