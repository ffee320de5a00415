"""An agent's requests, timed from outside an engine, so that any engine can be given the same ones."""

import random
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from statistics import median
from typing import Any

from monolane.bench.measure import require_length

SHORT_TOKENS = 128
TURN_TOKENS = 800
ANSWER_TOKENS = 256
AGENT_ANSWER_TOKENS = 500
_IDS = range(1000, 30_000)  # ordinary tokens in any real vocabulary

Sample = dict[str, float]


@dataclass(frozen=True)
class Timing:
    """Of some requests that were sent together."""

    seconds: float  # until the last answer has ended
    lengths: list[int]  # of the answers
    cached_tokens: int  # of all the prompts


Send = Callable[[list[list[int]], int], Timing]  # has each prompt answered greedily, with so many tokens


class Workload:
    """Each kind of cell is a method, which gives samples for as long as it is asked.

    Prompts are random ids, so they share nothing unless the kind says so.
    """

    KINDS: tuple[str, ...] = ("cold", "turn", "agent", "decode", "total")

    def __init__(self, send: Send) -> None:
        self._send = send
        self._random = random.Random(0)

    def cell(self, kind: str, size: int, repeats: int) -> dict[str, Any]:
        """The medians, and all samples. The first sample warms up, and is left out of the medians."""
        source: Generator[Sample] = getattr(self, kind)(size)
        with closing(source):
            samples = [next(source) for _ in range(1 + repeats)]
        columns = {name: [round(sample[name], 3) for sample in samples] for name in samples[0]}
        medians = {name: round(median(values[1:]), 3) for name, values in columns.items()}
        return {"cell": f"{kind}:{size}", **medians, "samples": columns}

    def cold(self, tokens: int) -> Iterator[Sample]:
        """The first token of a prompt of so many tokens."""
        while True:
            yield {"ttft_ms": 1e3 * self._time([self._prompt(tokens)]).seconds}

    def turn(self, tokens: int) -> Iterator[Sample]:
        """The first token of 800 new ones, after so many or more that are cached."""
        for timing in self._turns(tokens, 1):
            yield {"ttft_ms": 1e3 * timing.seconds, "cached_tokens": timing.cached_tokens}

    def agent(self, tokens: int) -> Iterator[Sample]:
        """The whole of such a turn, with an answer of 500 tokens."""
        for timing in self._turns(tokens, AGENT_ANSWER_TOKENS):
            yield {"turn_ms": 1e3 * timing.seconds, "cached_tokens": timing.cached_tokens}

    def decode(self, tokens: int) -> Iterator[Sample]:
        """One request's speed after a prompt of so many tokens: what a long answer takes more than a short one."""
        self._time(prompts := [self._prompt(tokens)])
        while True:
            short, long = self._time(prompts), self._time(prompts, 1 + ANSWER_TOKENS)
            yield {"tokens_per_s": ANSWER_TOKENS / (long.seconds - short.seconds)}

    def total(self, requests: int) -> Iterator[Sample]:
        """The speed in all of so many requests of 128 + 256 tokens that are sent together, their prefill included."""
        while True:
            timing = self._time([self._prompt(SHORT_TOKENS) for _ in range(requests)], ANSWER_TOKENS)
            yield {"tokens_per_s": sum(timing.lengths) / timing.seconds}

    def _turns(self, tokens: int, answer_tokens: int) -> Iterator[Timing]:
        """Answers are left out of the history, so that engines which answer differently still get the same prompts."""
        self._time([prompt := self._prompt(tokens)])
        while True:
            prompt = prompt + self._prompt(TURN_TOKENS)
            yield self._time([prompt], answer_tokens)

    def _prompt(self, tokens: int) -> list[int]:
        return self._random.choices(_IDS, k=tokens)

    def _time(self, prompts: list[list[int]], tokens: int = 1) -> Timing:
        timing = self._send(prompts, tokens)
        require_length(timing.lengths, tokens)
        return timing


def longest_prompt(cells: list[tuple[str, int]], repeats: int) -> int:
    """That these cells may send, with the turns that are added to it."""
    return max(SHORT_TOKENS if kind == "total" else size for kind, size in cells) + (1 + repeats) * TURN_TOKENS
