"""OpenAI's `/v1/responses`: the items of its input, read into the pipeline's messages."""

from itertools import groupby
from typing import Annotated, Literal

from pydantic import Field

from monolane.server.dialects.body import Parts, Shape, required
from monolane.server.dialects.history import assistant_message, not_text, only_type_unless
from monolane.server.dialects.protocol import Json
from monolane.server.dialects.responses_tools import CUSTOM_ARGUMENT, SEARCH_NAME, ToolSpec, offers, qualified
from monolane.server.failures import FieldError

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_CALL_TYPES = ("function_call", "custom_tool_call", "tool_search_call")
_RESULT_TYPES = ("function_call_output", "custom_tool_call_output", "tool_search_output")
_MORE_TOOLS_TYPE = "additional_tools"  # how Codex sends its tools when the model has one of OpenAI's newer names
_HOSTED_TYPES = ("web_search_call", "file_search_call", "image_generation_call", "code_interpreter_call")
_READABLE = ("message", "agent_message", "reasoning", _MORE_TOOLS_TYPE, *_CALL_TYPES, *_RESULT_TYPES)


class _Part(Shape):
    type: str
    text: str | None = None
    refusal: str = ""
    encrypted_content: str = ""


class _Item(Shape):
    type: str = "message"
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: Parts[_Part] | None = None
    summary: list[_Part] = Field(default_factory=list)
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: object = "{}"  # JSON text, but a search's come as an object
    input: str = ""
    output: Parts[_Part] | None = None
    tools: list[ToolSpec] = Field(default_factory=list)
    execution: str | None = None

    @property
    def is_the_models(self) -> bool:
        return self.type in ("reasoning", *_CALL_TYPES) or (self.type, self.role) == ("message", "assistant")

    @property
    def declares_tools(self) -> bool:
        return self.type in (_MORE_TOOLS_TYPE, "tool_search_output")

    @property
    def is_hosted(self) -> bool:
        """Whether it records what a tool at OpenAI did. Such items are left out, as their tools are."""
        if self.type in ("tool_search_call", "tool_search_output"):
            return self.execution == "server" or self.call_id is None
        return self.type in _HOSTED_TYPES


Item = Annotated[_Item, only_type_unless(_READABLE)]


def read_history(instructions: str | None, items: list[Item]) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    said = [
        (f"input.{n}", item) for n, item in enumerate(items) if item.type != _MORE_TOOLS_TYPE and not item.is_hosted
    ]
    for is_the_models, run in groupby(said, lambda pair: pair[1].is_the_models):
        if is_the_models:
            messages.append(_assistant(list(run)))
        else:
            messages += [_other(field, item) for field, item in run]
    return messages


def _assistant(items: list[tuple[str, Item]]) -> Json:
    """One answer came as several items, and the template wants it as the one message that it was."""
    texts, thoughts, calls = [], [], []
    for index, (field, item) in enumerate(items):
        if item.type == "message":
            if index and items[index - 1][1].type == "message":  # not two halves of a text, with a call between them
                texts.append("\n\n")
            texts.append(_text(item.content, f"{field}.content"))
        elif item.type == "reasoning":
            thoughts.append(_text(item.content or item.summary, f"{field}.content"))
        else:
            calls.append(_call(field, item))
    return assistant_message(texts, thoughts, calls)


def _call(field: str, item: Item) -> Json:
    searches = item.type == "tool_search_call"
    function = {
        "name": SEARCH_NAME if searches else qualified(item.namespace, required(item.name, f"{field}.name")),
        "arguments": {CUSTOM_ARGUMENT: item.input} if item.type == "custom_tool_call" else item.arguments,
    }
    return {"id": required(item.call_id, f"{field}.call_id"), "type": "function", "function": function}


def _other(field: str, item: Item) -> Json:
    if item.type == "message":
        if item.role is None and item.content is None:
            raise FieldError(field, "this server stores nothing, so send the item itself and not an item_reference")
        return {"role": required(item.role, f"{field}.role"), "content": _text(item.content, f"{field}.content")}
    if item.type == "agent_message":  # between Codex's sub-agents; its text names the sender
        return {"role": "user", "content": _text(item.content, f"{field}.content")}
    if item.type not in _RESULT_TYPES:
        raise FieldError(f"{field}.type", f"this server cannot read items of type {item.type!r:.80}")
    if item.type == "tool_search_output":  # the tools themselves join those in the prompt
        names = [offer.function.name for offer in offers(item.tools, f"{field}.tools")]
        content = f"These tools are now available: {', '.join(names)}" if names else "No tools were found."
    else:
        content = _text(item.output, f"{field}.output", from_tool=True)
    return {"role": "tool", "tool_call_id": required(item.call_id, f"{field}.call_id"), "content": content}


def _text(parts: list[_Part] | None, field: str, *, from_tool: bool = False) -> str:
    texts = []
    for number, part in enumerate(required(parts, field)):
        if part.type in _TEXT_TYPES:
            texts.append(required(part.text, f"{field}.{number}.text"))
        elif part.type == "refusal":
            texts.append(part.refusal)
        elif part.type == "encrypted_content":  # what our model wrote to a sub-agent, which nobody has encrypted
            texts.append(part.encrypted_content)
        else:
            texts.append(not_text(part.type, f"{field}.{number}", from_tool=from_tool))
    return "\n".join(texts)
