"""An emulated card for all of a process. A rehearsal installs it in each, as Python starts."""

import sys

from hotcold.pipeline.bench import machine
from hotcold.runtime.backends.gpu import driver
from hotcold.runtime.loading import checking

from .fake_cupy import GUARD, Machine


class LastingMachine(Machine):
    """It outlives its models, so it takes their memory back and tells how much is left."""

    def __init__(self, size):
        super().__init__(size)
        self.cupy.cuda.runtime.memGetInfo = lambda: (size - self._collect(), size)

    def empty(self, shape, dtype=float):
        self._collect()
        return super().empty(shape, dtype)

    def _collect(self):
        # A view refers to its block, as do the list, the loop and this call.
        self.blocks[:] = [block for block in self.blocks if sys.getrefcount(block) > 3]
        self.allocated[0] = sum(block.size - 2 * GUARD for block in self.blocks)
        return self.allocated[0]


def install():
    card = LastingMachine(2**33)
    driver.load = lambda: card
    checking._PATIENCE_SECONDS *= 5
    machine.SHAPE = (256, 512, 1)
