"""Small random checkpoints, written and run by transformers: the oracle that shares no arithmetic with us."""

import copy
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.utils import logging

from monolane.checkpoint.random import RandomTensors

logging.disable_progress_bar()

# Shallow, because deep random networks amplify rounding. No EOS, so that a random answer runs to its length.
DEFAULTS = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": None,
    "eos_token_id": None,
}
_HYBRID = {
    "num_hidden_layers": 3,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "full_attention_interval": 2,  # DeltaNet, attention, DeltaNet
}
_SHARED = {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 48,
}
_LATENT = {
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 1,
    "topk_group": 1,
}
_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "patch_size": 2,
    "num_position_embeddings": 4,
}
# The indexer has a choice from position 27 on. Token 7 ends an n-gram, and an answer.
_INDEXED = {"hc_lowrank": 16, "output_gate_type": "sigmoid", "partial_rotary_factor": 0.5, "indexer_kv_heads": 1}
_INDEXED |= {"indexer_n_heads": 4, "indexer_head_dim": 32, "indexer_budget": 24, "indexer_compress_ratio": 4}
_NGRAM = {
    "ple_layer_ids": [3],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 100,
    "split_ngram_parts": 4,
    "eos_token_id": 7,
}
FAMILY_DEFAULTS = {
    "qwen4": _HYBRID | _INDEXED,
    "qwen4_exp": _HYBRID | _INDEXED | _SHARED | _NGRAM,
    "qwen4_moe": _HYBRID | _INDEXED | _SHARED | _NGRAM,
    "qwen3_next": _HYBRID | _SHARED,
    "qwen3_5": _HYBRID,
    "qwen3_5_moe": _HYBRID | _SHARED,
    "deepseek_v3": _LATENT,
    "glm4_moe_lite": _LATENT,
    "mistral": {"sliding_window": None},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 48, "norm_topk_prob": True},
    "gpt_oss": {
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "sliding_window": 20,
        "max_position_embeddings": 131072,
    },
}


def write_checkpoint(
    folder, family="llama", *, dtype=torch.bfloat16, shards=1, seed=0, fused=False, **config_overrides
) -> Path:
    """Saves a model with peaked attention and no tokenizer, in one file or in about `shards` of them.

    Experts are saved as they were published, or with `fused` as transformers holds them. Qwen3.5 and Qwen4 get a
    tiny vision tower, and the overrides go to the text config, except for `tie_word_embeddings`.
    """
    settings = DEFAULTS | FAMILY_DEFAULTS.get(family, {}) | copy.deepcopy(config_overrides)
    if "kv_lora_rank" in settings:
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    else:
        settings.setdefault("head_dim", settings["hidden_size"] // settings["num_attention_heads"])
    if family.startswith(("qwen3_5", "qwen4")):
        vision = _VISION | {"out_hidden_size": settings["hidden_size"]}
        tied = settings.pop("tie_word_embeddings", False)
        settings = {"text_config": settings, "vision_config": vision, "tie_word_embeddings": tied}
    config = AutoConfig.for_model(family, **settings)
    model = _auto_class(config).from_config(config, dtype=dtype)
    source = RandomTensors(dtype, seed, less_one=family.startswith(("qwen3_next", "qwen3_5", "qwen4")))
    biases = [each for each in model.named_buffers() if each[0].endswith("e_score_correction_bias")]
    for name, parameter in (*model.named_parameters(), *biases):
        values = parameter.data.mT if parameter.ndim == 3 and family == "gpt_oss" else parameter.data
        shape = values.shape
        if ".experts." in name:  # drawn as one tall tensor
            kind = "down_proj" if "down" in name else "up_proj"
            name = f"{name.rpartition('.')[0]}.*.{kind}.{'bias' if values.ndim == 2 else 'weight'}"
            shape = (shape[0] * shape[1], *shape[2:])
        values.copy_(torch.cat(list(source.slabs(name, tuple(shape), torch.device("cpu")))).view(values.shape))
    size_bytes = sum(parameter.nbytes for parameter in model.parameters())
    shard_size = size_bytes // shards + 1 if shards > 1 else "50GB"
    model.save_pretrained(folder, max_shard_size=shard_size, save_original_format=not fused)
    return Path(folder)


def _auto_class(config):
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def reference_logits(folder, token_ids, dtype, device="cpu") -> torch.Tensor:
    """FP32 [positions, vocab] on `device`, computed in `dtype`. Row i predicts the token after `token_ids[i]`."""
    auto = _auto_class(AutoConfig.from_pretrained(folder))
    model = auto.from_pretrained(folder, dtype=dtype, experts_implementation="eager").to(device)
    with torch.no_grad():
        return model(torch.tensor([list(token_ids)], device=device), use_cache=False).logits[0].float()
