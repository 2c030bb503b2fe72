"""The time for one row of a matrix, counted in streamed bytes. See docs/measurements.md."""

from typing import Literal

import numpy as np

from ..runtime.model.formats import Format, row_bytes
from ..solver.cost import Share, read_cost

Use = Literal["dot", "add"]  # a row times the input, or a row times a factor into a sum

# Weights in a predictor's second layer. Fitting one holds six times so many floats.
LARGEST_PREDICTOR = 2**27

# How many times longer than reading it a row took, as measured on two cores.
_SLOWDOWNS: dict[tuple[Use, Format], float] = {
    ("dot", "q3"): 1.27,
    ("add", "q8_0"): 1.15,
    ("add", "q4_0"): 1.22,
    ("add", "q3"): 2.3,
    ("add", "nl4"): 1.2,
    ("dot", "nl3"): 1.18,
    ("add", "nl3"): 1.7,
    ("dot", "nl2"): 1.24,
    ("add", "nl2"): 2.3,
}


def row_price(use: Use, width: int, format: Format, frequency: Share) -> Share:
    """For a row that this share of tokens reads.

    Two cores are short of arithmetic and many are short of bandwidth, so half of a slowdown counts.
    """
    size, slowdown = row_bytes(width, format), (1 + _SLOWDOWNS.get((use, format), 1)) / 2
    price = np.maximum(read_cost(frequency, size), frequency * size * slowdown)
    return price if isinstance(frequency, np.ndarray) else float(price)


def neuron_price(width: int, format: Format, gated: bool) -> float:
    """In a dense FFN."""
    return (1 + gated) * row_price("dot", width, format, 1.0) + row_price("add", width, format, 1.0)
