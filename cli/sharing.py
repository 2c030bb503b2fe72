"""The push command."""

from typing import Annotated

from typer import Argument, Option

from ..runtime.system.progress import notify
from . import options


def push(
    bundle: options.BundleFolder,
    repository: Annotated[
        str, Argument(metavar="REPO", help="OWNER/NAME on the hub. It is made if need be.")
    ],
    private: Annotated[
        bool, Option("--private", help="Make a private repository, and refuse a public one.")
    ] = False,
    keep_card: Annotated[
        bool, Option("--keep-card", help="Leave the repository's README.md as it is.")
    ] = False,
    licence_from: Annotated[
        str | None,
        Option(
            "--licence-from",
            "--license-from",
            metavar="MODEL",
            help="A folder or hub name whose card and licence files apply. Default: the source.",
        ),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the card and name the files. Upload nothing.")
    ] = False,
) -> None:
    """Share a bundle on the Hugging Face hub, with a generated card."""
    from ..pipeline.sharing import pushing

    if dry_run:
        card, files = pushing.preview(bundle, repository, licence_from)
        notify(f"Nothing was uploaded. The files would be: {', '.join(files)}.")
        return print(card, end="")
    pushed = pushing.push(
        bundle, repository, private=private, keep_card=keep_card, licence_from=licence_from
    )
    where = f"{pushed.address} ({'private' if pushed.private else 'public'})"
    outcome = f"Pushed to {where}" if pushed.changed else f"{where} is up to date"
    print(f"{outcome}, at commit {pushed.commit}.\nTo run it: hotcold run {repository}")
