"""Whether a checkpoint was quantised before, and in which of our formats it can stay so."""

import numpy as np

from ...runtime.model.blocks import GATE
from ...runtime.model.precision import Weights
from ..sources.checkpoint import Checkpoint
from ..sources.gguf.contents import split_names
from ..sources.stored_tensors import UnpackedFile
from .exact import largest_levels, sample_blocks, share_on_levels

_SAMPLED_ROWS, _NEARLY_ALL = 64, 0.9


def is_quantized(source: object) -> bool:
    if not isinstance(source, Checkpoint):
        return False
    files = {stored.file for stored in source.stored.values()}
    # A GGUF file's tensors all come as floats, but floats would take two bytes or more.
    paths = {file.path.with_name(name) for file in files for name in split_names(file.path.name)}
    is_small = sum(path.stat().st_size for path in paths) < 1.9 * source.spec.parameters
    return is_small or any(isinstance(file, UnpackedFile) for file in files)


def own_weights(checkpoint: Checkpoint) -> Weights | None:
    """The format that holds its neurons' values in no more bits, if there is one."""
    parts = checkpoint.spec.ffn_parts
    stored = checkpoint.stored[checkpoint.spelling.sources(parts[len(parts) // 2], GATE)[0]]
    is_stack = len(stored.shape) == 3
    sample = stored.read(slice(1 if is_stack else _SAMPLED_ROWS)).float().numpy()
    # Some families store their experts transposed.
    for matrix in (sample[0], sample[0].T) if is_stack else [sample] * (sample.ndim == 2):
        for format in "mxfp4", "q4_0":
            if share_on_levels(matrix, format) > _NEARLY_ALL:
                return format
        if share_on_levels(matrix, "q8_0") > _NEARLY_ALL and _needs_eight_bits(matrix):
            return "q8_0"
    return None


def _needs_eight_bits(matrix: np.ndarray) -> bool:
    """q8_0 also holds five bits, four with a zero point, and sixteen levels from a table."""
    blocks = sample_blocks(matrix)
    different = 1 + np.count_nonzero(np.diff(np.sort(blocks)), -1)
    return bool(largest_levels(blocks).max() > 64 and different.max() > 16)
