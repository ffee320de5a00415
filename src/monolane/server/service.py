"""What the requests of one server share."""

import gc
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from monolane.engine.engine import MAX_QUEUE
from monolane.errors import BusyError, MonolaneError
from monolane.llm.pipeline import Pipeline
from monolane.server.failures import SHUTTING_DOWN, StoppingError, StuckError
from monolane.server.feed import Feed
from monolane.server.metrics import Metrics
from monolane.server.workers import Workers

STUCK_S = 120  # far above a prefill chunk, a pass, or the tokenising of the largest body

# The engine's thread has one pass, some 0.6 ms, to pass a grammar's mask on. Python's default would let the event loop
# or a template keep the GIL from it for 5 ms.
_SWITCH_INTERVAL_S = 0.0001


class Service:
    """It warms the pipeline, and tunes the process for serving until it is closed."""

    def __init__(self, pipeline: Pipeline, model_names: Sequence[str]) -> None:
        self.pipeline = pipeline
        self.model_names = model_names or (pipeline.checkpoint.name,)
        self.model_name = self.model_names[0]
        self.cache_tokens = pipeline.info.capacity.page_count * pipeline.info.capacity.page_tokens
        self.metrics = Metrics(pipeline.engine, self.model_name, self.cache_tokens)
        self.workers = Workers()
        self._feeds: set[Feed] = set()
        self._refusal: MonolaneError | None = None
        pipeline.warm()
        self._usual_interval_s: float | None = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        gc.freeze()  # a full collection over what torch and transformers import would stall every stream for 100 ms

    @property
    def description(self) -> str:
        """For the log. Scripts read the context's length from its end."""
        info = self.pipeline.info
        drafts = f"; drafts by {info.drafter}" if info.drafter else ""
        cache = "an FP8 cache" if self.pipeline.checkpoint.fp8_cache else "a cache"
        return f"{info}{drafts}; {cache} of {self.cache_tokens} tokens; {info.max_positions} tokens of context"

    @property
    def in_flight(self) -> int:
        return len(self._feeds)

    @property
    def outage(self) -> MonolaneError | None:
        """Why no new request can be served any more, if so."""
        return self.pipeline.engine.status().lost or self._refusal

    @property
    def fault(self) -> MonolaneError | None:
        """What only a restart is likely to mend, if anything. Requests are still taken while there is hope."""
        status = self.pipeline.engine.status()
        if status.lost:
            return status.lost
        if status.stalled_s > STUCK_S:
            return StuckError(f"the engine has made no progress for {status.stalled_s:.0f} seconds")
        for pool in self.workers.pools:
            if (wedged_s := pool.wedged_s) > STUCK_S:
                return StuckError(f"all threads of the pool {pool.name} have been stuck for {wedged_s:.0f} seconds")
        return None

    @contextmanager
    def admit(self) -> Iterator[Feed]:
        """Holds a request's place from its first byte, so that bodies cannot pile up in front of the engine's queue."""
        if outage := self.outage:
            raise outage.with_traceback(None)  # or it would gather the frames of every request that it refuses
        if len(self._feeds) >= MAX_QUEUE:
            raise BusyError(f"the queue is full: {MAX_QUEUE} requests are in flight")
        feed = Feed(self.pipeline.engine)
        self._feeds.add(feed)
        try:
            yield feed
        finally:
            self._feeds.remove(feed)
            feed.close()

    def refuse(self, cause: MonolaneError) -> None:
        """Refuses new requests with this error, and lets those in flight go on."""
        self._refusal = cause

    def stop(self, cause: MonolaneError) -> None:
        """Also ends every request in flight with it. For the event loop."""
        self.refuse(cause)
        for feed in self._feeds:
            feed.interrupt(cause)

    def close(self, *, wait: bool = False) -> None:
        """Refuses new requests, ends the threads and undoes the tuning. The pipeline stays the caller's to close."""
        self._refusal = self._refusal or StoppingError(SHUTTING_DOWN.message)
        if self._usual_interval_s is not None:
            gc.unfreeze()
            sys.setswitchinterval(self._usual_interval_s)
            self._usual_interval_s = None
        for pool in self.workers.pools:
            pool.close(wait=wait)
