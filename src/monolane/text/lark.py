"""Writes a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

from monolane.errors import RequestError
from monolane.text.controls import valid_text
from monolane.text.schema import refuse_inexact_values

MAX_GRAMMAR_CHARS = 2 * 1024 * 1024  # all the schemas of one request, which then compile in a second or so

# Room to indent, but not to fill the answer with white space, which a model does when the grammar surprises it.
_JSON_OPTIONS = {"whitespace_pattern": r"[ \n\t]{1,40}"}


class Lark:
    def __init__(self) -> None:
        self._names: dict[tuple[str, str, str], str] = {}  # so that what is defined twice is compiled once
        self._lines: list[str] = []
        self._grammars: list[dict[str, str]] = []  # the user's own, whose rules have names of their own
        self._chars = 0

    def rule(self, expression: str, options: str = "") -> str:
        """Defines a rule, and gives its name."""
        return self._define("r", options, expression)

    def terminal(self, expression: str) -> str:
        """Defines what the lexer matches in one go, and gives its name."""
        return self._define("T", "", expression)

    def json(self, schema: Mapping[str, Any]) -> str:
        """A rule for the JSON values that satisfy `schema`."""
        refuse_inexact_values(schema)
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

    def _define(self, initial: str, options: str, expression: str) -> str:
        if (key := (initial, options, expression)) not in self._names:
            self._count(expression)
            self._names[key] = f"{initial}{len(self._lines)}"
            self._lines.append(f"{self._names[key]}{options}: {expression}")
        return self._names[key]

    def _count(self, text: str) -> None:
        self._chars += len(text)
        if self._chars > MAX_GRAMMAR_CHARS:
            raise RequestError(f"the structure is too large: its grammar exceeds {MAX_GRAMMAR_CHARS} characters")


def literal(text: str) -> str:
    return json.dumps(valid_text(text), ensure_ascii=False).replace("\x7f", r"\u007f")  # Lark takes no bare DEL


def without(tag: str) -> str:
    """A regular expression for any text that does not hold `tag`, whose first character occurs in it only once.

    llguidance has `~` for this. But joined with a bound on the length, that makes it try every length at the tag's end.
    """
    first, *others = (f"\\x{{{ord(char):x}}}" for char in tag)
    rest = ""  # what may follow a start of the tag: nothing, another character than its next, or more of it
    for char in reversed(others):
        rest = f"(?:[^{first}{char}][^{first}]*{f'|{char}{rest}' if rest else ''})?"
    return f"/[^{first}]*(?:{first}{rest})*/"
