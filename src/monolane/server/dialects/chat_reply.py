"""OpenAI's `/v1/chat/completions`: the reply."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from monolane.jobs import Token
from monolane.llm.events import CallArguments, CallStarted, Event, Finished, Reasoning, Started, Text, Tokens
from monolane.server.dialects.choices import ChoicesBody, ChoicesReply
from monolane.server.dialects.logprobs import Speller
from monolane.server.dialects.parts import Outline
from monolane.server.dialects.protocol import Json
from monolane.server.spool import SpooledList, spooled


@dataclass
class _Choice:
    logprobs: SpooledList
    outline: Outline = field(default_factory=lambda: Outline("call_"))
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None


class ChatReply(ChoicesReply):
    def __init__(self, model: str, body: ChoicesBody, speller: Speller | None, *, shows_reasoning: bool) -> None:
        super().__init__("chatcmpl-", "chat.completion.chunk", model, body)
        self._speller = speller
        self._shows_reasoning = shows_reasoning
        self._choices = [_Choice(self._list()) for _ in range(body.n)]
        self._prompt_ids: Json = {}  # with `return_token_ids`, the field that holds them

    def feed(self, index: int, events: Sequence[Event]) -> str:
        choice = self._choices[index]
        deltas: list[Json] = []
        tokens: list[Token] = []
        opening: Json = {}
        for event in events:
            self._count(index, event)
            choice.outline.follow(event)
            match event:
                case Started():
                    deltas.append({"role": "assistant", "content": ""})
                    if self._returns_ids and not self._prompt_ids:
                        opening = self._prompt_ids = {"prompt_token_ids": list(event.prompt_ids)}
                case Tokens():
                    tokens += event.tokens
                case Text(text):
                    deltas.append({"content": text})
                case Reasoning(text) if self._shows_reasoning:
                    deltas.append(_reasoning(text))
                case CallStarted(number, name):
                    deltas.append({"tool_calls": [{"index": number, **_call(choice.outline.parts[-1].id, name, "")}]})
                case CallArguments(number, text):
                    deltas.append({"tool_calls": [{"index": number, "function": {"arguments": text}}]})
                case Finished(reason=reason):
                    choice.finish_reason = "tool_calls" if reason == "stop" and choice.outline.calls else reason
        if self._streamed:
            return self._chunks(index, deltas, tokens, opening)
        if self._speller:
            choice.logprobs.extend(self._speller.entries(tokens))
        choice.token_ids += (token.id for token in tokens)
        return ""

    def whole(self) -> Json:
        choices = [self._whole_choice(index, choice) for index, choice in enumerate(self._choices)]
        return self._final(choices) | {"object": "chat.completion"} | self._prompt_ids

    def _chunks(self, index: int, deltas: list[Json], tokens: list[Token], opening: Json) -> str:
        """A chunk for each delta. The first carries `opening`, and the last what was asked about the tokens."""
        about: Json = {}
        if tokens and self._speller:
            about["logprobs"] = {"content": spooled(self._speller.entries(tokens))}
        if tokens and self._returns_ids:
            about["token_ids"] = [token.id for token in tokens]
        if not deltas and (about or self._options.continuous_usage_stats):
            deltas = [{}]  # the tokens' text is held back, but they count
        choices = [_choice(index, "delta", delta) for delta in deltas]
        if about:
            choices[-1] |= about
        if reason := self._choices[index].finish_reason:
            choices.append(_choice(index, "delta", {}, reason))
        return "".join(self._chunk(choice, **({} if place else opening)) for place, choice in enumerate(choices))

    def _whole_choice(self, index: int, choice: _Choice) -> Json:
        outline = choice.outline
        text = outline.joined("text")
        message: Json = {"role": "assistant", "content": None if outline.calls and not text else text, "refusal": None}
        if self._shows_reasoning and (reasoning := outline.joined("reasoning")):
            message |= _reasoning(reasoning)
        if outline.calls:
            message["tool_calls"] = [_call(call.id, call.name, call.text) for call in outline.calls]
        whole = _choice(index, "message", message, choice.finish_reason)
        if self._speller:
            whole["logprobs"] = {"content": choice.logprobs}
        if self._returns_ids:
            whole["token_ids"] = choice.token_ids
        return whole


def _choice(index: int, key: str, value: Json, finish_reason: str | None = None) -> Json:
    return {"index": index, key: value, "logprobs": None, "finish_reason": finish_reason}


def _reasoning(text: str) -> Json:
    return {"reasoning": text, "reasoning_content": text}  # some clients read only the one, some only the other


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
