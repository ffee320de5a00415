"""The server's life: its socket, uvicorn, and how it ends. Nothing here imports torch before the port answers."""

import asyncio
import logging
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import TYPE_CHECKING, cast

import uvicorn

from monolane.errors import MonolaneError
from monolane.server.connections import KEEP_ALIVE_S, Connection, Connections, allow_more_files
from monolane.server.failures import SHUTTING_DOWN, StoppingError
from monolane.server.gate import Gate
from monolane.server.logs import logs_to_stderr
from monolane.server.options import ServerOptions
from monolane.server.signals import Signals, Terminated

if TYPE_CHECKING:
    from fastapi import FastAPI

    from monolane.llm.pipeline import Pipeline
    from monolane.server.service import Service

log = logging.getLogger(__name__)

_GRACE_S = 2  # for the last error events to reach clients that read slowly
_BACKLOG = 2048
_TICKS_PER_SWEEP = 5  # uvicorn ticks ten times a second


def listen(options: ServerOptions) -> socket.socket:
    """Takes the port. Done before the model loads, it finds a clash at once."""
    try:
        # Clients of "localhost" all try IPv4, and not all try IPv6.
        family, *_, address = min(socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM))
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0].lower()
        raise MonolaneError(f"cannot listen on {options.host}, port {options.port}: {cause}") from None
    # Connections inherit this. Without it the first token waits 40 ms for the client to acknowledge the headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def load_and_serve(open_pipeline: Callable[[], "Pipeline"], options: ServerOptions) -> None:
    """All of `monolane serve`, for a process's main thread: listens, loads, serves until a signal, and closes.

    It raises what the load raises, and `DeviceLostError`. If some thread will not end, it ends the process itself.
    """
    allow_more_files()
    server = Server(None, options)
    pipeline: Pipeline | None = None
    with (
        logs_to_stderr(options),
        listen(options) as listener,
        Signals(server.ask_to_stop, options.shutdown_timeout_s) as signals,
    ):
        # The load keeps the main thread, which is the only one that a signal can interrupt.
        serving = threading.Thread(target=server.run, args=([listener],), name="monolane-server", daemon=True)
        serving.start()
        status = 1
        try:
            with suppress(Terminated), signals.interrupting():
                log.debug("Loading the model; port %d answers /live and /ready", listener.getsockname()[1])
                pipeline = open_pipeline()
                _announce(server.attach(pipeline), listener)
            if server.service:
                serving.join()
                if lost := server.service.pipeline.engine.status().lost:
                    raise lost
                if not server.should_exit:
                    raise MonolaneError("the HTTP server failed")
            status = 0
        finally:
            signals.exit_soon(status)
            server.should_exit = True
            serving.join()
            if pipeline:
                pipeline.close()
            if server.service:
                server.service.close(wait=True)


def serve(pipeline: "Pipeline", options: ServerOptions, listener: socket.socket | None = None) -> None:
    """Serves until SIGTERM or Ctrl-C, or raises `DeviceLostError`. The pipeline stays the caller's to close."""
    with listener or listen(options) as listener:
        server = Server(None, options)
        _announce(server.attach(pipeline), listener)
        server.run([listener])
    if lost := pipeline.engine.status().lost:
        raise lost


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _announce(service: "Service", listener: socket.socket) -> None:
    url = url_of(*listener.getsockname()[:2])
    fields = {"model": service.model_name, "url": url, "cache_tokens": service.cache_tokens}
    log.info("Serving %s (%s) at %s", service.model_name, service.description, url, extra={"fields": fields})


class Server(uvicorn.Server):
    """uvicorn, but it can start without a model, ends when the device is lost, and drains only as long as told."""

    def __init__(self, pipeline: "Pipeline | None", options: ServerOptions) -> None:
        self._options = options
        self._gate = Gate(options.root_path)
        self._app: FastAPI | None = None
        self._drain_until_s: float | None = None
        self._draining = self._faulty = False
        config = uvicorn.Config(
            self._gate,
            loop="asyncio",
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=_GRACE_S + 1,
        )
        super().__init__(config)
        if pipeline:
            self.attach(pipeline)

    @property
    def service(self) -> "Service | None":
        return self._app.state.service if self._app else None

    def attach(self, pipeline: "Pipeline") -> "Service":
        """From any thread."""
        from monolane.server.app import create_app

        self._app = self._gate.app = create_app(pipeline, self._options)
        return cast("Service", self.service)

    def ask_to_stop(self) -> None:
        """From any thread. The first call starts the drain, a second ends it, and a third skips all waiting."""
        self.force_exit = self.should_exit
        if self._drain_until_s is None and self._options.shutdown_timeout_s:
            self._drain_until_s = time.monotonic() + self._options.shutdown_timeout_s
        else:
            self.should_exit = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own handler raises the signal again afterwards, which would kill the process with the kernel live.
        self.ask_to_stop()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])  # `Connections` accepts in its place
        self._connections = Connections(
            lambda: Connection(self.config, self.server_state, {}),
            cast(set[Connection], self.server_state.connections),
        )
        self._accepting = [asyncio.create_task(self._connections.accept(listener)) for listener in sockets or ()]

    async def on_tick(self, counter: int) -> bool:
        if self._draining or counter % _TICKS_PER_SWEEP == 0:
            self._connections.close_overdue(draining=self._draining)
        if self._app:
            self._gate.release()
            self._look_after(self._app.state.service)
        elif self._drain_until_s is not None:
            self.should_exit = True
        return await super().on_tick(counter)

    def _look_after(self, service: "Service") -> None:
        fault = service.fault
        if fault and not self._faulty:
            log.error("The server is not healthy: %s", fault)
        elif self._faulty and not fault:
            log.warning("The server is healthy again")
        self._faulty = fault is not None
        if service.pipeline.engine.status().lost:
            self.should_exit = True
        if self._drain_until_s is not None:
            if not self._draining:
                self._draining = True
                service.refuse(StoppingError(SHUTTING_DOWN.message))
                limit_s = self._options.shutdown_timeout_s
                log.info("Draining: %d requests in flight have %g seconds to finish", service.in_flight, limit_s)
            if not service.in_flight or time.monotonic() >= self._drain_until_s:
                self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for task in self._accepting:
            task.cancel()
        await asyncio.gather(*self._accepting, return_exceptions=True)
        self._gate.release()
        if service := self.service:
            service.stop(service.pipeline.engine.status().lost or StoppingError(SHUTTING_DOWN.message))
        asyncio.get_running_loop().call_later(_GRACE_S, self._connections.close_all)
        await super().shutdown(sockets)
        if service:
            service.close()
