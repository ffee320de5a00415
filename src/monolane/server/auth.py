"""The API key, as plain ASGI: Starlette's `BaseHTTPMiddleware` would hide disconnects and copy every chunk."""

import logging
from collections.abc import Callable, Set
from secrets import compare_digest

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from monolane.server.context import route_of
from monolane.server.failures import Failure

log = logging.getLogger(__name__)

_REFUSAL = Failure(401, "the API key is missing or wrong: send it as a Bearer token or in x-api-key", "invalid_api_key")


class RequireKey:
    """Lists the open paths rather than the closed ones, so that a new route is closed until someone decides."""

    def __init__(self, app: ASGIApp, key: str, open_paths: Set[str], count_refusal: Callable[[str], None]) -> None:
        self._app = app
        self._key = key
        self._open_paths = open_paths
        self._count_refusal = count_refusal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or route_of(scope) in self._open_paths or has_key(scope, self._key):
            await self._app(scope, receive, send)
        else:
            self._report(scope, "wrong" if _offered_keys(scope) else "missing")
            await _REFUSAL.response(Request(scope))(scope, receive, send)

    def _report(self, scope: Scope, reason: str) -> None:
        """Never with the key, since a wrong one is often the right one for another service."""
        self._count_refusal(reason)
        route, client = route_of(scope)[:200], (scope.get("client") or ["an unknown address"])[0]
        fields = {"route": route, "outcome": "refused", "status": 401, "reason": reason, "client": client}
        log.warning("%s refused: the key from %s is %s", route, client, reason, extra={"fields": fields})


def has_key(scope: Scope, key: str) -> bool:
    return any(compare_digest(offered, key.strip().encode()) for offered in _offered_keys(scope))


def _offered_keys(scope: Scope) -> list[bytes]:
    # Claude Code can send both headers, with a different value in each.
    offered = []
    for name, value in scope["headers"]:
        if name == b"x-api-key":
            offered.append(value.strip())
        elif name == b"authorization" and value[:7].lower() == b"bearer ":
            offered.append(value[7:].strip())
    return offered
