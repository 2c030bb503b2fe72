"""How sure a mean over scored positions is."""

from collections.abc import Sequence

import numpy as np

Interval = tuple[float, float]
_FEWEST_SAMPLES = 4


def mean_interval(sums: Sequence[float], counts: Sequence[int]) -> Interval | None:
    """Of what cannot be negative."""
    found = signed_interval(sums, counts)
    return (max(0.0, found[0]), max(0.0, found[1])) if found else None


def signed_interval(sums: Sequence[float], counts: Sequence[int]) -> Interval | None:
    """At 95%, from each sample's sum and positions, since those of one sample go together."""
    if (samples := len(sums)) < _FEWEST_SAMPLES:
        return None
    mean, freedom = sum(sums) / sum(counts), samples - 1
    residuals = np.array(sums) - mean * np.array(counts)
    error = np.sqrt(samples / freedom * np.square(residuals).sum()) / sum(counts)
    student = 1.96 + 2.37 / freedom + 2.82 / freedom**2 + 3.1 / freedom**3  # within 0.2%
    return float(mean - student * error), float(mean + student * error)
