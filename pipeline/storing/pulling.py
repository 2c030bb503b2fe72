"""From a bundle that is shared on the hub to the store. This needs no torch."""

import shutil
from collections.abc import Callable
from pathlib import Path

import huggingface_hub

from ...runtime.bundle import store
from ...runtime.bundle.manifest import BUNDLE_VERSION, MANIFEST, PLACEMENT, File, Manifest
from ...runtime.bundle.reader import Bundle
from ...runtime.bundle.store import Entry, Pulled
from ...runtime.loading.deciding import check_device
from ...runtime.loading.placements import Devices
from ...runtime.placement.budget import Budget, show_size
from ...runtime.placement.stored import choose_context
from ...runtime.system.errors import HotcoldError
from ...runtime.system.files import move, partial_name, sha256, write_bytes, write_json
from ...runtime.system.progress import notify, progress
from ..sharing.contents import unplaced
from ..sharing.licence import LICENCE_FILE
from ..sharing.repository import CARD, RECEIPT, Repository
from ..sources.hub import HUB_NAME, using_hub
from ..storage.free_space import check_disk

_ASK = "ask its publisher to push it again"


def holds_bundle(source: str, revision: str | None) -> bool:
    """A checkpoint that is in the hub's cache is told without asking the hub."""
    if "/" not in source or not HUB_NAME.fullmatch(source) or source.lower().endswith(".gguf"):
        return False
    with using_hub(source, revision):
        config = huggingface_hub.try_to_load_from_cache(source, "config.json", revision=revision)
    if isinstance(config, str):
        return False
    remote = Repository(source, revision)
    if "config.json" in remote.sizes and RECEIPT not in remote.sizes:
        return False
    return MANIFEST in remote.sizes and b'"hotcold bundle"' in remote.read(MANIFEST)


def pull(
    source: str, revision: str | None, name: str, devices: Devices, context: int | None
) -> Entry:
    """All that can be refused is, before any weights are fetched."""
    remote, old = Repository(source, revision), store.find(name)
    if old and old.pulled and old.pulled.commit == remote.commit:
        return old
    if old and not old.is_as_pulled:
        raise HotcoldError(
            f"The stored {name} was made on this machine. To keep it, give another --name. "
            f"To replace it, first `hotcold rm {name}`."
        )
    manifest = _manifest(remote)
    check_device(devices.device)
    Budget.parse(devices.vram_budget, devices.ram_budget, devices.hardware, kv=devices.kv or "f16")
    choose_context(manifest.spec, context)
    size = sum(file.bytes for file in manifest.files.values())
    check_disk({store.next_folder(name): size})
    kind = "calibrated" if manifest.is_calibrated else "dense"
    notify(
        f"{remote.name} is a bundle of {manifest.model}: {kind}, {manifest.weights}, "
        f"{show_size(size)}."
    )
    pulled = Pulled(commit=remote.commit, fingerprint=manifest.fingerprint)
    with store.replacing(name, remote.name, pulled) as folder:
        _clear(folder, manifest)
        with progress("Downloading", size) as advance:
            for file, wanted in manifest.files.items():
                _reuse(old, folder / file, wanted)
                _fetch(remote, folder / file, wanted, advance)
        for file in remote.sizes:
            if file in (MANIFEST, CARD, RECEIPT) or LICENCE_FILE.fullmatch(file):
                write_bytes(folder / file, remote.read(file))
        # Not the repository's own, which may have been solved for its publisher's machine.
        write_json(folder / PLACEMENT, unplaced(Bundle(folder)))
    notify(f"Stored as {name}.")
    return store.get(name)


def _manifest(remote: Repository) -> Manifest:
    if MANIFEST not in remote.sizes:
        raise HotcoldError(f"{remote.name} has no bundle at that revision. Give another.")
    remedy = f"Upgrade hotcold, or {_ASK}."
    manifest = remote.read_json(MANIFEST, Manifest, BUNDLE_VERSION, remedy)
    for name, file in manifest.files.items():
        if name not in remote.sizes or remote.sizes[name] not in (None, file.bytes):
            raise HotcoldError(f"{remote.name}/{name} is missing or of the wrong size: {_ASK}.")
    return manifest


def _partial(folder: Path, file: File) -> Path:
    """Named by what it is to hold, so that a part of another commit's is never added to."""
    return folder / partial_name(file.sha256[:32])


def _clear(folder: Path, manifest: Manifest) -> None:
    """Of what an interrupted run left, only this bundle's files and their beginnings stay."""
    folder.mkdir(exist_ok=True)
    useful = {*manifest.files, *(_partial(folder, file).name for file in manifest.files.values())}
    for path in [path for path in folder.iterdir() if path.name not in useful]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def _reuse(old: Entry | None, path: Path, wanted: File) -> None:
    """From the bundle that is being replaced, if the file has not changed."""
    if old and not path.exists() and _is_whole(old.folder / path.name, wanted):
        shutil.copyfile(old.folder / path.name, path)


def _fetch(remote: Repository, path: Path, wanted: File, advance: Callable[[float], None]) -> None:
    if _is_whole(path, wanted):
        return advance(wanted.bytes)
    path.unlink(missing_ok=True)
    (partial := _partial(path.parent, wanted)).touch()
    with partial.open("r+b") as file:
        advance(file.seek(min(partial.stat().st_size, wanted.bytes)))
        remote.download(path.name, file, advance)
    if not _is_whole(partial, wanted):
        partial.unlink()
        raise HotcoldError(
            f"{remote.name}/{path.name} arrived damaged (its hash differs from the manifest's). "
            f"Repeat the command. If that recurs, {_ASK}."
        )
    move(partial, path)


def _is_whole(path: Path, wanted: File) -> bool:
    return path.is_file() and path.stat().st_size == wanted.bytes and sha256(path) == wanted.sha256
