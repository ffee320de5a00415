"""Reading a request's body: from its bytes to checked objects."""

import codecs
import re
from itertools import chain
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json

from monolane.errors import RequestError
from monolane.server.dialects.protocol import Json
from monolane.server.failures import FieldError
from monolane.server.options import MAX_BODY_VALUES, MAX_NESTING

T = TypeVar("T")
S = TypeVar("S", bound="Shape")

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


def required(value: T | None, field: str) -> T:
    """For a field that only some types of an object need."""
    if value is None:
        raise FieldError(field, "field required")
    return value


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
