"""Scoring one group's bundles on the same samples, from one run of their reference."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...data.sources import Source
from ...data.traces import Sample
from ...runtime.backends.cpu.backend import CpuBackend
from ...runtime.bundle.reader import Bundle
from ...runtime.engine import load_model
from ...runtime.generate.runner import check_finite
from ...runtime.model.batch import Batch
from ...runtime.model.forward import Intercept, Model, Operation
from ...runtime.system.errors import HotcoldError
from ...runtime.system.progress import progress
from ..bench.quality import Exam, float_exam
from ..evaluation.against_dense import scoring_context, scoring_samples
from ..evaluation.scoring import Comparison, scored_together
from .entrants import Entrant
from .references import Group


@dataclass(frozen=True)
class Score:
    comparison: Comparison
    bytes_per_token: float


def cut_samples(group: Group, sources: list[Source], tokens: int, threads: int) -> list[Sample]:
    """One bundle cuts them for all, and with an encoder writes the outputs."""
    cutter = min(group.entrants, key=lambda each: (scoring_context(each.bundle), -each.fineness))
    bundle = cutter.bundle
    model = load_model(bundle, scoring_context(bundle), threads)
    samples = scoring_samples(bundle, model, sources, tokens)
    some = samples[0].source + samples[0].tokens
    for other in group.entrants:
        if other.bundle.manifest.identity != bundle.manifest.identity and (
            other.bundle.tokenizer.decode(some).split() != bundle.tokenizer.decode(some).split()
        ):
            raise HotcoldError(
                f"{cutter.name} and {other.name} have different tokenizers, so one model cannot "
                "score both. Leave out --reference, and each is scored from its own."
            )
    return samples


def score(group: Group, samples: list[Sample], folder: Path, threads: int) -> dict[Entrant, Score]:
    scores = {}
    with (
        _exam(group, samples, folder, threads) as exam,
        progress("Scoring the bundles", len(group.entrants) * exam.positions) as advance,
    ):
        for entrant in group.entrants:
            bundle, read = entrant.bundle, _BytesRead()
            backend = CpuBackend(bundle.spec, scoring_context(bundle), threads)
            model = Model(bundle.weights_for(bundle.placement.kv), backend)
            comparison = exam.mark(_logits(bundle, model, samples, intercept=read), advance)
            scores[entrant] = Score(comparison, read.total / read.tokens)
    return scores


@contextmanager
def _exam(group: Group, samples: list[Sample], folder: Path, threads: int) -> Iterator[Exam]:
    if group.checkpoint:
        yield float_exam(folder, group.checkpoint, "", samples)
        return
    bundle = group.finest.bundle
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
        exam = Exam("", samples, Path(scratch) / "logits.npy")
        model = load_model(bundle, scoring_context(bundle), threads)
        logits = _logits(bundle, model, samples, dense=True)
        exam.store(logits, bundle.spec.vocabulary, "Running a bundle dense")
        yield exam


def _logits(
    bundle: Bundle,
    model: Model,
    samples: list[Sample],
    dense: bool = False,
    intercept: Intercept | None = None,
) -> Iterator[tuple[int, int, np.ndarray]]:
    for sample, row, logits in scored_together(model, samples, dense, intercept):
        yield sample, row, check_finite(logits, bundle)


class _BytesRead:
    """As if each token were decoded alone. A batch's first stands for all, except in attention,
    where it has the shortest cache."""

    def __init__(self) -> None:
        self.total = self.tokens = 0

    def __call__(self, operation: Operation, batch: Batch) -> None:
        operation.run(batch)
        if batch.mode == "prefill":
            return
        if operation.kind == "attention":
            self.total += sum(map(operation.read, batch.split(1, 1)))
        else:
            self.total += len(batch) * operation.read(batch)
        self.tokens += len(batch) * (operation.kind == "head")
