"""The work folder: which model it belongs to, and what each stage has left in it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeVar

import numpy as np

from ..runtime.architecture import SEGMENT, Architecture, Record
from ..runtime.errors import HotcoldError, first_line
from ..runtime.files import read_json
from ..runtime.manifest import Selector, TextSettings, part_file
from ..runtime.placement import Layout
from ..runtime.tensor_files import map_tensors
from ..runtime.tokenizer import Tokenizer
from .staging import claim

if TYPE_CHECKING:
    from .checkpoint import Checkpoint

WORK, STAGE, KIND = "work.json", "stage.json", "work folder"
HEAD_MOMENT = "head_moment.safetensors"
SOLVED = "solved.json"  # which selectors the placement was made for


class Origin(Record, frozen=True, kw_only=True):
    kind: Literal["hotcold work folder"] = "hotcold work folder"
    version: Literal[1] = 1
    model: str  # a hub name, or a folder's own name
    location: str  # a hub name, or a full path
    activation: str | None = None  # given in place of the config's
    identity: str
    architecture: Architecture
    text: TextSettings


class Stage(Record, frozen=True, kw_only=True):
    version: Literal[1] = 1
    fingerprint: str


class Traced(Stage, frozen=True, kw_only=True):
    tokens: int
    shards: int
    firing: list[float]  # the share of each layer's neurons


class TrainedLayer(Record, frozen=True, kw_only=True):
    selector: Selector
    selected: float
    kept: float
    recall: float
    time: float  # estimated, as a share of the dense FFN's


class Trained(Stage, frozen=True, kw_only=True):
    trace: str  # its fingerprint
    max_kl: float
    kl: float  # added to the dense model's, on the text that the thresholds were tuned on
    layers: list[TrainedLayer]
    narrowed: list[str] | None = None  # if trained for mixed weights: the matrices, as "part/name"
    speedup: float = 1  # estimated, over the dense model with nothing narrowed
    sparsity_speedup: float = 1  # the part of that from skipping neurons


S = TypeVar("S", bound=Stage)


def read_stage(folder: Path, kind: type[S]) -> S | None:
    if not (folder / STAGE).is_file():
        return None
    return read_json(folder / STAGE, kind, 1, f"Delete {folder} and run that stage again.")


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Copies, so that the file is not held open."""
    try:
        return {name: array.copy() for name, array in map_tensors(path).items()}
    except (OSError, ValueError) as error:
        raise HotcoldError(
            f"{path} is damaged ({first_line(error)}). "
            f"Delete {path.parent} and run that stage again."
        ) from None


def work_beside(bundle: Path) -> Path:
    """Where `prepare` keeps a bundle's work, unless it is told otherwise."""
    return Path(f"{bundle.resolve()}.work")


class Work:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser()
        if not (self.folder / WORK).is_file():
            beside = work_beside(self.folder)
            remedy = "Make one with `hotcold trace MODEL -w WORK` first."
            remedy = f"Did you mean {beside}?" if (beside / WORK).is_file() else remedy
            raise HotcoldError(f"{self.folder} is not a work folder. {remedy}")
        self.origin = read_json(self.folder / WORK, Origin, 1, "Trace into a new folder.")
        self.architecture = self.origin.architecture
        self.trace_folder = self.folder / "trace"
        self.predictor_folder = self.folder / "predictors"
        self.sensitivity_folder = self.folder / "sensitivity"
        self.rounded_folder = self.folder / "rounded"
        self.train_folder = self.folder / "train"

    @contextmanager
    def locked(self) -> Iterator[None]:
        with claim(self.folder, KIND, WORK):
            yield

    @cached_property
    def checkpoint(self) -> "Checkpoint":
        from .checkpoint import Checkpoint  # imports torch, which solving does not need

        checkpoint = Checkpoint(self.origin.location, self.origin.activation)
        self.check_model(checkpoint)
        return checkpoint

    def check_model(self, checkpoint: "Checkpoint") -> None:
        if checkpoint.identity == self.origin.identity:
            return
        if checkpoint.activation != (before := self.origin.activation):
            option = f"with --activation {before}" if before else "without --activation"
            raise HotcoldError(
                f"{self.folder} holds work on {self.origin.location} {option}. "
                "Ask for the same, or trace into a new folder."
            )
        raise HotcoldError(
            f"{self.folder} holds work on another model, or on an earlier state of it "
            f"({self.origin.location}). Trace into a new folder."
        )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        try:
            return Tokenizer(self.folder, self.origin.text, self.architecture.vocabulary)
        except (OSError, ValueError):
            raise HotcoldError(
                f"The tokenizer in {self.folder} is damaged. Trace into a new folder."
            ) from None

    def traced(self) -> Traced:
        if traced := read_stage(self.trace_folder, Traced):
            return traced
        raise HotcoldError(
            f"{self.folder} has no finished trace. "
            f"Run `hotcold trace MODEL -w {self.folder}` first."
        )

    def trained(self) -> Trained:
        traced, trained = self.traced(), read_stage(self.train_folder, Trained)
        if trained is None or trained.trace != traced.fingerprint:
            raise HotcoldError(
                f"{self.folder} has no selectors trained on its trace. "
                f"Run `hotcold train {self.folder}` first."
            )
        return trained

    def selector_arrays(self, part: str) -> dict[str, np.ndarray]:
        """A layer's predictor, thresholds and frequencies, in the checkpoint's neuron order."""
        return read_arrays(self.train_folder / part_file(part))

    def layout(self, trained: Trained | None = None, folder: Path | None = None) -> Layout:
        """Of the finished train stage, or of one that is being written in `folder`."""
        trained = trained or self.trained()
        parts, folder = self.architecture.decoder_parts, folder or self.train_folder
        arrays = (read_arrays(folder / part_file(part)) for part in parts)
        selectors = [layer.selector for layer in trained.layers]
        return layout_of(self.architecture, selectors, arrays, frozenset(trained.narrowed or ()))


def layout_of(
    model: Architecture,
    selectors: list[Selector],
    layers: Iterable[dict[str, np.ndarray]],
    narrowed: frozenset[str] = frozenset(),
) -> Layout:
    """From each layer's selector arrays, in the checkpoint's neuron order."""
    selected, kept = [], []
    for arrays in layers:
        order = hottest_first(model, arrays)
        selected.append(arrays[f"{SEGMENT}.selected"][order])
        kept.append(arrays[f"{SEGMENT}.kept"][order])
    return Layout(model, selectors, selected, kept, narrowed)


def hottest_first(model: Architecture, arrays: dict[str, np.ndarray]) -> np.ndarray:
    """The stored order of a layer's neurons. Experts take turns by runs, each all one expert's."""
    heat = arrays[f"{SEGMENT}.selected"] + arrays[f"{SEGMENT}.kept"]
    by_expert = np.lexsort((-heat, np.arange(model.neurons) // model.expert_width))
    runs = by_expert.reshape(-1, model.expert_run if model.experts else 1)
    return runs[np.argsort(-heat[runs].sum(1), kind="stable")].ravel()
