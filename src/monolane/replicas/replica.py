"""One replica: the ordinary server's app, called through a Serve handle in place of a socket."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from ray import serve
from starlette.types import Message, Scope

from monolane.replicas.cluster import keep_replica_on_loopback
from monolane.server.logs import logs_to_stderr
from monolane.server.options import ServerOptions

if TYPE_CHECKING:
    from monolane.llm.pipeline import Pipeline

log = logging.getLogger(__name__)


class Replica:
    def __init__(self, open_pipeline: Callable[[], "Pipeline"], options: ServerOptions) -> None:
        self._resources = ExitStack()
        from monolane.server.app import create_app  # which imports torch, as only replicas need to

        keep_replica_on_loopback()
        self._resources.enter_context(logs_to_stderr(options))
        pipeline = open_pipeline()
        self._resources.callback(pipeline.close)
        self._app = create_app(pipeline, options)
        self._service = service = self._app.state.service
        self._resources.callback(service.close)
        self._name = serve.get_replica_context().replica_id.unique_id
        log.info("Replica %s has loaded %s (%s)", self._name, service.model_name, service.description)

    async def stream(self, scope: Scope, body: bytes, prints: Sequence[bytes] = ()) -> AsyncIterator[list[Message]]:
        """The reply's ASGI messages, as many at a time as are ready. `prints` is for the router, which has read it."""
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        outgoing: asyncio.Queue[Message | None] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})
        answering = asyncio.create_task(self._app(scope, incoming.get, outgoing.put))
        answering.add_done_callback(lambda _: outgoing.put_nowait(None))
        try:
            while True:
                batch = [await outgoing.get(), *(outgoing.get_nowait() for _ in range(outgoing.qsize()))]
                if messages := [message for message in batch if message]:
                    yield messages
                if batch[-1] is None:
                    await answering  # for its error, if it has one
                    return
        finally:
            answering.cancel()  # Serve cancels this call when the client leaves

    async def fetch(self, scope: Scope) -> tuple[str, bytes]:
        """This replica's name, and the body of its reply to a GET."""
        parts = [message.get("body", b"") async for batch in self.stream(scope, b"") for message in batch]
        return self._name, b"".join(parts)

    async def check_health(self) -> None:
        """Serve replaces a replica that keeps failing this."""
        if fault := self._service.fault:
            raise fault.with_traceback(None)

    def __del__(self) -> None:
        """Serve calls this once the replica has drained."""
        self._resources.close()
