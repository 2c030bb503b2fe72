"""Spends a KL budget across the layers, for the least time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from .options import Option

AIM = 0.8  # of the budget, which leaves room for text unlike the calibration's
MAX_PASSES = 7
_TARGET = 0.93  # of the aim, so that a near miss is still under it
# Of the aim, after each pass. A third less KL costs about a hundredth of the speed.
_CLOSE_ENOUGH = (0.7, 0.7, 0.6, 0.5)
_TYPICAL_KL_PER_ERROR = 1.5


@dataclass(frozen=True)
class Narrowing:
    """A matrix that could be read in fewer bits."""

    name: str
    time: float  # saved, in streamed bytes
    kl: float  # added, by an estimate


@dataclass(frozen=True, eq=False)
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

    `sizes` are the dense FFNs' times, in streamed bytes.
    `sensitivities` turn each layer's errors into KL, so that they can be weighed with the others'.
    """
    prices, picks = max(sizes) * np.geomspace(1e7, 1e-3, 2000), []
    weights = sensitivities or [1.0] * len(layers)
    for options, size, weight in zip(layers, sizes, weights, strict=True):
        times, errors = np.array([(option.time, option.error) for option in options]).T
        exact = np.where([option.is_exact for option in options], times, np.inf).argmin()
        picks.append([exact, *(size * times + prices[:, None] * weight * errors).argmin(1)])
    picks += [[False, *(prices * narrowing.kl < narrowing.time)] for narrowing in narrowings]

    plans = []
    for pick in map(iter, dict.fromkeys(zip(*picks, strict=True))):
        options = [own[next(pick)] for own in layers]
        chosen = [narrowing for narrowing in narrowings if next(pick)]
        error = np.dot(weights, [option.error for option in options]) + sum(n.kl for n in chosen)
        plans.append(Plan(options, frozenset(n.name for n in chosen), float(error)))
    return plans


def tightened(plans: list[Plan], plan: Plan, share: float) -> Plan:
    """An earlier plan, for one of whose KL only that share is allowed."""
    earlier, most = plans[: plans.index(plan)], _TARGET * share * plan.error
    return [plans[0], *(other for other in earlier if other.error <= most)][-1]


def spend(plans: list[Plan], max_kl: float, measure: Callable[[Plan], float]) -> Plan:
    """The fastest plan found whose KL, as measured end to end, is within the budget.

    KL is nearly proportional to error, so each measurement says where to try next.
    """
    aim, errors = AIM * max_kl, [plan.error for plan in plans]
    good, bad, good_kl, kl_per_error = 0, len(plans), 0.0, _TYPICAL_KL_PER_ERROR
    for done in range(MAX_PASSES):
        if bad - good == 1:
            break
        within = int(np.searchsorted(errors, _TARGET * aim / kl_per_error)) - 1
        index = min(max(within, good + 1), bad - 1)
        if (kl := measure(plans[index])) <= aim:
            good, good_kl = index, kl
        else:
            bad = index
        if good_kl >= _CLOSE_ENOUGH[min(done, len(_CLOSE_ENOUGH) - 1)] * aim:
            break
        found = kl / errors[index] if errors[index] else 0
        kl_per_error = min(max(found, kl_per_error / 100), 100 * kl_per_error)
    return plans[good]
