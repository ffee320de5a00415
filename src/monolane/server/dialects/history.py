"""What the three chat APIs share in reading a conversation."""

from collections.abc import Collection

from pydantic import BeforeValidator

from monolane.server.dialects.protocol import Json
from monolane.server.failures import FieldError
from monolane.text.messages import left_out


def only_type_unless(readable: Collection[str]) -> BeforeValidator:
    """Keeps only the type of an object that we cannot read, so that a refusal names it and not one of its fields."""

    def reduce(value: object) -> object:
        kind = value.get("type") if isinstance(value, dict) else None
        return {"type": kind} if isinstance(kind, str) and kind not in readable else value

    return BeforeValidator(reduce)


def assistant_message(texts: list[str], thoughts: list[str], calls: list[Json]) -> Json:
    """The parts of one of the model's earlier answers, put together again as the pipeline takes them."""
    message: Json = {"role": "assistant", "content": "".join(texts)}
    if any(thoughts):
        message["reasoning_content"] = "".join(thoughts)
    if calls:
        message["tool_calls"] = calls
    return message


def not_text(kind: str, field: str, *, from_tool: bool) -> str:
    """Refuses an image or the like, unless a tool gave it."""
    if not from_tool:
        raise FieldError(field, f"the model reads only text, not content of type {kind!r:.80}")
    return left_out(kind)
