"""What each bundle's KL is measured from. Those that share it are scored together."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...runtime.bundle.manifest import Manifest
from ...runtime.system.errors import HotcoldError
from ...runtime.system.progress import notify
from ..evaluation.against_float import open_reference
from ..sources.checkpoint import Checkpoint
from ..stages.refreshing import made_from
from .entrants import Entrant, printable


@dataclass(frozen=True, eq=False)
class Group:
    entrants: list[Entrant]
    checkpoint: Checkpoint | None  # without one, the finest bundle's dense path stands in

    @property
    def finest(self) -> Entrant:
        return max(self.entrants, key=lambda entrant: entrant.fineness)

    @property
    def reference(self) -> str:
        return printable(self.checkpoint.name) if self.checkpoint else self.finest.name


def form_groups(entrants: list[Entrant], reference: str | None, use_float: bool) -> list[Group]:
    by_model = defaultdict[str, list[Entrant]](list)
    for entrant in dict.fromkeys(entrants):
        by_model[entrant.bundle.manifest.identity].append(entrant)
    if reference is None:
        return [Group(own, _find(own) if use_float else None) for own in by_model.values()]
    groups: dict[str, Group] = {}  # an --activation can make one checkpoint two models
    for own in by_model.values():
        checkpoint = open_reference(reference, own[0].bundle.manifest)
        groups.setdefault(checkpoint.identity, Group([], checkpoint)).entrants.extend(own)
    return list(groups.values())


def _find(entrants: list[Entrant]) -> Checkpoint | None:
    """The very checkpoint that they were made from."""
    manifest = entrants[0].bundle.manifest
    for location, commit in dict.fromkeys(_places(entrants)):
        try:
            checkpoint = Checkpoint(location, manifest.activation, commit)
        except HotcoldError as error:
            notify(printable(f"The float model could not be opened. {error}"))
            continue
        if checkpoint.identity == manifest.identity:
            return checkpoint
        notify(printable(f"{location} is not the model that {entrants[0].name} was made from."))
    notify(
        f"{printable(manifest.model)} was not found, so a bundle run dense stands in for it. "
        "To name it, give --reference MODEL."
    )
    return None


def _places(entrants: list[Entrant]) -> Iterator[tuple[str, str | None]]:
    for bundle in (entrant.bundle for entrant in entrants):
        with suppress(HotcoldError):
            yield made_from(bundle.folder, bundle.manifest)
    for bundle in (entrant.bundle for entrant in entrants):
        yield from ((str(path), None) for path in namesakes(bundle.folder, bundle.manifest))


def namesakes(folder: Path, manifest: Manifest) -> list[Path]:
    """Checkpoints that may be a bundle's source, which it knows by the folder's name alone."""
    paths = Path(manifest.model), folder.parent / manifest.model
    return [path.resolve() for path in paths if (path / "config.json").is_file()]
