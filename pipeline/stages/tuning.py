"""Spending one KL budget on skipping, screening and fewer bits, and checking that it holds."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ...predictors import budget
from ...predictors.budget import Narrowing, Plan
from ...predictors.options import LayerOptions, Option
from ...predictors.prices import Use, neuron_price, row_price
from ...runtime.model.blocks import DOWN, GATE
from ...runtime.model.precision import COARSE, Mix, default_weights, matrix_format
from ...runtime.model.shortcuts import NO_SHORTCUTS, Shortcuts
from ...runtime.model.spec import HEAD, SHARED, ModelSpec
from ...runtime.system.progress import notify
from ..estimates import coarse_candidates, shortlists
from ..evaluation.scoring import text_fingerprint
from ..float_model import FloatModel, rough_products
from ..quantizing import sensitivity
from ..workdir import Measured, Work
from .passes import Divergence, Passes, Skipping
from .shortcuts import FloatScreen, coarsen_attention

# Shares of the budget: a shortlist is long enough under the first, and no use over the second.
_NEGLIGIBLE_SCREEN, _TOLERABLE_SCREEN = 0.025, 0.2


@dataclass(frozen=True)
class Tuned:
    plan: Plan
    # The KL from the float model that the plan alone makes
    tuning: Measured | None = None
    held_out: Measured | None = None
    shortcuts: Shortcuts = NO_SHORTCUTS
    coarse_copies: dict[str, np.ndarray] = field(default_factory=dict)  # as "part/name"


def tune(
    work: Work,
    model: FloatModel,
    options: Callable[[int], LayerOptions],
    max_kl: float,
    mix: Mix | None,
) -> Tuned:
    """With a `mix`, which has nothing narrowed yet, the budget may go on fewer bits too."""
    mixed = mix is not None
    spec, layers = work.spec, [options(layer).options for layer in range(len(work.spec.ffns))]
    if max_kl == 0:
        return Tuned(budget.frontier(layers, _ffn_prices(spec, mixed))[0])
    tuning, testing = (Passes(work, model, split, mix) for split in ("tune", "test"))
    skipping = Skipping(lambda layer, plan: options(layer).selection(plan.options[layer]))
    with rough_products(spec):
        _choose_screen(tuning, skipping, max_kl)
        plans = _plans(work, model, layers, skipping, mixed)
        on_tuning, on_testing = (_Added(each, plans[0], skipping) for each in (tuning, testing))
        plan, tuned_on = budget.spend(plans, max_kl, on_tuning.with_margin), on_tuning
        while (found := on_testing.measure(plan).at_most) > max_kl and plan is not plans[0]:
            notify(f"On other text the KL may be {found:.4f}, over the budget. Tightening.")
            plan, tuned_on = budget.tightened(plans, plan, max_kl / found), on_testing
        measured = tuned_on.measure(plan), on_testing.measure(plan)
    copies = {name: copy for name, copy in skipping.copies.items() if name in plan.narrowed}
    shortcuts = Shortcuts(
        shortlist=skipping.shortlist,
        screen_scale=skipping.screen.scale if skipping.screen else 1.0,
        coarse=sorted(copies),
    )
    arrays = {f"{name}.{COARSE}": copy.data for name, copy in copies.items()}
    return Tuned(plan, *measured, shortcuts, arrays)


class _Added:
    """The KL that a plan adds to the exact one's, on one text. Each is measured once."""

    def __init__(self, passes: Passes, exact: Plan, skipping: Skipping) -> None:
        self.passes, self.exact, self.skipping = passes, exact, skipping
        self.found: dict[Plan, Measured] = {}
        counts = [sample.scored for sample in passes.samples]
        self.nothing = Divergence([0.0] * len(counts), counts)

    def measure(self, plan: Plan) -> Measured:
        if plan not in self.found:
            added = self.nothing
            if plan is not self.exact or self.skipping.screen:
                added = self.passes.of_plan(plan, self.skipping)
            self.found[plan] = Measured(
                kl=added.kl,
                kl_interval=added.interval,
                tokens=sum(added.counts),
                text_fingerprint=text_fingerprint(self.passes.samples),
            )
        return self.found[plan]

    def with_margin(self, plan: Plan) -> float:
        """Within the aim only if the top of its interval is within the budget too."""
        found = self.measure(plan)
        return max(found.kl, budget.AIM * found.at_most)


def _choose_screen(passes: Passes, skipping: Skipping, max_kl: float) -> None:
    if not (lengths := shortlists(passes.work.spec)):
        return
    screen = FloatScreen(passes.work, passes.model)
    for length, kl in zip(lengths, passes.of_screen(screen, lengths), strict=True):
        if kl <= _TOLERABLE_SCREEN * max_kl:
            skipping.screen, skipping.shortlist = screen, length
        if kl <= _NEGLIGIBLE_SCREEN * max_kl:
            return


def _ffn_prices(spec: ModelSpec, mixed: bool) -> list[float]:
    """Of each, dense."""
    format = matrix_format("decoder", GATE, "mixed" if mixed else default_weights(spec))
    return [ffn.routed_neurons * neuron_price(ffn.hidden, format, ffn.gated) for ffn in spec.ffns]


def _plans(
    work: Work, model: FloatModel, layers: list[list[Option]], skipping: Skipping, mixed: bool
) -> list[Plan]:
    spec, prices = work.spec, _ffn_prices(work.spec, mixed)
    if mixed:
        sensitivity.measure(work, model)
        found = {p: sensitivity.read_sensitivity(work, p) for p in [*spec.decoder_parts, SHARED]}
        kls = {part: found[part].narrowing for part in found}
        if skipping.screen:  # of which the exact head is only a few rows
            del kls[SHARED]
        sensitivities = [found[part].ffn for part in spec.ffn_parts]
        return budget.frontier(layers, prices, sensitivities, _narrowings(spec, layers, kls))
    if not coarse_candidates(spec):
        return budget.frontier(layers, prices)
    skipping.copies, narrowings, sensitivities = coarsen_attention(work, model)
    return budget.frontier(layers, prices, sensitivities, narrowings)


def _narrowings(
    spec: ModelSpec, layers: list[list[Option]], kls: dict[str, dict[str, float]]
) -> list[Narrowing]:
    read: dict[str, float] = {}  # the share of a matrix that a token reads; only that can shrink
    for part, ffn, options in zip(spec.ffn_parts, spec.ffns, layers, strict=True):
        share = min(o.time for o in options if o.is_exact) * ffn.routed_neurons / ffn.neurons
        read |= {f"{part}/{name}": share for name in ffn.rows(0)}
    narrowings = []
    for part, own in kls.items():
        shapes = spec.tensors(part) | {HEAD: (spec.vocabulary, spec.hidden)}
        for name, kl in own.items():
            key, (rows, width) = f"{part}/{name}", shapes[name]
            use: Use = "add" if name == DOWN else "dot"
            formats = (
                matrix_format(part, name, "mixed", Mix(frozenset(keys))) for keys in ((), {key})
            )
            wide, narrow = (row_price(use, width, format, 1.0) for format in formats)
            narrowings.append(Narrowing(key, read.get(key, 1) * rows * (wide - narrow), kl))
    return narrowings
