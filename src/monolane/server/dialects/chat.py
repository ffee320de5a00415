"""OpenAI's `/v1/chat/completions`: the request."""

from typing import Literal

from pydantic import Field

from monolane.llm.pipeline import Pipeline
from monolane.llm.request import Chat, Tool
from monolane.server.dialects.body import Shape, Typed, required
from monolane.server.dialects.chat_history import read_message
from monolane.server.dialects.chat_reply import ChatReply
from monolane.server.dialects.choices import ChoicesBody
from monolane.server.dialects.protocol import Json, Translation
from monolane.server.dialects.thinking import ChatBody
from monolane.server.dialects.tools import ToolChoice, check_hosted, tool_named, tools_named, unknown_choice
from monolane.server.failures import FieldError


class _Function(Shape):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Json | None = None


class _Tool(Shape):
    type: str = "function"
    function: _Function | None = None


class _AllowedTools(Shape):
    mode: Literal["auto", "required"] = "auto"
    tools: list[_Tool]


class _ToolChoice(Shape):
    type: str = "function"
    function: _Function | None = None
    allowed_tools: _AllowedTools | None = None


class Request(ChatBody, ChoicesBody):
    messages: list[Json]  # the pipeline takes them in this very shape, and checks them
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: Typed[_ToolChoice] = _ToolChoice(type="auto")
    logprobs: bool = False
    top_logprobs: int | None = None
    verbosity: str | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    add_special_tokens: bool = False


def translate(raw: bytes, model: str, pipeline: Pipeline) -> Translation:
    body = Request.parse(raw)
    if body.top_logprobs and not body.logprobs:
        raise FieldError("top_logprobs", "needs logprobs to be true")
    top = (body.top_logprobs or 0) if body.logprobs else None
    turn = body.turn(_chat(body, pipeline), formats=body.formats, logprobs=top, n=body.n)
    reply = ChatReply(model, body, body.speller(pipeline, top), shows_reasoning=body.shows_reasoning)
    return Translation(
        turns=turn.samples(), together=body.n, reply=reply, streamed=body.stream, repeats_prompt=body.return_token_ids
    )


def conversation(raw: bytes, pipeline: Pipeline) -> Chat:
    """What `/tokenize` renders."""
    return _chat(Request.parse(raw), pipeline)


def _chat(body: Request, pipeline: Pipeline) -> Chat:
    if body.add_special_tokens and pipeline.tokenizer and pipeline.tokenizer.with_bos([]):
        raise FieldError("add_special_tokens", "a chat gets this model's BOS from its template alone")
    # `prefix` is how aider asks for the rest of an answer that was cut off, and `partial` how Kimi's clients do.
    last = body.messages[-1] if body.messages else {}
    continued = body.continue_final_message or last.get("prefix") is True or last.get("partial") is True
    if not body.add_generation_prompt and not continued:
        raise FieldError("add_generation_prompt", "can be false only with continue_final_message")
    tools, choice = _chosen(body.tool_choice, _functions(body.tools, "tools"))
    return Chat(
        messages=[read_message(message, f"messages.{number}") for number, message in enumerate(body.messages)],
        tools=tools,
        tool_choice=choice,
        parallel_tool_calls=body.parallel_tool_calls,
        continue_final_message=continued,
        template_kwargs=body.template_kwargs(body.reasoning_effort, body.response_format, verbosity=body.verbosity),
    )


def _functions(tools: list[_Tool], field: str) -> list[Tool]:
    functions = []
    for number, tool in enumerate(tools):
        if tool.type == "function":
            function = required(tool.function, f"{field}.{number}.function")
            functions.append(Tool(name=function.name, description=function.description, parameters=function.parameters))
        elif tool.type in ("custom", "namespace"):
            raise FieldError(f"{field}.{number}.type", f"{tool.type} tools are served by /v1/responses only")
        else:
            check_hosted(tool.type, f"{field}.{number}", defined=tool.function is not None)
    return functions


def _chosen(choice: _ToolChoice, tools: list[Tool]) -> tuple[list[Tool], ToolChoice]:
    """The tools that the model gets to see, and what it must do with them."""
    match choice.type:
        case "auto" | "none" | "required" as word:
            return tools, word
        case "function":
            return tools, tool_named(required(choice.function, "tool_choice.function").name, tools)
        case "allowed_tools":
            allowed = required(choice.allowed_tools, "tool_choice.allowed_tools")
            names = [tool.name for tool in _functions(allowed.tools, "tool_choice.allowed_tools.tools")]
            return tools_named(names, tools), allowed.mode
    raise unknown_choice(choice.type)
