"""What the three chat APIs share in reading tools, and the choice among them."""

import json
import re
from collections.abc import Collection, Sequence
from typing import Literal

from monolane.llm.request import Tool
from monolane.server.failures import FieldError

ToolChoice = Literal["auto", "none", "required"] | Tool

# The client runs these, but only their vendor's models know how to call them. Anthropic's types end in a date.
_RUN_BY_THE_CLIENT = re.compile(
    r"(apply_patch|bash|browser_toolset|computer\w*|local_shell|memory|shell|text_editor|video_read|wait)(_\d{8})?"
)


def check_hosted(kind: str, field: str, *, defined: bool) -> None:
    """Passes a tool that is no function only if its vendor would run it. Such a tool is left out of the prompt.

    For any other, the client would wait in vain for a call. A tool that comes `defined` by a schema is the client's.
    """
    if defined or _RUN_BY_THE_CLIENT.fullmatch(kind):
        raise FieldError(
            f"{field}.type", f"the model cannot call a tool of type {kind!r:.80}; declare it as a function"
        )


def check_callers(callers: Collection[str] | None, field: str) -> None:
    if callers and "direct" not in callers:
        raise FieldError(f"{field}.allowed_callers", "must include 'direct', since this server runs no code")


def described(description: str | None, title: str, more: object) -> str | None:
    """Templates show only a tool's name, description and parameters, so anything more joins the description."""
    if not more:
        return description
    addition = f"{title}\n{more if isinstance(more, str) else json.dumps(more, ensure_ascii=False)}"
    return f"{description}\n\n{addition}" if description else addition


def tool_named(name: str, tools: Sequence[Tool]) -> Tool:
    return tools_named([name], tools)[0]


def tools_named(names: Collection[str], tools: Sequence[Tool]) -> list[Tool]:
    """In the order of `tools`."""
    wanted = set(names)
    if unknown := wanted - {tool.name for tool in tools}:
        raise FieldError("tool_choice", f"{min(unknown)!r:.300} is not among the tools that the model can call")
    return [tool for tool in tools if tool.name in wanted]


def unknown_choice(kind: str) -> FieldError:
    return FieldError("tool_choice.type", f"the model can be made to call only a function, not {kind!r:.80}")
