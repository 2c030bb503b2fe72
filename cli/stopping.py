"""Ctrl-C and SIGTERM end a command at any moment, quietly, with 128 plus the signal's number.

The command is unwound, which removes its temporary files. Where that cannot be done, or is slow,
the process just ends. Every stage is written to survive that. On Windows, which sends no SIGTERM,
Ctrl-Break takes its place.
"""

import gc
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import NoReturn

_PATIENCE_SECONDS = 1.5
_SIGNALS = signal.SIGINT, getattr(signal, "SIGBREAK", signal.SIGTERM)

_status = 0  # once a signal has come
_unwinding = True  # whether there is a command to unwind


@contextmanager
def on_signals() -> Iterator[None]:
    """For a process that is ours. The handlers stay, since exiting takes a while too."""
    global _unwinding
    # Python runs a handler only between bytecodes, but it writes to this socket at once.
    arrivals, wakeup = socket.socketpair()
    wakeup.setblocking(False)
    signal.set_wakeup_fd(wakeup.detach(), warn_on_full_buffer=False)
    threading.Thread(target=_enforce, args=[arrivals], name="hotcold-stop", daemon=True).start()
    report = sys.unraisablehook  # a `__del__` or a callback from C would swallow the exception
    sys.unraisablehook = lambda unraisable: _leave() if _status else report(unraisable)
    try:
        for number in _SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as in a shell's background jobs
                signal.signal(number, _stop)
        yield
    finally:
        _unwinding = False
        if _status:  # whatever error a library has made of it
            _leave()
        gc.freeze()  # or Python spends seconds collecting torch's objects, with no handlers left


@contextmanager
def ctrl_c_calls(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    """Meanwhile, Ctrl-C does not end the command."""
    wakeup, usual = signal.set_wakeup_fd(-1), signal.getsignal(signal.SIGINT)
    try:
        signal.signal(signal.SIGINT, handler)
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)


def discard(descriptor: int) -> None:
    """What is written to it from now on."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def _stop(number: int, frame: FrameType | None) -> None:
    global _status
    again, _status = _status, _status or 128 + number
    with suppress(OSError):
        if os.isatty(2):
            os.write(2, b"\n")  # past the ^C
        discard(2)
    if again or not _unwinding or _is_importing(frame):
        _leave()
    raise SystemExit(_status)


def _is_importing(frame: FrameType | None) -> bool:
    """Libraries then take an exception for a missing package, or abort in their C++."""
    callers = traceback.walk_stack(frame)
    return any(caller.f_code.co_name == "_find_and_load" for caller, _ in callers)


def _enforce(arrivals: socket.socket) -> None:
    """Ends a command that is deep in native code, such as the solver's, or has ignored `_stop`."""
    while arrived := arrivals.recv(1):
        if signal.getsignal(arrived[0]) is _stop:  # and not the server's handler
            time.sleep(_PATIENCE_SECONDS)
            _leave(128 + arrived[0])


def _leave(status: int = 0) -> NoReturn:
    try:
        if psutil := sys.modules.get("psutil"):  # whatever starts processes has imported it
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    child.terminate()
    finally:
        os._exit(_status or status)
