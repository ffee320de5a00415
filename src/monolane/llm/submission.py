"""A request on its way into the engine."""

import time
from collections.abc import Callable
from concurrent.futures import Future

from monolane.engine import Engine, Request, Ticket, Update
from monolane.errors import MonolaneError
from monolane.text.grammar.compiler import AnyConstraint


class Submission:
    """One with a grammar enters the queue once that has compiled, so that meanwhile it holds nothing that others need.

    If it is refused then, both `accepted` and its last update have the error. One without a grammar raises at once.
    """

    def __init__(self, engine: Engine, request: Request, on_update: Callable[[Update], None]) -> None:
        self.accepted: Future[None] = Future()
        self.accepted.set_running_or_notify_cancel()  # so that a waiter who gives up cannot cancel it for the others
        self._grammar = request.constraint if isinstance(request.constraint, AnyConstraint) else None
        self._on_update = on_update
        self._ticket: Ticket | None = None
        self._cancelled = False
        if self._grammar is None:
            self._ticket = engine.submit(request, on_update)
            self.accepted.set_result(None)
        else:
            self._waiting: tuple[Engine, Request] | None = engine, request
            self._grammar.compiled.add_done_callback(self._enter)

    def cancel(self) -> None:
        """From any thread, any number of times."""
        self._cancelled = True
        if self._ticket:
            self._ticket.cancel()
        elif self._grammar:
            self._grammar.close()

    def _enter(self, compiled: Future[None]) -> None:
        assert self._waiting
        (engine, request), self._waiting = self._waiting, None
        try:
            compiled.result()
            self._ticket = engine.submit(request, self._pass_on)
        except Exception as error:
            failure = error if isinstance(error, MonolaneError) else MonolaneError(f"the engine failed: {error!r}")
            self._pass_on(Update(time_s=time.perf_counter(), error=failure))
            self.accepted.set_exception(failure)
        else:
            if self._cancelled:  # before there was a ticket
                self._ticket.cancel()
            self.accepted.set_result(None)

    def _pass_on(self, update: Update) -> None:
        if self._grammar and (update.finish or update.error):
            self._grammar.close()
        self._on_update(update)
