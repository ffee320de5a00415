"""A replica's reply on its way to the client, and how it ends if the replica does not end it."""

import json
import re
from typing import Any

from starlette.requests import Request
from starlette.types import Message, Send

from monolane.server.failures import Failure

_SEQUENCE_NUMBER = re.compile(rb'"sequence_number":(\d+)')


class Reply:
    def __init__(self, request: Request, route: str, send: Send) -> None:
        self._request = request
        self._route = route
        self._send = send
        self._begun = self._streamed = self._ended = False
        self._first = self._last = b""  # of the body's chunks

    async def pass_on(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            # Serve's proxy adds this header itself, with the same value.
            headers = [(name, value) for name, value in message["headers"] if name != b"x-request-id"]
            message = {**message, "headers": headers}
            self._begun = True
            self._streamed = dict(headers).get(b"content-type", b"").startswith(b"text/event-stream")
        else:
            self._ended = not message.get("more_body")
            if (chunk := message.get("body", b"")) and not chunk.startswith(b":"):  # which would be a ping
                self._first, self._last = self._first or chunk, chunk
        await self._send(message)

    async def fail(self, failure: Failure) -> None:
        """As one server would: with a status, or with an event. Half of a whole reply can only be broken off."""
        if not self._begun:
            request = Request({**self._request.scope, "root_path": "", "path": self._route})
            await failure.response(request)(request.scope, self._request.receive, self._send)
        elif self._streamed and not self._ended:
            await self._send({"type": "http.response.body", "body": self._error_event(failure).encode()})

    def _error_event(self, failure: Failure) -> str:
        if self._route == "/v1/messages":
            return _named_event(failure.for_anthropic())
        if self._route == "/v1/responses":
            # This API's error event repeats the response, with which its stream began.
            created = re.search(rb"^data: (.*)\n", self._first, re.MULTILINE)
            response = json.loads(created[1])["response"] if created else {}
            response |= {"status": "failed", "error": {"code": failure.code, "message": failure.message}}
            number = max(map(int, _SEQUENCE_NUMBER.findall(self._last)), default=-1) + 1
            return _named_event({"type": "response.failed", "sequence_number": number, "response": response})
        return f"data: {json.dumps(failure.for_openai())}\n\ndata: [DONE]\n\n"


def _named_event(event: dict[str, Any]) -> str:
    return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"
