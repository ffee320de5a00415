"""What a dialect gives the server, and the bits of wire format that all of them use."""

import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from monolane.llm.events import Event
from monolane.llm.pipeline import Pipeline
from monolane.llm.request import Turn
from monolane.server.failures import Failure

Json = dict[str, Any]

# ASCII only, because some clients split a stream's lines at U+2028 too.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Reply(Protocol):
    """An answer as it grows. It is fed the same whether streamed or not, so the two forms cannot differ.

    The methods that give text give server-sent events.
    """

    def open(self) -> str:
        """The request is accepted."""

    def feed(self, index: int, events: Sequence[Event]) -> str:
        """News of the turn with this index. Turns that run together take turns here."""

    def ping(self) -> str:
        """Nothing has happened for a while."""

    def close(self) -> str:
        """Every turn has finished."""

    def fail(self, failure: Failure) -> str: ...

    def whole(self) -> Json:
        """The finished answer for a client that does not stream."""


@dataclass(frozen=True, kw_only=True)
class Translation:
    turns: Sequence[Turn]  # one for each answer that the request asks for
    together: int = 1  # so many consecutive turns share a prompt and may run at once; such groups run in order
    reply: Reply
    streamed: bool
    repeats_prompt: bool = False  # the reply holds the prompt's text or ids, which can take long to write
    overflow_is_an_event: bool = False  # streaming clients of this API do not recognise it in a 400


Dialect = Callable[[bytes, str, Pipeline], Translation]
"""Takes a request's body and the model's name, or raises a `RequestError`."""


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def named_frame(kind: str, fields: Mapping[str, Any]) -> str:
    """An event as Responses and Messages send it, with its type both on its own line and in its data."""
    return f"event: {kind}\ndata: {to_json({'type': kind, **fields})}\n\n"
