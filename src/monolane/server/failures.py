"""From an exception to a status and to the error object of each API."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from monolane.errors import BusyError, ContextOverflowError, DeviceLostError, MonolaneError, RequestError
from monolane.server.context import route_of

log = logging.getLogger(__name__)

_ANTHROPIC_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    405: "invalid_request_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_HEADERS: Mapping[int, Mapping[str, str]] = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class FieldError(RequestError):
    """One field of the body is at fault."""

    def __init__(self, field: str, cause: str) -> None:
        super().__init__(f"{field}: {cause}")
        self.field = field


class BodyTooLargeError(RequestError):
    """The body passes the server's limit."""


class SlowBodyError(RequestError):
    """The body stopped coming."""


class StalledReaderError(RequestError):
    """The client stopped reading its reply."""


class StuckError(MonolaneError):
    """The engine or the server's threads have stopped making progress."""


class StoppingError(MonolaneError):
    """The server is shutting down."""


@dataclass(frozen=True)
class Failure:
    status: int
    message: str
    code: str | None = None
    param: str | None = None
    anthropic_message: str | None = None  # where that API's clients look for other words

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        match error:
            case ContextOverflowError(prompt_tokens=prompt, limit_tokens=limit):
                # Clients compact their history when they meet these very phrases.
                return cls(
                    400,
                    f"This model's maximum context length is {limit} tokens. However, your prompt has {prompt} "
                    "tokens, which leaves no room for an answer.",
                    "context_length_exceeded",
                    anthropic_message=f"prompt is too long: {prompt} tokens > {limit - 1} maximum",
                )
            case BodyTooLargeError():
                return cls(413, str(error), "request_too_large")
            case SlowBodyError() | StalledReaderError():
                return cls(408, str(error))
            case FieldError():
                return cls(400, str(error), param=error.field)
            case RequestError():
                return cls(400, str(error))
            case BusyError():
                return cls(429, str(error), "rate_limit_exceeded")
            case DeviceLostError() | StoppingError() | StuckError():
                return cls(503, str(error), "server_error")
            case MonolaneError():
                return cls(500, str(error), "server_error")
        log.error("A request met a fault in the server", exc_info=error)
        return cls(500, f"the server failed with {type(error).__name__}; its log has the details", "server_error")

    def for_openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        if self.status == 429:
            kind = "rate_limit_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "api_error")
        return {"type": "error", "error": {"type": kind, "message": self.anthropic_message or self.message}}

    def response(self, request: Request) -> Response:
        """In the shape of the route's API. On routes that both APIs have, Anthropic's clients show by a header."""
        path = route_of(request.scope)
        own_route = path.startswith(("/v1/chat/", "/v1/completions", "/v1/responses"))
        anthropic = path.startswith("/v1/messages") or ("anthropic-version" in request.headers and not own_route)
        body = self.for_anthropic() if anthropic else self.for_openai()
        return Response(json.dumps(body), self.status, _HEADERS.get(self.status), "application/json")


SHUTTING_DOWN = Failure(503, "the server is shutting down", "server_error")
