"""The time left in a whole job, on a clock that the tests move."""

import io
from types import SimpleNamespace

import pytest
from hotcold.runtime.system import progress
from hotcold.runtime.system.time_left import TimeLeft

FORECAST = {"trace": 600.0, "train": 3600.0, "bundle": 1800.0}


@pytest.fixture
def clock():
    return SimpleNamespace(now=0.0)


@pytest.fixture
def job(clock):
    """After stages that took these seconds, of which None had nothing to do, and in the next."""

    def run(*taken, **options):
        left, stages = TimeLeft(FORECAST, clock=lambda: clock.now, **options), iter(FORECAST)
        for seconds in taken:
            left.begin(next(stages))
            if seconds is not None:
                left.note_work()
            clock.now += seconds or 1
        left.begin(next(stages))
        return left

    return run


def test_a_right_forecast_counts_down(job, clock):
    assert job().seconds() == 6000
    left = job(600)
    clock.now += 1000
    assert left.seconds(step_left=50) == pytest.approx(4400)
    assert left.describe() == "about 73 min left in all"


@pytest.mark.parametrize("pace", [0.5, 3])
def test_a_wrong_forecast_comes_nearer_with_each_stage(job, pace):
    forecast = list(FORECAST.values())
    errors = [
        abs(job(*(pace * each for each in forecast[:n])).seconds() / (pace * sum(forecast[n:])) - 1)
        for n in range(3)
    ]
    assert errors[1] < 0.51 * errors[0] and errors[2] < 0.13


def test_a_stage_that_overruns_raises_the_rest_before_it_ends(job, clock):
    left = job(600)
    clock.now += 7000
    assert left.seconds(step_left=200) == pytest.approx(200 + 1800 * 2, rel=0.15)


def test_what_an_earlier_run_did_is_not_taken_for_speed(job):
    assert job(None, None, resumed=True).describe() == "up to 30 min left in all"
    assert job(None, 100, resumed=True).describe() == "up to 30 min left in all"
    assert job(10, 3600, resumed=True).describe() == "about 30 min left in all"


def test_a_gpu_goes_by_its_own_pace_alone(job):
    assert job(faster=True).describe() == "up to 1.7 hours left in all"
    assert job(20, faster=True).describe() == "about 3 min left in all"


def shown(monkeypatch, left, terminal):
    console = progress._Console(file=io.StringIO(), force_terminal=terminal, highlight=False)
    monkeypatch.setattr(progress, "_console", console)
    with progress.whole_job(left):
        for name in "First", "Second":
            with progress.progress(name, 0):
                console.print("A notice, under which the bar is drawn again")
    list(progress.track([1], "Afterwards"))
    return console.file.getvalue()


def test_a_log_has_it_at_the_start_and_not_for_every_short_step(job, monkeypatch):
    lines = [line for line in shown(monkeypatch, job(600), False).splitlines() if "left" in line]
    assert lines == ["First: 0%, about 90 min left in all"]


def test_a_terminal_has_it_under_each_bar_until_that_ends(job, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    first, _, second = shown(monkeypatch, job(600), True).partition("Second")
    assert "About 90 min left in all" in first and "About 90 min left in all" in second
    assert "left" not in second.rpartition("Second")[2]


@pytest.mark.parametrize(
    ("seconds", "done", "wanted"),
    [(60, 1, "89 min"), (3600, 500, "1.9 hours")],
    ids=["a slow start", "a slow half"],
)
def test_a_step_sets_the_pace_once_it_is_under_way(job, clock, monkeypatch, seconds, done, wanted):
    console = progress._Console(file=io.StringIO(), get_time=lambda: clock.now)
    monkeypatch.setattr(progress, "_console", console)
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0)
    with progress.whole_job(job(600)), progress.progress("Step", 1000) as go:
        clock.now += seconds
        go(done)
    assert f"about {wanted} left in all" in console.file.getvalue().splitlines()[1]
