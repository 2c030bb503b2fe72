"""Mixers on a GPU: a short convolution, Mamba-2 and Gated DeltaNet."""

from __future__ import annotations

from functools import partial

import numpy as np

from ...model.backend import Rows
from ...model.batch import Batch
from ...model.mixers import DeltaNetSpec, MixerSpec, RecurrentSpec
from ...model.weights import MixerWeights
from .card import DeviceArray, Gpu, Launch
from .driver import CudaUnavailable
from .launches import Launcher
from .source import THREADS
from .workspace import Workspace

WIDEST_KEY, KEY_LANES = 256, 8  # as in mixers.cu
MOST_TAPS = 48  # a block's recent inputs then fill its 48 KiB of shared memory


def check_mixer(spec: MixerSpec) -> None:
    if spec.taps > MOST_TAPS or (isinstance(spec, RecurrentSpec) and spec.key_size > WIDEST_KEY):
        raise CudaUnavailable(
            f"The CUDA kernels take convolutions of up to {MOST_TAPS} taps, and recurrent keys "
            f"up to {WIDEST_KEY} wide. Use --device cpu for this model."
        )


class GpuFloats:
    """One mixer's state, laid out as mixers.cu says. A convolution of one tap has none."""

    def __init__(self, gpu: Gpu, count: int) -> None:
        self.gpu, self.count = gpu, count
        self.floats: DeviceArray = gpu.allocate(count, np.float32)

    def copy_from(self, other: GpuFloats, length: int) -> None:
        if self.count:
            self.gpu.use()
            grid = (-(-self.count // THREADS),)
            self.gpu.run(
                [self.gpu.bind("copy_words", grid, other.floats, self.floats, self.count, 0)]
            )

    def save(self, length: int) -> np.ndarray:
        self.gpu.use()
        return self.floats.get(stream=self.gpu.stream) if self.count else np.empty(0, np.float32)

    def load(self, saved: np.ndarray) -> None:
        if self.count:
            self.gpu.copy_in(self.floats, saved)


class GpuMixer(Launcher):
    def __init__(self, work: Workspace, weights: MixerWeights) -> None:
        super().__init__(work.gpu)
        self.work = work
        self.spec, self.name, vector = weights.spec, weights.name, work.gpu.vector
        check_mixer(self.spec)
        self.convolution = vector(weights.convolution), vector(weights.convolution_bias)
        self.by_head = vector(weights.step_bias), vector(weights.rates), vector(weights.skips)
        self.gain = vector(weights.inner_gain)

    def new_state(self) -> GpuFloats:
        return GpuFloats(self.work.gpu, self.spec.state_floats)

    def mix(self, batch: Batch) -> None:
        """Decoded rows take turns, since each has its own state, or needs the last one's."""
        tokens = len(batch) if batch.mode == "prefill" else 1
        for row in range(0, len(batch), tokens):
            state = batch.caches[row].states[self.name]
            self.launch(batch, (row, state), partial(self._bind, row, tokens, state.floats))

    def _bind(self, row: int, tokens: int, state: DeviceArray) -> list[Launch]:
        work, spec, bind, start = (
            self.work,
            self.spec,
            self.gpu.bind,
            self.work.packet.positions[row:],
        )
        first, stride = work.rows(Rows("first", spec.input_rows))
        inputs, outputs = first[row * stride :], work.buffers["second"][row * stride :]
        chunk = (inputs, stride, tokens)

        def convolve(into: DeviceArray | None) -> Launch:
            arguments = (*chunk, spec.channels, spec.taps, *self.convolution, state, start, into)
            grid = (-(-spec.channels // THREADS),)
            return bind("convolve", grid, *arguments, shared=4 * THREADS * spec.taps)

        if not isinstance(spec, RecurrentSpec):
            return [convolve(outputs)]
        grid = (-(-spec.value_size * KEY_LANES // THREADS), spec.heads)
        sizes = (spec.groups, spec.key_size, spec.value_size)
        matrices = state[(spec.taps - 1) * spec.channels :]
        gates = (inputs[spec.channels :], isinstance(spec, DeltaNetSpec))
        norm = (outputs, stride, spec.norm_size, *gates, self.gain, float(spec.norm.epsilon))
        return [
            convolve(None),
            bind("scan", grid, *chunk, *sizes, *self.by_head, matrices, start, outputs),
            bind("gate_outputs", (spec.inner // spec.norm_size, tokens), *norm),
        ]
