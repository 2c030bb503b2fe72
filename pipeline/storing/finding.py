"""From what a user calls a model to a bundle. One that is ready needs neither torch nor the hub."""

import re
from pathlib import Path

from ...runtime.bundle import store
from ...runtime.bundle.reader import Bundle, is_bundle
from ...runtime.bundle.store import Entry
from ...runtime.loading.placements import Devices
from ...runtime.system.errors import HotcoldError
from ...runtime.system.files import user_path
from ..torch_setup import load_torch


def ready_bundle(
    model: str,
    *,
    name: str | None = None,
    weights: str | None = None,
    revision: str | None = None,
    devices: Devices,
    context: int | None = None,
    threads: int | None = None,
) -> Path:
    """If none is stored, a shared one is downloaded, or a dense one made that suits the machine."""
    name, path = None if name is None else store.check_name(name), user_path(model)
    if not model.strip():
        raise HotcoldError("Name a model, as in `hotcold run HuggingFaceTB/SmolLM2-1.7B-Instruct`.")
    if is_bundle(path) and not (path / "config.json").is_file():
        if weights or revision:
            raise HotcoldError(f"{path} is a bundle already. Leave out --weights and --revision.")
        return _stored_copy(path, name) if name else path

    named = None if (path / "config.json").is_file() else store.find(model)
    if named and not (weights or revision):
        return _stored_copy(named.folder, name) if name else named.folder
    source = named.source if named else _source(model)
    name = name or (named.name if named else _name_for(source, weights))
    if (entry := store.find(name)) and not store.same_source(entry.source, source):
        raise _taken(entry)
    earlier = entry or named or next((e for e in store.made_from(source) if e.pulled), None)
    if earlier and earlier.pulled and not weights and revision in (None, earlier.pulled.commit):
        return entry.folder if entry else _stored_copy(earlier.folder, name)
    if not earlier or earlier.pulled:
        from .pulling import holds_bundle, pull  # imports the hub's client

        if earlier or holds_bundle(source, revision):
            if weights:
                raise HotcoldError(f"{source} is a bundle already. Leave out --weights.")
            return pull(source, revision, name, devices, context).folder
    if entry:
        manifest = entry.manifest()
        same = weights in (None, manifest.weights) and revision in (None, manifest.commit)
        if same and not _changed_since(entry):
            return entry.folder
    if earlier:
        revision = revision or earlier.manifest().commit

    load_torch()
    from .making import store_dense

    return store_dense(source, name, weights, revision, devices, context, threads).folder


def stored(model: str) -> Entry:
    """By its name, or by what it was made from."""
    if not model.strip():  # as a path, it would be the current folder
        raise HotcoldError("The name is empty. `hotcold list` shows the stored models.")
    if entry := store.find(model):
        return entry
    if len(made := store.made_from(_source(model))) > 1:
        names = ", ".join(entry.name for entry in made)
        raise HotcoldError(f"Several stored models were made from {model}: {names}. Name one.")
    if not made:
        raise store.unknown(model)
    return made[0]


def _source(model: str) -> str:
    """A whole path, even one that is gone since it was stored. Anything else is for the hub."""
    path = user_path(model)
    # A file is not resolved, since the hub's cache links each to a nameless blob.
    whole = str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)
    return whole if path.exists() or store.made_from(whole) else model


def _name_for(source: str, weights: str | None) -> str:
    """The one that it has. Else its last part, with the one before if another model has that."""
    *_, owner, last = "", "", *Path(source).parts
    last = re.sub(r"(?i)(-\d{5}-of-\d{5})?\.gguf$|-gguf(?=:)", "", last)
    usual = [_as_name(last), _as_name(f"{owner}-{last}")]
    if made := store.made_from(source):
        others = (weights not in (None, entry.manifest().weights) for entry in made)
        ranked = zip(others, (entry.name not in usual for entry in made), made, strict=True)
        return min(ranked, key=lambda rank: rank[:2])[2].name
    return next((name for name in usual if not store.find(name)), usual[0])


def _as_name(text: str) -> str:
    return re.sub(r"[^a-z0-9._]+", "-", text.lower())[:100].strip("._-") or "model"


def _changed_since(entry: Entry) -> bool:
    """Whether the files that it was made from may have. The hub is never asked."""
    if not (source := Path(entry.source)).is_absolute():
        return False
    files = filter(Path.is_file, source.iterdir() if source.is_dir() else [source])
    # Moving an older file into place changes only the second of these.
    times = (max(status.st_mtime, status.st_ctime) for status in map(Path.stat, files))
    return max(times, default=0) >= entry.modified.timestamp()


def _stored_copy(folder: Path, name: str) -> Path:
    if not (entry := store.find(name)):
        return store.add(name, folder).folder
    if entry.manifest() != Bundle(folder).manifest:
        raise _taken(entry)
    return entry.folder


def _taken(entry: Entry) -> HotcoldError:
    return HotcoldError(
        f"The store has another model named {entry.name}, made from {entry.source}. "
        f"Give another --name, or first `hotcold rm {entry.name}`."
    )
