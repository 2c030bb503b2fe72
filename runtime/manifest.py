"""What a bundle says about itself. See docs/formats.md."""

from collections.abc import Container
from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import replace

from .architecture import EXPERT, SEGMENT, SHARED, Architecture, Record, Shapes, Size
from .model.formats import Format

BUNDLE_VERSION = 2
MANIFEST, PLACEMENT = "manifest.json", "placement.json"
TOKENIZER, CHAT_TEMPLATE, PIECES = "tokenizer.json", "chat_template.jinja", "tokenizer.model"
TEXT_FILES = (TOKENIZER, CHAT_TEMPLATE, PIECES)  # only the first is always there

HEAD = "head.weight"

Weights = Literal["f16", "q8_0", "q4_0", "mixed"]  # a whole bundle's
Token = Annotated[int, Meta(ge=0)]


class TextSettings(Record, frozen=True, kw_only=True):
    end_tokens: tuple[Token, ...]
    start_token: Token = 0  # what the decoder starts from, if there is an encoder
    special_tokens: dict[str, str]  # for the chat template
    task_prefixes: tuple[str, ...] = ()


class Selector(Record, frozen=True, kw_only=True):
    """How one FFN segment picks its neurons."""

    kind: Literal["dense", "gate-first", "predicted"]
    width: Size | None = None  # of the predictor
    # What a predictor reads: the FFN's input after its norm, or before it as PowerInfer's do.
    input: Literal["normalized", "residual"] = "normalized"

    def __post_init__(self) -> None:
        if (self.kind == "predicted") != (self.width is not None):
            raise ValueError("a selector has a width if and only if it is predicted")

    def shapes(self, model: Architecture) -> Shapes:
        """What the segment stores beside its weights."""
        neurons = (model.neurons,)
        shapes: Shapes = {f"{SEGMENT}.{name}": neurons for name in ("selected", "kept")}
        if model.experts:
            shapes[EXPERT] = neurons
        if self.kind != "dense":
            shapes[f"{SEGMENT}.gate_thresholds"] = neurons
        if self.width:
            shapes |= {
                f"{SEGMENT}.predictor.features.weight": (self.width, model.hidden),
                f"{SEGMENT}.predictor.features.bias": (self.width,),
                f"{SEGMENT}.predictor.scores.weight": (model.neurons, self.width),
                f"{SEGMENT}.predictor.scores.bias": neurons,
            }
        return shapes


class FloatComparison(Record, frozen=True, kw_only=True):
    """The bundle's sparse path against the float checkpoint, on held-out calibration text."""

    kl: float
    top1_agreement: float
    tokens: int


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
    architecture: Architecture
    text: TextSettings
    sampling: dict[str, int | float] = {}  # noqa: RUF012  # the model's own, as `Sampling` names them
    selectors: list[Selector]  # for each decoder layer
    recalls: list[float] | None = None  # theirs, if they were fitted here
    files: dict[str, File]
    against_float: FloatComparison | None = None

    def __post_init__(self) -> None:
        model = self.architecture
        if len(self.selectors) != model.layers:
            raise ValueError(f"{len(self.selectors)} selectors for {model.layers} layers")
        if self.recalls is not None and len(self.recalls) != model.layers:
            raise ValueError(f"{len(self.recalls)} recalls for {model.layers} layers")
        if any((selector.width or 0) > model.neurons for selector in self.selectors):
            raise ValueError("a predictor is wider than its FFN")
        if self.text.start_token >= model.vocabulary:
            raise ValueError("the start token is outside the vocabulary")
        if set(self.files) - {CHAT_TEMPLATE, PIECES} != {TOKENIZER, *map(part_file, model.parts)}:
            raise ValueError("its list of files does not match its architecture")

    @property
    def narrowed(self) -> frozenset[str]:
        return frozenset(
            f"{part}/{name}"
            for part in self.architecture.parts
            for name, format in self.files[part_file(part)].formats.items()
            if format != matrix_format(part, name, self.weights)
        )

    def shapes(self, part: str) -> Shapes:
        model = self.architecture
        if part not in model.decoder_parts:
            return model.shapes(part)
        selector = self.selectors[model.decoder_parts.index(part)]
        return model.shapes(part) | selector.shapes(model)


def part_file(part: str) -> str:
    return f"{part}.safetensors"


def default_weights(model: Architecture, may_mix: bool = True) -> Weights:
    """Small models lose too much at four bits. Without a ReLU, fewer bits beat fewer neurons."""
    if model.parameters < 1e9:
        return "q8_0"
    return "mixed" if may_mix and not model.exact_zeros else "q4_0"


def matrix_format(part: str, name: str, weights: Weights, narrowed: Container[str] = ()) -> Format:
    """The format of one matrix. `mixed` is `q4_0` with some matrices, "part/name", narrowed."""
    if weights == "mixed":
        if f"{part}/{name}" in narrowed:
            return "q4_0" if part == SHARED else "q3"
        weights = "q4_0"
    if ".predictor." in name and weights == "f16":
        return "q8_0"
    if part == SHARED and weights == "q4_0":
        return "q8_0"
    return weights


def as_stored(model: Architecture, narrowed: Container[str]) -> Architecture:
    """A narrowed head is a copy: the embedding costs no time, so it keeps its bits."""
    return replace(model, tied_head=False) if f"{SHARED}/{HEAD}" in narrowed else model
