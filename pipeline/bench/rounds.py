"""Engines take turns, round after round, and the medians are reported."""

import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from dataclasses import replace
from statistics import median
from typing import Any

from ...runtime.system.progress import progress
from .bandwidth import Bandwidth
from .engine import Job, Timing
from .marks import engine_marks
from .quality import Exam
from .worker import RANDOM, Worker
from .workload import Workload

_SETTLE_SECONDS = 0.2  # for the last engine's threads to stop spinning


def take_turns(
    jobs: dict[str, Job],
    workload: Workload,
    exams: list[Exam],
    rounds: int,
    threads: int,
    apart: bool,
) -> tuple[list[dict[str, Any]], float]:
    bandwidth, rates, results = Bandwidth(threads), list[float](), []

    def measure_bandwidth() -> None:
        time.sleep(_SETTLE_SECONDS)
        rates.append(bandwidth.measure())

    with closing(timed_rounds(jobs, rounds, apart, measure_bandwidth)) as finished:
        for worker, timings in finished:
            facts, has_file = worker.facts(), jobs[worker.name].peer_file
            # A file is scored apart, once for all the engines that run it.
            facts["quality"] = [] if has_file else engine_marks(worker, exams)
            results.append(summarize(worker.name, timings, workload, facts))
    return results, median(rates)


def timed_rounds(
    jobs: dict[str, Job], rounds: int, apart: bool, after_round: Callable[[], None] = lambda: None
) -> Generator[tuple[Worker, list[dict[str, Timing]]], None, None]:
    """Yields each engine, still running, with its timings."""
    vram: tuple[int, ...] | None = None
    waiting = list(jobs)
    with progress("Measuring", (rounds + 1) * len(jobs)) as advance:
        while waiting:
            with ExitStack() as stack:
                timings: dict[Worker, list[dict[str, Timing]]] = {}
                # On a GPU each engine needs the whole budget, so they cannot be loaded together.
                while waiting and not ((vram or apart) and timings):
                    worker = stack.enter_context(Worker(waiting.pop(0)))
                    taken = worker.start(replace(jobs[worker.name], vram_bytes=vram))
                    vram, timings[worker] = vram or taken, []
                    if taken and RANDOM in waiting:  # it has no GPU, so it would show nothing
                        waiting.remove(RANDOM)
                        advance(rounds + 1)
                    worker.run()  # to warm up
                    advance(1)
                for _ in range(rounds):
                    for worker, own in timings.items():
                        time.sleep(_SETTLE_SECONDS)
                        own.append(worker.run())
                        advance(1)
                    after_round()
                yield from timings.items()


def summarize(
    name: str, rounds: list[dict[str, Timing]], workload: Workload, facts: dict[str, Any]
) -> dict[str, Any]:
    result: dict[str, Any] = {"engine": name}
    for measure, rate in (
        ("decode", lambda timing: 1 / timing.token_seconds),
        ("prefill", lambda timing: workload.prefilled / timing.prefill_seconds),
    ):
        rates = {setting: [rate(one[setting]) for one in rounds] for setting in rounds[0]}
        best = max(rates, key=lambda setting: median(rates[setting]))
        result[f"{measure}_tokens_per_second"] = median(rates[best])
        result[f"{measure}_range"] = [min(rates[best]), max(rates[best])]
        result[f"{measure}_setting"] = best
    result["settings_in_memory"] = len(rounds[0])
    result["first_token_seconds"] = workload.prefilled / result["prefill_tokens_per_second"]
    result |= facts
    if by_setting := result.pop("bytes_by_setting", None):
        result["bytes_per_token"] = by_setting[result["decode_setting"]]
    if "bytes_per_token" in result:
        result["bytes_per_second"] = result["bytes_per_token"] * result["decode_tokens_per_second"]
    return result
