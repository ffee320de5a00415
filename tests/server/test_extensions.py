"""The fields that vLLM, SGLang, Ollama and llama.cpp add to the APIs. The model's tokens are scripted."""

import json

import pytest

from monolane.errors import RequestError
from monolane.server.dialects import chat, completions, messages, responses
from tests.support.serving import CHAT, COMPLETIONS, MESSAGES, RESPONSES, ROUTES, body_for, error_of, text_of

every_route = pytest.mark.parametrize("route", ROUTES)
chat_routes = pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])

DIALECTS = {CHAT: chat, COMPLETIONS: completions, RESPONSES: responses, MESSAGES: messages}
NO_THINKING = "<think>\n\n</think>\n\n"  # how Qwen3's template shows `enable_thinking=False`

# What each server's requests hold when a client spells out every default, less the fields of OpenAI's own API.
DEFAULTS = {
    "vLLM": """{
        "use_beam_search": false, "length_penalty": 1.0, "include_stop_str_in_output": false, "ignore_eos": false,
        "min_tokens": 0, "skip_special_tokens": true, "spaces_between_special_tokens": true, "bad_words": [],
        "truncate_prompt_tokens": null, "truncation_side": "left", "add_special_tokens": false, "echo": false,
        "add_generation_prompt": true, "continue_final_message": false, "include_reasoning": true, "priority": 0,
        "thinking_token_budget": -1, "request_id": "r", "session_id": "s", "return_token_ids": false, "n": 1,
        "return_tokens_as_token_ids": false, "structured_outputs": {}, "vllm_xargs": {}, "stream_interval": 1,
        "mm_processor_kwargs": {}, "routed_experts_prompt_start": 0, "repetition_detection": {"max_pattern_size": 0}
    }""",
    "SGLang": """{
        "return_hidden_states": false, "return_routed_experts": false, "return_cached_tokens_details": false,
        "return_prompt_token_ids": false, "return_meta_info": false, "return_flat_raw_top_logprobs_b64": true,
        "no_stop_trim": false, "separate_reasoning": true, "stream_reasoning": true, "regex": null, "ebnf": null,
        "lora_path": null, "rid": "r", "routed_dp_rank": 0, "custom_labels": {"team": "a"}, "use_audio_in_video": false
    }""",
    "llama.cpp": """{
        "n_predict": -1, "seed": -1, "dynatemp_range": 0, "dynatemp_exponent": 1, "top_n_sigma": -1, "typical_p": 1,
        "xtc_probability": 0, "xtc_threshold": 0.1, "repeat_last_n": 64, "repeat_penalty": 1, "dry_multiplier": 0,
        "dry_base": 1.75, "dry_allowed_length": 2, "dry_penalty_last_n": -1, "dry_sequence_breakers": [":"],
        "mirostat": 0, "mirostat_tau": 5, "mirostat_eta": 0.1, "adaptive_target": -1, "adaptive_decay": 0.9,
        "grammar": "", "grammar_lazy": false, "n_keep": 0, "n_probs": 0, "min_keep": 0, "n_indent": 0, "n_cmpl": 1,
        "t_max_predict_ms": -1, "id_slot": -1, "cache_prompt": true, "timings_per_token": true, "lora": [],
        "return_tokens": false, "return_progress": true, "post_sampling_probs": false, "reasoning_format": "auto",
        "samplers": ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
    }""",
    "Ollama": """{"keep_alive": "5m", "format": "", "options": {"num_ctx": 8192, "num_gpu": 99, "num_predict": -1}}""",
}
LACKING = {
    "allowed_token_ids": [5],
    "bad_words": ["no"],
    "documents": [{"text": "a"}],
    "include_stop_str_in_output": True,
    "kv_transfer_params": {"do_remote_decode": True},
    "logprob_token_ids": [5],
    "prompt_embeds": "AAAA",
    "prompt_logprobs": 0,
    "repetition_detection": {"max_pattern_size": 4},
    "return_prompt_text": True,
    "truncate_prompt_tokens": 5,
    "vllm_xargs": {"a": 1},
    "custom_logit_processor": "{}",
    "input_ids": [5],
    "lora_path": "adapter",
    "no_stop_trim": True,
    "return_hidden_states": "last",
    "separate_reasoning": False,
    "session_params": {"id": "s"},
    "stop_regex": "a+",
    "lora": [{"id": 0, "scale": 1}],
    "n_probs": 3,
    "reasoning_format": "none",
    "repeat_penalty": 1.1,
    "samplers": ["temperature"],
    "t_max_predict_ms": 500,
    "template": "{{ .Prompt }}",
    "images": ["AAAA"],
    "context": [5],
}


def turn_of(stage, route, body):
    (turn,) = DIALECTS[route].translate(json.dumps(body).encode(), "model", stage.pipeline).turns
    return turn


@every_route
def test_the_defaults_of_other_servers_change_nothing(stage, route):
    for defaults in DEFAULTS.values():
        assert turn_of(stage, route, body_for(route, **json.loads(defaults))) == turn_of(stage, route, body_for(route))


@every_route
def test_an_option_that_we_lack_is_refused_by_name(stage, route):
    for name, value in LACKING.items():
        answer = stage.client.ask(route, body_for(route, **{name: value}))
        assert (answer.status, error_of(route, answer).startswith(name)) == (400, True), name


@pytest.mark.parametrize(
    ("route", "fields", "name"),
    [
        (CHAT, {"options": {"mirostat": 2}}, "mirostat"),
        (CHAT, {"repeat_last_n": 8, "presence_penalty": 1}, "repeat_last_n"),
        (RESPONSES, {"add_special_tokens": True}, "add_special_tokens"),
        (CHAT, {"system": "Be brief."}, "system"),
        (CHAT, {"stop_sequences": ["a"]}, "stop_sequences"),
        (COMPLETIONS, {"tools": [{"function": {"name": "f"}}]}, "tools"),
        (RESPONSES, {"response_format": {"type": "json_object"}}, "response_format"),
        (RESPONSES, {"n": 2}, "n"),
        (MESSAGES, {"return_token_ids": True}, "return_token_ids"),
        (MESSAGES, {"logprobs": True}, "logprobs"),
    ],
)
def test_an_option_is_refused_where_it_would_have_no_effect(stage, route, fields, name):
    with pytest.raises(RequestError, match=f"^{name}: "):
        turn_of(stage, route, body_for(route, **fields))


def test_a_prompt_cannot_go_without_its_bos_unless_it_is_token_ids(stage, monkeypatch):
    monkeypatch.setattr(stage.pipeline.tokenizer, "_opening_ids", [1])
    refusal = stage.client.ask(COMPLETIONS, body_for(COMPLETIONS, add_special_tokens=False))
    assert error_of(COMPLETIONS, refusal).startswith("add_special_tokens")
    assert stage.client.ask(COMPLETIONS, body_for(COMPLETIONS, [5], add_special_tokens=False)).status == 200


def test_a_chat_cannot_get_a_second_bos(stage, monkeypatch):
    monkeypatch.setattr(stage.pipeline.tokenizer, "_opening_ids", [1])
    with pytest.raises(RequestError, match=r"^add_special_tokens"):
        turn_of(stage, CHAT, body_for(CHAT, add_special_tokens=True))


@pytest.mark.parametrize(
    "fields", [{"add_special_tokens": True}, {"reasoning_format": "parsed"}, {"options": {"num_predict": -2}}]
)
def test_a_wish_for_what_happens_anyway_passes(stage, fields):
    plain = body_for(CHAT, max_tokens=None)
    assert turn_of(stage, CHAT, plain | fields) == turn_of(stage, CHAT, plain)


@every_route
def test_requests_share_a_cache_only_with_the_same_salt(stage, route):
    def cached(**salt):
        reply = stage.client.ask(route, body_for(route, f"Salted {route} " + "word " * 200, max_tokens=1, **salt))
        return reply.json["monolane"]["cached_tokens"]

    assert [cached(cache_salt="a"), cached(cache_salt="b"), cached()] == [0, 0, 0]
    assert min(cached(cache_salt="a"), cached(cache_salt="b"), cached(), cached(extra_key="a")) > 100
    assert cached(extra_key="c") == 0


@every_route
def test_a_limit_of_minus_one_is_none_and_an_empty_stop_string_is_no_stop(stage, route):
    stage.say(" word" * 20)  # which is past the default limit of completions
    body = body_for(route, max_tokens=-1, stop=[""], **({"stop_sequences": [""]} if route == MESSAGES else {}))
    assert text_of(route, stage.client.ask(route, body)).split() == ["word"] * 20


@every_route
def test_a_top_p_of_zero_is_greedy(stage, route):
    stage.say(None)
    greedy, nucleus, free = (
        text_of(route, stage.client.ask(route, body_for(route, max_tokens=3, seed=1, **options)))
        for options in ({"temperature": 0}, {"temperature": 5, "top_p": 0}, {"temperature": 5})
    )
    assert greedy == nucleus != free


@every_route
def test_a_token_limit_holds_under_any_servers_name(stage, route):
    unlimited = body_for(route, max_tokens=None)
    names = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")
    for limit in [*({name: 3} for name in names), {"options": {"num_predict": 3}}, {"max_tokens": 9, "n_predict": 3}]:
        assert turn_of(stage, route, unlimited | limit).params.max_tokens == 3


def test_ollamas_options_count_unless_the_body_has_its_own(stage):
    params = turn_of(stage, CHAT, body_for(CHAT, top_k=3, seed=None, options={"top_k": 9, "seed": 4})).params
    assert (params.top_k, params.seed) == (3, 4)


@chat_routes
def test_every_spelling_of_the_thinking_switch_reaches_the_template(stage, route):
    for on in (False, True):
        kind = "enabled" if on else "disabled"
        for switch in (
            {"enable_thinking": on},
            {"think": on},
            {"thinking": {"type": kind}},
            {"reasoning": {"enabled": on}},
        ):
            stage.client.ask(route, body_for(route, max_tokens=1, **switch))
            assert stage.prompts[-1].endswith(NO_THINKING) != on, switch


@chat_routes
def test_efforts_are_handed_on_as_the_client_wrote_them(stage, route):
    for effort in ("none", "minimal", "low", "medium", "high", "xhigh", "max"):
        nested = ({name: {"effort": effort}} for name in ("reasoning", "output_config"))
        for fields in ({"reasoning_effort": effort}, {"think": effort}, *nested):
            variables = turn_of(stage, route, body_for(route, **fields)).input.template_kwargs
            assert variables["reasoning_effort"] == effort
            assert effort != "none" or variables["enable_thinking"] is False


@pytest.mark.parametrize(
    ("route", "fields", "preserved"),
    [
        (CHAT, {}, None),
        (CHAT, {"preserve_thinking": True}, True),
        (RESPONSES, {"reasoning": {"context": "all_turns"}}, True),
        (RESPONSES, {"reasoning": {"context": "current_turn"}}, False),
        (MESSAGES, {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}, True),
        (MESSAGES, {"context_management": {"edits": [{"type": "clear_thinking_20251015"}]}}, None),
    ],
)
def test_the_wish_to_keep_earlier_reasoning_reaches_the_template(stage, route, fields, preserved):
    assert turn_of(stage, route, body_for(route, **fields)).input.template_kwargs.get("preserve_thinking") is preserved


@chat_routes
@both_ways
def test_reasoning_can_be_left_out_of_the_reply(stage, route, stream):
    stage.say("<think>\nsecret\n</think>\n\nFine.")
    body = body_for(route, max_tokens=50, enable_thinking=True, stream=stream)
    assert "secret" in stage.client.ask(route, body).text
    for fields in ({"include_reasoning": False}, {"reasoning": {"exclude": True}}):
        answer = stage.client.ask(route, body | fields)
        assert (text_of(route, answer), "secret" in answer.text) == ("Fine.", False)


@chat_routes
def test_a_thinking_budget_closes_the_reasoning(stage, route):
    tokenizer = stage.pipeline.tokenizer
    stage.say(tokenizer.encode_shielded("<think>"))  # and then the bias makes it say one word for ever
    (word,) = tokenizer.encode_shielded(" word")
    body = body_for(route, max_tokens=20, enable_thinking=True, logit_bias={word: 100})
    assert text_of(route, stage.client.ask(route, body)) == ""
    for name in ("thinking_token_budget", "thinking_budget_tokens"):
        assert 10 < text_of(route, stage.client.ask(route, body | {name: 4})).count("word") < 16
