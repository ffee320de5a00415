"""The engine as other threads see it."""

import os
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from queue import SimpleQueue

from monolane.backends.protocol import Backend
from monolane.engine.checks import check_request
from monolane.engine.request import Request, Update
from monolane.engine.scheduler import EngineStatus, Scheduler
from monolane.engine.task import Task
from monolane.errors import BusyError, DeviceLostError, MonolaneError

MAX_QUEUE = 256  # requests in flight, running ones included: beyond it, a refusal serves a client better than a wait
_CLOSE_S = 60.0  # a close waits for one prefill chunk or one pass; on the simulator a pass takes seconds


class Ticket:
    """A submitted request."""

    def __init__(self, task: Task, inbox: SimpleQueue[Task | None]) -> None:
        self._task = weakref.ref(task)  # a ticket may be kept for long, and a task holds a whole context
        self._inbox = inbox

    def cancel(self) -> None:
        """From any thread, any number of times. Unless the request has ended, its last update says "cancelled"."""
        task = self._task()
        if task and not task.ended and not task.cancelled:
            task.cancelled = True
            self._inbox.put(None)


class Engine:
    """Its thread holds no reference to it, so an engine that is dropped, or left at exit, closes itself."""

    def __init__(
        self, backend: Backend, *, prefix_cache: bool = True, max_queue: int = MAX_QUEUE, max_running: int | None = None
    ) -> None:
        """At most `max_running` requests hold pages at a time, and the others wait in the queue."""
        self.backend = backend
        self._max_queue = max_queue
        self._scheduler = Scheduler(backend, prefix_cache=prefix_cache, max_running=max_running)
        self._lock = threading.Lock()  # no task may enter the inbox after the thread's last look at it
        self._closed = False
        self._pid = os.getpid()
        thread = threading.Thread(target=self._scheduler.serve, name="monolane-engine", daemon=True)
        thread.start()
        self._shut_down = weakref.finalize(self, _shut_down, self._scheduler, thread)

    def submit(self, request: Request, on_update: Callable[[Update], None]) -> Ticket:
        """Queues the request, or raises at once. `on_update` is called on the engine's thread, and must be quick."""
        if os.getpid() != self._pid:  # a fork does not copy the engine's thread, so nothing would ever answer
            raise MonolaneError("a forked process cannot use its parent's model: share it between threads instead")
        scheduler = self._scheduler
        task = Task(request, on_update, *check_request(request, self.backend.info))
        with self._lock:
            if self._closed or scheduler.closing:
                raise MonolaneError("the engine was closed")
            if scheduler.lost:
                raise DeviceLostError(str(scheduler.lost))
            if len(scheduler.in_flight) >= self._max_queue:
                raise BusyError(f"the queue is full: {self._max_queue} requests are in flight")
            if not scheduler.in_flight:
                scheduler.progress_s = time.perf_counter()  # time without work is no stall
            scheduler.in_flight.add(task)
            scheduler.inbox.put(task)
            if scheduler.lost:  # the thread may have died since the look above, and would then never answer
                scheduler.in_flight.discard(task)
                task.cancelled = True
                raise DeviceLostError(str(scheduler.lost))
        return Ticket(task, scheduler.inbox)

    def status(self) -> EngineStatus:
        scheduler = self._scheduler
        status, in_flight = scheduler.status, len(scheduler.in_flight)
        return replace(
            status,
            waiting=max(0, in_flight - status.running),
            stalled_s=max(0.0, time.perf_counter() - scheduler.progress_s) if in_flight else 0.0,
            lost=scheduler.lost,
        )

    def close(self) -> None:
        """Stops the run and the thread. Requests in flight get an error."""
        with self._lock:
            self._closed = True
        self._shut_down()


def _shut_down(scheduler: Scheduler, thread: threading.Thread) -> None:
    scheduler.closing = True
    scheduler.inbox.put(None)
    if thread is not threading.current_thread():  # the collector may run on any thread
        thread.join(_CLOSE_S)
