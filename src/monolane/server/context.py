"""What every request gets before it is routed: its id, and its path below the server's root."""

import logging
import re
import secrets

from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from monolane.server.logs import request_id

log = logging.getLogger(__name__)

ID_HEADERS = ("x-request-id", "request-id")  # Anthropic's SDK reads the second

_USABLE_ID = re.compile(rb"[!-~]{1,200}")  # one word of ASCII, since it goes into headers and the log as it is


def route_of(scope: Scope) -> str:
    """The request's path without the root path."""
    return _below(scope.get("root_path", "").rstrip("/"), scope["path"])


def route_under(root_path: str, scope: Scope) -> str:
    """The same where we have a root path of our own. Some proxies take it off and others leave it on."""
    return _below(root_path, route_of(scope))


def _below(root: str, path: str) -> str:
    return path.removeprefix(root) if f"{path}/".startswith(f"{root}/") else path


class RequestContext:
    """Plain ASGI middleware."""

    def __init__(self, app: ASGIApp, root_path: str) -> None:
        self._app = app
        self._root_path = root_path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        route = route_under(self._root_path, scope)
        root = self._root_path or scope.get("root_path", "").rstrip("/")
        identity = _identity(scope)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                log.debug("%s %.200s %d", scope["method"], route, message["status"])
                ids = [(name.encode(), identity) for name in ID_HEADERS]
                message = {**message, "headers": [*message.get("headers", ()), *ids]}
            await send(message)

        app = self._app if route else RedirectResponse(f"{root}/")  # the playground's addresses are relative
        token = request_id.set(identity.decode())
        try:
            await app({**scope, "root_path": root, "path": root + route}, receive, send_with_id)
        finally:
            request_id.reset(token)


def _identity(scope: Scope) -> bytes:
    offered: bytes = next((value for name, value in scope["headers"] if name == b"x-request-id"), b"")
    return offered if _USABLE_ID.fullmatch(offered) else secrets.token_hex(16).encode()
