"""The commands that describe a bundle or a work folder, and change neither."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
from typer import Argument, Option

from .. import pipeline
from ..pipeline.reporting.activity import HOT_SHARE
from ..pipeline.reporting.layers import activity_table, layer_facts, selector_table
from ..pipeline.reporting.subject import Subject, open_bundle, subject_of
from ..pipeline.reporting.verdict import judge
from ..pipeline.workdir import is_work
from ..runtime.bundle.reader import Bundle
from ..runtime.placement.explaining import describe
from ..runtime.system.errors import HotcoldError
from ..runtime.system.progress import notify
from . import options, show

if TYPE_CHECKING:
    from ..pipeline.reporting.work_state import WorkState

Folder = Annotated[
    Path,
    Argument(
        metavar="BUNDLE|WORK",
        parser=options.folder,
        help="A bundle's folder, a stored name, or a work folder at any stage.",
    ),
]


def inspect(
    folder: Folder,
    verify: Annotated[bool, Option("--verify", help="Check every file's hash.")] = False,
    layers: Annotated[
        Path | None, Option(help="Write the table of layers to this .csv or .parquet file.")
    ] = None,
    hot_neurons: Annotated[
        Path | None, Option(help="Likewise the hot neurons, by their index in the checkpoint.")
    ] = None,
    hot_share: Annotated[
        float | None,
        Option(help="Of a layer's activations, which those make up. Default: 0.8; 1 is all."),
    ] = None,
    json: options.Json = False,
) -> None:
    """Describe a bundle or a work folder: sparsity, selectors, quality and placement."""
    if hot_share is not None and not hot_neurons:
        raise HotcoldError("--hot-share is for the table of hot neurons. Give --hot-neurons too.")
    opened: Bundle | WorkState
    if is_work(folder):
        from ..pipeline.reporting import work_state  # a run-only install has no pyarrow

        opened = work_state.WorkState(folder)
        subject = opened.subject
        if verify:
            count = opened.verify()
            notify(f"All {count} files match their hashes." if count else "It records no hashes.")
    else:
        subject = subject_of(opened := open_bundle(folder))
        if verify:
            opened.verify()
            notify("Every file matches its hash.")
    if layers or hot_neurons:
        from ..pipeline.reporting.table_files import write_tables

        write_tables(subject, layers, hot_neurons, HOT_SHARE if hot_share is None else hot_share)
    if isinstance(opened, Bundle):
        _show_bundle(opened, subject, json)
    else:
        _show_work(opened, json)


def _show_bundle(bundle: Bundle, subject: Subject, json: bool) -> None:
    manifest, layers = bundle.manifest, layer_facts(subject)
    plan = describe(bundle.layout, bundle.placement)
    if json:
        facts = {"model": manifest.model, "version": manifest.version, "bytes": bundle.bytes}
        stated = {"commit": manifest.commit, "sampling": manifest.sampling}
        model = {"architecture": manifest.architecture, "spec": bundle.spec}
        details = {
            "layers": layers,
            "shortcuts": manifest.shortcuts,
            "calibration": manifest.calibration,
            "against_float": manifest.against_float,
        }
        return show.as_json(facts | stated | model | details | plan)
    show.bundled(manifest, bundle.folder)
    print(show.model_facts(bundle.spec), end="\n\n")
    show.table(*selector_table(layers))
    show.shortcuts_taken(manifest.shortcuts)
    print()
    show.placement(plan)


def _show_work(state: WorkState, json: bool) -> None:
    origin, subject, trained = state.work.origin, state.subject, state.trained
    layers, verdict = layer_facts(subject), judge(subject.spec, subject.activities, trained)
    selectors, placement = subject.selectors, subject.placement
    plan = describe(selectors.layout, placement) if selectors and placement else {}
    if json:
        facts = {"model": origin.model, "version": origin.version, "commit": origin.commit}
        progress = {"stage": state.stage, "next": state.next_command, "tokens": state.tokens}
        model = {"architecture": origin.architecture, "spec": origin.spec}
        details = {"layers": layers, "train": trained}
        return show.as_json(
            facts | progress | msgspec.structs.asdict(verdict) | model | details | plan
        )
    print(f"Work folder {state.folder}: {origin.model}. {show.model_facts(subject.spec)}")
    print(f"{state.status()} Next: {state.next_command}", end="\n\n")
    print(*verdict.verdict, sep="\n")
    if subject.activities:
        print()
        show.table(*activity_table(layers))
    if trained:
        print()
        show.table(*selector_table(layers))
        show.shortcuts_taken(trained.shortcuts)
    if plan:
        print()
        show.placement(plan)


def report(
    folder: Folder,
    output: Annotated[
        Path | None,
        Option("-o", "--output", help="The page to write. Default: BUNDLE.html or WORK.html"),
    ] = None,
    vram_budget: Annotated[
        str | None,
        Option(help="Show the placement for this. Default: 90% of --hardware, or as solved."),
    ] = None,
    ram_budget: Annotated[str | None, Option(help="Default: as solved.")] = None,
    hardware: Annotated[
        str | None, Option(help="A profile or file to estimate by. Default: as solved.")
    ] = None,
    context: Annotated[int | None, Option("-c", "--context", help="Default: as solved.")] = None,
    slots: Annotated[int | None, Option(min=1, help="Default: as solved.")] = None,
    json: options.Json = False,
) -> None:
    """Write one HTML page: is this model worth it, and how much VRAM does it need?"""
    result = pipeline.report(
        folder,
        output,
        vram_budget=vram_budget,
        ram_budget=ram_budget,
        hardware=hardware,
        context=context,
        slots=slots,
    )
    if json:
        return show.as_json(result)
    print(*result["verdict"], f"Wrote {result['page']}", sep="\n")
