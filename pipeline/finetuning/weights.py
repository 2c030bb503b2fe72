"""Tensors on disk: a checkpoint's own, by their names in transformers, and our saved states."""

from pathlib import Path
from typing import Any

import torch

from ...runtime.errors import HotcoldError, NewerFormat, first_line
from ...runtime.files import atomic
from ..checkpoint import PREFIX, WeightFile
from ..download import weight_files

_STATE_VERSION = 1


class StoredWeights:
    def __init__(self, folder: Path) -> None:
        self.files = {
            name: path for path in weight_files(folder) for name in WeightFile(path).names
        }
        self._names = {PREFIX.sub("", name): name for name in self.files}

    def name(self, name: str) -> str:
        return self._names[PREFIX.sub("", name)]

    def read(self, name: str) -> torch.Tensor:
        stored = self.name(name)
        return WeightFile(self.files[stored]).open()[1](stored)


def save_state(path: Path, **state: Any) -> None:
    with atomic(path) as partial, partial.open("wb") as file:
        torch.save({"version": _STATE_VERSION, **state}, file)


def load_state(path: Path) -> dict[str, Any]:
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
