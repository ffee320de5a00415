"""One request from its first byte to its last, whatever its dialect."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from monolane.llm.events import Stats
from monolane.server.answering import Answering
from monolane.server.context import route_of
from monolane.server.dialects.protocol import Dialect, Json, Reply
from monolane.server.failures import BodyTooLargeError, Failure, SlowBodyError, StalledReaderError
from monolane.server.feed import Feed
from monolane.server.options import MAX_BODY_BYTES, MAX_UPLOAD_S
from monolane.server.service import Service
from monolane.server.spool import json_pieces
from monolane.server.wire import Wire

log = logging.getLogger(__name__)

_MAX_LOGGED_CHARS = 300  # of a refusal, which may quote the request


@dataclass(frozen=True)
class Endpoint:
    """A dialect's route, as plain ASGI: only `receive` tells of a client that left while nothing was being sent."""

    service: Service
    dialect: Dialect

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _Generating(self.service, Request(scope, receive), send, self.dialect).run()


@dataclass(frozen=True)
class Query:
    """A route that answers a body without generating, such as a count of tokens."""

    service: Service
    answer: Callable[[bytes], Json]  # for a worker's thread

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _Querying(self.service, Request(scope, receive), send, self.answer).run()


class _Exchange:
    """What both kinds of route share: a place in the queue, the body, the watch on the client, and errors."""

    def __init__(self, service: Service, request: Request, send: Send) -> None:
        self._service = service
        self._request = request
        self._send = send
        self._start_s = time.monotonic()
        self._wire: Wire | None = None
        self._stream: Reply | None = None  # if the reply is a stream, where an error can follow the headers

    async def run(self) -> None:
        try:
            with self._service.admit() as feed:
                body = await _read_body(self._request, feed)
                self._wire = Wire(self._send, feed)
                watcher = asyncio.create_task(self._watch_client(feed))
                try:
                    stats = await self._answer(body, feed, self._wire)
                finally:
                    watcher.cancel()
        except ClientDisconnect:
            self._report("cancelled", "the client left")
        except asyncio.CancelledError:
            self._report("cancelled", "its task was cancelled")
            raise
        except Exception as error:
            failure = Failure.of(error)
            outcome = "refused" if failure.status < 500 else "failed"
            self._report("cancelled" if isinstance(error, StalledReaderError) else outcome, failure.message, failure)
            await self._fail(failure)
        else:
            self._report("answered", _summary(stats), stats=stats)

    async def _answer(self, body: bytes, feed: Feed, wire: Wire) -> Stats | None:
        raise NotImplementedError

    def _report(self, outcome: str, detail: str, failure: Failure | None = None, stats: Stats | None = None) -> None:
        raise NotImplementedError

    async def _watch_client(self, feed: Feed) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        feed.interrupt(ClientDisconnect())

    async def _fail(self, failure: Failure) -> None:
        """Half of a whole reply can only be broken off, which the client sees from its framing."""
        if not (self._wire and self._wire.begun):
            await failure.response(self._request)(self._request.scope, self._request.receive, self._send)
        elif self._stream:
            await self._wire.end_stream(self._stream.fail(failure))


class _Generating(_Exchange):
    def __init__(self, service: Service, request: Request, send: Send, dialect: Dialect) -> None:
        super().__init__(service, request, send)
        self._dialect = dialect

    async def _answer(self, body: bytes, feed: Feed, wire: Wire) -> Stats | None:
        service = self._service
        pool = service.workers.for_body(len(body))
        translate = partial(self._dialect, body, service.model_name, service.pipeline)
        translation = await feed.within(None, lambda: pool.run(translate))
        self._stream = translation.reply if translation.streamed else None
        answering = Answering(service, translation, feed, wire, pool)
        await answering.run()
        return answering.stats

    def _report(self, outcome: str, detail: str, failure: Failure | None = None, stats: Stats | None = None) -> None:
        route, duration_s = route_of(self._request.scope), time.monotonic() - self._start_s
        self._service.metrics.count_request(route, outcome, duration_s)
        fields: Json = {"route": route, "outcome": outcome, "duration_ms": round(duration_s * 1000, 1)}
        if failure:
            fields["status"] = failure.status
        if stats:
            fields |= asdict(stats)
        level = logging.ERROR if outcome == "failed" else logging.INFO
        log.log(level, "%s %s: %s", route, outcome, detail[:_MAX_LOGGED_CHARS], extra={"fields": fields})


class _Querying(_Exchange):
    def __init__(self, service: Service, request: Request, send: Send, answer: Callable[[bytes], Json]) -> None:
        super().__init__(service, request, send)
        self._function = answer

    async def _answer(self, body: bytes, feed: Feed, wire: Wire) -> None:
        pool = self._service.workers.for_body(len(body))
        pieces = json_pieces(await feed.within(None, lambda: pool.run(partial(self._function, body))))
        await wire.send_json(pieces, lambda work: feed.within(None, lambda: pool.run(work)))

    def _report(self, outcome: str, detail: str, failure: Failure | None = None, stats: Stats | None = None) -> None:
        if failure:
            log.info("%s %s: %s", route_of(self._request.scope), outcome, detail[:_MAX_LOGGED_CHARS])


async def _read_body(request: Request, feed: Feed) -> bytes:
    try:
        return await feed.within(MAX_UPLOAD_S, lambda: _read_chunks(request))
    except TimeoutError:
        raise SlowBodyError(f"the request's body did not arrive within {MAX_UPLOAD_S} seconds") from None


async def _read_chunks(request: Request) -> bytes:
    too_large = int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES  # a chunked body announces no length
    # A connection that closes while its client still sends is reset, and the client never sees the refusal.
    read_to_end = request.headers.get("connection", "").lower() == "close"
    body = bytearray()
    if read_to_end or not too_large:
        async for chunk in request.stream():
            too_large = too_large or len(body) + len(chunk) > MAX_BODY_BYTES
            if not too_large:
                body += chunk
            elif not read_to_end:
                break
    if too_large:
        raise BodyTooLargeError(f"the request's body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB")
    return bytes(body)


def _summary(stats: Stats | None) -> str:
    if stats is None:
        return "nothing was generated"
    return (
        f"{stats.prompt_tokens} tokens in ({stats.cached_tokens} cached), {stats.generated_tokens} out, "
        f"the first in {stats.ttft_ms:.0f} ms, {stats.decode_tokens_per_s:.0f} tokens/s"
    )
