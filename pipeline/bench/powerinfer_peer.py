"""PowerInfer's `main` program, run on the CPU and timed by its own clock."""

import random
import re
import string
import subprocess
from typing import Any

from ...runtime.bundle.reader import Bundle
from ...runtime.system.errors import HotcoldError
from .engine import Job, Timing
from .gguf_contents import read_contents
from .peer_bytes import powerinfer_bytes

_TIMES = re.compile(r"(prompt eval|eval) time = *([\d.]+) ms / *(\d+)")


class PowerInfer:
    def __init__(self, job: Job) -> None:
        if job.vram_bytes:
            raise HotcoldError("PowerInfer is compared on the CPU only. Give --device cpu.")
        self.job, self.features = job, list[str]()

    def run(self) -> dict[str, Timing]:
        job, work = self.job, self.job.workload
        # It takes only text. A letter becomes one byte token, and it adds a first token itself.
        count = len(work.earlier) + len(work.prompt)
        prompt = "".join(random.Random(0).choices(string.ascii_letters, k=count - 1))
        # It cannot be fed tokens either, but so high a temperature makes its choices random.
        options = (
            f"-n {len(work.decoded) + 1} -c {work.context + 8} -t {job.threads} -s 1 --ignore-eos "
            "--temp 1000 --top-k 1000 --top-p 1 --min-p 0 --repeat-penalty 1 --vram-budget 0"
        )
        command = [str(job.binary), "-m", str(job.peer_file), "-p", prompt, *options.split()]
        log = subprocess.run(
            command, capture_output=True, cwd=job.bundle.parent, stdin=subprocess.DEVNULL
        ).stderr.decode(errors="replace")
        seconds = {name: float(ms) / 1000 / int(tokens) for name, ms, tokens in _TIMES.findall(log)}
        if len(seconds) != 2:
            last = log.strip().rpartition("\n")[2] or "no output"
            raise HotcoldError(
                f"{job.binary} printed no timings ({last}). Point to PowerInfer's `main` program."
            )
        self.features = re.findall(r"(\w+) = 1 \|", log)
        return {"main": Timing(seconds["prompt eval"] * len(work.prompt), seconds["eval"])}

    def facts(self) -> dict[str, Any]:
        job = self.job
        assert job.peer_file
        read = powerinfer_bytes(read_contents(job.peer_file), Bundle(job.bundle), job.workload)
        return {"features": self.features, "bytes_per_token": read}
