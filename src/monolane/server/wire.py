"""Sending a reply to a client that may have stopped reading."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress

from starlette.requests import ClientDisconnect
from starlette.types import Message, Send

from monolane.server.failures import StalledReaderError
from monolane.server.feed import Feed
from monolane.server.options import MAX_UNREAD_S

_BLOCK_BYTES = 256 << 10  # the time limit holds for each block, so a slow reader of a large reply is not cut off

_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the chunks back
]

Runner = Callable[[Callable[[], bytes]], Awaitable[bytes]]
"""Calls a function, either at once or on another thread."""


class Wire:
    def __init__(self, send: Send, feed: Feed) -> None:
        self._send = send
        self._feed = feed
        self.begun = False  # the headers are out, so an error can no longer have a status
        self.sent_s = time.monotonic()
        self._unsent = b""  # the rest of an event, which must go out before any other

    async def open_stream(self) -> None:
        await self._start(_STREAM_HEADERS)

    async def write(self, frames: str, *, last: bool = False) -> None:
        data = frames.encode()
        for start in range(0, len(data) or 1, _BLOCK_BYTES):
            end = start + _BLOCK_BYTES
            try:
                await self._body(data[start:end], last=last and end >= len(data))
            except Exception:
                self._unsent = data[start:]
                raise

    async def end_stream(self, frames: str) -> None:
        """Sends an error, which a client that has stopped reading gets if it resumes before the connection closes."""
        with suppress(TimeoutError, OSError):
            async with asyncio.timeout(2 * MAX_UNREAD_S):
                await self._send({"type": "http.response.body", "body": self._unsent + frames.encode()})

    async def send_json(self, pieces: Iterator[str], run: Runner) -> None:
        """A reply of one block has a `content-length`. A longer one is encoded as the client takes it."""

        def next_block() -> bytes:
            block = bytearray()
            while len(block) < _BLOCK_BYTES and (piece := next(pieces, None)) is not None:
                block += piece.encode()
            return bytes(block)

        block = await run(next_block)
        following = await run(next_block) if len(block) >= _BLOCK_BYTES else b""
        await self._start(_JSON_HEADERS if following else [*_JSON_HEADERS, (b"content-length", b"%d" % len(block))])
        while following:
            await self._body(block, last=False)
            block, following = following, await run(next_block)
        await self._body(block, last=True)

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        await self._deliver({"type": "http.response.start", "status": 200, "headers": headers})
        self.begun = True

    async def _body(self, data: bytes, *, last: bool) -> None:
        await self._deliver({"type": "http.response.body", "body": data, "more_body": not last})

    async def _deliver(self, message: Message) -> None:
        try:
            await self._feed.within(MAX_UNREAD_S, lambda: self._send(message))
        except TimeoutError:
            raise StalledReaderError(f"the client read nothing for {MAX_UNREAD_S} seconds") from None
        except OSError:  # how some hosts of an embedded app say it
            raise ClientDisconnect from None
        self.sent_s = time.monotonic()
