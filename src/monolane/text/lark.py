"""Writes a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

from monolane.errors import RequestError
from monolane.text.controls import valid_text

MAX_GRAMMAR_CHARS = 2 * 1024 * 1024  # all the schemas of one request, which then compile in a second or so

# Room to indent, but not to fill the answer with white space, which a model does when the grammar surprises it.
_JSON_OPTIONS = {"whitespace_pattern": r"[ \n\t]{1,40}"}


class Lark:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._grammars: list[dict[str, str]] = []  # the user's own, whose rules have names of their own
        self._chars = 0

    def rule(self, expression: str, options: str = "") -> str:
        """Defines a rule, and gives its name."""
        return self._define(f"r{len(self._lines)}", options, expression)

    def terminal(self, expression: str) -> str:
        """Defines what the lexer matches in one go, and gives its name."""
        return self._define(f"T{len(self._lines)}", "", expression)

    def json(self, schema: Mapping[str, Any]) -> str:
        """A rule for the JSON values that satisfy `schema`."""
        return self.rule("%json " + valid_text(json.dumps({**schema, "x-guidance": _JSON_OPTIONS}, ensure_ascii=False)))

    def grammar(self, source: str) -> str:
        """A rule for the texts of a whole other grammar, in Lark."""
        self._count(source)
        name = f"g{len(self._grammars)}"
        self._grammars.append({"name": name, "lark_grammar": valid_text(source)})
        return self.rule(f"@{name}")

    def source(self, start: str) -> str:
        """The whole, as llguidance takes it."""
        main = {"name": "main", "lark_grammar": "\n".join([f"start: {start}", *self._lines])}
        return json.dumps({"grammars": [main, *self._grammars]}, ensure_ascii=False)

    def _define(self, name: str, options: str, expression: str) -> str:
        self._count(expression)
        self._lines.append(f"{name}{options}: {expression}")
        return name

    def _count(self, text: str) -> None:
        self._chars += len(text)
        if self._chars > MAX_GRAMMAR_CHARS:
            raise RequestError(f"the structure is too large: its grammar exceeds {MAX_GRAMMAR_CHARS} characters")


def literal(text: str) -> str:
    return json.dumps(valid_text(text), ensure_ascii=False)
