"""What the server costs: a stream over HTTP beside the library's, an agent's next turn, and a JSON schema.

The real server runs on a loopback port, with the benchmark's client in another process.
"""

import json
import math
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from statistics import median
from typing import Any

from monolane.bench import client
from monolane.bench.measure import REPEATS, Speed, fixed_length, median_speed, require_length, sample_tokens
from monolane.errors import MonolaneError
from monolane.llm.output import output_of
from monolane.llm.pipeline import Pipeline
from monolane.llm.request import Chat, Turn
from monolane.sampling import MAX_BIAS, MAX_BIASED_TOKENS, SamplingParams

NEW_TOKENS = 800  # what a typical agent's turn adds to its history
TEMPLATE_TOKENS = 128  # room for what a chat template puts around that turn

_SIGNAL_AGAIN_S = 1.0  # a signal that comes before the server has set its handler is lost
_STRING_TOKENS = 12  # about how long a random model's strings are made to be
_RANDOM_LOG_MEAN_EXP = 2.0  # of random weights' logits, which are normal with a deviation of 2


@dataclass(frozen=True, kw_only=True)
class Timing:
    """One streamed answer, by the client's clock."""

    ttft_ms: float
    tokens_per_s: float
    tokens: int
    prompt_tokens: int
    cached_tokens: int


Ask = Callable[[Mapping[str, Any]], Timing]
"""Sends a chat request with these fields."""


def while_serving(pipeline: Pipeline, work: Callable[[Ask], None]) -> None:
    """Serves on the main thread exactly as `monolane serve` does, until `work` on another has ended it by SIGTERM."""
    from monolane.server import ServerOptions, listen, serve

    options = ServerOptions(port=0)
    interrupted, served = threading.Event(), threading.Event()

    def drive(process: "subprocess.Popen[str]", listener: socket.socket) -> None:
        try:
            work(lambda fields: _ask(process, fields))
        finally:
            if listener.fileno() < 0:  # the server closed it unasked by us, so it has taken a Ctrl-C
                interrupted.set()
            while not served.is_set():
                os.kill(os.getpid(), signal.SIGTERM)
                served.wait(_SIGNAL_AGAIN_S)

    usual_handler = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        with listen(options) as listener, _start_client(listener.getsockname()[1]) as process:
            with ThreadPoolExecutor(1) as driver:
                outcome = driver.submit(drive, process, listener)
                try:
                    serve(pipeline, options, listener)
                finally:
                    served.set()
                    process.kill()
            if interrupted.is_set():
                raise KeyboardInterrupt
            outcome.result()
    finally:
        signal.signal(signal.SIGTERM, usual_handler)


def _start_client(port: int) -> "subprocess.Popen[str]":
    command = [sys.executable, "-I", client.__file__, str(port)]
    # In a session of its own, the terminal's Ctrl-C does not reach it.
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True)


def _ask(process: "subprocess.Popen[str]", fields: Mapping[str, Any]) -> Timing:
    assert process.stdin and process.stdout
    streaming = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    print(json.dumps({"model": "bench", **fields, **streaming}), file=process.stdin, flush=True)
    reply = json.loads(process.stdout.readline() or '{"error": "the client has ended"}')
    if "error" in reply:
        raise MonolaneError(f"a request of the benchmark failed: {reply['error']}")
    return Timing(**reply)


def _record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


# Keys, free strings, enums, numbers and nesting, as in tool calls, in a list that is too long for any answer to end.
_FINDING = _record(
    path={"type": "string"},
    line={"type": "integer", "minimum": 1, "maximum": 9999},
    severity={"enum": ["error", "warning", "note"]},
    message={"type": "string"},
    fix=_record(old={"type": "string"}, new={"type": "string"}, safe={"type": "boolean"}),
)
SCHEMA = _record(findings={"type": "array", "items": _FINDING, "minItems": 1000})


@dataclass(frozen=True, kw_only=True)
class Served:
    """Medians, by the client's clock."""

    http_tokens_per_s: float  # the library's prompt and sampling
    turn_ttft_ms: float
    turn_cached_tokens: int
    turn_new_tokens: int  # all that was prefilled: the new message, its template, and the history's last part of a page
    schema_tokens_per_s: float
    no_schema_tokens_per_s: float  # the same request without the schema


def measure_served(
    pipeline: Pipeline,
    contexts: Sequence[int],
    tokens: int,
    params: SamplingParams,
    report: Callable[[Speed, Served], None],
) -> None:
    """Reports each context's speed through the library and through the server. `pipeline` needs its prefix cache."""
    params = fixed_length(params, tokens)
    scripts = [_Script.write(pipeline, context) for context in contexts]
    turns = [Turn(input=Chat(messages=script.history), params=params) for script in scripts]
    library = [
        median_speed([output_of(pipeline.start(turn)).stats for _ in range(1 + REPEATS)][1:], context, tokens)
        for context, turn in zip(contexts, turns, strict=True)
    ]
    structured = structured_params(pipeline, params)

    def work(ask: Ask) -> None:
        for speed, script in zip(library, scripts, strict=True):
            report(speed, _time_script(ask, script, params, structured))

    while_serving(pipeline, work)


def structured_params(pipeline: Pipeline, params: SamplingParams) -> SamplingParams:
    """Makes random weights write JSON as a trained model does, so that the grammar has its usual work.

    Left alone they would stay in their first string for ever, and between values write little but white space.
    """
    tokenizer, vocab = pipeline.tokenizer, pipeline.info.vocab
    if not pipeline.checkpoint.random_weights or tokenizer is None:
        return params
    blank = [token for token in range(vocab) if tokenizer.token_bytes(token).isspace()]
    bias = dict.fromkeys(blank[: MAX_BIASED_TOKENS - 1], -MAX_BIAS)
    bias[tokenizer.encode_shielded('"')[-1]] = math.log(vocab / _STRING_TOKENS) + _RANDOM_LOG_MEAN_EXP
    return replace(params, temperature=params.temperature or 1.0, logit_bias=bias)


@dataclass(frozen=True)
class _Script:
    history: Sequence[dict[str, str]]
    next_messages: Sequence[str]  # each differs from its first word, so that no turn finds another in the cache

    @classmethod
    def write(cls, pipeline: Pipeline, context: int) -> "_Script":
        if (tokenizer := pipeline.tokenizer) is None:
            raise MonolaneError("the HTTP benchmark needs a tokenizer, and this model has none")
        around = pipeline.count_tokens(Chat(messages=[_user("x")])) - 1
        ids = sample_tokens(pipeline, max(1, context - around) + NEW_TOKENS)
        old, new = tokenizer.decode(ids[:-NEW_TOKENS]), tokenizer.decode(ids[-NEW_TOKENS:])
        return cls([_user(old)], [f"{turn}{new}" for turn in range(1 + REPEATS)])


def _time_script(ask: Ask, script: _Script, params: SamplingParams, structured: SamplingParams) -> Served:
    def after_warm_up(requests: Iterable[dict[str, Any]]) -> list[Timing]:
        return [ask(request) for request in requests][1:]

    def speed(sampling: SamplingParams, **more: Any) -> float:
        fields = {name: value for name, value in asdict(sampling).items() if value is not None}
        timings = after_warm_up({"messages": script.history, "seed": n, **fields, **more} for n in range(1 + REPEATS))
        require_length([timing.tokens for timing in timings], fields["max_tokens"])
        return median(timing.tokens_per_s for timing in timings)

    plain = speed(params)
    history = [*script.history, {"role": "assistant", "content": "Understood."}]
    turns = after_warm_up({"messages": [*history, _user(text)], "max_tokens": 1} for text in script.next_messages)
    response_format = {"type": "json_schema", "json_schema": {"name": "review", "schema": SCHEMA}}
    return Served(
        http_tokens_per_s=plain,
        turn_ttft_ms=median(turn.ttft_ms for turn in turns),
        turn_cached_tokens=turns[-1].cached_tokens,
        turn_new_tokens=turns[-1].prompt_tokens - turns[-1].cached_tokens,
        schema_tokens_per_s=speed(structured, response_format=response_format),
        no_schema_tokens_per_s=speed(structured),
    )


def _user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}
