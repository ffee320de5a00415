"""What OpenAI's chat and completions APIs share: chunks of choices, usage, and how a stream ends."""

import time
from collections.abc import Sequence
from dataclasses import asdict

from monolane.llm.events import Event, Finished, Started, Stats, Tokens
from monolane.llm.pipeline import Pipeline
from monolane.server.dialects.body import Shape
from monolane.server.dialects.fields import Body
from monolane.server.dialects.logprobs import Speller
from monolane.server.dialects.protocol import Json, new_id, to_json
from monolane.server.dialects.structure import Format
from monolane.server.failures import Failure
from monolane.server.spool import Spool, SpooledList, json_pieces

_DONE = "data: [DONE]\n\n"


class _StreamOptions(Shape):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesBody(Body):
    n: int = 1
    response_format: Format | None = None
    stream_options: _StreamOptions = _StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @property
    def formats(self) -> dict[str, Format | None]:
        return {"response_format": self.response_format}

    def speller(self, pipeline: Pipeline, top: int | None) -> Speller | None:
        return None if top is None else Speller(pipeline, top, as_ids=self.return_tokens_as_token_ids)


class ChoicesReply:
    """The part of a `Reply` that lies around the choices. A prompt's `n` choices have consecutive indices."""

    def __init__(self, id_prefix: str, chunk_object: str, model: str, body: ChoicesBody) -> None:
        self._head = {"id": new_id(id_prefix), "object": chunk_object, "created": int(time.time()), "model": model}
        self._streamed = body.stream
        self._options = body.stream_options
        self._returns_ids = body.return_token_ids
        self._n = body.n
        self._spool = Spool()
        self._prompt_tokens = self._cached_tokens = self._generated_tokens = 0
        self._reasoning_tokens = self._accepted_tokens = 0
        self._stats: Stats | None = None

    def open(self) -> str:
        return ""  # benchmarks take the first chunk for the first token, so none may come before it

    def ping(self) -> str:
        return ": ping\n\n"

    def close(self) -> str:
        if self._options.include_usage or self._options.continuous_usage_stats:
            return f"data: {to_json(self._final([]))}\n\n{_DONE}"
        return _DONE

    def fail(self, failure: Failure) -> str:
        return f"data: {to_json(failure.for_openai())}\n\n{_DONE}"

    def _list(self) -> SpooledList:
        """An empty list for the whole reply, which may grow very long."""
        return SpooledList(self._spool)

    def _count(self, index: int, event: Event) -> None:
        match event:
            case Tokens(tokens):
                self._generated_tokens += len(tokens)
                self._accepted_tokens += sum(token.accepted for token in tokens)
            case Started() if index % self._n == 0:  # a prompt counts once, however many choices it has
                self._prompt_tokens += len(event.prompt_ids)
                self._cached_tokens += event.cached_tokens
            case Finished():
                self._reasoning_tokens += event.reasoning_tokens
                self._stats = event.stats

    def _chunk(self, choice: Json, **more: object) -> str:
        chunk = {**self._head, "choices": [choice], **more}
        if self._options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        data = "".join(json_pieces(chunk)) if choice["logprobs"] else to_json(chunk)
        return f"data: {data}\n\n"

    def _final(self, choices: Sequence[Json]) -> Json:
        stats = asdict(self._stats) if self._stats else None
        return {**self._head, "choices": choices, "usage": self._usage(), "monolane": stats}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._generated_tokens,
            "total_tokens": self._prompt_tokens + self._generated_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            "completion_tokens_details": {
                "reasoning_tokens": self._reasoning_tokens,
                "accepted_prediction_tokens": self._accepted_tokens,
            },
        }
