"""Making the store's bundles. Each takes the place of the last one only when it is whole."""

from typing import Any

from ...runtime.bundle import store
from ...runtime.bundle.reader import Bundle
from ...runtime.bundle.store import Entry
from ...runtime.loading.placements import Devices
from ...runtime.model.precision import Weights
from ...runtime.system.errors import HotcoldError
from ...runtime.system.progress import notify
from ..estimates import bundle_bytes
from ..quantizing.origins import own_weights
from ..sources.checkpoint import Checkpoint
from ..sources.download import download_needs, read_config
from ..sources.families import describe
from ..sources.hub import hub_source
from ..sources.quantized.schemes import stated_weights
from ..stages.preparing import Prepared, prepare
from ..stages.refreshing import made_from
from ..stages.solving import check_weights
from ..storage.free_space import check_disk
from .outlook import choose, this_machine


def store_dense(
    source: str,
    name: str,
    weights: str | None,
    revision: str | None,
    devices: Devices,
    context: int | None,
    threads: int | None,
) -> Entry:
    """Shows the forecast first. An entry that turns out to be this very model stays."""
    asked = check_weights(weights)
    if asked == "mixed":
        raise HotcoldError(
            "Mixed weights need calibration. Leave out --weights, and later give it to "
            "`hotcold calibrate`."
        )
    if (old := store.find(name)) and _still_serves(old, asked, revision):
        return store.confirm(name)

    config = read_config(source, revision)
    spec, needs = describe(config, None).spec, download_needs(source, None, revision)

    def own() -> Weights | None:
        return own_weights(Checkpoint(source, None, revision))

    budget = this_machine(devices, context, threads)
    outlook = choose(spec, asked or (stated_weights(config) if needs else own()), budget)
    check_disk(needs | {store.next_folder(name): bundle_bytes(spec, outlook.weights, True)})
    notify(outlook.forecast(source, sum(needs.values())))
    # Only its weights can tell that a download was quantised in a format that we keep.
    chosen = asked or (own() if needs else None) or outlook.weights
    with store.replacing(name, source) as folder:
        prepare(source, folder, dense=True, weights=chosen, revision=revision, device="cpu")
    notify(f"Stored as {name}. {outlook.offer(name)}")
    return store.get(name)


def _still_serves(entry: Entry, weights: Weights | None, revision: str | None) -> bool:
    """If not, it is to be replaced. A calibrated bundle is hours of work, so that is refused."""
    manifest = entry.manifest()
    if weights not in (None, manifest.weights):
        difference = f"has {manifest.weights} weights"
    elif Checkpoint(entry.source, manifest.activation, revision).identity != manifest.identity:
        difference = f"was made from another version of {entry.source}"
    else:
        return True
    if manifest.is_calibrated:
        raise HotcoldError(
            f"The stored {entry.name} {difference}, and is calibrated. To keep it, give another "
            f"--name. To replace it, first `hotcold rm {entry.name}`."
        )
    notify(f"The stored {entry.name} {difference}, so it is made again.")
    return False


def calibrate(name: str, **options: Any) -> Prepared:
    """Takes `prepare`'s options. The dense bundle can be run and served meanwhile."""
    entry = store.get(name)
    if entry.pulled and not hub_source(entry.manifest()):
        raise HotcoldError(
            f"Calibrating needs the checkpoint of {name}, {entry.manifest().model}, which its "
            "publisher did not take from the hub. If you have it, use `hotcold prepare`."
        )
    with store.replacing(name, entry.source, entry.pulled) as folder:
        old = Bundle(entry.folder)
        manifest, solved = old.manifest, old.placement
        del old  # Windows cannot delete a mapped file
        location, commit = made_from(entry.folder, manifest)
        return prepare(
            location,
            folder,
            activation=manifest.activation,
            revision=commit,
            context=solved.context,
            slots=solved.slots,
            kv=solved.kv,
            **options,
        )
