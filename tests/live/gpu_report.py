"""`make test-gpu`: checks hotcold on a GPU, in steps that each end within ten minutes.

It needs no network, and hotcold need not be installed. docs/gpu-checks.md describes the steps.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = ("cli", "data", "pipeline", "predictors", "runtime", "solver")
# The most telling come first.
STEPS = {
    "check": "the first-use check of each path against the CPU",
    "kernels": "each kernel against its NumPy twin",
    "decode": "a token of the 7B shape, against the card's copy bandwidth",
    "prefill": "a prompt of 512 tokens, against its float16 matrix-product rate",
    "streams": "four streams against one",
    "split": "the sparse 7B with VRAM for half of it, against a dense split by layers",
    "memory": "what is allocated, against the plan",
    "models": "tiny models of every family, however they are placed",
    "stages": "trace, train, quantise and finetune in torch",
    "commands": "hardware, prepare, generate and bench, as a user types them",
}
# The rest of ten minutes is for finding the kernel at fault. The emulator may take its time.
STEP_SECONDS, SEARCH_SECONDS, REHEARSAL_SECONDS = 480, 100, 1800
EMULATE = "from emulator.whole_process import install\n\ninstall()\n"


def parse(arguments):
    parser = argparse.ArgumentParser(
        description=__doc__.partition("\n")[0],
        epilog="steps:\n" + "\n".join(f"  {name:<10}{what}" for name, what in STEPS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--step", action="append", choices=STEPS, metavar="NAME", help="run only it; may repeat")
    add("--rehearse", action="store_true", help="run at a tiny size, on the emulator")
    add("--output", type=Path, default=ROOT / "out/gpu", help="the folder for the report and logs")
    add("--wheels", type=Path, help="a folder of wheels that this Python lacks, used for this run")
    return parser.parse_args(arguments)


def code_digest():
    files = (path for name in PACKAGES for path in sorted((ROOT / name).rglob("*.*")))
    texts = (path.read_bytes() for path in files if path.suffix in (".py", ".cu"))
    return hashlib.sha256(b"\0".join(texts)).hexdigest()[:16]


class Report:
    """Steps that are run singly add to it, so long as the code has not changed."""

    def __init__(self, folder, rehearsal, adds):
        self.path, self.steps = folder / "report.json", {}
        self.heading = {"version": 1, "rehearsal": rehearsal, "code": code_digest()}
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            earlier = json.loads(self.path.read_bytes())
            if adds and all(earlier[key] == value for key, value in self.heading.items()):
                self.steps = {step["name"]: step for step in earlier["steps"]}
            elif not earlier["rehearsal"] and any(
                s["status"] != "skipped" for s in earlier["steps"]
            ):
                # A card's figures are hard to come by.
                self.path.rename(folder / f"report-{self.path.stat().st_mtime:.0f}.json")

    def add(self, step):
        self.steps[step["name"]] = step
        steps = [self.steps[name] for name in STEPS if name in self.steps]
        partial = self.path.with_suffix(".partial")
        partial.write_text(json.dumps(self.heading | {"steps": steps}, indent=2) + "\n", "utf-8")
        partial.replace(self.path)


def prepare_site(site, wheels, rehearsal):
    """Fills a folder for PYTHONPATH, in which `hotcold` is this checkout. Gives the environment."""
    (site / "hotcold").mkdir()
    (site / "hotcold/__init__.py").write_text(f"__path__ = [{str(ROOT)!r}]\n", "utf-8")
    settings = dict.fromkeys(("HF_HUB_OFFLINE", "PYTHONUNBUFFERED"), "1")
    if rehearsal:
        (site / "sitecustomize.py").write_text(EMULATE)
    if wheels:
        if not (files := sorted(wheels.glob("*.whl"))):
            sys.exit(f"There is no wheel in {wheels}.")
        options = "--quiet --no-index --no-deps --no-compile --target"
        install = [sys.executable, "-m", "pip", "install", *options.split(), site, *files]
        if subprocess.run(install).returncode:
            sys.exit(f"The wheels in {wheels} do not install.")
    sys.path.append(str(site))
    paths = [site, ROOT / "tests/support", ROOT / "tests/live", os.environ.get("PYTHONPATH")]
    return os.environ | settings | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}


class Runner:
    """Gives each step a process, since a fault spoils the GPU for the one that it happens in."""

    program = (sys.executable, "-m", "on_card")

    def __init__(self, folder, environment, rehearsal):
        self.folder, self.environment, self.rehearsal = folder, environment, rehearsal

    def run(self, name, seconds, *arguments):
        """What it has recorded, even if it then crashes or hangs."""
        noted, log = self.folder / ".step.json", self.folder / f"{name}.log"
        noted.unlink(missing_ok=True)
        command = [*self.program, noted, "emulator" if self.rehearsal else "card", name, *arguments]
        seconds = REHEARSAL_SECONDS if self.rehearsal else seconds
        with log.open("wb") as written, log.open("rb") as read:
            options = {"stdout": written, "stderr": written, "stdin": subprocess.DEVNULL}
            process = subprocess.Popen(command, env=self.environment, cwd=ROOT, **options)
            ending = _follow(process, read, seconds)
        step = json.loads(noted.read_bytes()) if noted.exists() else {}
        noted.unlink(missing_ok=True)
        return step if "status" in step else {"status": "failed", "reason": ending} | step


def _follow(process, log, seconds):
    """Shows its log as it grows. Returns how it ended."""
    deadline = time.monotonic() + seconds
    try:
        while time.monotonic() < deadline:
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
            print(log.read().decode(errors="replace"), end="", file=sys.stderr, flush=True)
            if process.returncode is not None:
                return f"its process ended with status {process.returncode}"
        return f"it had not ended after {seconds} seconds"
    finally:
        if process.returncode is None:
            _kill_with_children(process)


def _kill_with_children(process):
    import psutil

    for each in (*psutil.Process(process.pid).children(recursive=True), process):
        with suppress(psutil.NoSuchProcess):
            each.kill()


def run_step(name, runner, report):
    print(f"\n== {name}: {STEPS[name]}", file=sys.stderr, flush=True)
    start, begun = time.monotonic(), datetime.now(UTC).isoformat(timespec="seconds")
    recorded = runner.run(name, STEP_SECONDS)
    step = {"name": name, "status": recorded["status"], "begun": begun} | recorded
    report.add(step := step | {"step_seconds": round(time.monotonic() - start)})
    # A step that only misses its target has right results. torch's kernels are not ours.
    if step["status"] == "failed" and not step.get("only_missed_targets") and name != "stages":
        search = runner.run("first_wrong_kernel", SEARCH_SECONDS, *step.get("failed_tests", [])[:1])
        found = {"first_wrong_kernel": search.get("kernel"), "kernel_search": search["reason"]}
        report.add(step := step | found)
    return step


def main(arguments=None):
    options = parse(arguments)
    (folder := options.output.resolve()).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as site:
        environment = prepare_site(Path(site), options.wheels, options.rehearse)
        runner = Runner(folder, environment, options.rehearse)
        report = Report(folder, options.rehearse, adds=bool(options.step))
        steps = [run_step(name, runner, report) for name in dict.fromkeys(options.step or STEPS)]
    print("\nA rehearsal on the emulator, with no speeds:" if options.rehearse else "")
    for step in steps:
        kernel = step.get("first_wrong_kernel")
        notes = (step.get("reason"), kernel and f"Kernel {kernel}: {step['kernel_search']}")
        print(f"{step['name']:<10}{step['status']:<9}{'. '.join(filter(None, notes))}".rstrip())
    print(f"The report is {report.path}")
    statuses = {step["status"] for step in steps}
    return int("failed" in statuses or "passed" not in statuses)


if __name__ == "__main__":
    sys.exit(main())
