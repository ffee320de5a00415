"""One turn under way. The engine's thread only queues its updates; the caller's thread makes events of them."""

import queue
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from monolane.engine import Engine, Request, Update
from monolane.errors import MonolaneError
from monolane.jobs import Token
from monolane.llm.events import Event, Finished, Started, Stats, Tokens
from monolane.llm.meter import Meter
from monolane.llm.submission import Submission
from monolane.text.answer import Answer


class Generation:
    """One thread at a time may poll or iterate it. Any thread may cancel it."""

    def __init__(
        self, engine: Engine, request: Request, answer: Answer | None, meter: Meter, wake: Callable[[], None] | None
    ) -> None:
        self._request = request
        self._answer = answer  # None without a tokenizer
        self._meter = meter
        self._started = False
        self._over = False
        self._error: MonolaneError | None = None
        updates: queue.SimpleQueue[Update] = queue.SimpleQueue()
        self._updates = updates

        def on_update(update: Update) -> None:
            updates.put(update)
            if wake is not None:
                wake()

        self._on_update = on_update
        self._ticket = Submission(engine, request, on_update)
        self.compiled = self._ticket.accepted  # done when any grammar has compiled; it raises if the turn is refused
        self._release = weakref.finalize(self, self._ticket.cancel)  # nobody could read the answer any more

    @property
    def stats(self) -> Stats:
        """Of the tokens read so far."""
        return self._meter.stats()

    def poll(self) -> list[Event]:
        """The events since the last call, without waiting. A failed request raises once its tokens have been read."""
        return self._read([])

    def __iter__(self) -> Iterator[Event]:
        for events in self.batches():
            yield from events

    def batches(self) -> Iterator[list[Event]]:
        """Waits for events, and gives those that are there together. Leaving early, as by Ctrl-C, cancels the work."""
        try:
            while not self._over:
                if events := self._read([] if self._error else [self._updates.get()]):
                    yield events
        finally:
            self.cancel()

    def cancel(self) -> None:
        """Stops the work. No more events follow, not even `Finished`."""
        was_over, self._over = self._over, True
        # This also unregisters the finalizer, which would keep us alive through the traceback of a refusal.
        self._release()
        if not was_over:
            self._updates.put(Update(time_s=time.perf_counter(), finish="cancelled"))  # frees a waiting reader

    def _read(self, updates: list[Update]) -> list[Event]:
        if self._over:
            return []
        updates += [self._updates.get_nowait() for _ in range(self._updates.qsize())]
        events: list[Event] = []
        tokens: list[Token] = []
        finished = None
        for update in updates:
            if not self._started and update.tokens:
                self._started = True
                events.append(
                    Started(
                        prompt_ids=self._request.prompt,
                        cached_tokens=update.cached_tokens,
                        queued_s=update.queued_s,
                        prompt_logprobs=update.prompt_logprobs,
                    )
                )
            kept, ended = self._feed(update.tokens)
            tokens += kept
            self._meter.record(update, kept)
            if ended or update.finish in ("stop", "length"):
                finished = self._finish("stop" if ended or update.finish == "stop" else "length")
                break
            if update.error or (update.finish and not self._over):
                self._error = update.error or MonolaneError("the engine was closed before the answer ended")
        if tokens:
            events.append(Tokens(tokens))
        if self._answer:
            events += self._answer.take()
        if finished:
            events.append(finished)
        elif self._error and not events:
            raise self._error
        elif self._error:
            self._on_update(Update(time_s=time.perf_counter()))  # the caller must come back for the error
        return events

    def _feed(self, tokens: Sequence[Token]) -> tuple[Sequence[Token], bool]:
        """The tokens that belong to the answer, and whether its text has ended it. A stop id has no text."""
        if answer := self._answer:
            stop_ids = self._request.stop_ids
            for count, token in enumerate(tokens, 1):
                if token.id not in stop_ids and answer.feed(token.id):
                    self._ticket.cancel()
                    return tokens[:count], True
        return tokens, False

    def _finish(self, reason: Literal["stop", "length"]) -> Finished:
        self._over = True
        if (answer := self._answer) is None:
            return Finished(reason=reason, stats=self.stats)
        answer.finish(by_model=reason == "stop" and answer.stop_string is None)
        if answer.parser.cut_off:
            return Finished(reason="length", reasoning_tokens=answer.reasoning_tokens, stats=self.stats)
        return Finished(
            reason=reason, stop_string=answer.stop_string, reasoning_tokens=answer.reasoning_tokens, stats=self.stats
        )
