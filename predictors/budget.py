"""Spends a KL budget across the layers, for the least time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from .options import Option

AIM = 0.8  # of the budget, which leaves room for text unlike the calibration's
MAX_PASSES = 7
_CLOSE_ENOUGH = 0.9
_TYPICAL_KL_PER_ERROR = 1.5


@dataclass(frozen=True)
class Narrowing:
    """A matrix that could be stored in fewer bits."""

    name: str
    time: float  # saved, as a share of the largest dense FFN's
    kl: float  # added, by an estimate


@dataclass(frozen=True)
class Plan:
    options: list[Option]  # for each FFN
    narrowed: frozenset[str]
    error: float


def frontier(
    layers: list[list[Option]],
    sizes: Sequence[float],
    sensitivities: Sequence[float] | None = None,
    narrowings: Sequence[Narrowing] = (),
) -> list[Plan]:
    """The best plan at every price of error, from the exact to the fastest.

    `sizes` are the dense FFNs' times, as shares of the largest.
    `sensitivities` turn each layer's errors into KL, so that they can be weighed with narrowings'.
    """
    prices, picks = np.geomspace(1e7, 1e-3, 2000), []
    weights = sensitivities or [1.0] * len(layers)
    for options, size, weight in zip(layers, sizes, weights, strict=True):
        times, errors = np.array([(option.time, option.error) for option in options]).T
        exact = np.where([option.is_exact for option in options], times, np.inf).argmin()
        picks.append([exact, *(size * times + prices[:, None] * weight * errors).argmin(1)])
    picks += [[False, *(prices * narrowing.kl < narrowing.time)] for narrowing in narrowings]

    plans = []
    for pick in dict.fromkeys(zip(*picks, strict=True)):
        options = [options[index] for options, index in zip(layers, pick, strict=False)]
        chosen = [n for n, wanted in zip(narrowings, pick[len(layers) :], strict=True) if wanted]
        error = np.dot(weights, [o.error for o in options]) + sum(n.kl for n in chosen)
        plans.append(Plan(options, frozenset(n.name for n in chosen), float(error)))
    return plans


def spend(plans: list[Plan], max_kl: float, measure: Callable[[Plan], float]) -> tuple[Plan, float]:
    """The fastest plan found within the budget, and its KL as measured end to end.

    KL is nearly proportional to error, so each measurement says where to try next.
    """
    aim, errors = AIM * max_kl, [plan.error for plan in plans]
    good, bad, good_kl, kl_per_error = 0, len(plans), 0.0, _TYPICAL_KL_PER_ERROR
    for _ in range(MAX_PASSES):
        if bad - good == 1 or good_kl >= _CLOSE_ENOUGH * aim:
            break
        within = int(np.searchsorted(errors, (1 + _CLOSE_ENOUGH) / 2 * aim / kl_per_error)) - 1
        index = min(max(within, good + 1), bad - 1)
        if (kl := measure(plans[index])) <= aim:
            good, good_kl = index, kl
        else:
            bad = index
        found = kl / errors[index] if errors[index] else 0
        kl_per_error = min(max(found, kl_per_error / 100), 100 * kl_per_error)
    return plans[good], good_kl
