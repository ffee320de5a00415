"""OpenAI's `/v1/chat/completions`."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from monolane.llm.events import CallArguments, CallStarted, Event, Finished, Reasoning, Started, Text, Tokens
from monolane.llm.pipeline import Pipeline
from monolane.llm.request import Chat, Tool, Turn
from monolane.server.dialects.body import Body, Shape, Typed, required, tool_named
from monolane.server.dialects.choices import ChoicesReply, ResponseFormat, StreamOptions
from monolane.server.dialects.logprobs import Speller
from monolane.server.dialects.parts import Outline
from monolane.server.dialects.protocol import Json, Translation
from monolane.server.failures import FieldError


class _Function(Shape):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Json | None = None


class _Tool(Shape):
    type: str = "function"
    function: _Function | None = None


class _ToolChoice(Shape):
    type: Literal["auto", "none", "required", "function"]
    function: _Function | None = None


class _Body(Body):
    messages: list[Json]  # the pipeline takes them in this very shape, and checks them
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: Typed[_ToolChoice] = _ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    echo: Literal[False] = False
    stream_options: StreamOptions = StreamOptions()


def translate(raw: bytes, model: str, pipeline: Pipeline) -> Translation:
    body = _Body.parse(raw)
    if body.top_logprobs and not body.logprobs:
        raise FieldError("top_logprobs", "needs logprobs to be true")
    top = (body.top_logprobs or 0) if body.logprobs else None
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    schema = body.response_format.json_schema("response_format")
    turn = Turn(input=_chat(body), params=body.params(max_tokens, top), json_schema=schema)
    reply = _Reply(model, body.stream_options, None if top is None else Speller(pipeline, top))
    return Translation(turns=[turn], reply=reply, streamed=body.stream)


def _chat(body: _Body) -> Chat:
    tools = []
    for number, tool in enumerate(body.tools):
        if tool.type == "custom":  # the client would wait in vain for a call
            raise FieldError(f"tools.{number}.type", "custom tools are served by /v1/responses only")
        if tool.type == "function":  # any other is hosted by OpenAI, and the model can do without
            function = required(tool.function, f"tools.{number}.function")
            tools.append(Tool(name=function.name, description=function.description, parameters=function.parameters))
    # `prefix` is how aider asks for the rest of an answer that was cut off.
    continued = body.continue_final_message or (bool(body.messages) and body.messages[-1].get("prefix") is True)
    if not body.add_generation_prompt and not continued:
        raise FieldError("add_generation_prompt", "can be false only with continue_final_message")
    choice = body.tool_choice
    return Chat(
        messages=body.messages,
        tools=tools,
        tool_choice=(
            tool_named(required(choice.function, "tool_choice.function").name, tools)
            if choice.type == "function"
            else choice.type
        ),
        parallel_tool_calls=body.parallel_tool_calls,
        continue_final_message=continued,
        template_kwargs=body.template_kwargs(body.reasoning_effort),
    )


class _Reply(ChoicesReply):
    def __init__(self, model: str, options: StreamOptions, speller: Speller | None) -> None:
        super().__init__("chatcmpl-", "chat.completion.chunk", model, options)
        self._speller = speller
        self._outline = Outline("call_")
        self._logprobs: list[Json] = []
        self._finish_reason: str | None = None

    def feed(self, index: int, events: Sequence[Event]) -> str:
        deltas: list[Json] = []
        logprobs: list[Json] = []
        for event in events:
            self._count(event)
            self._outline.follow(event)
            match event:
                case Started():
                    deltas.append({"role": "assistant", "content": ""})
                case Tokens(tokens) if self._speller:
                    logprobs += self._speller.entries(tokens)
                case Text(text):
                    deltas.append({"content": text})
                case Reasoning(text):
                    deltas.append(_reasoning(text))
                case CallStarted(index, name):
                    deltas.append({"tool_calls": [{"index": index, **_call(self._outline.parts[-1].id, name, "")}]})
                case CallArguments(index, text):
                    deltas.append({"tool_calls": [{"index": index, "function": {"arguments": text}}]})
                case Finished(reason=reason):
                    self._finish_reason = "tool_calls" if reason == "stop" and self._outline.calls else reason
        if not deltas and (logprobs or self._options.continuous_usage_stats):
            deltas.append({})  # the tokens' text is held back, but they count
        self._logprobs += logprobs
        choices = [_choice("delta", delta) for delta in deltas]
        if logprobs:
            choices[-1]["logprobs"] = {"content": logprobs}
        if self._finish_reason:
            choices.append(_choice("delta", {}, self._finish_reason))
        return "".join(map(self._chunk, choices))

    def whole(self) -> Json:
        outline = self._outline
        text = outline.joined("text")
        message: Json = {"role": "assistant", "content": None if outline.calls and not text else text, "refusal": None}
        if reasoning := outline.joined("reasoning"):
            message |= _reasoning(reasoning)
        if outline.calls:
            message["tool_calls"] = [_call(call.id, call.name, call.text) for call in outline.calls]
        choice = _choice("message", message, self._finish_reason)
        if self._speller:
            choice["logprobs"] = {"content": self._logprobs}
        return self._final([choice]) | {"object": "chat.completion"}


def _choice(key: str, value: Json, finish_reason: str | None = None) -> Json:
    return {"index": 0, key: value, "logprobs": None, "finish_reason": finish_reason}


def _reasoning(text: str) -> Json:
    return {"reasoning": text, "reasoning_content": text}  # some clients read only the one, some only the other


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
