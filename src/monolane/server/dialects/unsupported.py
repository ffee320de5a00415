"""The options that would change an answer and that we lack. Each is refused by name, unless it asks for nothing.

A field that is in no table here and that its route does not read passes. Most of those are hints on caching, billing
or routing, or settings of a sampler that is off.
"""

from collections.abc import Collection, Mapping

from monolane.server.dialects.protocol import Json
from monolane.server.failures import FieldError

Neutral = Mapping[str, tuple[object, ...]]
"""For each option, the values that ask for nothing. A dot in a name leads into an object."""

_OFF: tuple[object, ...] = (False, "", [], {})  # 0 too, which equals False

_OPENAI: Neutral = {
    "audio": (),
    "function_call": ("none", "auto"),  # "auto" asks for nothing without `functions`
    "functions": _OFF,
    "modalities": (["text"], []),
    "moderation": _OFF,
    "multi_agent.enabled": _OFF,
    "prompt_cache_options.prewarm": _OFF,
    "reasoning.experimental.persistent": (),
    "reasoning.mode": ("standard",),
    "web_search_options": (),  # even an empty object demands a search
}
_ANTHROPIC: Neutral = {
    "compaction": (),
    "container": _OFF,
    "mcp_servers": _OFF,
    "resumption.type": ("disabled",),
}
_VLLM: Neutral = {
    "add_special_tokens": _OFF,
    "allowed_token_ids": (),
    "bad_words": _OFF,
    "best_of": (1,),
    "chat_template": _OFF,
    "documents": _OFF,
    "ec_transfer_params": _OFF,
    "enable_response_messages": _OFF,
    "guided_whitespace_pattern": (),
    "include_stop_str_in_output": _OFF,
    "kv_transfer_params": _OFF,
    "length_penalty": (1,),
    "logits_processors": _OFF,
    "logprob_token_ids": _OFF,
    "no_repeat_ngram_size": _OFF,
    "previous_input_messages": _OFF,
    "prompt_embeds": _OFF,
    "prompt_logprobs": (),
    "repetition_detection.max_pattern_size": _OFF,
    "return_prompt_text": _OFF,
    "return_weight_versions": _OFF,
    "structural_tag": _OFF,
    "structured_outputs.disable_additional_properties": _OFF,
    "structured_outputs.disable_any_whitespace": _OFF,
    "structured_outputs.structural_tag": _OFF,
    "structured_outputs.whitespace_pattern": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": _OFF,
    "vllm_xargs": _OFF,
}
_SGLANG: Neutral = {
    "bootstrap_host": _OFF,
    "custom_logit_processor": _OFF,
    "custom_params": _OFF,
    "input_ids": _OFF,
    "lora_path": _OFF,
    "no_stop_trim": _OFF,
    "return_cached_tokens_details": _OFF,
    "return_flat_raw_output_top_logprobs": _OFF,
    "return_hidden_states": _OFF,
    "return_input_ids_in_sglext": _OFF,
    "return_meta_info": _OFF,
    "return_output_ids_in_sglext": _OFF,
    "return_prompt_token_ids": _OFF,
    "return_routed_experts": _OFF,
    "return_sampling_mask": _OFF,
    "return_spec_tokens_details": _OFF,
    "separate_reasoning": (True,),
    "session_params": _OFF,
    "stop_regex": _OFF,
    "watermark": (*_OFF, {"enabled": False}),
}
_LLAMA_CPP: Neutral = {
    "adaptive_target": (-1,),
    "dry_multiplier": _OFF,
    "dynatemp_range": _OFF,
    "grammar_lazy": _OFF,
    "input_extra": _OFF,
    "input_prefix": _OFF,
    "input_suffix": _OFF,
    "lora": _OFF,
    "min_keep": (0, 1),
    "mirostat": _OFF,
    "n_cmpl": (1,),
    "n_indent": _OFF,
    "n_probs": _OFF,
    "parse_tool_calls": (True,),
    "post_sampling_probs": _OFF,
    "preserved_tokens": _OFF,
    "reasoning_budget_message": _OFF,
    "reasoning_format": ("auto", "deepseek", "parsed"),
    "repeat_penalty": (1,),
    "response_fields": _OFF,
    "return_tokens": _OFF,
    "samplers": (["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],),
    "t_max_predict_ms": (0, -1),
    "tfs_z": (1,),
    "top_a": _OFF,
    "top_n_sigma": (0, -1),
    "typical_p": (1,),
    "xtc_probability": _OFF,
}
_OLLAMA: Neutral = {"_debug_render_only": _OFF, "images": _OFF, "template": _OFF}
_LACKING: Neutral = {**_OPENAI, **_ANTHROPIC, **_VLLM, **_SGLANG, **_LLAMA_CPP, **_OLLAMA}

_STATEFUL: Neutral = dict.fromkeys(["background", "conversation", "previous_response_id", "thread"], _OFF)

_PLAIN_TEXT = (*_OFF, {"type": "text"})
_OF_OTHER_ROUTES: Neutral = {
    "add_generation_prompt": (True,),
    "continue_final_message": _OFF,
    "echo": _OFF,
    "instructions": _OFF,
    "logprobs": _OFF,
    "n": (1,),
    "output_config.format": _PLAIN_TEXT,
    "output_format": _PLAIN_TEXT,
    "response_format": _PLAIN_TEXT,
    "return_token_ids": _OFF,
    "return_tokens_as_token_ids": _OFF,
    "stop_sequences": _OFF,
    "suffix": _OFF,
    "system": _OFF,
    "text.format": _PLAIN_TEXT,
    "thinking_token_budget": (-1,),
    "tools": _OFF,
    "top_logprobs": _OFF,
}

NOT_IMPLEMENTED = "Monolane does not implement this option"
STORES_NOTHING = "this server stores nothing between requests, so send the whole history with each"
_PENALTIES: Neutral = {"repetition_penalty": (1,), "presence_penalty": _OFF, "frequency_penalty": _OFF}


def refuse_unsupported(fields: Json, known: Collection[str]) -> None:
    """`known` names the fields that this route reads, some of which other routes lack."""
    for name in _asked_for(fields, _LACKING):
        if name not in known:
            raise FieldError(name, NOT_IMPLEMENTED)
    for name in _asked_for(fields, _STATEFUL):
        raise FieldError(name, STORES_NOTHING)
    for name in _asked_for(fields, _OF_OTHER_ROUTES):
        if name.partition(".")[0] not in known:
            raise FieldError(name, "this route does not take this option, though another does")
    if isinstance(fields.get("context"), list) and fields["context"]:  # Ollama's token ids; gateways use the name too
        raise FieldError("context", STORES_NOTHING)
    # Our penalties look at the whole context. A window of 64 is llama.cpp's default, and so nobody's wish.
    if _asked_for(fields, {"repeat_last_n": (-1, 64)}) and _asked_for(fields, _PENALTIES):
        raise FieldError("repeat_last_n", NOT_IMPLEMENTED)


def _asked_for(fields: Json, table: Neutral) -> list[str]:
    names = []
    for name, neutral in table.items():
        value: object = fields
        for key in name.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None and value not in neutral:
            names.append(name)
    return names
