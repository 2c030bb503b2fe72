"""Opening a bundle. The kernels check no bounds, so everything is checked here first."""

from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..model.arranging import arrange
from ..model.blocks import FeedForwardSpec
from ..model.formats import row_bytes
from ..model.kv import Kv
from ..model.selector import EXPERT, KEPT, SELECTED, SUMMED
from ..model.weights import Matrix, ModelWeights, Tensors
from ..placement.layout import Layout
from ..placement.stored import Placement, read_placement
from ..system.errors import HotcoldError, first_line
from ..system.files import read_json, sha256, user_path
from ..system.tensor_files import TensorFile
from ..text.settings import TEXT_FILES
from ..text.tokenizer import Tokenizer
from .manifest import BUNDLE_VERSION, MANIFEST, PLACEMENT, Manifest, part_file

if TYPE_CHECKING:
    from .watching import Watch

REMEDY = "Copy the bundle again, or rebuild it with `hotcold bundle`."
_START_AGAIN = (
    "Start again once the bundle is whole. To replace a running bundle's file, rename a new one "
    "over it."
)


def is_bundle(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


class Bundle:
    def __init__(self, folder: str | Path) -> None:
        self.folder = user_path(folder)
        if not self.folder.exists():
            raise HotcoldError(
                f"There is no bundle at {self.folder}. "
                "Check the path or `hotcold list`, get one from the hub with `hotcold run MODEL`, "
                "or make one with `hotcold prepare MODEL -o BUNDLE`."
            )
        if not is_bundle(self.folder):
            raise HotcoldError(
                f"{self.folder} is not a bundle: it has no {MANIFEST}. "
                "Make one with `hotcold prepare` or `hotcold bundle`."
            )
        self.manifest = read_json(self.folder / MANIFEST, Manifest, BUNDLE_VERSION, REMEDY)
        self.spec = self.manifest.spec
        for name, file in self.manifest.files.items():
            if not (self.folder / name).is_file():
                raise self._damaged(name, "the file is missing")
            if (size := (self.folder / name).stat().st_size) != file.bytes:
                raise self._damaged(name, f"{size:,} bytes where {file.bytes:,} were written")
        self.verify([name for name in TEXT_FILES if name in self.manifest.files])
        self.mapped: dict[str, TensorFile] = {}  # for each part
        self.parts = {part: self._map(part) for part in self.spec.parts}

    @cached_property
    def weights(self) -> ModelWeights:
        return self.weights_for("f16")

    def weights_for(self, kv: Kv) -> ModelWeights:
        spec, manifest = self.spec.with_kv(kv), self.manifest
        return arrange(spec, self.parts, manifest.selectors, manifest.shortcuts)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.folder, self.manifest.text, self.spec.vocabulary)

    @cached_property
    def layout(self) -> Layout:
        def statistics(name: str) -> list[np.ndarray]:
            parts = (self.parts[part] for part in self.spec.ffn_parts)
            return [np.asarray(tensors.get(name, tensors[KEPT])) for tensors in parts]

        manifest = self.manifest
        selected, kept, summed = map(statistics, (SELECTED, KEPT, SUMMED))
        return Layout(
            self.spec,
            manifest.selectors,
            selected,
            kept,
            manifest.mix,
            summed,
            manifest.shortcuts,
        )

    @cached_property
    def placement(self) -> Placement:
        return read_placement(self.folder / PLACEMENT, self.spec)

    @cached_property
    def watches(self) -> "list[Watch]":
        """Over its weights, and any copies of them. Whoever starts these must `check_unchanged`."""
        from .watching import Watch, Watched  # Numba is slow to import

        files = self.manifest.files
        watched = [
            Watched(file, partial(file.has_hash, files[part_file(part)].sha256), file.memory)
            for part, file in self.mapped.items()
        ]
        return [Watch(watched, _START_AGAIN)]

    def check_unchanged(self) -> None:
        """Raises BundleChanged unless all that has been computed came from the right weights."""
        for watch in self.watches:
            watch.check()

    @property
    def bytes(self) -> int:
        return sum(file.bytes for file in self.manifest.files.values())

    def verify(self, names: list[str] | None = None) -> None:
        """Check the hashes of these files, or of all."""
        for name in self.manifest.files if names is None else names:
            if sha256(self.folder / name) != self.manifest.files[name].sha256:
                raise self._damaged(name, "its hash differs from the manifest's")

    def _map(self, part: str) -> Tensors:
        name = part_file(part)
        try:
            self.mapped[part] = TensorFile(self.folder / name)
            stored = self.mapped[part].tensors
            shapes, formats = self.manifest.shapes(part), self.manifest.files[name].formats
            tensors: Tensors = {}
            for tensor, shape in shapes.items():
                if tensor.endswith(".weight"):
                    rows, width, format = shape[0], shape[1], formats[tensor]
                    data = _checked(stored, tensor, (rows, row_bytes(width, format)), "uint8")
                    tensors[tensor] = Matrix(data, format, width)
                elif tensor == EXPERT:
                    # The kernels index by it, so it must stay as it is if the file is written over.
                    tensors[tensor] = expert_of = _checked(stored, tensor, shape, "int32").copy()
                    _check_experts(self.spec.ffn(part), expert_of)
                else:
                    tensors[tensor] = values = _checked(stored, tensor, shape, "float32")
                    if not np.isfinite(values).all():
                        raise ValueError(f"{tensor} is not finite")
            return tensors
        except KeyError as error:
            raise self._damaged(name, f"{error.args[0]} is missing") from None
        except ValueError as error:
            raise self._damaged(name, first_line(error)) from None

    def _damaged(self, name: str, reason: str) -> HotcoldError:
        return HotcoldError(f"{self.folder / name} is damaged ({reason}). {REMEDY}")


def _check_experts(ffn: FeedForwardSpec, expert_of: np.ndarray) -> None:
    runs = expert_of.reshape(-1, ffn.expert_run)
    if (runs != runs[:, :1]).any():
        raise ValueError(f"{EXPERT} changes within a run of {ffn.expert_run} neurons")
    if (np.sort(runs[:, 0]) != np.arange(0, ffn.neurons, ffn.expert_run) // ffn.expert_width).any():
        raise ValueError(f"{EXPERT} does not give each expert {ffn.expert_width} neurons")


def _checked(
    stored: dict[str, np.ndarray], name: str, shape: tuple[int, ...], dtype: str
) -> np.ndarray:
    array = stored[name]
    if array.shape != shape or array.dtype != dtype:
        raise ValueError(f"{name} is {array.dtype} {array.shape}, not {dtype} {shape}")
    return array
