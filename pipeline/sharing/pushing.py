"""Putting a bundle on the hub, in one commit that replaces only what an earlier push wrote."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    errors,
    get_token,
    utils,
)

from ...runtime.bundle.reader import Bundle
from ...runtime.placement.budget import show_size
from ...runtime.system.errors import HotcoldError, first_line
from ...runtime.system.progress import notify, track
from .contents import Upload, as_json, public_name, uploads
from .licence import find_licence
from .repository import CARD, RECEIPT, RECEIPT_VERSION, NoRepository, Receipt, Repository

_MADE_BY_THE_HUB = {".gitattributes"}


@dataclass(frozen=True)
class Pushed:
    address: str
    commit: str
    private: bool
    changed: bool


def preview(folder: Path, repository: str, licence_from: str | None) -> tuple[str, list[str]]:
    """The card that `push` would write, and the names of all its files."""
    _check_name(repository)
    files = _uploads(Bundle(folder), repository, licence_from)
    card = files[CARD].content
    assert isinstance(card, bytes)
    return card.decode(), sorted([*files, RECEIPT])


def push(
    folder: Path,
    repository: str,
    *,
    private: bool = False,
    keep_card: bool = False,
    licence_from: str | None = None,
) -> Pushed:
    _check_name(repository)
    bundle = Bundle(folder)
    if not (token := get_token()):
        raise HotcoldError("Pushing needs a token that may write. Run `hf auth login`.")
    files, api = _uploads(bundle, repository, licence_from), HfApi(token=token)
    try:
        before: Repository | None = Repository(repository, token=token)
    except NoRepository:
        before = None
    if before and private and not before.private:
        raise HotcoldError(
            f"{repository} is public. Make it private on the hub, or leave out --private."
        )
    if before and keep_card and CARD in before.sizes:
        del files[CARD]
    stale = _stale(before, bundle, files) if before else []
    for name in track(bundle.manifest.files, "Checking the bundle"):
        bundle.verify([name])

    hashes = {name: file.sha256 for name, file in files.items()}
    receipt = Receipt(model=public_name(bundle), identity=bundle.manifest.identity, files=hashes)
    files[RECEIPT] = Upload.of(as_json(receipt))
    notify(f"Uploading up to {show_size(bundle.bytes)} to {repository}.")
    with _writing(repository):
        if not before:
            api.create_repo(repository, private=private or None)  # else as its owner prefers
            before = Repository(repository, token=token)
        commit = api.create_commit(
            repository,
            [
                *(CommitOperationAdd(name, file.content) for name, file in files.items()),
                *(CommitOperationDelete(name, is_folder=False) for name in stale),
            ],
            commit_message=f"Push a hotcold bundle with {bundle.manifest.weights} weights",
            parent_commit=before.commit,  # what was checked above
        )
    if missing := files.keys() - Repository(repository, commit.oid, token).sizes.keys():
        raise HotcoldError(
            f"The hub left out {min(missing)}, as it does with what a .gitignore names. "
            f"Remove that from {repository}, and push again."
        )
    address = f"{api.endpoint}/{repository}"
    return Pushed(address, commit.oid, bool(before.private), commit.oid != before.commit)


def _check_name(repository: str) -> None:
    try:
        utils.validate_repo_id(repository)
        valid = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repository, re.ASCII)
    except errors.HFValidationError:
        valid = None
    if not valid:
        raise HotcoldError(
            f"{repository!r} cannot name a repository. Give OWNER/NAME, in letters and digits "
            "with . _ or - inside."
        )


def _uploads(bundle: Bundle, repository: str, licence_from: str | None) -> dict[str, Upload]:
    licence = find_licence(bundle.folder, bundle.manifest, licence_from)
    if not licence.ids:
        notify(
            "The source's card states no licence, and nor will this one. If the source was made "
            "from another model, name that with --licence-from."
        )
    if licence.restricted:
        notify(f"{licence.repository} is gated or private. Check that its terms allow sharing.")
    return uploads(bundle, repository, licence)


def _stale(remote: Repository, bundle: Bundle, files: dict[str, Upload]) -> list[str]:
    """What an earlier push wrote that is now to go. Refuses to write over anything else."""
    written = _written_before(remote, bundle)
    for name in sorted(files.keys() & remote.sizes.keys()):
        if remote.sha256(name) not in (written.get(name), files[name].sha256):
            keep = "Give --keep-card to leave it as it is, or delete" if name == CARD else "Delete"
            raise HotcoldError(
                f"{remote.name}/{name} was written or edited by hand. {keep} it on the hub to "
                "have it replaced."
            )
    left = (written.keys() & remote.sizes.keys()) - files.keys() - {CARD}
    return [name for name in sorted(left) if remote.sha256(name) == written[name]]


def _written_before(remote: Repository, bundle: Bundle) -> dict[str, str]:
    remedy = "Name a new repository."
    if RECEIPT not in remote.sizes:
        if others := remote.sizes.keys() - _MADE_BY_THE_HUB - {CARD}:
            raise HotcoldError(
                f"{remote.name} holds files that hotcold did not push, such as {min(others)}. "
                + remedy
            )
        return {}
    receipt = remote.read_json(RECEIPT, Receipt, RECEIPT_VERSION, remedy)
    if receipt.identity != bundle.manifest.identity:
        which = "another version of" if receipt.model == public_name(bundle) else "another model,"
        raise HotcoldError(f"{remote.name} holds a bundle of {which} {receipt.model}. {remedy}")
    return receipt.files


@contextmanager
def _writing(repository: str) -> Iterator[None]:
    try:
        yield
    except HotcoldError:
        raise
    except Exception as error:  # the hub client and its HTTP library share no base class
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        said = first_line(Exception(" ".join(str(error).split())))  # its reason is on later lines
        if status in (401, 403):
            message = (
                f"The hub does not let your token write to {repository} ({said}). Check the "
                "owner's name, or run `hf auth login` with a token that may write there."
            )
        elif status == 412:
            message = f"{repository} changed meanwhile, so nothing was committed. Push again."
        else:
            message = (
                f"The hub did not take the bundle ({said}). "
                "Pushing again sends only what has not arrived."
            )
        raise HotcoldError(message) from None
