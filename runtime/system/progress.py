"""Progress and notices, on stderr so that stdout holds only results."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

T = TypeVar("T")


class _Console(Console):
    def show_cursor(self, show: bool = True) -> bool:
        """It is never hidden, since a process that is ended at once could not bring it back."""
        return False


_console = _Console(stderr=True, markup=False, highlight=False, emoji=False)
_LOG_SECONDS = 20


def notify(message: str) -> None:
    _console.print(message, soft_wrap=True)


def aside(text: str) -> None:
    """A piece of running text, set off from the result."""
    _console.print(text, end="", style="dim", soft_wrap=True)


@contextmanager
def progress(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes how much more is done. A log file gets occasional lines."""
    done, logged = 0.0, time.monotonic()
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    with Progress(*columns, console=_console, refresh_per_second=2, redirect_stdout=False) as bar:
        task = bar.add_task(f"{description:<30}", total=total)

        def advance(amount: float) -> None:
            nonlocal done, logged
            done += amount
            bar.update(task, completed=min(done, total))
            if not _console.is_terminal and time.monotonic() > logged + _LOG_SECONDS:
                logged = time.monotonic()
                notify(f"{description}: {min(1, done / total):.0%}")

        yield advance
        bar.update(task, completed=total)


def track(items: Iterable[T], description: str) -> Iterator[T]:
    items = list(items)
    with progress(description, len(items)) as advance:
        for item in items:
            yield item
            advance(1)
