"""A GPU's first use: its check against the CPU, what follows a mismatch, and `hotcold doctor`."""

import shutil
import sys

import pytest
from emulator import fake_cupy
from folders import FIXTURES
from hotcold.runtime import Devices, Engine, HotcoldError
from hotcold.runtime.backends.gpu import driver, source
from hotcold.runtime.backends.gpu.paths import ALL_FAST, FAST_PATHS
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.loading import building, checking, trials
from hotcold.runtime.loading.checking import check
from hotcold.runtime.loading.trials import CASES, PLAIN, Trial
from random_blocks import THOROUGH

BUNDLE = FIXTURES / "v2/bundle"
FIRST, SECOND, *_, LAST = FAST_PATHS
thorough = pytest.mark.skipif(not THOROUGH, reason="slow: HOTCOLD_TEST_ALL=1")


@pytest.fixture
def unchecked(emulate, monkeypatch, tmp_path):
    """As `emulate`, but the cards are new, and refuse a second process."""
    monkeypatch.setattr(checking, "check", check)
    monkeypatch.setattr(checking, "cache_root", lambda: tmp_path)
    monkeypatch.setattr(checking, "_PROGRAM", ("false",))
    monkeypatch.setattr(driver.gc, "collect", lambda: None)  # slow, and frees nothing emulated
    return emulate


class Outcomes(dict):
    """Stands in for the trials: a path passes, unless given an error here, on all or on one GPU."""

    def __init__(self):
        self.tried = []

    def __call__(self, gpu, path, fast):
        self.tried.append((path, fast))
        if error := self.get(path) or self.get((gpu, path)):
            raise error
        return Trial(path=path, status="passed", error=0.001)


@pytest.fixture
def outcomes(monkeypatch):
    monkeypatch.setattr(trials, "_try", stand_in := Outcomes())
    return stand_in


def load(**devices):
    return building.load(Bundle(BUNDLE), 64, 1, Devices(**devices))


def test_a_sound_card_passes_with_room_to_spare(gpus, monkeypatch):
    gpus()
    strict = [case._replace(tolerance=case.tolerance / 3) for case in CASES]
    monkeypatch.setattr(trials, "CASES", strict)
    (trial,) = trials.try_paths(0, ALL_FAST, [LAST])
    assert trial.status == "passed" and trial.error > 0, trial


@thorough
@pytest.mark.parametrize("path", [PLAIN, *FAST_PATHS])
def test_no_kernel_that_a_path_adds_can_be_dropped_unnoticed(emulate, monkeypatch, path):
    emulate(2**30)
    launch, launched, dropped = fake_cupy.RawKernel.__call__, set(), None

    def noting(kernel, *arguments, **options):
        launched.add(kernel.name)
        if kernel.name != dropped:
            launch(kernel, *arguments, **options)

    def status(paths):
        launched.clear()
        *kept, last = paths
        (trial,) = trials.try_paths(0, frozenset(kept) - {PLAIN}, [last])
        return trial.status

    monkeypatch.setattr(fake_cupy.RawKernel, "__call__", noting)
    order = [PLAIN, *FAST_PATHS]
    paths = order[: order.index(path) + 1]
    assert path == PLAIN or status(paths[:-1]) == "passed"
    earlier = set(launched)
    assert status(paths) == "passed"
    for dropped in sorted(launched - earlier):
        assert status(paths) == "failed", dropped


def test_a_wrong_result_is_caught_and_the_cpu_takes_over(unchecked, monkeypatch):
    unchecked(2**32)
    off = {stage: 1.02 * logits for stage, logits in trials._wanted(False).items()}
    monkeypatch.setattr(trials, "_wanted", lambda _: off)
    engine = Engine(BUNDLE)
    assert "wholly on the CPU. Emulated RTX 4090 failed its check" in engine.notice
    assert "a prompt of 200 is off by 2%" in engine.notice and "hotcold doctor" in engine.notice
    assert engine.generate("a", max_tokens=1).token_ids
    with pytest.raises(HotcoldError, match="failed its check"):
        load(device="cuda")


def test_only_a_fast_path_that_fails_is_turned_off(unchecked, outcomes):
    unchecked(2**32)
    outcomes[SECOND] = RuntimeError("an illegal address")
    for _ in range(2):  # the second time from the stored verdict
        loaded = load()
        assert loaded.model.backend.fast == ALL_FAST - {SECOND}
        assert f"{SECOND}: an illegal address" in loaded.notice and "plain path" in loaded.notice
    assert len(outcomes.tried) == 1 + len(FAST_PATHS)
    assert outcomes.tried[0] == (PLAIN, set()) and outcomes.tried[-1] == (LAST, ALL_FAST - {SECOND})


@pytest.mark.parametrize("budget", [None, "2G,1G"])
def test_one_faulty_card_leaves_the_other_in_use(unchecked, outcomes, budget):
    unchecked(2**33, 2**32)
    outcomes[0, PLAIN] = RuntimeError("broken")
    loaded = load(vram_budget=budget)
    assert list(loaded.model.backend.workspaces) == [1] and "(broken)" in loaded.notice


def test_a_verdict_lasts_until_something_changes(unchecked, outcomes, monkeypatch, tmp_path):
    machine, code = unchecked(2**32), source.source()

    def is_checked():
        outcomes.tried.clear()
        check(0, driver.find_cards()[0])
        return bool(outcomes.tried)

    def damage():
        for path in (tmp_path / "gpu-checks").iterdir():
            path.write_text('{"version": 1, "trials": []}')

    for change in (
        lambda: None,
        lambda: machine.properties.update(name=b"Another"),
        lambda: setattr(machine.cupy.cuda.runtime, "driverGetVersion", lambda: 13010),
        lambda: setattr(machine.cupy.cuda.nvrtc, "getVersion", lambda: (13, 9)),
        lambda: setattr(machine.cupy, "__version__", "99"),
        lambda: monkeypatch.setattr(source, "source", lambda: code + "\n"),
        damage,
    ):
        change()
        assert [is_checked(), is_checked()] == [True, False]


def test_a_stored_verdict_opens(unchecked, outcomes):
    unchecked(2**32)
    (path := checking._verdict_path(0, driver.find_cards()[0])).parent.mkdir()
    shutil.copy(FIXTURES / "gpu_check_v1.json", path)
    assert load().model.backend.fast == {"attention", "batches"} and not outcomes.tried


def test_a_lack_of_memory_is_not_held_against_a_card(unchecked, outcomes):
    unchecked(2**32)
    outcomes[PLAIN] = fake_cupy.OutOfMemoryError()
    assert "wholly on the CPU. Emulated RTX 4090 has too little memory" in load().notice
    outcomes.clear()
    assert load().model.backend.fast == ALL_FAST


MISBEHAVING = """
import json, os, sys, time
print("opened\\na library's own words", flush=True)
for path in sys.argv[3:]:
    if path == {path!r}:
        {ending}
    print(json.dumps(dict(path=path, status="passed")), flush=True)
"""


@pytest.mark.parametrize(
    ("ending", "reason"),
    [("os._exit(9)", "status 9"), pytest.param("time.sleep(99)", "not ended", marks=thorough)],
)
def test_a_path_that_crashes_or_hangs_spoils_no_other(unchecked, monkeypatch, ending, reason):
    unchecked(2**32)
    program = MISBEHAVING.format(path=SECOND, ending=ending)
    monkeypatch.setattr(checking, "_PROGRAM", (sys.executable, "-S", "-c", program))
    monkeypatch.setattr(checking, "_PATIENCE_SECONDS", 10)
    verdict = check(0, driver.find_cards()[0])
    assert verdict.fast == ALL_FAST - {SECOND} and reason in verdict.trials[2].reason


def test_users_can_choose_the_paths(emulate, monkeypatch):
    emulate(2**32)
    for chosen, fast in ((PLAIN, set()), (f"{FIRST}, {SECOND}", {FIRST, SECOND})):
        monkeypatch.setenv("HOTCOLD_GPU_PATHS", chosen)
        loaded = load()
        assert loaded.model.backend.fast == fast and "HOTCOLD_GPU_PATHS" in loaded.notice
    monkeypatch.setenv("HOTCOLD_GPU_PATHS", "turbo")
    with pytest.raises(HotcoldError, match=f"'turbo'.*{FIRST}"):
        load()


def test_a_card_is_planned_by_its_own_bandwidth(emulate):
    stated = {"name": b"NVIDIA GeForce RTX 5090", "memoryClockRate": 14e6, "memoryBusWidth": 512}
    emulate(2**35).properties |= stated
    assert load().placement.hardware.gpu_bytes_per_second == pytest.approx(0.8 * 1792e9)


def test_a_card_that_does_not_tell_its_bandwidth_is_timed_once(unchecked, outcomes, monkeypatch):
    unchecked(2**32).properties["memoryClockRate"] = 0
    monkeypatch.setattr("hotcold.runtime.backends.gpu.rates._MOST_COPIED", 2**20)
    monkeypatch.setattr("hotcold.runtime.backends.gpu.rates._best", lambda *_: 1e-6)
    first = load().placement.hardware
    assert first.gpu_bytes_per_second == pytest.approx(2 * 2**20 / 1e-6 * 0.8 / 0.85)
    monkeypatch.setattr("hotcold.runtime.backends.gpu.rates._best", lambda *_: 1)
    assert load().placement.hardware == first


def test_doctor_checks_again_and_lists_each_path(unchecked, outcomes, hotcold, monkeypatch):
    unchecked(2**32)
    monkeypatch.setenv("HOTCOLD_API_KEY", "secret")
    outcomes[FIRST] = RuntimeError("a wrong sum")
    printed = hotcold("doctor").out
    assert all(word in printed for word in ("sm_89", "a wrong sum", "806 GB/s", "numba", LAST))
    outcomes.clear()
    found = hotcold("doctor", "--json")
    (device,) = found.json["devices"]
    assert [(c["path"], c["status"]) for c in device["checks"]] == [
        (path, "passed") for path in (PLAIN, *FAST_PATHS)
    ]
    assert found.json["driver"]["driver_api"] == "13000" and "secret" not in printed + found.out
    assert load().model.backend.fast == ALL_FAST


def test_doctor_without_a_gpu_says_why(hotcold, monkeypatch):
    monkeypatch.setattr(driver, "_has_driver", lambda _: False)
    found = hotcold("doctor", "--json").json
    assert found["devices"] == [] and found["cpu"]["threads"] >= 1 and "numpy" in found["libraries"]
    assert found["why_no_gpu"] in hotcold("doctor").out and "No NVIDIA" in found["why_no_gpu"]
