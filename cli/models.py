"""The commands of the store: run, calibrate, list and rm."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any

from typer import Argument, Context, Option

from .. import runtime
from ..pipeline.torch_setup import load_torch
from ..runtime.bundle import store
from ..runtime.placement.budget import show_size
from ..runtime.system.errors import HotcoldError
from ..runtime.system.progress import notify
from . import options, show
from .chat import chat


def _with_options_of_chat(command: Callable[..., None]) -> Callable[..., None]:
    """Typer reads a command's parameters from its signature. These arrive as keywords."""
    *own, _ = inspect.signature(command).parameters.values()
    _, _, *shared = inspect.signature(chat, eval_str=True).parameters.values()
    command.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in (*own, *shared)}
    return command


@_with_options_of_chat
def run(
    command: Context,
    model: Annotated[
        str,
        Argument(
            metavar="MODEL",
            help="A checkpoint or a bundle, as a hub name or a folder; a GGUF file; "
            "owner/repo:Q4_K_M; or a stored name.",
        ),
    ],
    name: Annotated[
        str | None, Option(help="To store it under. Default: the last part of MODEL.")
    ] = None,
    weights: Annotated[
        str | None,
        Option(help="f16, q8_0, q4_0, nl4, nl3, nl2 or mxfp4. Default: chosen for this machine."),
    ] = None,
    revision: options.Revision = None,
    **chatting: Any,
) -> None:
    """Chat with a model, or answer PROMPT. The first time, a bundle is made or fetched."""
    from ..pipeline.storing.finding import ready_bundle
    from ..runtime.generate.prompt_caching import PromptCaching

    # Refused now, rather than after a download.
    runtime.Sampling(
        **{f.name: chatting[f.name] for f in fields(runtime.Sampling) if f.name in chatting}
    )
    PromptCaching.parse(*(chatting[f"prompt_cache{end}"] for end in ("", "_size", "_ram")))
    wanted = "device", "vram_budget", "ram_budget", "hardware", "kv"
    store.tidy()
    before = store.entries()  # a new one comes with a fuller offer
    folder = ready_bundle(
        model,
        name=name,
        weights=weights,
        revision=revision,
        devices=runtime.Devices(**{option: chatting[option] for option in wanted}),
        context=chatting["context"],
        threads=chatting["threads"],
    )
    entry, talking = store.holding(folder), chatting["prompt"] is None and sys.stdin.isatty()
    if talking and entry and entry in before and not entry.manifest().is_calibrated:
        notify(f"This bundle is dense. `hotcold calibrate {entry.name}` makes a sparse one.")
    chat(command, folder, **chatting)


def calibrate(
    model: Annotated[str, Argument(metavar="NAME", help="A stored model.")],
    data: options.Data = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    tokens: options.Tokens = None,
    max_kl: options.MaxKl = None,
    weights: options.Weights = None,
    work: Annotated[
        str | None, Option("-w", "--work", help="Keep the stages here. Default: they are deleted.")
    ] = None,
    device: options.Device = "auto",
) -> None:
    """Replace a stored model's bundle with a calibrated one. It can be in use meanwhile."""
    from ..pipeline.storing.finding import stored

    entry = stored(model)
    if entry.manifest().is_calibrated and not (data or tokens or max_kl or weights or work):
        return print(f"{entry.name} is calibrated. To redo that, give --data or another option.")

    load_torch()
    from ..pipeline.storing import making

    result = making.calibrate(
        entry.name,
        data=data or (),
        column=column or (),
        encoding=encoding,
        tokens=tokens,
        max_kl=max_kl,
        weights=weights,
        work=work,
        device=device,
    )
    assert result.trained
    show.trained(result.trained)
    print()
    show.bundled(result.manifest, entry.name)


def list_models(json: options.Json = False) -> None:
    """List the stored models."""
    models = []
    for name in store.names():
        try:
            models.append(_facts(name))
        except HotcoldError as error:
            notify(str(error))
    if json:
        return show.as_json({"store": str(store.root()), "models": models})
    if not models:
        return notify(f"No model is stored in {store.root()}. `hotcold run MODEL` adds one.")
    rows = (
        (
            model["name"],
            "calibrated" if model["calibrated"] else "dense",
            model["weights"],
            show_size(model["bytes"]),
            f"{model['modified'].astimezone():%Y-%m-%d %H:%M}",
            model["source"],
        )
        for model in models
    )
    show.table(("Name", "Bundle", "Weights", "Size", "Modified", "Made from"), rows)


def _facts(name: str) -> dict[str, Any]:
    if not (entry := store.find(name)):
        raise HotcoldError(
            f"{name} is unfinished. Repeat its `hotcold run` to resume, or `hotcold rm {name}`."
        )
    manifest = entry.manifest()
    return {
        "name": name,
        "source": entry.source,
        "commit": manifest.commit,
        "shared_commit": entry.pulled.commit if entry.pulled else None,
        "calibrated": manifest.is_calibrated,
        "weights": manifest.weights,
        "parameters": manifest.spec.parameters,
        "bytes": entry.bytes,
        "modified": entry.modified,
        "folder": str(entry.folder),
    }


def remove(
    models: Annotated[list[str], Argument(metavar="NAME...", help="Stored models.")],
) -> None:
    """Delete stored models. What they were made from stays."""
    from ..pipeline.storing.finding import stored

    # A damaged or unfinished one has only its name.
    names = [m.lower() if m.lower() in store.names() else stored(m).name for m in models]
    for name in dict.fromkeys(names):
        store.remove(name)
        print(f"Removed {name}.")
