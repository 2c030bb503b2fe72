"""The calls of Windows that Python does not offer. Import this only there."""

import ctypes
import msvcrt
import os
import sys
import threading
import weakref
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPVOID
from pathlib import Path
from typing import Any

import numpy as np

assert sys.platform == "win32"  # which also tells mypy

_GENERIC_READ, _SHARE_READ, _OPEN_EXISTING, _INVALID_HANDLE = 2**31, 1, 3, HANDLE(-1).value
# Without OVERLAPPED, the reads of one handle take turns.
OVERLAPPED, NO_BUFFERING = 2**30, 2**29
_END_OF_FILE, _PENDING = 38, 997
_PROCESSOR_CORES = 0

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)


def _function(name: str, result: Any, *parameters: Any) -> Any:
    function = _kernel[name]
    function.restype, function.argtypes = result, parameters
    return function


_create_file = _function("CreateFileW", HANDLE, LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE)
_read_file = _function("ReadFile", BOOL, HANDLE, LPVOID, DWORD, LPVOID, LPVOID)
_await_read = _function("GetOverlappedResult", BOOL, HANDLE, LPVOID, LPVOID, BOOL)
_create_event = _function("CreateEventW", HANDLE, LPVOID, BOOL, BOOL, LPCWSTR)
_close = _function("CloseHandle", BOOL, HANDLE)
_unlock = _function("VirtualUnlock", BOOL, LPVOID, ctypes.c_size_t)
_frequency = _function("QueryPerformanceFrequency", BOOL, LPVOID)
_topology = _function("GetLogicalProcessorInformationEx", BOOL, DWORD, LPVOID, LPVOID)


def _last_error(path: Path | None = None) -> OSError:
    code = ctypes.get_last_error()
    return OSError(None, ctypes.FormatError(code).rstrip(". "), path and str(path), code)


def open_to_read(path: Path, flags: int = 0) -> int:
    """A descriptor. Until it is closed, no program can write to the file, rename or delete it."""
    handle = _create_file(str(path), _GENERIC_READ, _SHARE_READ, None, _OPEN_EXISTING, flags, None)
    if handle == _INVALID_HANDLE:
        raise _last_error(path)
    return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)


class _Overlapped(ctypes.Structure):
    _fields_ = (("status", LPVOID * 2), ("offset", ctypes.c_uint64), ("event", HANDLE))


class _Request:
    """One thread's, with an event of its own: the file's would be set by any thread's read."""

    def __init__(self) -> None:
        if not (event := _create_event(None, True, False, None)):
            raise _last_error()
        weakref.finalize(self, _close, event).atexit = False
        self.overlapped, self.count = _Overlapped(event=event), DWORD()


_own = threading.local()


def read_at(descriptor: int, target: np.ndarray, offset: int) -> int:
    """As `os.preadv` does, on any number of threads at once."""
    if not (request := getattr(_own, "request", None)):
        request = _own.request = _Request()
    request.overlapped.offset = offset
    handle, overlapped = msvcrt.get_osfhandle(descriptor), ctypes.byref(request.overlapped)
    ended = _read_file(handle, target.ctypes.data, min(target.nbytes, 2**30), None, overlapped)
    begun = ended or ctypes.get_last_error() == _PENDING
    if begun and _await_read(handle, overlapped, ctypes.byref(request.count), True):
        return request.count.value
    if ctypes.get_last_error() == _END_OF_FILE:
        return 0
    raise _last_error()


def release_pages(memory: np.ndarray) -> None:
    """Unlocking pages that were never locked takes them out of the working set."""
    _unlock(memory.ctypes.data, memory.nbytes)


def address_of(name: str) -> int:
    """Of one of kernel32's functions, for native code to call."""
    return ctypes.cast(_kernel[name], LPVOID).value or 0


def ticks_per_second() -> int:
    """Of QueryPerformanceCounter."""
    _frequency(ctypes.byref(count := ctypes.c_int64()))
    return count.value


def core_records() -> bytes:
    """A SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX for each physical core, or nothing."""
    _topology(_PROCESSOR_CORES, None, ctypes.byref(size := DWORD()))
    records = ctypes.create_string_buffer(size.value)
    return records.raw if _topology(_PROCESSOR_CORES, records, ctypes.byref(size)) else b""
