"""The less usual messages, blocks and tools of each API, and what the model sees of them. Its tokens are scripted."""

import contextlib
import json

import pytest

from monolane.server.dialects import chat, messages, responses
from monolane.server.dialects.parts import Part
from tests.support.scripted import HARMONY, open_scripted, write_scripted
from tests.support.serving import CHAT, MESSAGES, RESPONSES, body_for, error_of, running

USER = {"role": "user", "content": "Go."}


def prompt_of(stage, route, body):
    answer = stage.client.ask(route, body)
    assert answer.status == 200, answer.text
    return stage.prompts[-1]


def chat_of(stage, dialect, body):
    return dialect.translate(json.dumps(body).encode(), "model", stage.pipeline).turns[0].input


def test_every_api_hands_on_call_ids_in_the_order_in_which_they_came(stage):
    ids = ["call_A b", "toolu_é:1"]
    in_chat = [
        {"role": "assistant", "tool_calls": [{"id": i, "function": {"name": "f", "arguments": "{}"}} for i in ids]},
        *({"role": "tool", "tool_call_id": i, "content": f"of {i}"} for i in reversed(ids)),
    ]
    in_responses = [
        *({"type": "function_call", "id": "fc_0", "call_id": i, "name": "f"} for i in ids),
        *({"type": "function_call_output", "call_id": i, "output": f"of {i}"} for i in reversed(ids)),
    ]
    results = [{"type": "tool_result", "tool_use_id": i, "content": f"of {i}"} for i in reversed(ids)]
    in_messages = [
        {"role": "assistant", "content": [{"type": "tool_use", "id": i, "name": "f"} for i in ids]},
        {"role": "user", "content": results},
    ]
    for dialect, body in (
        (chat, {"messages": in_chat}),
        (responses, {"input": in_responses}),
        (messages, {"messages": in_messages}),
    ):
        calling, *answers = chat_of(stage, dialect, body).messages
        assert [call["id"] for call in calling["tool_calls"]] == ids
        assert [(each["tool_call_id"], each["content"]) for each in answers] == [(i, f"of {i}") for i in ids[::-1]]


@pytest.mark.parametrize(
    "said",
    [
        {"content": [{"type": "thinking", "thinking": "Hm.", "signature": "s"}, {"type": "text", "text": "Look."}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, "Look."]},
        {"content": [{"type": "redacted_thinking", "data": "x"}, {"type": "reasoning", "text": "Hm."}, "Look."]},
        {"content": [{"type": "thinking", "thinking": "Hm."}, "Look."], "reasoning_content": "Hm."},
        {"content": "Look.", "thinking": "Hm."},
        {"content": None, "refusal": "Look.", "reasoning": "Hm."},
    ],
)
def test_an_assistants_thoughts_and_words_are_found_wherever_a_chat_client_puts_them(stage, said):
    def prompt(fields):
        call = {"id": "c", "function": {"name": "f", "arguments": "{}"}}
        result = {"role": "tool", "tool_call_id": "c", "content": "ok"}
        history = [USER, {"role": "assistant", "tool_calls": [call], **fields}, result]
        return prompt_of(stage, CHAT, {"messages": history})

    assert "<think>\nHm.\n</think>\n\nLook." in prompt(said)


def test_text_documents_and_search_results_reach_the_model_from_a_user_and_from_a_tool(stage):
    blocks = [
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "AAA"}, "title": "a.txt"},
        {"type": "document", "source": {"type": "content", "content": "BBB"}, "citations": {"enabled": True}},
        {"type": "search_result", "source": "wiki", "title": "C", "content": [{"type": "text", "text": "CCC"}]},
    ]
    for content in (blocks, [{"type": "tool_result", "tool_use_id": "t", "content": blocks}]):
        prompt = prompt_of(stage, MESSAGES, body_for(MESSAGES, content))
        assert "Title: a.txt\nAAA\nBBB\nTitle: C\nSource: wiki\nCCC" in prompt


def test_a_pdf_is_refused_from_a_user_and_becomes_a_note_from_a_tool(stage):
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
    assert "content.0.source" in error_of(MESSAGES, stage.client.ask(MESSAGES, body_for(MESSAGES, [pdf])))
    result = {"type": "tool_result", "tool_use_id": "t", "content": [pdf], "status": "failed"}
    assert "Error: [document left out" in prompt_of(stage, MESSAGES, body_for(MESSAGES, [result]))


def test_the_billing_header_takes_no_more_than_its_line_with_it(stage):
    joined = body_for(MESSAGES, system="x-anthropic-billing-header: cch=1;\n\nBe brief.")
    assert prompt_of(stage, MESSAGES, joined) == prompt_of(stage, MESSAGES, body_for(MESSAGES, system="Be brief."))


def test_a_system_message_can_last_for_one_turn_or_change_the_effort(stage):
    history = [
        USER,
        {"role": "system", "content": "old", "clear_at": "next_user_message"},
        {"role": "assistant", "content": "Done."},
        {"role": "system", "output_config": {"effort": "low"}},
        USER,
        {"role": "system", "content": "new", "clear_at": "next_user_message"},
    ]
    read = chat_of(stage, messages, {"messages": history, "output_config": {"effort": "high"}})
    assert [message["content"] for message in read.messages] == ["Go.", "Done.", "Go.", "new"]
    assert read.template_kwargs["reasoning_effort"] == "low"


def test_arguments_that_only_begin_as_json_are_not_passed_off_as_whole():
    call = Part(0, "call", "id", "write", ['{"path": "a.py" junk'])
    assert call.arguments == {"invalid_arguments": '{"path": "a.py" junk'}
    assert Part(0, "call", "id", "write", ['{"path": "a.py", "text": "hal'], cut_off=True).arguments == {"path": "a.py"}


def test_harmony_is_shown_a_response_format_by_its_name_and_count_tokens_counts_it(tmp_path, smollm2):
    prompts = []
    pipeline = open_scripted(write_scripted(tmp_path, smollm2, HARMONY, max_positions=2048), prompts.append)
    form = {"type": "json_schema", "name": "verdict", "description": "Yes or no.", "schema": {"type": "boolean"}}
    with contextlib.closing(pipeline), running(pipeline) as client:
        client.ask(RESPONSES, body_for(RESPONSES, max_tokens=1, text={"format": form}))
        body = body_for(MESSAGES, max_tokens=1, output_config={"format": form})
        used = client.ask(MESSAGES, body).json["monolane"]["prompt_tokens"]
        assert client.ask(MESSAGES + "/count_tokens", body).json["input_tokens"] == used
    assert "## verdict\n\n// Yes or no." in prompts[0]
    assert '"boolean"' in prompts[1]


def test_only_the_allowed_tools_can_be_called(stage):
    stage.say(None)
    functions = [{"name": name, "parameters": {"type": "object", "additionalProperties": False}} for name in "abc"]
    options = {"max_tokens": 60, "enable_thinking": False, "temperature": 0, "parallel_tool_calls": False}
    for name in "ac":
        allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": name}}]}
        tools = [{"type": "function", "function": function} for function in functions]
        body = body_for(CHAT, tools=tools, tool_choice={"type": "allowed_tools", "allowed_tools": allowed}, **options)
        (call,) = stage.client.ask(CHAT, body).json["choices"][0]["message"]["tool_calls"]
        assert call["function"]["name"] == name

    tools = [{"type": "function", **function} for function in functions]
    tools = [
        tools[0],
        {"type": "namespace", "name": "n", "description": "", "tools": tools[1:2]},
        {"type": "web_search"},
    ]
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "namespace", "name": "n"}, tools[2]]}
    reply = stage.client.openai().responses.create(
        model="any", input="Go.", tools=tools, tool_choice=choice, extra_body=options
    )
    assert [(item.namespace, item.name) for item in reply.output] == [("n", "b")]
    assert reply.tool_choice.model_dump() == choice


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_clients_search_for_tools_is_called_and_what_it_finds_becomes_callable(stage, stream):
    calls = [{"name": "tool_search", "arguments": {"query": "mail"}}, {"name": "mail__send", "arguments": {}}]
    written = [f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls]
    stage.say(*written)
    tools = [{"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": {}}]

    def respond(history):
        sdk, request = stage.client.openai().responses, {"model": "any", "input": history, "tools": tools}
        if not stream:
            return sdk.create(**request).output
        return [event.item for event in sdk.create(**request, stream=True) if event.type.endswith("output_item.done")]

    (search,) = respond([USER])
    assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"query": "mail"})
    found = {
        "type": "namespace",
        "name": "mail",
        "description": "Ask first.",
        "tools": [{"type": "function", "name": "send"}],
    }
    result = {"type": "tool_search_output", "execution": "client", "call_id": search.call_id, "tools": [found]}
    (call,) = respond([USER, search, result])
    assert (call.type, call.namespace, call.name) == ("function_call", "mail", "send")
    assert all(text in stage.prompts[1] for text in (written[0], "Finds tools.", "Ask first.", "available: mail__send"))


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        (CHAT, {"tools": [{"type": "funtion", "function": {"name": "f"}}]}, "funtion"),
        (CHAT, {"messages": [{"role": "user", "content": "Look.", "images": ["AAAA"]}]}, "messages.0.images"),
        (CHAT, {"messages": [{"role": "system", "content": "", "tools": [{}]}, USER]}, "messages.0.tools"),
        (CHAT, body_for(CHAT, [{"type": "thinking", "thinking": "Hm."}]), "thinking"),
        (RESPONSES, {"tools": [{"type": "apply_patch"}]}, "apply_patch"),
        (RESPONSES, {"tools": [{"type": "shell", "environment": {"type": "local"}}]}, "shell"),
        (RESPONSES, {"input": [{"id": "msg_1"}]}, "item_reference"),
        (MESSAGES, {"tools": [{"type": "bash_20990101", "name": "bash"}]}, "bash_20990101"),
        (MESSAGES, {"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools.0.type"),
        (MESSAGES, body_for(MESSAGES, [{"type": "tool_result", "tool_use_id": "t", "status": "running"}]), "running"),
    ],
)
def test_what_the_model_could_not_read_or_call_is_refused(stage, route, fields, cause):
    answer = stage.client.ask(route, body_for(route) | fields)
    assert answer.status == 400
    assert cause in error_of(route, answer)
