"""What stands in front of the routes while the model loads."""

import asyncio

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from monolane.server.context import RequestContext, route_under
from monolane.server.failures import SHUTTING_DOWN, Failure

_MAX_WAITING = 256

_LOADING = Failure(503, "the model is loading", "server_error")


class Gate:
    """Answers `/live` and `/ready` at once. Other requests wait until there is an app to hand them to."""

    def __init__(self, root_path: str) -> None:
        self._root_path = root_path
        self.app: ASGIApp | None = None  # any thread may set it
        self._decided = asyncio.Event()
        self._waiting = 0

    def release(self) -> None:
        """Ends the wait: there is an app now, or none will come. For the event loop."""
        self._decided.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app or await self._wait(scope)
        await app(scope, receive, send)

    async def _wait(self, scope: Scope) -> ASGIApp:
        route = route_under(self._root_path, scope)
        response: Response
        if route == "/live":
            response = JSONResponse({"status": "ok"})
        elif route == "/ready" or self._waiting >= _MAX_WAITING:
            response = _LOADING.response(Request({**scope, "path": route}))
        else:
            self._waiting += 1
            await self._decided.wait()
            if self.app:
                return self.app
            response = SHUTTING_DOWN.response(Request({**scope, "path": route}))
        return RequestContext(response, self._root_path)
