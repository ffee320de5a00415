"""The three ways to read a batch: whole, as a stream, and as a stream for asyncio."""

import asyncio
import functools
from collections import defaultdict
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from monolane.llm.batch import Batch, Place
from monolane.llm.events import Event
from monolane.llm.output import Delta, Deltas, Output, output_of
from monolane.llm.request import Completion


def outputs(batch: Batch) -> list[Output]:
    events: dict[Place, list[Event]] = defaultdict(list)
    for place, fresh in _read(batch, _start(batch)):
        events[place] += fresh
    results = []
    for index, turn in enumerate(batch.turns):
        prompt = turn.input.prompt if isinstance(turn.input, Completion) else None
        answers = [events.pop((index, sample)) for sample in range(turn.params.n)]
        results.append(output_of(*answers, prompt=prompt if isinstance(prompt, str) else None))
    return results


class Stream(Generator[Delta, None, None]):
    """Unlike a plain generator, it can be closed while another thread waits for its next item."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        deltas = Deltas()
        self._deltas = (deltas.of(sample, events) for (_, sample), events in _read(batch, _start(batch)))
        self._closed = False

    def send(self, value: None) -> Delta:
        if self._closed:
            raise StopIteration
        return next(self._deltas)

    def throw(self, *error: Any) -> Delta:
        self.close()
        return super().throw(*error)

    def close(self) -> None:
        self._closed = True
        self._batch.cancel()


async def async_stream(batch: Batch) -> AsyncGenerator[Delta, None]:
    loop, news, deltas = asyncio.get_running_loop(), asyncio.Event(), Deltas()

    def wake() -> None:
        if not news.is_set():  # waking the loop is a system call, on the engine's thread
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(news.set)

    try:
        await asyncio.to_thread(batch.start, wake)  # rendering and tokenising a long prompt would hold the loop up
        while not batch.over:
            await news.wait()
            news.clear()
            for (_, sample), events in batch.poll():
                yield deltas.of(sample, events)
            if batch.has_room:
                await asyncio.to_thread(batch.fill)
    finally:
        batch.cancel()


def _start(batch: Batch) -> SimpleQueue[None]:
    """Returns the queue that gets an item whenever the batch has news."""
    news: SimpleQueue[None] = SimpleQueue()
    try:
        batch.start(functools.partial(news.put, None))
        batch.wait_for_grammars()
    except BaseException:
        batch.cancel()
        raise
    return news


def _read(batch: Batch, news: SimpleQueue[None]) -> Iterator[tuple[Place, list[Event]]]:
    """Leaving early, as by Ctrl-C, cancels the work."""
    try:
        while not batch.over:
            for _ in range(max(1, news.qsize())):
                news.get()
            yield from batch.poll()
            batch.fill()
    finally:
        batch.cancel()
