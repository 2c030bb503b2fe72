"""The table with a row for each FFN."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import msgspec

from ...runtime.model.selector import Selector
from ...runtime.placement.budget import show_size
from .activity import Activity, skew
from .subject import Selectors, Subject


class LayerFacts(msgspec.Struct, frozen=True, kw_only=True):
    """None is what no stage has found yet, or what does not apply."""

    layer: int  # in the checkpoint's decoder
    ffn: int  # among the FFNs, as a trace counts its layers
    activation: str
    neurons: int
    experts: int | None
    routed_experts: int | None
    # From a trace
    sparsity: float | None = None
    routed_sparsity: float | None = None
    effective_sparsity: float | None = None
    skew: float | None = None
    skew_by: str | None = None
    expert_skew: float | None = None
    # From selectors
    selector: Selector | None = None
    selected: float | None = None
    kept: float | None = None
    summed: float | None = None
    recall: float | None = None
    precision: float | None = None
    predictor_parameters: int | None = None
    predictor_bytes: int | None = None
    # From a placement
    gpu_neurons: int | None = None
    disk_neurons: int | None = None


def layer_facts(subject: Subject) -> list[LayerFacts]:
    found, placement = [], subject.placement
    cuts = [choice for choice in placement.choices if choice.cut] if placement else []
    for index, (layer, ffn) in enumerate(zip(subject.ffn_layers, subject.spec.ffns, strict=True)):
        known: dict[str, Any] = {}
        if subject.activities:
            known |= _traced(subject.activities[index])
        if subject.selectors:
            known |= _selecting(subject.selectors, index)
        if cuts:
            known["gpu_neurons"] = cuts[index].gpu_neurons
            known["disk_neurons"] = cuts[index].disk_neurons
        found.append(
            LayerFacts(
                layer=layer,
                ffn=index,
                activation=ffn.activation,
                neurons=ffn.neurons,
                experts=ffn.experts.count if ffn.experts else None,
                routed_experts=ffn.experts.routed if ffn.experts else None,
                **known,
            )
        )
    return found


def _traced(activity: Activity) -> dict[str, Any]:
    return {
        "sparsity": activity.sparsity,
        "routed_sparsity": activity.routed_sparsity,
        "effective_sparsity": activity.effective_sparsity,
        "skew": skew(activity.heat),
        "skew_by": activity.measure,
        "expert_skew": activity.expert_skew,
    }


def _selecting(selectors: Selectors, index: int) -> dict[str, Any]:
    spec, selector = selectors.layout.spec, selectors.layout.selectors[index]
    ffn, recalls = spec.ffns[index], selectors.recalls
    shares = {name: float(own.mean()) for name, own in selectors.frequencies(index).items()}
    # After a predictor the gate's threshold is zero, so what is kept is what it selected rightly.
    is_measured = selector.width and recalls and shares["selected"]
    shapes = selector.predictor(ffn.hidden, ffn.neurons)
    return {
        **shares,
        "selector": selector,
        "recall": recalls[index] if recalls else None,
        "precision": shares["kept"] / shares["selected"] if is_measured else None,
        "predictor_parameters": sum(map(prod, shapes.values())),
        "predictor_bytes": selectors.predictor_bytes(spec.ffn_parts[index]),
    }


_Cell = Callable[[LayerFacts], str]


class TextTable(NamedTuple):
    headings: list[str]
    rows: list[list[str]]


def activity_table(layers: list[LayerFacts]) -> TextTable:
    columns = {"Sparsity": "sparsity"}
    if has_experts := any(layer.experts for layer in layers):
        columns["Among routed"] = "routed_sparsity"
    columns |= {"Effective sparsity": "effective_sparsity", "Skew": "skew"}
    if has_experts:
        columns["Experts' skew"] = "expert_skew"
    return _table(layers, {heading: _share(name) for heading, name in columns.items()})


def selector_table(layers: list[LayerFacts], times: Sequence[float] = ()) -> TextTable:
    def name(layer: LayerFacts) -> str:
        assert layer.selector
        width = layer.selector.width
        return f"predicted, width {width}" if width else layer.selector.kind

    def size(layer: LayerFacts) -> str:
        return show_size(layer.predictor_bytes) if layer.predictor_bytes else "-"

    shares = ["selected", "kept", "summed", "recall"]
    columns: dict[str, _Cell] = {"Selector": name}
    columns |= {share.capitalize(): _share(share) for share in shares}
    if any(layer.predictor_bytes for layer in layers):
        columns |= {"Precision": _share("precision"), "Predictor": size}
    if times:
        columns["Time"] = lambda layer: f"{times[layer.ffn]:.1%}"
    return _table(layers, columns)


def _share(name: str) -> _Cell:
    return lambda layer: "-" if (share := getattr(layer, name)) is None else f"{share:.1%}"


def _table(layers: list[LayerFacts], columns: dict[str, _Cell]) -> TextTable:
    rows = [[str(layer.layer), *(cell(layer) for cell in columns.values())] for layer in layers]
    return TextTable(["Layer", *columns], rows)
