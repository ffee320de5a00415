"""Hermes tool calls, as Qwen2.5 and Qwen3 write them: `{"name": "read", "arguments": {"path": "a.py"}}`."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from monolane.text.calls import CALL_OPEN
from monolane.text.finder import Tag
from monolane.text.json_reader import JsonReader
from monolane.text.lark import Lark, literal
from monolane.text.schema import arguments_schema
from monolane.text.tools import MAX_NAME_CHARS, NAME_PATTERN, Tool

_HEAD = re.compile(rf'\s*\{{\s*"name"\s*:\s*"({NAME_PATTERN})"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{{)')
_HEAD_CHARS = 2 * MAX_NAME_CHARS  # a head is sought no further, which keeps the search linear
_ARGUMENTS_KEYS = ("arguments", "parameters", "args")
_LABEL_KEYS = ("name", "id", "type")  # what else the object around the arguments may hold
# What may follow the arguments: any such labels, and too few or too many braces.
_CALL_END = re.compile(rf'(?:\s*+,\s*+"(?:{"|".join(_LABEL_KEYS)})"\s*+:\s*+"[^"]*+")*+[\s}}\],]*+')
_NEXT_CALL = re.compile(_CALL_END.pattern + r'\{\s*"name"')
_QUOTE_OR_ESCAPE = re.compile(r'"|\\.?', re.DOTALL)


class Hermes:
    def opening(self, name: str) -> str:
        return f'{CALL_OPEN}\n{{"name": "{name}"'

    def bare_openings(self, tools: Sequence[Tool]) -> Sequence[str]:
        return ()  # an answer may well be JSON

    def reader(self, tools: Sequence[Tool]) -> "HermesReader":
        return HermesReader(tools)

    def grammar(self, tool: Tool, lark: Lark) -> str:
        head = literal(f'{{"name": "{tool.name}", "arguments": ')
        return f'{head} {lark.json(arguments_schema(tool))} "}}"'


class HermesReader:
    """Streams the arguments when the name comes first, as it nearly always does, and reads any other call whole."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self.name: str | None = None
        self.rejected = False
        self.ended = False
        self.overrun = False
        self.complete = False
        self.rest: list[str] = []
        self._tools = tools
        self._head = ""  # the first `_HEAD_CHARS` of `_unread`
        self._unread: list[str] = []
        self._in_unread_string = False
        self._escape = ""  # the backslash with which `_unread` ends, if that begins an escape
        self._arguments = JsonReader()
        self._after_head = ""  # the first `_HEAD_CHARS` that follow the arguments

    @property
    def takes_tags(self) -> bool:
        return self._in_unread_string if self.name is None else self._arguments.in_string

    def feed(self, text: str) -> str:
        passed = self._arguments.feed(self._read_head(text) if self.name is None else text)
        if self._arguments.whole and len(self._after_head) < _HEAD_CHARS:
            self._after_head = self._arguments.after[:_HEAD_CHARS]
        self.ended = self._arguments.broken or bool(_NEXT_CALL.match(self._after_head))
        return passed

    def close(self, by_model: bool) -> str:
        if self.name is None:
            return self._read_whole()
        after = _CALL_END.sub("", self._arguments.after, count=1)
        labels = self._arguments.after.removesuffix(after)
        if any(f'"{key}"' in labels for key in self._declared(self.name).intersection(_LABEL_KEYS)):
            return ""  # it is an argument that a stray brace has left outside
        if self.ended and after:  # a second call within the same tags
            self.rest = [Tag(CALL_OPEN), after]
        elif '"' in after:  # a brace in a string has closed the object early, or a stray one has
            return ""
        else:
            self.rest = [after]
        passed, self.complete = self._arguments.close(by_model)
        return passed

    def _declared(self, name: str) -> set[str]:
        schema = next((tool.parameters for tool in self._tools if tool.name == name), None) or {}
        return set(properties) if isinstance(properties := schema.get("properties"), Mapping) else set()

    def _read_head(self, text: str) -> str:
        """Gives the text from the start of the arguments on, once they follow a name."""
        self._unread.append(text)
        marks = _QUOTE_OR_ESCAPE.findall(self._escape + text)
        self._in_unread_string ^= marks.count('"') % 2 == 1
        self._escape = "\\" if marks[-1:] == ["\\"] else ""
        if len(self._head) == _HEAD_CHARS:
            return ""
        self._head += text[: _HEAD_CHARS - len(self._head)]
        self.rejected = self._head.lstrip()[:1] not in ("", "{")
        if not (head := _HEAD.match(self._head)):
            return ""
        self.name = head[1]
        return "".join(self._unread)[head.end() :]

    def _read_whole(self) -> str:
        try:
            call = _object("".join(self._unread))
            text = json.dumps(_arguments(call, self._declared(call["name"])), allow_nan=False)
            if re.fullmatch(NAME_PATTERN, call["name"]):
                self.name, self.complete = call["name"], True
                return text
        except (ValueError, TypeError, KeyError, RecursionError):
            pass
        self.rejected = True
        return ""


def _object(text: str) -> dict[str, Any]:
    value = json.loads(text, strict=False, object_pairs_hook=_without_contradiction)
    if not isinstance(value, dict):
        raise TypeError("not an object")
    return value


def _without_contradiction(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs) and any(found[key] != value for key, value in pairs):
        raise ValueError("a key has two values")
    return found


def _arguments(call: dict[str, Any], declared: set[str]) -> dict[str, Any]:
    """Models also write them as JSON text, or beside the name with no object of their own."""
    key = next((key for key in _ARGUMENTS_KEYS if key in call), None)
    outside = call.keys() - {key, "name"} - (set(_LABEL_KEYS) - declared)
    if key is None and outside <= declared:
        return {key: value for key, value in call.items() if key in outside}
    if key is None or outside:
        raise ValueError("some arguments are outside their object")
    arguments = call[key] or {}
    return _object(arguments if isinstance(arguments, str) else json.dumps(arguments))
