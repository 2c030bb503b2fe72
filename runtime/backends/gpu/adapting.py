"""Lets a GPU's hot neurons follow the conversation, by the policy of `HotSet`.

A round takes four decoding steps: a thread has two to gather the rows, they cross the bus during
the third, and then they are put in place between two tokens. The steps are counted, not timed, so
that the same requests give the same placements. A step waits only if the work is late.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from ...model.batch import Batch
from ...model.traffic import Traffic
from ...placement.gpu_memory import ALIGNMENT
from ...placement.hot_set import HotSet
from .card import DeviceArray
from .hot_neurons import HotNeurons
from .movable import Changes, Movable
from .source import THREADS
from .uploading import DeviceMatrix, Slot
from .workspace import Workspace

_COPY_COST = 1.0  # the bus is about as quick as the CPU's own reading, and the copy is overlapped
_STEPS_A_ROUND, _LAYERS_A_ROUND = 4, 8
_PADDING = 24 * ALIGNMENT  # between one layer's arrays
_PROMPT_TOKENS = 256  # of a chunk: the counts would have forgotten earlier ones anyway
_NEURON_STEPS = 4  # single neurons are counted at one step in so many, since that takes time
_gatherer = ThreadPoolExecutor(1, "hotcold-swap")


Move = tuple[Movable, np.ndarray, np.ndarray]  # neurons, and their new places


class Follower:
    """One FFN's counts. Its units are runs of an expert's neurons, or else single neurons."""

    def __init__(self, movable: Movable, hot: HotNeurons, frequencies: np.ndarray) -> None:
        self.movable, self._hot, self._run = movable, hot, hot.spec.expert_run
        starts, router = np.arange(0, hot.spec.neurons, self._run), hot.weights.router
        held = starts + self._run <= hot.cut.neurons
        self._candidates = held | (starts >= hot.cut.neurons)  # a run that the cut parts stays
        expert_of = router.expert_of[starts] if router else None
        self._new_counts = partial(HotSet, frequencies[starts], held, _COPY_COST, expert_of)
        if hot.experts:
            count = _PROMPT_TOKENS * hot.spec.expert_count
            self._pinned = hot.gpu.cupyx.empty_pinned(count, np.float32)
        self.forget()

    def forget(self) -> None:
        self._hot_set, self._steps = self._new_counts(), 0
        self._on_its_way: np.ndarray | None = None  # a prompt's routing

    def observe(self, used: np.ndarray) -> None:
        """For each token, its experts or else its selected places."""
        self._steps += 1
        if self._hot.experts:
            self._hot_set.observe(used)
        elif self._steps % _NEURON_STEPS == 0:
            self._hot_set.observe(used[:, self.movable.place_of])

    def fetch_routing(self, batch: Batch) -> None:
        """Of a chunk that stays on the GPU. `catch_up` counts it."""
        hot = self._hot
        routing = hot.work.packet.routing(len(batch), hot.spec.expert_count)[-len(self._pinned) :]
        self._on_its_way = self._pinned[: routing.nbytes // 4]
        routing.get(stream=hot.gpu.stream, out=self._on_its_way, blocking=False)

    def catch_up(self) -> None:
        if self._on_its_way is not None:
            self._hot.gpu.synchronize()
            self.observe(self._on_its_way.reshape(-1, self._hot.spec.expert_count) > 0)
            self._on_its_way = None

    def choose(self, room: int) -> tuple[Move, int]:
        """With the most bytes that it will send."""
        size = self.movable.bytes_to_move(self._run)
        units = self._hot_set.proposals(self._candidates, max(0, room // size))
        self._hot_set.swap(*units)
        neurons = (self._run * np.stack(units)[..., None] + np.arange(self._run)).reshape(2, -1)
        places = self.movable.place_of[neurons[::-1]]
        return (self.movable, neurons.ravel(), places.ravel()), size * len(units[0])


class Swapper:
    """For the FFNs of one GPU."""

    def __init__(self, work: Workspace, traffic: Traffic) -> None:
        self._work, self._traffic = work, traffic
        self.followers: list[Follower] = []
        self._steps = self._round_first = 0
        self._round: Iterator[None] = iter(())
        self._half_done: Callable[[], None] | None = None

    def before(self, batch: Batch) -> None:
        if not self.followers:
            return
        self._work.gpu.use()
        self._complete()
        for follower in self.followers:
            follower.catch_up()
        if batch.mode == "prefill":  # it needs the ring
            return _finish(self._round)
        if self._steps % _STEPS_A_ROUND == 0:
            self._round = self._carry_out(self._choose())
        next(self._round, None)
        self._steps += 1

    def start_afresh(self) -> None:
        self._work.gpu.use()
        self._complete()
        _finish(self._round)
        self._steps = self._round_first = 0
        for follower in self.followers:
            movable = follower.movable
            follower.forget()
            moved = np.flatnonzero(movable.place_of != np.arange(len(movable.place_of)))
            count = max(1, self._work.uploader.run_bytes // 2 // movable.bytes_to_move(1))
            for neurons in np.split(moved, range(count, len(moved), count)):
                _finish(self._carry_out([(movable, neurons, neurons)] * bool(len(neurons))))

    def _choose(self) -> list[Move]:
        """The layers take turns."""
        moves, room = [], self._work.uploader.run_bytes
        for _ in self.followers[:_LAYERS_A_ROUND]:
            move, size = self.followers[self._round_first].choose(room - _PADDING)
            self._round_first = (self._round_first + 1) % len(self.followers)
            if size:
                moves.append(move)
                room -= size + _PADDING
        return moves

    def _carry_out(self, moves: list[Move]) -> Iterator[None]:
        """A step passes at each yield."""
        if not moves:
            return
        uploader, gathering = self._work.uploader, _gatherer.submit(_gather, moves)
        yield
        yield
        changes, parcel, starts = gathering.result()
        slot = uploader.send(parcel)
        self._traffic.slow_bytes += parcel.nbytes
        yield
        self._half_done = partial(self._put_in_place, changes, slot, starts)
        self._complete()

    def _complete(self) -> None:
        """If it is interrupted, the two devices disagree. So it is done again before any pass."""
        if self._half_done:
            self._half_done()
            self._half_done = None

    def _put_in_place(self, changes: Changes, slot: Slot, starts: list[list[int]]) -> None:
        for array, places, contents in changes.on_host:
            array[places] = contents
        with self._work.uploader.arrived(slot) as staged:
            for (table, places, _), (listed, rows) in zip(changes.on_gpu, starts, strict=True):
                targets = staged[listed:][: 4 * len(places)].view(np.int32)
                self._put(table, staged[rows:], len(places), targets)

    def _put(
        self, table: DeviceMatrix | DeviceArray, rows: DeviceArray, count: int, targets: DeviceArray
    ) -> None:
        if isinstance(table, DeviceMatrix):
            return self._work.uploader.repack(rows, count, table, targets)
        gpu, words = self._work.gpu, rows[: 4 * count].view(np.int32)
        grid = (-(-count // THREADS),)
        gpu.run([gpu.bind("scatter_words", grid, words, targets, count, table.view(np.int32))])


def _finish(steps: Iterator[None]) -> None:
    for _ in steps:
        pass


def _gather(moves: list[Move]) -> tuple[Changes, np.ndarray, list[list[int]]]:
    """With all that goes to the GPU as one parcel, and where each table's places and rows start."""
    total = Changes()
    for movable, neurons, places in moves:
        changes = movable.changes(neurons, places)
        total.on_host += changes.on_host
        total.on_gpu += changes.on_gpu
    arrays = [own for _, places, rows in total.on_gpu for own in (places.astype(np.int32), rows)]
    padded = [np.pad(own.ravel().view(np.uint8), (0, -own.nbytes % ALIGNMENT)) for own in arrays]
    starts = np.cumsum([0, *map(len, padded[:-1])]).reshape(-1, 2).tolist()
    return total, np.concatenate(padded), starts
