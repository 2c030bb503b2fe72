"""The structures that native code reads: sizes, and addresses of memory that Python owns."""

from typing import Any

import numpy as np

from ..model.formats import blocks_in
from ..model.weights import Linear, Norm
from .kernels import kernel

Record = Any  # inside native code, a pointer to one of the structures below


def _structure(words: str, **others: Any) -> np.dtype:
    return np.dtype([(name, np.int64) for name in words.split()] + list(others.items()), align=True)


BUFFER = _structure("address stride")  # rows of 32-bit values; the stride is in bytes
NORM = _structure("gain bias")  # here and below, the address of something absent is zero
MATRIX = _structure("base stride blocks rows width bias dot add combine")
CACHE = _structure("keys values head_stride stride blocks each")  # `each` is `join_caches`' table
ATTENTION = _structure(
    "position_bias window rotates deferred",
    norm=NORM,
    query_norm=NORM,
    key_norm=NORM,
    qkv=MATRIX,
    output=MATRIX,
)
MEMBERS = _structure("neurons starts")  # the two arrays of `Router.members`
FEED_FORWARD = _structure(
    "thresholds mask given given_gates router expert_of",
    members=MEMBERS,  # among the rows of gate, up and down
    scored_members=MEMBERS,  # among those of the predictor, which has the whole layer's
    norm=NORM,
    predictor_norm=NORM,
    gate=MATRIX,
    up=MATRIX,
    down=MATRIX,
    features=MATRIX,
    scores=MATRIX,
)
HEAD = _structure("", norm=NORM, matrix=MATRIX)

_FUNCTIONS = _structure(
    "pack_input store_halves dot_halves add_halves combine_halves "
    "project_rows attend_head run_part activate_neurons combine_columns score_experts score_part"
)
WORKSPACE = _structure(
    "pool threads tokens start stepping positions width centred heads kv_heads head_size "
    "max_distance activation parts every_row rotary rotated experts routed weighting early_router",
    epsilon=np.float32,
    attention_scale=np.float32,
    activation_threshold=np.float32,
    functions=_FUNCTIONS,
    # A row for each token of the chunk
    hidden=BUFFER,
    inputs=BUFFER,
    qkv=BUFFER,
    activations=BUFFER,
    outputs=BUFFER,
    held=BUFFER,
    router_logits=BUFFER,
    routing=BUFFER,
    gathered=BUFFER,  # the inputs of one expert's tokens
    # A row for each sequence of a batch
    features=BUFFER,
    scores=BUFFER,
    gates=BUFFER,
    logits=BUFFER,
    # A row for each part of the FFN, for each sequence
    counts=BUFFER,
    selected=BUFFER,
    kept=BUFFER,
    factors=BUFFER,
    partial_sums=BUFFER,
    # For each thread: one row of scratch, and a tile of rows of the others
    scratch=BUFFER,
    queries=BUFFER,
    shares=BUFFER,
    mixed=BUFFER,
)


def aligned_zeros(rows: int, count: int, dtype: Any = np.float32) -> np.ndarray:
    """[rows, at least `count`], each row starting on a cache line. Pages are committed on use."""
    size = -(-count * np.dtype(dtype).itemsize // 64) * 64
    memory = np.zeros(rows * size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + rows * size].view(dtype).reshape(rows, -1)


def address_of(array: np.ndarray | None) -> int:
    return 0 if array is None else array.ctypes.data


class Structure:
    """One record, kept alive together with the memory that it points to."""

    def __init__(self, dtype: np.dtype, owner: Any, **fields: Any) -> None:
        self.owner = owner
        self.fields = np.zeros((), dtype)
        self.address: int = self.fields.ctypes.data
        _fill(self.fields, fields)


def _fill(record: np.ndarray, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        if isinstance(value, dict):
            _fill(record[name], value)
        else:
            record[name] = value


def norm_fields(norm: Norm | None) -> dict[str, int]:
    return {"gain": address_of(norm.gain), "bias": address_of(norm.bias)} if norm else {}


def matrix_fields(linear: Linear | None, *kernels: str) -> dict[str, int]:
    if linear is None:
        return {}
    matrix = linear.matrix
    return {
        "base": address_of(matrix.data),
        "stride": matrix.data.strides[0],
        "blocks": blocks_in(matrix.width),
        "rows": matrix.rows,
        "width": matrix.width,
        "bias": address_of(linear.bias),
    } | {name: kernel(name, matrix.format).address for name in kernels}
