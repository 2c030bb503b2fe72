"""Each engine's KL divergence from the float checkpoint, on the same windows of text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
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
from ..storage.staging import fingerprint

if TYPE_CHECKING:
    from ..sources.checkpoint import Checkpoint


@dataclass(frozen=True)
class Exam:
    """One source's samples, and a file of the float model's logits for their scored positions."""

    source: str
    samples: list[Sample]
    path: Path

    @property
    def label(self) -> dict[str, str]:
        return {"data": self.source, "text_fingerprint": text_fingerprint(self.samples)}

    def mark(self, logits: Iterable[tuple[int, int, np.ndarray]]) -> Comparison:
        """Takes (sample, scored position, logits) in any order."""
        wanted, comparison = np.load(self.path, "r"), Comparison()
        starts = np.cumsum([0, *(sample.scored for sample in self.samples)])
        for sample, row, found in logits:
            target = self.samples[sample].targets[row]
            comparison.add(wanted[starts[sample] + row].astype(np.float32), found, target)
        return comparison


def set_exams(
    folder: Path, bundle: Bundle, checkpoint: "Checkpoint", sources: Sequence[Source], tokens: int
) -> list[Exam]:
    from ..evaluation.against_float import float_logits  # imports torch

    model, exams = load_model(bundle, scoring_context(bundle)), []
    for source in sources:
        samples = scoring_samples(bundle, model, [source], tokens)
        path = folder / f"{fingerprint(checkpoint.identity, samples)}.logits.npy"
        if not path.is_file():
            shape = sum(sample.scored for sample in samples), bundle.spec.vocabulary
            with atomic(path) as partial, progress("Running the float model", shape[0]) as advance:
                stored, filled = np.lib.format.open_memmap(partial, "w+", np.float16, shape), 0
                for logits in float_logits(checkpoint, samples):
                    # From the top, where float16 is finest.
                    lowered = logits - logits.max(1, keepdims=True)
                    stored[filled : (filled := filled + len(logits))] = lowered.clip(-1000)
                    advance(len(logits))
                del stored
        exams.append(Exam(source.name, samples, path))
    return exams
