"""Finding a model's folder: a local one, or the hub's cached copy of one commit."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from ...runtime.bundle.manifest import MANIFEST, PLACEMENT
from ...runtime.system.errors import HotcoldError, first_line
from ...runtime.system.files import user_path
from ...runtime.system.progress import notify
from ..storage.free_space import check_disk
from ..storage.staging import MARKER
from .families import describe
from .gguf.finding import gguf_download_needs, names_gguf, preview_gguf
from .gguf.on_hub import choices_among
from .hub import HUB_NAME, cache_of, commit_of, fetch_files, using_hub
from .model_files import (
    QUANTISATION_FILES,
    TOKENIZER_FILES,
    check_plain,
    file_names,
    has_tokenizer,
    lacks_weights,
    read_settings,
    refuse_adapter,
    weight_files,
)
from .quantized.sizes import checkpoint_bytes

_TEMPLATE = r"additional_chat_templates/[^/]*\.jinja"
_SMALL_FILE = re.compile(rf"[^/]*\.(json|model|txt|jinja)|{_TEMPLATE}")
_SETTINGS_FILE = re.compile(
    r"(tokenizer|(tokenizer|generation|adapter)_config|special_tokens_map|added_tokens)\.json"
    rf"|chat_template\.jinja|{_TEMPLATE}|{'|'.join(QUANTISATION_FILES)}"
)


def find_model(model: str, activation: str | None = None, revision: str | None = None) -> Path:
    """Cached weights are used as they are, so that they are the same every time."""
    if folder := _local_folder(model, revision):
        return folder
    check_disk(download_needs(model, activation, revision))  # which refuses an unsupported model
    with using_hub(model, revision):
        if folder := _cached_folder(model, revision):
            with suppress(Exception):  # out of reach, in any of the HTTP library's ways
                if _listing(model, folder) is None:
                    fetch_files(model, folder.name, ["config.json"])
        else:
            folder = fetch_files(model, revision, ["config.json"])
        if (listing := _listing(model, folder)) is None:
            _check_unlisted(model, folder)
        else:
            _complete(model, folder, listing)
    return folder


def download_needs(
    model: str, activation: str | None, revision: str | None = None
) -> dict[Path, int]:
    """For `check_disk`."""
    if names_gguf(model):
        return gguf_download_needs(model, revision)
    if _local_folder(model, revision) or _cached_folder(model, revision):
        return {}
    config = read_config(model, revision)
    cache = cache_of(model) / "blobs"
    return {cache: checkpoint_bytes(describe(config, activation).spec, config)}


def read_config(model: str, revision: str | None = None) -> dict[str, Any]:
    """Downloads no weights, and refuses those that can be told to be quantised."""
    if names_gguf(model):
        gguf = preview_gguf(model, revision)
        return gguf.config | {"_stored_bytes": gguf.size}  # which no setting could tell
    folder = _local_folder(model, revision) or _cached_folder(model, revision)
    if folder is None:
        at: dict[str, Any] = {"revision": revision} if revision else {}
        with using_hub(model, revision):
            try:
                folder = Path(huggingface_hub.hf_hub_download(model, "config.json", **at)).parent
            except errors.RemoteEntryNotFoundError:
                names = huggingface_hub.list_repo_files(model, **at)
                _ask_which_gguf(model, names)
                if {MANIFEST, PLACEMENT} <= {*names}:
                    raise HotcoldError(
                        f"{model} is a bundle, where a checkpoint is needed. "
                        f"`hotcold run {model}` downloads and runs it."
                    ) from None
                raise
        for name in QUANTISATION_FILES if commit_of(folder) else ():
            # Most models have none. The hub's listing is checked before any weights are fetched.
            with suppress(Exception):
                if not _cached(model, name, folder.name):
                    huggingface_hub.hf_hub_download(model, name, revision=folder.name)
    check_plain(folder)
    return read_settings(folder / "config.json")


def _local_folder(model: str, revision: str | None) -> Path | None:
    folder = user_path(model)
    # Our own output, as in `prepare NAME -o NAME`, must not hide the hub's NAME.
    is_output = (folder / MARKER).exists() and not (folder / "config.json").exists()
    if folder.is_dir() and not (is_output and HUB_NAME.fullmatch(model)):
        if not (folder / "config.json").is_file():
            refuse_adapter(folder, file_names(folder))
            for path in sorted(folder.glob("*.gguf")):
                raise HotcoldError(f"{folder} holds GGUF files. Name one, such as {path}.")
            raise HotcoldError(f"{folder} has no config.json. Give a Hugging Face model's folder.")
        if revision is not None:
            raise HotcoldError(
                f"{model} is a folder, which has no revisions. "
                "Leave out --revision, or give the model's name on the hub."
            )
        return folder.resolve()
    if folder.is_file() or not HUB_NAME.fullmatch(model):
        raise HotcoldError(
            f"{model} is not a folder or a GGUF file. Give one of those, or a name on the hub."
        )
    return None


def _cached(model: str, name: str, revision: str | None) -> object:
    """The file's path, a mark that the hub does not have it, or None if it was never asked for."""
    return huggingface_hub.try_to_load_from_cache(model, name, revision=revision)


def _cached_folder(model: str, revision: str | None) -> Path | None:
    """One that has the config and all of the weights."""
    with using_hub(model, revision):
        config = _cached(model, "config.json", revision)
    folder = Path(config).parent if isinstance(config, str) else None
    return folder if folder and _has_weights(folder) else None


def _has_weights(folder: Path) -> bool:
    files = weight_files(folder)
    return bool(files) and all(file.is_file() for file in files)


def _listing(model: str, folder: Path) -> set[str] | None:
    """All the files that the hub has at this commit, if the cache knows."""
    with suppress(errors.CachedRepoTreeNotFoundError):
        return {f.path for f in huggingface_hub.get_cached_repo_tree(model, revision=folder.name)}
    return None


def _complete(model: str, folder: Path, listing: Collection[str]) -> None:
    refuse_adapter(model, listing)
    if not any(name.endswith((".safetensors", ".bin")) for name in listing):
        _ask_which_gguf(model, listing)
    if not any(name in listing for name in TOKENIZER_FILES):
        raise HotcoldError(f"{model} has no tokenizer. Download it, and add its tokenizer.json.")

    def absent(names: Iterable[str]) -> list[str]:
        return sorted(name for name in names if not (folder / name).is_file())

    def fetch(names: Iterable[str]) -> None:
        if missing := absent(names):
            try:
                fetch_files(model, folder.name, missing)
            except errors.GatedRepoError:
                raise
            except Exception as error:  # the hub client and its HTTP library share no base class
                raise _incomplete(model, absent(missing) or missing, first_line(error)) from None

    small = list(filter(_SMALL_FILE.fullmatch, listing))
    # transformers fetches only what it reads, and a copy that it made is whole.
    needed = list(filter(_SETTINGS_FILE.fullmatch, listing))
    if "tokenizer.json" not in listing:
        needed += [name for name in (*TOKENIZER_FILES, "merges.txt") if name in listing]
    if absent(needed) or not _has_weights(folder):
        fetch(small)
    if not _has_weights(folder):
        check_plain(folder)
        if not (weights := weight_files(folder, [name for name in listing if "/" not in name])):
            raise lacks_weights(model, listing)
        fetch(path.name for path in weights)


def _ask_which_gguf(model: str, listing: Collection[str]) -> None:
    if choices := choices_among(listing):
        raise HotcoldError(
            f"{model} holds GGUF files. Name one, as in {model}:{choices[0]}. "
            f"It has: {', '.join(choices)}."
        )


def _check_unlisted(model: str, folder: Path) -> None:
    """With no listing and no hub, an absent file may or may not be one that the model has."""
    names = ("tokenizer_config.json", "generation_config.json", "chat_template.jinja")
    unknown = [name for name in names if not _cached(model, name, folder.name)]
    missing = [name for name in unknown if name == "tokenizer_config.json"]  # nearly all have it
    missing += [] if has_tokenizer(folder) else ["a tokenizer"]
    missing += [] if _has_weights(folder) else ["weights"]
    if missing:
        raise _incomplete(model, missing, "it is out of reach")
    settings = folder / "tokenizer_config.json"
    if settings.is_file() and read_settings(settings).get("chat_template"):
        unknown = [name for name in unknown if name != "chat_template.jinja"]
    if unknown:
        notify(
            f"The cached copy of {model} has no {' or '.join(unknown)}, and may be incomplete: "
            "the hub is out of reach. Run this once with a connection to check."
        )


def _incomplete(model: str, missing: list[str], reason: str) -> HotcoldError:
    return HotcoldError(
        f"The cached copy of {model} is incomplete: it lacks {', '.join(missing[:4])}, which the "
        f"hub did not supply ({reason}). Run this again with a connection."
    )
