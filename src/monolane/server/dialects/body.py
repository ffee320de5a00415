"""Reading a request's body: from its bytes to checked objects."""

import codecs
import re
from itertools import chain
from typing import Annotated, Any, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    GetCoreSchemaHandler,
    ValidationError,
    model_validator,
)
from pydantic_core import CoreSchema, from_json

from monolane.errors import RequestError
from monolane.server.dialects.protocol import Json
from monolane.server.failures import FieldError
from monolane.server.options import MAX_BODY_VALUES, MAX_NESTING

T = TypeVar("T")
S = TypeVar("S", bound="Shape")

# A surrogate pair, or else half of one.
_SURROGATE = re.compile(rb"\\u[dD](?:([89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F])|[89a-fA-F])[0-9a-fA-F]{2}")
_ID_FIELDS = ("prompt", "tokens")  # their token ids go unvalidated, and so cost little
_SLICE_BYTES = 1 << 17
_MAX_NAME_CHARS = 64  # of a client's own field name, in an error


def _text_as_part(value: object) -> object:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


Parts = Annotated[list[T], BeforeValidator(_text_as_part)]
"""A list of typed parts, for which a plain string may stand."""

Typed = Annotated[T, BeforeValidator(lambda value: {"type": value} if isinstance(value, str) else value)]
"""An object for which its type alone may stand."""

Strings = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


def _stop_at_first_fault(schema: object) -> None:
    """Sets pydantic's `FailFast` on every list and dict. An error for each entry would take 2 KB for 3 bytes."""
    if isinstance(schema, dict):
        if "items_schema" in schema or "values_schema" in schema:
            schema["fail_fast"] = True
        schema = list(schema.values())
    for part in schema if isinstance(schema, list | tuple) else ():
        _stop_at_first_fault(part)


class Shape(BaseModel):
    """An object in a body. Unknown fields pass, a null is the same as no field, and no type is coerced."""

    model_config = ConfigDict(strict=True, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: object) -> object:
        if isinstance(value, dict) and None in value.values():
            return {name: field for name, field in value.items() if field is not None}
        return value

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[BaseModel], handler: GetCoreSchemaHandler) -> CoreSchema:
        schema = handler(source)
        _stop_at_first_fault(schema)
        return schema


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
    _check_size(body)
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
    mended = bytearray(body)
    for match in _SURROGATE.finditer(_without_escaped_backslashes(body)):
        if not match[1]:
            mended[match.start() : match.end()] = rb"\ufffd"
    return from_json(mended, allow_inf_nan=False, cache_strings="keys")


def _without_escaped_backslashes(body: bytes) -> bytes:
    """The same length, but each backslash that is left begins an escape."""
    return body.replace(b"\\\\", b"__")


def _check_size(body: bytes) -> None:
    """Counts lists, objects and strings without building them, a slice at a time.

    The parser holds the GIL even on a thread of its own, and millions of empty lists keep it busy for seconds.
    """
    if len(body) <= 2 * MAX_BODY_VALUES:  # each takes two bytes or more
        return
    plain = _without_escaped_backslashes(body).replace(b'\\"', b"__")
    containers = quotes = 0
    for start in range(0, len(plain), _SLICE_BYTES):
        parts = plain[start : start + _SLICE_BYTES].split(b'"')
        between_strings = b"".join(parts[quotes % 2 :: 2])
        containers += between_strings.count(b"[") + between_strings.count(b"{")
        quotes += len(parts) - 1
        # A value may be a string and have another as its key. The body itself is no value.
        if containers > MAX_BODY_VALUES + 1 or quotes // 2 > 2 * MAX_BODY_VALUES:
            raise RequestError(f"the body is past its limit of {MAX_BODY_VALUES} JSON values")


def _check_count(fields: Json) -> None:
    """Comes before pydantic, which builds an object for every entry."""
    left = MAX_BODY_VALUES
    for name, value in fields.items():
        left -= 1
        level = [value] if name not in _ID_FIELDS and isinstance(value, dict | list) else []
        while level and (left := left - sum(map(len, level))) >= 0:
            children = chain.from_iterable(node.values() if isinstance(node, dict) else node for node in level)
            level = [child for child in children if isinstance(child, dict | list)]
        if left < 0:
            raise FieldError(name[:_MAX_NAME_CHARS], f"takes the body past its limit of {MAX_BODY_VALUES} JSON values")


def _first_fault(error: ValidationError) -> FieldError:
    fault = error.errors(include_url=False, include_input=False)[0]
    cause = "Input should be an object" if fault["type"] in ("model_type", "dict_type") else fault["msg"]
    return FieldError(".".join(str(part)[:_MAX_NAME_CHARS] for part in fault["loc"]), cause[0].lower() + cause[1:])
