"""Carries a request's events from the engine's thread to the event loop, in as few steps as feel instant."""

import asyncio
import copy
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

from monolane.engine import Engine

T = TypeVar("T")

# A chunk for each token would take the GIL from the engine 3,000 times a second, and cost clients that parse a call's
# arguments anew at every delta quadratic time.
MERGE_S = 0.004
PING_S = 5.0  # well below the idle limits of clients and proxies


class Feed:
    """One request's view of the engine. `wake` is for the engine's thread; the rest is for the event loop."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._loop = asyncio.get_running_loop()
        self._news = asyncio.Event()
        self._listening = False
        self._interruption: Exception | None = None
        self._deadline: asyncio.Timeout | None = None

    def wake(self) -> None:
        # Waking the loop is a system call, so while tokens flow the loop goes by its clock. An engine that has just
        # run out of work has time for it, and the end of a short answer should not wait for the clock.
        if self._listening or not self._engine.status().running:
            self._listening = False
            self._set_soon(self._news)

    def interrupt(self, error: Exception) -> None:
        """Makes `listen`, `within` and `result` raise this."""
        self._interruption = self._interruption or error
        self._news.set()
        if self._deadline and not self._deadline.expired():
            self._deadline.reschedule(0)

    async def within(self, limit_s: float | None, work: Callable[[], Awaitable[T]]) -> T:
        """Does the work, but not past the limit (`TimeoutError`) or an interruption, which both cancel it."""
        self._check()
        try:
            async with asyncio.timeout(limit_s) as self._deadline:
                return await work()
        except TimeoutError as timeout:
            raise self._interruption or timeout from None
        finally:
            self._deadline = None

    async def result(self, future: Future[T]) -> T:
        """Waits for another thread's future. An interruption leaves the future alone."""
        if not future.done():
            done = asyncio.Event()
            future.add_done_callback(lambda _: self._set_soon(done))
            await self.within(None, done.wait)
        if error := future.exception():
            raise copy.copy(error)  # the future would keep its own error's traceback, and with it the whole request
        return future.result()

    def listen(self) -> None:
        """Comes before each poll, so that no token can fall between the poll and the wait after it."""
        self._news.clear()
        self._check()
        self._listening = True

    async def wait_for_news(self, sent_s: float) -> None:
        """After a poll that gave nothing: until there is something, or a ping is due."""
        await self._wait(sent_s + PING_S - time.monotonic())

    async def wait_for_more(self) -> None:
        """After a poll that gave something: long enough for the next tokens to share a chunk."""
        self._listening = False
        await self._wait(MERGE_S)

    def stop_listening(self) -> None:
        self._listening = False

    def close(self) -> None:
        """Lets go of the interruption, whose traceback holds the whole request while the engine holds `wake`."""
        self._interruption = None

    @staticmethod
    def ping_is_due(sent_s: float) -> bool:
        return time.monotonic() - sent_s >= PING_S

    def _check(self) -> None:
        if self._interruption:
            raise self._interruption

    def _set_soon(self, event: asyncio.Event) -> None:
        with suppress(RuntimeError):  # a slow pass can outlast the server, and with it the loop
            self._loop.call_soon_threadsafe(event.set)

    async def _wait(self, limit_s: float) -> None:
        if self._news.is_set():
            await asyncio.sleep(0)  # or a request that always has news would keep the loop to itself
        with suppress(TimeoutError):
            async with asyncio.timeout(limit_s):
                await self._news.wait()
