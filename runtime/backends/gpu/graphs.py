"""CUDA graphs. A decoded token's launches are gathered, and a run that recurs is replayed whole.

Nothing else knows where the runs end: any other use of the stream sends what has been gathered.
"""

from collections.abc import Callable, Sequence
from typing import Any

_LONGEST = 48  # launches: the card starts on these while Python gathers the next
_MOST_RUNS = 2048  # each mix of streams has runs of its own

Send = Callable[[], None]


class Graphs:
    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._gathered: list[Send] = []
        self._seen: dict[tuple[Send, ...], Any] = {}  # each run's graph, from its second time on

    def gather(self, sends: Sequence[Send]) -> None:
        self._gathered += sends
        if len(self._gathered) >= _LONGEST:
            self.flush()

    def flush(self) -> None:
        if not self._gathered:
            return
        run, self._gathered = tuple(self._gathered), []
        if graph := self._seen.get(run):
            graph.launch(self._stream)
        elif run in self._seen:
            self._seen[run] = self._capture(run)
            self._seen[run].launch(self._stream)
        else:  # which also makes the driver load its kernels, outside any capture
            if len(self._seen) >= _MOST_RUNS:
                self._seen.clear()  # CUDA keeps a graph until it has finished
            self._seen[run] = None
            for send in run:
                send()

    def _capture(self, run: Sequence[Send]) -> Any:
        self._stream.begin_capture()
        try:
            for send in run:
                send()
        finally:
            graph = self._stream.end_capture()
        return graph
