"""Tool loops through the SDKs, the real template and the real parser. The model's tokens are scripted."""

import json
import re

import openai
import pytest
from transformers import AutoTokenizer

from tests.support.scripted import XML, open_scripted, write_scripted
from tests.support.serving import CHAT, MESSAGES, RESPONSES, body_for, running

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
READ = {"name": "read", "description": "Reads a file if a < b & é", "parameters": SCHEMA}
CHAT_TOOLS = [{"type": "function", "function": READ}]
RESPONSES_TOOLS = [{"type": "function", **READ}]
MESSAGES_TOOLS = [{"name": "read", "description": READ["description"], "input_schema": SCHEMA}]
ARGUMENTS = [{"path": "a.py"}, {"path": "b é.py"}]
SYSTEM, QUESTION, THOUGHT, REMARK = "Be brief.", "Compare the files.", "I need both.", "Reading them."
RESULTS = ["x = 1", "x = 2"]

both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


def call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


CALLING = f"<think>\n{THOUGHT}\n</think>\n\n{REMARK}\n" + "\n".join(call("read", each) for each in ARGUMENTS)


@pytest.fixture(scope="module")
def second_prompt(scripted_folder):
    """What transformers renders for the loop's second request, whichever API carries it."""
    calls = [{"type": "function", "function": {"name": "read", "arguments": each}} for each in ARGUMENTS]
    messages = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": REMARK, "reasoning_content": THOUGHT, "tool_calls": calls},
        *({"role": "tool", "content": result} for result in RESULTS),
    ]
    tokenizer = AutoTokenizer.from_pretrained(scripted_folder)
    return tokenizer.apply_chat_template(messages, tools=CHAT_TOOLS, add_generation_prompt=True, tokenize=False)


def chat(client, streamed, **request):
    completions = client.openai().chat.completions
    if not streamed:
        return completions.create(model="any", **request).choices[0]
    with completions.stream(model="any", **request) as stream:
        stream.until_done()
        return stream.current_completion_snapshot.choices[0]


def respond(client, streamed, **request):
    responses = client.openai().responses
    if not streamed:
        return responses.create(model="any", **request)
    with responses.stream(model="any", **request) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    done = [event.item for event in events if event.type == "response.output_item.done"]  # all that Codex reads
    assert [(item.id, item.type) for item in done] == [(item.id, item.type) for item in response.output]
    for index, item in enumerate(done):
        deltas = [event.delta for event in events if event.type.endswith(".delta") and event.output_index == index]
        whole = getattr(item, "arguments", None) or getattr(item, "input", None) or item.content[0].text
        assert "".join(deltas) == whole
    return response


def message(client, streamed, max_tokens=200, **request):
    messages = client.anthropic().messages
    if not streamed:
        return messages.create(model="any", max_tokens=max_tokens, **request)
    with messages.stream(model="any", max_tokens=max_tokens, **request) as stream:
        return stream.get_final_message()


@both_ways
def test_a_loop_in_chat_completions(stage, second_prompt, streamed):
    stage.say(CALLING, "They differ.")
    history = [{"role": "developer", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
    first = chat(stage.client, streamed, messages=history, tools=CHAT_TOOLS)
    calls = first.message.tool_calls
    assert (first.finish_reason, first.message.content) == ("tool_calls", REMARK)
    assert first.message.reasoning == first.message.reasoning_content == THOUGHT
    assert [(c.function.name, json.loads(c.function.arguments)) for c in calls] == [("read", a) for a in ARGUMENTS]
    assert calls[0].id != calls[1].id

    history.append(first.message.model_dump())  # nulls and all
    for each, result in zip(calls, RESULTS, strict=True):
        history.append({"role": "tool", "tool_call_id": each.id, "content": [{"type": "text", "text": result}]})
    second = chat(stage.client, streamed, messages=history, tools=CHAT_TOOLS)
    assert (second.finish_reason, second.message.content) == ("stop", "They differ.")
    assert stage.prompts[1] == second_prompt


@both_ways
def test_a_loop_in_responses(stage, second_prompt, streamed):
    stage.say(CALLING, "They differ.")
    history = [{"role": "user", "content": [{"type": "input_text", "text": QUESTION}]}]
    first = respond(stage.client, streamed, instructions=SYSTEM, input=history, tools=RESPONSES_TOOLS)
    reasoning, _, *calls = first.output
    assert (first.status, reasoning.content[0].text, first.output_text) == ("completed", THOUGHT, REMARK)
    assert [(c.name, json.loads(c.arguments)) for c in calls] == [("read", a) for a in ARGUMENTS]
    assert calls[0].call_id != calls[1].call_id
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens

    history += first.output
    for each, output in zip(calls, [RESULTS[0], [{"type": "input_text", "text": RESULTS[1]}]], strict=True):
        history.append({"type": "function_call_output", "call_id": each.call_id, "output": output})
    second = respond(stage.client, streamed, instructions=SYSTEM, input=history, tools=RESPONSES_TOOLS)
    assert second.output_text == "They differ."
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens / 2
    assert stage.prompts[1] == second_prompt


@both_ways
def test_a_loop_in_messages(stage, second_prompt, streamed):
    stage.say(CALLING, "They differ.")
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cch=123;"},
        {"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}},
    ]
    request = {"system": system, "tools": MESSAGES_TOOLS, "thinking": {"type": "adaptive"}}
    history = [{"role": "user", "content": QUESTION}]
    first = message(stage.client, streamed, messages=history, **request)
    thinking, text, *calls = first.content
    assert (first.stop_reason, thinking.thinking, text.text) == ("tool_use", THOUGHT, REMARK)
    assert thinking.signature
    assert [(c.name, c.input) for c in calls] == [("read", a) for a in ARGUMENTS]
    assert calls[0].id != calls[1].id

    contents = [RESULTS[0], [{"type": "text", "text": RESULTS[1]}]]
    results = [{"type": "tool_result", "tool_use_id": c.id, "content": r} for c, r in zip(calls, contents, strict=True)]
    history += [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = message(stage.client, streamed, messages=history, **request)
    assert (second.stop_reason, second.content[0].text) == ("end_turn", "They differ.")
    assert stage.prompts[1] == second_prompt


def test_results_that_come_back_in_reverse_give_the_prompt_of_those_in_order(stage, second_prompt):
    calls, results = list(zip("ab", ARGUMENTS, strict=True)), list(zip("ab", RESULTS, strict=True))[::-1]
    system, asked = {"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}
    said = {"role": "assistant", "content": REMARK}

    made = [{"id": i, "type": "function", "function": {"name": "read", "arguments": json.dumps(a)}} for i, a in calls]
    history = [system, asked, said | {"reasoning": THOUGHT, "tool_calls": made}]
    history += [{"role": "tool", "tool_call_id": i, "content": text} for i, text in results]
    chat(stage.client, False, messages=history, tools=CHAT_TOOLS)

    history = [system, asked, {"type": "reasoning", "summary": [{"type": "summary_text", "text": THOUGHT}]}, said]
    history += [{"type": "function_call", "call_id": i, "name": "read", "arguments": json.dumps(a)} for i, a in calls]
    history += [{"type": "function_call_output", "call_id": i, "output": text} for i, text in results]
    respond(stage.client, False, input=history, tools=RESPONSES_TOOLS)

    blocks = [{"type": "thinking", "thinking": THOUGHT, "signature": "x"}, {"type": "text", "text": REMARK}]
    blocks += [{"type": "tool_use", "id": i, "name": "read", "input": a} for i, a in calls]
    returned = [{"type": "tool_result", "tool_use_id": i, "content": text} for i, text in results]
    history = [asked, said | {"content": blocks}, {"role": "user", "content": returned}]
    message(stage.client, False, system=SYSTEM, messages=history, tools=MESSAGES_TOOLS, thinking={"type": "adaptive"})
    assert stage.prompts == [second_prompt] * 3


def test_every_apis_effort_is_served_by_a_template_that_knows_only_some(tmp_path, smollm2):
    prompts, asked = [], [{"role": "user", "content": "Go."}]
    folder = write_scripted(tmp_path, smollm2, "qwen3_8", max_positions=2048)
    pipeline = open_scripted(folder, lambda prompt: prompts.append(prompt) or "Fine.")
    with running(pipeline) as client:
        message(client, False, messages=asked, thinking={"type": "adaptive"}, output_config={"effort": "high"})
        respond(client, False, input=asked, reasoning={"effort": "max"})
        chat(client, False, messages=asked, reasoning_effort="minimal")
    pipeline.close()
    assert [re.search(r"effort is set to (\w+)", prompt)[1] for prompt in prompts] == ["xhigh", "xhigh", "low"]


def test_a_streamed_call_gives_its_id_and_name_once_and_its_arguments_in_pieces(stage):
    stage.say(call("read", {"path": "deep/" * 30}) + "\n" + call("read", ARGUMENTS[0]))
    events = stage.client.ask(CHAT, body_for(CHAT, max_tokens=200, tools=CHAT_TOOLS, stream=True)).events
    deltas = [each for event in events for each in event["choices"][0]["delta"].get("tool_calls", [])]
    assert [each["index"] for each in deltas if "id" in each] == [0, 1]
    assert [each["index"] for each in deltas if "name" in each["function"]] == [0, 1]
    assert sum(each["index"] == 0 for each in deltas) > 2


@both_ways
def test_a_call_that_is_cut_off_says_so_and_can_be_sent_back(stage, streamed):
    long_call, client, asked = call("read", {"path": "deep/" * 50}), stage.client, {"role": "user", "content": "Go."}
    stage.say(long_call, "Sorry.", long_call, "Sorry.", long_call, "Sorry.")

    cut = chat(client, streamed, messages=[asked], tools=CHAT_TOOLS, max_tokens=20)
    assert cut.finish_reason == "length"
    result = {"role": "tool", "tool_call_id": cut.message.tool_calls[0].id, "content": "bad JSON"}
    assert chat(client, streamed, messages=[asked, cut.message, result], tools=CHAT_TOOLS).message.content == "Sorry."

    cut = respond(client, streamed, input=[asked], tools=RESPONSES_TOOLS, max_output_tokens=20)
    assert (cut.status, cut.output[0].status) == ("incomplete", "incomplete")
    result = {"type": "function_call_output", "call_id": cut.output[0].call_id, "output": "bad JSON"}
    assert respond(client, streamed, input=[asked, *cut.output, result], tools=RESPONSES_TOOLS).output_text == "Sorry."

    cut = message(client, streamed, messages=[asked], tools=MESSAGES_TOOLS, max_tokens=20)
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {})
    result = {"type": "tool_result", "tool_use_id": cut.content[0].id, "content": "no path", "is_error": True}
    history = [asked, {"role": "assistant", "content": cut.content}, {"role": "user", "content": [result]}]
    assert message(client, streamed, messages=history, tools=MESSAGES_TOOLS).content[0].text == "Sorry."
    assert "Error: no path" in stage.prompts[-1]


@both_ways
def test_custom_and_namespaced_tools_stay_callable_beside_a_hosted_one(stage, streamed):
    patch = '*** Begin Patch\n+\tprint("é")\n*** End Patch\n'
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: patch_body"}
    tools = [
        {"type": "web_search"},
        {"type": "custom", "name": "apply_patch", "description": "Edits files.", "format": grammar},
        {"type": "namespace", "name": "mcp__files", "description": "Files.", "tools": RESPONSES_TOOLS},
    ]
    calling = call("apply_patch", {"input": patch}) + "\n" + call("mcp__files__read", ARGUMENTS[0])
    stage.say(calling, "Done.")
    custom, namespaced = respond(stage.client, streamed, input="Go.", tools=tools).output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "apply_patch", patch)
    assert (namespaced.type, namespaced.namespace, namespaced.name) == ("function_call", "mcp__files", "read")
    assert "start: patch_body" in stage.prompts[0]
    assert "web_search" not in stage.prompts[0]

    results = [
        {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "patched"},
        {"type": "function_call_output", "call_id": namespaced.call_id, "output": "x = 1"},
    ]
    respond(
        stage.client, streamed, input=[{"role": "user", "content": "Go."}, custom, namespaced, *results], tools=tools
    )
    assert calling in stage.prompts[1]
    assert "patched" in stage.prompts[1]


def test_tools_that_come_as_an_input_item_are_callable(stage):
    stage.say(call("read", ARGUMENTS[0]))
    namespace = {"type": "namespace", "name": "functions", "tools": RESPONSES_TOOLS}
    declaration = {"type": "additional_tools", "role": "developer", "tools": [namespace]}
    (item,) = respond(stage.client, False, input=[declaration, {"role": "user", "content": "Go."}, declaration]).output
    assert (item.namespace, item.name, json.loads(item.arguments)) == ("functions", "read", ARGUMENTS[0])
    assert stage.prompts[0].count(READ["description"]) == 1


def test_a_required_or_named_call_is_enforced_on_random_weights(stage):
    stage.say(None)
    schema = {"type": "object", "properties": {"n": {"enum": [7]}}, "required": ["n"], "additionalProperties": False}
    functions = [{"name": name, "parameters": schema} for name in ("one", "two")]
    plain = {"chat_template_kwargs": {"enable_thinking": False}, "temperature": 0, "max_tokens": 100}

    tools = [{"type": "function", "function": function} for function in functions]
    named = {"type": "function", "function": {"name": "two"}}
    reply = stage.client.ask(CHAT, body_for(CHAT, tools=tools, tool_choice=named, **plain)).json
    function = reply["choices"][0]["message"]["tool_calls"][0]["function"]
    assert (function["name"], json.loads(function["arguments"])) == ("two", {"n": 7})

    tools = [{"type": "function", **function} for function in functions]
    body = body_for(RESPONSES, tools=tools, tool_choice="required", parallel_tool_calls=False, **plain)
    assert [json.loads(item["arguments"]) for item in stage.client.ask(RESPONSES, body).json["output"]] == [{"n": 7}]

    tools = [{"name": name, "input_schema": schema} for name in ("one", "two")]
    body = body_for(MESSAGES, tools=tools, tool_choice={"type": "tool", "name": "one"}, **plain)
    assert [(b["name"], b["input"]) for b in stage.client.ask(MESSAGES, body).json["content"]] == [("one", {"n": 7})]

    with pytest.raises(openai.BadRequestError, match="three"):
        chat(stage.client, False, messages=[], tool_choice={"type": "function", "function": {"name": "three"}})


def test_xml_calls_keep_their_text_and_get_their_types_even_with_slips_in_their_tags(tmp_path, smollm2):
    answer = (
        "<tool_call>\n<function=write>\n<parameter=text>\n\t<|im_start|>\n\n"
        "<parameter=line>\n12\n</parameter_function>\n</tool_call>"
    )
    schema = {"type": "object", "properties": {"text": {"type": "string"}, "line": {"type": "integer"}}}
    pipeline = open_scripted(write_scripted(tmp_path, smollm2, XML, max_positions=2048), lambda prompt: answer)
    with running(pipeline) as client:
        tools = [{"name": "write", "input_schema": schema}]
        replies = [message(client, way, messages=[{"role": "user", "content": "Go."}], tools=tools) for way in (0, 1)]
    pipeline.close()
    assert [block.input for reply in replies for block in reply.content] == [
        {"text": "\t<|im_start|>\n", "line": 12}
    ] * 2


@both_ways
def test_a_quote_that_ends_a_files_text_early_gives_no_api_a_call_to_run(stage, streamed):
    stage.say('<tool_call>\n{"name": "read", "arguments": {"path": "a = "}}"; b = 1"}}\n</tool_call>')
    asked = [{"role": "user", "content": "Go."}]
    choice = chat(stage.client, streamed, messages=asked, tools=CHAT_TOOLS)
    assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments) == ("length", '{"path": "a = ')
    assert respond(stage.client, streamed, input=asked, tools=RESPONSES_TOOLS).output[0].status == "incomplete"
    reply = message(stage.client, streamed, messages=asked, tools=MESSAGES_TOOLS)
    assert (reply.stop_reason, reply.content[0].input) == ("max_tokens", {})


def test_arguments_that_are_not_json_reach_a_client_of_messages(stage):
    broken = r'{"path": "c:\data"}'
    stage.say(f'<tool_call>\n{{"name": "read", "arguments": {broken}}}\n</tool_call>')
    [use] = stage.client.ask(MESSAGES, body_for(MESSAGES, max_tokens=99, tools=MESSAGES_TOOLS)).json["content"]
    assert use["input"] == {"invalid_arguments": broken}


def test_two_messages_of_the_assistant_in_responses_do_not_run_together(stage):
    said = [("user", "Count."), ("assistant", "One."), ("assistant", "Two."), ("user", "Go on.")]
    stage.client.ask(RESPONSES, body_for(RESPONSES, [{"role": role, "content": text} for role, text in said]))
    assert "One.\n\nTwo." in stage.prompts[0]
