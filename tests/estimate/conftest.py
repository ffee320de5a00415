import json

import pytest

# Of the published configs, only what bears on sizes.
_V4_FLASH = {
    "model_type": "deepseek_v4",
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "num_hash_layers": 3,
    "hc_mult": 4,
    "num_attention_heads": 64,
    "head_dim": 512,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 2048,
    "expert_dtype": "fp4",
    "vocab_size": 129_280,
    "max_position_embeddings": 1 << 20,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


@pytest.fixture(scope="session")
def located(tmp_path_factory):
    """From a model's name to what `estimate` takes for it."""
    folder = tmp_path_factory.mktemp("configs")
    files = {"DeepSeek-V4-Flash": _V4_FLASH}
    for name, config in files.items():
        (folder / f"{name}.json").write_text(json.dumps(config))
    return lambda name: str(folder / f"{name}.json") if name in files else name
