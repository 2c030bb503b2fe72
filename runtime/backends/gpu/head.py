"""The logits, from a GPU."""

import numpy as np

from ...model.batch import Batch
from ...model.weights import Linear, Matrix, Norm
from ...placement.gpu_memory import GPU_BATCH
from .card import Launch
from .launches import Launcher
from .workspace import Workspace


class GpuHead(Launcher):
    def __init__(self, work: Workspace, norm: Norm | None, matrix: Matrix) -> None:
        super().__init__(work.gpu)
        self.work, self.rows = work, range(matrix.rows)
        self.source, self.linear = work.normalized(norm), work.linear(Linear(matrix))
        self.pinned = work.gpu.cupyx.empty_pinned(GPU_BATCH * matrix.rows, np.float32)

    def logits(self, batch: Batch) -> np.ndarray:
        tokens = 1 if batch.mode == "prefill" else len(batch)
        logits, wanted = self.work.buffers["logits"], slice(tokens * len(self.rows))

        def bind() -> list[Launch]:
            last, output = self.source.from_token(len(batch) - tokens), (logits, len(self.rows))
            return self.work.project_rows(last, tokens, self.linear, self.rows, *output)

        self.launch(batch, None, bind)
        logits[wanted].get(stream=self.gpu.stream, out=self.pinned[wanted], blocking=False)
        self.gpu.synchronize()
        return self.pinned[wanted].reshape(tokens, -1)
