"""A GPU's buffers, the transfers to and from them, and the products that blocks are made of."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..architecture import Architecture
from ..model.backend import rotary_table
from ..model.formats import BLOCK, blocks_in, row_bytes, widened
from ..model.weights import Linear, Norm
from .gpu import DeviceArray, DeviceMatrix, Gpu, Launch
from .memory import packet_floats, scratch_buffers
from .source import ACTIVATIONS, ADD, FORMATS, PREPARATIONS, SET, TILE, WARPS

_ROWS_PER_WARP, _MOST_BLOCKS = 4, 512  # each block stages the input, so it should have work to do

Source = tuple[Any, ...]  # the kernels' six arguments that describe an input


@dataclass(frozen=True)
class DeviceLinear:
    matrix: DeviceMatrix
    bias: DeviceArray | None


@dataclass(frozen=True)
class Packet:
    """Views of what crosses the bus, on either side of it."""

    whole: Any
    neurons: int
    width: int
    experts: int

    @property
    def gates(self) -> Any:
        return self.whole[: self.neurons]

    @property
    def scores(self) -> Any:
        return self.whole[self.neurons : 2 * self.neurons]

    @property
    def position(self) -> Any:
        return self.whole[2 * self.neurons : 2 * self.neurons + 1]

    def hidden(self, tokens: int) -> Any:
        return self.whole[2 * self.neurons + 1 :][: tokens * self.width]

    def routing(self, tokens: int) -> Any:
        return self.span("position", tokens)[1 + tokens * self.width :]

    def span(self, first: str, tokens: int) -> Any:
        """From the field `first` to the end of the routing, which goes wherever the states do."""
        start = ("gates", "scores", "position").index(first) * self.neurons
        return self.whole[start : 2 * self.neurons + 1 + tokens * (self.width + self.experts)]


class Workspace:
    def __init__(self, gpu: Gpu, model: Architecture, context: int) -> None:
        self.gpu, self.model, self.context = gpu, model, context
        self.buffers: dict[str, Any] = {
            name: gpu.allocate(*buffer) for name, buffer in scratch_buffers(model, context).items()
        }
        if model.positions == "rotary":
            self._rotary = rotary_table(model, context).ravel()
            self.buffers["rotary"].set(self._rotary, stream=gpu.stream)
        self.activation = ACTIVATIONS.index(model.activation), float(model.activation_threshold)
        pinned = [gpu.cupyx.empty_pinned(packet_floats(model), np.float32) for _ in range(2)]
        self.packet, self._outgoing, self._incoming = (
            Packet(whole, model.neurons, model.hidden, model.expert_count)
            for whole in (self.buffers["packet"], *pinned)
        )
        self._uploaded, self._downloaded = (
            gpu.cupy.cuda.Event(disable_timing=True) for _ in range(2)
        )

    def upload(
        self,
        hidden: np.ndarray,
        start: int,
        scores: np.ndarray | None = None,
        routing: np.ndarray | None = None,
    ) -> None:
        self._uploaded.synchronize()  # the last upload may still be reading the pinned buffer
        outgoing, first, tokens = self._outgoing, "position", len(hidden)
        outgoing.hidden(tokens)[:], outgoing.position[0] = hidden.ravel(), start
        if routing is not None:
            outgoing.routing(tokens)[:] = routing.ravel()
        if scores is not None:
            outgoing.scores[:], first = scores, "scores"
        self.packet.span(first, tokens).set(outgoing.span(first, tokens), stream=self.gpu.stream)
        self.gpu.stream.record(self._uploaded)

    def start_download(self, tokens: int, first: str = "position") -> None:
        stream, incoming = self.gpu.stream, self._incoming.span(first, tokens)
        self.packet.span(first, tokens).get(stream=stream, out=incoming, blocking=False)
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

    def normalized(self, norm: Norm | None, token: int = 0) -> Source:
        """The hidden states from `token` on."""
        model, values = self.model, self.packet.hidden(token + 1)[token * self.model.hidden :]
        gain, bias = self.norm_vectors(norm) if norm else (None, None)
        preparation = PREPARATIONS.index(model.norm if norm else "plain")
        return values, model.hidden, preparation, gain, bias, float(model.norm_epsilon)

    def buffer_as_input(self, name: str, width: int, preparation: str = "plain") -> Source:
        return self.buffers[name], width, PREPARATIONS.index(preparation), None, None, 0.0

    def bind_rows(self, kernel: str, rows: int, matrix: DeviceMatrix, *arguments: Any) -> Launch:
        """A one-token kernel that stages its input and gives each of `rows` rows to a warp."""
        grid = min(_MOST_BLOCKS, -(-rows // (WARPS * _ROWS_PER_WARP)))
        shared = blocks_in(matrix.width) * (4 * BLOCK if matrix.format == "f16" else BLOCK + 4)
        return self.gpu.bind(kernel, (grid,), *arguments, shared=shared)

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
        if tokens == 1:
            arguments = (*matrix.arguments, linear.bias, rows.start, rows.stop, add, output)
            return [self.bind_rows("project", len(rows), matrix, *source, *arguments)]
        inputs = (self.buffers["inputs"], matrix.width, tokens, matrix.width)
        product = self.multiply(inputs, linear, rows, ADD if add else SET, output, stride)
        return [self.prepare(source, tokens, matrix), product]

    def prepare(self, source: Source, tokens: int, matrix: DeviceMatrix) -> Launch:
        format = FORMATS.index(matrix.format)
        return self.gpu.bind("prepare", (tokens,), *source, format, self.buffers["inputs"])

    def multiply(
        self,
        inputs: tuple[DeviceArray, int, int, int],  # with their stride, tokens and depth
        linear: DeviceLinear,
        columns: range,
        outcome: int,
        output: DeviceArray,
        stride: int,
        transposed: bool = False,
    ) -> Launch:
        grid = (-(-len(columns) // TILE), -(-inputs[2] // TILE))
        matrix = (*linear.matrix.arguments, linear.bias, columns.start, columns.stop, transposed)
        return self.gpu.bind(
            "multiply", grid, *inputs, *matrix, outcome, *self.activation, output, stride
        )

    def streamed_rows(self, linear: Linear) -> int:
        """How many rows `stream` takes at once."""
        return self.buffers["staging"].nbytes // row_bytes(
            linear.matrix.width, widened(linear.matrix.format)
        )

    def stream(self, linear: Linear, rows: slice) -> DeviceMatrix:
        """Rows that live in RAM, valid until the next call."""
        payload, scales = self.buffers["streamed_payload"], self.buffers["streamed_scales"]
        self.gpu.repack(linear.matrix, rows, self.buffers["staging"], payload, scales)
        return DeviceMatrix(payload, scales, widened(linear.matrix.format), linear.matrix.width)
