"""The operations on rows that blocks are composed of, in native code."""

import numpy as np

from ...jit.native import floats, native
from .elementwise import activate, add_multiple, multiply, scale
from .linear import apply_norm, at, prepare_inputs, project
from .records import STEP, WORKSPACE, Pointer

NORMALIZE, ADD, SCALE, ACTIVATE = range(4)


@native(WORKSPACE, STEP, int)
def run_elementwise(work: Pointer, step: Pointer, kind: int) -> None:
    for token in range(work.tokens):
        source = floats(at(step.source, token), step.width)
        target = floats(at(step.target, token), step.width)
        if kind == NORMALIZE:
            apply_norm(step.norm, source, target)
        elif kind == ADD:
            add_multiple(target, source, step.factor)
        elif kind == SCALE:
            scale(target, step.factor)
        else:
            activate(step.activation, np.float32(0), target)
            if step.source.address:
                multiply(target, source)


@native(WORKSPACE, STEP, int)
def run_projection(work: Pointer, step: Pointer, adds: int) -> None:
    matrix = step.matrix
    prepare_inputs(work, step.norm, step.source, matrix.width)
    project(work, matrix, np.int64(0), matrix.rows, work.inputs, work.tokens, step.target, adds)
