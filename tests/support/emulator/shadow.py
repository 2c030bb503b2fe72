"""Repeats each of a card's launches on the emulator, from the same memory, to find a wrong one.

The suite holds the emulated kernels to their NumPy twins. So a kernel that differs here is one
that the card runs otherwise than the emulator reads it.
"""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
from hotcold.runtime.backends.gpu import driver, source
from hotcold.runtime.backends.gpu.card import Gpu

from .fake_cupy import Machine


def kind_of(architecture):
    if architecture.startswith("gfx"):
        return "wave64" if architecture.startswith("gfx9") else "pascal"
    capability = int(architecture.removeprefix("sm_"))
    return "ampere" if capability >= 80 else "turing" if capability >= 75 else "pascal"


def wrong_share(before, found, wanted):
    """Of the words that either wrote. Read as floats, packed halves and bytes differ as plainly."""
    before, found, wanted = (
        own[: own.size // 4 * 4].view(np.uint32) for own in (before, found, wanted)
    )
    written = (found != before) | (wanted != before)
    if not (unequal := (found != wanted)[written]).any():
        return 0.0
    with np.errstate(all="ignore"):
        found, wanted = (own[written].view(np.float32).astype(float) for own in (found, wanted))
        typical = np.median(np.nan_to_num(abs(wanted), posinf=0))
        close = abs(found - wanted) <= 0.01 * (abs(wanted) + typical)
    return float((unequal & ~close & ~(np.isnan(found) & np.isnan(wanted))).mean())


class Shadow:
    def __init__(self, architecture, note):
        self.note, self.card = note, driver.load()
        self.twin = Machine(2**40, kind=kind_of(architecture))
        self.module = self.twin.cupy.RawModule(code=source.source())
        self.stream = self.twin.cupy.cuda.Stream(non_blocking=True)
        self.allocations, self.launches, self.fault = [], 0, None

    def allocate(self, real, mirror, *arguments):
        made = real(*arguments)
        self.allocations.append((made.view(np.uint8), mirror(made.nbytes, np.uint8)))
        return made

    def launch(self, name, kernel, grid, block, arguments, shared_mem, stream):
        run = partial(kernel, grid, block, arguments, shared_mem=shared_mem, stream=stream)
        if self.fault:
            return run()
        self.launches += 1
        self.card.cupy.cuda.Device(0).synchronize()
        touched = {}
        mirrored = tuple(self._mirrored(argument, touched) for argument in arguments)
        before = [_read(own, stream) for own, _ in touched.values()]
        for (_, copy), values in zip(touched.values(), before, strict=True):
            _write(copy, values, self.stream)
        self.module.get_function(name)(
            grid, block, mirrored, shared_mem=shared_mem, stream=self.stream
        )
        self.stream.synchronize()
        self.note(name, "it crashed or never ended")
        try:
            run()
            stream.synchronize()
        except Exception as error:
            self._blame(name, f"it faults ({error})")
            raise
        for (own, copy), values in zip(touched.values(), before, strict=True):
            share = wrong_share(values, _read(own, stream), _read(copy, self.stream))
            if share > 0.01:
                return self._blame(name, f"{share:.0%} of what it writes differs, with grid {grid}")
        self.note(None, f"the search was cut short after {self.launches:,} sound launches")

    def _blame(self, name, fault):
        self.fault = name
        self.note(name, fault)

    def _mirrored(self, argument, touched):
        if not isinstance(argument, self.card.cupy.ndarray | np.uint64):
            return argument
        for index, (own, copy) in enumerate(self.allocations):
            if 0 <= (offset := _address(argument) - _address(own)) < own.nbytes:
                touched[index] = own, copy
                is_pinned = isinstance(copy, np.ndarray)
                return np.uint64(_address(copy) + offset) if is_pinned else copy[offset:]
        return None  # an empty view at the very end


def _address(value):
    if isinstance(value, np.uint64):
        return int(value)
    return value.ctypes.data if isinstance(value, np.ndarray) else value.data.ptr


def _read(array, stream):
    return array.copy() if isinstance(array, np.ndarray) else array.get(stream=stream)


def _write(array, values, stream):
    if isinstance(array, np.ndarray):
        array[:] = values
    else:
        array.set(values, stream=stream)


@contextmanager
def shadowed(architecture, note):
    """On the first GPU. `note` is told the kernel under suspicion, or None, and why."""
    shadow, compile_kernels = Shadow(architecture, note), driver.compile_kernels
    card, twin = shadow.card, shadow.twin

    def compile_shadowed(cupy):
        kernels = compile_kernels(cupy).items()
        return {name: partial(shadow.launch, name, kernel) for name, kernel in kernels}

    empty = partial(shadow.allocate, card.cupy.empty, twin.empty)
    pinned = partial(shadow.allocate, card.cupyx.empty_pinned, twin.empty_pinned)
    with (
        mock.patch.object(card.cupy, "empty", empty),
        mock.patch.object(card.cupyx, "empty_pinned", pinned),
        mock.patch.object(driver, "compile_kernels", compile_shadowed),
        mock.patch.object(Gpu, "repeat", Gpu.run),  # nothing can be read while a graph is captured
    ):
        yield shadow
