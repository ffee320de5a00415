"""Tools as the TypeScript that gpt-oss was trained to read.

The text is that of the `openai-harmony` renderer, oddities included. It differs only where that renderer would hide a
parameter's shape: behind `any` for `anyOf`, `allOf`, `$ref`, `const` or a missing type, or behind a list of types.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from monolane.errors import RequestError
from monolane.text.schema import listed_values

# A few references to each other can stand for a type of any size, so a request's are opened only so far.
MAX_REFERENCED_CHARS = 1_000_000
MAX_DEPTH = 32

Schema = dict[str, Any]

_DETAILS = {"properties": "object", "items": "array", "enum": "string"}  # each with the type that it describes


def functions_namespace(functions: Sequence[Schema]) -> str:
    writer = _Writer()
    return "namespace functions {\n\n" + "".join(map(writer.function, functions)) + "} // namespace functions"


def comment(text: str) -> str:
    lines = text.replace("\r\n", "\n").removesuffix("\n").split("\n") if text else []
    return "".join(f"// {line}\n" for line in lines)


class _Writer:
    def __init__(self) -> None:
        self._root: Schema = {}
        self._path: list[object] = []  # for each type that is being written, the reference by which it was reached
        self._chars_left = MAX_REFERENCED_CHARS

    def function(self, function: Schema) -> str:
        root = self._root = function["parameters"]
        if root.get("properties") and not isinstance(root["properties"], dict):
            raise RequestError(f"the schema of the tool {function['name']} has properties that are not an object")
        takes_any = any(root.get(key) for key in ("properties", "oneOf", "anyOf", "allOf", "$ref"))
        arguments = f"_: {self._type(root, '')}" if takes_any or root.get("additionalProperties") else ""
        return f"{comment(function['description'])}type {function['name']} = ({arguments}) => any;\n\n"

    def _type(self, schema: Any, indent: str) -> str:
        if not isinstance(schema, dict) or len(self._path) == MAX_DEPTH or schema.get("$ref", object()) in self._path:
            return "any"
        self._path.append(schema.get("$ref"))
        text = self._shape(schema, indent)
        self._path.pop()
        return text

    def _shape(self, schema: Schema, indent: str) -> str:
        kind = schema.get("type")
        if isinstance(schema.get("oneOf"), list):
            return "".join(
                f"\n{indent} | {self._variant(each, indent, _text(each, 'description'), quoted=True)}"
                for each in _objects(schema["oneOf"])
            )
        if isinstance(kind, list) and (kinds := list(dict.fromkeys(each for each in kind if isinstance(each, str)))):
            detailed = {_DETAILS[key] for key in _DETAILS.keys() & schema.keys()}
            return " | ".join(
                self._shape(schema | {"type": each}, indent) if each in (*detailed, "integer") else each
                for each in kinds
            )
        match kind:
            case "object":
                return self._object(schema, indent)
            case "array":
                return self._array(schema, indent)
            case "string":
                return " | ".join(f'"{each}"' for each in _list(schema, "enum") if isinstance(each, str)) or "string"
            case "number" | "integer":
                return "number"
            case "boolean":
                return "boolean"
        return self._untyped(schema, indent)

    def _untyped(self, schema: Schema, indent: str) -> str:
        if branches := _list(schema, "anyOf"):
            texts = ("null" if each.get("type") == "null" else self._type(each, indent) for each in _objects(branches))
            return " | ".join(dict.fromkeys(texts))
        if branches := _list(schema, "allOf"):
            return " & ".join(self._type(each, indent) for each in branches)
        if values := listed_values(schema):
            return " | ".join(map(compact_json, values))
        if "properties" in schema:
            return self._object(schema, indent)
        if "items" in schema:
            return self._array(schema, indent)
        return self._type(self._referenced(schema.get("$ref")), indent)

    def _referenced(self, reference: Any) -> Any:
        if not isinstance(reference, str) or not reference.startswith("#/") or self._chars_left <= 0:
            return None
        node: Any = self._root
        for step in reference[2:].split("/"):
            node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
        self._chars_left -= len(json.dumps(node))
        return node

    def _array(self, schema: Schema, indent: str) -> str:
        if "items" not in schema:
            return "Array<any>"
        items = schema["items"]
        text = self._type(items, indent)
        return f"({text})[]" if isinstance(items, dict) and "anyOf" in items and " | " in text else f"{text}[]"

    def _object(self, schema: Schema, indent: str) -> str:
        properties = schema.get("properties")
        required = {name for name in _list(schema, "required") if isinstance(name, str)}
        lines = [] if (about := _text(schema, "description")) is None else [f"{indent}// {about}\n"]
        lines.append("{\n")
        for name, field in properties.items() if isinstance(properties, dict) else ():
            label = name if name in required else f"{name}?"
            lines += (f"{indent}{line}\n" for line in self._field(label, _objects([field])[0], indent))
        return f"{''.join(lines)}{indent}}}"

    def _field(self, label: str, schema: Schema, indent: str) -> Iterator[str]:
        about, default = _text(schema, "description"), _default(schema)
        union = isinstance(schema.get("oneOf"), list)
        if (title := _text(schema, "title")) is not None:
            yield from (f"// {title}", "//")
        if about is not None and not union:
            yield f"// {about}"
        if examples := _list(schema, "examples"):
            yield "// Examples:"
            yield from (f'// - "{each}"' for each in examples if isinstance(each, str))
        if not union:
            yield f"{label}: {self._nullable(schema, indent + '    ')}," + (f" // {default}" if default else "")
            return
        variants = _objects(schema["oneOf"])
        above = about is not None and not (variants and _text(variants[0], "description") == about)
        yield from (f"// {remark}" for remark in (about if above else None, default) if remark is not None)
        yield f"{label}:"
        for index, variant in enumerate(variants):
            own = _text(variant, "description")
            yield f" | {self._variant(variant, indent, None if own == about or (above and index == 0) else own)}"
        yield ","

    def _variant(self, schema: Schema, indent: str, about: str | None, *, quoted: bool = False) -> str:
        remarks = [remark for remark in (about, _default(schema, quoted=quoted)) if remark is not None]
        return self._nullable(schema, indent + "   ") + (f" // {' '.join(remarks)}" if remarks else "")

    def _nullable(self, schema: Schema, indent: str) -> str:
        text = self._type(schema, indent)
        return f"{text} | null" if schema.get("nullable") is True and "null" not in text else text


def _default(schema: Schema, *, quoted: bool = False) -> str | None:
    if "default" not in schema:
        return None
    value, listed = schema["default"], bool(_list(schema, "enum"))
    if not isinstance(value, str) or (listed and quoted):
        return f"default: {compact_json(value)}"
    return f"default: {value}" if listed else f'default: "{value}"'


def compact_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _text(schema: Schema, key: str) -> str | None:
    return value if isinstance(value := schema.get(key), str) else None


def _list(schema: Schema, key: str) -> list[Any]:
    return value if isinstance(value := schema.get(key), list) else []


def _objects(schemas: list[Any]) -> list[Schema]:
    """`true` is a schema too."""
    return [each if isinstance(each, dict) else {} for each in schemas]
