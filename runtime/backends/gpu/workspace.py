"""A GPU's buffers, and the products that blocks are made of."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ...model.backend import Rows
from ...model.batch import Batch
from ...model.blocks import FeedForwardSpec, RotarySpec
from ...model.formats import Format, blocks_in
from ...model.spec import ModelSpec
from ...model.weights import Linear, Norm
from ...placement.gpu_memory import longest_chunk, packet_middle, rotaries, scratch_buffers
from .bus import Bus
from .card import DeviceArray, Gpu, Launch
from .source import (
    ACTIVATIONS,
    ADD,
    FORMATS,
    PREPARATIONS,
    SET,
    SHARED_BYTES,
    THREADS,
    TILE,
    TILE_COLUMNS,
    TOGETHER,
    WARPS,
)
from .uploading import DeviceMatrix, Uploader

_MOST_STAGED_BYTES = 48_000  # of a block's 48 KiB of shared memory

Strided = tuple[DeviceArray, int]  # floats, and how far apart the tokens' are
Activation = tuple[int, float]  # the kernels' two arguments for an activation function

RELU: Activation = ACTIVATIONS.index("relu"), 0.0


def activation_of(spec: FeedForwardSpec) -> Activation:
    return ACTIVATIONS.index(spec.activation), float(spec.activation_threshold)


def _packed_floats(matrix: DeviceMatrix) -> int:
    """Of one token's input, as in inputs.cu."""
    blocks = blocks_in(matrix.width)
    return 32 * blocks if matrix.format == "f16" else 8 * blocks + -(-blocks // 4) * 4


@dataclass(frozen=True)
class Source:
    """Each token's input to a matrix, and what is done to it first."""

    values: DeviceArray
    stride: int
    width: int
    preparation: str = "plain"
    gain: DeviceArray | None = None
    bias: DeviceArray | None = None
    epsilon: float = 0.0

    @property
    def arguments(self) -> tuple[Any, ...]:
        preparation = PREPARATIONS.index(self.preparation)
        return self.values, self.width, preparation, self.gain, self.bias, self.epsilon

    def from_token(self, token: int) -> Source:
        return replace(self, values=self.values[token * self.stride :])


@dataclass(frozen=True)
class DeviceLinear:
    matrix: DeviceMatrix
    bias: DeviceArray | None


class Groups(NamedTuple):
    """A product's last arguments: each expert's tokens and neurons."""

    visits: DeviceArray | None = None
    members: DeviceArray | None = None
    experts: int = 1
    width: int = 0
    routing: DeviceArray | None = None


class Workspace:
    def __init__(self, gpu: Gpu, spec: ModelSpec, context: int) -> None:
        self.gpu, self.width, self.context = gpu, spec.hidden, context
        self.chunk, sizes = longest_chunk(spec, context), scratch_buffers(spec, context)
        self.buffers: dict[str, Any] = {name: gpu.allocate(*size) for name, size in sizes.items()}
        self.rotary_tables = self._upload_tables(rotaries(spec))
        self.bus = Bus(gpu, self.buffers["packet"], packet_middle(spec), spec.hidden)
        self.packet, self.uploader = self.bus.packet, Uploader(gpu, self.buffers)
        self._senders: dict[Rows, Callable[[np.ndarray], None]] = {}

    def _upload_tables(self, specs: list[RotarySpec]) -> dict[RotarySpec, DeviceArray]:
        tables, free = {}, self.buffers["rotary"]
        for spec in specs:
            values = spec.table(self.context).ravel()
            tables[spec], free = free[: values.size], free[values.size :]
            self.gpu.copy_in(tables[spec], values)
        return tables

    def sender(self, target: Rows) -> Callable[[np.ndarray], None]:
        """Uploads rows to a spare buffer, spoiling the rest of each. Layers share its memory."""
        if target in self._senders:
            return self._senders[target]
        (buffer, stride), gpu = self.rows(target), self.gpu
        pinned = gpu.cupyx.empty_pinned(self.chunk * stride, np.float32)
        gpu.use()
        sent = gpu.event()

        def send(values: np.ndarray) -> None:
            sent.synchronize()
            pinned.reshape(self.chunk, stride)[: len(values), : target.width] = values
            span = slice((len(values) - 1) * stride + target.width)
            buffer[span].set(pinned[span], stream=gpu.stream)
            gpu.stream.record(sent)

        return self._senders.setdefault(target, send)

    def linear(self, linear: Linear, rows: int | None = None) -> DeviceLinear:
        """With all of its bias, but only its first `rows` rows."""
        rows = linear.matrix.rows if rows is None else rows
        return DeviceLinear(self.uploader.keep(linear.matrix, rows), self.gpu.vector(linear.bias))

    def norm_vectors(self, norm: Norm) -> tuple[DeviceArray, DeviceArray | None]:
        return self.gpu.vector(norm.gain), self.gpu.vector(norm.bias)

    def rows(self, rows: Rows) -> Strided:
        is_hidden = rows.buffer == "hidden"
        buffer = self.packet.hidden(self.chunk) if is_hidden else self.buffers[rows.buffer]
        return buffer, buffer.nbytes // (4 * self.chunk)

    def source(self, rows: Rows, norm: Norm | None) -> Source:
        values, stride = self.rows(rows)
        if norm is None:
            return Source(values, stride, rows.width)
        (gain, bias), epsilon = self.norm_vectors(norm), float(norm.spec.epsilon)
        return Source(values, stride, rows.width, norm.spec.kind, gain, bias, epsilon)

    def normalized(self, norm: Norm | None, width: int = 0) -> Source:
        """The hidden states, or the first `width` of each token's."""
        return self.source(Rows("hidden", width or self.width), norm)

    def bind_elementwise(self, kernel: str, tokens: int, target: Rows, *arguments: Any) -> Launch:
        grid = (-(-target.width // THREADS), tokens)
        return self.gpu.bind(kernel, grid, *self.rows(target), target.width, *arguments)

    def pack(self, source: Source, tokens: int, format: Format) -> Launch:
        arguments = (*source.arguments, source.stride, FORMATS.index(format))
        return self.gpu.bind("pack_inputs", (tokens,), *arguments, self.buffers["inputs"])

    def packed_for(self, matrix: DeviceMatrix) -> Strided:
        """What `pack` leaves."""
        return self.buffers["inputs"], _packed_floats(matrix)

    def project(
        self,
        source: Source,
        batch: Batch,
        linear: DeviceLinear,
        rows: range,
        output: DeviceArray,
        stride: int,
        add: bool = False,
    ) -> list[Launch]:
        """output[token * stride + row] for those rows."""
        tokens, matrix = len(batch), linear.matrix
        if batch.mode != "prefill":
            return self.project_rows(source, tokens, linear, rows, output, stride, add)
        ends, outcome = (self.packed_for(matrix), (output, stride)), ADD if add else SET
        product = self.multiply(*ends, tokens, linear, rows, outcome=outcome)
        return [self.pack(source, tokens, matrix.format), product]

    def project_rows(
        self,
        source: Source,
        tokens: int,
        linear: DeviceLinear,
        rows: range,
        output: DeviceArray,
        stride: int,
        add: bool = False,
    ) -> list[Launch]:
        """The same, by the decoding kernels."""
        matrix = (*linear.matrix.arguments, linear.bias, rows.start, rows.stop)
        return self.bind_rows(
            "project", source, tokens, len(rows), linear, *matrix, add, output, stride
        )

    def bind_rows(
        self, kernel: str, source: Source, tokens: int, rows: int, linear: DeviceLinear, *rest: Any
    ) -> list[Launch]:
        """A kernel of decode.cu, or its form for batches. All its blocks fit the card at once."""
        blocks = min(2 * self.gpu.processors, -(-rows // WARPS))
        staged = 4 * _packed_floats(linear.matrix)
        if tokens == 1 and staged <= _MOST_STAGED_BYTES:
            return [self.gpu.bind(kernel, (blocks,), *source.arguments, *rest, shared=staged)]
        grid, inputs = (
            (blocks, -(-tokens // TOGETHER)),
            (self.buffers["inputs"], source.width, tokens),
        )
        product = self.gpu.bind(f"{kernel}_batch", grid, *inputs, *rest)
        return [self.pack(source, tokens, linear.matrix.format), product]

    def multiply(
        self,
        inputs: Strided,
        outputs: Strided,
        tokens: int,
        linear: DeviceLinear,
        rows: range,
        down: bool = False,
        outcome: int = SET,
        activation: Activation = RELU,  # if the outcome has one
        groups: Groups | None = None,
    ) -> Launch:
        """A product of prompt.cu. For `down`, the matrix is transposed."""
        matrix, groups = linear.matrix, groups or Groups()
        kind = "down" if down else "f16" if matrix.format == "f16" else "quantized"
        kernel = f"multiply_{kind if 'prefill' in self.gpu.fast else 'floats'}"
        columns = matrix.width if down else min(len(rows), groups.width or len(rows))
        # An expert mostly has few of the tokens, and a block that finds none has still cost time.
        token_tiles = -(-tokens // (TILE * min(groups.experts, 8)))
        grid = (token_tiles, groups.experts * -(-columns // TILE_COLUMNS))
        weights = (*matrix.arguments, matrix.width, linear.bias, rows.start, rows.stop, down)
        arguments = (*inputs, tokens, *weights, outcome, *activation, *outputs, *groups)
        return self.gpu.bind(kernel, grid, *arguments, shared=SHARED_BYTES["multiply"])
