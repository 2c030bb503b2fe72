"""Giving a bundle its checkpoint's tokenizer and settings again, with its weights left alone."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from ...runtime.bundle import store
from ...runtime.bundle.architecture import summarize
from ...runtime.bundle.manifest import BUNDLE_VERSION, MANIFEST, Manifest, part_file
from ...runtime.bundle.reader import REMEDY, Bundle, is_bundle
from ...runtime.model.spec import SHARED
from ...runtime.system.errors import HotcoldError
from ...runtime.system.files import atomic, read_json, sha256, user_path, write_json
from ...runtime.text.settings import TEXT_FILES
from ..quantizing.quantizer import Source, text_files
from ..sources.checkpoint import Checkpoint
from ..sources.hub import hub_source
from ..storage.staging import claim
from ..workdir import WORK, WORK_VERSION, Origin, read_arrays, whole_record, work_beside


def refresh(
    bundle: str | Path, model: str | Path | None = None, *, revision: str | None = None
) -> list[str]:
    """Returns what has changed. Without `model`, the one that the bundle was made from."""
    folder = user_path(bundle)
    if not is_bundle(folder):
        Bundle(folder)  # which says why not
    with claim(folder, "bundle", MANIFEST):
        # Not through `Bundle`, which refuses the damaged tokenizer that this can replace.
        manifest = read_json(folder / MANIFEST, Manifest, BUNDLE_VERSION, REMEDY)
        location, commit = (str(model), None) if model else made_from(folder, manifest)
        checkpoint = Checkpoint(location, manifest.activation, revision or commit)
        if checkpoint.identity != manifest.identity and not _same_weights(
            folder, manifest, checkpoint
        ):
            raise HotcoldError(
                f"{location} is not the model that {folder} was made from ({manifest.model}). "
                "Name that one, with --revision if it has changed since."
            )
        return take_settings(folder, manifest, checkpoint)[1]


def take_settings(folder: Path, old: Manifest, source: Source) -> tuple[Manifest, list[str]]:
    """The new manifest, and what has changed. A kill part way is mended by doing this again."""
    with tempfile.TemporaryDirectory() as scratch:
        text, files = source.export_tokenizer(Path(scratch)), text_files(Path(scratch))
        weights = {name: file for name, file in old.files.items() if name not in TEXT_FILES}
        spec = replace(old.spec, max_context=source.spec.max_context)
        new = replace(
            old,
            version=BUNDLE_VERSION,
            commit=source.commit or old.commit,
            architecture=summarize(spec),
            spec=spec,
            text=text,
            sampling=source.sampling,
            files=files | weights,
        )
        stale = [
            name
            for name, file in files.items()
            if not (folder / name).is_file() or sha256(folder / name) != file.sha256
        ]
        with ExitStack() as renames:  # all are written before any is replaced
            for name in stale:
                partial = renames.enter_context(atomic(folder / name))
                partial.write_bytes((Path(scratch) / name).read_bytes())
    for name in (dropped := sorted(old.files.keys() - new.files.keys())):
        (folder / name).unlink(missing_ok=True)
    if new != old:
        write_json(folder / MANIFEST, new)
    settings = {
        "special tokens": new.text != old.text,
        "sampling settings": new.sampling != old.sampling,
        "longest context": new.spec != old.spec,
    }
    return new, stale + dropped + [name for name, differs in settings.items() if differs]


def made_from(folder: Path, manifest: Manifest) -> tuple[str, str | None]:
    origin = whole_record(work_beside(folder) / WORK, Origin, WORK_VERSION)
    if origin and origin.identity == manifest.identity:
        return origin.location, origin.commit
    if (entry := store.holding(folder)) and not (entry.pulled or is_bundle(Path(entry.source))):
        return entry.source, manifest.commit
    if hub_source(manifest):
        return manifest.model, manifest.commit
    raise HotcoldError(
        f"{folder} does not record where {manifest.model} is. "
        f"Name it: hotcold refresh {folder} MODEL."
    )


def _same_weights(folder: Path, manifest: Manifest, checkpoint: Checkpoint) -> bool:
    """For a checkpoint whose tokenizer has been corrected. Norms are stored unquantised."""
    ours, theirs = manifest.spec, checkpoint.spec
    if replace(ours, max_context=theirs.max_context, tied_head=theirs.tied_head) != theirs:
        return False
    for part in SHARED, ours.decoder_parts[-1]:
        stored, tensors = read_arrays(folder / part_file(part)), checkpoint.load(part)
        gains = (name for name in tensors if name.endswith(".gain"))
        if not all(np.array_equal(stored.get(name, ()), tensors[name]) for name in gains):
            return False
    return True
