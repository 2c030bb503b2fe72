"""Race `prepare` and `demo` against the first release, with the defaults, on an idle machine.

Usage: prepare_speed.py TEXT [demo | MODEL]...    TEXT is what the two bundles are scored on.
The release comes from git. Every run starts with the checkpoint downloaded and no kernels compiled.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from hotcold.pipeline.sources.checkpoint import Checkpoint

RELEASE, ROOT = "e96b96a", Path(__file__).parents[2]
WORK = ("demo", "HuggingFaceTB/SmolLM2-1.7B-Instruct", "google-t5/t5-large")
HOTCOLD = sys.executable, "-P", "-m", "hotcold.cli"


def released(folder):
    """The environment in which `hotcold` is the release."""
    (folder / "hotcold").mkdir(parents=True, exist_ok=True)
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "x"], cwd=folder / "hotcold", input=archive.stdout, check=True)
    environment = {"PYTHONPATH": str(folder)}
    check = sys.executable, "-P", "-c", "import hotcold.cli; print(hotcold.cli.__file__)"
    assert subprocess.check_output(check, env=os.environ | environment).startswith(bytes(folder))
    return environment


def timed(arguments, environment):
    """Its seconds, and the most memory that it held apart from mapped files."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | environment | {"HOTCOLD_CACHE": cache}
        start, peak = time.perf_counter(), 0
        process = psutil.Popen([*HOTCOLD, *arguments], env=environment, stdout=sys.stderr)
        while process.poll() is None:
            with suppress(psutil.Error):
                memory = process.memory_info()
                peak = max(peak, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.2)
    if process.returncode:
        sys.exit(f"hotcold {arguments[0]} failed")
    return time.perf_counter() - start, peak


def answer(*arguments):
    return json.loads(subprocess.check_output([*HOTCOLD, *arguments, "--json"]))


@contextmanager
def one_core_busy():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as loop:
        try:
            yield
        finally:
            loop.kill()


def race_demo(folder, release):
    Checkpoint("google-t5/t5-small")
    forecast = answer("plan", "google-t5/t5-small")["prepare_seconds"]
    old, _ = timed(["demo", "-o", folder / "demo-released"], release)
    new, _ = timed(["demo", "-o", folder / "demo"], {})
    with one_core_busy():
        busy, _ = timed(["demo", "-o", folder / "demo-busy"], {})
    print(
        f"demo: {new:.0f} s against the release's {old:.0f} s ({new / old:.2f}); `plan` said "
        f"{forecast:.0f} s to prepare. With one core busy {busy:.0f} s ({busy / new:.2f} times).",
        flush=True,
    )


def race(model, folder, release, text):
    Checkpoint(model)
    forecast = answer("plan", model)["prepare_seconds"]
    bundles = folder / f"{Path(model).name}-released", folder / Path(model).name
    old, old_peak = timed(["prepare", model, "-o", bundles[0]], release)
    new, peak = timed(["prepare", model, "-o", bundles[1]], {})
    print(
        f"{model}: {new:.0f} s against the release's {old:.0f} s ({new / old:.2f}), in "
        f"{peak / 1e9:.1f} GB against {old_peak / 1e9:.1f}. `plan` said {forecast:.0f} s "
        f"({forecast / new - 1:+.0%}).",
        flush=True,
    )
    plot = folder / f"{Path(model).name}.png"
    subprocess.run([*HOTCOLD, "compare", *bundles, "--data", text, "-o", plot], check=True)


def main():
    text, *chosen = sys.argv[1:]
    Path("out").mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(dir="out", prefix="race-")).resolve()
    print(f"The bundles will stay in {folder}.", flush=True)
    release = released(folder / "release")
    for work in chosen or WORK:
        if work == "demo":
            race_demo(folder, release)
        else:
            race(work, folder, release, text)


if __name__ == "__main__":
    main()
