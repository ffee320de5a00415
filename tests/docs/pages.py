"""The README and the pages of docs/, parsed: their examples, links and headings."""

import re
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]


@dataclass
class Example:
    place: str
    language: str  # sh, python or yaml
    code: str
    not_run: str | None  # the reason
    output: str | None = None  # what the page says it prints


def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text())


def examples(page):
    found, tokens = [], _tokens(page)
    for before, token in pairwise([None, *tokens]):
        if token.type != "fence":
            continue
        note = before.content.strip() if before and before.type == "html_block" else ""
        reason = re.fullmatch(r"<!-- not run: (\S.*) -->", note)
        place, language, code, output = f"{page}:{token.map[0] + 1}", token.info, token.content, None
        if language == "console":
            command = re.compile(r"^\$ ((?:.*\\\n)*.*\n)", re.MULTILINE)
            language, code, output = "sh", "".join(command.findall(code)), command.sub("", code)
        if note == "<!-- output -->":
            found[-1].output = code
        elif language in ("sh", "python", "yaml"):
            found.append(Example(place, language, code, reason and reason[1], output))
    return found


def links(page):
    """The targets of links and images, as they are written."""
    inline = [child for token in _tokens(page) for child in token.children or ()]
    return [each.attrs.get("href") or each.attrs["src"] for each in inline if each.type in ("link_open", "image")]


def anchors(page):
    """Those that GitHub gives the headings."""
    found, tokens = [], _tokens(page)
    for opening, heading in pairwise(tokens):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            found.append(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-"))
    return {name + (f"-{count}" if (count := found[:i].count(name)) else "") for i, name in enumerate(found)}
