"""Reading a request's body: the JSON, the fields that every dialect shares, and the options that we refuse."""

import codecs
import re
from collections.abc import Mapping
from itertools import chain
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, Strict, ValidationError, model_validator
from pydantic_core import from_json

from monolane.errors import RequestError
from monolane.llm.request import Tool
from monolane.sampling import SamplingParams
from monolane.server.dialects.protocol import Json
from monolane.server.failures import FieldError
from monolane.server.options import MAX_BODY_VALUES, MAX_NESTING
from monolane.text.messages import left_out

T = TypeVar("T")
S = TypeVar("S", bound="Shape")

# Options of OpenAI, vLLM and llama.cpp that would change the answer, each with the values that ask for nothing.
_NOT_IMPLEMENTED: Mapping[str, tuple[object, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "function_call": ("none",),
    "functions": ([],),
    "grammar": ("",),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "include_stop_str_in_output": (False,),
    "json_schema": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "min_tokens": (0,),
    "mirostat": (0,),
    "modalities": (["text"],),
    "n": (1,),
    "n_predict": (-1,),
    "no_repeat_ngram_size": (0,),
    "prompt_logprobs": (),
    "repeat_penalty": (1,),
    "skip_special_tokens": (True,),
    "structured_outputs": ({},),
    "tfs_z": (1,),
    "top_a": (0,),
    "top_n_sigma": (-1, 0),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "xtc_probability": (0,),
}

# An escaped backslash or a surrogate pair, which stay as they are, or else half a pair.
_SURROGATE = re.compile(rb"(\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})|\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE)


def _text_as_part(value: object) -> object:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


Parts = Annotated[list[T], BeforeValidator(_text_as_part)]
"""A list of typed parts, for which a plain string may stand."""

Typed = Annotated[T, BeforeValidator(lambda value: {"type": value} if isinstance(value, str) else value)]
"""An object for which its type alone may stand."""

Strings = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class Shape(BaseModel):
    """An object in a body. Unknown fields pass, a null is the same as no field, and no type is coerced."""

    model_config = ConfigDict(strict=True, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: object) -> object:
        if isinstance(value, dict) and None in value.values():
            return {name: field for name, field in value.items() if field is not None}
        return value


class Body(Shape):
    """What every dialect takes. Where its own API lacks one of these, it is an extension under vLLM's name."""

    stream: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Annotated[int, Strict(False)], float] | None = None  # JSON's keys are strings
    seed: int | None = None
    stop: Strings = Field(default_factory=list)
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    chat_template_kwargs: Json = Field(default_factory=dict)

    @classmethod
    def parse(cls, body: bytes) -> Self:
        fields = read_fields(body)
        for name in sorted(fields.keys() & _NOT_IMPLEMENTED.keys()):
            if fields[name] is not None and fields[name] not in _NOT_IMPLEMENTED[name]:
                raise FieldError(name, "Monolane does not implement this option")
        return validated(cls, fields)

    def params(self, max_tokens: int | None, logprobs: int | None = None) -> SamplingParams:
        """The values go unchecked: the pipeline checks them, for the library too."""
        return SamplingParams(
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            seed=self.seed,
            logprobs=logprobs,
            max_tokens=max_tokens,
            stop=self.stop,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
        )

    def template_kwargs(self, effort: str | None, thinking: bool | None = None) -> Json:
        """The API's own reasoning options in the words of chat templates. `chat_template_kwargs` wins over them."""
        if effort == "none":
            thinking = False
        implied = {"reasoning_effort": effort, "enable_thinking": thinking}
        return {name: value for name, value in implied.items() if value is not None} | self.chat_template_kwargs


class Format(Shape):
    """The form that the answer's text must take."""

    type: Literal["text", "json_object", "json_schema"]
    schema_: Json | None = Field(default=None, alias="schema")

    def json_schema(self, field: str) -> Json | None:
        if self.type == "json_schema":
            return required(self.schema_, f"{field}.schema")
        return {"type": "object"} if self.type == "json_object" else None


def required(value: T | None, field: str) -> T:
    """For a field that only some types of an object need."""
    if value is None:
        raise FieldError(field, "field required")
    return value


def tool_named(name: str, tools: list[Tool]) -> Tool:
    for tool in tools:
        if tool.name == name:
            return tool
    raise FieldError("tool_choice", f"{name!r} is not among the tools that the model can call")


def assistant_message(texts: list[str], thoughts: list[str], calls: list[Json]) -> Json:
    """The parts of one of the model's earlier answers, put together again as the pipeline takes them."""
    message: Json = {"role": "assistant", "content": "".join(texts)}
    if any(thoughts):
        message["reasoning_content"] = "".join(thoughts)
    if calls:
        message["tool_calls"] = calls
    return message


def not_text(kind: str, field: str, *, from_tool: bool) -> str:
    """Refuses an image or the like, unless a tool gave it."""
    if not from_tool:
        raise FieldError(field, f"the model reads only text, not content of type {kind!r}")
    return left_out(kind)


def validated(shape: type[S], fields: Json) -> S:
    """The fields as this shape, or a `FieldError` for the first that does not fit it."""
    try:
        return shape.model_validate(fields)
    except ValidationError as error:
        raise _first_fault(error) from None


def read_fields(body: bytes) -> Json:
    """The body as a JSON object that is within the server's limits."""
    try:
        value = _parse(body.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        if "recursion limit" in str(error):
            raise RequestError(f"the body is nested deeper than the limit of {MAX_NESTING} levels") from None
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise RequestError("the body must be a JSON object")
    _check_count(value)
    return value


def _parse(body: bytes) -> Any:
    """JavaScript clients cut a tool's output within an emoji, and then send that half with every later turn."""
    try:
        return from_json(body, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        if "hex escape" not in str(error):
            raise
    mended = _SURROGATE.sub(lambda match: match[1] or rb"\ufffd", body)
    return from_json(mended, allow_inf_nan=False, cache_strings="keys")


def _check_count(fields: Json) -> None:
    """Comes before pydantic, which builds an object or an error for every entry before it reports the first."""
    left = MAX_BODY_VALUES
    for name, value in fields.items():
        left -= 1
        level = [value] if name != "prompt" and isinstance(value, dict | list) else []  # token ids go unvalidated
        while level and (left := left - sum(map(len, level))) >= 0:
            children = chain.from_iterable(node.values() if isinstance(node, dict) else node for node in level)
            level = [child for child in children if isinstance(child, dict | list)]
        if left < 0:
            raise FieldError(name[:64], f"takes the body past its limit of {MAX_BODY_VALUES} JSON values")


def _first_fault(error: ValidationError) -> FieldError:
    fault = error.errors(include_url=False, include_input=False)[0]
    cause = "Input should be an object" if fault["type"] in ("model_type", "dict_type") else fault["msg"]
    return FieldError(".".join(map(str, fault["loc"])), cause[0].lower() + cause[1:])
