"""Anthropic's `/v1/messages`: its messages and content blocks, read into the pipeline's messages."""

from typing import Annotated, Literal

from pydantic import Field

from monolane.server.dialects.body import Parts, Shape, required
from monolane.server.dialects.history import assistant_message, not_text, only_type_unless
from monolane.server.dialects.protocol import Json
from monolane.server.failures import FieldError

# Claude Code opens its system prompt with a line that differs between conversations. It is meant for Anthropic's
# accounts, and in the prompt it would keep all that follows out of the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"

_READABLE = ("text", "thinking", "tool_use", "tool_result", "tool_reference", "document", "search_result")
_UNRENDERED = ("redacted_thinking", "fallback")  # only Anthropic can read the one, and no model is shown the other


class _Source(Shape):
    type: str
    data: str | None = None
    content: "Parts[Block] | None" = None


class _Block(Shape):
    type: str
    text: str | None = None
    thinking: str = ""
    id: str | None = None
    name: str | None = None
    input: Json = Field(default_factory=dict)
    tool_use_id: str | None = None
    content: "Parts[Block]" = Field(default_factory=list)
    is_error: bool = False
    status: str | None = None
    tool_name: str = ""
    source: _Source | str | None = None  # a document's content, or where a search result was found
    title: str | None = None
    context: str | None = None


Block = Annotated[_Block, only_type_unless(_READABLE)]


class _MessageConfig(Shape):
    effort: str | None = None


class Message(Shape):
    role: Literal["user", "assistant", "system"]
    content: Parts[Block] | None = None
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: _MessageConfig = _MessageConfig()


def read_history(system: list[Block], messages: list[Message]) -> list[Json]:
    text = _text(_without_billing_header(system), "system")
    history = [{"role": "system", "content": text}] if text else []
    last_user = max((number for number, message in enumerate(messages) if message.role == "user"), default=-1)
    for number, message in enumerate(messages):
        if message.role == "system" and not message.content and message.output_config.effort:
            continue
        field = f"messages.{number}.content"
        blocks = required(message.content, field)
        read = [_assistant(blocks, field)] if message.role == "assistant" else _others(message.role, blocks, field)
        if not (message.role == "system" and message.clear_at == "next_user_message" and number < last_user):
            history += read
    return history


def _without_billing_header(system: list[Block]) -> list[Block]:
    """A gateway may have joined the header's block with the next, so only its line goes."""
    blocks = []
    for block in system:
        if not block.text or not block.text.startswith(_BILLING_HEADER):
            blocks.append(block)
        elif rest := block.text.partition("\n")[2].lstrip("\n"):
            blocks.append(_Block(type="text", text=rest))
    return blocks


def _assistant(blocks: list[Block], field: str) -> Json:
    texts, thoughts, calls = [], [], []
    for number, block in enumerate(blocks):
        if block.type == "text":
            texts.append(required(block.text, f"{field}.{number}.text"))
        elif block.type == "thinking":
            thoughts.append(block.thinking)
        elif block.type == "tool_use":
            function = {"name": required(block.name, f"{field}.{number}.name"), "arguments": block.input}
            calls.append({"id": required(block.id, f"{field}.{number}.id"), "type": "function", "function": function})
        elif block.type not in _UNRENDERED:
            raise FieldError(f"{field}.{number}.type", f"an assistant's message cannot hold {block.type!r:.80}")
    return assistant_message(texts, thoughts, calls)


def _others(role: str, blocks: list[Block], field: str) -> list[Json]:
    """Each tool result as a message of its own, and then the rest."""
    results, texts = [], []
    for number, block in enumerate(blocks):
        if block.type == "tool_result":
            results.append(_result(block, f"{field}.{number}"))
        else:
            texts.append(_block_text(block, f"{field}.{number}", from_tool=False))
    return [*results, {"role": role, "content": "\n".join(texts)}] if texts or not results else results


def _result(block: Block, field: str) -> Json:
    if block.status == "running":
        raise FieldError(f"{field}.status", "a call cannot stay 'running', so send its result once it has ended")
    text = _text(block.content, f"{field}.content", from_tool=True)
    if (block.is_error or block.status == "failed") and "error" not in text[:40].lower():
        text = f"Error: {text}"  # templates have no place for the flag
    return {"role": "tool", "tool_call_id": required(block.tool_use_id, f"{field}.tool_use_id"), "content": text}


def _text(blocks: list[Block], field: str, *, from_tool: bool = False) -> str:
    texts = (_block_text(block, f"{field}.{number}", from_tool=from_tool) for number, block in enumerate(blocks))
    return "\n".join(texts)


def _block_text(block: Block, field: str, *, from_tool: bool) -> str:
    match block.type:
        case "text":
            return required(block.text, f"{field}.text")
        case "tool_reference":  # a search for deferred tools found this; all tools are in the prompt
            return f"The tool {block.tool_name} is available."
        case "search_result":
            text = _text(block.content, f"{field}.content", from_tool=from_tool)
            return _labelled(text, Title=block.title, Source=block.source)
        case "document":
            return _document(block, field, from_tool=from_tool)
    return not_text(block.type, field, from_tool=from_tool)


def _document(block: Block, field: str, *, from_tool: bool) -> str:
    match block.source:
        case _Source(type="text", data=data):
            text = required(data, f"{field}.source.data")
        case _Source(type="content", content=content):
            field += ".source.content"
            text = _text(required(content, field), field, from_tool=from_tool)
        case _ if from_tool:
            return not_text("document", field, from_tool=True)
        case source:
            kind = source.type if isinstance(source, _Source) else source
            raise FieldError(f"{field}.source", f"the model reads only 'text' and 'content', not {kind!r:.80}")
    return _labelled(text, Title=block.title, Context=block.context)


def _labelled(text: str, **labels: object) -> str:
    return "".join(f"{name}: {value}\n" for name, value in labels.items() if value and isinstance(value, str)) + text
