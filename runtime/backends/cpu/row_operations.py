"""A device's operations on rows, bound to their native code."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ...jit.native import Native
from ...model.backend import Rows, Run
from ...model.batch import Batch
from ...model.blocks import Activation
from ...model.weights import (
    Linear,
    Norm,
)
from . import records, steps
from .elementwise import ACTIVATIONS
from .records import Structure, address_of, matrix_fields, norm_fields
from .workspace import Workspace


class RowOperations:
    def __init__(self, work: Workspace) -> None:
        self.work = work

    def normalize(self, norm: Norm | None, source: Rows, target: Rows) -> Run:
        return self._step(steps.run_elementwise, steps.NORMALIZE, source, target, norm)

    def project(
        self, norm: Norm | None, linear: Linear, source: Rows, target: Rows, add: bool
    ) -> Run:
        return self._step(steps.run_projection, add, source, target, norm, linear)

    def add(self, source: Rows, target: Rows, factor: float) -> Run:
        return self._step(steps.run_elementwise, steps.ADD, source, target, factor=factor)

    def scale(self, rows: Rows, factor: float) -> Run:
        return self._step(steps.run_elementwise, steps.SCALE, None, rows, factor=factor)

    def activate(self, activation: Activation, gates: Rows, ups: Rows | None) -> Run:
        number = ACTIVATIONS.index(activation)
        return self._step(steps.run_elementwise, steps.ACTIVATE, ups, gates, activation=number)

    def upload(self, values: Callable[[Batch], np.ndarray], target: Rows) -> Run:
        rows = self.work.buffers[target.buffer][:, : target.width]
        return lambda batch: np.copyto(rows[: len(batch)], values(batch))

    def _step(
        self,
        function: Native,
        argument: int,
        source: Rows | None,
        target: Rows,
        norm: Norm | None = None,
        linear: Linear | None = None,
        **fields: float,
    ) -> Run:
        def buffer(rows: Rows) -> tuple[int, int]:
            memory = self.work.buffers[rows.buffer]
            return address_of(memory), memory.strides[0]

        step = Structure(
            records.STEP,
            owner=(norm, linear),
            width=target.width,
            source=buffer(source) if source else (0, 0),
            target=buffer(target),
            norm=norm_fields(norm),
            matrix=matrix_fields(linear, "dot"),
            **fields,
        )
        run = self.work.bind(function, step)
        return lambda _: run(argument)
