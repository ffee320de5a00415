"""The deployment that takes HTTP requests from Serve's proxy, and calls a replica with each.

The proxy cannot call the replicas itself, for two reasons. It picks one before it has read the body, which is all that
tells conversations apart. And if that replica dies, it drops the connection without a word.
"""

import asyncio
import logging
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException, RequestCancelledError
from ray.serve.handle import DeploymentHandle
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from monolane.errors import one_line
from monolane.replicas.affinity import fingerprints
from monolane.replicas.cluster import keep_replica_on_loopback
from monolane.replicas.reply import Reply
from monolane.server.auth import has_key
from monolane.server.context import route_under
from monolane.server.failures import SHUTTING_DOWN, Failure
from monolane.server.logs import logs_to_stderr, request_id
from monolane.server.options import MAX_BODY_BYTES, MAX_UPLOAD_S, ServerOptions

log = logging.getLogger(__name__)

_PROBE_S = 3.0  # for a replica to answer a probe or a scrape
_SCOPE_KEYS = ("type", "http_version", "method", "scheme", "path", "root_path", "query_string", "headers", "client")

_LOST = Failure(503, "the replica that had this request has stopped; send the request again", "server_error")
_NOT_READY = Failure(503, "no replica is ready: the model is loading, or its replicas have stopped", "server_error")
_SLOW_BODY = Failure(408, f"the request's body did not arrive within {MAX_UPLOAD_S} seconds")


class Ingress:
    def __init__(self, replicas: DeploymentHandle[Any], options: ServerOptions) -> None:
        keep_replica_on_loopback()
        self._logs = ExitStack()
        self._logs.enter_context(logs_to_stderr(options))
        self._replicas = replicas
        self._stream = replicas.options(method_name="stream", stream=True)
        self._options = options
        self._calls: set[Any] = set()  # to replicas, while they last
        self._stopping = False

    def __serve_build_asgi_app__(self) -> ASGIApp:
        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "http":
                with suppress(ClientDisconnect):
                    await self._answer(Request(scope, receive), send)

        return app

    async def drain(self) -> None:
        """Refuses new requests, and gives those in flight the shutdown timeout to finish."""
        self._stopping = True
        if limit_s := self._options.shutdown_timeout_s:
            log.info("Draining: %d requests in flight have %g seconds to finish", len(self._calls), limit_s)
        with suppress(TimeoutError):
            async with asyncio.timeout(limit_s):
                while self._calls:
                    await asyncio.sleep(0.05)
        for call in self._calls:
            call.cancel()

    async def _answer(self, request: Request, send: Send) -> None:
        route = route_under(self._options.root_path, request.scope)
        scope = {key: request.scope[key] for key in _SCOPE_KEYS}
        reply = Reply(request, route, send)
        request_id.set(request.headers.get("x-request-id", "")[:200])  # Serve's proxy adds one if the client did not
        if route == "/live":
            await JSONResponse({"status": "ok"})(scope, request.receive, send)
        elif (request.method, route) == ("GET", "/metrics") and (self._options.open_metrics or self._has_key(scope)):
            await (await self._metrics(scope))(scope, request.receive, send)
        elif self._stopping:
            await reply.fail(SHUTTING_DOWN)
        elif route in ("/ready", "/health"):
            try:
                async with asyncio.timeout(_PROBE_S):
                    await self._call(scope, b"", [], reply)
            except TimeoutError:
                await reply.fail(_NOT_READY)
        else:
            try:
                # A replica refuses a request without the key, and logs and counts it. It needs no body for that.
                body = await _read_body(request) if self._has_key(scope) else b""
            except TimeoutError:
                await reply.fail(_SLOW_BODY)
            else:
                await self._call(scope, body, fingerprints(route, body), reply)

    def _has_key(self, scope: Scope) -> bool:
        key = self._options.api_key
        return key is None or has_key(scope, key)

    async def _call(self, scope: Scope, body: bytes, prints: list[bytes], reply: Reply) -> None:
        call: Any = self._stream.remote(scope, body, prints=prints)
        self._calls.add(call)
        try:
            async for messages in call:
                for message in messages:
                    await reply.pass_on(message)
        except (RayError, RayServeException) as error:
            if self._stopping:
                await reply.fail(SHUTTING_DOWN)
            elif not isinstance(error, RequestCancelledError):
                log.error("%.200s failed with its replica: %s", scope["path"], one_line(error))
                await reply.fail(_LOST)
        except asyncio.CancelledError:
            call.cancel()
            raise
        finally:
            self._calls.remove(call)

    async def _metrics(self, scope: Scope) -> Response:
        """Every replica's, or a counter would jump about from one scrape to the next."""
        results: list[Any] = []
        with suppress(TimeoutError, RayServeException):  # no replica is up
            call = self._replicas.broadcast("fetch", scope)
            results = await call.results_async(timeout_s=_PROBE_S, return_exceptions=True)
        expositions = dict(result for result in results if not isinstance(result, BaseException))
        return Response(generate_latest(_ByReplica(expositions)), media_type=CONTENT_TYPE_LATEST)


class _ByReplica(Collector):
    def __init__(self, expositions: Mapping[str, bytes]) -> None:
        self._expositions = expositions

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for replica, exposition in self._expositions.items():
            for family in text_string_to_metric_families(exposition.decode()):
                metric = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                for sample in family.samples:
                    metric.add_sample(sample.name, {**sample.labels, "replica": replica}, sample.value)
        return merged.values()


async def _read_body(request: Request) -> bytes:
    """Of a body that is too large, just enough for the replica to refuse it."""
    body = bytearray()
    async with asyncio.timeout(MAX_UPLOAD_S):
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                break
    return bytes(body[: MAX_BODY_BYTES + 1])
