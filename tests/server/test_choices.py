"""Several choices, token ids and other extensions of vLLM's, in chat and completions. The weights are random."""

import json
import re

import pytest

from tests.support.serving import CHAT, COMPLETIONS, ROUTES, body_for, error_of, text_of

every_route = pytest.mark.parametrize("route", ROUTES)
both_routes = pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])

NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def gathered(answer):
    """For each index, the text, the token ids and the finish reasons; and the usage. From a reply or from a stream."""
    assert answer.status == 200, answer.text
    replies = answer.events or [answer.json]
    choices = {}
    for choice in (choice for reply in replies for choice in reply["choices"]):
        text, ids, reasons = choices.get(choice["index"], ("", [], []))
        text += choice.get("text") or (choice.get("message") or choice.get("delta") or {}).get("content") or ""
        reasons += [choice["finish_reason"]] if choice["finish_reason"] else []
        choices[choice["index"]] = text, ids + choice.get("token_ids", []), reasons
    return choices, replies[-1].get("usage")


@both_routes
@both_ways
def test_each_of_n_choices_is_the_answer_to_its_own_seed_and_the_prompt_counts_once(stage, route, stream):
    stage.say(None)
    body = body_for(route, max_tokens=4, return_token_ids=True, ignore_eos=True, **NO_THINKING)
    alone = [gathered(stage.client.ask(route, body | {"seed": seed})) for seed in (5, 6, 7)]
    body |= {"n": 3, "seed": 5, "stream": stream, "stream_options": {"include_usage": True}}
    choices, usage = gathered(stage.client.ask(route, body))
    assert choices == {index: each[0] for index, (each, _) in enumerate(alone)}
    assert len({tuple(ids) for _, ids, _ in choices.values()}) == 3
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (alone[0][1]["prompt_tokens"], 12)


@both_ways
def test_the_choices_of_a_list_of_prompts_are_numbered_prompt_by_prompt(stage, stream):
    stage.say("!")
    body = body_for(COMPLETIONS, ["a", "b c"], n=2, echo=True, stream=stream, stream_options={"include_usage": True})
    choices, usage = gathered(stage.client.ask(COMPLETIONS, body))
    assert [choices[index][0] for index in range(4)] == ["a!", "a!", "b c!", "b c!"]
    assert usage["prompt_tokens"] == 3


def test_the_sdk_keeps_the_calls_and_logprobs_of_streamed_choices_apart(stage):
    stage.say(*(f'<tool_call>\n{{"name": "read", "arguments": {{"path": "{path}"}}}}\n</tool_call>' for path in "ab"))
    request = body_for(
        CHAT, max_tokens=50, n=2, logprobs=True, tools=[{"type": "function", "function": {"name": "read"}}]
    )
    with stage.client.openai().chat.completions.stream(**request) as stream:
        choices = stream.until_done().current_completion_snapshot.choices
    calls = [call for choice in choices for call in choice.message.tool_calls]
    assert sorted(json.loads(call.function.arguments)["path"] for call in calls) == ["a", "b"]
    assert calls[0].id != calls[1].id
    for choice, call in zip(choices, calls, strict=True):
        assert choice.finish_reason == "tool_calls"
        assert call.function.arguments in "".join(entry.token for entry in choice.logprobs.content)


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        (CHAT, {"n": 0}, "n must be"),
        (CHAT, {"n": 10**9}, "n must be"),
        (COMPLETIONS, {"n": 10**9}, "n must be"),
        (COMPLETIONS, {"prompt": ["a"] * 9, "n": 128}, "limit is 1024"),
        (COMPLETIONS, {"prompt": " " * 140_000, "n": 128, "echo": True}, "makes the reply repeat"),
        (COMPLETIONS, {"n": 2, "best_of": 3}, "best_of"),
    ],
)
def test_too_many_or_too_few_choices_are_refused(stage, route, fields, cause):
    answer = stage.client.ask(route, body_for(route) | fields)
    assert answer.status == 400
    assert cause in error_of(route, answer)


@both_routes
@both_ways
def test_token_ids_stand_where_vllm_puts_them_and_spell_the_prompt_and_the_answer(stage, route, stream):
    stage.say("<think>\nHm 😀\n</think>\n\nFine.")
    answer = stage.client.ask(route, body_for(route, max_tokens=50, return_token_ids=True, stream=stream))
    first, *later = answer.events or [answer.json]
    prompt_ids = (first if route == CHAT else first["choices"][0])["prompt_token_ids"]
    decode = stage.pipeline.tokenizer.backend.decode
    assert decode(prompt_ids, skip_special_tokens=False) == stage.prompts[0]
    assert decode(gathered(answer)[0][0][1], skip_special_tokens=False) == "<think>\nHm 😀\n</think>\n\nFine.<|im_end|>"
    assert "prompt_token_ids" not in json.dumps(later)
    assert "token_ids" not in stage.client.ask(route, body_for(route, stream=stream)).text


def test_logprobs_can_name_tokens_by_their_ids(stage):
    options = {"return_tokens_as_token_ids": True, "return_token_ids": True}
    (choice,) = stage.client.ask(CHAT, body_for(CHAT, logprobs=True, **options)).json["choices"]
    assert [entry["token"] for entry in choice["logprobs"]["content"]] == [f"token_id:{i}" for i in choice["token_ids"]]
    (choice,) = stage.client.ask(COMPLETIONS, body_for(COMPLETIONS, logprobs=0, **options)).json["choices"]
    assert choice["logprobs"]["tokens"] == [f"token_id:{i}" for i in choice["token_ids"]]


@every_route
def test_min_tokens_holds_off_the_end_of_the_answer(stage, route):
    stage.say(None)
    body = body_for(route, max_tokens=20, logit_bias=dict.fromkeys(stage.pipeline.eos_ids, 100))
    counts = [
        stage.client.ask(route, body | more).json["monolane"]["generated_tokens"] for more in ({}, {"min_tokens": 5})
    ]
    assert counts == [1, 6]


@every_route
def test_special_tokens_show_only_when_asked_for(stage, route):
    stage.say("a<|file_sep|>b")
    assert text_of(route, stage.client.ask(route, body_for(route))) == "ab"
    assert text_of(route, stage.client.ask(route, body_for(route, skip_special_tokens=False))) == "a<|file_sep|>b"


SCHEMA = {"type": "object", "properties": {"n": {"const": 7}}, "required": ["n"], "additionalProperties": False}
AS_SCHEMA = r'\{\s*"n"\s*:\s*7\s*\}'
GBNF = 'root ::= "id" [0-9] [0-9]'


@pytest.mark.parametrize(
    ("route", "fields", "pattern"),
    [
        *((route, {"structured_outputs": {"regex": r"id\d\d"}}, r"id\d\d") for route in ROUTES),
        (CHAT, {"structured_outputs": {"json": SCHEMA, "regex": None, "disable_fallback": False}}, AS_SCHEMA),
        (CHAT, {"structured_outputs": {"choice": ["a.c", "x|y"]}}, r"a\.c|x\|y"),
        (CHAT, {"structured_outputs": {"grammar": 'start: "id" /[0-9]{2}/'}}, r"id\d\d"),
        (CHAT, {"guided_json": SCHEMA, "response_format": {"type": "json_object"}}, AS_SCHEMA),
        (COMPLETIONS, {"guided_regex": r"id\d\d", "guided_decoding_backend": "xgrammar"}, r"id\d\d"),
        (COMPLETIONS, {"guided_choice": ["yes", "no"]}, "yes|no"),
        (COMPLETIONS, {"guided_grammar": GBNF}, r"id\d\d"),
        (CHAT, {"regex": r"id\d\d"}, r"id\d\d"),
        (CHAT, {"ebnf": GBNF}, r"id\d\d"),
        (COMPLETIONS, {"json_schema": json.dumps(SCHEMA)}, AS_SCHEMA),
        (COMPLETIONS, {"grammar": GBNF}, r"id\d\d"),
        (CHAT, {"response_format": {"type": "json_object", "schema": SCHEMA}}, AS_SCHEMA),
        (CHAT, {"format": SCHEMA}, AS_SCHEMA),
    ],
)
def test_each_servers_name_for_a_structure_is_enforced(stage, route, fields, pattern):
    stage.say(None)
    body = body_for(route, max_tokens=100, temperature=0, **NO_THINKING, **fields)
    assert re.fullmatch(pattern, text_of(route, stage.client.ask(route, body)))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"guided_regex": "a", "guided_choice": ["b"]}, "guided_choice: cannot go with guided_regex"),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "regex: cannot go with response_format"),
        ({"guided_choice": []}, "guided_choice: must be"),
        ({"guided_json": 5}, "guided_json: must be"),
        ({"guided_json": "{"}, "not valid JSON"),
        ({"guided_regex": "("}, "regex"),
        ({"response_format": {"type": "structural_tag"}}, "structural_tag"),
        ({"structured_outputs": {"json": SCHEMA, "whitespace_pattern": " "}}, "structured_outputs.whitespace_pattern"),
    ],
)
def test_a_structure_that_cannot_be_followed_is_refused(stage, fields, cause):
    answer = stage.client.ask(CHAT, body_for(CHAT, **fields))
    assert answer.status == 400
    assert cause in error_of(CHAT, answer)
