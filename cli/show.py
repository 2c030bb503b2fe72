"""Results as text and tables, on stdout."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, starmap
from typing import TYPE_CHECKING, Any

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table

from ..runtime.placement.budget import WORTHWHILE_SPEEDUP, show_size
from ..runtime.system.time_left import show_duration
from ..solver.strategies import BASELINES

if TYPE_CHECKING:
    from ..pipeline.evaluation.against_dense import Evaluation
    from ..pipeline.evaluation.questions import Answers
    from ..pipeline.stages.preparing import Prepared
    from ..pipeline.workdir import Traced, Trained, TrainedLayer
    from ..runtime.bundle.manifest import Manifest
    from ..runtime.model.blocks import FeedForwardSpec
    from ..runtime.model.selector import Selector
    from ..runtime.model.shortcuts import Shortcuts
    from ..runtime.model.spec import ModelSpec


def as_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value)).decode())


def table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], width: int | None = None
) -> None:
    grid = Table(*headings, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        grid.add_row(*map(str, row))
    Console(width=width or table_width(), markup=False, highlight=False, emoji=False).print(grid)


def table_width(in_a_pipe: int = 120) -> int:
    return Console().width if sys.stdout.isatty() else in_a_pipe


def _layer_row(index: int, selector: Selector, *shares: float) -> tuple[object, ...]:
    name = f"predicted, width {selector.width}" if selector.width else selector.kind
    return (index, name, *(f"{share:.1%}" for share in shares))


def traced(result: Traced) -> None:
    firing = sum(result.firing) / len(result.firing)
    print(f"Traced {result.tokens:,} tokens. On average {firing:.1%} of the neurons fire.")


def trained(result: Trained) -> None:
    def row(index: int, layer: TrainedLayer) -> tuple[object, ...]:
        read = layer.selected, layer.kept, layer.kept if layer.summed is None else layer.summed
        return _layer_row(index, layer.selector, *read, layer.recall, layer.time)

    headings = ("FFN", "Selector", "Selected", "Kept", "Summed", "Recall", "Est. FFN time")
    table(headings, starmap(row, enumerate(result.layers)))
    shortcuts_taken(result.shortcuts)
    what = "KL from the dense model"
    if result.narrowed is not None:
        wide = result.mix.formats[0]
        print(f"Mixed weights: {len(result.narrowed)} matrices take fewer bits than at {wide}.")
        what = "KL from those and from skipping"
    kl = _kl(result.kl, result.kl_interval)
    # A budget of 0 skips nothing, and so is measured on no text.
    text = f", {text_label(result.text_fingerprint)}" if result.max_kl else ""
    tightened = result.held_out and result.held_out.kl == result.kl != 0
    where = "the test text, on which it was tightened" if tightened else "the tuning text"
    print(f"{what}: {kl} on {where} (budget {result.max_kl:g}{text}).")
    if (other := result.held_out) and not tightened:
        print(
            f"On {other.tokens:,} positions of other text ({text_label(other.text_fingerprint)}): "
            f"{_kl(other.kl, other.kl_interval)}."
        )
    print(
        f"Estimated speed-up on a CPU: {result.speedup:.2f}x, of which skipping gives "
        f"{result.sparsity_speedup:.2f}x."
    )
    if result.sparsity_speedup < WORTHWHILE_SPEEDUP:
        print("Sparsity will not help this model much within that budget.")


def _kl(kl: float, interval: tuple[float, float] | None) -> str:
    return f"{kl:.4f}" + (f" (95%: {interval[0]:.4f} to {interval[1]:.4f})" if interval else "")


def text_label(fingerprint: str | None) -> str:
    return f"text fingerprint {fingerprint or 'not recorded'}"


def shortcuts_taken(shortcuts: Shortcuts) -> None:
    if shortcuts.shortlist:
        print(f"The head is screened, and its best {shortcuts.shortlist:,} rows are then exact.")
    if count := len(shortcuts.coarse):
        print(f"{count} of attention's projections are decoded from four-bit copies.")


def outlook(plans: list[dict[str, Any]]) -> None:
    """Of one model, with each budget in each format."""
    plan, by_format = plans[0], {each["weights"]: each for each in plans}
    model, alone = plan["spec"], len(by_format) == 1

    def takes(own: dict[str, Any]) -> dict[str, str]:
        sizes = own["bundle_bytes"]
        bundles = {f"Bundle, {name}": size for name, size in sizes.items()}
        return {
            "Checkpoint": show_size(own["checkpoint_bytes"]),
            f"Work folder, for {own['tokens']:,} tokens": show_size(own["work_bytes"]),
            **{
                name: f"at most {show_size(size)}"
                for name, size in (bundles if alone else {"Bundle": sizes[own["weights"]]}).items()
            },
            "Memory": f"about {show_size(own['memory_bytes'])}",
            "Time, on this CPU": f"about {show_duration(own['prepare_seconds'])}",
        }

    print(f"{plan['model']} is supported ({plan['family']}). {model_facts(model)}")
    print("\nAll that follows is estimated from its config.\n")
    columns = [takes(own) for own in by_format.values()]
    rows = ((name, *(column[name] for column in columns)) for name in columns[0])
    table(("Preparing", *(["Takes"] if alone else by_format)), rows)
    gains = ", ".join(
        f"{own['speedup']:.1f}x" + (" its dense speed" if alone else f" over dense {name}")
        for name, own in by_format.items()
    )
    print(f"\nLikely gain on a CPU: {gains}. That assumes {plan['assumption']}.")
    unconvertible = model.is_recurrent or any(ffn.framed for ffn in model.ffns)
    if not (model.exact_zeros or model.has_experts or unconvertible or "text_only" in plan):
        print("`hotcold finetune` can make it sparse, at a cost in quality.")
    print()
    if len(plans) > 1:
        return comparison(plans)
    placement(plan)


def _placement_rows(plan: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    """Successive layers that are placed alike share a row, which has the sum of their VRAM."""

    def decision(step: dict[str, Any]) -> tuple[object, ...]:
        return step["name"].split()[0], _placed(plan, step), step["why"]

    for _, alike in groupby(plan["steps"], decision):
        first, *others = steps = list(alike)
        name, vram = first["name"], show_size(sum(step["vram_bytes"] for step in steps))
        if others:
            name = f"layers {name.split()[-1]}-{others[-1]['name'].split()[-1]}"
        yield (name, *_placed(plan, first), vram, first["why"])


def _placed(plan: dict[str, Any], step: dict[str, Any]) -> tuple[str, ...]:
    neurons = f"{step['gpu_neurons']:,}/{step['neurons']:,}"
    if extra := step["gpu_gate_rows"] - step["gpu_neurons"]:
        neurons += f" +{extra:,} gates"
    ffn: tuple[str, ...] = (neurons, f"{step['gpu_share']:.0%}") if step["neurons"] else ("", "")
    where = step["dense_parts"].upper()
    if len(plan["vram_budgets"]) > 1 and step["gpu"] is not None:
        where += f" {step['gpu']}" if where == "GPU" else f", with GPU {step['gpu']}"
    if plan["disk_bytes"]:
        gates = ", gates in RAM" * (step["disk_neurons"] > step["disk_gate_rows"])
        ffn += (f"{step['disk_neurons']:,}{gates}" if step["neurons"] else "",)
    return (where, *ffn)


def placement(plan: dict[str, Any]) -> None:
    estimate = f"Estimated, not measured: {_speed(plan['estimated_tokens_per_second'])} tokens/s"
    print(
        f"Placement for {plan['weights']} weights, a context of {plan['context']:,} and "
        f"{_sizes(plan['vram_budgets'])} of VRAM ({plan['hardware']} profile):"
    )
    headings = ("Part", "Dense parts", "GPU neurons", "GPU's FFN work")
    table(
        (*headings, *["On disk"] * bool(plan["disk_bytes"]), "VRAM", "Why"), _placement_rows(plan)
    )
    reserve = f"{show_size(plan['vram_overhead_bytes'])} for the CUDA reserve and scratch"
    ram = f"RAM {show_size(plan['ram_bytes'])}"
    if disk := plan["disk"]:
        ram += (
            f" of {show_size(plan['ram_budget'])}, and {show_size(plan['disk_bytes'])} on a "
            f"disk that reads {disk.bytes_per_second / 1e6:,.0f} MB/s"
        )
    if plan["vram_bytes"]:
        print(f"VRAM {_sizes(plan['vram_bytes_by_gpu'])}, with {reserve}. {ram}.")
        print(f"{estimate}, against {plan['estimated_cpu_tokens_per_second']:,.0f} all in RAM.")
        for name, speed in plan.get("estimated_baselines", {}).items():
            print(f"  {BASELINES[name]}: {_speed(speed)} (estimate)")
        if plan["fits_entirely"]:
            print("The model fits entirely in VRAM.")
    else:
        cause = f" Using a GPU at all takes {reserve}." if any(plan["vram_budgets"]) else ""
        print(f"No VRAM. {ram}.{cause}")
        print(f"{estimate} on that profile's CPU.")
    if not plan["optimal"]:
        print("The solver ran out of time: this placement fits, but may not be the fastest.")


def _sizes(counts: Sequence[int]) -> str:
    return " + ".join(map(show_size, counts))


def _speed(tokens_per_second: float | None) -> str:
    return f"{tokens_per_second:,.1f}" if tokens_per_second else "none found"


def comparison(plans: list[dict[str, Any]]) -> None:
    rows = (
        (
            plan["weights"],
            _sizes(plan["vram_budgets"]),
            _sizes(plan["vram_bytes_by_gpu"]),
            show_size(plan["ram_bytes"]),
            "fits entirely" if plan["fits_entirely"] else f"{plan['gpu_activation_share']:.0%}",
            _speed(plan["estimated_tokens_per_second"]) + "*" * (not plan["optimal"]),
            *map(_speed, plan["estimated_baselines"].values()),
        )
        for plan in plans
    )
    print(f"Estimated tokens/s, not measured ({plans[0]['hardware']} profile):")
    table(("Weights", "Budget", "VRAM", "RAM", "GPU's activations", "Placed", *BASELINES), rows)
    if not all(plan["optimal"] for plan in plans):
        print("* The solver ran out of time, so a faster placement may exist.")


def bundled(manifest: Manifest, folder: object) -> None:
    size = show_size(sum(file.bytes for file in manifest.files.values()))
    commit = f" at {manifest.commit}" if manifest.commit else ""
    print(f"Bundle {folder}: {manifest.model}{commit}, {manifest.weights}, {size}.")
    if manifest.version == 1:
        print(f"Its tokenizer may differ from the checkpoint's. Run `hotcold refresh {folder}`.")
    what = "Total KL from the float model, quantisation included"
    if (share := manifest.exact_share) is not msgspec.UNSET:
        what = "Total KL added to the checkpoint's own values, skipping included"
        shown = min(share, 0.999) if share < 1 else share
        rest = ", and the rest are rounded here" * (share < 1)
        print(f"The checkpoint was quantised. {shown:.1%} of its weights are kept exactly{rest}.")
        if share < 1 and not manifest.against_float:
            print(f"`hotcold eval {folder} --reference MODEL` measures the KL that this adds.")
    if measured := manifest.against_float:
        print(
            f"{what}: {_kl(measured.kl, measured.kl_interval)}. Top-1 agreement "
            f"{measured.top1_agreement:.1%}, on {measured.tokens:,} held-out tokens "
            f"({text_label(measured.text_fingerprint)})."
        )


def model_facts(model: ModelSpec) -> str:
    encoder = f"{len(model.encoder)} dense encoder layers and " if model.has_encoder else ""
    kinds = Counter(map(_ffn_facts, model.ffns))
    alike = list(kinds.values()) == [len(model.decoder)]
    ffns = " and ".join(f"{'each' if alike else n} with {kind}" for kind, n in kinds.items())
    facts = (
        f"{model.parameters / 1e6:,.0f}M parameters: {encoder}{len(model.decoder)} layers of "
        f"width {model.hidden:,}, {ffns}."
    )
    routed = {ffn.experts.routed for ffn in model.ffns if ffn.experts}
    if not routed:
        return facts
    return (
        f"{facts} A token is routed to {' or '.join(map(str, sorted(routed)))} of them, "
        f"which leaves {model.active_parameters / 1e6:,.0f}M parameters."
    )


def _ffn_facts(ffn: FeedForwardSpec) -> str:
    experts = f" in {ffn.experts.count} experts" if ffn.experts else ""
    return f"{ffn.neurons:,} {ffn.activation} neurons{experts}"


def prepared(result: Prepared) -> None:
    if result.traced and result.trained:
        traced(result.traced)
        print()
        trained(result.trained)
        print()
    placement(result.placement)
    print()
    bundled(result.manifest, result.bundle)


def answers(by_kind: dict[str, Answers]) -> None:
    rows = (
        (
            f"{kind.capitalize()}, {found.questions}",
            f"{found.dense_accuracy:.1%}",
            f"{found.sparse_accuracy:.1%}",
            found.only_dense_right,
            found.only_sparse_right,
            found.identical_replies,
        )
        for kind, found in by_kind.items()
    )
    headings = ("Dense right", "Sparse right", "Only dense", "Only sparse", "Identical replies")
    table(("Questions", *headings), rows)


def evaluation(result: Evaluation) -> None:
    read, dense = result.bytes_per_token / 1e6, result.dense_bytes_per_token / 1e6
    rows = (
        ("Perplexity", f"{result.perplexity:.3f} (dense {result.dense_perplexity:.3f})"),
        ("KL", _kl(result.kl, result.kl_interval)),
        ("Top-1 agreement", f"{result.top1_agreement:.1%}"),
        ("Recall", f"{result.recall:.1%}"),
        ("FFN bytes read", f"{result.ffn_bytes_share:.1%}, predictors included"),
        ("MB read for a token", f"{read:,.1f} (dense {dense:,.1f})"),
    )
    table(
        (
            "Sparse against dense",
            f"{result.tokens:,} tokens ({text_label(result.text_fingerprint)})",
        ),
        rows,
    )
    if result.total_kl is not None:
        totals = (
            ("Total KL", _kl(result.total_kl, result.total_kl_interval)),
            ("  from quantisation", f"{result.quantization_kl:.4f}"),
            ("  from sparsity", f"{result.sparsity_kl:.4f}"),
            ("Top-1 agreement", f"{result.total_top1_agreement:.1%}"),
            ("Its perplexity", f"{result.reference_perplexity:.3f}"),
        )
        print()
        table(("Against the reference", ""), totals)
