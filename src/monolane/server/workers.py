"""Threads for what would hold up the event loop: parsing, rendering, tokenising and writing large replies."""

import asyncio
import contextvars
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


class Pool:
    """Work waits on the event loop until a thread is free, so a request that is dropped leaves nothing in a queue."""

    def __init__(self, name: str, threads: int) -> None:
        self.name = name
        self._threads = threads
        self._executor = ThreadPoolExecutor(threads, thread_name_prefix=f"monolane-{name}")
        self._free = asyncio.Semaphore(threads)
        self._started_s: dict[Future[Any], float] = {}

    @property
    def wedged_s(self) -> float:
        """How long every thread has been busy with the same piece of work. Any thread may ask."""
        started_s = list(self._started_s.values())
        return time.monotonic() - max(started_s) if len(started_s) == self._threads else 0.0

    async def run(self, work: Callable[[], T], discard: Callable[[T], object] | None = None) -> T:
        """If the caller is cancelled after the work has begun, the result goes to `discard`."""
        loop = asyncio.get_running_loop()

        def release(future: Future[T]) -> None:
            del self._started_s[future]
            with suppress(RuntimeError):  # the work can outlast the server, and with it the loop
                loop.call_soon_threadsafe(self._free.release)

        def discard_result(future: Future[T]) -> None:
            if discard and not future.cancelled() and not future.exception():
                discard(future.result())

        await self._free.acquire()
        future = self._executor.submit(contextvars.copy_context().run, work)
        self._started_s[future] = time.monotonic()
        future.add_done_callback(release)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            future.add_done_callback(discard_result)
            raise

    def close(self, *, wait: bool) -> None:
        self._executor.shutdown(wait=wait)


class Workers:
    """A request's work grows with its body, so bodies wait only behind others of about their own size."""

    def __init__(self) -> None:
        self._small = Pool("small-requests", 8)
        self._medium = Pool("medium-requests", 8)  # an agent's history, which is slow only when first tokenised
        self._large = Pool("large-requests", 2)  # tokenising one of these can take a gigabyte
        self.replies = Pool("large-replies", 4)
        self.pools = (self._small, self._medium, self._large, self.replies)

    def for_body(self, size_bytes: int) -> Pool:
        return self._small if size_bytes <= 64 << 10 else self._medium if size_bytes <= 2 << 20 else self._large
