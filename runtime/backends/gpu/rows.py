"""The operations on rows that blocks are composed of, on a GPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...model.backend import Rows, Run
from ...model.batch import Batch
from ...model.blocks import Activation
from ...model.weights import Linear, Norm
from .card import Launch
from .launches import Launcher
from .source import ACTIVATIONS
from .workspace import Workspace


class GpuRows:
    """Weights are uploaded when an operation is made, not when it first runs."""

    def __init__(self, work: Workspace) -> None:
        self.work = work

    def normalize(self, norm: Norm | None, source: Rows, target: Rows) -> Run:
        inputs = self.work.source(source, norm)
        arguments = (*inputs.arguments, inputs.stride, *self.work.rows(target))
        return self._run(lambda batch: [self.work.gpu.bind("normalize", (len(batch),), *arguments)])

    def project(
        self, norm: Norm | None, linear: Linear, source: Rows, target: Rows, add: bool
    ) -> Run:
        work, inputs = self.work, self.work.source(source, norm)
        rest = (work.linear(linear), range(target.width), *work.rows(target), add)
        return self._run(lambda batch: work.project(inputs, batch, *rest))

    def add(self, source: Rows, target: Rows, factor: float) -> Run:
        return self._elementwise("add_scaled", target, 1.0, *self.work.rows(source), float(factor))

    def scale(self, rows: Rows, factor: float) -> Run:
        return self._elementwise("add_scaled", rows, float(factor), None, 0, 0.0)

    def activate(self, activation: Activation, gates: Rows, ups: Rows | None) -> Run:
        factors = self.work.rows(ups) if ups else (None, 0)
        return self._elementwise("activate_gates", gates, ACTIVATIONS.index(activation), *factors)

    def upload(self, values: Callable[[Batch], np.ndarray], target: Rows) -> Run:
        send = self.work.sender(target)
        return lambda batch: send(values(batch))

    def _elementwise(self, kernel: str, target: Rows, *arguments: Any) -> Run:
        bind = self.work.bind_elementwise
        return self._run(lambda batch: [bind(kernel, len(batch), target, *arguments)])

    def _run(self, bind: Callable[[Batch], list[Launch]]) -> Run:
        launcher = Launcher(self.work.gpu)
        return lambda batch: launcher.launch(batch, None, partial(bind, batch))
