"""The structures that native code reads: sizes, and addresses of memory that Python owns."""

from typing import Any

import numpy as np

from ...model.formats import blocks_in
from ...model.weights import Linear, Norm
from .kernels import kernel

Pointer = Any  # inside native code: to one of the structures below


def structure(words: str, **others: Any) -> np.dtype:
    return np.dtype([(name, np.int64) for name in words.split()] + list(others.items()), align=True)


BUFFER = structure("address stride")  # rows of 32-bit values; the stride is in bytes
# Here and below, the address of something absent is zero.
NORM = structure("gain bias centred size", epsilon=np.float32)
MATRIX = structure(
    "base stride blocks rows width bias dot add add_together combine "
    "locate places first_place"  # if its rows move about: see `linear.located`
)
ATTENTION = structure(
    "heads kv_heads head_size causal window rotary rotated position_bias max_distance deferred "
    "key_rows gated sinks growth_period "
    "store expand score mix hadamard "  # kernels for its heads; the last only at eight bits
    # A state is a matrix for each head's keys, then one for each head's values.
    "head_stride stride width blocks capacity ring",  # `ring` lists the rows in order, twice over
    scale=np.float32,
    score_cap=np.float32,
    score_growth=np.float32,
    norm=NORM,
    query_norm=NORM,
    key_norm=NORM,
    value_norm=NORM,
    qkv=MATRIX,
    output=MATRIX,
)
MEMBERS = structure("neurons starts")  # the two arrays of `Router.members`
FEED_FORWARD = structure(
    "activation portions thresholds contribution_thresholds mask given given_gates "
    "router routing_thresholds expert_of experts scored chosen weighting early_router "
    "router_bias choice_bias expert_biases shared_gate "
    "expert_width first_input_read input_words",
    activation_threshold=np.float32,
    routing_scale=np.float32,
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
MIXER = structure(
    "taps channels convolution convolution_bias convolve_channels "
    # A plain convolution has no heads, and only Mamba-2 has skips.
    "heads groups key_size value_size norm_size step_bias rates skips inner_gain "
    "scan_head gate_token",
    epsilon=np.float32,
)
STEP = structure(
    "width activation", factor=np.float32, source=BUFFER, target=BUFFER, norm=NORM, matrix=MATRIX
)
HEAD = structure("", norm=NORM, matrix=MATRIX)

_FUNCTIONS = structure(
    "pack_input prepare_input project_rows "
    "prepare_heads attend_token attend_tile multiply_tile advance_softmax "
    "run_portion sum_portions activate_neurons combine_columns "
    "score_experts route_token score_portion"
)
WORKSPACE = structure(
    "pool threads width every_row tokens decoding "
    "positions states source_lengths",  # a word for each token of the batch
    functions=_FUNCTIONS,
    no_norm=NORM,
    # A row for each token of a prefill
    hidden=BUFFER,
    inputs=BUFFER,
    qkv=BUFFER,
    held=BUFFER,
    router_logits=BUFFER,
    routing=BUFFER,
    saved=BUFFER,
    entered=BUFFER,
    first=BUFFER,
    second=BUFFER,
    # For each visit of such a token to an expert: a row, and its token. Then each expert's first.
    activations=BUFFER,
    visitors=BUFFER,
    first_visits=BUFFER,
    # A row for each token that is decoded
    features=BUFFER,
    scores=BUFFER,
    gates=BUFFER,
    logits=BUFFER,
    # A row for each portion of the FFN, for each such token
    counts=BUFFER,
    selected=BUFFER,
    kept=BUFFER,
    factors=BUFFER,
    partial_sums=BUFFER,
    # A row for each thread
    scratch=BUFFER,
    located=BUFFER,
    head=BUFFER,
    shares=BUFFER,
    gathered=BUFFER,  # the inputs of one expert's tokens
    sums=BUFFER,  # a group of columns of their outputs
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


def norm_fields(norm: Norm | None) -> dict[str, float]:
    if norm is None:
        return {}
    vectors = {"gain": address_of(norm.gain), "bias": address_of(norm.bias), "size": len(norm.gain)}
    return vectors | {"centred": norm.spec.kind == "layer", "epsilon": norm.spec.epsilon}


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
