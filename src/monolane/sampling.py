"""How tokens are chosen: as a user asks for it, and as a backend is told."""

import json
import math
import reprlib
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any

from monolane.errors import MonolaneError, RequestError

MAX_SAMPLES = 128  # of `n`, as at OpenAI
MAX_LOGPROBS = 20
MAX_STOP_IDS = 64
MAX_STOP_STRINGS = 128  # autocomplete clients send dozens
MAX_STOP_CHARS = 256
MAX_BIASED_TOKENS = 1024
MAX_BIAS = 100.0  # OpenAI's bound, to which vLLM clamps: it bans or forces a token
BAN = -1e15  # a bias that no temperature or penalty undoes. It is finite, so a grammar can still demand the token
MIN_SCALE, MAX_SCALE = 1e-5, 1e5  # what a logit is multiplied or divided by, so that it stays finite in FP32

_RANGES = {
    "temperature": (0.0, math.inf),
    "top_p": (0.0, 1.0),
    "min_p": (0.0, 1.0),
    "repetition_penalty": (MIN_SCALE, MAX_SCALE),
    "presence_penalty": (-2.0, 2.0),
    "frequency_penalty": (-2.0, 2.0),
}


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """What the answer's text must be, under vLLM's names. Exactly one is set."""

    json: Mapping[str, Any] | str | None = None  # a JSON schema, or its text
    json_object: bool | None = None  # any JSON object
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # in Lark, or in GBNF (`root ::= ...`)

    def __post_init__(self) -> None:
        kinds = {"json": Mapping | str, "json_object": bool, "regex": str, "choice": list | tuple, "grammar": str}
        wanted = {"json": "a JSON schema", "json_object": "true or false", "choice": "a list of texts"}
        given = {name: value for name in kinds if (value := getattr(self, name)) is not None}
        for name, value in given.items():
            if not isinstance(value, kinds[name]):
                raise _refusal(f"structured_outputs.{name}", wanted.get(name, "text"), value)
        if sum(value is not False for value in given.values()) != 1:
            raise RequestError(f"structured_outputs must have exactly one of {', '.join(kinds)}")
        if self.choice is not None and not (self.choice and all(isinstance(text, str) for text in self.choice)):
            raise _refusal("structured_outputs.choice", "a list of one or more texts", self.choice)

    @property
    def json_schema(self) -> Any:
        """The schema that `json` or `json_object` stands for, if either is set."""
        if not isinstance(self.json, str):
            return {"type": "object"} if self.json_object else self.json
        try:
            schema = json.loads(self.json)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"structured_outputs.json is not valid JSON: {error}") from None
        if not isinstance(schema, dict):
            raise _refusal("structured_outputs.json", "a JSON schema", self.json)
        return schema


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """A request's options, under vLLM's names. `None` takes the value from the checkpoint's generation_config.json."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    logprobs: int | None = None
    max_tokens: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    n: int = 1
    min_tokens: int = 0
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputsParams | Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            _check_number(name, getattr(self, name), low, high)
        if self.top_p == 0:
            raise RequestError("top_p must be above 0")
        check_integer("top_k", self.top_k, -1)
        check_integer("seed", self.seed)
        check_integer("logprobs", self.logprobs, 0, MAX_LOGPROBS)
        check_integer("max_tokens", self.max_tokens, 1)
        for name, low, high in (("n", 1, MAX_SAMPLES), ("min_tokens", 0, math.inf)):
            if getattr(self, name) is None:
                object.__setattr__(self, name, low)
            check_integer(name, getattr(self, name), low, high)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens is {reprlib.repr(self.min_tokens)}, which is more than max_tokens")
        for name in ("ignore_eos", "skip_special_tokens"):
            if not isinstance(getattr(self, name), bool):
                raise _refusal(name, "true or false", getattr(self, name))
        object.__setattr__(self, "structured_outputs", self.structure)
        if self.stop is not None and not isinstance(self.stop, str):
            _check_list("stop", self.stop, MAX_STOP_STRINGS)
        for text in self.stop_strings:
            if not isinstance(text, str) or not 0 < len(text) <= MAX_STOP_CHARS:
                raise _refusal("each stop string", f"text of 1 to {MAX_STOP_CHARS} characters", text)
        if self.stop_token_ids is not None:
            _check_token_ids("stop_token_ids", self.stop_token_ids, MAX_STOP_IDS)
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                raise _refusal("logit_bias", "a mapping from token ids to numbers", self.logit_bias)
            _check_token_ids("logit_bias", list(self.logit_bias), MAX_BIASED_TOKENS)
            for bias in self.logit_bias.values():
                if not _is_number(bias):
                    raise _refusal("each value of logit_bias", "a number", bias)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @property
    def structure(self) -> StructuredOutputsParams | None:
        """`structured_outputs`, which may be given as a mapping of its fields."""
        given = self.structured_outputs
        if given is None or isinstance(given, StructuredOutputsParams):
            return given
        if not isinstance(given, Mapping):
            raise _refusal("structured_outputs", "a StructuredOutputsParams or a mapping of its fields", given)
        names = [each.name for each in fields(StructuredOutputsParams)]
        for key in given:
            if key not in names:
                raise RequestError(f"structured_outputs takes {', '.join(names)}, but not {reprlib.repr(key)}")
        return StructuredOutputsParams(**given)

    def samples(self) -> list["SamplingParams"]:
        """The options of each of the `n` answers. As in vLLM, their seeds count up from `seed`."""
        if self.n == 1:
            return [self]
        return [replace(self, n=1, seed=None if self.seed is None else int(self.seed) + i) for i in range(self.n)]


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Checked values with every default filled in. They apply in the order of the fields."""

    logprobs: int | None = None  # how many of the likeliest tokens to report, from the raw logits
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1.0  # on tokens of the prompt and of the answer
    frequency_penalty: float = 0.0  # this one and the next, on the answer's tokens alone
    presence_penalty: float = 0.0
    temperature: float = 0.0  # 0 is greedy, otherwise at least 1e-5
    min_p: float = 0.0
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    seed: int = 0  # unsigned, 64 bits
    vocab_limit: int | None = None  # ids from here on only pad the model's vocabulary, and are never sampled

    @property
    def penalises(self) -> bool:
        return (self.repetition_penalty, self.frequency_penalty, self.presence_penalty) != (1.0, 0.0, 0.0)


def resolve(params: SamplingParams, generation: Mapping[str, Any], vocab: int) -> Sampling:
    """Fills in what is unset: from the checkpoint's generation_config.json, and failing that with vLLM's defaults."""
    for name, ids in (("logit_bias", params.logit_bias), ("stop_token_ids", params.stop_token_ids)):
        if ids and max(ids) >= vocab:
            raise RequestError(f"{name} names token {reprlib.repr(max(ids))}, but the vocabulary has {vocab} tokens")
    if generation.get("do_sample") is False:
        generation = {**generation, "temperature": 0.0}

    def value(name: str, default: float) -> Any:
        if (asked := getattr(params, name)) is not None:
            return asked
        if (stored := generation.get(name)) is None:
            return default
        try:
            return getattr(SamplingParams(**{name: stored}), name)
        except RequestError as error:
            raise MonolaneError(f"in the checkpoint's generation_config.json, {error}") from None

    temperature, top_k = value("temperature", 1.0), value("top_k", 0)
    return Sampling(
        logprobs=None if params.logprobs is None else min(int(params.logprobs), vocab),
        logit_bias={int(i): float(max(-MAX_BIAS, min(b, MAX_BIAS))) for i, b in (params.logit_bias or {}).items()},
        repetition_penalty=float(value("repetition_penalty", 1.0)),
        frequency_penalty=float(value("frequency_penalty", 0.0)),
        presence_penalty=float(value("presence_penalty", 0.0)),
        temperature=0.0 if temperature < MIN_SCALE else float(min(temperature, MAX_SCALE)),
        min_p=float(value("min_p", 0.0)),
        top_k=int(top_k) if 0 < top_k < vocab else 0,
        top_p=float(max(value("top_p", 1.0), 0.5 / vocab)),  # the likeliest token alone holds more; FP32 might see 0
        seed=secrets.randbits(64) if params.seed is None else int(params.seed) % 2**64,
    )


def check_integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> None:
    """Passes `None` and whole numbers from `low` to `high`."""
    if value is not None and not (_is_integer(value) and low <= value <= high):
        raise _refusal(name, f"a whole number{_span(low, high)}", value)


def _check_number(name: str, value: Any, low: float, high: float) -> None:
    if value is not None and not (_is_number(value) and low <= value <= high and value != math.inf):
        raise _refusal(name, f"a finite number{_span(low, high)}", value)


def _check_list(name: str, values: Any, most: int) -> None:
    if not isinstance(values, list | tuple | set | frozenset | range):
        raise _refusal(name, "a list", values)
    if len(values) > most:
        raise RequestError(f"{name} has {len(values)} entries, but the limit is {most}")


def _check_token_ids(name: str, ids: Collection[Any], most: int) -> None:
    _check_list(name, ids, most)
    for token_id in ids:
        if not _is_integer(token_id) or token_id < 0:
            raise _refusal(f"each token id in {name}", "a whole number of at least 0", token_id)


def _is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_number(value: Any) -> bool:
    return _is_integer(value) or (isinstance(value, Real) and not isinstance(value, bool) and not math.isnan(value))


def _span(low: float, high: float) -> str:
    if high < math.inf:
        return f" from {low:g} to {high:g}"
    return f" of at least {low:g}" if low > -math.inf else ""


def _refusal(name: str, wanted: str, value: Any) -> RequestError:
    return RequestError(f"{name} must be {wanted}, not {reprlib.repr(value)}")
