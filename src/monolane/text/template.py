"""A checkpoint's chat template. transformers renders it, and trial conversations show what it can take."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from monolane.errors import RequestError, one_line
from monolane.text.calls import CallFormat
from monolane.text.harmony.prompt import harmony_prompt
from monolane.text.harmony.tokens import speaks_harmony
from monolane.text.hermes import Hermes
from monolane.text.messages import Message, Order, arrange, normalise
from monolane.text.parser import THINK_CLOSE, THINK_OPEN, Thinking
from monolane.text.qwen_xml import QwenXml
from monolane.text.tokenizer import Tokenizer
from monolane.text.tools import Tool

_CALL_FORMATS: tuple[CallFormat, ...] = (Hermes(), QwenXml())


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, default_variables: Mapping[str, Any] | None = None) -> None:
        self._pretrained = tokenizer.pretrained
        self._controls = tokenizer.controls
        if not self._pretrained.chat_template:
            raise RequestError("this model has no chat template, so it can only continue a raw prompt")
        # These would steer transformers rather than reach the template; `chat_template` would replace it.
        self._reserved = {"messages", *inspect.signature(self._pretrained.apply_chat_template).parameters}
        self._reserved.remove("documents")
        self._defaults = self._checked("the default chat template kwargs", default_variables)
        self._order = Order(
            first_system=self._keeps("system", "user"),
            late_system=self._keeps("user", "assistant", "system", "user"),
            repeated_user=self._keeps("user", "user"),
        )
        self._harmony = speaks_harmony(tokenizer)
        self._thinks = THINK_CLOSE in self._controls.ids or THINK_OPEN in str(self._pretrained.chat_template)

        tools = [Tool(name="trial_tool").for_template()]
        call = {"id": "trial0000", "type": "function", "function": {"name": "trial_call", "arguments": {"a": "b"}}}
        question, answer = {"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": [call]}
        self._takes_tools = "trial_tool" in self._try([question], tools)
        called = self._try([question, answer, {"role": "tool", "tool_call_id": call["id"], "content": "!"}], tools)
        self._replays_calls = "trial_call" in called
        self._call_format = next((form for form in _CALL_FORMATS if form.opening("trial_call") in called), None)

    @property
    def call_format(self) -> CallFormat | None:
        """How this model writes a tool call between tags. None for Harmony, where a call is a message of its own."""
        if not self._takes_tools:
            raise RequestError("this model's chat template cannot take tools")
        if self._call_format is None and not self._harmony:
            raise RequestError("this model writes tool calls in a format other than Hermes JSON, Qwen's XML or Harmony")
        return self._call_format

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Tool] = (),
        variables: Mapping[str, Any] | None = None,
        *,
        continue_final_message: bool = False,
    ) -> tuple[str, Thinking]:
        """The prompt, for `Tokenizer.encode_packed`, and where its end leaves the model's reasoning."""
        variables = self._defaults | self._checked("chat_template_kwargs", variables)
        chat = arrange(normalise(messages, self._controls), self._order)
        if not self._replays_calls and any("tool_calls" in message for message in chat):
            raise RequestError("this model's chat template cannot take tools, and the conversation holds tool calls")
        if continue_final_message and chat[-1]["role"] != "assistant":
            raise RequestError("only an assistant's message can be continued")
        if continue_final_message and "tool_calls" in chat[-1]:
            raise RequestError("a message with tool calls cannot be continued; send their results")
        described = self._controls.shield_json("tools", [tool.for_template() for tool in tools])
        if self._harmony:
            apply = functools.partial(self._apply, continued=False)
            return harmony_prompt(apply, chat, described, variables, continued=continue_final_message)
        if continue_final_message and len(chat) > 1 and not chat[-1]["content"].strip():
            chat, continue_final_message = chat[:-1], False
        try:
            text = self._apply(chat, described, variables, continue_final_message)
        except Exception as error:  # a template is a program, and may fail in any way
            raise RequestError(f"the chat template refused the conversation: {one_line(error)}") from error
        begun = chat[-1]["content"] if continue_final_message else None
        if begun and not text[-1:].isspace():
            text += begun[len(begun.rstrip()) :]  # the template trimmed it, and the model would write it a second time
        return text, self._thinking(text, begun)

    def _checked(self, what: str, variables: Mapping[str, Any] | None) -> dict[str, Any]:
        if not isinstance(variables, Mapping | None):
            raise RequestError(f"{what} must be an object")
        shielded: dict[str, Any] = self._controls.shield_json(what, variables or {})
        if reserved := self._reserved & shielded.keys():
            raise RequestError(f"{what} cannot set {min(reserved)}")
        return shielded

    def _thinking(self, prompt: str, continued: str | None) -> Thinking:
        if not self._thinks:
            return Thinking.OVER
        if continued is not None:
            return Thinking.OPEN if continued.rfind(THINK_OPEN) > continued.rfind(THINK_CLOSE) else Thinking.OVER
        end = prompt.rstrip()
        if end.endswith(THINK_OPEN):
            return Thinking.OPEN
        return Thinking.OVER if end.endswith(THINK_CLOSE) else Thinking.POSSIBLE

    def _apply(self, chat: list[Message], tools: list[Any], variables: Mapping[str, Any], continued: bool) -> str:
        text: str = self._pretrained.apply_chat_template(
            chat,
            tools=tools or None,
            tokenize=False,
            add_generation_prompt=not continued,
            continue_final_message=continued,
            **variables,
        )
        return text

    def _try(self, chat: list[Message], tools: list[Any]) -> str:
        try:
            return self._apply(chat, tools, {}, continued=False)
        except Exception:
            return ""

    def _keeps(self, *roles: str) -> bool:
        """Whether messages in these roles all reach the prompt, in their order."""
        chat = [{"role": role, "content": f"trial-{index}"} for index, role in enumerate(roles)]
        text = self._try(chat, [])
        places = [text.find(message["content"]) for message in chat]
        return -1 not in places and places == sorted(places)
