"""Reading flags in all the ways that vLLM lets them be spelled, from a command line or from a config file's keys."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from enum import Enum, auto
from typing import Any

from monolane.cli.options import json_object, whole_number
from monolane.cli.vllm_flags import ALIASES
from monolane.errors import MonolaneError

Value = bool | str | list[str]

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_USUALLY_SINGLE = ("--api-key", "--served-model-name")
_PYTHONS_WORDS = {"True": True, "False": False, "None": None}  # as text, "False" would be true to a template


class Takes(Enum):
    NOTHING = auto()
    ONE = auto()
    SEVERAL = auto()


@dataclass
class Line:
    """What was said, by each flag's one name. A flag that is given again replaces its value, and moves to the end."""

    known: Mapping[str, Takes]
    values: dict[str, Value] = field(default_factory=dict)
    positionals: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)  # unknown or misused flags, for typer to explain
    _lists: list[tuple[str, list[str]]] = field(default_factory=list)  # from the command line, replaced ones too

    def read_words(self, words: Sequence[str]) -> None:
        rest = list(words)
        while rest:
            word = rest.pop(0)
            if word == "--":
                self.positionals += rest
                return
            if word.startswith("-") and word != "-":
                self._read_flag(re.sub(r"^-O(?=\d)", "-O=", word), rest)
            else:
                self.positionals.append(word)

    def read_settings(self, settings: Mapping[str, Any], source: str) -> None:
        """A key is a flag's name. A value may be text, a number, a truth value, a list or an object."""
        for key, value in settings.items():
            name, *path = str(key).split(".")
            flag, negated = self._resolve(f"--{name.lstrip('-')}")
            if flag is None or flag in ("--config", "--help"):
                near = get_close_matches(name, [each[2:] for each in self.known if each != f"--{name}"], 1)
                raise MonolaneError(f"{source} has an unknown key {key!r}" + (f": is it {near[0]}?" if near else ""))
            if value is None:
                if flag == "--api-key":  # as a template leaves it when its variable is unset
                    raise MonolaneError(f"the API key in {source} is empty")
            elif self.known[flag] is Takes.NOTHING:
                if (truth := _TRUTH.get(str(value).lower())) is None:
                    raise MonolaneError(f"{key} in {source} must be true or false, not {value!r}")
                self.set(flag, truth != negated)
            elif path:
                self._set_within(flag, path, _as_text(value))
            elif self.known[flag] is Takes.SEVERAL:
                self.set(flag, [_as_text(each) for each in (value if isinstance(value, list) else [value])])
            elif isinstance(value, list):
                raise MonolaneError(f"{key} in {source} takes one value, not a list")
            else:
                self.set(flag, _as_text(value))

    def take_positional_from_a_list(self) -> None:
        """In `--served-model-name x MODEL`, the last word is no second name."""
        if spare := [(flag, values) for flag, values in self._lists if len(values) > 1]:
            likeliest = (values for single in _USUALLY_SINGLE for flag, values in spare if flag == single)
            self.positionals.append(next(likeliest, spare[-1][1]).pop())

    def set(self, flag: str, value: Value) -> None:
        self.values.pop(flag, None)
        self.values[flag] = value

    def _read_flag(self, word: str, rest: list[str]) -> None:
        """Takes the flag's values from the start of `rest`."""
        spelled, equals, attached = word.partition("=")
        name, *path = spelled.split(".")
        flag, negated = self._resolve(name)
        if flag is None:
            self.unread.append(name)
        elif self.known[flag] is Takes.NOTHING:
            if (truth := _TRUTH.get(attached.lower()) if equals else True) is None:
                raise MonolaneError(f"{name} is a switch, and cannot be {attached!r}")
            self.set(flag, truth != negated)
        elif not equals and (not rest or self._is_flag(rest[0])):
            self.unread.append(flag)
        else:
            value = attached if equals else rest.pop(0)
            if path:
                self._set_within(flag, path, value)
            elif self.known[flag] is Takes.ONE:
                self.set(flag, value)
            else:
                self.set(flag, values := [value])
                self._lists.append((flag, values))
                while rest and not equals and not rest[0].startswith("-"):
                    values.append(rest.pop(0))

    def _is_flag(self, word: str) -> bool:
        """A value may start with a dash too, as a key or -1 does."""
        return self._resolve(re.split("[=.]", word)[0])[0] is not None

    def _resolve(self, name: str) -> tuple[str | None, bool]:
        """The flag's one name, and whether this is its `--no-` form."""
        name = name.replace("_", "-")
        if (flag := ALIASES.get(name, name)) in self.known:
            return flag, False
        positive = name.replace("--no-", "--", 1)
        return (positive, True) if self.known.get(positive) is Takes.NOTHING else (None, False)

    def _set_within(self, flag: str, path: list[str], text: str) -> None:
        """`--flag.a.b 1` is `--flag '{"a": {"b": 1}}'`, and `--flag.a+ x,y` adds to a list."""
        inner = whole = json_object(flag, str(self.values.get(flag, "{}")))
        for key in path[:-1]:
            if not isinstance(inner := inner.setdefault(key, {}), dict):
                raise MonolaneError(f"{flag} gives {key} both a value and keys")
        key = path[-1].removesuffix("+")
        if key == path[-1]:
            inner[key] = _from_text(text)
        else:
            earlier = inner[key] if isinstance(inner.get(key), list) else []
            inner[key] = [*earlier, *map(_from_text, text.split(","))]
        self.set(flag, json.dumps(whole))


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _from_text(text: str) -> object:
    for parse in (json.loads, whole_number):
        with suppress(ValueError, RecursionError):
            return parse(text)
    return _PYTHONS_WORDS.get(text, text)
