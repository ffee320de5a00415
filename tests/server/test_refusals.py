"""Bad input, limits and the key."""

import copy
import json
import random

import anthropic
import openai
import pytest

from monolane.engine.engine import MAX_QUEUE
from monolane.errors import MonolaneError
from monolane.server import ServerOptions, create_app, exchange
from monolane.server.options import MAX_BODY_BYTES, MAX_BODY_VALUES, MAX_NESTING
from tests.support.serving import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    ROUTES,
    Answer,
    body_for,
    error_of,
    running,
    text_of,
    wait_until,
)

every_route = pytest.mark.parametrize("route", ROUTES)

COUNT = MESSAGES + "/count_tokens"
TOO_LONG = "word " * 9000


@every_route
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"stream": "yes"}, "stream"),
        ({"seed": True}, "seed"),
        ({"logit_bias": {"the": 1}}, "logit_bias"),
        ({"logit_bias": {"9999999": 1}}, "9999999"),
        ({"max_tokens": -3, "max_output_tokens": -3}, "max_tokens"),
        ({"best_of": 2}, "best_of: Monolane does not implement"),
        ({"typical_p": 0.5}, "typical_p"),
        ({"min_tokens": 9, "stream": True}, "min_tokens"),
    ],
)
def test_a_bad_option_is_named(stage, route, fields, cause):
    answer = stage.client.ask(route, body_for(route) | fields)
    assert answer.status == 400
    assert cause in error_of(route, answer)


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        (CHAT, {}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "robot", "content": "hi"}]}, "robot"),
        (CHAT, body_for(CHAT, [{"type": "image_url", "image_url": {}}]), "image_url"),
        (CHAT, body_for(CHAT, tools=[{"type": "function"}]), "tools.0.function"),
        (CHAT, body_for(CHAT, top_logprobs=2), "logprobs"),
        (CHAT, body_for(CHAT, response_format={"type": "json_schema"}), "json_schema"),
        (
            CHAT,
            body_for(CHAT, response_format={"type": "json_schema", "json_schema": {"schema": {"type": 1}}}),
            "schema",
        ),
        (COMPLETIONS, {"prompt": ""}, "empty"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt"),
        (COMPLETIONS, {"prompt": [1, 9999999]}, "9999999"),
        (COMPLETIONS, {"prompt": ["a"] * 257}, "limit is 256"),
        (RESPONSES, body_for(RESPONSES, previous_response_id="resp_1"), "previous_response_id"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "x"}]}, "item_reference"),
        (RESPONSES, {"input": [{"type": "function_call_output", "output": ""}]}, "input.0.call_id"),
        (MESSAGES, body_for(MESSAGES, [{"type": "image", "source": {}}]), "image"),
        (MESSAGES, body_for(MESSAGES, tool_choice={"type": "any"}), "no tools"),
        (COUNT, {"messages": [{"role": "user"}]}, "messages.0.content"),
    ],
)
def test_a_bad_conversation_is_explained(stage, route, body, cause):
    answer = stage.client.ask(route, body)
    assert answer.status == 400
    assert cause in error_of(route, answer)


@pytest.mark.parametrize("route", [*ROUTES, COUNT])
def test_a_body_that_is_no_json_object_is_refused(stage, route):
    for body in (b"", b"{", b"[]", b'{"a": NaN}', b'{"a": "\xff"}', b'{"a": "\\ud8"}'):
        answer = stage.client.ask(route, body)
        assert answer.status == 400
        assert "JSON" in error_of(route, answer)


def test_an_overflow_has_the_words_that_each_client_looks_for(stage):
    messages = [{"role": "user", "content": TOO_LONG}]
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match="maximum context length is 8192 tokens") as refusal:
            stage.client.openai().chat.completions.create(model="any", messages=messages, stream=stream)
        assert refusal.value.code == "context_length_exceeded"
        with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 90\d\d tokens > 8191 maximum"):
            stage.client.anthropic().messages.create(model="any", messages=messages, max_tokens=1, stream=stream)
    whole = stage.client.ask(RESPONSES, body_for(RESPONSES, TOO_LONG))
    assert (whole.status, whole.json["error"]["code"]) == (400, "context_length_exceeded")
    events = stage.client.ask(RESPONSES, body_for(RESPONSES, TOO_LONG, stream=True)).events
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.failed")
    assert events[-1]["response"]["error"]["code"] == "context_length_exceeded"


def test_a_budget_that_does_not_fit_is_shortened(stage):
    stage.say(" word" * 10)
    reply = stage.client.ask(COMPLETIONS, body_for(COMPLETIONS, [100] * 8189, max_tokens=32_000)).json
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (3, "length")


@pytest.mark.parametrize("route", [CHAT, COUNT])
def test_a_large_body_is_refused_by_its_header_or_as_it_comes(stage, route):
    announced = stage.client.ask(route, b"", {"content-length": str(MAX_BODY_BYTES + 1)})
    chunked = stage.client.ask(route, iter([b" " * (1 << 20)] * 17))
    closing = stage.client.ask(route, b" " * (2 * MAX_BODY_BYTES), {"connection": "close"})  # as urllib sends
    for answer in (announced, chunked, closing):
        assert answer.status == 413
        assert "16 MiB" in error_of(route, answer)


def test_a_body_that_stops_coming_loses_its_place(stage, monkeypatch):
    monkeypatch.setattr(exchange, "MAX_UPLOAD_S", 0.05)
    answer = stage.client.ask(MESSAGES, b"{", {"content-length": "2"})
    assert answer.status == 408
    assert "did not arrive" in error_of(MESSAGES, answer)


def test_nesting_is_served_up_to_its_limit_and_refused_beyond(stage):
    def ask(levels):
        schema = '{"a":' * (levels - 4) + "1" + "}" * (levels - 4)
        body = json.dumps(body_for(CHAT, tools=[{"function": {"name": "f", "parameters": "@"}}]))
        return stage.client.ask(CHAT, body.replace('"@"', schema).encode())

    assert text_of(CHAT, ask(MAX_NESTING)) == "Fine."
    for levels in (MAX_NESTING + 1, 100_000):
        assert f"limit of {MAX_NESTING} levels" in error_of(CHAT, ask(levels))


@pytest.mark.parametrize(("route", "field"), [(CHAT, "tools"), (RESPONSES, "input"), (MESSAGES, "messages")])
def test_too_many_values_are_refused_before_each_gets_an_error_of_its_own(stage, route, field):
    nested = [{"content": [1] * 1000}] * (MAX_BODY_VALUES // 1000)
    refusal = error_of(route, stage.client.ask(route, body_for(route, **{field: nested})))
    assert refusal == f"{field}: takes the body past its limit of {MAX_BODY_VALUES} JSON values"


def test_token_ids_count_against_the_context_and_not_as_values(stage):
    answer = stage.client.ask(COMPLETIONS, body_for(COMPLETIONS, [1] * (MAX_BODY_VALUES + 1)))
    assert answer.json["error"]["code"] == "context_length_exceeded"


def test_a_full_queue_refuses_at_once_and_serves_again_later(stage):
    # Bodies that never finish hold their places, and cost the model nothing.
    held = [stage.client.send(CHAT, b"{", {"content-length": "2"}) for _ in range(MAX_QUEUE)]
    wait_until(lambda: stage.client.ask(CHAT, b"{").status == 429)
    for route in (CHAT, MESSAGES):
        answer = stage.client.ask(route, body_for(route))
        assert (answer.status, answer.headers["retry-after"]) == (429, "1")
        assert "queue is full" in error_of(route, answer)
    assert stage.client.ask("/health").status == 200
    held[0].send(b"}")
    assert Answer.read(held[0]).status == 400
    for connection in held:
        connection.close()
    assert text_of(CHAT, stage.client.ask(CHAT, body_for(CHAT))) == "Fine."


def test_an_unknown_route_or_method_is_refused_in_the_apis_shape(stage):
    assert "/v1/embeddings" in error_of(CHAT, stage.client.ask("/v1/embeddings", {}))
    assert "/v1/files" in error_of(MESSAGES, stage.client.ask("/v1/files", headers={"anthropic-version": "2023-06-01"}))
    answer = stage.client.ask(MESSAGES)
    assert (answer.status, answer.headers["allow"]) == (405, "POST")
    assert "GET" in error_of(MESSAGES, answer)
    assert stage.client.ask("/../page.py").status == 404


def test_with_a_key_only_health_and_the_page_are_open(stage):
    paths = [route.path for route in create_app(stage.pipeline, ServerOptions()).routes]
    with running(stage.pipeline, api_key="sesame") as client:
        open_paths = {path for path in paths if client.ask(path).status != 401}
        assert {"/", "/health", "/app.js"} <= open_paths
        assert not {path for path in open_paths if path.startswith(("/v1", "/metrics"))}
        for headers in ({"authorization": "Bearer sesam"}, {"authorization": "sesame"}, {"x-api-key": "sésame"}):
            for route in ROUTES:
                assert "key" in error_of(route, client.ask(route, body_for(route), headers))
        with pytest.raises(openai.AuthenticationError):
            client.openai("wrong").models.list()
        with pytest.raises(anthropic.AuthenticationError):
            client.anthropic("wrong").models.list()
        assert client.openai("sesame").models.list().data
        assert client.anthropic("sesame").models.list().data
        assert client.ask("/metrics", headers={"x-api-key": "other", "authorization": "bearer sesame"}).status == 200


def test_an_empty_key_is_refused_rather_than_taken_for_none():
    with pytest.raises(MonolaneError, match="key is empty"):
        ServerOptions(api_key="")


def test_the_page_may_load_only_from_its_own_server(stage):
    page, script = stage.client.ask("/"), stage.client.ask("/app.js")
    assert (page.headers.get_content_type(), script.headers.get_content_type()) == ("text/html", "text/javascript")
    assert page.headers["content-security-policy"].startswith("default-src 'self';")
    assert "unsafe" not in page.headers["content-security-policy"]


SCHEMA = {"type": "object", "properties": {"a": {"anyOf": [{"type": "string"}]}}, "required": ["a"]}
SHARED = {"stream": False, "temperature": 1, "top_k": 3, "top_p": 0.9, "seed": 1, "stop": ["x"], "stop_token_ids": [5]}
SHARED |= {"logit_bias": {"7": 1}, "presence_penalty": 1, "chat_template_kwargs": {"enable_thinking": True}}
SHARED |= {"cache_salt": "s", "min_tokens": 0, "n_predict": 1, "options": {"num_predict": 1}, "think": "low"}
SHARED |= {"reasoning": {"context": "auto", "max_tokens": 5}, "structured_outputs": {"regex": None}, "format": "text"}
TEXT = [{"type": "text", "text": "hi"}]
DOCUMENT = {"type": "document", "title": "t", "source": {"type": "content", "content": TEXT}}
FULL_BODIES = {
    CHAT: {
        "messages": [
            {"role": "user", "content": TEXT, "name": "u"},
            {"role": "assistant", "reasoning": "r", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": "c", "content": "ok"},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": TEXT}], "refusal": "no"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "description": "d", "parameters": SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "logprobs": True,
        "top_logprobs": 2,
        "n": 2,
        "return_token_ids": True,
        "stream_options": {"include_usage": True},
        "max_tokens": 1,
    },
    COMPLETIONS: {
        "prompt": [[1, 2], "a"],
        "suffix": "",
        "echo": True,
        "logprobs": 1,
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "max_tokens": 1,
    },
    RESPONSES: {
        "instructions": "i",
        "input": [
            {"type": "message", "role": "user", "content": TEXT},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "r"}]},
            {"type": "function_call", "call_id": "c", "namespace": "n", "name": "f", "arguments": "{}"},
            {"type": "custom_tool_call_output", "call_id": "c", "output": TEXT},
            {"type": "tool_search_call", "call_id": "s", "arguments": {"a": "b"}},
            {"type": "tool_search_output", "call_id": "s", "tools": [{"type": "tool_search", "execution": "client"}]},
        ],
        "tools": [
            {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}]},
            {"type": "custom", "name": "p", "format": {"syntax": "lark", "definition": "start: /./"}},
        ],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "namespace", "name": "n"}]},
        "metadata": {"k": "v"},
        "top_logprobs": 1,
        "max_output_tokens": 1,
    },
    MESSAGES: {
        "system": TEXT,
        "messages": [
            {"role": "user", "content": "hi"},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {"a": "b"}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [DOCUMENT]}]},
            {"role": "system", "content": TEXT, "clear_at": "next_user_message", "output_config": {"effort": "low"}},
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
        "thinking": {"type": "adaptive"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "max_tokens": 1,
    },
}
JUNK = [None, True, 0, -1, 1.5, 2**63, 10**400, 1e308, "<infinity>", "", "x", "\0", "<|im_end|>", '{"a": "\\ud800"}']
JUNK += [[], [[]], [None], ["x"], [-1], [{}], {}, {"type": "x"}, {"type": []}, {"$ref": "#"}, {"": {}}]


def places(value):
    for key, child in enumerate(value) if isinstance(value, list) else value.items():
        yield value, key
        if isinstance(child, list | dict):
            yield from places(child)


def mutated(body, rng):
    body = json.loads(json.dumps(body))
    for _ in range(rng.choice([1, 1, 2])):
        parent, key = rng.choice(list(places(body)))
        if rng.random() < 0.15:
            del parent[key]
        else:
            parent[key] = copy.deepcopy(rng.choice(JUNK))
    data = json.dumps(body).replace('"<infinity>"', "1e999").encode()
    return data[: rng.randrange(len(data))] if rng.random() < 0.03 else data


@every_route
def test_no_malformed_body_gets_a_500(stage, route):
    stage.say([2])  # the end of a turn, for a body that has lost its token limit
    rng, body = random.Random(route), FULL_BODIES[route] | SHARED
    assert stage.client.ask(route, body).status == 200
    statuses = set()
    for _ in range(200):
        data = mutated(body, rng)
        answer = stage.client.ask(route, data)
        statuses.add(answer.status)
        assert answer.status in (200, 400), (answer.text, data)
        assert error_of(route, answer) if answer.status == 400 else '"server_error"' not in answer.text
    assert statuses == {200, 400}
