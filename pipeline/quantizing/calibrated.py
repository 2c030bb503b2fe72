"""A work folder's calibrated matrices. Each is quantised when first wanted, and then kept."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...predictors.ffn import Tensors
from ...predictors.streamed import AnyMatrix, Streamed, changed
from ...runtime.model.formats import Format, decode
from ...runtime.model.precision import Mix, matrix_format
from ...runtime.model.spec import HEAD, SHARED
from ...runtime.system.tensor_files import TensorFile, write_tensors
from ..float_model import FloatModel, rough_products
from ..sources.heap import heap
from ..storage.checksums import is_whole, seal
from ..workdir import Work, read_arrays
from .exact import share_on_levels
from .gptq import NOISE
from .sensitivity import read_quantizer

_ROWS_AT_ONCE = 512


class CalibratedMatrices:
    def __init__(self, work: Work, device: torch.device) -> None:
        self.work, self.device = work, device
        self.folder = work.calibrated_folder / work.traced().fingerprint
        for stale in set(work.calibrated_folder.glob("*/")) - {self.folder}:
            shutil.rmtree(stale)

    def quantized(
        self, part: str, name: str, matrix: AnyMatrix, format: Format
    ) -> np.ndarray | None:
        """None for a matrix that is not calibrated. In the shared part, only the head is."""
        path = self._file(part, name, matrix, format)
        return read_arrays(path)[name] if path else None

    def as_floats(self, part: str, name: str, matrix: AnyMatrix, format: Format) -> AnyMatrix:
        """With the values that `quantized` gives it. In place, unless transposed or streamed."""
        if _is_kept(matrix, format) or not (path := self._file(part, name, matrix, format)):
            return matrix
        file, width = TensorFile(path), matrix.shape[1]

        def fill(floats: Tensor, encoded: np.ndarray) -> Tensor:
            for first in range(0, len(floats), _ROWS_AT_ONCE):
                rows = slice(first, first + _ROWS_AT_ONCE)
                floats[rows] = torch.from_numpy(decode(encoded[rows], format, width))
            file.release()
            return floats

        def read(rows: slice) -> Tensor:
            encoded = file.tensors[name][rows]
            heap().note_read(len(encoded) * width)
            return fill(torch.empty(len(encoded), width, device=self.device), encoded)

        if isinstance(matrix, Streamed):
            return replace(matrix, read=read)
        return fill(matrix.contiguous(), file.tensors[name])

    def _file(self, part: str, name: str, matrix: AnyMatrix, format: Format) -> Path | None:
        # At eight bits only a head gains, since its inputs can have a few huge values.
        if format in ("f16", "mxfp4") or (name != HEAD if part == SHARED else format == "q8_0"):
            return None
        path = self.folder / f"{part}.{name}.{format}.safetensors"
        if not is_whole(path):
            if not (quantizer := read_quantizer(self.work, self.device, part, name, format)):
                return None
            with rough_products(self.work.spec):
                write_tensors(path, {name: quantizer.quantize(matrix, format)})
            seal(path)
        return path


def _is_kept(matrix: AnyMatrix, format: Format) -> bool:
    """As it is, by a bundle. A shared expert, which comes last, may not be like the others."""
    if isinstance(matrix, Streamed):
        firsts = 0, len(matrix) - min(matrix.step, len(matrix))
        ends = (
            matrix.read(slice(first, min(first + matrix.step, len(matrix)))) for first in firsts
        )
        return all(_is_kept(piece, format) for piece in ends)
    return share_on_levels(matrix.detach().cpu().numpy(), format) == 1


class NarrowedModel(FloatModel):
    """The float pass, in which a narrowed matrix has the share of its error that narrowing adds."""

    def __init__(self, original: FloatModel, prequantized: CalibratedMatrices, mix: Mix) -> None:
        super().__init__(original.checkpoint, original.device)
        self.prequantized, self.mix, self.shared = prequantized, mix, original.shared
        self.head = head = original.head
        if f"{SHARED}/{HEAD}" in mix.narrowed:
            self.head = self._narrow(SHARED, HEAD, head)

    def load(self, part: str) -> Tensors:
        return {
            name: self._narrow(part, name, own) if f"{part}/{name}" in self.mix.narrowed else own
            for name, own in super().load(part).items()
        }

    def _narrow(self, part: str, name: str, matrix: AnyMatrix) -> AnyMatrix:
        wide, narrow = (
            matrix_format(part, name, "mixed", m) for m in (Mix(even=self.mix.even), self.mix)
        )
        copy = matrix.clone() if isinstance(matrix, Tensor) else matrix
        kept = 1 - (1 - NOISE[wide] / NOISE[narrow]) ** 0.5

        def lessened(piece: Tensor, rows: slice) -> Tensor:
            return piece.lerp_(matrix if isinstance(matrix, Tensor) else matrix.read(rows), kept)

        return changed(self.prequantized.as_floats(part, name, copy, narrow), lessened)
