"""The little that we read of a JSON schema ourselves; llguidance does the rest."""

import json
import math
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from monolane.errors import RequestError
from monolane.text.tools import Tool

MAX_SCHEMA_CHARS = 256 * 1024  # as JSON
MAX_PROPERTIES = 1000  # of one object; compiling takes time by their square, 7 s for 9,000
MAX_PATTERN_PROPERTIES = 500  # and here by their cube, 0.5 s for 200
MAX_SCHEMA_DEPTH = 64  # of objects and lists, so about 30 of the schema's own levels
MAX_CHOICES = 256  # how far `choices` follows one value's unions and references, which may form a loop

Schema = Mapping[str, Any]

REMARKS = frozenset({"title", "description", "default", "examples"})
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_VALUES = frozenset({"const", "enum", "default", "examples"})  # these hold data, however much it looks like a schema
_NAMED_SCHEMAS = frozenset({"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"})
_MOST_NAMES = {"properties": MAX_PROPERTIES, "required": MAX_PROPERTIES, "patternProperties": MAX_PATTERN_PROPERTIES}

# llguidance reads numbers as doubles, and writes a range as a regular expression over the digits of 64-bit integers.
_BOUND_SIGNS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}
_WIDEST_BOUND = 2**63 - 1024  # the last double below 2**63
_FINEST_BOUND = 1e-18
_EXACT_INTEGERS = 2**53
_ENDLESS_CHARS = 2**31 - 1  # no context holds so long a string


def checked(what: str, schema: Any) -> dict[str, Any]:
    """The schema as plain data, if it is within the limits, with any bounds that llguidance cannot take narrowed."""
    if not isinstance(schema, Mapping):
        raise RequestError(f"{what} must be a JSON object")
    too_deep = RequestError(f"{what} is nested more than {MAX_SCHEMA_DEPTH} levels deep")
    try:
        text = json.dumps(dict(schema), allow_nan=False, ensure_ascii=False)
    except RecursionError:
        raise too_deep from None
    except (TypeError, ValueError) as error:
        raise RequestError(f"{what} must be JSON data: {error}") from None
    if len(text) > MAX_SCHEMA_CHARS:
        raise RequestError(f"{what} has {len(text)} characters, but the limit is {MAX_SCHEMA_CHARS}")
    plain: dict[str, Any] = json.loads(text)
    level: list[Any] = [plain]
    for _ in range(MAX_SCHEMA_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise too_deep
    for part in _parts(plain):
        for key, most in _MOST_NAMES.items():
            if isinstance(names := part.get(key), dict | list) and len(names) > most:
                raise RequestError(f"{what} has an object of more than {most} {key.replace('required', 'properties')}")
        _narrow_bounds(part)
    return plain


def refuse_inexact_values(schema: Schema) -> None:
    """llguidance would make the model write a neighbour of a listed integer that no double holds."""
    pending = [part[key] for part in _parts(schema) for key in ("const", "enum") if key in part]
    while pending:
        if isinstance(value := pending.pop(), dict | list):
            pending += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int) and abs(value) > _EXACT_INTEGERS and Decimal(repr(float(Decimal(value)))) != value:
            raise RequestError(f"the schema lists {value}, but integers beyond 2**53 can be listed only as strings")


def arguments_schema(tool: Tool) -> dict[str, Any]:
    """What a call's arguments must satisfy: they are an object, and an empty one if the tool declares nothing."""
    what = f"the schema of the tool {tool.name}"
    schema = checked(what, tool.parameters or {"additionalProperties": False})
    if schema.setdefault("type", "object") != "object":
        raise RequestError(f"{what} must describe an object")
    return schema


def choices(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives that `schema` allows, with unions and references opened and at most one type each."""
    found: list[Schema] = []
    pending = [schema]
    for _ in range(MAX_CHOICES):
        if not pending:
            return found
        node = pending.pop()
        if node is False:
            continue
        if not isinstance(node, Mapping):
            node = {}
        key, branches = _branches(node, root)
        if key is None:
            found.append(node)
        else:
            rest = {name: value for name, value in node.items() if name != key}
            pending += [_both(rest, branch) for branch in reversed(branches)]
    return [*found, *(node for node in pending if isinstance(node, Mapping))]


def standalone(part: Schema, root: Schema) -> Schema:
    """A part of `root` as a schema of its own, whose references still lead where they did."""
    reference = '"$ref": "#'
    if reference not in json.dumps(part):
        return part
    whole = {key: value for key, value in root.items() if key not in ("$id", "$schema")}
    text = json.dumps({**part, "$defs": {"root": whole}}).replace(reference, reference + "/$defs/root")
    return dict(json.loads(text))


def types(choice: Schema) -> set[str]:
    """The JSON types of one of `choices`. Empty where it does not say."""
    if isinstance(kind := choice.get("type"), str):
        return {kind}
    return {type_name(value) for value in listed_values(choice) or ()}


def listed_values(choice: Schema) -> list[Any] | None:
    values = [choice["const"]] if "const" in choice else choice.get("enum")
    return values if isinstance(values, list) else None


def type_name(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def _parts(schema: Any) -> Iterator[dict[str, Any]]:
    """The schema and all within it. Unknown keywords are searched too, since a reference may lead anywhere."""
    pending = [schema]
    while pending:
        if isinstance(node := pending.pop(), list):
            pending += node
        elif isinstance(node, dict):
            yield node
            for key, value in node.items():
                if key in _NAMED_SCHEMAS and isinstance(value, dict):
                    pending += value.values()
                elif key not in _VALUES:
                    pending.append(value)


def _narrow_bounds(part: dict[str, Any]) -> None:
    """Generated schemas give the limits of their language's types. What satisfies a narrower bound satisfies those."""
    for key in part.keys() & _BOUND_SIGNS.keys():
        if type(part[key]) not in (int, float):
            continue
        if key == "maximum" and part.get("type") == "integer" and 2**63 - 1 <= part[key] <= 2**64:
            continue  # llguidance itself takes this for the largest 64-bit integer
        sign = _BOUND_SIGNS[key]
        part[key] = sign * _lowered(sign * part[key], exclusive=key.startswith("exclusive"))
    if type(longest := part.get("maxLength")) is int and longest >= _ENDLESS_CHARS:
        del part["maxLength"]


def _lowered(bound: float, *, exclusive: bool) -> float:
    """An upper bound that llguidance keeps exactly, and that is no higher than this one."""
    if bound >= _WIDEST_BOUND:
        return _WIDEST_BOUND - 1024 * exclusive
    if 0 < abs(bound) < _FINEST_BOUND:
        return 0 if bound > 0 else -_FINEST_BOUND
    if _EXACT_INTEGERS <= abs(bound) < _WIDEST_BOUND and (exclusive or float(bound) > bound):
        return int(math.nextafter(bound, -math.inf))
    return bound


def _both(rest: Schema, branch: Any) -> Any:
    """A branch with the keywords that stood beside its union. Where the two disagree, `allOf` keeps both."""
    if not isinstance(branch, Mapping):
        return branch and rest
    disagree = any(rest[key] != branch[key] for key in rest.keys() & branch.keys() - REMARKS)
    return {**rest, **branch, **({"allOf": [rest, branch]} if disagree else {})}


def _branches(node: Schema, root: Schema) -> tuple[str | None, list[Any]]:
    if (target := _target(node.get("$ref"), root)) is not None:
        return "$ref", [target]
    for key in ("anyOf", "oneOf", "allOf"):
        if isinstance(branches := node.get(key), list) and (key != "allOf" or len(branches) == 1):
            return key, branches
    if isinstance(kinds := node.get("type"), list):
        return "type", [{"type": kind} for kind in kinds]
    return None, []


def _target(reference: Any, root: Schema) -> Schema | None:
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return None
    node: Any = root
    for step in reference[2:].split("/"):
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, Mapping) else None
    return node if isinstance(node, Mapping) else None
