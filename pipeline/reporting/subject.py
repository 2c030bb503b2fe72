"""What is known of a model from its bundle, or from its work folder as far as that has got."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...runtime.bundle.manifest import part_file
from ...runtime.bundle.reader import REMEDY, Bundle, is_bundle
from ...runtime.model.blocks import SEGMENT
from ...runtime.model.precision import Weights
from ...runtime.model.spec import ModelSpec
from ...runtime.placement.layout import Layout, stored_bytes
from ...runtime.placement.stored import Placement
from ...runtime.system.errors import HotcoldError
from ..workdir import is_work, work_beside
from .activity import Activity

_ORIGINAL_INDEX = f"{SEGMENT}.original_index"


@dataclass(frozen=True)
class Selectors:
    layout: Layout
    weights: Weights
    recalls: list[float] | None  # if they were fitted here
    # For an FFN's part, where each of the layout's neurons is in the checkpoint
    original_index: Callable[[str], np.ndarray]

    def frequencies(self, index: int) -> dict[str, np.ndarray]:
        layout = self.layout
        summed = layout.summed or layout.kept
        return {
            "selected": layout.selected[index],
            "kept": layout.kept[index],
            "summed": summed[index],
        }

    def predictor_bytes(self, part: str) -> int:
        spec = self.layout.spec
        if not (ffn := spec.layer(part).ffn):
            return 0
        selector = self.layout.selectors[spec.ffn_parts.index(part)]
        shapes = selector.predictor(ffn.hidden, ffn.neurons)
        return stored_bytes(part, shapes, self.weights, self.layout.mix)


@dataclass(frozen=True)
class Subject:
    model: str
    spec: ModelSpec
    activities: Sequence[Activity] = ()  # for each FFN, if there is a trace
    selectors: Selectors | None = None
    placement: Placement | None = None

    @property
    def ffn_layers(self) -> list[int]:
        """Each FFN's layer in the checkpoint's decoder."""
        return [number for number, layer in enumerate(self.spec.decoder) if layer.ffn]


def open_bundle(folder: Path) -> Bundle:
    """For a folder that is not a work folder, though one may have been meant."""
    if not is_bundle(folder):
        if is_work(beside := work_beside(folder)):
            raise HotcoldError(f"{folder} is not a bundle yet. Did you mean {beside}?")
        if (folder / "config.json").is_file():
            raise HotcoldError(
                f"{folder} is a checkpoint, not a bundle or a work folder. To see how sparse it "
                f"is, run `hotcold trace {folder} -w WORK`, and name WORK here."
            )
    return Bundle(folder)


def subject_of(bundle: Bundle) -> Subject:
    def original_index(part: str) -> np.ndarray:
        # Running does not need it, so opening the bundle has not checked it.
        order = bundle.mapped[part].tensors.get(_ORIGINAL_INDEX, np.empty(0))
        every = np.arange(bundle.spec.ffn(part).neurons)
        if order.dtype != np.int32 or not np.array_equal(np.sort(order), every):
            raise HotcoldError(
                f"{bundle.folder / part_file(part)} is damaged ({_ORIGINAL_INDEX} does not list "
                f"each neuron once). {REMEDY}"
            )
        return order

    manifest = bundle.manifest
    selectors = Selectors(bundle.layout, manifest.weights, manifest.recalls, original_index)
    return Subject(manifest.model, bundle.spec, (), selectors, bundle.placement)
