"""Timing the bundles as `bench` times engines, on a stretch of the scored text."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

from ...data.traces import Sample
from ...runtime.loading.placements import Devices
from ...runtime.system.progress import notify
from ...runtime.system.ram import PROCESS_BYTES, ram_at_hand
from ..bench.engine import Job
from ..bench.rounds import summarize, timed_rounds
from ..bench.workload import Lengths, Workload
from .entrants import Entrant


def time_entrants(
    entrants: Sequence[tuple[Entrant, list[Sample]]], rounds: int, threads: int, devices: Devices
) -> list[dict[str, Any]]:
    jobs = {
        f"{entrant.name} ({number})": Job(
            entrant.bundle.folder, _workload(samples), threads, devices=devices, kind="hotcold"
        )
        for number, (entrant, samples) in enumerate(entrants, 1)
    }
    needed = sum(entrant.bundle.bytes + PROCESS_BYTES for entrant, _ in entrants)
    if apart := len(jobs) > 1 and needed > ram_at_hand():
        notify("These bundles do not fit in RAM together, so they are timed one after another.")
    with closing(timed_rounds(jobs, rounds, apart)) as finished:
        return [
            summarize(worker.name, timings, jobs[worker.name].workload, {"notice": worker.notice()})
            for worker, timings in finished
        ]


def _workload(samples: list[Sample]) -> Workload:
    lengths = Lengths()
    sample = max(samples, key=lambda each: min(each.scored, lengths.decoded))
    prompt = min(sample.prompt, lengths.prompt)
    decoded = sample.inputs[prompt : prompt + lengths.decoded]
    return Workload([], sample.inputs[:prompt], decoded, sample.source)
