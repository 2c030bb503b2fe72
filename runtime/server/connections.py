"""Bounds on what connections may hold: files, time, and replies that nobody reads."""

import asyncio
import sys
import time
from contextlib import suppress
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

MOST_CONNECTIONS = 1000
LARGEST_HEAD = 2**16
HEAD_SECONDS = 10
UNREAD_SECONDS = 30
MOST_UNREAD = 64 * 2**20  # bytes, of all replies together
_READ_SIZE = 2**15  # asyncio's own reads are of 256 KiB, for every connection at once
_MOST_ON_WINDOWS = 450  # its `select` takes 512 sockets, and those being closed count too


def _files_allowed(wanted: int) -> int:
    """Raises this process's limit on open files as far towards `wanted` as it may."""
    if sys.platform == "win32":
        return min(wanted, 2 * _MOST_ON_WINDOWS)
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    except (OSError, ValueError):
        return soft
    return wanted


class Connections:
    """A server's open connections. Those that keep it waiting give way to the others."""

    def __init__(self) -> None:
        self.open, self.buffer = set[Connection](), memoryview(bytearray(_READ_SIZE))
        self.allow_for(0)

    def allow_for(self, completions: int) -> None:
        wanted = max(MOST_CONNECTIONS, 2 * completions)
        self.most = _files_allowed(2 * wanted) // 2  # the other half is for the model's files

    def add(self, connection: "Connection") -> None:
        if len(self.open) >= self.most:
            waiting = (one for one in self.open if one.unread or not one.being_answered)
            min(waiting, key=lambda one: (one.unread > 0, one.since), default=connection).drop()
        self.open.add(connection)

    def drop_stalled(self) -> None:
        now = time.monotonic()
        for connection in [one for one in self.open if one.has_stalled(now)]:
            connection.drop()
        readers = [one for one in self.open if one.unread]
        total = sum(one.unread for one in readers)
        for connection in sorted(readers, key=lambda one: one.since)[:-1]:
            if total > MOST_UNREAD:
                total -= connection.unread
                connection.drop()

    def drop_all(self) -> None:
        for connection in list(self.open):
            connection.drop()


class Connection(H11Protocol, asyncio.BufferedProtocol):
    def __init__(self, among: Connections, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._among, self._last_unread = among, 0
        self.since = time.monotonic()  # when the client last got anywhere

    @property
    def unread(self) -> int:
        return self.transport.get_write_buffer_size()

    @property
    def being_answered(self) -> bool:
        return self._has_request and not self.cycle.more_body

    @property
    def _has_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def has_stalled(self, now: float) -> bool:
        """A slow body is left to its visit, which answers it."""
        unread, before = self.unread, self._last_unread
        if unread != before:
            self.since, self._last_unread = now, unread
        if unread:
            return now > self.since + UNREAD_SECONDS
        return not self._has_request and now > self.since + HEAD_SECONDS

    def drop(self) -> None:
        self._among.open.discard(self)
        self.transport.abort()

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._among.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._among.open.discard(self)
        super().connection_lost(exc)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._among.buffer

    def buffer_updated(self, nbytes: int) -> None:
        if self.being_answered and len(self.conn.trailing_data[0]) > _READ_SIZE:
            self.shutdown()  # too many requests ahead: this one is the last
        else:
            self.data_received(bytes(self._among.buffer[:nbytes]))
        if self.being_answered:
            self.flow.resume_reading()  # only by reading is a hang-up seen
        elif self._has_request:
            self.since = time.monotonic()

    def on_response_complete(self) -> None:
        self.since = time.monotonic()
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        with suppress(h11.LocalProtocolError):  # another reply has begun
            super().send_400_response(msg)
        self.transport.close()
