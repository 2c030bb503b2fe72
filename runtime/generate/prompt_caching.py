"""What a user asks of the prompt cache, and the one that a loaded model then gets."""

import hashlib
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import msgspec

from ...solver.hardware import GIB
from ..bundle.reader import Bundle
from ..jit.target import FEATURES
from ..loading.building import Loaded
from ..placement.budget import parse_size
from ..system.errors import HotcoldError
from ..system.files import user_path
from .prompt_cache import PromptCache
from .tiers import DiskTier, RamTier, Tier, private_folder

_USUAL_DISK, _USUAL_RAM = 16 * GIB, 4 * GIB
_COMPUTING = ("backends", "jit", "model")  # the folders whose code decides a cache's values


@dataclass(frozen=True)
class PromptCaching:
    folder: Path | None = None
    disk: int = _USUAL_DISK  # bytes, for all the models that share the folder
    ram: int | None = None  # by default, a share of what the RAM budget leaves

    @staticmethod
    def parse(
        folder: str | Path | None, disk: str | float | None = None, ram: str | float | None = None
    ) -> "PromptCaching":
        """Makes the folder, so that a bad one is refused before a model is loaded."""
        if disk is not None and folder is None:
            raise HotcoldError("--prompt-cache-size bounds a folder. Give --prompt-cache DIR too.")
        caching = PromptCaching(
            None if folder is None else user_path(folder).absolute(),
            _USUAL_DISK if disk is None else parse_size(disk, "size for the prompt cache"),
            None if ram is None else parse_size(ram, "size for the prompt cache"),
        )
        if caching.folder:
            private_folder(caching.folder)
        return caching

    def share_of(self, spare: int) -> int:
        """Of the RAM that the weights and the slots leave, the most for idle prompts."""
        return min(spare // 2, _USUAL_RAM) if self.ram is None else min(spare, self.ram)

    def open(self, bundle: Bundle, loaded: Loaded, ram: RamTier) -> PromptCache:
        tiers: list[Tier] = [ram] if ram.limit else []
        if not self.folder:
            return PromptCache(tiers, b"", bundle.check_unchanged)
        tiers.append(DiskTier(self.folder, self.disk))
        return PromptCache(tiers, identity_of(bundle, loaded), bundle.check_unchanged)


def identity_of(bundle: Bundle, loaded: Loaded) -> bytes:
    """All that can change the last bit of a cached value. Threads, slots and the context cannot."""
    files, placement = bundle.manifest.files, loaded.placement
    on_gpu = placement and any(choice.uses_gpu for choice in placement.choices)
    facts = {
        "weights": {name: file.sha256 for name, file in files.items()},
        # Those hashes are taken on trust, and what damaged weights gave must not outlive a repair.
        "written": {part: file.status.st_mtime_ns for part, file in bundle.mapped.items()},
        "spec": loaded.model.spec,  # with the KV cache's format
        "processor": sorted(FEATURES),
        "libraries": [version(name) for name in ("numba", "llvmlite", "numpy")],
        "gpus": (placement.choices, placement.hardware) if placement and on_gpu else None,
        "gpu paths": sorted(getattr(loaded.model.backend, "fast", ())),
        "turns": getattr(loaded.model.backend, "turns", {}),  # they group a layer's sums
    }
    digest, runtime = hashlib.sha256(msgspec.json.encode(facts)), Path(__file__).parent.parent
    for path in sorted(path for name in _COMPUTING for path in (runtime / name).rglob("*")):
        if path.suffix in (".py", ".cu", ".cuh"):
            digest.update(path.read_bytes())
    return digest.digest()
