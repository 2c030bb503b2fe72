"""Writing a GGUF file, for PowerInfer or llama.cpp, with one matrix in memory at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from ...runtime.architecture import Architecture
from ...runtime.files import atomic
from ...runtime.model.formats import Format, plain_blocks, row_bytes, widened
from ...runtime.model.weights import Matrix, Tensors
from ...runtime.progress import track
from .gguf_reading import MAGIC, Kind
from .tensor_names import pieces

KINDS: dict[Format, Kind] = {"f16": Kind.F16, "q8_0": Kind.Q8_0, "q4_0": Kind.Q4_0}


@dataclass(frozen=True)
class Deferred:
    """A matrix that is made only when its turn comes to be written."""

    shape: tuple[int, ...]
    format: Format
    make: Callable[[], np.ndarray]

    @staticmethod
    def rows_of(matrix: Matrix, rows: np.ndarray) -> "Deferred":
        return Deferred((len(rows), matrix.width), matrix.format, lambda: matrix.data[rows])


Named = dict[str, Deferred | np.ndarray]


def renamed(family: str, model: Architecture, part: str, tensors: Tensors) -> Named:
    """Those of a part's tensors that PowerInfer has a name for."""
    named: Named = {}
    for name, tensor in tensors.items():
        count = tensor.rows if isinstance(tensor, Matrix) else len(tensor)
        for theirs, rows in pieces(family, model, part, name, count).items():
            named[theirs] = (
                Deferred.rows_of(tensor, rows) if isinstance(tensor, Matrix) else tensor[rows]
            )
    return named


def write_file(
    path: Path,
    family: str,
    model: Architecture,
    tensors: Named,
    add_settings: Callable[[gguf.GGUFWriter], None],
    powerinfer: bool,
) -> None:
    with atomic(path) as partial:
        writer = gguf.GGUFWriter(partial, family)
        _describe(writer, model)
        add_settings(writer)
        for name, tensor in tensors.items():
            if isinstance(tensor, np.ndarray):
                writer.add_tensor_info(name, tensor.shape, tensor.dtype, tensor.nbytes)
            else:
                format = widened(tensor.format)
                shape = (*tensor.shape[:-1], row_bytes(tensor.shape[-1], format))
                size = int(np.prod(shape))
                writer.add_tensor_info(name, shape, np.dtype("uint8"), size, KINDS[format])
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for tensor in track(tensors.values(), "Writing the GGUF file"):
                writer.write_tensor_data(_as_stored(tensor))
        finally:
            writer.close()
        if powerinfer:
            with partial.open("rb+") as file:
                file.write(MAGIC)


def _as_stored(tensor: Deferred | np.ndarray) -> np.ndarray:
    if isinstance(tensor, np.ndarray):
        return tensor
    return tensor.make() if tensor.format == "f16" else plain_blocks(tensor.make(), tensor.format)


def _describe(writer: gguf.GGUFWriter, model: Architecture) -> None:
    writer.add_context_length(model.max_context)
    writer.add_embedding_length(model.hidden)
    writer.add_feed_forward_length(model.expert_width)
    writer.add_block_count(model.layers)
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.kv_heads)
    if model.norm == "rms":
        writer.add_layer_norm_rms_eps(model.norm_epsilon)
    else:
        writer.add_layer_norm_eps(model.norm_epsilon)
    if model.positions == "rotary":
        writer.add_rope_freq_base(model.rope_theta)
    if model.rope_stretch:
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(model.rope_stretch[0])
