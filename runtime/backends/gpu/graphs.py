"""CUDA graphs. A decoded token's launches are gathered, and a run that recurs is replayed whole.

Nothing else knows where the runs end: any other use of the stream sends what has been gathered.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ...system.errors import first_line
from ...system.progress import notify

_LONGEST = 48  # launches: the card starts on these while Python gathers the next
# Each mix of streams has runs of its own, and the driver keeps captured launches in VRAM.
_MOST_RUNS, MOST_CAPTURED = 4096, 6144
_FIRST_THRIFTY_DRIVER = 12040  # earlier ones take 64 KB for each

Send = Callable[[], None]


def has_graphs(runtime: Any) -> bool:
    return not runtime.is_hip and runtime.driverGetVersion() >= _FIRST_THRIFTY_DRIVER


class Graphs:
    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._gathered: list[Send] = []
        self._seen: dict[tuple[Send, ...], Any] = {}  # each run's graph, from its second time on
        self._captured, self._can_capture = 0, True

    def gather(self, sends: Sequence[Send]) -> None:
        self._gathered += sends
        if len(self._gathered) >= _LONGEST:
            self.flush()

    def flush(self) -> None:
        if not self._gathered:
            return
        run, self._gathered = tuple(self._gathered), []
        graph = self._seen.get(run)
        if not graph and run in self._seen and self._can_capture:
            graph = self._capture(run)
        if graph:
            return graph.launch(self._stream)
        if len(self._seen) >= _MOST_RUNS:
            self._forget()
        self._seen[run] = None
        for send in run:  # which also makes the driver load its kernels, outside any capture
            send()

    def _capture(self, run: tuple[Send, ...]) -> Any:
        """None if the driver cannot. Nothing has run either way."""
        if self._captured + len(run) > MOST_CAPTURED:
            self._forget()
        try:
            self._stream.begin_capture()
            try:
                for send in run:
                    send()
            finally:
                graph = self._stream.end_capture()
        except RuntimeError as error:  # as are CuPy's driver and runtime errors
            notify(f"CUDA graphs are off, since the driver refused one ({first_line(error)}).")
            self._can_capture = False
            return self._forget()
        self._seen[run], self._captured = graph, self._captured + len(run)
        return graph

    def _forget(self) -> None:
        """CUDA keeps a graph until it has finished."""
        self._seen, self._captured = {}, 0
