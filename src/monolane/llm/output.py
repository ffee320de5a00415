"""What the library returns, gathered from a turn's events."""

import secrets
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from monolane.jobs import Token
from monolane.llm.events import CallArguments, CallStarted, Event, Finished, Reasoning, Started, Stats, Text, Tokens


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object, unless `finish_reason` is "length" and this is the last call


@dataclass(frozen=True, kw_only=True)
class Delta:
    """What is new in a stream. An answer's last one has `finish_reason` and `stats`."""

    text: str
    token_ids: list[int]
    logprobs: list[dict[int, float]] | None  # per token: the chosen one, then the likeliest
    finish_reason: Literal["stop", "length"] | None
    stats: Stats | None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # each is whole
    index: int = 0  # which of the `n` answers this belongs to
    stop_reason: str | None = None  # the stop string that ended the answer


@dataclass(frozen=True, kw_only=True)
class Completed(Delta):
    """A whole answer."""

    finish_reason: Literal["stop", "length"]
    stats: Stats

    @property
    def cumulative_logprob(self) -> float | None:
        if self.logprobs is None:
            return None
        return sum(logprobs[token_id] for token_id, logprobs in zip(self.token_ids, self.logprobs, strict=True))


@dataclass(frozen=True, kw_only=True)
class Output(Completed):
    """The result for one prompt. Its own fields are those of the first answer, and `outputs` has all `n`."""

    outputs: list[Completed] = field(repr=False)
    prompt: str | None = field(repr=False)  # None for a chat, or for token ids
    prompt_token_ids: list[int] = field(repr=False)


class Deltas:
    """Makes deltas of the events of one turn's answers. It holds a call back until the next one starts, or the end."""

    def __init__(self) -> None:
        self._calls: dict[int, list[tuple[str, list[str]]]] = defaultdict(list)  # names, and pieces of arguments
        self._given: dict[int, int] = defaultdict(int)

    def of(self, index: int, events: Sequence[Event]) -> Delta:
        calls = self._calls[index]
        tokens: list[Token] = []
        finished = None
        for event in events:
            if isinstance(event, Tokens):
                tokens += event.tokens
            elif isinstance(event, CallStarted):
                calls.append((event.name, []))
            elif isinstance(event, CallArguments):
                calls[event.index][1].append(event.text)
            elif isinstance(event, Finished):
                finished = event
        whole = calls[self._given[index] : None if finished else -1]
        self._given[index] += len(whole)
        return Delta(
            text="".join(event.text for event in events if isinstance(event, Text)),
            token_ids=[token.id for token in tokens],
            logprobs=[token.logprobs for token in tokens if token.logprobs is not None] or None,
            finish_reason=finished.reason if finished else None,
            stats=finished.stats if finished else None,
            reasoning="".join(event.text for event in events if isinstance(event, Reasoning)),
            tool_calls=[
                ToolCall(id=f"call_{secrets.token_hex(12)}", name=name, arguments="".join(pieces))
                for name, pieces in whole
            ],
            index=index,
            stop_reason=finished.stop_string if finished else None,
        )


def output_of(*answers: Iterable[Event], prompt: str | None = None) -> Output:
    """Takes all the events of each of a turn's answers."""
    listed = [list(events) for events in answers]
    outputs = [Completed(**vars(Deltas().of(index, events))) for index, events in enumerate(listed)]
    prompt_ids = next((event.prompt_ids for event in listed[0] if isinstance(event, Started)), ())
    return Output(**vars(outputs[0]), outputs=outputs, prompt=prompt, prompt_token_ids=list(prompt_ids))
