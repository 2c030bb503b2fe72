"""Running a build of llama-bench: llama.cpp's, or a fork's such as ik_llama.cpp's."""

import json
import os
import re
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from ...runtime.system.errors import HotcoldError

_HELP_SECONDS = 60
_SLOW_BUILD = re.compile(r"warning: (debug build|asserts enabled|sanitizer enabled)")


class Result(msgspec.Struct):
    """Of one test. Builds differ in what else they print."""

    avg_ts: float  # tokens a second
    n_gen: int = 0
    build_commit: str = "unknown"
    gpu_info: str = ""


class Program:
    def __init__(self, path: Path, gpu: bool = False) -> None:
        self.path = path
        # Even with no layers on it, a GPU would take over a prompt's products.
        self.environment = None if gpu else os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        shown = self._run(["--help"], _HELP_SECONDS)
        self.flags = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", shown.stdout + shown.stderr))
        if slow := _SLOW_BUILD.search(shown.stderr):
            raise HotcoldError(
                f"{path} says '{slow[0]}', so it is no fair peer. "
                "Build it with -DCMAKE_BUILD_TYPE=Release."
            )

    def measure(self, arguments: Sequence[object], decoding: bool) -> Result:
        """One repetition of the one test that `arguments` ask for."""
        done = self._run([*arguments, "-r", 1, "-o", "json"])
        if done.returncode:
            raise HotcoldError(
                f"{self.path} failed with status {done.returncode} ({_complaint(done.stderr)}). "
                f"To see more, add -v to: {subprocess.list2cmdline(done.args)}"
            )
        for result in _results(done.stdout):
            if bool(result.n_gen) == decoding and result.avg_ts > 0:
                return result
        raise HotcoldError(
            f"{self.path} printed no timings as JSON ({_complaint(done.stderr + done.stdout)}). "
            "Point to a llama-bench program."
        )

    def _run(
        self, arguments: Sequence[object], seconds: int | None = None
    ) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                [str(self.path), *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                env=self.environment,
                timeout=seconds,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise HotcoldError(
                f"{self.path} does not run ({error}). Point to a llama-bench program."
            ) from None


def _results(output: str) -> list[Result]:
    """Some builds log to the same stream, even between the list's bracket and its first item."""
    found = []
    for opening in re.finditer(r'\{\s*"', output):
        with suppress(ValueError, msgspec.ValidationError):
            fields, _ = json.JSONDecoder().raw_decode(output, opening.start())
            found.append(msgspec.convert(fields, Result))
    return found


def _complaint(log: str) -> str:
    lines = [line.strip() for line in log.splitlines() if line.strip()] or ["no output"]
    errors = (line for line in lines if re.search("error|assert", line, re.IGNORECASE))
    return next(errors, lines[-1])[:300]
