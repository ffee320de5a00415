"""Anthropic's `/v1/messages`: the request."""

from pydantic import Field

from monolane.llm.pipeline import Pipeline
from monolane.llm.request import Chat, Tool
from monolane.server.dialects.body import Parts, Shape, required
from monolane.server.dialects.messages_history import Block, Message, read_history
from monolane.server.dialects.messages_reply import MessagesReply
from monolane.server.dialects.protocol import Json, Translation
from monolane.server.dialects.structure import Format
from monolane.server.dialects.thinking import ChatBody
from monolane.server.dialects.tools import (
    ToolChoice,
    check_callers,
    check_hosted,
    described,
    tool_named,
    unknown_choice,
)


class _Tool(Shape):
    type: str = "custom"
    name: str | None = Field(default=None, min_length=1)
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] | None = None
    allowed_callers: list[str] | None = None
    function: Json | None = None  # of a tool in OpenAI's shape, which must not be taken for a hosted one


class _ToolChoice(Shape):
    type: str
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _OutputConfig(Shape):
    effort: str | None = None
    format: Format | None = None


class _Edit(Shape):
    type: str = ""
    keep: object = None


class _ContextManagement(Shape):
    edits: list[_Edit] = Field(default_factory=list)

    @property
    def keeps_all_thinking(self) -> bool:
        """The other edits only save room. We cut nothing, and a prompt that outgrows the context gets an error."""
        return any(e.type.startswith("clear_thinking") and e.keep in ("all", {"type": "all"}) for e in self.edits)


class Request(ChatBody):
    messages: list[Message] = Field(min_length=1)
    system: Parts[Block] = Field(default_factory=list)
    stop_sequences: list[str] = Field(default_factory=list)
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    output_config: _OutputConfig = _OutputConfig()
    output_format: Format | None = None  # the older place for `output_config.format`
    context_management: _ContextManagement = _ContextManagement()

    @property
    def formats(self) -> dict[str, Format | None]:
        return {"output_config.format": self.output_config.format or self.output_format}


class _CountRequest(Request):
    compaction: object = None  # Anthropic counts the messages as they were sent


def translate(raw: bytes, model: str, pipeline: Pipeline) -> Translation:
    body = Request.parse(raw)
    turn = body.turn(_chat(body), formats=body.formats, more_stops=body.stop_sequences)
    reply = MessagesReply(model, shows_reasoning=body.shows_reasoning)
    return Translation(turns=[turn], reply=reply, streamed=body.stream)


def counted(raw: bytes) -> tuple[Chat, Json | None]:
    """What `count_tokens` counts: the conversation, and the answer's schema, which some prompts show."""
    body = _CountRequest.parse(raw)
    structure = body.structure(body.formats)
    return _chat(body), structure.json_schema if structure else None


def _chat(body: Request) -> Chat:
    tools = _functions(body.tools)
    # A system message may change the effort from its turn on.
    efforts = [message.output_config.effort for message in body.messages if message.output_config.effort]
    return Chat(
        messages=read_history(body.system, body.messages),
        tools=tools,
        tool_choice=_tool_choice(body.tool_choice, tools),
        parallel_tool_calls=body.parallel_tool_calls and not body.tool_choice.disable_parallel_tool_use,
        continue_final_message=body.messages[-1].role == "assistant",
        template_kwargs=body.template_kwargs(
            efforts[-1] if efforts else body.output_config.effort,
            enable_thinking=False,
            preserve_thinking=body.context_management.keeps_all_thinking or None,
        ),
    )


def _functions(tools: list[_Tool]) -> list[Tool]:
    functions = []
    for number, tool in enumerate(tools):
        field = f"tools.{number}"
        if tool.type == "custom":
            check_callers(tool.allowed_callers, field)
            name = required(tool.name, f"{field}.name")
            description = described(tool.description, "Examples of its input:", tool.input_examples)
            functions.append(Tool(name=name, description=description, parameters=tool.input_schema))
        else:
            check_hosted(tool.type, field, defined=tool.input_schema is not None or tool.function is not None)
    return functions


def _tool_choice(choice: _ToolChoice, tools: list[Tool]) -> ToolChoice:
    match choice.type:
        case "auto" | "none" as word:
            return word
        case "any":
            return "required"
        case "tool":
            return tool_named(required(choice.name, "tool_choice.name"), tools)
    raise unknown_choice(choice.type)
