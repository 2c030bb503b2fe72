"""The steps that check results."""

import json
import os
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import msgspec
from hotcold.runtime.jit.target import choose_threads
from hotcold.runtime.loading.diagnosis import diagnose

from .step import Skipped

KERNEL_TESTS = "tests/runtime/backends/test_cuda_*.py"
STAGE_TESTS = "tests/pipeline/test_on_a_device.py"
BFLOAT16_TEST = "tests/pipeline/finetuning/test_finetune.py::test_bfloat16_on_a_gpu"
# Only such files are imported, since others need packages that a lent machine may lack.
_ASKS = re.compile(r"^def \w+\([^)]*\b(gpus|hybrid)\b", re.MULTILINE)
_MOST_WORKERS, _WORKER_BYTES = 8, 2**31


def check(step):
    found = msgspec.to_builtins(diagnose())
    step.note(doctor=found)
    for device in found["devices"]:
        step.require(not device["warning"], device["warning"])


def kernels(step):
    run_tests(step, *sorted(Path().glob(KERNEL_TESTS)))


def models(step):
    """Every other test that asks for a GPU."""
    files = set(Path("tests").rglob("test_*.py")) - set(Path().glob(KERNEL_TESTS))
    run_tests(step, *sorted(path for path in files if _ASKS.search(path.read_text("utf-8"))))


def stages(step):
    if step.rehearsal:  # on the pretended device
        return run_tests(step, STAGE_TESTS, every=True, as_on_a_card=False)
    if not _torch_uses_the_card():
        raise Skipped("This torch cannot use the card.")
    run_tests(step, STAGE_TESTS, BFLOAT16_TEST, every=True)


def _torch_uses_the_card():
    from hotcold.pipeline.float_model import choose_device

    return choose_device("auto").type != "cpu"


def run_tests(step, *tests, every=False, as_on_a_card=True):
    """Those of them that ask for a GPU, or `every` one."""
    failures = step.folder / ".failures"
    failures.write_text("")
    options = ["-q", "--tb=short", "-p", "on_card.plugin", f"--failures={failures}"]
    options += ["--gpu-tests-only"] * (not every) + ["--rehearse"] * (step.rehearsal and not every)
    workers = min(_MOST_WORKERS, choose_threads(None) // 2, step.card.free_bytes // _WORKER_BYTES)
    if workers > 1 and find_spec("xdist") and not step.rehearsal:
        options += ["-n", workers]
    environment = os.environ | {"OMP_NUM_THREADS": "2", "HOTCOLD_TEST_ALL": ""}
    environment["HOTCOLD_TEST_GPU"] = "1" * as_on_a_card
    with tempfile.TemporaryDirectory() as folder:
        options.append(f"--junitxml={(results := Path(folder) / 'results.xml')}")
        command = list(map(str, [sys.executable, "-m", "pytest", *options, *tests]))
        with subprocess.Popen(command, env=environment) as pytest:
            while _is_running(pytest):
                _record_failures(step, failures)
        suite = ElementTree.parse(results).find("testsuite") if results.exists() else {}
    failed = _record_failures(step, failures)
    failures.unlink()
    step.note(**{f"{kind}_count": int(suite.get(kind, 0)) for kind in ("tests", "skipped")})
    reason = f"{len(failed)} did not pass, first {failed[0]}" if failed else ""
    step.require(pytest.returncode == 0, reason or f"pytest ended with status {pytest.returncode}")


def _is_running(process):
    try:
        return process.wait(2) is None
    except subprocess.TimeoutExpired:
        return True


def _record_failures(step, failures):
    """Also any test that has begun and not ended, since it may have crashed or hung."""
    outcomes = dict(line.split(" ", 1)[::-1] for line in failures.read_text("utf-8").splitlines())
    failed = [t for kind in ("failed", "begun") for t, own in outcomes.items() if own == kind]
    step.record(failed_tests=failed[:20])
    return failed


def commands(step):
    import tiny

    def hotcold(*arguments):
        print("$ hotcold", *arguments)
        command = [sys.executable, "-m", "hotcold.cli", *map(str, arguments)]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        measured = hotcold("hardware", "-o", folder / "pc.json")
        step.require(measured["vram_bytes"], "`hardware` did not measure the card")
        step.note(hardware=None if step.rehearsal else measured)
        # Where nothing is quicker on the CPU, even a tiny model goes on the card.
        (eager := folder / "eager.json").write_text(json.dumps(measured | {"layer_seconds": 1}))
        on_card = ("--device", "cuda", "--hardware", eager, "--vram-budget", "2GiB", "--json")

        model, bundle = tiny.save_checkpoint("llama-relu", folder / "model"), folder / "bundle"
        hotcold("prepare", model, "-o", bundle, "--tokens", 600, "--weights", "f16", "--json")
        generate = ("generate", bundle, "-p", "The cat", "-n", 8, "--temp", 0)
        there = hotcold(*generate, *on_card)["token_ids"]
        here = hotcold(*generate, "--device", "cpu", "--json")["token_ids"]
        step.note(tokens_on_the_card=there, tokens_on_the_cpu=here)
        step.require(there[:2] == here[:2], "`generate` gives other tokens than on the CPU")

        lengths = ("--prompt-tokens", 8, "--tokens", 2, "--rounds", 1)
        (ours, *_) = hotcold("bench", bundle, *on_card, *lengths)["results"]
        step.require(ours["gpu"], "`bench` did not use the card")
