"""Our end of the line to one answer's worker: tokens go in, and masks come out."""

import os
import pickle
import select
import socket
import threading
import time
from concurrent.futures import Future
from contextlib import suppress

import numpy as np

from monolane.errors import MonolaneError, RequestError
from monolane.jobs import Mask
from monolane.text.grammar.worker import HEADER_BYTES, TOKEN, TOO_COMPLEX, Order, Status


class OutOfTimeError(RequestError):
    """The worker has used up the CPU time that its `Order` allowed."""


_ERRORS = {Status.REFUSED: RequestError, Status.OUT_OF_TIME: OutOfTimeError, Status.FAILED: MonolaneError}


class GrammarConstraint:
    """The engine's `Constraint`, once `compiled` is done. That includes the first mask, where a bad schema may fail."""

    def __init__(self, vocab: int, reply_bytes: int) -> None:
        self.compiled: Future[None] = Future()
        self.closed = False
        self._words = -(-vocab // 32)
        self._reply = bytearray(reply_bytes)
        self._received = 0
        self._mask: Mask | None = None
        self._unclosed: list[socket.socket] = []  # whichever thread pops the line from here closes it
        self._in_use = threading.RLock()  # a descriptor that is closed while in use may become another file's
        self._pid = os.getpid()

    def begin(self, line: socket.socket, order: Order) -> None:
        """Gives the worker at the other end its grammar, and waits for the first mask."""
        self._hang_up()  # on the worker of an earlier attempt
        self._line, self._news = line, select.poll()
        self._news.register(line, select.POLLIN)
        self._unclosed.append(line)
        if self.closed:
            self._hang_up()
        self._send(pickle.dumps(order))
        self.mask()

    def mask(self, wait_s: float | None = None) -> Mask | None:
        deadline_s = time.perf_counter() + (wait_s or 0)
        with self._in_use:
            while self._mask is None and not self.closed:
                if not self._news.poll(None if wait_s is None else max(0, deadline_s - time.perf_counter()) * 1000):
                    break
                self._receive()
        return self._mask

    def accept(self, token_id: int) -> None:
        self._mask = None
        self._send(TOKEN.pack(token_id))

    def close(self) -> None:
        """Ends the worker, whatever it is doing. Any thread may call this, any number of times."""
        self.closed = True
        if os.getpid() == self._pid:  # a fork of the user's program shares the line with its parent
            self._hang_up()

    def _hang_up(self) -> None:
        with suppress(IndexError):
            line = self._unclosed.pop()
            with suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)  # which also wakes a thread that waits on the line
            with self._in_use:
                line.close()

    def _send(self, data: bytes) -> None:
        with self._in_use, suppress(OSError):  # the worker has ended, and `mask` finds out why
            self._line.sendall(data, getattr(socket, "MSG_NOSIGNAL", 0))

    def _receive(self) -> None:
        count = 0
        with suppress(OSError):
            count = self._line.recv_into(memoryview(self._reply)[self._received :])
        if not count and not self.closed:
            raise RequestError(f"{TOO_COMPLEX}: llguidance crashed on it, as it does on a long chain of references")
        self._received += count
        if self._received < len(self._reply):
            return
        self._received = 0
        if (status := Status(self._reply[0])) is not Status.MASK:
            raise _ERRORS[status](self._reply[HEADER_BYTES:].rstrip(b"\0").decode(errors="replace"))
        self._mask = np.frombuffer(self._reply, np.int32, self._words, HEADER_BYTES).copy()
