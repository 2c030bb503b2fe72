"""A GGUF model's tensors, as if one file of a checkpoint held them."""

from collections.abc import Callable
from pathlib import Path

import torch

from ..stored_tensors import WeightFile
from .model import GgufModel


class GgufWeights(WeightFile):
    def __init__(self, model: GgufModel, path: Path) -> None:
        self.path, self._model = path, model
        self.types = dict.fromkeys(model.tensors, "F32")

    def open(self) -> tuple[dict[str, str], Callable[[str], torch.Tensor]]:
        return self.types, self._read

    def _read(self, name: str) -> torch.Tensor:
        try:
            return torch.from_numpy(self._model.tensors[name]())
        except (IndexError, ValueError):
            raise self._model.mismatch(f"{name} has another shape") from None
