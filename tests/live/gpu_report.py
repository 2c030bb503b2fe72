"""`make test-gpu`: runs the tests, the stages, a conversion, the demo and the benchmark on a GPU.

Usage: python tests/live/gpu_report.py FOLDER [options for pytest]. It writes FOLDER/report.md.
"""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from hotcold.pipeline.bench.synthetic import shape_spec
from hotcold.runtime import HotcoldError
from hotcold.runtime.backends.gpu import driver
from hotcold.runtime.placement.gpu_memory import scratch_bytes
from hotcold.runtime.placement.layout import stored_bytes
from hotcold.solver.hardware import DEFAULT_PROFILE, PROFILES

HOTCOLD = (sys.executable, "-m", "hotcold.cli")
MODEL = "google-t5/t5-small"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Report:
    def __init__(self, path):
        self.path, self.failed = path, False
        path.write_text("# hotcold on a GPU\n", "utf-8")

    def add(self, text):
        print(text, flush=True)
        with self.path.open("a", encoding="utf-8") as file:
            file.write(f"\n{text}\n")

    def run(self, title, *command):
        """Returns its output, or None if it failed."""
        print(f"{title}...", flush=True)
        environment = os.environ | {"HOTCOLD_TEST_GPU": "1"}
        result = subprocess.run(
            list(map(str, command)), capture_output=True, encoding="utf-8", env=environment
        )
        self.failed |= result.returncode != 0
        outcome, errors = ("FAILED", result.stderr) if result.returncode else ("ok", "")
        self.add(f"## {title}: {outcome}\n\n```\n{result.stdout[-8000:]}{errors[-3000:]}\n```")
        return None if result.returncode else result.stdout

    def target(self, name, measured, wanted):
        verdict = "met" if measured >= wanted else "NOT met"
        self.add(f"**{name}: {measured:.2f}, against a target of {wanted}: {verdict}.**")


def peak_bandwidth():
    attributes = driver.load().cupy.cuda.Device(0).attributes
    return 2 * attributes["MemoryClockRate"] * 1000 * attributes["GlobalMemoryBusWidth"] / 8


def bench_ratio(report, title, other, *options):
    command = (*HOTCOLD, "bench", "--synthetic", "7b", "--device", "cuda", "--json", *options)
    if output := report.run(title, *command):
        speeds = {r["engine"]: r["decode_tokens_per_second"] for r in json.loads(output)["results"]}
        return speeds["hotcold"] / speeds[other]
    return 0


def main(folder, pytest_options):
    cards = driver.find_cards()
    folder.mkdir(parents=True, exist_ok=True)
    report = Report(folder / "report.md")
    report.add(f"{', '.join(card.name for card in cards)}; CuPy {driver.load().cupy.__version__}")
    report.run("Tests", sys.executable, "-m", "pytest", "-q", *pytest_options)

    for earlier in ("t5", "t5.work", "demo", "demo.work", "relu"):
        shutil.rmtree(folder / earlier, ignore_errors=True)
    report.run("Stages", *HOTCOLD, "prepare", MODEL, "-o", folder / "t5", "--device", "cuda")
    report.run("Demo", *HOTCOLD, "demo", MODEL, "-o", folder / "demo")

    convert = (*HOTCOLD, "finetune", CHAT_MODEL, "-o", folder / "relu", "--device", "cuda")
    if output := report.run("Conversion to ReLU", *convert, "--minutes", 5, "--batch", 4, "--json"):
        record = json.loads(output)
        (score,) = record["held_out"]
        report.add(f"It ran in {record['precision']}.")
        report.target("The converted model's share of zeros", score["sparsity"], 0.7)
        ratio = score["original_perplexity"] / score["perplexity"]
        report.target("The original's perplexity over its own", ratio, round(1 / 1.5, 2))

    profile = folder / "hardware.json"
    if measured := report.run("Hardware", *HOTCOLD, "hardware", "-o", profile):
        share = json.loads(measured)["gpu_bytes_per_second"] / peak_bandwidth()
        report.target("The decode kernels' share of peak bandwidth", share, 0.8)

    shape = shape_spec("7b", None)
    size = sum(stored_bytes(part, shape.tensors(part), "q4_0") for part in shape.parts)
    overhead = PROFILES[DEFAULT_PROFILE].reserve_bytes + scratch_bytes(shape, 256)
    options = ("--hardware", profile, "--vram-budget")
    part = f"{overhead + int(0.4 * size)}B"
    ratio = bench_ratio(report, "40% of the 7B shape in VRAM", "hotcold-dense", *options, part)
    report.target("Speed over a dense split by layers", ratio, 4)
    if find_spec("llama_cpp"):
        peer = ("6GiB", "--peer", "llama.cpp")
        ratio = bench_ratio(report, "All of the 7B shape in VRAM", "llama.cpp", *options, *peer)
        report.target("Speed over llama.cpp", ratio, 1.5)
    else:
        report.add("Not compared with llama.cpp: that needs the bench extra, built with CUDA.")
    print(f"The report is {report.path}")
    return report.failed


if __name__ == "__main__":
    try:
        sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
    except HotcoldError as error:
        sys.exit(f"hotcold: {error}")
