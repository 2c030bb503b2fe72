"""`make test-gpu` itself: its report, its targets, and how it finds a faulty kernel."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from emulator import fake_cupy
from emulator.shadow import shadowed, wrong_share
from hotcold.runtime.backends.gpu import driver, source
from hotcold.runtime.backends.gpu.paths import ALL_FAST
from hotcold.runtime.loading import trials

sys.path.append(str(Path(__file__).parent / "live"))
import gpu_report
from on_card.step import Step

slow = pytest.mark.skipif(not os.environ.get("HOTCOLD_TEST_ALL"), reason="slow: HOTCOLD_TEST_ALL=1")

# In place of the steps. Each notes what the report held when it began.
STAND_IN = """
import json, os, pathlib, sys, time
import hotcold.solver
record, _, name, *tests = sys.argv[1:]
report = pathlib.Path(record).with_name("report.json")
before = [s["name"] for s in json.loads(report.read_text())["steps"]] if report.exists() else []
noted = {"before": before, "package": hotcold.solver.__file__}
noted |= {
    "kernels": {"status": "failed", "reason": "a test", "failed_tests": ["one", "two"]},
    "decode": {"status": "failed", "reason": "slow", "only_missed_targets": True},
    "prefill": {},
    "streams": {},
    "first_wrong_kernel": {"status": "passed", "kernel": "attend", "reason": f"seen in {tests}"},
}.get(name, {"status": "passed"})
pathlib.Path(record).write_text(json.dumps(noted))
if name == "prefill":
    os._exit(7)
if name == "streams":
    time.sleep(999)
"""


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Gives the exit status, and the report's steps by name. No installed package is in reach."""
    monkeypatch.setattr(gpu_report.Runner, "program", (sys.executable, "-S", "-c", STAND_IN))
    monkeypatch.setattr(gpu_report, "EMULATE", "")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.delenv("PYTHONPATH", raising=False)

    def run(*steps, options=()):
        arguments = [word for step in steps for word in ("--step", step)]
        status = gpu_report.main(["--output", str(tmp_path), *arguments, *options])
        listed = json.loads((tmp_path / "report.json").read_text())["steps"]
        return status, {step["name"]: step for step in listed}

    return run


def test_failures_stop_no_later_step_and_name_a_kernel(run, capsys):
    status, steps = run("kernels", "decode", "prefill", "memory")
    assert status == 1
    assert [step["status"] for step in steps.values()] == ["failed"] * 3 + ["passed"]
    assert steps["memory"]["before"] == ["kernels", "decode", "prefill"]
    assert steps["memory"]["package"] == str(gpu_report.ROOT / "solver/__init__.py")
    assert steps["kernels"]["kernel_search"] == "seen in ['one']"
    assert "status 7" in steps["prefill"]["reason"] and steps["prefill"]["before"]
    named = [step.get("first_wrong_kernel") for step in steps.values()]
    assert named == ["attend", None, "attend", None] and "Kernel attend" in capsys.readouterr().out


def test_a_step_that_hangs_is_ended(run, monkeypatch):
    monkeypatch.setattr(gpu_report, "STEP_SECONDS", 0.3)
    assert "had not ended" in run("streams")[1]["streams"]["reason"]


def test_single_steps_add_up_and_a_rehearsal_loses_no_real_report(run, tmp_path):
    run("memory")
    status, steps = run("check")
    assert status == 0 and list(steps) == ["check", "memory"]
    real = (tmp_path / "report.json").read_text()
    assert list(run("split", options=["--rehearse"])[1]) == ["split"]
    assert json.loads((tmp_path / "report.json").read_text())["rehearsal"] is True
    assert [path.read_text() for path in tmp_path.glob("report-*.json")] == [real]
    assert json.loads(real)["rehearsal"] is False


@pytest.mark.parametrize(
    ("rehearsal", "share", "status", "met"),
    [
        (False, 0.61, "passed", True),
        (False, 0.59, "failed", False),
        (False, float("nan"), "failed", False),
        (True, 0.01, "passed", None),
    ],
)
def test_a_target_can_fail_but_not_in_a_rehearsal(tmp_path, rehearsal, share, status, met):
    step = Step(tmp_path / "step.json", rehearsal)
    step.speeds(tokens_per_second=50)
    step.target("share", share, 0.6)
    step.finish()
    found = json.loads(step.path.read_text(), parse_constant=pytest.fail)
    assert (found["status"], found["share"]["met"]) == (status, met)
    assert found["tokens_per_second"] == (None if rehearsal else 50)


@pytest.mark.parametrize("kind", [np.float32, np.float16, np.int8])
def test_rounding_is_told_from_a_fault_however_numbers_are_packed(kind):
    values = 30 * np.random.default_rng(0).standard_normal(4000)
    swapped = np.concatenate([values[200::-1], values[201:]])

    def share(found):
        before, *after = (own.astype(kind).view(np.uint8) for own in (0 * values, found, values))
        return wrong_share(before, *after)

    assert share(values * (1 + 1e-5)) < 0.002 and share(swapped) > 0.03


@slow
@pytest.mark.parametrize("faulty", [None, "repack", "project", "merge"])
def test_the_first_wrong_kernel_is_named(emulate, monkeypatch, faulty):
    machine, notes = emulate(2**30), []
    monkeypatch.setattr(trials, "CASES", trials.CASES[1:])
    launch = fake_cupy.RawKernel.__call__

    def dropping_it(kernel, grid, block, args, **options):
        if kernel.machine is not machine or kernel.name != faulty:
            launch(kernel, grid, block, args, **options)

    monkeypatch.setattr(fake_cupy.RawKernel, "__call__", dropping_it)
    assert faulty is None or faulty in source.signatures()
    with shadowed(driver.find_cards()[0].architecture, lambda *note: notes.append(note)) as shadow:
        (trial,) = trials.try_paths(0, ALL_FAST, [trials.PLAIN])
    assert shadow.launches and shadow.fault == notes[-1][0] == faulty
    assert trial.status == ("failed" if faulty else "passed")


@slow
def test_the_whole_rehearsal(tmp_path):
    command = [sys.executable, gpu_report.__file__, "--rehearse", "--output", tmp_path]
    subprocess.run(command, check=True)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["rehearsal"] is True
    assert {s["name"]: s["status"] for s in report["steps"]} == dict.fromkeys(
        gpu_report.STEPS, "passed"
    )
    speeds = [v for s in report["steps"] for k, v in s.items() if k.endswith("_per_second")]
    assert speeds and not any(speeds)
