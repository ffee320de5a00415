"""OpenAI's `/v1/completions`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from monolane.backends.protocol import Token
from monolane.llm.events import Event, Finished, Started, Text, Tokens
from monolane.llm.pipeline import Pipeline
from monolane.llm.request import Completion, Turn
from monolane.server.dialects.body import Body
from monolane.server.dialects.choices import ChoicesReply, ResponseFormat, StreamOptions
from monolane.server.dialects.logprobs import Speller
from monolane.server.dialects.protocol import Json, Translation
from monolane.server.failures import FieldError
from monolane.server.options import MAX_PROMPTS


class _Body(Body):
    prompt: Any
    suffix: str | None = None
    max_tokens: int = 16  # this API's default
    echo: bool = False
    logprobs: int | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream_options: StreamOptions = StreamOptions()

    @property
    def scores_only(self) -> bool:
        return self.echo and self.max_tokens == 0


def translate(raw: bytes, model: str, pipeline: Pipeline) -> Translation:
    body = _Body.parse(raw)
    if body.echo and body.suffix:
        raise FieldError("echo", "cannot go with a suffix")
    prompts = _prompts(body.prompt)
    # The engine always generates, so a request for the prompt's scores alone gets one token, which is dropped.
    params = body.params(1 if body.scores_only else body.max_tokens, body.logprobs)
    turns = [
        Turn(
            input=Completion(prompt=prompt, suffix=body.suffix or None),
            params=params,
            json_schema=body.response_format.json_schema("response_format"),
            prompt_logprobs=body.logprobs if body.echo else None,
        )
        for prompt in prompts
    ]
    return Translation(turns=turns, reply=_Reply(model, body, prompts, pipeline), streamed=body.stream)


def _prompts(prompt: object) -> list[str | list[int]]:
    def is_one(value: object) -> bool:
        return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {int})

    batch: Any = [prompt] if is_one(prompt) else prompt
    if not isinstance(batch, list) or not all(map(is_one, batch[: MAX_PROMPTS + 1])):
        raise FieldError("prompt", "must be text, a list of token ids, or a list of either")
    if len(batch) > MAX_PROMPTS:
        raise FieldError("prompt", f"has {len(batch)} prompts, and the limit is {MAX_PROMPTS}")
    return batch


@dataclass
class _Choice:
    pieces: list[str] = field(default_factory=list)
    logprobs: dict[str, list[object]] = field(default_factory=dict)
    offset: int = 0  # in the text, of the next token
    finish_reason: str | None = None


class _Reply(ChoicesReply):
    def __init__(self, model: str, body: _Body, prompts: Sequence[str | list[int]], pipeline: Pipeline) -> None:
        super().__init__("cmpl-", "text_completion", model, body.stream_options)
        self._body = body
        self._prompts = prompts
        self._tokenizer = pipeline.tokenizer
        self._speller = None if body.logprobs is None else Speller(pipeline, body.logprobs)
        self._choices: list[_Choice] = []

    def feed(self, index: int, events: Sequence[Event]) -> str:
        text = ""
        tokens: list[Token] = []
        for event in events:
            if self._body.scores_only and isinstance(event, Tokens | Text):
                continue
            self._count(event)
            match event:
                case Started():
                    started = _Choice()
                    if self._body.echo:
                        prompt = self._prompts[len(self._choices)]
                        text += prompt if isinstance(prompt, str) else self._spelled(prompt)
                        tokens += [Token(event.prompt_ids[0]), *(event.prompt_logprobs or ())]
                        if self._speller and isinstance(prompt, str):  # the ids may open with a BOS that the text lacks
                            started.offset = len(prompt) - len(self._spelled(event.prompt_ids))
                    self._choices.append(started)
                case Tokens():
                    tokens += event.tokens
                case Text():
                    text += event.text
                case Finished():
                    self._choices[-1].finish_reason = "length" if self._body.scores_only else event.reason
        choice = self._choices[-1]
        choice.pieces.append(text)
        logprobs = None
        if self._speller:
            logprobs, choice.offset = self._speller.columns(tokens, choice.offset)
            for name, column in logprobs.items():
                choice.logprobs.setdefault(name, []).extend(column)
        return self._chunk(_choice(len(self._choices) - 1, text, logprobs, choice.finish_reason))

    def whole(self) -> Json:
        return self._final(
            [
                _choice(index, "".join(choice.pieces), choice.logprobs or None, choice.finish_reason)
                for index, choice in enumerate(self._choices)
            ]
        )

    def _spelled(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids) if self._tokenizer else ""


def _choice(index: int, text: str, logprobs: Json | None, finish_reason: str | None) -> Json:
    return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason}
