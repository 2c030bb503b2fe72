"""A GGUF model's tensors, as if one file of a checkpoint held them."""

from collections.abc import Callable
from pathlib import Path

import torch

from ..stored_tensors import EVERY_ROW, WeightFile
from .lazy import Shape
from .model import GgufModel


class GgufWeights(WeightFile):
    def __init__(self, model: GgufModel, path: Path) -> None:
        self.path, self._model = path, model
        self.types = dict.fromkeys(model.tensors, "F32")

    def open(self) -> tuple[dict[str, str], Callable[[str], torch.Tensor]]:
        return self.types, lambda name: self.read_rows(name, EVERY_ROW)

    def shape(self, name: str) -> Shape:
        return self._model.tensors[name].shape

    def read_rows(self, name: str, rows: slice) -> torch.Tensor:
        tensor = self._model.tensors[name]
        first, stop, step = rows.indices(tensor.shape[0])
        if stop <= first:
            return torch.empty(0, *tensor.shape[1:])
        try:
            return torch.from_numpy(tensor.rows(first, stop - first)()[::step])
        except (IndexError, ValueError):
            raise self._model.mismatch(f"{name} has another shape") from None
