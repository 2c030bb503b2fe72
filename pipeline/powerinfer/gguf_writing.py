"""Writing a GGUF file, for PowerInfer or llama.cpp, with one matrix in memory at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from ...runtime.model.formats import Format, plain_blocks, row_bytes, widened
from ...runtime.model.spec import ModelSpec
from ...runtime.model.weights import Matrix, Tensors
from ...runtime.system.files import atomic
from ...runtime.system.progress import track
from .gguf_reading import MAGIC, Kind
from .tensor_names import pieces

KINDS: dict[Format, Kind] = {
    "f16": Kind.F16,
    "q8_0": Kind.Q8_0,
    "q4_0": Kind.Q4_0,
    "mxfp4": Kind.MXFP4,
}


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


def renamed(family: str, spec: ModelSpec, part: str, tensors: Tensors) -> Named:
    """Those of a part's tensors that PowerInfer has a name for."""
    named: Named = {}
    for name, tensor in tensors.items():
        count = tensor.rows if isinstance(tensor, Matrix) else len(tensor)
        for theirs, rows in pieces(family, spec, part, name, count).items():
            named[theirs] = (
                Deferred.rows_of(tensor, rows) if isinstance(tensor, Matrix) else tensor[rows]
            )
    return named


def write_file(
    path: Path,
    family: str,
    spec: ModelSpec,
    tensors: Named,
    add_settings: Callable[[gguf.GGUFWriter], None],
    powerinfer: bool,
) -> None:
    with atomic(path) as partial:
        writer = gguf.GGUFWriter(partial, family)
        _describe(writer, spec)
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


def _describe(writer: gguf.GGUFWriter, spec: ModelSpec) -> None:
    attention, ffn = spec.attentions[0], spec.ffns[0]  # the format has one of each for all layers
    writer.add_context_length(spec.max_context)
    writer.add_embedding_length(spec.hidden)
    writer.add_feed_forward_length(ffn.expert_width)
    writer.add_block_count(len(spec.decoder))
    writer.add_head_count(attention.heads)
    writer.add_head_count_kv(attention.kv_heads)
    if attention.norm.kind == "rms":
        writer.add_layer_norm_rms_eps(attention.norm.epsilon)
    else:
        writer.add_layer_norm_eps(attention.norm.epsilon)
    if rotary := attention.rotary:
        writer.add_rope_freq_base(rotary.theta)
        if len(set(rotary.stretch)) == 1:
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(rotary.stretch[0])
