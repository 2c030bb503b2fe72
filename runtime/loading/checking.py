"""The check on a GPU's first use: which of its paths give the CPU's results."""

import hashlib
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from ..backends.gpu import driver, source
from ..backends.gpu.driver import Card
from ..backends.gpu.paths import ALL_FAST, FAST_PATHS
from ..backends.gpu.rates import copy_bandwidth
from ..system.errors import HotcoldError
from ..system.files import Record, cache_root, read_json, write_json
from ..system.progress import notify
from . import trials
from .trials import OPENED, PLAIN, Trial

PATHS_VARIABLE = "HOTCOLD_GPU_PATHS"
_PROGRAM = (sys.executable, "-P", "-m", trials.__name__)
_PATIENCE_SECONDS = 300  # the CPU's kernels may have to be compiled first
_DOCTOR = "`hotcold doctor` checks again, and prints what a bug report needs."


class Verdict(Record, frozen=True, kw_only=True):
    version: Literal[1] = 1
    trials: list[Trial]  # the plain path's first
    copy_bytes_per_second: float = 0  # measured if the card does not tell its bandwidth

    @property
    def usable(self) -> bool:
        return self.trials[0].status == "passed"

    @property
    def fast(self) -> frozenset[str]:
        return ALL_FAST & {trial.path for trial in self.trials if trial.status == "passed"}

    def warning(self, card: Card) -> str:
        """Empty if all is well."""
        bad = [trial for trial in self.trials if trial.status in ("failed", "postponed")]
        if not bad:
            return ""
        if not self.usable and bad[0].status == "postponed":
            return f"{card.name} has too little memory free. Close other programs that use the GPU."
        if not self.usable:
            return f"{card.name} failed its check against the CPU ({bad[0].reason}). {_DOCTOR}"
        listed = "; ".join(f"{trial.path}: {trial.reason}" for trial in bad)
        return (
            f"On {card.name} the plain path stands in for fast ones that did not pass their check "
            f"against the CPU ({listed}). {_DOCTOR}"
        )


def allowed_paths() -> frozenset[str]:
    """The fast paths that the user allows, by default all."""
    names = frozenset(os.environ.get(PATHS_VARIABLE, "").replace(",", " ").split())
    if unknown := sorted(names - ALL_FAST - {PLAIN}):
        raise HotcoldError(
            f"{PATHS_VARIABLE} names {unknown[0]!r}, which is not a path. Give {PLAIN}, or some "
            f"of {','.join(FAST_PATHS)}."
        )
    return names - {PLAIN} if names else ALL_FAST


def check(gpu: int, card: Card, afresh: bool = False) -> Verdict:
    """Remembered until the card, its driver, a library or the GPU's code changes."""
    path = _verdict_path(gpu, card)
    if not afresh:
        with suppress(HotcoldError, OSError):
            if (remembered := read_json(path, Verdict, 1, "")).trials:
                return remembered
    notify(f"Checking {card.name} against the CPU. The result is kept for next time.")
    verdict = Verdict(trials=_try_every_path(gpu))
    if verdict.usable and not card.peak_bytes_per_second:
        rate = copy_bandwidth(gpu, card.free_bytes // 4)
        verdict = msgspec.structs.replace(verdict, copy_bytes_per_second=rate)
    driver.release_memory(gpu)
    if all(trial.status != "postponed" for trial in verdict.trials):
        with suppress(OSError):
            write_json(path, verdict)
    return verdict


def code_digest() -> str:
    """Of the kernels, what launches them, and the trials."""
    files = [*Path(source.__file__).parent.glob("*.py"), *Path(__file__).parent.glob("trial*.py")]
    texts = [source.source().encode(), *(path.read_bytes() for path in sorted(files))]
    return hashlib.sha256(b"\0".join(texts)).hexdigest()[:16]


def _verdict_path(gpu: int, card: Card) -> Path:
    key = (gpu, card.name, card.architecture, card.total_bytes, driver.versions(), code_digest())
    name = hashlib.sha256(msgspec.json.encode(key)).hexdigest()[:32]
    return cache_root() / "gpu-checks" / f"{name}.json"


def _try_every_path(gpu: int) -> list[Trial]:
    done: list[Trial] = []
    while waiting := (PLAIN, *FAST_PATHS)[len(done) :]:
        kept = Verdict(trials=done).fast
        # A card may refuse a second process, or have no memory for one.
        done += _try_apart(gpu, kept, waiting) or trials.try_paths(gpu, kept, waiting)
        if done[0].status != "passed":
            break
    return done


def _try_apart(gpu: int, kept: frozenset[str], paths: tuple[str, ...]) -> list[Trial] | None:
    """`try_paths` in a process of its own. None if that cannot open the card."""
    command = [*_PROGRAM, str(gpu), " ".join(kept), *paths]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    try:
        ended = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PATIENCE_SECONDS,
            env=environment,
        )
        printed, ending = ended.stdout, f"its process ended with status {ended.returncode}"
    except subprocess.TimeoutExpired as late:
        printed, ending = late.stdout or b"", f"it had not ended after {_PATIENCE_SECONDS} seconds"
    except OSError:
        return None
    lines = printed.splitlines()
    if OPENED.encode() not in lines:
        return None
    done = [msgspec.json.decode(line, type=Trial) for line in lines if line.startswith(b'{"path"')]
    if len(done) < len(paths) and all(trial.status in ("passed", "skipped") for trial in done):
        done.append(Trial(path=paths[len(done)], status="failed", reason=ending))
    return done
