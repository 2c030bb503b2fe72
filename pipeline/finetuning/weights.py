"""Tensors on disk: a checkpoint's own, by their names in transformers, and our saved states."""

from pathlib import Path
from typing import Any

import torch

from ...runtime.system.errors import HotcoldError, NewerFormat, first_line
from ...runtime.system.files import atomic
from ..sources.checkpoint import Checkpoint
from ..sources.stored_tensors import Stored, bare, check_finite, unwrapped
from ..storage.checksums import checksum_file, discard, is_damaged, is_whole, seal

_STATE_VERSION = 1


class StoredWeights:
    """Those that the model uses, named as the checkpoint has them but for any wrapper's prefix."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._stored = checkpoint.stored
        self.names = {self.name(name) for name in self._stored}

    def name(self, name: str) -> str:
        return unwrapped(self._find(name).name)

    def read(self, name: str) -> torch.Tensor:
        stored = self._find(name)
        return check_finite(stored, stored.read())

    def _find(self, name: str) -> Stored:
        # A tied embedding may be stored under the head's name alone.
        stored = self._stored.get(bare(name))
        return stored or {bare(s.name): s for s in self._stored.values()}[bare(name)]


def save_state(path: Path, **state: Any) -> None:
    with atomic(path) as partial, partial.open("wb") as file:
        torch.save({"version": _STATE_VERSION, **state}, file)
        # After a kill, an earlier state's checksum would condemn this one.
        checksum_file(path).unlink(missing_ok=True)
    seal(path)


def drop_damaged_states(folder: Path) -> None:
    """Each phase makes again those of its states that are missing."""
    discard(*(path for path in sorted(folder.glob(".*.pt")) if not is_whole(path)))


def load_state(path: Path) -> dict[str, Any]:
    if is_damaged(path):
        raise HotcoldError(f"{path} was damaged during this run. Run this again to redo that part.")
    try:
        state = torch.load(path, "cpu", weights_only=True)
        version = state["version"]
    except Exception as error:  # pickle, zipfile and torch share no base class
        raise HotcoldError(
            f"{path} is damaged ({first_line(error)}). Delete it, and that work is done again."
        ) from None
    if version > _STATE_VERSION:
        raise NewerFormat(f"{path} was written by a later hotcold. Upgrade hotcold.")
    return state
