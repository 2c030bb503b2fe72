"""Linux's asynchronous reads, through which one thread keeps hundreds under way.

Python's threads would spend longer on the GIL than a read takes. io_uring would do too, but
containers commonly forbid it.
"""

import ctypes
import errno
import os
import platform
import sys
import weakref

import numpy as np

_SYSTEM_CALLS = {
    "x86_64": {"setup": 206, "destroy": 207, "collect": 208, "submit": 209},
    "aarch64": {"setup": 0, "destroy": 1, "collect": 4, "submit": 2},
}
_DEPTH, _AT_ONCE = 256, 64  # the disk starts on each lot while the next is being submitted
# struct iocb and struct io_event, in <linux/aio_abi.h>. An opcode of zero is a read.
_REQUEST = np.dtype(
    {
        "names": ["tag", "descriptor", "address", "length", "offset"],
        "formats": ["i8", "u4", "i8", "i8", "i8"],
        "offsets": [0, 20, 24, 32, 40],
        "itemsize": 64,
    }
)
_EVENT = np.dtype([(name, "i8") for name in ("tag", "request", "result", "unused")])


def _call(name: str, *arguments: int) -> int:
    words = map(ctypes.c_long, (_SYSTEM_CALLS[platform.machine()][name], *arguments))
    if (result := _libc.syscall(*words)) >= 0:
        return result
    if (number := ctypes.get_errno()) == errno.EINTR:
        return 0
    raise OSError(number, os.strerror(number))


_libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else ctypes.pythonapi


def _destroy(context: int, _targets: object) -> None:
    _call("destroy", context)  # which waits


class Queue:
    def __init__(self, targets: object = None) -> None:
        """`targets` are kept alive until the last read into them has ended."""
        context = ctypes.c_long(0)
        _call("setup", _DEPTH, ctypes.addressof(context))
        self.context = context.value
        weakref.finalize(self, _destroy, self.context, targets).atexit = False

    def for_native_code(self) -> dict[str, int]:
        numbers = _SYSTEM_CALLS[platform.machine()]
        function = ctypes.cast(_libc.syscall, ctypes.c_void_p).value or 0
        calls = {name: numbers[name] for name in ("submit", "collect")}
        return {"context": self.context, "system_call": function} | calls

    def read(self, descriptor: int, reads: np.ndarray, origin: int) -> np.ndarray:
        """Each [offset, length] goes to the address `origin` + offset.

        Returns how many bytes each has read, which is zero or less for one that failed.
        """
        requests, events = np.zeros(len(reads), _REQUEST), np.zeros(len(reads), _EVENT)
        requests["tag"], requests["descriptor"] = np.arange(len(reads)), descriptor
        requests["offset"], requests["length"] = reads.T
        requests["address"] = origin + reads[:, 0]
        pointers = requests.ctypes.data + _REQUEST.itemsize * np.arange(len(reads))
        total, sent, done = len(reads), 0, 0
        while done < total:
            count = min(_AT_ONCE, total - sent)
            if count and sent - done + count <= _DEPTH:
                try:
                    sent += _call("submit", self.context, count, pointers[sent:].ctypes.data)
                except OSError:
                    total = sent  # those under way must still end before their memory is reused
            else:
                least, most = _AT_ONCE if count else sent - done, sent - done
                done += _call("collect", self.context, least, most, events[done:].ctypes.data, 0)
        results = np.zeros(len(reads), np.int64)
        results[events["tag"][:done]] = events["result"][:done]
        return results


def open_queue(targets: object = None) -> Queue | None:
    if sys.platform != "linux" or platform.machine() not in _SYSTEM_CALLS or sys.maxsize < 2**32:
        return None
    try:
        return Queue(targets)
    except OSError:
        return None
