"""A GPU's buffers, the transfers to and from them, and the products that blocks are made of."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...model.backend import Rows
from ...model.blocks import CHUNK, FeedForwardSpec, RotarySpec
from ...model.formats import BLOCK, Format, blocks_in
from ...model.spec import ModelSpec
from ...model.weights import Linear, Norm
from ...placement.gpu_memory import most_neurons, rotaries, scratch_buffers
from .card import DeviceArray, DeviceMatrix, Gpu, Launch
from .source import ACTIVATIONS, ADD, FORMATS, PREPARATIONS, SET, THREADS, TILE, WARPS

_ROWS_PER_WARP, _MOST_BLOCKS = 4, 512  # each block stages the input, so it should have work to do
_MOST_STAGED_BYTES = 48_000  # of a block's 48 KiB of shared memory

Activation = tuple[int, float]  # the kernels' two arguments for an activation function

RELU: Activation = ACTIVATIONS.index("relu"), 0.0


def activation_of(spec: FeedForwardSpec) -> Activation:
    return ACTIVATIONS.index(spec.activation), float(spec.activation_threshold)


def _staged_bytes(matrix: DeviceMatrix) -> int:
    return blocks_in(matrix.width) * (4 * BLOCK if matrix.format == "f16" else BLOCK + 4)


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


@dataclass(frozen=True)
class Packet:
    """Views of what crosses the bus, on either side of it.

    It is [gates | scores | position | hidden states | routing], with no gaps whatever the FFN's
    size, so that any transfer is one slice around the position and the hidden states. Of experts'
    gates and scores only the routed ones cross, `packed` behind the routing of their one token.
    """

    whole: Any
    middle: int  # where the position is
    width: int

    def gates(self, neurons: int) -> Any:
        return self.whole[self.middle - 2 * neurons : self.middle - neurons]

    def scores(self, neurons: int) -> Any:
        return self.whole[self.middle - neurons : self.middle]

    @property
    def position(self) -> Any:
        return self.whole[self.middle : self.middle + 1]

    def hidden(self, tokens: int) -> Any:
        return self.span(tokens)[1:]

    def routing(self, tokens: int, experts: int) -> Any:
        return self.span(tokens, 0, experts)[1 + tokens * self.width :]

    def packed(self, spec: FeedForwardSpec, index: int) -> Any:
        """The first or second list of a value for each routed neuron."""
        start = spec.expert_count + index * spec.routed_neurons
        return self.routing(1, start + spec.routed_neurons)[start:]

    def span(self, tokens: int, before: int = 0, after: int = 0) -> Any:
        """From `before` floats ahead of the position, to `after` for each token past the states."""
        return self.whole[self.middle - before : self.middle + 1 + tokens * (self.width + after)]


class Workspace:
    def __init__(self, gpu: Gpu, spec: ModelSpec, context: int) -> None:
        self.gpu, self.width, self.context = gpu, spec.hidden, context
        sizes = scratch_buffers(spec, context)
        self.buffers: dict[str, Any] = {name: gpu.allocate(*size) for name, size in sizes.items()}
        self.rotary_tables = self._upload_tables(rotaries(spec))
        pinned = [gpu.cupyx.empty_pinned(*sizes["packet"]) for _ in range(2)]
        self.packet, self._outgoing, self._incoming = (
            Packet(whole, 2 * most_neurons(spec), spec.hidden)
            for whole in (self.buffers["packet"], *pinned)
        )
        self._uploaded, self._downloaded = (
            gpu.cupy.cuda.Event(disable_timing=True) for _ in range(2)
        )
        self._senders: dict[Rows, Callable[[np.ndarray], None]] = {}

    def _upload_tables(self, specs: list[RotarySpec]) -> dict[RotarySpec, DeviceArray]:
        tables, free = {}, self.buffers["rotary"]
        for spec in specs:
            values = spec.table(self.context).ravel()
            tables[spec], free = free[: values.size], free[values.size :]
            self.gpu.copy_in(tables[spec], values)
        return tables

    def upload(
        self,
        hidden: np.ndarray,
        start: int,
        scores: np.ndarray | None = None,
        routing: np.ndarray | None = None,
    ) -> None:
        self._uploaded.synchronize()  # the last upload may still be reading the pinned buffer
        outgoing, tokens, neurons, experts = self._outgoing, len(hidden), 0, 0
        outgoing.hidden(tokens)[:], outgoing.position[0] = hidden.ravel(), start
        if scores is not None:
            neurons = scores.size
            outgoing.scores(neurons)[:] = scores
        if routing is not None:
            experts = routing.shape[1]
            outgoing.routing(tokens, experts)[:] = routing.ravel()
        span = tokens, neurons, experts
        self.packet.span(*span).set(outgoing.span(*span), stream=self.gpu.stream)
        self.gpu.stream.record(self._uploaded)

    def sender(self, target: Rows) -> Callable[[np.ndarray], None]:
        """Uploads rows to a spare buffer, spoiling the rest of each. Layers share its memory."""
        if target in self._senders:
            return self._senders[target]
        (buffer, stride), gpu = self.rows(target), self.gpu
        pinned = gpu.cupyx.empty_pinned(CHUNK * stride, np.float32)
        gpu.use()
        sent = gpu.cupy.cuda.Event(disable_timing=True)

        def send(values: np.ndarray) -> None:
            sent.synchronize()
            pinned.reshape(CHUNK, stride)[: len(values), : target.width] = values
            span = slice((len(values) - 1) * stride + target.width)
            buffer[span].set(pinned[span], stream=gpu.stream)
            gpu.stream.record(sent)

        return self._senders.setdefault(target, send)

    def start_download(self, tokens: int, before: int = 0, after: int = 0) -> None:
        """Of that `Packet.span`."""
        stream, span = self.gpu.stream, (tokens, before, after)
        self.packet.span(*span).get(stream=stream, out=self._incoming.span(*span), blocking=False)
        stream.record(self._downloaded)

    def flush(self) -> None:
        """Windows holds launches back until something asks about them."""
        _ = self.gpu.stream.done

    def finish_download(self) -> Packet:
        """Waits for the download only, not for what was launched after it."""
        self._downloaded.synchronize()
        return self._incoming

    def linear(self, linear: Linear, rows: int | None = None) -> DeviceLinear:
        """With all of its bias, but only its first `rows` rows."""
        rows = linear.matrix.rows if rows is None else rows
        matrix = self.gpu.matrix(linear.matrix, rows, self.buffers["staging"])
        return DeviceLinear(matrix, self.gpu.vector(linear.bias))

    def norm_vectors(self, norm: Norm) -> tuple[DeviceArray, DeviceArray | None]:
        return self.gpu.vector(norm.gain), self.gpu.vector(norm.bias)

    def rows(self, rows: Rows) -> tuple[DeviceArray, int]:
        """Their buffer, and how far apart its tokens are."""
        is_hidden = rows.buffer == "hidden"
        buffer = self.packet.hidden(CHUNK) if is_hidden else self.buffers[rows.buffer]
        return buffer, buffer.nbytes // (4 * CHUNK)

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

    def bind_rows(self, kernel: str, rows: int, matrix: DeviceMatrix, *arguments: Any) -> Launch:
        """A one-token kernel that stages its input and gives each of `rows` rows to a warp."""
        grid = min(_MOST_BLOCKS, -(-rows // (WARPS * _ROWS_PER_WARP)))
        return self.gpu.bind(kernel, (grid,), *arguments, shared=_staged_bytes(matrix))

    def project(
        self,
        source: Source,
        tokens: int,
        linear: DeviceLinear,
        rows: range,
        output: DeviceArray,
        stride: int = 0,
        add: bool = False,
    ) -> list[Launch]:
        """output[token * stride + row] for those rows."""
        matrix = linear.matrix
        if tokens == 1 and _staged_bytes(matrix) <= _MOST_STAGED_BYTES:
            arguments = (*matrix.arguments, linear.bias, rows.start, rows.stop, add, output)
            return [self.bind_rows("project", len(rows), matrix, *source.arguments, *arguments)]
        inputs = (self.buffers["inputs"], matrix.width, tokens, matrix.width)
        product = self.multiply(inputs, linear, rows, ADD if add else SET, output, stride)
        return [self.prepare(source, tokens, matrix.format), product]

    def prepare(
        self,
        source: Source,
        tokens: int,
        format: Format,
        output: tuple[DeviceArray, int] | None = None,  # with its stride; by default `inputs`
    ) -> Launch:
        target = output or (self.buffers["inputs"], source.width)
        arguments = (*source.arguments, source.stride, FORMATS.index(format), *target)
        return self.gpu.bind("prepare", (tokens,), *arguments)

    def multiply(
        self,
        inputs: tuple[DeviceArray, int, int, int],  # with their stride, tokens and depth
        linear: DeviceLinear,
        columns: range,
        outcome: int,
        output: DeviceArray,
        stride: int,
        transposed: bool = False,
        activation: Activation = RELU,  # if the outcome has one
    ) -> Launch:
        grid = (-(-len(columns) // TILE), -(-inputs[2] // TILE))
        matrix = (*linear.matrix.arguments, linear.bias, columns.start, columns.stop, transposed)
        return self.gpu.bind(
            "multiply", grid, *inputs, *matrix, outcome, *activation, output, stride
        )

    def streamed_rows(self, linear: Linear) -> int:
        """How many rows `stream` takes at once."""
        return self.buffers["staging"].nbytes // linear.matrix.row_bytes

    def stream(self, linear: Linear, rows: slice) -> DeviceMatrix:
        """Rows that live in RAM, valid until the next call."""
        payload, scales = self.buffers["streamed_payload"], self.buffers["streamed_scales"]
        self.gpu.repack(linear.matrix, rows, self.buffers["staging"], payload, scales)
        return DeviceMatrix(payload, scales, linear.matrix.format, linear.matrix.width)
