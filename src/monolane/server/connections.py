"""Accepting connections, and closing those that only take up a file descriptor.

uvicorn has no time limit before a connection's first request, nor for a reply that is not read. And when descriptors
run out, asyncio's own accept loop logs a traceback for every place in the backlog, every second.
"""

import asyncio
import logging
import math
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from uvicorn.protocols.http.h11_impl import H11Protocol

from monolane.server.options import MAX_UNREAD_S

log = logging.getLogger(__name__)

FIRST_REQUEST_S = 30  # for a new connection to send its request's headers
KEEP_ALIVE_S = 120  # longer than clients keep an idle connection, so that none sends on one that we are closing
UNSENT_S = 2 * MAX_UNREAD_S  # the request was cancelled halfway through this, and its error may still be read
MAX_CONNECTIONS = 4096

_SPARE_FILES = 1024  # for the model's files, and for each request's grammar and spooled reply
_MOMENT_S = 0.25  # a connection that has been idle for less may have a request on its way
_RETRY_S = 0.05
_WARN_AGAIN_S = 60


class Connection(H11Protocol):
    """Always h11, even where httptools is installed, which sets no limit on the size of headers."""

    idle_since_s = math.inf
    _unsent_bytes = 0
    _sending_since_s = math.inf

    def on_response_complete(self) -> None:
        self.idle_since_s = time.monotonic()
        super().on_response_complete()

    def idle_s(self, now_s: float) -> float:
        """How long it has been waiting for a request. Part of a request's headers is no request."""
        busy = (self.cycle and not self.cycle.response_complete) or self.transport.get_write_buffer_size()
        return 0 if busy else now_s - self.idle_since_s

    def unsent_s(self, now_s: float) -> float:
        """How long the client has taken none of what waits for it, as far as the calls to this can tell."""
        unsent_bytes = self.transport.get_write_buffer_size()
        if not unsent_bytes or unsent_bytes != self._unsent_bytes:
            self._sending_since_s = now_s
        self._unsent_bytes = unsent_bytes
        return now_s - self._sending_since_s


class Connections:
    """The open connections of one server. All of it runs on the event loop."""

    def __init__(self, new_connection: Callable[[], Connection], open_connections: set[Connection]) -> None:
        self._new_connection = new_connection
        self._open = open_connections  # uvicorn's set, which a connection joins and leaves by itself
        self._opening: set[asyncio.Task[None]] = set()
        self._limit = _connection_limit()
        self._warned_s = -math.inf

    async def accept(self, listener: socket.socket) -> None:
        """Runs until it is cancelled. While there is no room, new clients wait in the listener's backlog."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            if len(self._open) + len(self._opening) >= self._limit:
                await self._make_room(f"the limit of {self._limit} is reached")
                continue
            try:
                accepted, _ = await loop.sock_accept(listener)
            except ConnectionError:  # the client gave up while it waited
                continue
            except OSError as error:
                await self._make_room(str(error.strerror).lower())
                continue
            task = asyncio.create_task(self._open_one(accepted))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    def close_overdue(self, *, draining: bool) -> None:
        """While the server drains, no connection is kept alive, so that clients find another replica."""
        now_s = time.monotonic()
        for connection in list(self._open):
            limit_s = FIRST_REQUEST_S if connection.cycle is None else _MOMENT_S if draining else KEEP_ALIVE_S
            if connection.idle_s(now_s) > limit_s or connection.unsent_s(now_s) > UNSENT_S:
                connection.transport.abort()

    def close_all(self) -> None:
        for connection in list(self._open):
            connection.transport.abort()

    async def _open_one(self, accepted: socket.socket) -> None:
        connection = self._new_connection()
        connection.idle_since_s = time.monotonic()
        try:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, accepted)
        except OSError:  # it was reset in the meantime
            accepted.close()

    async def _make_room(self, cause: str) -> None:
        """Closes an idle connection: one that never sent a request if possible, and of those the oldest."""
        now_s = time.monotonic()
        idle = [connection for connection in self._open if connection.idle_s(now_s) > _MOMENT_S]
        if idle:
            min(idle, key=lambda connection: (connection.cycle is not None, connection.idle_since_s)).transport.abort()
        if now_s - self._warned_s > _WARN_AGAIN_S:
            self._warned_s = now_s
            log.warning("No room for more connections: %s. Idle ones are closed, and new ones wait", cause)
        await asyncio.sleep(0 if idle else _RETRY_S)


def allow_more_files() -> None:
    """Raises the process's soft limit on open files, which is often 1,024, as far as the server can use it."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 2 * MAX_CONNECTIONS if hard == resource.RLIM_INFINITY else min(2 * MAX_CONNECTIONS, hard)
        if 0 <= soft < wanted:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _connection_limit() -> int:
    if sys.platform == "win32":
        return MAX_CONNECTIONS
    import resource

    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if files == resource.RLIM_INFINITY:
        return MAX_CONNECTIONS
    return min(MAX_CONNECTIONS, files - min(_SPARE_FILES, files // 2))
