"""How long `hotcold run MODEL PROMPT` takes from start to exit: the first time, and after that.

It uses a store of its own. One untimed run downloads the checkpoint and compiles the kernels.
Usage: first_answer.py [MODEL] [options of `hotcold run`]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
QUESTION = "What is the capital of France?"
REPEATS = 5


def answer(arguments, home):
    """Its seconds on the clock and of the processor, and its text."""
    model, *options = arguments
    command = [sys.executable, "-m", "hotcold.cli", "run", model, QUESTION, "--temp", "0", *options]
    start, before = time.perf_counter(), os.times()
    done = subprocess.run(
        command, env=os.environ | {"HOTCOLD_HOME": home}, capture_output=True, text=True
    )
    seconds, after = time.perf_counter() - start, os.times()
    if done.returncode:
        sys.exit(done.stderr)
    return seconds, sum(after[2:4]) - sum(before[2:4]), done.stdout.strip()


def main():
    given = sys.argv[1:]
    arguments = given if given and not given[0].startswith("-") else [MODEL, *given]
    Path("out").mkdir(exist_ok=True)  # on a disk, which /tmp need not be
    with tempfile.TemporaryDirectory(dir="out") as home:
        answer(arguments, home)
    with tempfile.TemporaryDirectory(dir="out") as home:
        seconds, cpu, text = answer(arguments, home)
        print(f"First time: {seconds:.1f} s ({cpu:.1f} s of CPU): {text}", flush=True)
        clock, cpus, texts = zip(*(answer(arguments, home) for _ in range(REPEATS)), strict=True)
    assert set(texts) == {text}, texts
    print(
        f"After that: {statistics.median(clock):.1f} s ({min(clock):.1f}-{max(clock):.1f}; "
        f"{statistics.median(cpus):.1f} s of CPU), the median of {REPEATS}"
    )


if __name__ == "__main__":
    main()
