"""Is this model sparse enough to bother? From a trace, and better once it is trained."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import msgspec
import numpy as np

from ...runtime.model.precision import default_weights
from ...runtime.model.selector import Selector
from ...runtime.model.spec import ModelSpec
from ...runtime.placement.budget import WORTHWHILE_SPEEDUP, cpu_seconds
from ...runtime.placement.layout import Layout
from ..workdir import Trained
from .activity import HOT_SHARE, Activity, skew

_SPARSE = 0.5  # under this share of zeros, `train` fits no predictor
_SKEWED = 0.5
_WRONGLY_SELECTED = 0.1  # of the neurons, by a typical predictor, as `plan` assumes too


class Verdict(msgspec.Struct, frozen=True, kw_only=True):
    """Its shares are over all the FFNs."""

    verdict: list[str]
    worthwhile: bool | None = None  # None if the trace cannot tell
    estimated_speedup: float | None = None
    sparsity: float | None = None
    routed_sparsity: float | None = None
    effective_sparsity: float | None = None
    skew: float | None = None


def judge(spec: ModelSpec, activities: Sequence[Activity], trained: Trained | None) -> Verdict:
    if not activities:
        return Verdict(verdict=["Too little is traced to say if it is sparse enough to bother."])

    def mean(figure: Callable[[Activity], float], routed: bool = False) -> float:
        widths = [ffn.routed_neurons if routed else ffn.neurons for ffn in spec.ffns]
        return float(np.average([figure(each) for each in activities], weights=widths))

    zeros = mean(lambda each: each.routed_sparsity, routed=True)
    effective = mean(lambda each: each.effective_sparsity, routed=True)
    hot, limit = mean(lambda each: skew(each.heat)), _speedup_limit(spec)
    has_zeros = any(ffn.exact_zeros for ffn in spec.ffns)
    speedup = _likely_speedup(spec, activities) if has_zeros else None
    if trained:
        speedup = trained.sparsity_speedup
    worthwhile = None if speedup is None else speedup >= WORTHWHILE_SPEEDUP
    if speedup is None and limit < WORTHWHILE_SPEEDUP:
        worthwhile = False

    if has_zeros:
        neurons = "the routed experts' neurons" if spec.has_experts else "its neurons"
        found = f"For a typical token, {zeros:.1%} of {neurons} are zero."
    else:
        found = (
            f"Its {spec.ffns[0].activation} neurons are never exactly zero, so skipping any costs "
            f"some KL. They are often small, for an effective sparsity of {effective:.0%}."
        )
    answer = {True: "Yes.", None: "A little, at best.", False: "No."}[worthwhile]
    if worthwhile is False and zeros >= _SPARSE:
        answer = "It is sparse, but gains little."
    lines = [f"Sparse enough to bother? {answer} {found}", _gain(speedup, limit, trained)]
    if spec.has_experts:
        lines.append(_routing(activities))
    lines.append(_skew(hot, has_zeros))
    if trained and (measured := trained.held_out):
        lines.append(
            f"Its KL from the dense model is {measured.kl:.4f}, on {measured.tokens:,} held-out "
            f"tokens (text fingerprint {measured.text_fingerprint or 'not recorded'}). "
            "A bundle's total adds quantisation."
        )
    return Verdict(
        verdict=lines,
        worthwhile=worthwhile,
        estimated_speedup=speedup,
        sparsity=mean(lambda each: each.sparsity),
        routed_sparsity=zeros,
        effective_sparsity=effective,
        skew=hot,
    )


def _gain(speedup: float | None, limit: float, trained: Trained | None) -> str:
    if trained:
        what = (
            "Skipping and the other shortcuts give" if _has_shortcuts(trained) else "Skipping gives"
        )
        return (
            f"{what} an estimated {speedup:.2f} times the dense speed on a CPU, "
            f"within a KL budget of {trained.max_kl:g}."
        )
    share = f"The FFNs take an estimated {1 - 1 / limit:.0%} of a dense token's time on a CPU"
    if speedup is None and limit < WORTHWHILE_SPEEDUP:
        return f"{share}, so even skipping all of them would gain little."
    if speedup is None:
        return f"{share}. Only `hotcold train` can tell how much of that a KL budget saves."
    return f"{share}, and skipping the zeros should give about {speedup:.1f} times its speed."


def _has_shortcuts(trained: Trained) -> bool:
    return bool(trained.shortcuts.shortlist or trained.shortcuts.coarse)


def _routing(activities: Sequence[Activity]) -> str:
    mixtures = [each for each in activities if each.ffn.experts]
    routed = np.mean([each.ffn.routed_neurons / each.ffn.neurons for each in mixtures])
    busiest = np.mean([each.expert_skew or 0 for each in mixtures])
    return (
        f"A token is routed to {routed:.0%} of the experts, which dense decoding gains from too. "
        f"The busiest {busiest:.0%} of them are behind {HOT_SHARE:.0%} of the activations."
    )


def _skew(hot: float, has_zeros: bool) -> str:
    meaning = "so a small hot set in VRAM can do most of the work"
    if hot > _SKEWED:
        meaning = "so no small hot set does most of the work"
    return (
        f"Skew: {hot:.0%} of a layer's neurons are behind {HOT_SHARE:.0%} of its activations"
        f"{'' if has_zeros else ' by magnitude'}, {meaning}."
    )


def _speedup(layout: Layout) -> float:
    weights = default_weights(layout.spec)
    return cpu_seconds(Layout.dense(layout.spec), weights) / cpu_seconds(layout, weights)


def _speedup_limit(spec: ModelSpec) -> float:
    """If no neuron were read at all."""
    never = [np.zeros(ffn.neurons, np.float32) for ffn in spec.ffns]
    return _speedup(replace(Layout.dense(spec), selected=never, kept=never))


def _likely_speedup(spec: ModelSpec, activities: Sequence[Activity]) -> float:
    selectors, selected, kept = map(list, zip(*map(_likely_selection, activities), strict=True))
    return max(1.0, _speedup(Layout(spec, selectors, selected, kept)))


def _likely_selection(activity: Activity) -> tuple[Selector, np.ndarray, np.ndarray]:
    ffn = activity.ffn
    routed = ffn.even_routing()
    if not ffn.exact_zeros:
        return Selector(kind="dense"), routed, routed
    if ffn.experts:  # one predictor for all of them is not counted on
        return Selector(kind="gate-first"), routed, routed * (1 - activity.routed_sparsity)
    kept = np.sort(activity.frequency)[::-1]
    if activity.sparsity < _SPARSE:
        return Selector(kind="gate-first"), routed, kept
    selector = Selector(kind="predicted", width=min(ffn.neurons, ffn.hidden) // 4 or 1)
    return selector, np.minimum(kept + _WRONGLY_SELECTED, 1), kept
