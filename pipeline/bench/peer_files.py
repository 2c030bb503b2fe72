"""The file that each peer runs: the bundle's weights, a format of llama.cpp's, or the user's."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...runtime.bundle.reader import Bundle
from ...runtime.model.spec import ModelSpec
from ...runtime.system.errors import HotcoldError
from ...runtime.system.progress import notify
from ..evaluation.against_dense import scoring_context
from .engine import Job
from .gguf_architectures import changes_activation, check_writable
from .gguf_contents import read_contents
from .gguf_files import write_gguf
from .lineup import LIBRARY, PROGRAM, Peer
from .marks import file_marks
from .quality import Exam
from .workload import Workload

if TYPE_CHECKING:
    from ..sources.checkpoint import Checkpoint


@dataclass(frozen=True)
class PeerFile:
    path: Path
    format: str | None = None  # or the name of a --gguf file; None for the bundle's own weights
    importance: tuple[str, int] | None = None  # its matrix's text, and how many tokens of it
    flaw: str = ""  # what llama.cpp computes otherwise, so that only its timings count

    def facts(self, folder: Path, job: Job, exams: list[Exam]) -> dict[str, Any]:
        """Those that are the same whichever engine runs it."""
        label, marks = self.format or "The bundle's GGUF copy", []
        if exams and not self.flaw:
            marks = file_marks(folder, replace(job, peer_file=self.path), exams, label)
        elif exams:
            notify(f"{label} is not scored, since llama.cpp {self.flaw}.")
        text = self.importance and {"text": self.importance[0], "tokens": self.importance[1]}
        made = {"file": str(self.path), "format": self.format, "importance_matrix": text}
        return made | {"quality": marks}


@dataclass(frozen=True)
class PeerFiles:
    folder: Path
    bundle: Bundle
    reference: "Checkpoint | None"

    def check(self, peers: list[Peer], workload: Workload) -> None:
        """Before anything slow is done."""
        spec = self.bundle.spec
        context = max(workload.context, scoring_context(self.bundle) if self.reference else 0)
        for peer in (peer for peer in peers if peer.runs_gguf):
            if peer.kind == PROGRAM:
                _check_for_program(spec, peer.gguf or self.folder)
            if not peer.gguf:
                source = self.reference.spec if peer.format and self.reference else spec
                check_writable(source, context, in_own_format=bool(peer.format))
            elif self.reference and read_contents(peer.gguf).vocabulary != spec.vocabulary:
                raise HotcoldError(
                    f"{peer.gguf} does not predict the same tokens as this bundle, so it cannot "
                    "be scored. Give a file of the same model, or leave out --reference."
                )

    def make(self, peers: list[Peer], exams: list[Exam]) -> dict[str, PeerFile]:
        """By the name of each peer that has one."""
        formats = self._formats([peer.format for peer in peers if peer.format], exams)
        return {
            peer.name: self._given(peer.gguf)
            if peer.gguf
            else formats.get(peer.format) or self._own_weights(peer)
            for peer in peers
            if peer.kind != "transformers"
        }

    def _given(self, path: Path) -> PeerFile:
        unscaled = self.bundle.spec.has_encoder and self.bundle.spec.logit_scale != 1
        return PeerFile(path, path.stem, flaw="does not scale this T5's logits" if unscaled else "")

    def _formats(self, names: list[str], exams: list[Exam]) -> dict[str, PeerFile]:
        if not (names and self.reference):
            return {}
        from .importance_text import importance_text
        from .llama_cpp_formats import UNWEIGHTED, Formats  # these import torch

        text = importance_text(self.bundle, [sample for exam in exams for sample in exam.samples])
        formats, made = Formats(self.folder, self.reference, text), (text.name, text.tokens)
        flaw = _flaw(self.reference.spec)
        return {
            name: PeerFile(formats.file(name), name, None if name in UNWEIGHTED else made, flaw)
            for name in names
        }

    def _own_weights(self, peer: Peer) -> PeerFile:
        bundle, reader = self.bundle, LIBRARY if peer.runs_gguf else peer.kind
        path = self.folder / f"{bundle.manifest.fingerprint}.{reader}.gguf"
        if not path.is_file():
            write_gguf(bundle.spec, bundle.parts, path, powerinfer=not peer.runs_gguf)
        return PeerFile(path, flaw=_flaw(bundle.spec))


def _flaw(spec: ModelSpec) -> str:
    return "runs it with another activation" if changes_activation(spec) else ""


def _check_for_program(spec: ModelSpec, path: Path) -> None:
    if spec.has_encoder:
        raise HotcoldError(
            "llama-bench never runs an encoder. Leave it out, and give the model with --gguf."
        )
    if "," in str(path):
        raise HotcoldError(
            f"llama-bench would split {path} at its comma. Rename it, or link to it."
        )
