"""PowerInfer's folders of predictors and of activation counts: a torch file for each layer."""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...runtime.model.spec import ModelSpec
from ...runtime.system.errors import HotcoldError, first_line
from ...runtime.system.files import write_bytes
from ..sources.model_files import read_settings

PREDICTORS, COUNTS = "predictors", "activation"  # the folders' names in an export
_WEIGHTS = ("fc1.weight", "fc2.weight")


class PredictorFolder:
    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self.folder, self.spec = folder, spec

    def path(self, layer: int) -> Path:
        return self.folder / f"model_{layer}.pt"

    def check(self) -> None:
        _check_layers(self.folder, "model_", self.spec)

    @property
    def threshold(self) -> float:
        path = self.folder / "config.json"
        threshold = read_settings(path).get("sparse_threshold", 0) if path.is_file() else 0
        if not isinstance(threshold, int | float):
            raise HotcoldError(f"The sparse_threshold in {path} is not a number. Correct it.")
        return threshold

    def predictor(self, layer: int) -> tuple[Tensor, Tensor]:
        state = _load(path := self.path(layer))
        if not isinstance(state, dict) or state.keys() != set(_WEIGHTS):
            raise HotcoldError(
                f"{path} does not hold just {' and '.join(_WEIGHTS)}. Give PowerInfer's predictors."
            )
        ffn = self.spec.ffns[layer]
        first = _checked(path, state[_WEIGHTS[0]], (None, ffn.hidden))
        return first, _checked(path, state[_WEIGHTS[1]], (ffn.neurons, len(first)))

    def write(self, layer: int, first: Tensor, second: Tensor) -> None:
        halves = (tensor.cpu().half().contiguous() for tensor in (first, second))
        _save(self.path(layer), dict(zip(_WEIGHTS, halves, strict=True)))


def read_counts(folder: Path, spec: ModelSpec) -> list[np.ndarray]:
    """For each layer's neurons, on no particular scale."""
    _check_layers(folder, "activation_", spec)
    paths = {folder / f"activation_{layer}.pt": ffn for layer, ffn in enumerate(spec.ffns)}
    counts = [_checked(path, _load(path), (ffn.neurons,)).numpy() for path, ffn in paths.items()]
    if any(row.min() < 0 for row in counts) or not any(row.any() for row in counts):
        raise HotcoldError(f"The counts in {folder} are negative or all zero. Give the real ones.")
    return counts


def write_counts(folder: Path, counts: Iterable[np.ndarray]) -> None:
    for layer, row in enumerate(counts):
        _save(folder / f"activation_{layer}.pt", torch.tensor(row, dtype=torch.float32))


def _check_layers(folder: Path, prefix: str, spec: ModelSpec) -> None:
    found = {path.name for path in folder.glob(f"{prefix}*.pt")}
    wanted = [f"{prefix}{layer}.pt" for layer in range(len(spec.ffns))]
    if odd := [name for name in wanted if name not in found] or sorted(found - set(wanted)):
        raise HotcoldError(
            f"{folder} has {'an extra' if odd[0] in found else 'no'} {odd[0]}, and the model has "
            f"{len(wanted)} layers. Give the whole folder that was made for this model."
        )


def _save(path: Path, value: object) -> None:
    content = io.BytesIO()  # torch reports a full disk as a RuntimeError
    torch.save(value, content)
    write_bytes(path, content.getvalue())


def _load(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # pickle and torch share no base class
        raise HotcoldError(
            f"{path} is damaged or holds more than tensors ({first_line(error)}). "
            "Download it again."
        ) from None


def _checked(path: Path, tensor: Any, shape: tuple[int | None, ...]) -> Tensor:
    found = tuple(tensor.shape) if isinstance(tensor, Tensor) else ()
    if len(found) != len(shape) or any(
        n not in (None, m) for n, m in zip(shape, found, strict=True)
    ):
        wanted = ", ".join(str(size or "any") for size in shape)
        raise HotcoldError(
            f"{path} has a tensor of shape {found}, not ({wanted}). "
            "Give the files that were made for this model."
        )
    if not (floats := tensor.detach().float()).isfinite().all():
        raise HotcoldError(f"{path} has values that are not finite. Download it again.")
    return floats
