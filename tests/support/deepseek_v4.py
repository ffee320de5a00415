"""Small DeepSeek-V4 checkpoints in the published names and formats, which transformers does not write itself."""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from monolane.checkpoint.random import RandomTensors
from tests.support.quantized import PLAIN

# Spelled as in the published config. A group of the second compressor has 16 positions in place of 128.
CONFIG = {
    "model_type": "deepseek_v4",
    "architectures": ["DeepseekV4ForCausalLM"],
    "torch_dtype": "bfloat16",
    "bos_token_id": None,
    "eos_token_id": None,
    "vocab_size": 320,
    "hidden_size": 64,
    "max_position_embeddings": 2048,
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128, 0],
    "compress_rate_hca": 16,
    "num_hash_layers": 1,
    "num_attention_heads": 8,
    "head_dim": 32,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 32,
    "sliding_window": 20,
    "index_n_heads": 16,
    "index_head_dim": 32,
    "index_topk": 8,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "swiglu_limit": 1.0,
    "rope_theta": 100,
    "compress_rope_theta": 16_000,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 128},
}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
# The settings that give it each release's draft layers.
MTP = {"num_nextn_predict_layers": 1}
DSPARK = MTP | {
    "dspark_block_size": 5,
    "dspark_noise_token_id": 317,
    "dspark_target_layer_ids": [0, 2],
    "dspark_markov_rank": 32,
}
_FP8_MODULES = ("e_proj", "h_proj", "main_proj", "wq_a", "wq_b", "attn.wkv", "wo_a", "wo_b", "w1", "w2", "w3")
_FP32_ENDINGS = ("_fn", "_base", "_scale", "attn_sink", "ape", "gate.bias")
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def write_deepseek_v4(folder, *, packed=False, **settings) -> Path:
    """With `packed`, in FP8 with FP4 experts. The subfolder `plain` then holds the same weights in FP32."""
    folder, config = Path(folder), CONFIG | settings
    tensors = {name: drawn(name, shape, config) for name, shape in shapes_of(config).items()}
    if packed:
        stored, plain = pack(tensors)
        _save(folder / PLAIN, config, plain)
        tensors, config = stored, config | {"quantization_config": FP8, "expert_dtype": "fp4"}
    return _save(folder, config, tensors)


def convert_to_nvfp4(folder) -> Path:
    """As ModelOpt converts a packed one: the routed experts of the model's own layers, and without any rounding."""
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    for name in [name for name in tensors if re.fullmatch(r"layers\.\d+\.ffn\.experts\..*\.scale", name)]:
        module, scales = name.removesuffix(".scale"), tensors.pop(name).float().repeat_interleave(2, dim=1)
        factor = scales.max() / 256
        tensors[f"{module}.weight"] = tensors[f"{module}.weight"].view(torch.uint8)
        tensors[f"{module}.weight_scale"] = (scales / factor).to(torch.float8_e4m3fn)
        tensors[f"{module}.weight_scale_2"], tensors[f"{module}.input_scale"] = factor, torch.tensor(1.0)
    config = json.loads((folder / "config.json").read_text())
    experts = (f"layers.{layer}.ffn.experts" for layer in range(config["num_hidden_layers"]))
    config["quantization_config"] |= {
        "quant_algo": "MIXED_PRECISION",
        "moe_quant_algo": "NVFP4",
        "quantized_layers": {module: {"quant_algo": "NVFP4", "group_size": 16} for module in experts},
        "ignore": ["*.attn.*", "*.ffn.shared_experts.*", "head", "mtp.*"],
    }
    return _save(folder, config, tensors)


def _save(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def shapes_of(config):
    hidden, table = config["hidden_size"], (config["vocab_size"], config["hidden_size"])
    shapes = {"embed.weight": table, "head.weight": table, "norm.weight": (hidden,)}
    shapes |= {"hc_head_fn": (4, 4 * hidden), "hc_head_base": (4,), "hc_head_scale": (1,)}
    for layer in range(config["num_hidden_layers"]):
        own = layer_shapes(config, config["compress_ratios"][layer], layer < config["num_hash_layers"])
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in own.items()}
    return shapes | draft_shapes(config) if config.get("num_nextn_predict_layers") else shapes


def draft_shapes(config):
    hidden, taps = config["hidden_size"], len(config.get("dspark_target_layer_ids", ()))
    layers = [layer_shapes(config, 0, False) for _ in range(3 if taps else 1)]
    layers[-1] |= {"norm.weight": (hidden,), "hc_head_fn": (4, 4 * hidden), "hc_head_base": (4,), "hc_head_scale": (1,)}
    if taps:
        rank = config["dspark_markov_rank"]
        layers[0] |= {"main_proj.weight": (hidden, taps * hidden), "main_norm.weight": (hidden,)}
        layers[-1] |= {f"markov_head.markov_{name}.weight": (config["vocab_size"], rank) for name in ("w1", "w2")}
        layers[-1] |= {"confidence_head.proj.weight": (1, hidden + rank)}
    else:
        layers[0] |= {f"{part}_proj.weight": (hidden, hidden) for part in "eh"}
        layers[0] |= {f"{part}norm.weight": (hidden,) for part in "eh"}
    return {f"mtp.{number}.{name}": shape for number, layer in enumerate(layers) for name, shape in layer.items()}


def layer_shapes(config, ratio, hashed):
    hidden, dim, rank, heads = (
        config[key] for key in ("hidden_size", "head_dim", "q_lora_rank", "num_attention_heads")
    )
    grouped, experts, width = (
        config["o_groups"] * config["o_lora_rank"],
        config["n_routed_experts"],
        config["moe_intermediate_size"],
    )
    weights = {
        "attn.wq_a": (rank, hidden),
        "attn.q_norm": (rank,),
        "attn.wq_b": (heads * dim, rank),
        "attn.wkv": (dim, hidden),
        "attn.kv_norm": (dim,),
        "attn.wo_a": (grouped, heads * dim // config["o_groups"]),
        "attn.wo_b": (hidden, grouped),
        "ffn.gate": (experts, hidden),
    }
    others = {"attn.attn_sink": (heads,)}
    others |= (
        {"ffn.gate.tid2eid": (config["vocab_size"], config["num_experts_per_tok"])}
        if hashed
        else {"ffn.gate.bias": (experts,)}
    )
    for block in ("attn", "ffn"):
        weights[f"{block}_norm"] = (hidden,)
        others |= {f"hc_{block}_fn": (24, 4 * hidden), f"hc_{block}_base": (24,), f"hc_{block}_scale": (3,)}
    for expert in ("ffn.shared_experts", *(f"ffn.experts.{number}" for number in range(experts))):
        weights |= {f"{expert}.w1": (width, hidden), f"{expert}.w3": (width, hidden), f"{expert}.w2": (hidden, width)}
    compressors = {"attn.compressor": dim} if ratio else {}
    if ratio == 4:
        compressors["attn.indexer.compressor"] = config["index_head_dim"]
        weights["attn.indexer.wq_b"] = (config["index_n_heads"] * config["index_head_dim"], rank)
        weights["attn.indexer.weights_proj"] = (config["index_n_heads"], hidden)
    for module, size in compressors.items():
        rows, stride = (2 * size, 4) if ratio == 4 else (size, config["compress_rate_hca"])
        weights |= {f"{module}.wkv": (rows, hidden), f"{module}.wgate": (rows, hidden), f"{module}.norm": (size,)}
        others[f"{module}.ape"] = (stride, rows)
    return {f"{module}.weight": shape for module, shape in weights.items()} | others


def drawn(name, shape, config):
    dtype = torch.float32 if name.endswith(_FP32_ENDINGS) else getattr(torch, config["torch_dtype"])
    source = RandomTensors(dtype, experts=config["n_routed_experts"])
    return torch.cat(list(source.slabs(name, shape, torch.device("cpu"))))


def pack(tensors):
    """The tensors as they are published, and the weights that those stand for."""
    stored, plain = dict(tensors), dict(tensors)
    for name, values in tensors.items():
        if not (module := name.removesuffix(".weight")).endswith(_FP8_MODULES):
            continue
        fp4 = ".experts." in name
        block, largest = ((1, 32), 6) if fp4 else ((128, 128), 448)
        peaks = torch.nn.functional.max_pool2d(values.float().abs()[None], block, ceil_mode=True)[0]
        exponents = (peaks / largest).log2().ceil()
        scales = torch.kron(2**exponents, torch.ones(block))[: len(values), : values.shape[1]]
        if fp4:
            codes = ((values / scales)[..., None] - _E2M1).abs().argmin(dim=2)
            stored[name], values = (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.int8), _E2M1[codes]
        else:
            stored[name] = values = (values / scales).to(torch.float8_e4m3fn)
        stored[f"{module}.scale"] = (exponents + 127).to(torch.uint8).view(torch.float8_e8m0fnu)
        plain[name] = values.float() * scales
    return stored, plain
