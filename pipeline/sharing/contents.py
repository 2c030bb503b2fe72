"""What is shared of a bundle: its own files, and nothing about the machine that made it."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from ...runtime.bundle.manifest import MANIFEST, PLACEMENT, UNNAMED_TEXT
from ...runtime.bundle.reader import Bundle
from ...runtime.placement.budget import Budget, place
from ...runtime.placement.stored import Placement
from ...solver.hardware import DEFAULT_PROFILE, PROFILES
from ..sources.hub import hub_source
from ..sources.local_paths import without_paths
from .card import model_card
from .licence import Licence
from .repository import CARD


@dataclass(frozen=True)
class Upload:
    content: Path | bytes
    sha256: str

    @staticmethod
    def of(content: bytes) -> "Upload":
        return Upload(content, hashlib.sha256(content).hexdigest())


def uploads(bundle: Bundle, repository: str, licence: Licence) -> dict[str, Upload]:
    public = _public_fields(bundle)
    manifest = replace(bundle.manifest, **public)
    stored = msgspec.json.decode((bundle.folder / MANIFEST).read_bytes())  # in its own version
    written = licence.files | {
        MANIFEST: as_json(stored | public),
        PLACEMENT: as_json(unplaced(bundle)),
        CARD: model_card(repository, manifest, licence).encode(),
    }
    own = {name: Upload(bundle.folder / name, file.sha256) for name, file in manifest.files.items()}
    return own | {name: Upload.of(content) for name, content in written.items()}


def unplaced(bundle: Bundle) -> Placement:
    """It has no budget, so every run places the model for the machine that it is on."""
    anywhere = Budget((0,), None, PROFILES[DEFAULT_PROFILE], context=None, slots=1)
    return place(bundle.layout, bundle.manifest.weights, anywhere)


def public_name(bundle: Bundle) -> str:
    model = bundle.manifest.model
    return model if hub_source(bundle.manifest) else re.split(r"[/\\]", model)[-1]


def as_json(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def _public_fields(bundle: Bundle) -> dict[str, Any]:
    """Those of its manifest that may name the publisher's files, without such names."""
    manifest = bundle.manifest
    fields = {"model": public_name(bundle), "source_config": without_paths(manifest.source_config)}
    if (calibration := manifest.calibration) and calibration.sources:
        # A dataset on the hub has an owner, while a file is known by its last part alone.
        sources = [name if "/" in name else UNNAMED_TEXT for name in calibration.sources]
        fields["calibration"] = replace(calibration, sources=sources)
    return fields
