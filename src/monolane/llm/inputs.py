"""The library's arguments, as turns."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from monolane.errors import RequestError
from monolane.llm.request import Chat, Completion, Turn
from monolane.sampling import SamplingParams
from monolane.text.tools import read_tools

Prompt = str | Sequence[int] | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]] | None
Params = SamplingParams | Sequence[SamplingParams] | None

_PROMPT_KEYS = frozenset({"prompt", "prompt_token_ids"})


def is_prompt_list(given: Any) -> bool:
    """A list of numbers, or an empty one, is one prompt of token ids."""
    if not (isinstance(given, list | tuple) or getattr(given, "ndim", 0) > 0) or len(given) == 0:
        return False
    return isinstance(given[0], str | Mapping | list | tuple | range) or getattr(given[0], "ndim", 0) > 0


def is_chat_list(given: Any) -> bool:
    return isinstance(given, list | tuple) and len(given) > 0 and isinstance(given[0], list | tuple)


def with_params(inputs: Sequence[Any], params: Params) -> list[tuple[Any, Any]]:
    """Pairs each input with its options, which are the same for all or listed for each."""
    if not isinstance(params, list | tuple):
        return [(given, params) for given in inputs]
    if len(params) != len(inputs):
        raise RequestError(f"there are {len(inputs)} prompts, but the list of SamplingParams has {len(params)}")
    return list(zip(inputs, params, strict=True))


def prompt_turn(prompt: Any, params: Any) -> Turn:
    salt = None
    if isinstance(prompt, Mapping):  # vLLM's TextPrompt or TokensPrompt
        keys = prompt.keys() - {"cache_salt"}
        if len(keys) != 1 or not keys <= _PROMPT_KEYS:
            raise RequestError(
                "a prompt given as a mapping must have either prompt or prompt_token_ids, and may have cache_salt, "
                f"but this one has {reprlib.repr(list(prompt))}"
            )
        prompt, salt = prompt[keys.pop()], prompt.get("cache_salt")
    return Turn(input=Completion(prompt=prompt), params=SamplingParams() if params is None else params, cache_salt=salt)


def chat_turn(messages: Messages, params: Any, template_kwargs: Mapping[str, Any] | None, tools: Tools) -> Turn:
    chat = Chat(messages=messages, tools=read_tools(tools or ()), template_kwargs=template_kwargs or {})
    return Turn(input=chat, params=SamplingParams() if params is None else params)
