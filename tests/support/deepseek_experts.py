"""A Llama with random weights whose MLPs are transformers' mixtures of DeepSeek's kind, to test those alone."""

import json
from dataclasses import dataclass, replace

import torch
from transformers import AutoConfig
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4SparseMoeBlock

from monolane.check import reference
from monolane.checkpoint.folder import Checkpoint
from monolane.models import describe, with_formats
from monolane.models.deepseek_experts import deepseek_experts
from monolane.models.model import Model
from tests.support.checkpoints import DEFAULTS

_SIZES = {"moe_intermediate_size": 64, "n_routed_experts": 8, "num_experts_per_tok": 2}
_V3 = {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.8}
_V4 = {"num_hash_layers": 1, "swiglu_limit": 1.0}
INT4_EXPERTS = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}},
    "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*"],
}
CASES = {
    "glm": ("deepseek_v3", {}),
    "kimi": ("deepseek_v3", {"n_routed_experts": 131, "num_experts_per_tok": 5, "quantization_config": INT4_EXPERTS}),
    "long rows": (
        "deepseek_v3",
        {"hidden_size": 7168, "moe_intermediate_size": 96, "num_hidden_layers": 1, "quantization_config": INT4_EXPERTS},
    ),
    "groups": ("deepseek_v3", {"n_routed_experts": 72, "n_group": 6, "topk_group": 2, "num_experts_per_tok": 4}),
    "two shared, not normalised": ("deepseek_v3", {"n_shared_experts": 2, "norm_topk_prob": False}),
    "none shared": ("deepseek_v3", {"n_shared_experts": 0}),
    "v4": ("deepseek_v4", {"num_experts_per_tok": 3}),
    "v4 apart": ("deepseek_v4", {"quantization_config": INT4_EXPERTS}),
}


@dataclass(frozen=True)
class Mixture:
    checkpoint: Checkpoint  # the Llama's
    model: Model


def mixture(folder, monkeypatch, case, **changes):
    """From here on, `check`'s reference has those mixtures too."""
    family, settings = CASES[case]
    settings = _SIZES | (_V4 if family == "deepseek_v4" else _V3) | settings | changes
    llama = DEFAULTS | {"model_type": "llama", "quantization_config": settings.pop("quantization_config", None)}
    llama |= {
        "head_dim": 16,
        **{key: settings.pop(key) for key in ("hidden_size", "num_hidden_layers") if key in settings},
    }
    (folder / "config.json").write_text(json.dumps(llama))
    config = AutoConfig.for_model(family, **settings, **{key: llama[key] for key in ("hidden_size", "vocab_size")})
    config._experts_implementation = "eager"
    checkpoint = Checkpoint.open(folder, random_weights=True)
    checkpoint.__dict__["tensors"] = replace(checkpoint.tensors, experts=config.n_routed_experts)
    model = describe(checkpoint)
    stages = list(model.stages)
    for layer in range(llama["num_hidden_layers"]):
        hashed = family == "deepseek_v4" and layer == 0
        stage = deepseek_experts(replace(checkpoint, config=config), f"model.layers.{layer}.", hashed=hashed)
        stages[2 + 2 * layer] = with_formats(stage, checkpoint.format_of)
    empty_model = reference.empty_model
    monkeypatch.setattr(reference, "empty_model", lambda *args, **more: _swapped(empty_model(*args, **more), config))
    return Mixture(checkpoint, replace(model, stages=tuple(stages)))


def _swapped(llama, config):
    ids = []
    llama.model.embed_tokens.register_forward_pre_hook(lambda _, given: ids.extend(given))
    for number, layer in enumerate(llama.model.layers):
        with torch.device("meta"):
            if config.model_type == "deepseek_v4":
                layer.mlp = DeepseekV4SparseMoeBlock(config, number).to(llama.dtype)
                layer.mlp.register_forward_pre_hook(lambda _, given: (*given, ids[-1]))
            else:
                layer.mlp = DeepseekV3MoE(config).to(llama.dtype)
                if not config.n_shared_experts:
                    layer.mlp.shared_experts = torch.nn.Threshold(torch.inf, 0)  # it gives zeros
    return llama
