"""The terms that a bundle inherits: what its source's card states, and its licence files."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import yaml
from huggingface_hub.repocard import REGEX_YAML_BLOCK

from ...runtime.bundle.manifest import Manifest
from ...runtime.system.errors import HotcoldError, first_line
from ...runtime.system.files import user_path
from ..sources.hub import HUB_NAME, hub_source
from .repository import CARD, RECEIPT, Repository

_TERMS = r"(licen[cs]es?|notices?|copying|us(ag)?e[-_]policy)"
LICENCE_FILE = re.compile(
    rf"(\w[\w -]*[-_ ])?{_TERMS}([-_ ][\w -]*\w(\.\d)?)?(\.(txt|md|rst|pdf|html|docx|mit|apache))?",
    re.IGNORECASE | re.ASCII,
)
_ADDRESS = re.compile(r"https?://[^\s<>]+")
_REMEDY = "Give --licence-from a folder or a hub name that has its card."


@dataclass(frozen=True)
class Licence:
    ids: list[str]  # the hub's, such as apache-2.0; empty if the card states none
    name: str | None  # where the id is "other"
    link: str | None  # an address, or one of `files`
    files: dict[str, bytes]
    repository: str | None = None  # that states it, if that is on the hub
    restricted: bool = False  # that repository is gated or private


def find_licence(folder: Path, manifest: Manifest, given: str | None) -> Licence:
    """A source that cannot be read is refused, since it may have terms that must go along."""
    if given is not None:
        if given and user_path(given).is_dir():
            return _in_folder(user_path(given))
        if not HUB_NAME.fullmatch(given):
            raise HotcoldError(f"{given!r} is neither a folder nor a name on the hub. {_REMEDY}")
        try:
            return _on_hub(Repository(given))
        except HotcoldError as error:
            raise HotcoldError(f"{error} --licence-from names a model, not a licence.") from None
    if name := hub_source(manifest):
        try:
            return _on_hub(Repository(name, manifest.commit))
        except HotcoldError as error:
            raise HotcoldError(f"The source's licence is out of reach. {error} {_REMEDY}") from None
    if (folder / RECEIPT).is_file():  # it came from the hub, with the terms that it was given
        return _in_folder(folder)
    if not (source := _local_source(folder, manifest)):
        raise HotcoldError(f"The card of {manifest.model}, its source, is not at hand. {_REMEDY}")
    return _in_folder(source)


def _local_source(folder: Path, manifest: Manifest) -> Path | None:
    """Not the folder of a GGUF file, whose README may be about anything."""
    from ..comparing.references import namesakes  # these import torch
    from ..sources.checkpoint import Checkpoint
    from ..stages.refreshing import made_from

    with suppress(HotcoldError):
        if (source := Path(made_from(folder, manifest)[0])).is_dir():
            return source
    for source in namesakes(folder, manifest):
        with suppress(HotcoldError):
            if Checkpoint(str(source), manifest.activation).identity == manifest.identity:
                return source
    return None


def _in_folder(folder: Path) -> Licence:
    names = [path.name for path in folder.iterdir() if path.is_file()]
    return _read(str(folder), names, lambda name: (folder / name).read_bytes(), None)


def _on_hub(source: Repository) -> Licence:
    return _read(source.name, source.sizes, source.read, source)


def _read(
    where: str, names: Collection[str], read: Callable[[str], bytes], hub: Repository | None
) -> Licence:
    files = {name: read(name) for name in sorted(names) if LICENCE_FILE.fullmatch(name)}
    stated = _metadata(where, read(CARD)) if CARD in names else {}
    ids, name, link = (_texts(stated.get(f"license{end}")) for end in ("", "_name", "_link"))
    link = [each.removeprefix("./") for each in link]
    if hub:  # a file of the source's that does not go along is linked where it is
        address = f"https://huggingface.co/{hub.name}/blob/{hub.commit}/"
        link = [address + quote(n) if n in names and n not in files else n for n in link]
    return Licence(
        ids,
        next(iter(name), None),
        next((each for each in link if each in files or _ADDRESS.fullmatch(each)), None),
        files,
        hub.name if hub else None,
        bool(hub and (hub.gated or hub.private)),
    )


def _metadata(where: str, card: bytes) -> dict[str, object]:
    block = REGEX_YAML_BLOCK.search(card.decode("utf-8-sig", "replace"))
    try:
        stated = yaml.safe_load(block[2]) if block else None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise HotcoldError(
            f"The metadata in the {CARD} of {where} is not YAML ({first_line(error)}). {_REMEDY}"
        ) from None
    return stated if isinstance(stated, dict) else {}


def _texts(value: object) -> list[str]:
    """A card may give one or several. Each comes on one line."""
    values = value if isinstance(value, list) else [value]
    return [" ".join(each.split()) for each in values if isinstance(each, str) and each.strip()]
