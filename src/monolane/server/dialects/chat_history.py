"""A message of `/v1/chat/completions`. The pipeline reads the usual shape, and this sees to what clients add to it."""

from monolane.server.dialects.protocol import Json
from monolane.server.failures import FieldError

_UNREADABLE = {
    "audio": "the model reads only text",
    "images": "the model reads only text",  # Ollama's
    "function_call": "this older form is not supported, so send tool_calls",
    "tools": "declare tools at the top of the request",  # SGLang's
}
_THINKING_PARTS = ("thinking", "reasoning", "redacted_thinking")


def read_message(message: Json, field: str) -> Json:
    for name, cause in _UNREADABLE.items():
        if message.get(name):
            raise FieldError(f"{field}.{name}", cause)
    return _assistant(message, field) if message.get("role") == "assistant" else message


def _assistant(message: Json, field: str) -> Json:
    if isinstance(calls := message.get("tool_calls"), list):
        for number, call in enumerate(calls):
            if isinstance(call, dict) and call.get("type") == "custom":
                raise FieldError(f"{field}.tool_calls.{number}.type", "custom tools are served by /v1/responses only")
    content, thoughts = message.get("content"), []
    if isinstance(content, list):
        for number, part in enumerate(content):
            if _is_thinking(part):
                thoughts.append(_thought(part, f"{field}.content.{number}"))
        content = [part for part in content if not _is_thinking(part)]
    # A client that sends its reasoning in two of these places sends the same text in both.
    reasoning = message.get("reasoning_content") or message.get("reasoning") or "".join(thoughts)
    if not reasoning and isinstance(message.get("thinking"), str):  # Ollama's name
        reasoning = message["thinking"]
    return message | {"content": content or message.get("refusal"), "reasoning_content": reasoning}


def _is_thinking(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in _THINKING_PARTS


def _thought(part: Json, field: str) -> str:
    """Its text is under `thinking` or `text`. Mistral's clients send a list of text parts there."""
    thought = part.get("thinking") or part.get("text") or ""
    pieces = thought if isinstance(thought, list) else [thought]
    texts = [piece.get("text") if isinstance(piece, dict) else piece for piece in pieces]
    if not all(isinstance(text, str) for text in texts):
        raise FieldError(f"{field}.thinking", "must be text or a list of text parts")
    return "".join(map(str, texts))
