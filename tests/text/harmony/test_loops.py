"""Harmony through the library, the server and the SDKs. The model's tokens are scripted, or random under a mask."""

import json
import re
from types import SimpleNamespace

import jsonschema
import openai
import pytest

from monolane import LLM, SamplingParams
from monolane.errors import RequestError
from monolane.llm.output import output_of
from monolane.llm.request import Chat, Tool, Turn
from tests.support.harmony import ANALYSIS, FINAL, NEXT, PREAMBLE, call_of, header_of
from tests.support.scripted import HARMONY, dictate, write_scripted
from tests.support.serving import running

SCHEMA = {"type": "object", "properties": {"path": {"enum": ["a.py", "é.py"]}}, "required": ["path"]}
SCHEMA["additionalProperties"] = False
READ = {"name": "read", "description": "Reads a file.", "parameters": SCHEMA}
CHAT_TOOLS = [{"type": "function", "function": READ}]
TOOLS = [Tool(**READ), Tool(name="read_all")]
ASK, PATH, JSON = {"role": "user", "content": "Go."}, {"path": "é.py"}, '{"path": "é.py"}'
THOUGHT = f"{ANALYSIS}Hm.{NEXT}"
LOOP = [f"{THOUGHT}{PREAMBLE}Reading.{NEXT}{call_of('read', PATH)}never said", f"{THOUGHT}{FINAL}Done."]
REPLAYED = (
    f"{THOUGHT}{PREAMBLE}Reading.{NEXT} to=functions.read<|channel|>commentary <|constrain|>json<|message|>"
    f"{JSON}<|call|><|start|>functions.read to=assistant<|channel|>commentary<|message|>x = 1{NEXT}"
)

both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def served(smollm2, tmp_path_factory, oss):
    folder = write_scripted(tmp_path_factory.mktemp("harmony"), smollm2, HARMONY, max_positions=2048)
    # As some conversions have it: <|end|> listed, and <|call|> not.
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": oss.controls.ids["<|end|>"]}))
    with LLM(folder, backend="torch", dtype="float32") as llm, running(llm._pipeline) as client:
        yield llm, client


@pytest.fixture
def stage(served):
    llm, client = served
    stage = SimpleNamespace(llm=llm, client=client, answers=list(LOOP), prompts=[])

    def script(prompt):
        stage.prompts.append(prompt)
        return stage.answers.pop(0)

    dictate(llm._pipeline, script)
    return stage


def assert_replayed(stage, effort):
    first, second = stage.prompts
    assert f"Reasoning: {effort}\n" in first
    assert second == first + REPLAYED


def test_a_loop_in_the_library(stage):
    first = stage.llm.chat([ASK], tools=CHAT_TOOLS)
    [call] = first.tool_calls
    assert (first.reasoning, first.text, first.finish_reason) == ("Hm.", "Reading.", "stop")
    assert (call.name, call.arguments) == ("read", JSON)
    assert stage.llm._pipeline.tokenizer.decode(first.token_ids).endswith("<|call|>")
    answer = {"role": "assistant", "content": first.text, "reasoning": first.reasoning, "tool_calls": [vars(call)]}
    assert stage.llm.chat([ASK, answer, {"role": "tool", "content": "x = 1"}], tools=CHAT_TOOLS).text == "Done."
    assert_replayed(stage, "medium")


def test_a_raw_prompt_is_not_parsed(stage):
    stage.answers[:] = ["final words"]
    assert stage.llm.generate("Some", SamplingParams(max_tokens=1)).text == "final"


@both_ways
def test_a_loop_in_chat_completions(stage, streamed):
    def ask(*messages):
        request = {"model": "any", "messages": messages, "tools": CHAT_TOOLS, "reasoning_effort": "minimal"}
        if not streamed:
            return stage.client.openai().chat.completions.create(**request).choices[0]
        with stage.client.openai().chat.completions.stream(**request) as stream:
            return stream.until_done().current_completion_snapshot.choices[0]

    first = ask(ASK)
    [call] = first.message.tool_calls
    assert (first.finish_reason, first.message.reasoning, first.message.content) == ("tool_calls", "Hm.", "Reading.")
    second = ask(ASK, first.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "x = 1"})
    assert (second.finish_reason, second.message.content) == ("stop", "Done.")
    assert_replayed(stage, "low")


@both_ways
def test_a_loop_in_responses(stage, streamed):
    def ask(*items):
        tools = [{"type": "function", **READ}]
        request = {"model": "any", "input": list(items), "tools": tools, "reasoning": {"effort": "xhigh"}}
        if not streamed:
            return stage.client.openai().responses.create(**request)
        with stage.client.openai().responses.stream(**request) as stream:
            return list(stream)[-1].response

    first = ask(ASK)
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call"]
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens
    second = ask(
        ASK, *first.output, {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "x = 1"}
    )
    assert second.output_text == "Done."
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens / 2
    assert_replayed(stage, "high")


@both_ways
def test_a_loop_in_messages(stage, streamed):
    def ask(*messages):
        tools = [{"name": "read", "input_schema": SCHEMA}]
        request = {"model": "any", "max_tokens": 99, "messages": messages, "tools": tools}
        request |= {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}
        if not streamed:
            return stage.client.anthropic().messages.create(**request)
        with stage.client.anthropic().messages.stream(**request) as stream:
            return stream.get_final_message()

    first = ask(ASK)
    thinking, text, call = first.content
    assert (first.stop_reason, thinking.thinking, text.text, call.input) == ("tool_use", "Hm.", "Reading.", PATH)
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "x = 1"}]}
    second = ask(ASK, {"role": "assistant", "content": first.content}, result)
    assert (second.stop_reason, second.content[-1].text) == ("end_turn", "Done.")
    assert_replayed(stage, "high")


def test_a_response_format_is_in_the_prompt(stage):
    stage.answers[:] = [FINAL + JSON]
    form = {"type": "json_schema", "json_schema": {"name": "choice", "schema": SCHEMA}}
    stage.client.openai().chat.completions.create(model="any", messages=[ASK], response_format=form)
    shown = re.search(r"developer<\|message\|># Response Formats\n\n## choice\n\n(.*?)<\|end\|>", stage.prompts[0])
    assert json.loads(shown[1]) == SCHEMA


def test_a_schema_that_the_template_cannot_print_gets_a_400(stage):
    tools = [{"type": "function", "function": {"name": "odd", "parameters": {"properties": ["a"]}}}]
    with pytest.raises(openai.BadRequestError, match="the schema of the tool odd"):
        stage.client.openai().chat.completions.create(model="any", messages=[ASK], tools=tools)


def run(stage, answer, choice, schema=None, params=None, begun=None):
    stage.answers[:] = [answer]
    messages = [ASK, {"role": "assistant", **begun}] if begun else [ASK]
    chat = Chat(messages=messages, tools=TOOLS, tool_choice=choice, continue_final_message=bool(begun))
    return output_of(stage.llm._pipeline.start(Turn(input=chat, json_schema=schema, params=params or SamplingParams())))


ANSWERS = {
    "text": f"{THOUGHT}{FINAL}Hello.",
    "json": f"{FINAL}{JSON}",
    "marked json": f"{THOUGHT}<|channel|>final <|constrain|>json<|message|>{JSON}",
    "call": THOUGHT + call_of("read", PATH),
    "call, recipient first": f" to=functions.read<|channel|>commentary json<|message|>{JSON}<|call|>",
    "call after a preamble": LOOP[0],
    "other call": call_of("read_all", {}),
    "wrong arguments": call_of("read", {"path": 7}),
    "unfinished call": header_of("read") + "<|call|>",
    "only reasoning": f"{ANALYSIS}Hm.",
}
CALLS = {"call", "call, recipient first"}


@pytest.mark.parametrize(
    ("choice", "schema", "expected"),
    [
        ("none", None, {"text", "json"}),
        ("none", SCHEMA, {"json", "marked json"}),
        ("auto", SCHEMA, {"json", "marked json", "other call", *CALLS}),
        ("required", None, {"call after a preamble", "other call", *CALLS}),
        (TOOLS[0], None, {"call after a preamble", *CALLS}),
    ],
    ids=["none", "schema", "schema or call", "required", "named"],
)
def test_the_mask_allows_what_was_asked_for_and_nothing_else(served, monkeypatch, choice, schema, expected):
    pipeline, requests = served[0]._pipeline, []
    monkeypatch.setattr(
        pipeline.engine, "submit", lambda request, _: requests.append(request) or SimpleNamespace(cancel=int)
    )

    def allows(answer):
        pipeline.start(Turn(input=Chat(messages=[ASK], tools=TOOLS, tool_choice=choice), json_schema=schema))
        request = requests.pop()
        for token_id in pipeline.tokenizer.encode_shielded(answer + "<|return|>"):
            if not int(request.constraint.mask()[token_id // 32]) >> token_id % 32 & 1:
                return False
            if token_id in request.stop_ids:
                return True
            request.constraint.accept(token_id)
        raise AssertionError("<|return|> is no stop id")

    assert {name for name, answer in ANSWERS.items() if allows(answer)} == expected


@pytest.mark.parametrize("begun", [None, {"reasoning": "First"}], ids=["fresh", "in reasoning"])
def test_random_weights_under_the_mask_keep_to_the_structure(stage, oss, begun):
    for seed in range(2):
        params = SamplingParams(temperature=1, seed=seed, logit_bias={oss.controls.ids["<|end|>"]: 100}, max_tokens=300)
        jsonschema.validate(json.loads(run(stage, None, "none", SCHEMA, params, begun).text), SCHEMA)
        [call] = run(stage, None, TOOLS[0], None, params, begun).tool_calls
        assert call.name == "read"
        jsonschema.validate(json.loads(call.arguments), SCHEMA)


def test_a_continued_message_goes_on_as_text(stage):
    assert run(stage, "x):", "none", begun={"content": "def f("}).text == "x):"
    out = run(stage, f" it.{NEXT}{call_of('read', PATH)}", "required", begun={"content": "Reading"})
    assert (out.text, out.tool_calls[0].arguments) == (" it.", JSON)


def test_a_schema_that_cannot_be_enforced_is_refused(stage):
    with pytest.raises(RequestError, match="uniqueItems"):
        run(stage, None, "none", {"type": "array", "uniqueItems": True})
