"""The text for the peers' importance matrix: what the bundle was calibrated on."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...data.traces import Sample, read_samples
from ...runtime.bundle.reader import Bundle
from ...runtime.system.errors import HotcoldError
from ...runtime.system.progress import notify
from ..calibration.overlap import unlike
from ..calibration.samples import encode_document, take, windows
from ..calibration.splits import draw_documents
from ..evaluation.against_dense import scoring_context
from ..stages.trace_text import recorded_text
from ..workdir import Work, work_beside

TOKENS = 4096
_BUILTIN = "the built-in text"


@dataclass(frozen=True)
class ImportanceText:
    name: str
    samples: list[Sample]

    @property
    def tokens(self) -> int:
        return sum(len(sample.inputs) for sample in self.samples)


def importance_text(bundle: Bundle, scored: list[Sample]) -> ImportanceText:
    """Without any window that is also in `scored`."""
    for text in _candidates(bundle):
        unseen = unlike(text.samples, scored)
        if samples := take(unseen, TOKENS, lambda sample: len(sample.inputs)):
            return ImportanceText(text.name, samples)
    raise HotcoldError(
        "The peers' importance matrix needs text that is not scored. Give other --data."
    )


def _candidates(bundle: Bundle) -> Iterator[ImportanceText]:
    if (folder := work_beside(bundle.folder)).is_dir():
        try:
            if (work := Work(folder)).origin.identity == bundle.manifest.identity:
                yield _traced(work)
        except HotcoldError as error:
            notify(f"The importance matrix cannot use the work folder: {error}")
    tokenizer, (documents,) = bundle.tokenizer, draw_documents([], TOKENS)
    encoded = (encode_document(tokenizer, document) for document in documents)
    yield ImportanceText(_BUILTIN, list(windows(tokenizer, encoded, scoring_context(bundle))))


def _traced(work: Work) -> ImportanceText:
    work.traced()
    name = f"the samples in {work.folder.name}"
    if recorded := recorded_text(work.trace_folder):
        name = ", ".join(source.name for source in recorded.sources) or _BUILTIN
    return ImportanceText(name, read_samples(work.trace_folder, "fit"))
