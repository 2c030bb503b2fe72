"""What a bundle says about itself. See docs/formats.md."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, UnsetType

from ..model.blocks import Shapes
from ..model.formats import UNEVEN_LEVELS, Format
from ..model.precision import Mix, Weights, matrix_format
from ..model.selector import Selector
from ..model.shortcuts import NO_SHORTCUTS, Shortcuts
from ..model.spec import ModelSpec
from ..system.files import Record
from ..text.settings import CHAT_TEMPLATE, PIECES, TOKENIZER, TextSettings
from .architecture import Architecture, summarize, with_spec

BUNDLE_VERSION = 2
MANIFEST, PLACEMENT = "manifest.json", "placement.json"


class FloatComparison(Record, frozen=True, kw_only=True):
    """The bundle's sparse path against the float checkpoint, on held-out calibration text."""

    kl: float
    top1_agreement: float
    tokens: int
    kl_interval: tuple[float, float] | None = None  # 95%
    text_fingerprint: str | None = None


UNNAMED_TEXT = "local text"  # in a shared bundle, in place of a file's name


class Calibration(Record, frozen=True, kw_only=True):
    """What the selectors were fitted on, and tuned to."""

    sources: list[str] | None  # hub names, or paths' last parts; empty for the built-in text
    tokens: int
    max_kl: float


class File(Record, frozen=True, kw_only=True):
    bytes: int
    sha256: Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    formats: dict[str, Format]  # of its matrices


class Manifest(Record, frozen=True, kw_only=True):
    kind: Literal["hotcold bundle"] = "hotcold bundle"
    version: Literal[1, 2] = 2
    model: str
    commit: str | None = None  # on the hub
    identity: str  # of the checkpoint
    fingerprint: str  # of what it was made from
    source_config: dict[str, Any]  # the checkpoint's config.json; the runtime does not read it
    activation: str | None = None  # given in place of that config's
    weights: Weights
    architecture: Architecture  # a summary of `spec`, for programs that read it
    spec: ModelSpec
    text: TextSettings
    sampling: dict[str, int | float] = {}  # noqa: RUF012  # the model's own, as `Sampling` names them
    selectors: list[Selector]  # for each of `spec.ffns`
    shortcuts: Shortcuts = NO_SHORTCUTS
    recalls: list[float] | None = None  # theirs, if they were fitted here
    files: dict[str, File]
    calibration: Calibration | None = None
    against_float: FloatComparison | None = None
    # If the checkpoint was quantised: the share of its matrices' weights that are stored exactly
    exact_share: Annotated[float, Meta(ge=0, le=1)] | UnsetType = UNSET

    upgraded = staticmethod(with_spec)

    def __post_init__(self) -> None:
        spec, ffns = self.spec, self.spec.ffns
        if self.architecture != summarize(spec):
            raise ValueError("its architecture is not a summary of its spec")
        if len(self.selectors) != len(ffns):
            raise ValueError(f"{len(self.selectors)} selectors for {len(ffns)} FFNs")
        if self.recalls is not None and len(self.recalls) != len(ffns):
            raise ValueError(f"{len(self.recalls)} recalls for {len(ffns)} FFNs")
        if any((s.width or 0) > ffn.neurons for s, ffn in zip(self.selectors, ffns, strict=True)):
            raise ValueError("a predictor is wider than its FFN")
        pairs = zip(self.selectors, ffns, strict=True)
        if any(selector.kind == "contribution" and not ffn.gated for selector, ffn in pairs):
            raise ValueError("only a gated FFN can select by contribution")
        self.shortcuts.check(spec)
        if self.text.start_token >= spec.vocabulary:
            raise ValueError("the start token is outside the vocabulary")
        if set(self.files) - {CHAT_TEMPLATE, PIECES} != {TOKENIZER, *map(part_file, spec.parts)}:
            raise ValueError("its list of files does not match its architecture")

    @property
    def is_calibrated(self) -> bool:
        return self.recalls is not None or any(each.kind != "dense" for each in self.selectors)

    @property
    def narrowed(self) -> frozenset[str]:
        return self.mix.narrowed

    @property
    def mix(self) -> Mix:
        formats = {
            (part, name): format
            for part in self.spec.parts
            for name, format in self.files[part_file(part)].formats.items()
        }
        plain = Mix(even=UNEVEN_LEVELS.keys().isdisjoint(formats.values()))
        narrowed = (
            f"{part}/{name}"
            for (part, name), format in formats.items()
            if format != matrix_format(part, name, self.weights, plain)
        )
        return Mix(frozenset(narrowed), plain.even)

    def shapes(self, part: str) -> Shapes:
        spec = self.spec
        shapes = spec.tensors(part) | self.shortcuts.tensors(spec, part)
        if part not in spec.ffn_parts:
            return shapes
        selector = self.selectors[spec.ffn_parts.index(part)]
        return shapes | selector.tensors(spec.ffn(part))


def part_file(part: str) -> str:
    return f"{part}.safetensors"
