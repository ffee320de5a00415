"""Small checkpoints with latent attention, in the layouts that transformers does not write itself."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from monolane.checkpoint.random import RandomTensors
from tests.support.quantized import PLAIN, write_quantized

YARN = {"factor": 8.0, "original_max_position_embeddings": 64, "mscale": 1.0, "mscale_all_dim": 1.0}
YARN_SETTINGS = {"rope_parameters": {"rope_type": "yarn", "rope_theta": 5e4, **YARN}}


def write_kimi_k25(folder, **settings) -> Path:
    """As Kimi-K2.6 is published: nested beside a vision tower, with INT4 experts, and RoPE in its older spelling.

    The subfolder `plain` holds the same weights as a DeepSeek-V3 in FP32.
    """
    skipped = ("lm_head", "self_attn", "shared_experts", "0.mlp")
    folder = write_quantized(folder, "w4a16-32", "deepseek_v3", skip=skipped, **YARN_SETTINGS | settings)
    tensors = {f"language_model.{name}": each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    tensors["vision_tower.encoder.final_layernorm.weight"] = torch.ones(16)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    text = json.loads((folder / "config.json").read_text())
    text["quantization_config"]["ignore"] = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*"]
    text = {key: value for key, value in text.items() if key not in ("rope_parameters", "rope_interleave", "head_dim")}
    text |= {"model_type": "kimi_k2", "rope_theta": 5e4, "rope_scaling": {"type": "yarn", **YARN}}
    whole = {"model_type": "kimi_k25", "architectures": ["KimiK25ForConditionalGeneration"], "dtype": "bfloat16"}
    whole |= {"text_config": text | {"num_nextn_predict_layers": 0}, "vision_config": {"vt_hidden_size": 16}}
    (folder / "config.json").write_text(json.dumps(whole))
    return folder


def plain_twin(folder) -> Path:
    """What transformers runs in place of the checkpoint."""
    return folder / PLAIN if (folder / PLAIN).exists() else folder


def add_mtp_layer(folder) -> Path:
    """Adds an MTP head as DeepSeek and GLM store it: as a layer after the last, with copies of the two tables."""
    folder = Path(folder)
    config = json.loads((folder / "config.json").read_text())
    last, own = (f"model.layers.{config['num_hidden_layers'] + step}." for step in (-1, 0))
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    hidden = config["hidden_size"]
    shapes = {name.replace(last, own): tuple(each.shape) for name, each in tensors.items() if last in name}
    shapes |= {f"{own}{norm}.weight": (hidden,) for norm in ("enorm", "hnorm", "shared_head.norm")}
    shapes[f"{own}eh_proj.weight"] = (hidden, 2 * hidden)
    source = RandomTensors(torch.bfloat16)
    tensors |= {name: torch.cat(list(source.slabs(name, shape, torch.device("cpu")))) for name, shape in shapes.items()}
    tensors[f"{own}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors[f"{own}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    return folder
