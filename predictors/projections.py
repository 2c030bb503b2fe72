"""The ways in which one of attention's projections could skip its small inputs."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from .options import quantiles
from .prices import row_price

_SHARES_SKIPPED = np.linspace(0.2, 0.95, 16)
_SUMMING_ROWS = 32  # adding up the threads' partial sums takes as long as reading so many
_SHORT_RUNS = 1.15  # each thread has few rows, and starts on them cold; measured on t5-large


@dataclass(frozen=True)
class InputOption:
    threshold: float  # on an input's distance from its centre, times its leverage
    read: float  # the share of the inputs
    saved: float  # time, in streamed bytes
    kl: float  # added, by an estimate


@dataclass(frozen=True)
class InputOptions:
    options: list[InputOption]
    centres: Tensor
    leverage: Tensor

    def thresholds(self, option: InputOption) -> Tensor:
        return option.threshold / self.leverage


def find_input_options(inputs: Tensor, gradients: Tensor, outputs: int) -> InputOptions:
    """From [tokens, inputs] of each. The gradients are of a loss whose squares give the KL."""
    width, centres = inputs.shape[1], inputs.median(0).values
    leverage = (gradients.square().mean(0) / 2).sqrt().clamp(min=1e-20)
    scores, options = (inputs - centres).abs() * leverage, []
    whole = outputs * row_price("dot", width, "q8_0", 1.0)
    for threshold in quantiles(scores, _SHARES_SKIPPED):
        read = (scores > threshold).float().mean(0).cpu().numpy()
        rows = np.append(read, np.ones(_SUMMING_ROWS))
        price = _SHORT_RUNS * row_price("add", outputs, "q8_0", rows).sum()
        kl = scores.square().masked_fill_(scores > threshold, 0).sum(1).mean()
        options.append(InputOption(threshold, float(read.mean()), float(whole - price), float(kl)))
    return InputOptions([option for option in options if option.saved > 0], centres, leverage)
