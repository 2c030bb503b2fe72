"""The comparison: what is checked first, and the report."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...data.builtin import SCORING_TEXT
from ...data.sources import Source, Sources, checked_sources
from ...data.traces import Sample
from ...runtime.jit.target import choose_threads, processor_name
from ...runtime.loading.deciding import check_device
from ...runtime.loading.placements import Devices
from ...runtime.placement.budget import Budget
from ...runtime.system.errors import HotcoldError
from ...runtime.system.files import cache_root, user_path
from ...runtime.system.progress import notify
from ..evaluation.scoring import text_fingerprint
from .entrants import Entrant, enter, printable
from .plot import check_plot, write_plot
from .references import Group, form_groups
from .scores import Score, cut_samples, score
from .speeds import time_entrants

_SPEEDS = (
    "decode_tokens_per_second",
    "decode_range",
    "prefill_tokens_per_second",
    "prefill_range",
    "notice",
)


def compare(
    bundles: Sequence[Path],
    plot: Path,
    *,
    data: Sources = (),
    column: str | Sequence[str] = (),
    encoding: str | None = None,
    tokens: int,
    reference: str | None = None,
    use_float: bool = True,
    rounds: int,
    threads: int | None = None,
    devices: Devices,
) -> dict[str, Any]:
    """With no `rounds`, nothing is timed."""
    if reference is not None and not use_float:
        raise HotcoldError("--reference names a float model. Leave out that, or --no-float.")
    sources, threads = checked_sources(data, column, encoding), choose_threads(threads)
    check_device(devices.device)
    Budget.parse(devices.vram_budget, devices.ram_budget, devices.hardware)
    check_plot(plot := user_path(plot))
    entrants = enter(bundles)
    settings = [entrant.settings for entrant in entrants]  # which reads each one's placement
    groups = form_groups(entrants, reference, use_float)
    group_of = {entrant: group for group in groups for entrant in group.entrants}
    samples = {group: _samples(group, sources, tokens, threads) for group in groups}

    speeds: list[dict[str, Any]] = [{} for _ in entrants]
    if rounds:
        timed = [(entrant, samples[group_of[entrant]]) for entrant in entrants]
        speeds = time_entrants(timed, rounds, threads, devices)
    folder, scores = cache_root() / "bench", dict[Entrant, Score]()
    if any(group.checkpoint for group in groups):
        notify(f"The float model's logits are kept in {folder}, for the next comparison.")
    for group in groups:
        scores |= score(group, samples[group], folder, threads)

    results = []
    for index, entrant in enumerate(entrants):
        group = group_of[entrant]
        first = entrants.index(group.entrants[0])
        own, baseline = scores[entrant].comparison, scores[entrants[first]].comparison
        difference, interval = (None, None) if index == first else own.kl_over(baseline)
        result = {
            "name": entrant.name,
            "bundle": printable(str(entrant.bundle.folder)),
            "settings": settings[index],
            "bytes": entrant.bundle.bytes,
            "bytes_per_token": scores[entrant].bytes_per_token,
            "tokens": own.tokens,
            "text_fingerprint": text_fingerprint(samples[group]),
            "calibrated_on_text": entrant.has_seen(sources, samples[group]) if sources else False,
            "kl_from": "float" if group.checkpoint else "dense",
            "reference": group.reference,
            "kl": own.kl,
            "kl_interval": own.kl_interval,
            "baseline": first,
            "kl_difference": difference,
            "kl_difference_interval": interval,
            "top1_agreement": own.top1_agreement,
            "perplexity": own.perplexity,
            "reference_perplexity": own.reference_perplexity,
        }
        results.append(result | {key: speeds[index].get(key) for key in _SPEEDS})
    return {
        "data": [printable(source.name) for source in sources],
        "processor": processor_name(),
        "threads": threads,
        "rounds": rounds,
        "plot": printable(str(plot)) if write_plot(plot, results) else None,
        "results": results,
    }


def _samples(group: Group, sources: list[Source], tokens: int, threads: int) -> list[Sample]:
    samples = cut_samples(group, sources or [SCORING_TEXT], tokens, threads)
    if (found := sum(sample.scored for sample in samples)) < tokens:
        notify(f"The text gives {found:,} of the {tokens:,} positions wanted.")
    return samples
