"""Markdown to a tree of elements and text, for the playground. It holds no HTML, so text cannot turn into markup.

`page.py` runs this file as a program of its own. One of Pygments' regular expressions can take minutes on an unlucky
text, and in a thread it would hold the GIL all that time. It imports nothing of Monolane's, so it starts quickly.
"""

import json
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import chain, count, groupby, repeat, takewhile
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from pygments import token as kinds
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

Node = str | list[Any]
"""Text, or an element as `[tag, attributes, *children]`."""

STEP_LIMIT_S = 2.0  # of CPU time, first with colours and then without; enough to colour some 10,000 lines
_LINES_PER_GROUP = 40  # the browser lays out a growing block anew, so long code is cut into blocks of this many

# The first that includes a token's kind gives its class in style.css.
_COLOURS = {
    kinds.Comment.Preproc: "keyword",
    kinds.Comment: "comment",
    kinds.Keyword.Type: "type",
    kinds.Keyword.Constant: "number",
    kinds.Keyword: "keyword",
    kinds.Operator.Word: "keyword",
    kinds.Name.Decorator: "keyword",
    kinds.Name.Tag: "keyword",
    kinds.Name.Class: "type",
    kinds.Name.Exception: "type",
    kinds.Name.Function: "call",
    kinds.Name.Builtin: "call",
    kinds.Name.Attribute: "call",
    kinds.String: "string",
    kinds.Number: "number",
    kinds.Generic.Inserted: "string",
    kinds.Generic.Deleted: "deleted",
}

# CommonMark reads these as emphasis and drops their marks, but in an answer about code they are code. The classes are
# ASCII, because Chinese and Japanese do put emphasis between letters.
_CODE_IN_PROSE = re.compile(
    r"""
      (?<=[\w)\]]) \*{1,2} (?=[\w(]|-\d)  # 2**3, a*b
    | (?<=/) \*{1,2} (?=/|\.\w)           # src/**/*.py
    | __[a-z]\w*__                        # __init__
    """,
    re.ASCII | re.VERBOSE,
)
_CELL_BORDER = re.compile(r"(?<!\\)\|")


def _keep_code_in_prose(state: StateInline, silent: bool) -> bool:
    match = _CODE_IN_PROSE.match(state.src, state.pos, state.posMax)
    if match:
        state.pos = match.end()
        if not silent:
            state.pending += match[0]
    return bool(match)


def _keep_surplus_cells(state: StateCore) -> None:
    """GitHub's tables drop the cells that a row has too many, and a model that writes `int | None` makes such a row.

    So the row is split again, this time not within code, and its last cell takes whatever is still left over.
    """
    lines = state.src.split("\n")
    for start, token in enumerate(state.tokens):
        if token.type == "tr_open" and token.map and state.tokens[start + 1].type == "td_open":
            row = takewhile(lambda token: token.type != "tr_close", (state.tokens[at] for at in count(start)))
            cells = [token for token in row if token.type == "inline"]
            source = re.sub(r"^[\s>]*\|?|(?<!\\)\|\s*$", "", lines[token.map[0]])
            if len(_CELL_BORDER.findall(source)) >= len(cells):
                source = re.sub(r"`[^`]*`", lambda code: _CELL_BORDER.sub(r"\\|", code[0]), source)
                texts = _CELL_BORDER.split(source, maxsplit=len(cells) - 1) if len(cells) > 1 else [source]
                for cell, text in zip(cells, chain(texts, repeat("")), strict=False):
                    cell.content = text.replace("\\|", "|").strip()


class _Parser(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("js-default")  # CommonMark with tables and strikethrough, and without HTML
        # An image would be fetched, `&amp;` is more often meant literally, and a reference hides its line and lets a
        # late block change an early one.
        self.disable(["image", "entity", "reference"])
        self.inline.ruler.before("emphasis", "code_in_prose", _keep_code_in_prose)
        self.core.ruler.after("block", "surplus_cells", _keep_surplus_cells)

    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://"))


_PARSER = _Parser()


def render(text: str, *, coloured: bool = True) -> dict[str, Any]:
    """The text's blocks, and how many of the first blocks and lines are settled: no text that follows can change them.

    While an answer streams, the page sends only what is not settled, so its cost does not grow with the answer.
    """
    tokens = _PARSER.parse(text)
    starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
    whole_lines = len(re.findall(r"\r\n?|\n", text))
    # It takes two lines to know that a block has begun, since a table shows only in its second.
    settled = max((index for index, line in enumerate(starts) if line + 2 <= whole_lines), default=0)
    return {
        "blocks": _nodes(tokens, coloured),
        "settled_blocks": settled,
        "settled_lines": starts[settled] if settled else 0,
    }


def _nodes(tokens: Sequence[Token], coloured: bool) -> list[Node]:
    open_elements: list[list[Any]] = [[]]
    for token in tokens:
        parent = open_elements[-1]
        if token.hidden:  # the paragraphs of a tight list
            continue
        if token.nesting > 0:
            parent.append(_element(token))
            open_elements.append(parent[-1])
        elif token.nesting < 0:
            open_elements.pop()
        elif token.type == "inline":
            parent += _nodes(token.children or [], coloured)
        elif token.type in ("fence", "code_block"):
            language = next(iter(token.info.split()), "")
            parent.append(_code_block(token.content, language, _lexer(language) if coloured else None))
        elif token.type == "code_inline":
            parent.append(["code", {}, token.content])
        elif token.type == "hr":
            parent.append(["hr", {}])
        elif text := "\n" if token.type in ("softbreak", "hardbreak") else token.content:
            parent.append(text)
    return open_elements[0]


def _element(token: Token) -> list[Any]:
    if token.type == "heading_open":  # the page's own title is its only h1
        return [f"h{min(int(token.tag[1]) + 1, 4)}", {}]
    if token.type == "link_open":
        address = token.attrs["href"]
        return ["a", {"href": address, "title": address, "target": "_blank", "rel": "noreferrer"}]
    if style := token.attrs.get("style"):  # a column's alignment, which the page's security policy forbids as a style
        return [token.tag, {"class": str(style).removeprefix("text-align:")}]
    return [token.tag, token.attrs]


def _code_block(code: str, language: str, lexer: Lexer | None) -> Node:
    groups: list[list[Any]] = []
    lines = 0
    for colour, text in _coloured(code, lexer):
        for piece in re.findall(r"[^\n]*\n|[^\n]+", text):
            if lines == len(groups) * _LINES_PER_GROUP:
                groups.append(["span", {"class": "lines"}])
            groups[-1].append(["span", {"class": colour}, piece] if colour else piece)
            lines += piece.endswith("\n")
    caption = ["figcaption", {}, ["span", {}, language or "code"]]
    return ["figure", {}, caption, ["pre", {}, ["code", {}, *groups]]]


def _coloured(code: str, lexer: Lexer | None) -> list[tuple[str | None, str]]:
    """Runs of one colour."""
    if lexer:
        runs = groupby(lexer.get_tokens(code), key=lambda token: _colour(token[0]))
        pieces = [(colour, "".join(text for _, text in run)) for colour, run in runs]
        if "".join(text for _, text in pieces) == code:  # some lexers drop or change what they do not expect
            return pieces
    return [(None, code)]


@lru_cache(maxsize=256)
def _colour(kind: Any) -> str | None:
    return next((colour for family, colour in _COLOURS.items() if kind in family), None)


@lru_cache(maxsize=64)
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, stripnl=False, ensurenl=False)
    except ClassNotFound:
        return None


@contextmanager
def _cpu_limit(limit_s: float) -> Iterator[None]:
    """Raises `TimeoutError`, even from within a regular expression."""

    def expire(*_: object) -> None:
        raise TimeoutError

    if not hasattr(signal, "setitimer"):  # Windows
        yield
        return
    signal.signal(signal.SIGPROF, expire)
    signal.setitimer(signal.ITIMER_PROF, limit_s, 0.1)  # it repeats, in case a lexer swallows the error
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _reply(text: str) -> str:
    """The best drawing that can be had in time: with colours, without them, or the text as it is."""
    for coloured in (True, False):
        with suppress(TimeoutError, RecursionError), _cpu_limit(STEP_LIMIT_S):
            return json.dumps(render(text, coloured=coloured), separators=(",", ":"))
    return json.dumps({"blocks": [["p", {}, text]], "settled_blocks": 0, "settled_lines": 0})


if __name__ == "__main__":
    for request in sys.stdin:  # a line of JSON each way, until the server closes the pipe or dies
        print(_reply(json.loads(request)), flush=True)
