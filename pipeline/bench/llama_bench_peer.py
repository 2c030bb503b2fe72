"""Any build of llama-bench, at its best settings, timed by its own clock."""

from collections.abc import Callable
from math import inf
from typing import Any

from ...runtime.bundle.reader import Bundle
from ...runtime.system.errors import HotcoldError
from .engine import Job, Timing
from .gguf_contents import read_contents
from .llama_bench_program import Program, Result
from .machine_code import checked_instructions
from .offloading import layers_that_fit
from .peer_bytes import gguf_bytes

Switches = dict[str, int]

# With the value that is usually faster. None changes what is computed, but for rounding.
_SWITCHES = {
    "-fa": 1,  # flash attention
    "-rtr": 1,  # ik_llama.cpp: repack the weights as they load
    "--repack": 1,  # the same in llama.cpp
    "-mqkv": 0,  # ik_llama.cpp: one product for queries, keys and values
    "-rcache": 0,  # and RoPE's angles once for all layers
}
_EXPERT_SWITCHES = {"-fmoe": 1, "-muge": 0}  # fuse an expert's gate and up; merge their matrices


def best_switches(usual: Switches, speed: Callable[[Switches], float]) -> Switches:
    """Flips one at a time, since all combinations would take longer than the race."""
    failures = []

    def tried(switches: Switches) -> float:
        try:
            return speed(switches)
        except HotcoldError as error:  # a build may not take some switch with some model
            failures.append(error)
            return 0

    best, fastest = usual, tried(usual)
    for flag in usual:
        other = best | {flag: 1 - best[flag]}
        if (found := tried(other)) > fastest:
            fastest = max(fastest, tried(best))  # that run may have been cold, or disturbed
        if found > fastest:
            best, fastest = other, found
    if not fastest:
        raise failures[0]
    return best


class LlamaBench:
    def __init__(self, job: Job) -> None:
        assert job.binary and job.peer_file
        self.job, self.file = job, read_contents(job.peer_file)
        self.program = Program(job.binary, gpu=bool(job.vram_bytes))
        layers = layers_that_fit(job, self.file)
        self.common = ["-m", job.peer_file, "-t", job.threads, "-ngl", layers]
        self.best: tuple[Switches, Switches] | None = None  # for prefill, and for decode
        self.last: Result

    def run(self) -> dict[str, Timing]:
        """The first round, which is the warm-up, finds the settings for the others."""
        if self.best is None:
            known = _SWITCHES | (_EXPERT_SWITCHES if self.file.routed_share < 1 else {})
            usual = {flag: value for flag, value in known.items() if flag in self.program.flags}
            self.best = best_switches(usual, self._prefill), best_switches(usual, self._decode)
            self._check_gpu()
            return {}
        prefill = self.job.workload.prefilled / self._prefill(self.best[0])
        token, names = 1 / self._decode(self.best[1]), list(map(_name, self.best))
        if names[0] == names[1]:
            return {names[0]: Timing(prefill, token)}
        return {names[0]: Timing(prefill, inf), names[1]: Timing(inf, token)}

    def _prefill(self, switches: Switches) -> float:
        depth, prompt = len(self.job.workload.earlier), len(self.job.workload.prompt)
        if "-d" in self.program.flags:
            return self._speed(switches, False, "-p", prompt, "-n", 0, "-d", depth)
        return self._speed(switches, False, "-p", prompt, "-n", 0)

    def _decode(self, switches: Switches) -> float:
        work = self.job.workload
        depth, count = len(work.earlier) + len(work.prompt), len(work.decoded)
        if "-d" in self.program.flags:
            return self._speed(switches, True, "-p", 0, "-n", count, "-d", depth)
        if "-gp" in self.program.flags:
            return self._speed(switches, True, "-p", 0, "-n", 0, "-gp", f"{depth},{count}")
        return self._speed(switches, True, "-p", 0, "-n", count)

    def _speed(self, switches: Switches, decoding: bool, *test: object) -> float:
        flags = (word for pair in switches.items() for word in pair)
        self.last = self.program.measure([*self.common, *flags, *test], decoding)
        return self.last.avg_ts

    def _check_gpu(self) -> None:
        if self.job.vram_bytes and not self.last.gpu_info:
            raise HotcoldError(
                f"{self.program.path} found no GPU, so it is no fair peer on one. Give --device "
                "cpu, or build it again with -DGGML_CUDA=ON."
            )

    def facts(self) -> dict[str, Any]:
        flags, work = self.program.flags, self.job.workload
        features = checked_instructions(self.program.path)
        notices = {
            "its vector instructions could not be checked": features is None,
            "it prefills into an empty context": bool(work.earlier) and "-d" not in flags,
            "it decodes from an empty context": not flags & {"-d", "-gp"},
        }
        return {
            "version": f"llama-bench, commit {self.last.build_commit}",
            "features": features or [],
            "notice": "; ".join(notice for notice, holds in notices.items() if holds),
            "settings_in_memory": 1,
            "weight_bytes": sum(self.file.sizes.values()),
            "bytes_per_token": gguf_bytes(self.file, Bundle(self.job.bundle).spec, work),
        }


def _name(switches: Switches) -> str:
    return " ".join(f"{flag} {value}" for flag, value in switches.items()) or "its defaults"
