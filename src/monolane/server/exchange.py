"""One request from its first byte to its last, whatever its dialect."""

import asyncio
import logging
from dataclasses import dataclass
from functools import partial

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from monolane.errors import ContextOverflowError
from monolane.llm.events import Finished, Stats
from monolane.llm.request import Turn
from monolane.server.dialects.protocol import Dialect, Reply, Translation
from monolane.server.failures import BodyTooLargeError, Failure, SlowBodyError
from monolane.server.feed import Feed
from monolane.server.options import MAX_BODY_BYTES, MAX_UPLOAD_S
from monolane.server.service import Service
from monolane.server.spool import json_pieces

log = logging.getLogger(__name__)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the chunks back
]


@dataclass(frozen=True)
class Endpoint:
    """A dialect's route, as plain ASGI: only `receive` tells of a client that left while nothing was being sent."""

    service: Service
    dialect: Dialect

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _Exchange(self.service, Request(scope, receive), send).run(self.dialect)


async def read_body(request: Request, feed: Feed) -> bytes:
    try:
        return await feed.within(MAX_UPLOAD_S, _read_chunks(request))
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


class _Exchange:
    def __init__(self, service: Service, request: Request, send: Send) -> None:
        self._service = service
        self._request = request
        self._send = send
        self._stream: Reply | None = None  # set once the headers are out, after which an error must be an event
        self._stats: Stats | None = None

    async def run(self, dialect: Dialect) -> None:
        service = self._service
        try:
            with service.admit() as feed:
                body = await read_body(self._request, feed)
                translation = await service.offload(partial(dialect, body, service.model_name, service.pipeline))
                watcher = asyncio.create_task(self._watch_client(feed))
                try:
                    await self._answer(translation, feed)
                finally:
                    watcher.cancel()
        except ClientDisconnect:
            self._report("cancelled", "the client left")
        except Exception as error:
            failure = Failure.of(error)
            if self._stream:
                await self._write(self._stream.fail(failure), last=True)
            else:
                await self._respond(failure.response(self._request))
            self._report("refused" if failure.status < 500 else "failed", failure.message)
        else:
            self._report("answered", _summary(self._stats))

    async def _watch_client(self, feed: Feed) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        feed.interrupt(ClientDisconnect())

    async def _answer(self, translation: Translation, feed: Feed) -> None:
        try:
            for index, turn in enumerate(translation.turns):
                await self._generate(index, turn, translation, feed)
        except ContextOverflowError:
            if translation.streamed and translation.overflow_is_an_event:
                await self._open_stream(translation.reply)
            raise
        if translation.streamed:
            await self._write(translation.reply.close(), last=True)
        else:
            await self._respond(
                Response("".join(json_pieces(translation.reply.whole())), media_type="application/json")
            )

    async def _generate(self, index: int, turn: Turn, translation: Translation, feed: Feed) -> None:
        service, reply = self._service, translation.reply
        generation = await service.offload(partial(service.pipeline.start, turn, feed.wake))
        try:
            if translation.streamed:
                await self._open_stream(reply)
            async for events in feed.batches(generation):
                frames = reply.feed(index, events) if events else reply.ping()
                if translation.streamed and frames:
                    await self._write(frames)
                for event in events:
                    service.metrics.observe(event)
                    if isinstance(event, Finished):
                        self._stats = event.stats
        finally:
            generation.cancel()

    async def _open_stream(self, reply: Reply) -> None:
        if not self._stream:
            self._stream = reply
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await self._write(reply.open())

    async def _write(self, frames: str, *, last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": frames.encode(), "more_body": not last})

    async def _respond(self, response: Response) -> None:
        await response(self._request.scope, self._request.receive, self._send)

    def _report(self, outcome: str, detail: str) -> None:
        route = self._request.scope["path"]
        self._service.metrics.count_request(route, outcome)
        log.info("%s %s: %.300s", route, outcome, detail.replace("\n", " "))


def _summary(stats: Stats | None) -> str:
    if stats is None:
        return "nothing was generated"
    return (
        f"{stats.prompt_tokens} tokens in ({stats.cached_tokens} cached), {stats.generated_tokens} out, "
        f"the first in {stats.ttft_ms:.0f} ms, {stats.decode_tokens_per_s:.0f} tokens/s"
    )
