"""What a template can take, found by rendering short trial conversations. So no template is known by its name."""

from collections.abc import Callable, Mapping
from typing import Any

from monolane.text.calls import CallFormat
from monolane.text.hermes import Hermes
from monolane.text.history import Rules
from monolane.text.messages import Message
from monolane.text.qwen_xml import QwenXml
from monolane.text.tools import Tool

Apply = Callable[[list[Message], list[Any], Mapping[str, Any]], str]  # the template, with its generation prompt

_CALL_FORMATS: tuple[CallFormat, ...] = (Hermes(), QwenXml())
_TOOLS = [Tool(name="trial_tool").for_template()]
_SHORT_ID, _LONG_ID = "trial0000", "call_0123456789abcdef"
_QUESTION = {"role": "user", "content": "?"}


class Trials:
    def __init__(self, apply: Apply) -> None:
        self._apply = apply
        called = self._render([_QUESTION, _calling("trial_call"), _result("!")], _TOOLS)
        self.takes_tools = "trial_tool" in self._render([_QUESTION], _TOOLS)
        self.replays_calls = "trial_call" in called
        self.call_format = next((form for form in _CALL_FORMATS if form.opening("trial_call") in called), None)
        thought = _calling("trial_call") | {"reasoning_content": "trial-thought"}
        self.replays_reasoning = "trial-thought" in self._render([_QUESTION, thought, _result("!")], _TOOLS)

    def prompt_with(self, variables: Mapping[str, Any]) -> str:
        """That of one question, or nothing if the template refuses these variables."""
        return self._render([_QUESTION], [], variables)

    def rules(self) -> Rules:
        keeps = self._keeps
        two = [_QUESTION, _calling("trial_one", "trial_two"), _result("!"), _result("!")]
        both = _calling("trial_call") | {"content": "!", "reasoning_content": "!"}
        long_id = [_QUESTION, _calling("trial_call", call_id=_LONG_ID), _result("!", _LONG_ID)]
        whole = [{"role": role, "content": "!"} for role in ("system", "user", "assistant", "user")]
        whole = whole if self._render(whole, []) else whole[1:]
        whole += [_calling("trial_call"), _result("!")] if self.replays_calls else []
        return Rules(
            first_system=keeps("system", "user"),
            first_system_unless_asked=keeps("system", "user", "assistant"),
            late_system=keeps("user", "assistant", "system", "user") and keeps("user", "system"),
            repeated_user=keeps("user", "user"),
            repeated_assistant=keeps("user", "assistant", "assistant", "user"),
            first_assistant=keeps("assistant", "user"),
            no_user=keeps("system"),
            user_after_calls=not self.replays_calls or keeps("user", "call", "tool", "user"),
            loose_result=keeps("user", "tool") and keeps("user", "assistant", "tool", "assistant", "user"),
            several_calls="trial_two" in self._render(two, _TOOLS),
            any_call_id=bool(self._render(long_id, _TOOLS)),
            text_and_reasoning=bool(self._render([_QUESTION, both, _result("!")], _TOOLS)),
            never_empty=frozenset(
                message["role"]
                for message in whole
                if not self._render([each | {"content": ""} if each is message else each for each in whole], [])
            ),
        )

    def _keeps(self, *roles: str) -> bool:
        """Whether messages in these roles all reach the prompt, in their order."""
        marks = [f"trial_{index}" for index in range(len(roles))]
        chat = [
            _calling(mark) if role == "call" else _result(mark) if role == "tool" else {"role": role, "content": mark}
            for role, mark in zip(roles, marks, strict=True)
        ]
        text = self._render(chat, [])
        places = [text.find(mark) for mark in marks]
        return -1 not in places and places == sorted(places)

    def _render(self, chat: list[Message], tools: list[Any], variables: Mapping[str, Any] | None = None) -> str:
        try:
            return self._apply(chat, tools, variables or {})
        except Exception:  # a template is a program, and may fail in any way
            return ""


def _calling(*names: str, call_id: str = _SHORT_ID) -> Message:
    calls = [{"id": call_id, "type": "function", "function": {"name": name, "arguments": {"a": "b"}}} for name in names]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _result(content: str, call_id: str = _SHORT_ID) -> Message:
    return {"role": "tool", "tool_call_id": call_id, "content": content}
