"""The cold neurons of one layer that were used last."""

import numpy as np

from ..cpu.copying import copy_rows


class NeuronCache:
    def __init__(self, rows: np.ndarray, slots: int, choosy: bool = False) -> None:
        """`rows` is where the layer's neurons are read to, and where hits are put back.

        If `choosy`, it takes in only a neuron that is read for two tokens in a row.
        """
        self.rows, self.kept = rows, np.zeros((slots, rows.shape[1]), np.uint8)
        self.slot_of, self.neuron_of = np.full(len(rows), -1), np.full(slots, -1)
        self.last_used, self.clock = np.zeros(slots, np.int64), 0
        self.choosy, self.last_read = choosy, np.full(len(rows), -2)

    def holds(self, neurons: np.ndarray) -> np.ndarray:
        return self.slot_of[neurons] >= 0

    def restore(self, neurons: np.ndarray) -> None:
        slots, self.clock = self.slot_of[neurons], self.clock + 1
        self.last_used[slots] = self.clock
        copy_rows(self.kept, slots, self.rows, neurons)

    def admit(self, neurons: np.ndarray) -> None:
        """In place of the least recently used. If they are too many, the hottest are taken."""
        if self.choosy:
            again = self.last_read[neurons] == self.clock - 1
            self.last_read[neurons], neurons = self.clock, neurons[again]
        oldest = np.argsort(self.last_used, kind="stable")
        slots = oldest[self.last_used[oldest] < self.clock][: len(neurons)]
        neurons, evicted = neurons[: len(slots)], self.neuron_of[slots]
        # In this order, an interruption leaves no neuron listed with another's bytes.
        self.slot_of[evicted[evicted >= 0]] = -1
        copy_rows(self.rows, neurons, self.kept, slots)
        self.neuron_of[slots], self.last_used[slots] = neurons, self.clock
        self.slot_of[neurons] = slots
