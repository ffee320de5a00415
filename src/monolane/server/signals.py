"""Makes sure that SIGTERM and Ctrl-C end the process, whatever its threads are doing."""

import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Self

log = logging.getLogger(__name__)

EXIT_S = 10.0  # for an orderly exit; after that the process ends without waiting for its threads

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Terminated(BaseException):
    """SIGTERM came within `Signals.interrupting`. It is no `Exception`, so that nothing takes it for a fault."""


class Signals:
    """For the main thread.

    Python runs a signal's handler only once the main thread is back from native code, such as a compiler. So a thread
    of its own hears of signals through the wake-up descriptor. It calls `on_signal`, and ends the process if the
    `with` block outlasts the drain by `EXIT_S`.
    """

    def __init__(self, on_signal: Callable[[], None], drain_s: float) -> None:
        self._on_signal = on_signal
        self._drain_s = drain_s
        self._interrupting = False
        self._exit_status = 0
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        watcher = threading.Thread(target=self._watch, args=(reader,), name="monolane-signals", daemon=True)
        watcher.start()
        self._undo.callback(watcher.join)
        self._undo.callback(self._writer.close)
        self._undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(self._writer.fileno()))
        for number in _SIGNALS:
            self._undo.callback(signal.signal, number, signal.signal(number, self._handle))
        return self

    def __exit__(self, *error: object) -> None:
        self._undo.close()

    @contextmanager
    def interrupting(self) -> Iterator[None]:
        """Within this, a signal also raises in the main thread: `KeyboardInterrupt` as usual, or `Terminated`."""
        self._interrupting = True
        try:
            yield
        finally:
            self._interrupting = False

    def exit_soon(self, status: int) -> None:
        """Starts the time limit now, with the status that the process gets if it runs out."""
        self._exit_status = status
        self._writer.send(b"\0")

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._interrupting:
            self._interrupting = False  # a second signal must not break into the cleaning up after the first
            raise KeyboardInterrupt if number == signal.SIGINT else Terminated

    def _watch(self, reader: socket.socket) -> None:
        deadline_s: float | None = None
        with reader:
            while True:
                reader.settimeout(None if deadline_s is None else max(deadline_s - time.monotonic(), 0.001))
                try:
                    news = reader.recv(1)
                except TimeoutError:
                    self._exit()
                if not news:
                    return
                soon_s = time.monotonic() + EXIT_S
                if news[0] in _SIGNALS:
                    drains = deadline_s is None and not self._interrupting
                    deadline_s = soon_s + self._drain_s if drains else min(deadline_s or soon_s, soon_s)
                    self._on_signal()
                elif news == b"\0":
                    deadline_s = min(deadline_s or soon_s, soon_s)

    def _exit(self) -> None:
        # The log may be what is stuck, on a pipe that nobody reads.
        message = f"Some work did not end within {EXIT_S:g} seconds, so the process ends without it"
        last_words = threading.Thread(target=log.warning, args=(message,), daemon=True)
        last_words.start()
        last_words.join(1)
        os._exit(self._exit_status)
