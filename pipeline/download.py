"""Finding a model's folder: a local one, or the hub's cached copy."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError

from ..runtime.errors import HotcoldError, first_line
from .estimates import checkpoint_bytes
from .families import describe
from .free_space import check_disk
from .staging import MARKER

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_SMALL_FILES = ["*.json", "*.model", "*.txt", "*.jinja"]
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json")


def read_settings(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise HotcoldError(f"{path} is damaged ({first_line(error)}). Fetch it again.") from None
    if not isinstance(settings, dict):
        raise HotcoldError(f"{path} does not hold a JSON object. Fetch it again.")
    return settings


def weight_files(folder: Path) -> list[Path]:
    for name in WEIGHT_FILES:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            shards = read_settings(index).get("weight_map", {}).values()
            return [folder / Path(shard).name for shard in sorted(set(shards))]
    return []


def find_model(model: str, activation: str | None = None, revision: str | None = None) -> Path:
    if folder := _local_folder(model, revision) or _cached_folder(model, revision):
        return folder
    check_disk(
        download_needs(model, activation, revision)
    )  # which also refuses an unsupported model
    with _using_hub(model):
        fetch = partial(
            huggingface_hub.snapshot_download, model, revision=revision, ignore_patterns="*/*"
        )
        folder = Path(fetch(allow_patterns=_SMALL_FILES))
        if not has_tokenizer(folder):
            raise HotcoldError(
                f"{model} has no tokenizer. Download it, and add its tokenizer.json."
            )
        for weights in WEIGHT_FILES:
            if not _is_whole(folder):
                fetch(allow_patterns=weights.replace(".", "*."))
    return folder


def download_needs(
    model: str, activation: str | None, revision: str | None = None
) -> dict[Path, int]:
    """For `check_disk`."""
    if _local_folder(model, revision) or _cached_folder(model, revision):
        return {}
    config = read_config(model, revision)
    cache = Path(constants.HF_HUB_CACHE) / f"models--{model.replace('/', '--')}" / "blobs"
    return {cache: checkpoint_bytes(describe(config, activation).architecture, config)}


def read_config(model: str, revision: str | None = None) -> dict[str, Any]:
    """Downloads nothing else."""
    if folder := _local_folder(model, revision) or _cached_folder(model, revision):
        return read_settings(folder / "config.json")
    with _using_hub(model):
        return read_settings(
            Path(huggingface_hub.hf_hub_download(model, "config.json", revision=revision))
        )


def commit_of(folder: Path) -> str | None:
    """The hub's commit, if `folder` is a snapshot in its cache."""
    is_snapshot = folder.parent.name == "snapshots" and _COMMIT.fullmatch(folder.name)
    return folder.name if is_snapshot else None


def _local_folder(model: str, revision: str | None) -> Path | None:
    folder = Path(model).expanduser()
    # Our own output, as in `prepare NAME -o NAME`, must not hide the hub's NAME.
    is_output = (folder / MARKER).exists() and not (folder / "config.json").exists()
    if folder.is_dir() and not (is_output and _HUB_NAME.fullmatch(model)):
        if not (folder / "config.json").is_file():
            raise HotcoldError(f"{folder} has no config.json. Give a Hugging Face model's folder.")
        if revision is not None:
            raise HotcoldError(
                f"{model} is a folder, which has no revisions. "
                "Leave out --revision, or give the model's name on the hub."
            )
        return folder.resolve()
    if folder.suffix.lower() == ".gguf":
        raise HotcoldError(
            f"{model} is a GGUF file. Give the model's Hugging Face checkpoint, or if the file "
            "is PowerInfer's, use `hotcold import`."
        )
    if folder.is_file() or not _HUB_NAME.fullmatch(model):
        raise HotcoldError(
            f"{model} is not a folder. Give a Hugging Face model's folder, or its name on the hub."
        )
    return None


def _cached_folder(name: str, revision: str | None) -> Path | None:
    """A whole copy in the cache is used as it is: no network, and the same weights every time."""
    with _using_hub(name):
        cached = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
    return (
        Path(cached).parent if isinstance(cached, str) and _is_whole(Path(cached).parent) else None
    )


@contextmanager
def _using_hub(model: str) -> Iterator[None]:
    try:
        yield
    except HotcoldError:
        raise
    except GatedRepoError:
        raise HotcoldError(
            f"{model} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
        ) from None
    except Exception as error:  # the hub client and its HTTP library share no base class
        raise HotcoldError(
            f"{model} is not a folder, and the hub did not supply it ({first_line(error)}). "
            "Check the name and the connection."
        ) from None


def _is_whole(folder: Path) -> bool:
    files = weight_files(folder)
    return bool(files) and all(file.is_file() for file in files) and has_tokenizer(folder)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in TOKENIZER_FILES)
