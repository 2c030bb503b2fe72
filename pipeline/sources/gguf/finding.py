"""The files that a path or `owner/repo:Q4_K_M` names."""

from dataclasses import dataclass
from pathlib import Path

from ....runtime.system.errors import HotcoldError
from ....runtime.system.files import user_path
from ...storage.free_space import check_disk
from ..families import describe
from .contents import split_names
from .header import MAGIC, POWERINFER_MAGIC, LocalFile
from .model import GgufModel
from .on_hub import TAGGED_NAME, HubFiles


@dataclass(frozen=True)
class Found:
    model: GgufModel
    paths: list[Path]
    name: str
    location: str  # what finds it again
    commit: str | None = None


def names_gguf(model: str) -> bool:
    """Some programs keep GGUF files under names with no suffix."""
    path = user_path(model)
    if path.is_dir():
        return False
    if path.suffix.lower() == ".gguf" or _is_on_hub(model):
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) in (MAGIC, POWERINFER_MAGIC)


def find_gguf(model: str, activation: str | None, revision: str | None) -> Found:
    """Downloads it if need be, once its headers show that it can be run."""
    if not _is_on_hub(model):
        paths = _local_paths(model, revision)
        return Found(_opened(paths), paths, paths[0].name, str(paths[0]))
    hub = HubFiles(model, revision)
    if needs := hub.needs():
        describe(GgufModel(hub.files()).config, activation)
        check_disk(needs)
        hub.download()
    return Found(_opened(hub.paths), hub.paths, model, model, hub.commit)


def preview_gguf(model: str, revision: str | None) -> GgufModel:
    """Downloads only headers."""
    if _is_on_hub(model):
        return GgufModel(HubFiles(model, revision).files())
    return _opened(_local_paths(model, revision))


def gguf_download_needs(model: str, revision: str | None) -> dict[Path, int]:
    return HubFiles(model, revision).needs() if _is_on_hub(model) else {}


def _is_on_hub(model: str) -> bool:
    return bool(TAGGED_NAME.fullmatch(model)) and not Path(model).exists()


def _opened(paths: list[Path]) -> GgufModel:
    return GgufModel([*map(LocalFile, paths)])


def _local_paths(model: str, revision: str | None) -> list[Path]:
    given = user_path(model)
    if not given.is_file():
        raise HotcoldError(
            f"{model} is not a file. Check the path, or name a file on the hub as in "
            "owner/repo:Q4_K_M."
        )
    if revision is not None:
        raise HotcoldError(f"{model} is a file, which has no revisions. Leave out --revision.")
    # The file itself is not resolved, since the hub's cache links each to a nameless blob.
    paths = [given.parent.resolve() / name for name in split_names(given.name)]
    for path in (path for path in paths if not path.is_file()):
        raise HotcoldError(
            f"{path} is missing. The model is split into {len(paths)} files: put them all in one "
            "folder."
        )
    return paths
