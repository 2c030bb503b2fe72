"""Having engines and files sit the exams. A file's marks are kept for later runs."""

from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from ...runtime.system.errors import HotcoldError
from ...runtime.system.files import sha256, write_json
from ...runtime.system.progress import notify
from ..storage.staging import fingerprint
from .engine import Job
from .gguf_contents import read_contents
from .lineup import LIBRARY
from .quality import Exam
from .worker import Worker

_MEASURES = ("tokens", "kl", "top1_agreement", "perplexity", "reference_perplexity")

Mark = dict[str, Any]


def engine_marks(worker: Worker, exams: list[Exam]) -> list[Mark]:
    found = ((exam, _mark(worker, exam)) for exam in exams)
    return [exam.label | mark for exam, mark in found if mark]


def file_marks(folder: Path, job: Job, exams: list[Exam], label: str) -> list[Mark]:
    """Of `job.peer_file`, by llama.cpp's library, since llama-bench gives no logits."""
    assert job.peer_file
    if not find_spec("llama_cpp"):
        notify(f"{label} is not scored, since that needs the bench extra.")
        return []
    contents = [sha256(path) for path in read_contents(job.peer_file).paths]
    scorer = version("llama_cpp_python"), _MEASURES
    paths = [folder / f"{fingerprint(contents, e.path.name, scorer)}.mark.json" for e in exams]
    if due := [(exam, path) for exam, path in zip(exams, paths, strict=True) if not _kept(path)]:
        try:
            with Worker(label) as worker:
                worker.start(replace(job, kind=LIBRARY, workload=replace(job.workload, earlier=[])))
                for exam, path in due:
                    write_json(path, _mark(worker, exam))
        except HotcoldError as error:  # its timings still stand
            notify(f"{label} is not scored. {error}")
            return []
    return [exam.label | _kept(path) for exam, path in zip(exams, paths, strict=True)]


def _mark(worker: Worker, exam: Exam) -> Mark:
    notify(f"Scoring {worker.name} on {exam.source}.")
    marked = worker.score(exam)
    return {key: getattr(marked, key) for key in _MEASURES} if marked else {}


def _kept(path: Path) -> Mark:
    """Empty if it is missing or damaged."""
    try:
        mark = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
    except (OSError, msgspec.DecodeError):
        return {}
    return mark if mark.keys() == set(_MEASURES) else {}
