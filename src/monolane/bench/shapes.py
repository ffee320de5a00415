"""Well-known models' sizes, so that they can be measured and checked on random weights with nothing to download."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from monolane.checkpoint.draft_config import read_draft_config, with_taps
from monolane.checkpoint.folder import Checkpoint
from monolane.checkpoint.jsonfile import read_object
from monolane.checkpoint.location import locate_config
from monolane.checkpoint.methods import find_settings
from monolane.errors import MonolaneError
from monolane.laneformer import LaneformerConfig
from monolane.models import describe

_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "max_position_embeddings",
    "tie_word_embeddings",
)


def _shape(family: str, *sizes: int, theta: float, **scaling: Any) -> dict[str, Any]:
    return {
        "model_type": family,
        "architectures": [f"{family.removesuffix('_text').title().replace('_', '')}ForCausalLM"],
        "dtype": "bfloat16",
        "rms_norm_eps": 1e-6 if family.startswith("qwen") else 1e-5,
        "rope_parameters": {"rope_type": "default", "rope_theta": theta, **scaling},
        **dict(zip(_SIZES, sizes, strict=True)),
    }


_LLAMA3: dict[str, Any] = {
    "theta": 5e5,
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}

_YARN: dict[str, Any] = {
    "theta": 150_000.0,
    "rope_type": "yarn",
    "factor": 32.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_QWEN3_CODER = _shape("qwen3_moe", 2048, 6144, 48, 32, 4, 128, 151_936, 262_144, False, theta=1e7) | {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
_MTP = {"mtp_num_hidden_layers": 1}
_DELTANET = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}

# Pieced together from public material. The kind of head, the epsilon and RoPE's base are guesses.
_LANEFORMER = LaneformerConfig(  # its default sizes are this model's
    architectures=["LaneformerForCausalLM"],
    dtype="bfloat16",
    lm_head_type="vocab_parallel",
    sliding_window=2048,
    swa_layers=list(range(10)),
    rope_parameters={"rope_type": "default", "rope_theta": 1e4},
).to_dict()


def _hybrid(family: str, layers: int, vocab: int, experts: int, chosen: int, theta: float) -> dict[str, Any]:
    sizes = (2048, 5120, layers, 16, 2, 256, vocab, 262_144, False)
    widths = {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
    routing = {"num_experts": experts, "num_experts_per_tok": chosen}
    kinds = {"layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4)}
    return _shape(family, *sizes, theta=theta, partial_rotary_factor=0.25) | _DELTANET | kinds | widths | routing


# Qwen3.6-27B's sizes, whose layout and number of parameters Qwen3.8-27B has.
_QWEN_27B = {
    **_shape(
        "qwen3_5_text", 5120, 17_408, 64, 24, 4, 256, 248_320, 262_144, False, theta=1e7, partial_rotary_factor=0.25
    ),
    **_DELTANET,
    "linear_num_value_heads": 48,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 16,
    **_MTP,
}


# Qwen3.6-35B-A3B's sizes, with those that other engines' kernels for this model have built in. The table's rows follow
# from its published size. The layer that has it, the vocabulary and RoPE's base are Qwen3.8-Flash-Next's.
_QWEN4_35B = _hybrid("qwen4_moe_text", 40, 248_320, 256, 8, theta=1e7) | {
    "eos_token_id": 248_044,
    "output_gate_type": "sigmoid",
    "hc_lowrank": 256,
    **{"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128},
    **{"indexer_budget": 2048, "indexer_compress_ratio": 4},
    **{"ple_layer_ids": [2], "ple_embed_dim": 2048, "ngram_vocab_size_base": 10_000_000},
    **_MTP,
}
# Its FP8 release quantises the routed experts and the table, and nothing else.
_ROUTED_FP8 = _BLOCK_FP8["quantization_config"] | {
    "modules_to_not_convert": ["linear_attn", "self_attn", "shared_expert", "key_proj", "value_proj"]
}


def _gpt_oss(layers: int, experts: int) -> dict[str, Any]:
    return _shape("gpt_oss", 2880, 2880, layers, 64, 8, 64, 201_088, 131_072, False, **_YARN) | {
        "num_local_experts": experts,
        "num_experts_per_tok": 4,
        "sliding_window": 128,  # in every other layer, by the family's default
        "quantization_config": {"quant_method": "mxfp4"},
    }


def _latent(query_rank: int, plain_dim: int, value_dim: int) -> dict[str, Any]:
    ranks = {"q_lora_rank": query_rank, "kv_lora_rank": 512}
    return ranks | {"qk_nope_head_dim": plain_dim, "qk_rope_head_dim": 64, "v_head_dim": value_dim}


def _deepseek_experts(experts: int, chosen: int, width: int, scale: float) -> dict[str, Any]:
    routing = {"n_routed_experts": experts, "num_experts_per_tok": chosen, "routed_scaling_factor": scale}
    return routing | {"moe_intermediate_size": width, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}


_GLM = {
    **_shape("glm4_moe_lite", 2048, 10_240, 47, 20, 20, 64, 154_880, 202_752, False, theta=1e6),
    **_latent(768, 192, 256),
    **_deepseek_experts(64, 4, 1536, scale=1.8),
    "num_nextn_predict_layers": 1,
}
_KIMI_YARN: dict[str, Any] = {
    "theta": 5e4,
    "rope_type": "yarn",
    "factor": 64.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "original_max_position_embeddings": 4096,
}
# Its text part.
_KIMI = {
    **_shape("deepseek_v3", 7168, 18_432, 61, 64, 64, 64, 163_840, 262_144, False, **_KIMI_YARN),
    **_latent(1536, 128, 128),
    **_deepseek_experts(384, 8, 2048, scale=2.827),
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 0,
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"experts": {"targets": [r"re:.*\.experts\."], "weights": {"num_bits": 4, "group_size": 32}}},
    },
}
_V4_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 65_536}
_V4_PAIR = ["compressed_sparse_attention", "heavily_compressed_attention"]
_V4_FLASH = {
    **_shape("deepseek_v4", 4096, 2048, 43, 64, 1, 512, 129_280, 1 << 20, False, theta=1e4, **_V4_YARN),
    **_deepseek_experts(256, 6, 2048, scale=1.5),
    **_BLOCK_FP8,
    "expert_dtype": "fp4",
    "rms_norm_eps": 1e-6,
    "layer_types": ["sliding_attention"] * 2 + _V4_PAIR * 20 + _V4_PAIR[:1],
    "mlp_layer_types": ["hash_moe"] * 3 + ["moe"] * 40,
    "q_lora_rank": 1024,
    "qk_rope_head_dim": 64,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "compress_rope_theta": 160_000.0,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "hc_mult": 4,
    "swiglu_limit": 10.0,
    "num_nextn_predict_layers": 1,
}
# The later release has the same model, and DSpark in place of the MTP head.
_V4_DSPARK = {
    "dspark_block_size": 5,
    "dspark_noise_token_id": 128_799,
    "dspark_target_layer_ids": [40, 41, 42],
    "dspark_markov_rank": 256,
}

SHAPES = {
    "Llama-3.2-1B": _shape("llama", 2048, 8192, 16, 32, 8, 64, 128_256, 131_072, True, factor=32.0, **_LLAMA3),
    "Llama-3.1-8B": _shape("llama", 4096, 14_336, 32, 32, 8, 128, 128_256, 131_072, False, factor=8.0, **_LLAMA3),
    "Dense-2B": _shape("llama", 3072, 12_288, 15, 32, 16, 96, 32_000, 4096, False, theta=1e4),
    "Laneformer-2B": _LANEFORMER,
    "Qwen2.5-Coder-1.5B": _shape("qwen2", 1536, 8960, 28, 12, 2, 128, 151_936, 32_768, True, theta=1e6),
    "Qwen3-0.6B": _shape("qwen3", 1024, 3072, 28, 16, 8, 128, 151_936, 40_960, True, theta=1e6),
    "Qwen3-1.7B": _shape("qwen3", 2048, 6144, 28, 16, 8, 128, 151_936, 40_960, True, theta=1e6),
    "Qwen3-8B": _shape("qwen3", 4096, 12_288, 36, 32, 8, 128, 151_936, 40_960, False, theta=1e6),
    "Qwen3-Coder-30B-A3B": _QWEN3_CODER,
    "Qwen3-Coder-30B-A3B-FP8": _QWEN3_CODER | _BLOCK_FP8,
    "Qwen3-Coder-Next-FP8": _hybrid("qwen3_next", 48, 151_936, 512, 10, theta=5e6) | _BLOCK_FP8,
    "Qwen3.8-27B": _QWEN_27B,
    "Qwen3.6-35B-A3B": _hybrid("qwen3_5_moe_text", 40, 248_320, 256, 8, theta=1e7) | _MTP,
    "Qwen4-35B-A3B": _QWEN4_35B,
    "Qwen4-35B-A3B-FP8": _QWEN4_35B | {"quantization_config": _ROUTED_FP8},
    "gpt-oss-20b": _gpt_oss(24, 32),
    "gpt-oss-120b": _gpt_oss(36, 128),
    "GLM-4.7-Flash": _GLM,
    "Kimi-K2.6": _KIMI,
    "DeepSeek-V4-Flash": _V4_FLASH,
    "DeepSeek-V4-Flash-0731": _V4_FLASH | _V4_DSPARK,
}

# These sizes come from other engines' loaders, and give the published number of parameters.
DRAFTER_SHAPES = {
    "Qwen3.8-27B-DFlash2": {
        **_shape("qwen3", 5120, 17_408, 5, 32, 8, 128, 248_320, 262_144, False, theta=1e7),
        "architectures": ["DFlash2DraftModel"],
        "layer_types": ["sliding_attention"] * 5,
        "sliding_window": 2048,
        "num_target_layers": 64,
        "dflash_config": {
            "block_size": 8,
            "mask_token_id": 248_070,
            "target_layer_ids": [5, 19, 33, 47, 61],
            "conv_kernel_size": 2,
            "conv_group_size": 16,
            "selector_rank": 256,
            "selector_top_k": 16,
        },
    },
}


@contextmanager
def shape_folder(model: str, positions: int, max_layers: int | None = None) -> Iterator[Path]:
    """A folder with a config in the shape of `model`: a name in `SHAPES`, or whatever `Checkpoint` opens.

    Random weights were trained on no context length, so theirs grows to `positions` where it is shorter.
    """
    named = model in SHAPES and not Path(model).exists()
    config = dict(SHAPES[model]) if named else _config_of(model)
    config["max_position_embeddings"] = max(config["max_position_embeddings"], positions)
    if max_layers is not None and config["num_hidden_layers"] > max_layers:
        if "num_lanes" in config:
            config |= _cut_lanes(config, max_layers)
        config["num_hidden_layers"] = max_layers
        for key in ("layer_types", "mlp_layer_types"):
            if kinds := config.get(key):
                config[key] = _cut(kinds, max_layers)
        if "first_k_dense_replace" in config:
            config["first_k_dense_replace"] = min(config["first_k_dense_replace"], max_layers // 2)
        if isinstance(tapped := config.get("dspark_target_layer_ids"), list):
            config["dspark_target_layer_ids"] = list(range(max_layers))[-len(tapped) :]
        if config.get("ple_layer_ids"):  # one stays, in the second of the layers that may have it
            linear = [number for number, kind in enumerate(config["layer_types"], 1) if kind == "linear_attention"]
            config["ple_layer_ids"] = linear[:2][-1:]
    with _folder_of(config) as folder:
        yield folder


@contextmanager
def drafter_folder(drafter: str, cut_to: int | None = None) -> Iterator[Path]:
    """As `shape_folder`, for a drafter. If its target was cut to so many layers, it taps those that are left."""
    if drafter in DRAFTER_SHAPES and not Path(drafter).exists():
        config, path = dict(DRAFTER_SHAPES[drafter]), Path(drafter)
    elif "/" not in drafter and not Path(drafter).exists():
        raise MonolaneError(f"{drafter} is neither a file, a folder nor a drafter's shape: {', '.join(DRAFTER_SHAPES)}")
    else:
        config = read_object(path := locate_config(drafter))
    described = read_draft_config(drafter, config, path)  # so that a fault is reported in the user's file
    if cut_to is not None and (described.target_layers or max(described.taps) + 1) > cut_to:
        config = with_taps(config, range(cut_to)[-len(described.taps) :], cut_to)
    with _folder_of(config) as folder:
        yield folder


@contextmanager
def _folder_of(config: dict[str, Any]) -> Iterator[Path]:
    with TemporaryDirectory(prefix="monolane-") as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        yield Path(folder)


def _cut(kinds: list[Any], layers: int) -> list[Any]:
    """Both ends, since families put their other kind of layer last. A kind that is still lost comes last."""
    kept = kinds[: layers // 2] + kinds[layers // 2 - layers :]
    return [*kept[:-1], next((kind for kind in kinds if kind not in kept), kept[-1])]


def _cut_lanes(config: dict[str, Any], layers: int) -> dict[str, Any]:
    """Layers with a window and without, and a delay short enough for what the first ones send to arrive."""
    windowed = _cut([layer in (config["swa_layers"] or ()) for layer in range(config["num_hidden_layers"])], layers)
    return {
        "swa_layers": [layer for layer in range(layers) if windowed[layer]],
        "broadcast_delay": min(config["broadcast_delay"], max(1, layers // 2)),
    }


def _config_of(model: str) -> dict[str, Any]:
    if model in DRAFTER_SHAPES and not Path(model).exists():
        raise MonolaneError(f"{model} is a drafter's shape: give it to --draft-model, beside its target's")
    if "/" not in model and not Path(model).exists():
        raise MonolaneError(f"{model} is neither a file, a folder nor one of these shapes: {', '.join(SHAPES)}")
    checkpoint = Checkpoint.open(model, random_weights=True)
    describe(checkpoint)  # so that a fault is reported in the user's file, and not in our copy of it
    path = checkpoint.folder / "config.json" if checkpoint.folder else Path(model).expanduser()
    settings, _ = find_settings(read_object(path), path)
    own = {"model_type": checkpoint.config.model_type}  # and not that of the class which read it
    return checkpoint.config.to_dict() | own | ({"quantization_config": settings} if settings else {})
