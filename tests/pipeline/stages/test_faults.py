"""Every stage, killed at seeded points and out of disk space."""

import errno
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import cache

import pytest
from folders import contents
from hotcold.runtime import HotcoldError
from hotcold.runtime.bundle.reader import Bundle

resource = pytest.importorskip("resource")

STAGES = ["trace", "train", "solve", "bundle", "rebundle", "export", "import"]


@pytest.fixture
def commands(exported, texts):
    """Each works in the current folder, on what the ones before have left there."""
    model, sizes = exported("opt") / "model", ("--tokens", 400, "--data", texts[0])
    ram = ("--hardware", "rtx3060", "--vram-budget", 0)  # so that free RAM is not recorded
    return {
        "trace": [("trace", model, "-w", "work", *sizes)],
        "train": [("train", "work")],
        "solve": [("solve", "work", "--weights", "q4_0", *ram)],
        "bundle": [("bundle", "work", "-o", "bundle")],
        "rebundle": [
            ("solve", "work", "--weights", "f16", *ram),
            ("bundle", "work", "-o", "bundle"),
        ],
        "export": [("export", "work", "-o", "export")],
        "import": [("import", "export", "-o", "imported", *ram)],
    }


@pytest.fixture(scope="module")
def states(tmp_path_factory):
    return cache(lambda stage: tmp_path_factory.mktemp(stage) / "state")


@pytest.fixture
def run(hotcold, commands, monkeypatch):
    def run_stage(stage, folder):
        monkeypatch.chdir(folder)
        for command in commands[stage]:
            if (result := hotcold(*command)).status:
                break
        return result

    return run_stage


@pytest.fixture
def after(run, states):
    """The folder as an undisturbed run leaves it after a stage, or with -1 before the first."""

    def state(index):
        folder = states("nothing" if index < 0 else STAGES[index])
        if index < 0:
            folder.mkdir(exist_ok=True)
        elif not folder.exists():
            assert run(STAGES[index], shutil.copytree(state(index - 1), folder)).status == 0
        return folder

    return state


def assert_recovers(run, stage, folder, before, wanted):
    """Whatever has its record is the old one or the new one, whole. A rerun gives the new."""
    for record in (
        *folder.glob("*/manifest.json"),
        *folder.glob("*/export.json"),
        *folder.glob("work/*/stage.json"),
    ):
        own = record.parent.relative_to(folder)
        assert contents(record.parent) in (contents(before / own), contents(wanted / own))
    for name in "bundle", "imported":
        if not (folder / name / "manifest.json").exists():
            with pytest.raises(HotcoldError):
                Bundle(folder / name)
    result = run(stage, folder)
    assert result.status == 0, result.err
    assert contents(folder) == contents(wanted)


@contextmanager
def before_each_change(action):
    def watched(function):
        return lambda *arguments, **options: (action(), function(*arguments, **options))[1]

    with pytest.MonkeyPatch.context() as patch:
        for name in "fsync", "replace", "unlink", "rmdir":
            patch.setattr(os, name, watched(getattr(os, name)))
        yield


@pytest.mark.parametrize("stage", STAGES)
def test_a_kill_between_any_two_changes(run, after, tmp_path, stage):
    """A copy of the folder at some moment is what a kill then would leave: nothing tidies up."""
    before, wanted = after(STAGES.index(stage) - 1), after(STAGES.index(stage))
    folder, moments = shutil.copytree(before, tmp_path / "running"), []

    def keep_a_copy():
        moments.append(shutil.copytree(folder, tmp_path / str(len(moments)), copy_function=os.link))

    with before_each_change(keep_a_copy):
        assert run(stage, folder).status == 0
    chance = random.Random(stage)
    for moment in chance.sample(moments, 3) + chance.sample(moments[-12:], 2):
        killed = shutil.copytree(moment, moment.with_suffix(f".{chance.random()}"))
        for partial in killed.rglob(".*.partial") if chance.random() < 0.5 else ():
            if not (partial.parent / partial.name[1:].removesuffix(".partial")).exists():
                os.truncate(partial, partial.stat().st_size // 2)
        assert_recovers(run, stage, killed, before, wanted)


@contextmanager
def files_limited_to(size):
    """Longer writes then really fail, in whichever library makes them."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextmanager
def disk_full_after(writes):
    remaining, real = iter(range(writes)), os.fsync

    def fsync(descriptor):
        if next(remaining, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(descriptor)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        yield


@pytest.mark.parametrize("stage", STAGES)
def test_a_full_disk(run, after, tmp_path, stage):
    before, wanted = after(STAGES.index(stage) - 1), after(STAGES.index(stage))
    old = contents(before)
    sizes = [len(content) for name, content in contents(wanted).items() if content != old.get(name)]
    chance = random.Random(stage)
    faults = files_limited_to(max(sizes) // 2), disk_full_after(chance.randrange(len(sizes)))
    for number, fault in enumerate(faults):
        folder = shutil.copytree(before, tmp_path / str(number))
        with fault:
            result = run(stage, folder)
        result.assert_refused("free space")
        assert_recovers(run, stage, folder, before, wanted)


def test_a_second_run_is_turned_away_until_the_first_is_really_killed(
    hotcold, run, after, commands, tmp_path
):
    wanted, words = after(0), [sys.executable, "-m", "hotcold.cli", *map(str, commands["trace"][0])]
    with subprocess.Popen(words, cwd=tmp_path, stderr=subprocess.DEVNULL) as first:
        try:
            while not (tmp_path / "work/.hotcold").exists() and first.poll() is None:
                time.sleep(0.002)
            first.send_signal(signal.SIGSTOP)
            run("trace", tmp_path).assert_refused("Another hotcold is using")
        finally:
            with suppress(ProcessLookupError):
                first.kill()
    assert_recovers(run, "trace", tmp_path, after(-1), wanted)
