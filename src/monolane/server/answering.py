"""Runs a request's turns, and sends what its dialect makes of their events."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from monolane.engine.engine import MAX_QUEUE
from monolane.errors import ContextOverflowError
from monolane.llm.events import Event, Finished, Started, Stats, Tokens
from monolane.llm.generation import Generation
from monolane.server.dialects.protocol import Translation
from monolane.server.feed import Feed
from monolane.server.metrics import TurnMetrics
from monolane.server.service import Service
from monolane.server.spool import json_pieces
from monolane.server.wire import Wire
from monolane.server.workers import Pool

T = TypeVar("T")

_MAX_TOGETHER = 8  # of one request's answers: a pass has no more columns, and the rest of the queue is for others
_LIGHT_TOKENS = 256  # with 20 logprobs each, the event loop can write so many in a few milliseconds
_BEHIND_S = 0.1  # after a pause this long, hundreds of tokens may be waiting to be parsed

Batches = list[tuple[int, list[Event]]]
"""The new events of each turn that has any, with the turn's index."""


class Answering:
    def __init__(self, service: Service, translation: Translation, feed: Feed, wire: Wire, pool: Pool) -> None:
        """`pool` renders and tokenises the prompts."""
        self._service = service
        self._translation = translation
        self._reply = translation.reply
        self._feed = feed
        self._wire = wire
        self._pool = pool
        self._running: dict[int, Generation] = {}
        self._metrics: dict[int, TurnMetrics] = {}
        self._written_tokens = 0
        self.stats: Stats | None = None  # of the answer that finished last

    async def run(self) -> None:
        translation = self._translation
        indices = range(len(translation.turns))
        try:
            for first in indices[:: translation.together]:
                await self._run_group(deque(indices[first : first + translation.together]))
        except ContextOverflowError:
            if translation.streamed and translation.overflow_is_an_event:
                await self._open_stream()
            raise
        finally:
            self._feed.stop_listening()
            for generation in self._running.values():
                generation.cancel()
        finish = partial(self._call, heavy=self._written_tokens > _LIGHT_TOKENS)
        if translation.streamed:
            await self._wire.write(await finish(self._reply.close), last=True)
        else:
            await self._wire.send_json(json_pieces(await finish(self._reply.whole)), finish)

    async def _run_group(self, waiting: deque[int]) -> None:
        """The first turn runs alone until it has started, so that the others find their prompt in the cache."""
        feed = self._feed
        await self._start(waiting.popleft())
        if self._translation.streamed:
            await self._open_stream()
        polled_s = time.monotonic()
        while self._running:
            feed.listen()
            batches = await self._call(self._poll, heavy=time.monotonic() - polled_s > _BEHIND_S)
            polled_s = time.monotonic()
            if not batches:
                await feed.wait_for_news(self._wire.sent_s)
                polled_s = time.monotonic()
                await self._ping_if_due()
                continue
            feed.stop_listening()
            await self._pass_on(batches)
            while waiting and self._has_room():
                await self._start(waiting.popleft())
            if self._running:
                await self._ping_if_due()  # a dialect may hold text back for long, as with hidden reasoning
                await feed.wait_for_more()

    def _has_room(self) -> bool:
        if not self._running:
            return True
        status = self._service.pipeline.engine.status()
        return len(self._running) < _MAX_TOGETHER and status.running + status.waiting < MAX_QUEUE // 2

    async def _start(self, index: int) -> None:
        start = partial(self._service.pipeline.submit, self._translation.turns[index], self._feed.wake)
        generation = await self._feed.within(None, lambda: self._pool.run(start, discard=Generation.cancel))
        self._running[index] = generation
        self._metrics[index] = TurnMetrics(self._service.metrics)
        await self._feed.result(generation.compiled)  # a grammar that is refused still gets a status of its own

    def _poll(self) -> Batches:
        return [(index, events) for index, generation in self._running.items() if (events := generation.poll())]

    async def _pass_on(self, batches: Batches) -> None:
        def frames_of_batches() -> str:
            for index, events in batches:
                self._metrics[index].observe(events)
            return "".join(self._reply.feed(index, events) for index, events in batches)

        tokens = sum(_tokens_to_write(events, self._translation.repeats_prompt) for _, events in batches)
        self._written_tokens += tokens
        frames = await self._call(frames_of_batches, heavy=tokens > _LIGHT_TOKENS)
        for index, events in batches:
            if isinstance(last := events[-1], Finished):
                self.stats = last.stats
                del self._running[index], self._metrics[index]
        if self._translation.streamed and frames:
            await self._wire.write(frames)

    async def _open_stream(self) -> None:
        if not self._wire.begun:
            await self._wire.open_stream()
            await self._wire.write(self._reply.open())

    async def _ping_if_due(self) -> None:
        if self._feed.ping_is_due(self._wire.sent_s):
            if self._translation.streamed:
                await self._wire.write(self._reply.ping())
            else:
                self._wire.sent_s = time.monotonic()

    async def _call(self, work: Callable[[], T], *, heavy: bool) -> T:
        """Light work is not worth the hop to another thread, which would delay every token."""
        if not heavy:
            return work()
        return await self._feed.within(None, lambda: self._service.workers.replies.run(work))


def _tokens_to_write(events: Sequence[Event], repeats_prompt: bool) -> int:
    generated = sum(len(event.tokens) for event in events if isinstance(event, Tokens))
    return generated + sum(len(event.prompt_ids) for event in events if repeats_prompt and isinstance(event, Started))
