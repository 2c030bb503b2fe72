"""All four stages in one call."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...data.sources import Sources, checked_sources
from ...runtime.bundle.manifest import MANIFEST, PLACEMENT, Manifest
from ...runtime.bundle.reader import is_bundle
from ...runtime.model.precision import Weights, default_weights
from ...runtime.model.spec import ModelSpec
from ...runtime.placement.budget import Budget, check_objective, show_size
from ...runtime.placement.layout import Layout
from ...runtime.placement.stored import Placement, choose_context
from ...runtime.system.errors import HotcoldError
from ...runtime.system.files import user_path
from ...runtime.system.progress import notify, whole_job
from ...runtime.system.ram import ram_at_hand
from ...runtime.system.time_left import TimeLeft
from ..estimates import bundle_bytes, check_tokens, default_tokens, work_bytes
from ..float_model import choose_device
from ..quantizing.origins import own_weights
from ..sources.checkpoint import Checkpoint
from ..sources.download import download_needs, read_config
from ..sources.families import describe
from ..storage.free_space import check_disk
from ..storage.staging import check_ours, unfinished
from ..workdir import (
    LEFT_OUT,
    STAGE,
    WORK,
    Traced,
    Trained,
    kept_revision,
    whole_record,
    work_beside,
)
from .bundling import bundle, bundle_dense, check_replaceable
from .memory import check_ram, dense_memory, stage_memory
from .planning import stage_seconds
from .processes import is_launched
from .solving import check_weights, place_and_describe, solve
from .trace_text import kept_tokens
from .tracing import trace
from .training import check_max_kl, train


@dataclass(frozen=True)
class Prepared:
    bundle: Path
    work: Path | None  # a dense bundle has none of these three
    traced: Traced | None
    trained: Trained | None
    placement: dict[str, Any]
    manifest: Manifest


def prepare(
    model: str | Path,
    output: str | Path,
    *,
    work: str | Path | None = None,
    data: Sources = (),
    column: str | Sequence[str] = (),
    encoding: str | None = None,
    tokens: int | None = None,
    activation: str | None = None,
    revision: str | None = None,
    max_kl: float | None = None,
    dense: bool = False,
    vram_budget: str | float | None = None,
    ram_budget: str | float | None = None,
    hardware: str | None = None,
    weights: str | None = None,
    context: int | None = None,
    slots: int = 1,
    kv: str = "f16",
    objective: str = "time",
    device: str = "auto",
) -> Prepared:
    """Make the bundle `output` from `model`. Work is kept in `work`, by default `output`.work.

    The text, tokens, revision, KL budget and weights, if left out, stay as that work was made.
    """
    output = user_path(output)
    work = user_path(work) if work else work_beside(output)

    # What the later stages would refuse is refused now, before the slow ones.
    if work.resolve().is_relative_to(output.resolve()):
        raise HotcoldError(f"The work folder {work} is inside the bundle. Put it elsewhere.")
    if is_launched():
        raise HotcoldError(
            "Only `hotcold trace` runs on several processes. Launch that, then prepare."
        )
    check_ours(output, "bundle", MANIFEST)
    check_max_kl(max_kl)
    chosen, aim = check_weights(weights), check_objective(objective)
    budget = Budget.parse(vram_budget, ram_budget, hardware, context, slots, kv)
    sources = checked_sources(data, column, encoding)
    if dense and (sources or tokens is not None or max_kl is not None or chosen == "mixed"):
        raise HotcoldError(
            "--dense skips calibration, so it takes no --data, --tokens, --max-kl or mixed "
            "weights. Leave out one or the other."
        )
    revision = revision or (None if dense else kept_revision(work, str(model)))
    config = read_config(str(model), revision)
    spec = describe(config, activation).spec
    choose_context(spec, context)
    asked = chosen or (None if dense else _kept_weights(work, spec))
    chosen = asked or default_weights(spec, calibrated=not dense)
    on_gpu = choose_device(device).type != "cpu"
    likely = check_tokens(tokens) or kept_tokens(work / "trace", sources)
    likely = likely or default_tokens(spec, on_gpu, bool(sources))
    if not dense:
        _check_ram(spec, chosen, likely, on_gpu, work, output)
    elif not is_bundle(output):
        check_ram(dense_memory(spec, chosen))
    needs = download_needs(str(model), activation, revision)
    needs[unfinished(output)] = bundle_bytes(spec, chosen, dense)  # beside any old one
    check_disk(needs if dense else needs | {work: work_bytes(spec, likely, chosen)})
    checkpoint = Checkpoint(str(model), activation, revision)
    asked = asked or own_weights(checkpoint)
    chosen = asked or chosen
    check_replaceable(output, checkpoint.identity, traced=not dense)
    if is_bundle(output) and not dense and not (work / WORK).is_file():
        notify(f"{work} has no earlier work, so the bundle in {output} will be made anew.")

    if dense:
        placed, plan = place_and_describe(Layout.dense(checkpoint.spec), chosen, budget, aim)
        manifest = bundle_dense(checkpoint, output, placed)
        return Prepared(output, None, None, None, plan, manifest)
    forecast = stage_seconds(spec, config, likely, chosen, ram_at_hand())
    time_left = TimeLeft(forecast, resumed=(work / WORK).is_file(), faster=on_gpu)
    with whole_job(time_left):
        time_left.begin("trace")
        traced = trace(
            model,
            work,
            data=sources,
            tokens=tokens,
            activation=activation,
            revision=revision,
            device=device,
        )
        time_left.begin("train")
        trained = train(work, max_kl=max_kl, mixed=chosen == "mixed", device=device)
        placement = solve(
            work,
            vram_budget=vram_budget,
            ram_budget=ram_budget,
            hardware=hardware,
            weights=asked,
            context=context,
            slots=slots,
            kv=kv,
            objective=objective,
        )
        time_left.begin("bundle")
        manifest = bundle(work, output, device=device)
    return Prepared(output, work, traced, trained, placement, manifest)


def _check_ram(
    spec: ModelSpec, weights: Weights, tokens: int, on_gpu: bool, work: Path, output: Path
) -> None:
    """For the stages that have never finished. One that is to be redone checks for itself."""
    finished = {stage: (work / stage / STAGE).is_file() for stage in ("trace", "train")}
    finished["bundle"] = finished["train"] and is_bundle(output)
    needs = stage_memory(spec, weights, tokens, on_gpu)
    need = max((needs[stage] for stage in needs if not finished[stage]), default=0)
    dense = dense_memory(spec, default_weights(spec, calibrated=False))
    check_ram(need, f" `prepare --dense` needs about {show_size(dense)}." * (dense < need))


def _kept_weights(work: Path, spec: ModelSpec) -> Weights | None:
    """The format of last time, if that was not the default."""
    placed = whole_record(work / PLACEMENT, Placement)
    if not placed or placed.weights == default_weights(spec):
        return None
    notify(f"This work folder was solved with --weights {placed.weights}. {LEFT_OUT}")
    return placed.weights
