"""The work folder: which model it belongs to, and what each stage has left in it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeVar

import numpy as np
from msgspec import to_builtins

from ..runtime.bundle.architecture import Architecture, summarize, with_spec
from ..runtime.bundle.manifest import part_file
from ..runtime.model.blocks import FeedForwardSpec
from ..runtime.model.precision import NOTHING_NARROWED, Mix, Weights
from ..runtime.model.selector import KEPT, SELECTED, SUMMED, Selector
from ..runtime.model.shortcuts import NO_SHORTCUTS, Shortcuts
from ..runtime.model.spec import ModelSpec
from ..runtime.placement.layout import Layout
from ..runtime.system.errors import HotcoldError, NewerFormat, first_line
from ..runtime.system.files import Record, read_json, user_path, write_json
from ..runtime.system.progress import notify
from ..runtime.system.tensor_files import copy_tensors
from ..runtime.text.settings import TEXT_FILES, TOKENIZER, TextSettings
from ..runtime.text.tokenizer import Tokenizer
from .storage.checksums import discard, is_damaged, is_whole, recorded_checksum, seal
from .storage.staging import claim, fingerprint, staged

if TYPE_CHECKING:
    from .sources.checkpoint import Checkpoint

WORK_VERSION = 2
WORK, STAGE, KIND = "work.json", "stage.json", "work folder"
LEFT_OUT = "Options that are left out stay as they were."
HEAD_HESSIAN = "head_moment.safetensors"
PLACES = "places"  # beside a selector's arrays: each neuron's, if not simply the hottest first
COARSE_COPIES = "attention.safetensors"  # in the train stage, if any projection has one
SOLVED = "solved.json"  # which selectors the placement was made for


class Origin(Record, frozen=True, kw_only=True):
    kind: Literal["hotcold work folder"] = "hotcold work folder"
    version: Literal[1, 2] = 2
    model: str  # a hub name, or a folder's own name
    location: str  # a hub name, or a full path
    commit: str | None = None  # if it is a hub name
    activation: str | None = None  # given in place of the config's
    identity: str
    architecture: Architecture  # a summary of the spec
    spec: ModelSpec
    text: TextSettings

    upgraded = staticmethod(with_spec)


class Stage(Record, frozen=True, kw_only=True):
    version: Literal[1] = 1
    fingerprint: str


class Traced(Stage, frozen=True, kw_only=True):
    tokens: int
    shards: int
    firing: list[float]  # the share of each FFN's neurons that is active


class TrainedLayer(Record, frozen=True, kw_only=True):
    selector: Selector
    selected: float
    kept: float
    summed: float | None = None  # if fewer down rows are read than that
    recall: float
    time: float  # estimated, as a share of the dense FFN's


class Measured(Record, frozen=True, kw_only=True):
    kl: float
    kl_interval: tuple[float, float] | None  # 95%, if the text has enough samples for one
    tokens: int
    text_fingerprint: str | None = None

    @property
    def at_most(self) -> float:
        return self.kl_interval[1] if self.kl_interval else self.kl


class Trained(Stage, frozen=True, kw_only=True):
    trace: str  # its fingerprint
    max_kl: float
    kl: float  # of what it chose, on the text that the thresholds were tuned on
    layers: list[TrainedLayer]  # for each FFN
    narrowed: list[str] | None = None  # if trained for mixed weights: the matrices, as "part/name"
    speedup: float = 1  # estimated, over the dense model with nothing narrowed
    sparsity_speedup: float = 1  # how much of that comes from skipping and screening
    kl_interval: tuple[float, float] | None = None
    text_fingerprint: str | None = None  # of the tuning text
    held_out: Measured | None = None  # the same on other text
    shortcuts: Shortcuts = NO_SHORTCUTS
    uneven_levels: bool = False  # whether few bits mean nl4 and nl3, or else q4_0 and q3

    @property
    def mix(self) -> Mix:
        return Mix(frozenset(self.narrowed or ()), even=not self.uneven_levels)

    def bundle_fingerprint(self, weights: Weights) -> str:
        """Without what version 1 lacked, where that is unused, so that its bundles stay current."""
        fields = to_builtins(self)
        for layer in fields["layers"]:
            del layer["summed"]
        del fields["kl_interval"], fields["text_fingerprint"], fields["held_out"]
        if self.shortcuts == NO_SHORTCUTS:
            del fields["shortcuts"]
        if self.narrowed is None or not self.uneven_levels:
            del fields["uneven_levels"]
        return fingerprint(fields, weights)


T = TypeVar("T")


def write_record(path: Path, record: object) -> None:
    write_json(path, record)
    seal(path)


def read_record(path: Path, kind: type[T], remedy: str, version: int = 1) -> T:
    record = read_json(path, kind, version, remedy)
    if is_damaged(path):
        raise HotcoldError(f"{path} is damaged (its checksum differs). {remedy}")
    return record


def whole_record(path: Path, kind: type[T], version: int = 1) -> T | None:
    """None if it is missing or damaged."""
    try:
        return read_record(path, kind, "", version)
    except NewerFormat:
        raise
    except HotcoldError:
        return None


def read_stage(folder: Path, kind: type[T]) -> T | None:
    """For the stage itself, which starts again if its record is damaged."""
    if (found := whole_record(folder / STAGE, kind)) is None and (folder / STAGE).is_file():
        notify(f"{folder / STAGE} is damaged, so that stage is run again.")
        discard(folder / STAGE)
    return found


@contextmanager
def filling(folder: Path, fingerprint: str) -> Iterator[Path]:
    """Yields where a stage's files go: `folder` itself if they may only need mending."""
    if (done := read_stage(folder, Stage)) and done.fingerprint == fingerprint:
        yield folder
        return
    with staged(folder, fingerprint, STAGE, sealed=True) as partial:
        yield partial
        write_record(partial / STAGE, Stage(fingerprint=fingerprint))


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Copies, so that the file is not held open."""
    try:
        return copy_tensors(path)
    except (OSError, ValueError) as error:
        raise HotcoldError(
            f"{path} is damaged ({first_line(error)}). Delete it, and run this again."
        ) from None


def is_work(folder: Path) -> bool:
    return (folder / WORK).is_file()


def work_beside(bundle: Path) -> Path:
    """Where `prepare` keeps a bundle's work, unless it is told otherwise."""
    return Path(f"{bundle.resolve()}.work")


def write_origin(folder: Path, checkpoint: "Checkpoint") -> None:
    """With the tokenizer's files. Each trace does this, since the checkpoint may have moved."""
    is_local = Path(checkpoint.location).is_absolute()
    origin = Origin(
        model=checkpoint.name,
        location=checkpoint.location,
        commit=None if is_local else checkpoint.commit,
        activation=checkpoint.activation,
        identity=checkpoint.identity,
        architecture=summarize(checkpoint.spec),
        spec=checkpoint.spec,
        text=_write_tokenizer(folder, checkpoint),
    )
    write_record(folder / WORK, origin)


def _write_tokenizer(folder: Path, checkpoint: "Checkpoint") -> TextSettings:
    optional = [folder / name for name in TEXT_FILES if name != TOKENIZER]
    discard(*optional)
    text = checkpoint.export_tokenizer(folder)
    seal(folder / TOKENIZER, *filter(Path.is_file, optional))
    return text


def kept_revision(folder: Path, model: str) -> str | None:
    """The hub's commit on which the work in `folder` was done, if it is this model's."""
    origin = whole_record(folder / WORK, Origin, WORK_VERSION)
    if origin is None or origin.location != model or not any(folder.glob("trace/*")):
        return None
    return origin.commit


class Work:
    def __init__(self, folder: str | Path, checkpoint: "Checkpoint | None" = None) -> None:
        """`checkpoint` is its own, if that is open already."""
        self.folder = user_path(folder)
        if not (self.folder / WORK).is_file():
            beside = work_beside(self.folder)
            remedy = "Make one with `hotcold trace MODEL -w WORK` first."
            remedy = f"Did you mean {beside}?" if (beside / WORK).is_file() else remedy
            raise HotcoldError(f"{self.folder} is not a work folder. {remedy}")
        self._mend = f"Run `hotcold trace MODEL -w {self.folder}` to make it again."
        self.origin = read_record(self.folder / WORK, Origin, self._mend, WORK_VERSION)
        if checkpoint:
            self.checkpoint = checkpoint
        self.spec = self.origin.spec
        self.trace_folder = self.folder / "trace"
        self.predictor_folder = self.folder / "predictors"
        self.sensitivity_folder = self.folder / "sensitivity"
        self.calibrated_folder = self.folder / "rounded"
        self.reference_folder = self.folder / "references"
        self.train_folder = self.folder / "train"

    @contextmanager
    def locked(self) -> Iterator[None]:
        with claim(self.folder, KIND, WORK):
            yield

    @cached_property
    def checkpoint(self) -> "Checkpoint":
        from .sources.checkpoint import Checkpoint  # imports torch, which solving does not need

        checkpoint = Checkpoint(self.origin.location, self.origin.activation, self.origin.commit)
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
        paths = (self.folder / name for name in TEXT_FILES)
        if not is_whole(*(p for p in paths if p.name == TOKENIZER or recorded_checksum(p))):
            _write_tokenizer(self.folder, self.checkpoint)
        try:
            return Tokenizer(self.folder, self.origin.text, self.spec.vocabulary)
        except (OSError, ValueError):
            raise HotcoldError(f"The tokenizer in {self.folder} is damaged. {self._mend}") from None

    def traced(self) -> Traced:
        if (self.trace_folder / STAGE).is_file():
            return read_record(self.trace_folder / STAGE, Traced, self._mend)
        raise HotcoldError(
            f"{self.folder} has no finished trace. "
            f"Run `hotcold trace MODEL -w {self.folder}` first."
        )

    def trained(self) -> Trained:
        traced, path = self.traced(), self.train_folder / STAGE
        remedy = f"Run `hotcold train {self.folder}` first."
        trained = read_record(path, Trained, remedy) if path.is_file() else None
        if trained is None or trained.trace != traced.fingerprint:
            raise HotcoldError(f"{self.folder} has no selectors trained on its trace. {remedy}")
        return trained

    def damaged_selectors(self) -> list[int]:
        """The FFNs whose files in the finished train stage must be made again."""
        self.trained()
        paths = (self.train_folder / part_file(part) for part in self.spec.ffn_parts)
        return [layer for layer, path in enumerate(paths) if not is_whole(path)]

    def has_coarse_copies(self) -> bool:
        """Whole, if any are needed. Only tuning can make them again."""
        return not self.trained().shortcuts.coarse or is_whole(self.train_folder / COARSE_COPIES)

    def coarse_copies(self) -> dict[str, np.ndarray]:
        path = self.train_folder / COARSE_COPIES
        if not self.has_coarse_copies():
            raise HotcoldError(
                f"{path} is damaged or missing. Run `hotcold train {self.folder}` first."
            )
        return read_arrays(path) if self.trained().shortcuts.coarse else {}

    def selector_arrays(self, part: str) -> dict[str, np.ndarray]:
        """An FFN's predictor, thresholds and frequencies, in the checkpoint's neuron order."""
        return read_arrays(self.train_folder / part_file(part))

    def layout(self, trained: Trained | None = None, folder: Path | None = None) -> Layout:
        """Of the finished train stage, or of one that is being written in `folder`."""
        trained = trained or self.trained()
        parts, folder = self.spec.ffn_parts, folder or self.train_folder
        arrays = (read_arrays(folder / part_file(part)) for part in parts)
        selectors = [layer.selector for layer in trained.layers]
        layout = layout_of(self.spec, selectors, arrays, trained.mix)
        return replace(layout, shortcuts=trained.shortcuts)


def layout_of(
    spec: ModelSpec,
    selectors: list[Selector],
    layers: Iterable[dict[str, np.ndarray]],
    mix: Mix = NOTHING_NARROWED,
) -> Layout:
    """From each FFN's selector arrays, in the checkpoint's neuron order."""
    selected, kept, summed = [], [], []
    for ffn, arrays in zip(spec.ffns, layers, strict=True):
        order = hottest_first(ffn, arrays)
        selected.append(arrays[SELECTED][order])
        kept.append(arrays[KEPT][order])
        summed.append(arrays.get(SUMMED, arrays[KEPT])[order])
    return Layout(spec, selectors, selected, kept, mix, summed)


def hottest_first(ffn: FeedForwardSpec, arrays: dict[str, np.ndarray]) -> np.ndarray:
    """The stored order of an FFN's neurons. Experts take turns by runs, each all one expert's."""
    if PLACES in arrays:
        return np.argsort(arrays[PLACES])
    heat = arrays[SELECTED] + arrays[KEPT] + arrays.get(SUMMED, 0)
    by_expert = np.lexsort((-heat, np.arange(ffn.neurons) // ffn.expert_width))
    runs = by_expert.reshape(-1, ffn.expert_run)
    return runs[np.argsort(-heat[runs].sum(1), kind="stable")].ravel()
