"""OpenAI's `/v1/completions`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from monolane.jobs import Token
from monolane.llm.events import Event, Finished, Started, Text, Tokens
from monolane.llm.pipeline import Pipeline
from monolane.llm.request import Completion
from monolane.server.dialects.choices import ChoicesBody, ChoicesReply
from monolane.server.dialects.logprobs import COLUMNS
from monolane.server.dialects.protocol import Json, Translation
from monolane.server.dialects.unsupported import NOT_IMPLEMENTED
from monolane.server.failures import FieldError
from monolane.server.options import MAX_BODY_BYTES, MAX_PROMPTS
from monolane.server.spool import SpooledList, spooled

MAX_CHOICES = 1024  # prompts times `n`
MAX_REPEATED = MAX_BODY_BYTES  # so that `n` makes no larger a reply than a list of prompts can
_DEFAULT_MAX_TOKENS = 16  # of this API

_Prompt = str | list[int]


class Request(ChoicesBody):
    prompt: Any
    suffix: str | None = None
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True
    best_of: int | None = None

    @property
    def scores_only(self) -> bool:
        return self.echo and self.token_limit() == 0

    @property
    def max_answer_tokens(self) -> int | None:
        """The engine always generates, so a request for the prompt's scores alone gets one token, which is dropped."""
        return 1 if self.scores_only else self.token_limit(_DEFAULT_MAX_TOKENS)


def translate(raw: bytes, model: str, pipeline: Pipeline) -> Translation:
    body = Request.parse(raw)
    prompts = _prompts(body.prompt)
    if body.echo and body.suffix:
        raise FieldError("echo", "cannot go with a suffix")
    if body.best_of not in (None, 1, body.n):
        raise FieldError("best_of", NOT_IMPLEMENTED)
    adds_bos = pipeline.tokenizer and pipeline.tokenizer.with_bos([])
    if not body.add_special_tokens and adds_bos and any(isinstance(prompt, str) for prompt in prompts):
        raise FieldError("add_special_tokens", "a text always gets this model's BOS, so send token ids to go without")
    first = body.turn(Completion(prompt=""), formats=body.formats, logprobs=body.logprobs, n=body.n)
    if len(prompts) * body.n > MAX_CHOICES:
        raise FieldError("n", f"makes {len(prompts) * body.n} choices of these prompts, and the limit is {MAX_CHOICES}")
    repeats = body.echo or body.return_token_ids
    if repeats and sum(map(len, prompts)) * body.n > MAX_REPEATED:
        raise FieldError(
            "n", f"makes the reply repeat more than the limit of {MAX_REPEATED} characters or ids of prompts"
        )
    samples = replace(first, prompt_logprobs=body.logprobs if body.echo else None).samples()
    inputs = [Completion(prompt=prompt, suffix=body.suffix or None) for prompt in prompts]
    turns = [replace(sample, input=each) for each in inputs for sample in samples]
    reply = _Reply(model, body, prompts, pipeline)
    return Translation(turns=turns, together=body.n, reply=reply, streamed=body.stream, repeats_prompt=repeats)


def _prompts(prompt: object) -> list[_Prompt]:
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
    logprobs: dict[str, SpooledList]
    ids: dict[str, SpooledList]
    pieces: list[str] = field(default_factory=list)
    offset: int = 0  # in the text, of the next token
    finish_reason: str | None = None


class _Reply(ChoicesReply):
    def __init__(self, model: str, body: Request, prompts: Sequence[_Prompt], pipeline: Pipeline) -> None:
        super().__init__("cmpl-", "text_completion", model, body)
        self._body = body
        self._prompts = prompts
        self._tokenizer = pipeline.tokenizer
        self._speller = body.speller(pipeline, body.logprobs)
        columns = COLUMNS if self._speller else ()
        ids = ("prompt_token_ids", "token_ids") if self._returns_ids else ()
        self._choices = [
            _Choice({name: self._list() for name in columns}, {name: self._list() for name in ids})
            for _ in range(len(prompts) * body.n)
        ]

    def feed(self, index: int, events: Sequence[Event]) -> str:
        choice = self._choices[index]
        text = ""
        tokens: list[Token] = []  # those to score, an echoed prompt's included
        ids: dict[str, list[int]] = {"token_ids": []}
        for event in events:
            if self._body.scores_only and isinstance(event, Tokens | Text):
                continue
            self._count(index, event)
            match event:
                case Started():
                    if self._returns_ids:
                        ids["prompt_token_ids"] = list(event.prompt_ids)
                    if self._body.echo:
                        text += self._echo(self._prompts[index // self._body.n], event, choice)
                        tokens += [Token(event.prompt_ids[0]), *(event.prompt_logprobs or ())]
                case Tokens():
                    tokens += event.tokens
                    ids["token_ids"] += (token.id for token in event.tokens)
                case Text():
                    text += event.text
                case Finished():
                    choice.finish_reason = "length" if self._body.scores_only else event.reason
        columns, choice.offset = self._speller.columns(tokens, choice.offset) if self._speller else ({}, 0)
        if self._streamed:
            logprobs = {name: spooled(column) for name, column in columns.items()}
            chunk = _choice(index, text, logprobs, choice.finish_reason)
            return self._chunk(chunk | ids if self._returns_ids else chunk)
        choice.pieces.append(text)
        for name, kept in choice.logprobs.items():
            kept.extend(columns[name])
        for name, kept in choice.ids.items():
            kept.extend(ids.get(name, ()))
        return ""

    def whole(self) -> Json:
        return self._final(
            [
                _choice(index, "".join(choice.pieces), choice.logprobs, choice.finish_reason) | choice.ids
                for index, choice in enumerate(self._choices)
            ]
        )

    def _echo(self, prompt: _Prompt, started: Started, choice: _Choice) -> str:
        if not isinstance(prompt, str):
            return self._spelled(prompt)
        if self._speller:  # the ids may open with a BOS that the text lacks
            choice.offset = len(prompt) - len(self._spelled(started.prompt_ids))
        return prompt

    def _spelled(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids) if self._tokenizer else ""


def _choice(index: int, text: str, logprobs: Json, finish_reason: str | None) -> Json:
    return {"index": index, "text": text, "logprobs": logprobs or None, "finish_reason": finish_reason}
