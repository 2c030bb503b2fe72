"""Progress and notices, on stderr so that stdout holds only results."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from rich.console import Console, RenderableType
from rich.progress import Progress, TimeElapsedColumn

from .time_left import TimeLeft

T = TypeVar("T")


class _Console(Console):
    def show_cursor(self, show: bool = True) -> bool:
        """It is never hidden, since a process that is ended at once could not bring it back."""
        return False


_console = _Console(stderr=True, markup=False, highlight=False, emoji=False)
_LOG_SECONDS = 20
_LEAST_TELLING = 0.15  # of a step. The pace of less is mostly that of setting up.


def notify(message: str) -> None:
    _console.print(message, soft_wrap=True)


def aside(text: str) -> None:
    """A piece of running text, set off from the result."""
    _console.print(text, end="", style="dim", soft_wrap=True)


@dataclass
class _Job:
    time_left: TimeLeft
    logged: float = -math.inf  # its steps share this, since each may be too short for a line


_job = ContextVar[_Job | None]("job", default=None)


@contextmanager
def whole_job(time_left: TimeLeft) -> Iterator[None]:
    """Meanwhile, `progress` also shows the time left in the whole job."""
    before = _job.set(_Job(time_left))
    try:
        yield
    finally:
        _job.reset(before)


class _Bar(Progress):
    def __init__(self, job: _Job | None) -> None:
        self.job = job
        columns = (*Progress.get_default_columns(), TimeElapsedColumn())
        super().__init__(*columns, console=_console, refresh_per_second=2, redirect_stdout=False)

    def job_left(self) -> str:
        if not ((job := self.job) and self.tasks):
            return ""
        # Rich's own estimate looks back 30 seconds, and one layer may take longer.
        task = self.tasks[0]
        done = max(task.completed, _LEAST_TELLING * (task.total or 1))
        left = (task.elapsed or 0) * (task.remaining or 0) / done if task.completed else 0
        return job.time_left.describe(left)

    def get_renderables(self) -> Iterable[RenderableType]:
        yield from super().get_renderables()
        if left := self.job_left():
            yield left.capitalize()


@contextmanager
def progress(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes how much more is done. A log file gets occasional lines."""
    done, logged, job = 0.0, time.monotonic(), _job.get()
    with _Bar(job) as bar:
        task = bar.add_task(f"{description:<30}", total=total)

        def advance(amount: float) -> None:
            nonlocal done, logged
            done += amount
            bar.update(task, completed=min(done, total))
            now = time.monotonic()
            if _console.is_terminal or now < (job.logged if job else logged) + _LOG_SECONDS:
                return
            line, logged = f"{description}: {min(1, done / (total or 1)):.0%}", now
            if job:
                line, job.logged = f"{line}, {bar.job_left()}", now
            notify(line)

        if job:
            job.time_left.note_work()
            advance(0)
        try:
            yield advance
        finally:
            bar.job = None  # the bar stays on the screen, where that line would go stale
        bar.update(task, completed=total)


def track(items: Iterable[T], description: str) -> Iterator[T]:
    items = list(items)
    with progress(description, len(items)) as advance:
        for item in items:
            yield item
            advance(1)
