"""Which of a section's units a batch needs, in what order, and which stay in RAM afterwards."""

import numpy as np

from ....solver.spill import Spill
from ...model.blocks import STRIPE
from ...model.weights import FeedForwardWeights
from ...placement.hot_set import HotSet
from ..cpu import experts
from ..cpu.feed_forward import count_portions
from .units import Units

_COPY_COST = 0.2  # of a small unit within RAM, over reading it


class Residents:
    def __init__(
        self,
        units: Units,
        weights: FeedForwardWeights,
        neurons: range,
        spill: Spill,
        frequencies: np.ndarray | None,
    ) -> None:
        """Of the `neurons` that no GPU has. Without their `frequencies`, it never adapts."""
        self.units, section, router = units, units.section, weights.router
        self._starts = np.arange(0, neurons.stop, section.group)
        own, self._placed = section.units(neurons), np.zeros(len(self._starts), bool)
        self._placed[own.start : own.stop - section.cold_units(spill)] = True
        self._decoding, self._prefilling = _orders(weights, neurons, self._starts[own.start :])
        self._decoding += own.start
        self._prefilling += own.start
        # If so, routing alone says which units are needed.
        self.expert_of, self._router = None, router
        if router and section.gates and not weights.predictor and section.group == spill.run:
            self.expert_of = router.expert_of[self._starts]
        self._shares = None
        if frequencies is not None and self.expert_of is None:
            self._shares = 1 - np.multiply.reduceat(1 - frequencies, self._starts)
        elif frequencies is not None:
            self._shares = frequencies[self._starts]
        self.held = self._placed
        self._policy: HotSet | None = None

    def start_afresh(self) -> None:
        """Start to read what the placement holds. Nothing else of this layer's may be under way."""
        self.held, shares, units = self._placed, self._shares, self.units
        if shares is not None and shares.min() < 1 and self.held.any():
            copy_cost = _COPY_COST * bool(units.slots.first_spare)
            self._policy = HotSet(shares, self.held, copy_cost, self.expert_of)
            self.held = self._policy.held
        units.keep_only(self.held)
        units.fetch(self.held, self._prefilling, to_stay=True)

    def selected(self, routed: np.ndarray | None, scored: np.ndarray | None) -> np.ndarray:
        """From any masks [rows, experts] and [rows, neurons], the masks [rows or 1, units]."""
        if routed is None:
            return (
                np.ones((1, len(self.held)), bool) if scored is None else self.any_in_unit(scored)
            )
        if self.expert_of is not None:
            return routed.take(self.expert_of, 1)
        assert self._router
        neurons = routed.take(self._router.expert_of, 1)
        return self.any_in_unit(neurons if scored is None else neurons & scored)

    def any_in_unit(self, neurons: np.ndarray) -> np.ndarray:
        """From masks [rows, neurons] to masks [rows, units]."""
        group = self.units.section.group
        if group == 1:
            return neurons
        if group in (2, 4, 8) and not neurons.shape[1] % group:  # many times faster
            return np.ascontiguousarray(neurons).view(f"u{group}") != 0
        return np.logical_or.reduceat(neurons, self._starts, 1)

    def order(self, neurons: range, prefill: bool) -> np.ndarray:
        """Their units, as the kernels come to them."""
        order, own = (
            self._prefilling if prefill else self._decoding,
            self.units.section.units(neurons),
        )
        return order if len(own) == len(order) else order[(own.start <= order) & (order < own.stop)]

    def observe(self, needed: np.ndarray) -> None:
        """[rows, experts] if it has `expert_of`, else [rows, units]."""
        if self._policy:
            self._policy.observe(needed)

    def settle(self) -> None:
        """Keep the best of what is in RAM now. A swap reads nothing."""
        if self._policy:
            self._policy.swap(*self._policy.proposals(among=self.units.slot_of >= 0))
        self.units.keep_only(self.held)


def _orders(
    weights: FeedForwardWeights, neurons: range, starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Of the units that begin at `starts`: by portion for decoding, and by expert for a prompt."""
    spec, places = weights.spec, np.maximum(0, starts - neurons.start)
    stripes, expert_of = places // STRIPE, np.zeros(len(starts), int)
    if router := weights.router:
        members, firsts = router.members(slice(neurons.start, None))
        expert_of = router.expert_of[neurons.start :][places]
        stripes = (np.argsort(members)[places] - firsts[expert_of]) // experts.STRIPE - expert_of
    portions = stripes % count_portions(spec.routed_neurons, spec.hidden)
    by_portion, by_expert = (np.argsort(key, kind="stable") for key in (portions, expert_of))
    return by_portion.astype(np.int32), by_expert.astype(np.int32)
