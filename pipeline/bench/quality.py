"""Each engine's KL divergence from the float checkpoint, on the same windows of text."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ...data.sources import Source
from ...data.traces import Sample
from ...runtime.bundle.reader import Bundle
from ...runtime.engine import load_model
from ...runtime.system.files import atomic
from ...runtime.system.progress import progress
from ..evaluation.against_dense import scoring_context, scoring_samples
from ..evaluation.scoring import Comparison, text_fingerprint
from ..storage.free_space import check_disk
from ..storage.staging import fingerprint

if TYPE_CHECKING:
    from ..sources.checkpoint import Checkpoint

Logits = Iterable[tuple[int, int, np.ndarray]]  # (sample, scored position, logits), in any order


@dataclass(frozen=True)
class Exam:
    """One source's samples, and a file of the reference's logits for their scored positions."""

    source: str
    samples: list[Sample]
    path: Path

    @property
    def label(self) -> dict[str, str]:
        return {"data": self.source, "text_fingerprint": text_fingerprint(self.samples)}

    @property
    def positions(self) -> int:
        return sum(sample.scored for sample in self.samples)

    def store(self, logits: Logits, vocabulary: int, title: str) -> None:
        """The reference's, which the others are then marked against."""
        shape, starts = (self.positions, vocabulary), self._starts()
        with atomic(self.path) as partial, progress(title, self.positions) as advance:
            check_disk({partial: 2 * self.positions * vocabulary})
            with partial.open("wb") as file:  # not mapped, since a full disk would then kill us
                header = {"descr": "<f2", "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(file, header)
                opening = file.tell()
                for sample, row, found in logits:
                    file.seek(opening + 2 * vocabulary * (starts[sample] + row))
                    # From the top, where float16 is finest.
                    file.write((found - found.max()).clip(-1000).astype("<f2").tobytes())
                    advance(1)

    def mark(self, logits: Logits, advance: Callable[[int], None] = lambda _: None) -> Comparison:
        wanted, comparison, starts = np.load(self.path, "r"), Comparison(), self._starts()
        for sample, row, found in logits:
            target = self.samples[sample].targets[row]
            comparison.add(wanted[starts[sample] + row].astype(np.float32), found, target, sample)
            advance(1)
        return comparison

    def _starts(self) -> list[int]:
        return list(accumulate((sample.scored for sample in self.samples), initial=0))


def set_exams(
    folder: Path, bundle: Bundle, checkpoint: "Checkpoint", sources: Sequence[Source], tokens: int
) -> list[Exam]:
    model = load_model(bundle, scoring_context(bundle))
    return [
        float_exam(folder, checkpoint, each.name, scoring_samples(bundle, model, [each], tokens))
        for each in sources
    ]


def float_exam(folder: Path, checkpoint: "Checkpoint", source: str, samples: list[Sample]) -> Exam:
    """The float model runs only if `folder` does not have its logits yet."""
    from ..evaluation.against_float import float_logits  # imports torch

    exam = Exam(source, samples, folder / f"{fingerprint(checkpoint.identity, samples)}.logits.npy")
    if not exam.path.is_file():
        logits = (
            (sample, row, found)
            for sample, rows in enumerate(float_logits(checkpoint, samples))
            for row, found in enumerate(rows)
        )
        exam.store(logits, checkpoint.spec.vocabulary, "Running the float model")
    return exam
