"""Spends a KL budget across the layers, for the least time."""

from collections.abc import Callable

import numpy as np

from .options import Option

AIM = 0.8  # of the budget, which leaves room for text unlike the calibration's
MAX_PASSES = 10
_CLOSE_ENOUGH = 0.93


def frontier(layers: list[list[Option]]) -> list[list[Option]]:
    """The best option of each layer at every price of error, from the exact to the fastest."""
    prices = np.geomspace(1e7, 1e-3, 2000)
    picks = []
    for options in layers:
        times, errors = np.array([(option.time, option.error) for option in options]).T
        exact = np.where([option.is_exact for option in options], times, np.inf).argmin()
        picks.append([exact, *(times + prices[:, None] * errors).argmin(1)])
    distinct = dict.fromkeys(zip(*picks, strict=True))
    return [[options[i] for options, i in zip(layers, pick, strict=True)] for pick in distinct]


def spend(
    layers: list[list[Option]], max_kl: float, measure: Callable[[list[Option]], float]
) -> tuple[list[Option], float]:
    """Bisect the frontier with end-to-end measurements. Returns the options and their KL."""
    plans, aim = frontier(layers), AIM * max_kl
    good, bad, good_kl = 0, len(plans), 0.0
    for _ in range(MAX_PASSES):
        if bad - good == 1 or good_kl >= _CLOSE_ENOUGH * aim:
            break
        middle = (good + bad) // 2
        if (kl := measure(plans[middle])) <= aim:
            good, good_kl = middle, kl
        else:
            bad = middle
    return plans[good], good_kl
