"""Undoing what the converter does to a recurrent mixer's small tensors."""

from math import prod

import numpy as np

from ..lazy import Lazy, changed, reshaped
from ..translation import Translation


def flat(stored: Lazy) -> Lazy:
    return reshaped(stored, prod(stored.shape))


def depthwise(stored: Lazy) -> Lazy:
    """A convolution's [channels, taps] as [channels, 1, taps]."""
    return reshaped(stored, stored.shape[0], 1, stored.shape[-1])


def log_rates(stored: Lazy) -> Lazy:
    """The file has -exp(A_log)."""
    tiniest = np.finfo(np.float32).tiny
    return changed(lambda a: np.log(np.where(a == 0, tiniest, -a)), flat(stored))


def mamba2(model: Translation, block: str, module: str) -> None:
    model.rename(f"{block}.ssm_in", f"{module}.in_proj")
    model.rename(f"{block}.ssm_out", f"{module}.out_proj")
    convolution = depthwise(model.take(f"{block}.ssm_conv1d.weight"))
    model.rename(f"{block}.ssm_conv1d", f"{module}.conv1d")  # any bias
    model.tensors |= {
        f"{module}.conv1d.weight": convolution,
        f"{module}.dt_bias": model.take(f"{block}.ssm_dt.bias"),
        f"{module}.A_log": log_rates(model.take(f"{block}.ssm_a")),
        f"{module}.D": flat(model.take(f"{block}.ssm_d")),
        f"{module}.norm.weight": flat(model.take(f"{block}.ssm_norm.weight")),
    }
