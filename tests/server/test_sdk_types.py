"""Every field and type in the installed SDKs' requests is honoured, refused by name, or listed here as passing.

The walk adds one thing at a time to a least request, and looks at what would reach the engine. So when an SDK gains
a field, a tool or a kind of item that the server drops, this fails until someone has decided what it is.
"""

import dataclasses
import functools
import itertools
import json
import re
import types
import typing
from fnmatch import fnmatchcase
from typing import Literal, Required, get_args, get_origin

import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_count_tokens_params as beta_count_params
from anthropic.types.beta import message_create_params as beta_create_params
from openai.types import completion_create_params
from openai.types.beta import response_create_params as beta_response_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params
from typing_extensions import TypedDict, get_type_hints, is_typeddict

from monolane.errors import RequestError
from monolane.llm.request import Chat
from monolane.server.dialects import chat, completions, messages, responses
from monolane.text.messages import normalise

# In a path, brackets hold the type or the role of an object on the way, and * stands for anything.
PASSING = {
    "They speak of caching, which changes no answer": """
        *.cache_control[ephemeral]* cache_control* *.prompt_cache_breakpoint.* prompt_cache_key prompt_cache_retention
        prompt_cache_options.mode prompt_cache_options.ttl prompt_cache_options.comparison_response_id diagnostics.*
    """,
    "They speak of accounts, routing or speed": """
        model user metadata metadata.user_id safety_identifier service_tier speed store storage_routing.* betas
        access_programs.* inference_geo billing_policy[* fallbacks* fallback_credit_token* user_profile_id workspace_id
        server_timeout_minutes prediction[content]* stream_options.include_obfuscation *.eager_input_streaming
    """,
    "They are settings of something that is refused or off": """
        background_options.* image.context_compression max_tool_calls multi_agent.max_concurrent_subagents
        function_call resumption[disabled] *.block_binding.* *.toolset_name
    """,
    "They are the default": """
        response_format[text] text.format[text] *[custom].format[text] tool_choice[auto] thinking[disabled]
    """,
    "They allow what we need not do: to cut the history, to cite, to hold a tool back, to go on before its result": """
        truncation context_management.type context_management.compact_threshold
        context_management.edits[clear_tool_uses_20250919]* context_management.edits[compact_20260112]*
        context_management.edits[clear_thinking_20251015] context_management.edits[*].keep[thinking_turns]*
        *.citations.enabled *.defer_loading *.async
    """,
    "The docs name them as hints. Reasoning comes in full, and a schema for the answer always holds": """
        *.strict *.budget_tokens output_config.task_budget[* thinking[*].display reasoning.summary
        reasoning.generate_summary
    """,
    "Hosted tools and their calls are left out": """
        *tools[web_search*]* *tools[web_fetch_*]* *tools[file_search]* *tools[code_execution_*]* *tools[mcp]*
        *tools[code_interpreter]* *tools[image_generation]* tools[mcp_toolset]* tools[advisor_20260301]* tools[clock]
        tools[tool_search_tool_*]* *tools[programmatic_tool_calling] tools[video_read] *tools[tool_search]
        *tools[tool_search].description *tools[tool_search].parameters *tools[shell].environment[container_*]*
        *tools[shell] *tools[shell].allowed_callers
        input[web_search_call]* input[file_search_call]* input[code_interpreter_call]* input[image_generation_call]*
    """,
    "They only record how an earlier item came about": """
        input[*].id input[*].status input[*].agent.* input[message].phase input[agent_message].author
        input[agent_message].recipient input[function_call_output].name input[function_call_output].namespace
        *.caller[* *[output_text].annotations[* *[output_text].logprobs.* *[text].citations[*
    """,
    "Only the vendor can read them": """
        input[reasoning].encrypted_content *[thinking].signature *[assistant].content[redacted_thinking]*
        *[assistant].content[fallback]*
    """,
    "A note in the tool's result tells the model that it was left out": """
        *.output[input_audio].* *.output[input_file].* *.output[input_image].* *[tool_result]*[image].*
        *[tool_result].content[browser_state].* *[tool_result].content[document].source[base64]*
        *[tool_result].content[document].source[file]* *[tool_result].content[document].source[url]*
        *[tool_result].content[document].title *[tool_result].content[document].context
    """,
    "The walk's samples are empty or name no function, so other tests cover them": """
        *[document].source[content] input[reasoning].content[reasoning_text] tool_choice[allowed_tools]*.tools
    """,
    "They change only the reply, so other tests cover them": "echo stream_options.include_usage",
}
# Anthropic's own `count_tokens` ignores this too.
UNCOUNTED = ["compaction[*"]

SAMPLES = {str: ["f", "g"], int: [2, 3], float: [0.25, 0.75], bool: [False, True], object: [{}, {"a": "b"}]}


def container_of(kind):
    name = getattr(get_origin(kind), "__name__", "")
    return dict if name == "dict" else list if name in ("list", "Iterable", "Sequence", "SequenceNotStr") else None


def choices(kind):
    """The members of a union, each as a type or as one literal value."""
    if get_origin(kind) in (typing.Union, types.UnionType):
        return [choice for member in get_args(kind) for choice in choices(member)]
    if get_origin(kind) is typing.Literal:
        return list(get_args(kind))
    if is_typeddict(kind) or container_of(kind) or kind in SAMPLES:
        return [kind]
    # Files have a text for a twin, and the objects of a reply have a typed dict.
    assert kind is types.NoneType or hasattr(kind, "model_fields") or re.search("IO|PathLike", str(kind)), kind
    return []


@functools.cache
def fields_of(kind):
    """The choices for each field of a typed dict, and the names of the fields that it needs."""
    marked = get_type_hints(kind, include_extras=True)
    needed = [name for name, hint in marked.items() if ".Required[" in str(hint)[:50] or name in ("call_id", "schema")]
    return {name: choices(hint) for name, hint in get_type_hints(kind).items()}, needed


def values_of(choice):
    """One or two small values of this type."""
    if isinstance(choice, str | bool):
        return [choice]
    if is_typeddict(choice):
        fields, needed = fields_of(choice)
        return [{name: values_of(fields[name][0])[0] for name in needed}]
    if container_of(choice) is list:
        return [values_of(choices(get_args(choice)[0])[0])[:1]]
    if container_of(choice) is dict:
        return [{"7": 1}, {"8": 2}] if get_args(choice)[1] is int else [{"type": "object"}, {"type": "string"}]
    return SAMPLES[choice]


@dataclasses.dataclass
class Refusal:
    message: str


@dataclasses.dataclass
class Walk:
    """In its methods, `outcome(value)` is what comes of a request with that value at `path`."""

    passing: list
    honoured: set = dataclasses.field(default_factory=set)
    dropped: set = dataclasses.field(default_factory=set)
    refused: dict = dataclasses.field(default_factory=dict)

    def field(self, kinds, path, outcome, without, present=None):
        """`without` is the outcome when the field has the value `present`, or is absent."""
        plain = [kind for kind in kinds if not is_typeddict(kind) and container_of(kind) is not list]
        if values := [value for kind in plain for value in values_of(kind) if value != present]:
            self.judge(path, [outcome(value) for value in values[:8]], without)
        for kind in kinds:
            if is_typeddict(kind):
                self.object(kind, path, outcome, without, present)
            elif container_of(kind) is list:
                self.field(choices(get_args(kind)[0]), path, lambda value: outcome([value]), outcome([]))

    def object(self, kind, path, outcome, without, present):
        fields, _ = fields_of(kind)
        tag = next((name for name in ("type", "role") if isinstance(fields.get(name, [None])[0], str)), None)
        for label in fields[tag] if tag else [None]:
            here = f"{path}[{label}]" if tag else path
            least = values_of(kind)[0] | ({tag: label} if tag else {})
            # An object that is refused may pass with one field changed, as a document does with a text for its source.
            others = ({name: values_of(each)[0]} for name in fields if name != tag for each in fields[name])
            tried = (least | other for other in itertools.chain([{}], others))
            value = next((each for each in tried if not isinstance(outcome(each), Refusal)), least)
            result = outcome(value)
            if isinstance(result, Refusal) or (value != present and (tag or result != without or self.passes(here))):
                self.judge(here, [result], without)
            if not isinstance(result, Refusal) and not (result == without and self.passes(here + ".*")):
                for name in fields.keys() - {tag}:
                    varied = functools.partial(outcome_with, outcome, value, name)
                    self.field(fields[name], f"{here}.{name}", varied, result, value.get(name))

    def judge(self, path, outcomes, without):
        refusals = [outcome for outcome in outcomes if isinstance(outcome, Refusal)]
        if any(outcome != without and not isinstance(outcome, Refusal) for outcome in outcomes):
            self.honoured.add(path)
        elif refusals:
            self.refused[path] = refusals[0].message
        else:
            self.dropped.add(path)

    def passes(self, path):
        return any(matches(path, pattern) for pattern in self.passing)


def outcome_with(outcome, value, name, new):
    return outcome(value | {name: new})


def matches(path, pattern):
    return fnmatchcase(path, pattern.replace("[", "[[]"))


USER = {"role": "user", "content": "Hello"}
FUNCTIONS = {
    chat: [{"type": "function", "function": {"name": name}} for name in "fg"],
    responses: [{"type": kind, "name": name} for kind, name in (("function", "f"), ("custom", "g"))],
    messages: [{"name": name, "input_schema": {}} for name in "fg"],
}
API = {
    "chat": (chat, chat_params.CompletionCreateParamsStreaming),
    "completions": (completions, completion_create_params.CompletionCreateParamsStreaming),
    "responses": (responses, response_create_params.ResponseCreateParamsStreaming),
    "beta responses": (responses, beta_response_params.ResponseCreateParamsStreaming),
    "messages": (messages, message_create_params.MessageCreateParamsStreaming),
    "beta messages": (messages, beta_create_params.MessageCreateParamsStreaming),
    "count_tokens": (messages, message_count_tokens_params.MessageCountTokensParams),
    "beta count_tokens": (messages, beta_count_params.MessageCountTokensParams),
}


def walk(api, pipeline):
    dialect, request_type = API[api]
    history = {completions: "prompt", responses: "input"}.get(dialect, "messages")

    def as_read(given):
        if not isinstance(given, Chat):
            return given
        return dataclasses.replace(given, messages=normalise(given.messages, pipeline.tokenizer.controls))

    def outcome(base, name, value):
        if name == history and dialect is not completions and isinstance(value, list):
            value = [USER, *value, USER]
        raw = json.dumps(base | {name: value}).encode()
        try:
            if "count_tokens" in api:
                conversation, schema = messages.counted(raw)
                return as_read(conversation), schema
            translation = dialect.translate(raw, "model", pipeline)
            return translation.streamed, [vars(turn) | {"input": as_read(turn.input)} for turn in translation.turns]
        except RequestError as error:
            return Refusal(str(error))

    walked = Walk(" ".join(PASSING.values()).split() + (UNCOUNTED if "count_tokens" in api else []))
    for name, kinds in fields_of(request_type)[0].items():
        base = {history: "Hello" if dialect is completions else [USER]}
        if name == "tool_choice":
            base["tools"] = FUNCTIONS[dialect]
        elif name == "top_logprobs" and dialect is chat:
            base["logprobs"] = True
        walked.field(kinds, name, functools.partial(outcome, base, name), outcome(base, "unknown", None))
    return walked


@pytest.mark.parametrize("api", API)
def test_each_field_and_type_is_honoured_refused_by_name_or_known_to_pass(stage, api):
    walked = walk(api, stage.pipeline)
    assert sorted(path for path in walked.dropped if not walked.passes(path)) == []
    assert {path: message for path, message in walked.refused.items() if not is_named(path, message)} == {}
    assert sorted(path for path in walked.refused.keys() - walked.dropped if walked.passes(path)) == []
    assert len(walked.honoured) > 10  # the walk has not stopped at the top


def is_named(path, message):
    """Whether the refusal names the path's end, quotes a type on the way, or is of the whole field around it."""
    first, *_, last = re.findall(r"\w+", path) * 2
    quoted = any(repr(label) in message for label in re.findall(r"\[(\w+)\]", path))
    whole = re.match(rf"{first}(\.type)?: (Monolane does not implement|this server stores nothing)", message)
    return last in message or quoted or whole


def test_the_walk_finds_a_field_and_a_tool_that_an_sdk_might_gain(stage, monkeypatch):
    class NewTool(TypedDict, total=False):
        type: Required[Literal["new_tool"]]

    class NextYearsRequest(TypedDict, total=False):
        temperature: float
        new_field: int
        tools: list[NewTool]

    monkeypatch.setitem(API, "chat", (chat, NextYearsRequest))
    walked = walk("chat", stage.pipeline)
    assert (walked.honoured, walked.dropped) == ({"temperature"}, {"new_field", "tools[new_tool]"})
    assert not any(map(walked.passes, walked.dropped))
