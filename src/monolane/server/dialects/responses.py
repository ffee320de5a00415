"""OpenAI's `/v1/responses`, without its store: the request."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from monolane.llm.pipeline import Pipeline
from monolane.llm.request import Chat, Tool
from monolane.server.dialects.body import Shape, Typed, required
from monolane.server.dialects.logprobs import Speller
from monolane.server.dialects.protocol import Json, Translation
from monolane.server.dialects.responses_history import Item, read_history
from monolane.server.dialects.responses_reply import ResponsesReply
from monolane.server.dialects.responses_tools import Offer, ToolSpec, offers, qualified
from monolane.server.dialects.structure import Format
from monolane.server.dialects.thinking import ChatBody
from monolane.server.dialects.tools import ToolChoice, tool_named, tools_named, unknown_choice
from monolane.server.dialects.unsupported import STORES_NOTHING
from monolane.server.failures import FieldError


class _ToolReference(Shape):
    type: str
    name: str | None = None
    namespace: str | None = None


class _ToolChoice(_ToolReference):
    mode: Literal["auto", "required"] = "auto"  # this and the next, of `allowed_tools`
    tools: list[_ToolReference] | None = None


class _TextOptions(Shape):
    format: Format | None = None
    verbosity: str | None = None


def _text_as_message(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class Request(ChatBody):
    input: Annotated[list[Item], BeforeValidator(_text_as_message)]
    instructions: str | None = None
    tools: list[ToolSpec] = Field(default_factory=list)
    tools_as_sent: Any = Field(default_factory=list, alias="tools")
    tool_choice: Typed[_ToolChoice] = _ToolChoice(type="auto")
    text: _TextOptions = _TextOptions()
    include: list[str] = Field(default_factory=list)
    top_logprobs: int = 0
    metadata: Json = Field(default_factory=dict)
    prompt: Any = None  # one that OpenAI has stored


def translate(raw: bytes, model: str, pipeline: Pipeline) -> Translation:
    body = Request.parse(raw)
    if body.prompt:
        raise FieldError("prompt", STORES_NOTHING)
    offered = _offers(body)
    tools, choice = _chosen(body.tool_choice, offered)
    chat = Chat(
        messages=read_history(body.instructions, body.input),
        tools=tools,
        tool_choice=choice,
        parallel_tool_calls=body.parallel_tool_calls,
        template_kwargs=body.template_kwargs(body.reasoning.effort, body.text.format, verbosity=body.text.verbosity),
    )
    top = body.top_logprobs if body.top_logprobs or "message.output_text.logprobs" in body.include else None
    turn = body.turn(chat, formats={"text.format": body.text.format}, logprobs=top)
    speller = None if top is None else Speller(pipeline, top)
    reply = ResponsesReply(
        model, _settings(body), offered, speller, streamed=body.stream, shows_reasoning=body.shows_reasoning
    )
    return Translation(turns=[turn], reply=reply, streamed=body.stream, overflow_is_an_event=True)


def _offers(body: Request) -> list[Offer]:
    """A tool that the input declares replaces an earlier one of its name."""
    offered = list(offers(body.tools, "tools"))
    later: dict[str, Offer] = {}
    for number, item in enumerate(body.input):
        if item.declares_tools:
            later |= {offer.function.name: offer for offer in offers(item.tools, f"input.{number}.tools")}
    return [later.pop(offer.function.name, offer) for offer in offered] + list(later.values())


def _settings(body: Request) -> Json:
    """What every response object repeats of its request."""
    choice = body.tool_choice
    if choice.type == "allowed_tools":
        echoed: object = choice.model_dump(exclude_none=True)
    else:
        echoed = choice.model_dump(exclude_none=True, exclude={"mode"}) if choice.name else choice.type
    return {
        "instructions": body.instructions,
        "max_output_tokens": body.token_limit(),
        "metadata": body.metadata,
        "parallel_tool_calls": body.parallel_tool_calls,
        "temperature": body.temperature,
        "top_p": body.top_p,
        "tool_choice": echoed,
        "tools": body.tools_as_sent,
    }


def _chosen(choice: _ToolChoice, offered: list[Offer]) -> tuple[list[Tool], ToolChoice]:
    """The tools that the model gets to see, and what it must do with them."""
    tools = [offer.function for offer in offered]
    match choice.type:
        case "auto" | "none" | "required" as word:
            return tools, word
        case "function" | "custom":
            return tools, tool_named(qualified(choice.namespace, required(choice.name, "tool_choice.name")), tools)
        case "allowed_tools":
            return tools_named(_allowed(required(choice.tools, "tool_choice.tools"), offered), tools), choice.mode
    raise unknown_choice(choice.type)


def _allowed(references: list[_ToolReference], offered: list[Offer]) -> list[str]:
    """The names in the prompt of the tools that are referred to. A hosted tool has none."""
    names = [
        qualified(reference.namespace, required(reference.name, f"tool_choice.tools.{number}.name"))
        for number, reference in enumerate(references)
        if reference.type in ("function", "custom")
    ]
    namespaces = {reference.name for reference in references if reference.type == "namespace"} - {None}
    searches = any(reference.type == "tool_search" for reference in references)
    return names + [
        offer.function.name
        for offer in offered
        if offer.namespace in namespaces or (searches and offer.kind == "tool_search")
    ]
