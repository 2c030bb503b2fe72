"""The Hugging Face hub and its cache, whatever the model's files are."""

import glob
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from ...runtime.bundle.manifest import Manifest
from ...runtime.bundle.reader import is_bundle
from ...runtime.system.errors import HotcoldError, first_line
from ...runtime.system.files import user_path

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_COMMIT = re.compile(r"[0-9a-f]{40}")


def commit_of(folder: Path) -> str | None:
    """The hub's commit, if `folder` is a snapshot in its cache."""
    is_snapshot = folder.parent.name == "snapshots" and _COMMIT.fullmatch(folder.name)
    return folder.name if is_snapshot else None


def hub_source(manifest: Manifest) -> str | None:
    """The repository that a bundle was made from. A folder or file has only its last part."""
    name = manifest.model.partition(":")[0]
    on_hub = "/" in name or manifest.commit not in (None, name)
    return name if on_hub and HUB_NAME.fullmatch(name) else None


def cache_of(model: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{model.replace('/', '--')}"


def fetch_files(model: str, revision: str | None, names: Iterable[str]) -> Path:
    """Returns the snapshot's folder. This also caches the commit's listing."""
    patterns = [*map(glob.escape, names)]
    return Path(
        huggingface_hub.snapshot_download(model, revision=revision, allow_patterns=patterns)
    )


@contextmanager
def using_hub(model: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except HotcoldError:
        raise
    except errors.GatedRepoError:
        raise HotcoldError(
            f"{model} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise HotcoldError(
            f"{model} has no revision {revision or 'main'!r}. "
            "Give --revision one of its branches, tags or commits."
        ) from None
    except Exception as error:  # the hub client and its HTTP library share no base class
        wanted = f"its revision {revision!r}" if revision else "it"
        if is_bundle(user_path(model)):
            raise HotcoldError(
                f"{model} is a bundle, where a checkpoint is needed. The hub was tried too, and "
                f"did not supply {wanted} ({first_line(error)})."
            ) from None
        raise HotcoldError(
            f"{model} is not a folder, and the hub did not supply {wanted} ({first_line(error)}). "
            "Check the name and the connection."
        ) from None
