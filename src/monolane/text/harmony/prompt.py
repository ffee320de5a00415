"""A Harmony prompt, as OpenAI's guide to the format and its `openai-harmony` renderer have it.

The published template departs from them: it escapes a tool's result as JSON, shows nested parameters as `any[]`, has
no place for a response format, and drops later system messages. So it writes only the system message, which holds the
model's identity and the date.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from monolane.text.efforts import Efforts
from monolane.text.harmony.tokens import CALL, CHANNEL, CONSTRAIN, END, MESSAGE, NAMESPACE, START
from monolane.text.harmony.typescript import comment, compact_json, functions_namespace
from monolane.text.history import Rules
from monolane.text.messages import Message
from monolane.text.parser import Thinking
from monolane.text.tools import Tool

RULES = Rules(several_calls=False, loose_result=False)  # so a result comes right after its call, and takes its name
EFFORTS = Efforts(known=("low", "medium", "high"), other_words=False)  # the template would print any word
FORMAT_NAME = "response_format_name"  # the template variable in which a request names its schema

_ASSISTANT = f"{START}assistant"


def opens_with_system(prompt: str) -> bool:
    return f"{START}system{MESSAGE}" in prompt.partition(END)[0]


def stand_in(tools: list[Any]) -> list[Any]:
    """The system message says only whether there are tools, and the template fails on some valid schemas."""
    return [Tool(name="any").for_template()] if tools else []


def response_format(schema: dict[str, Any] | None, variables: Mapping[str, Any]) -> str:
    """The section of the developer's message that shows the answer's schema, if there is one."""
    if schema is None:
        return ""
    name = variables.get(FORMAT_NAME) or schema.get("title") or "response"
    about = comment(str(schema.get("description", "")))
    return f"# Response Formats\n\n## {name}\n\n{about}{compact_json(schema)}"


def write(templated: str, chat: list[Message], tools: list[Any], form: str, begun: Message | None) -> str:
    """`templated` is any prompt from the template, and `begun` a message to continue. All is checked and shielded."""
    system = templated.partition(END)[0] + END
    opening = chat[0]["content"] if chat and chat[0]["role"] == "system" else None
    developer = _developer(opening or "", tools, form)
    return "".join([system, developer, *_history(chat if opening is None else chat[1:]), _last(begun)])


def thinking_at_end(prompt: str) -> Thinking:
    header, opened, _ = prompt[prompt.rfind(START) :].partition(MESSAGE)
    if not opened:
        return Thinking.POSSIBLE
    return Thinking.OPEN if "analysis" in header else Thinking.OVER


def _developer(instructions: str, tools: list[Any], form: str) -> str:
    sections = ["# Instructions", instructions] if instructions else []
    if tools:
        sections += ["# Tools", "## functions", functions_namespace([tool["function"] for tool in tools])]
    if form:
        sections.append(form)
    content = "\n\n".join(sections)
    return f"{START}developer{MESSAGE}{content}{END}" if sections else ""


def _history(chat: list[Message]) -> Iterator[str]:
    """Reasoning stays only beside the calls that no final answer has followed yet."""
    answers = (at for at, each in enumerate(chat) if each["role"] == "assistant" and "tool_calls" not in each)
    last_answer = max(answers, default=-1)
    recipient = ""
    for at, message in enumerate(chat):
        role, content = message["role"], message["content"]
        if role == "system":
            yield _developer(content, [], "")
        elif role == "user":
            yield f"{START}user{MESSAGE}{content}{END}"
        elif role == "tool":
            yield f"{START}{recipient} to=assistant{CHANNEL}commentary{MESSAGE}{content}{END}"
        elif "tool_calls" not in message:
            yield _said("final", content) + END
        else:
            if at > last_answer and message.get("reasoning_content"):
                yield _said("analysis", message["reasoning_content"]) + END
            if content:
                yield _said("commentary", content) + END
            function = message["tool_calls"][0]["function"]
            recipient, arguments = NAMESPACE + function["name"], json.dumps(function["arguments"], ensure_ascii=False)
            yield f"{_ASSISTANT} to={recipient}{CHANNEL}commentary {CONSTRAIN}json{MESSAGE}{arguments}{CALL}"


def _last(begun: Message | None) -> str:
    """The start of the answer, as the model would have written it. Without text, the reasoning is continued."""
    reasoning, content = (begun.get("reasoning_content"), begun["content"]) if begun else (None, "")
    parts = [_said("analysis", reasoning)] if reasoning else []
    parts += [_said("final", content)] if content.strip() else []
    return END.join(parts) or _ASSISTANT


def _said(channel: str, content: str) -> str:
    return f"{_ASSISTANT}{CHANNEL}{channel}{MESSAGE}{content}"
