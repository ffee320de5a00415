"""A Harmony prompt. The checkpoint's template writes it, from input that is brought into the shape it can take."""

import itertools
import json
import reprlib
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from monolane.errors import RequestError, one_line
from monolane.text.harmony.history import one_call_each
from monolane.text.harmony.tokens import CHANNEL, END, MESSAGE, START
from monolane.text.messages import Message
from monolane.text.parser import Thinking

# For each call, the template looks through all later messages. An agent's long history is rendered in slices of this
# many, which keeps the time linear.
SLICE_MESSAGES = 24

Apply = Callable[[list[Message], list[Any], Mapping[str, Any]], str]  # the template, with its generation prompt

# The APIs' words, and the three that the model was trained on. It cannot go without reasoning.
_EFFORTS = {
    **dict.fromkeys(("none", "minimal", "low"), "low"),
    "medium": "medium",
    **dict.fromkeys(("high", "xhigh", "max"), "high"),
}
_EDGE = secrets.token_hex(16)  # a user's message that marks where a slice is cut out; random, so that no text spells it


def harmony_prompt(
    apply: Apply, chat: list[Message], tools: list[Any], variables: Mapping[str, Any], *, continued: bool
) -> tuple[str, Thinking]:
    """The prompt and where its end leaves the answer. It takes what is already checked and shielded."""
    variables = _with_effort(variables)
    tools = [_printable(tool) for tool in tools]
    begun = _begun(chat[-1]) if continued else ""
    history = one_call_each(chat[:-1] if continued else chat) or [{"role": "system", "content": ""}]
    try:
        text = "".join(_slices(apply, history, tools, variables))
    except Exception as error:  # a template is a program, and may fail in any way
        raise RequestError(f"the chat template refused {_culprit(apply, tools)}: {one_line(error)}") from error
    if begun:
        text = f"{text[: text.rfind(START)]}{START}assistant{begun}"
    header, opened, _ = text[text.rfind(START) :].partition(MESSAGE)
    if not opened:
        return text, Thinking.POSSIBLE
    return text, Thinking.OPEN if "analysis" in header else Thinking.OVER


def _with_effort(variables: Mapping[str, Any]) -> Mapping[str, Any]:
    others = dict(variables)
    effort = others.pop("reasoning_effort", None)
    if effort is None:
        return others | {"reasoning_effort": "low"} if others.get("enable_thinking") is False else others
    if not isinstance(effort, str) or effort not in _EFFORTS:
        raise RequestError(f"reasoning_effort must be one of {', '.join(_EFFORTS)}, not {reprlib.repr(effort)}")
    return others | {"reasoning_effort": _EFFORTS[effort]}


def _printable(tool: Any) -> Any:
    """Beside `enum` or `oneOf`, the template prints a default only if it is text, and fails on a number or null."""
    properties = tool["function"]["parameters"].get("properties")
    for schema in properties.values() if isinstance(properties, dict) else ():
        listed = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
        if listed and not isinstance(schema.get("default", ""), str):
            schema["default"] = json.dumps(schema["default"], ensure_ascii=False)
    return tool


def _begun(message: Message) -> str:
    """The message to continue, as the model would have written it. Without text, its reasoning is continued."""
    thinking, content = message.get("thinking"), message["content"]
    parts = [f"{CHANNEL}analysis{MESSAGE}{thinking}"] if thinking else []
    parts += [f"{CHANNEL}final{MESSAGE}{content}"] if content.strip() else []
    return f"{END}{START}assistant".join(parts)


def _slices(apply: Apply, chat: list[Message], tools: list[Any], variables: Mapping[str, Any]) -> Iterator[str]:
    """All that a slice must know of the rest is whether a final answer follows, which drops its reasoning."""
    edge, answer = {"role": "user", "content": _EDGE}, {"role": "assistant", "content": ""}
    answers = (index for index, each in enumerate(chat) if each["role"] == "assistant" and "tool_calls" not in each)
    last_answer = max(answers, default=-1)
    starts = [index for index, message in enumerate(chat) if message["role"] != "tool"]
    for start, end in itertools.pairwise([*starts[::SLICE_MESSAGES], len(chat)]):
        before = [edge] if start else []
        after = [] if end == len(chat) else [edge, answer] if last_answer >= end else [edge]
        text = apply([*before, *chat[start:end], *after], [] if start else tools, variables)
        if before:
            text = text.partition(_EDGE + END)[2]
        yield text.partition(_EDGE)[0].rpartition(START)[0] if after else text


def _culprit(apply: Apply, tools: list[Any]) -> str:
    for tool in tools:
        try:
            apply([{"role": "user", "content": "?"}], [tool], {})
        except Exception:
            return f"the schema of the tool {tool['function']['name']}"
    return "the conversation"
