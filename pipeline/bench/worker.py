"""Each engine lives in a process of its own, so that its memory and its threads are its own."""

import multiprocessing
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import psutil

from ...runtime.system.errors import HotcoldError
from ..evaluation.scoring import Comparison
from .engine import BenchEngine, Hotcold, Job
from .quality import Exam

OWN_ENGINES = ("hotcold", "hotcold-dense")
RANDOM = "hotcold-random"  # joins them when some neurons are on the disk
ENGINES = {
    "hotcold": "engine.Hotcold",
    "hotcold-dense": "engine.HotcoldDense",
    "hotcold-random": "engine.HotcoldRandom",
    "llama.cpp": "llama_cpp_peer.LlamaCpp",
    "llama-bench": "llama_bench_peer.LlamaBench",
    "transformers": "transformers_peer.Transformers",
    "powerinfer": "powerinfer_peer.PowerInfer",
}

_engine: BenchEngine  # in the worker's process


def _answer_calls(parent: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C is the parent's to deal with
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        while True:
            function, arguments = parent.recv()
            try:
                answer = function(*arguments)
            except Exception as error:
                error.add_note(traceback.format_exc())  # which pickling would lose
                answer = error
            parent.send(answer)


@contextmanager
def _ctrl_c_held_back() -> Iterator[None]:
    """A new process inherits this, and so prints no traceback while it is importing."""
    if sys.platform == "win32":
        yield
    else:
        resource_tracker.ensure_running()  # whose start would let it through again
        usual = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, usual)


def _start(name: str, job: Job) -> tuple[int, ...] | None:
    global _engine
    module, kind = ENGINES[job.kind or name].split(".")
    _engine = getattr(import_module(f".{module}", __package__), kind)(job)
    return getattr(_engine, "vram_bytes", None)


def _end_with_parent() -> None:
    """Or a killed benchmark would leave its models loaded."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run() -> Any:
    return _checked(_engine.run())


def _score(exam: Exam) -> Comparison | None:
    score = getattr(_engine, "score", None)  # the others' weights are not the model's
    return _checked(exam.mark(score(exam.samples))) if score else None


def _checked(result: Any) -> Any:
    if bundle := getattr(_engine, "bundle", None):
        bundle.check_unchanged()
    return result


def _notice() -> str:
    assert isinstance(_engine, Hotcold)
    return _engine.loaded.notice


def _facts() -> dict[str, Any]:
    peak = _peak_bytes()
    return _engine.facts() | {"peak_memory_bytes": peak}


def _peak_bytes() -> int:
    """The most that was resident, mapped weights included, here or in a program run from here."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    own, children = (
        resource.getrusage(whose).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        for whose in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    status = Path("/proc/self/status")  # on Linux, ru_maxrss starts at the parent's size
    if status.exists() and (found := re.search(r"VmHWM:\s*(\d+)", status.read_text())):
        own = 1024 * int(found[1])
    return max(own, children)


class Worker:
    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> "Worker":
        spawning = multiprocessing.get_context("spawn")
        self._pipe, far_end = spawning.Pipe()
        self._process = spawning.Process(target=_answer_calls, args=[far_end])
        with far_end, _ctrl_c_held_back():
            self._process.start()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error:  # it may be minutes from the end of a call
            self._process.terminate()
        self._pipe.close()
        self._process.join()

    def start(self, job: Job) -> tuple[int, ...] | None:
        """Returns the VRAM budgets that it has taken, if any."""
        return self._call(_start, self.name, job)

    def run(self) -> Any:
        return self._call(_run)

    def score(self, exam: Exam) -> Comparison | None:
        return self._call(_score, exam)

    def notice(self) -> str:
        """Where one of our own engines runs, and why."""
        return self._call(_notice)

    def facts(self) -> dict[str, Any]:
        return self._call(_facts)

    def _call(self, function: Any, *arguments: Any) -> Any:
        try:
            self._pipe.send((function, arguments))
            answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise HotcoldError(
                f"The {self.name} engine died, probably out of memory. "
                "Run fewer at once, or a smaller model."
            ) from None
        if isinstance(answer, Exception):
            raise answer
        return answer
