"""Translates GBNF, the EBNF of llama.cpp and XGrammar, into Lark.

llguidance's own converter changes `\\u` escapes, keeps `.` from matching a newline, and takes no line that opens with
`|`. It also splits a grammar without recursion into lexemes, after which `[a-z]+ "s"` may never end.
"""

import re
from collections import defaultdict

from monolane.errors import RequestError
from monolane.text.lark import Lark, literal

_NAME = r"[A-Za-z_][\w-]*"
_OPENING = re.compile(rf"(?:\s|#[^\n]*+)*+{_NAME}\s*::=")
_PIECE = re.compile(
    rf"""\s+ | \#[^\n]* | (?P<rule>{_NAME})\s*::= | (?P<name>{_NAME})
    | (?P<text>"(?:[^"\\]|\\.)*+" | '(?:[^'\\]|\\.)*+') | (?P<set>\[(?:[^\]\\]|\\.)*+\])
    | (?P<sign>[()|.*+?] | \{{\s*\d+\s*(?:,\s*\d*\s*)?\}}) | (?P<stray>.)""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = re.compile(r"\\(?:x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U00(?:0[0-9A-Fa-f]|10)[0-9A-Fa-f]{4}|.)|.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "b": "\b", "a": "\a", "0": "\0"}

_Pieces = list[tuple[str, str]]  # a rule's right side: the kind of each piece, and its text


def is_gbnf(source: str) -> bool:
    return _OPENING.match(source) is not None


def gbnf_grammar(source: str, lark: Lark) -> str:
    """An expression for the texts of the rule `root`."""
    rules = _rules(source)
    if "root" not in rules:
        raise RequestError("the grammar has no rule named root")
    # A terminal is one regular expression, which llguidance matches exactly and far more quickly than a rule.
    regular = _regular(rules)
    names = {name: f"{'T' if name in regular else 'r'}{index}" for index, name in enumerate(rules)}
    lines = [f"{names[name]}: {_expression(pieces, names)}" for name, pieces in rules.items()]
    return lark.grammar("\n".join([f"start: {names['root']}", *lines]))


def _rules(source: str) -> dict[str, _Pieces]:
    rules: dict[str, _Pieces] = {}
    pieces: _Pieces = []
    for match in _PIECE.finditer(source):
        if (kind := match.lastgroup) == "stray":
            line = source.count("\n", 0, match.start()) + 1
            raise RequestError(f"the grammar has a stray {match[0]!r} in line {line}")
        if kind == "rule":
            if match[kind] in rules:
                raise RequestError(f"the grammar defines the rule {match[kind]:.100} twice")
            pieces = rules[match[kind]] = []
        elif kind:
            pieces.append((kind, match[kind]))
    return rules


def _regular(rules: dict[str, _Pieces]) -> set[str]:
    """The rules from which no recursion is reached."""
    uses = {name: {text for kind, text in pieces if kind == "name"} for name, pieces in rules.items()}
    users = defaultdict(list)
    for name, used in uses.items():
        if missing := used - rules.keys():
            raise RequestError(f"the grammar uses the rule {min(missing):.100}, but does not define it")
        for other in used:
            users[other].append(name)
    regular = [name for name, used in uses.items() if not used]
    for name in regular:  # the list grows as rules are found to use regular ones only
        for user in users[name]:
            uses[user].remove(name)
            if not uses[user]:
                regular.append(user)
    return set(regular)


def _expression(pieces: _Pieces, names: dict[str, str]) -> str:
    words = ["("]
    for kind, text in [*pieces, ("sign", ")")]:
        if kind == "name":
            words.append(names[text])
        elif kind == "text":
            words.append(literal("".join(map(_character, _CHARACTER.findall(text[1:-1])))))
        elif kind == "set":
            words.append(_set(text[1:-1]))
        elif text in ("|", ")") and words[-1] in ("|", "("):
            words += ['""', text]  # Lark has no empty alternative
        else:
            words.append("/(?s:.)/" if text == "." else "".join(text.split()))
    return " ".join(words)


def _set(members: str) -> str:
    spellings = _CHARACTER.findall(members.removeprefix("^"))
    inside = "".join(
        "-" if spelling == "-" and 0 < index < len(spellings) - 1 else f"\\x{{{ord(_character(spelling)):x}}}"
        for index, spelling in enumerate(spellings)
    )
    return f"/[{'^' * members.startswith('^')}{inside}]/"


def _character(spelling: str) -> str:
    if len(spelling) > 2:
        return chr(int(spelling[2:], 16))
    if len(spelling) == 2 and spelling[1].isalnum():
        if spelling[1] not in _ESCAPES:
            raise RequestError(f"the grammar has the unknown or unfinished escape {spelling!a}")
        return _ESCAPES[spelling[1]]
    return spelling[-1]
