"""Small random drafters, in the layouts in which they are published, for checkpoints of `write_checkpoint`."""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer

from monolane.checkpoint.random import RandomTensors
from tests.support.checkpoints import write_checkpoint
from tests.support.deepseek_v4 import DSPARK, MTP, write_deepseek_v4
from tests.support.quantized import _NEVER, PLAIN, VARIANTS, _quantized
from tests.support.qwen4 import KEPT, write_release

# Each kind, in each layout that it is published in.
PUBLISHED = [
    ("dflash", "z-lab"),
    ("dflash2", "z-lab"),
    ("dspark", "deepseek"),
    ("dflash", "speculators"),
    ("dflash2", "speculators"),
    ("dspark", "speculators"),
]
_ARCHITECTURES = {"dflash": "DFlashDraftModel", "dflash2": "DFlash2DraftModel", "dspark": "Qwen3DSparkModel"}
_LAYERS = {
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e5,
    "sliding_window": 24,
}
_OWN = {
    "dflash": {},
    "dflash2": {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 32, "selector_top_k": 8},
    "dspark": {"markov_rank": 32, "markov_head_type": "vanilla", "enable_confidence_head": True},
}


def add_mtp(folder, *, variant=None, skip=(), seed=0) -> Path:
    """Adds an MTP head to a hybrid checkpoint in one file. Its layer is stored as the model's attention layers are.

    A folder of `write_quantized` needs its `variant` and `skip`, and its plain twin gets the head too.
    """
    folder = Path(folder)
    plain_folder = folder / PLAIN if variant else folder
    body = _load(plain_folder)
    layer = next(name for name in body if name.endswith("q_proj.weight")).removesuffix("self_attn.q_proj.weight")
    hidden = body[f"{layer}self_attn.q_proj.weight"].shape[1]
    shapes = {name.replace(layer, "mtp.layers.0."): each.shape for name, each in body.items() if layer in name}
    shapes |= {f"mtp.{norm}.weight": (hidden,) for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    shapes["mtp.fc.weight"] = (hidden, 2 * hidden)
    if mixer := {name[name.index("hyper") :]: each.shape for name, each in body.items() if "_mixer." in name}:  # Qwen4
        del shapes["mtp.fc.weight"], shapes["mtp.norm.weight"]
        shapes |= {f"mtp.{name}": shape for name, shape in mixer.items()}
        shapes |= {f"mtp.fc_{part}.weight": (hidden, hidden) for part in ("embedding", "hidden")}
        shapes["mtp.pre_fc_norm_hidden.weight"] = (4 * hidden,)
    stored = _load(folder)
    source = RandomTensors(stored[f"{layer}self_attn.q_norm.weight"].dtype, seed, less_one=True)
    for name, shape in shapes.items():
        weight = _draw(source, name, shape)
        if variant and weight.ndim == 2 and not any(word in name for word in (*_NEVER, "mtp.fc", *skip)):
            tensors, body[name] = _quantized(weight, VARIANTS[variant])
            stored |= {name.removesuffix("weight") + role: value.contiguous() for role, value in tensors.items()}
        else:
            stored[name], body[name] = weight, weight.to(torch.float32, copy=True)
    for each, tensors in {plain_folder: body, folder: stored}.items():
        save_file(tensors, each / "model.safetensors", {"format": "pt"})
        config = json.loads((each / "config.json").read_text())
        if "text_config" in config:  # Qwen3-Next's published config does not count its head
            config["text_config"]["mtp_num_hidden_layers"] = 1
        (each / "config.json").write_text(json.dumps(config))
    return folder


def write_with_streams(folder, name, *, packed=False) -> Path:
    """A model of four streams with its own draft layers: "qwen4", "v4_mtp" or "v4_dspark". `packed` is as released."""
    if name != "qwen4":
        return write_deepseek_v4(folder, packed=packed, **{"v4_mtp": MTP, "v4_dspark": DSPARK}[name])
    if packed:
        return add_mtp(write_release(folder, "fp8"), variant="block-fp8-32", skip=KEPT)
    return add_mtp(write_checkpoint(folder, "qwen4_exp"))


def write_drafter(
    target, kind="dflash", layout=None, *, folder=None, taps=None, block_size=8, draft_vocab=None, seed=7, **settings
) -> Path:
    """Saves a drafter for the checkpoint in `target`, by default in a subfolder of it and in its authors' layout.

    It taps the input of each of the target's layers but the first, or of both where there are two. Its first layer has
    a window and its second none. `settings` are Qwen3's for the layers, or else the drafter's own, under their
    published names. DeepSeek's layout has its own embedding and head, and `draft_vocab` gives a reduced head.
    """
    layout = layout or ("deepseek" if kind == "dspark" else "z-lab")
    folder = Path(folder or Path(target) / f"{kind}-{layout}")
    model = AutoConfig.from_pretrained(target).get_text_config()
    hidden, vocab, depth = model.hidden_size, model.vocab_size, model.num_hidden_layers
    taps = list(taps or range(depth > 2, depth))
    layer_keys = {*_LAYERS, "layer_types", "attention_bias", "rope_scaling", "hidden_size", "vocab_size"}
    layers = _LAYERS | {"model_type": "qwen3", "hidden_size": hidden, "vocab_size": vocab, "dtype": "bfloat16"}
    layers |= {"max_position_embeddings": model.max_position_embeddings, "use_sliding_window": True}
    layers |= {key: value for key, value in settings.items() if key in layer_keys}
    count = layers["num_hidden_layers"]
    layers.setdefault("layer_types", (["sliding_attention", "full_attention"] * count)[:count])
    own = _OWN[kind] | {"block_size": block_size, "mask_token_id": vocab - 3}
    own |= {key: value for key, value in settings.items() if key not in layer_keys}
    if draft_vocab:
        own["draft_vocab_size"] = draft_vocab

    if layout == "speculators":
        config = {"speculators_model_type": kind, "transformer_layer_config": layers, "draft_vocab_size": vocab}
        config |= {"aux_hidden_state_layer_ids": taps, "sample_from_anchor": kind == "dspark"} | own
    else:
        own["target_layer_ids"] = [tap - 1 for tap in taps]
        config = layers | {"architectures": [_ARCHITECTURES[kind]], "num_target_layers": depth}
        outer = {key: own.pop(key) for key in ("is_causal",) if key in own}
        config |= outer | (own if layout == "deepseek" else {"dflash_config": own})

    shapes = _drafter_shapes(kind, layers, own, len(taps))
    if layout == "deepseek":
        shapes["embed_tokens.weight"] = (vocab, hidden)
    if layout == "deepseek" or draft_vocab:
        shapes["lm_head.weight"] = (draft_vocab or vocab, hidden)
    tensors = {name: _draw(RandomTensors(torch.bfloat16, seed), name, shape) for name, shape in shapes.items()}
    if draft_vocab:
        kept = torch.randperm(vocab, generator=torch.Generator().manual_seed(seed))[:draft_vocab].sort().values
        tensors |= {"d2t": kept - torch.arange(draft_vocab), "t2d": torch.isin(torch.arange(vocab), kept)}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _drafter_shapes(kind, layers, own, taps):
    hidden, vocab = layers["hidden_size"], layers["vocab_size"]
    with torch.device("meta"):
        layer = {name: each.shape for name, each in Qwen3DecoderLayer(Qwen3Config(**layers), 0).named_parameters()}
    shapes = {"fc.weight": (hidden, taps * hidden), "hidden_norm.weight": (hidden,), "norm.weight": (hidden,)}
    if kind == "dflash2":
        size, groups, rank = own["conv_kernel_size"], hidden // own["conv_group_size"], own["selector_rank"]
        for conv in ("attention_conv", "mlp_conv"):
            layer[f"{conv}.base_kernel"] = (2, size, hidden)
            layer[f"{conv}.kernel_projection.weight"] = (2 * size * groups, hidden)
        shapes |= {f"candidate_selector.{side}_codebook": (vocab, rank) for side in ("predecessor", "successor")}
        shapes["candidate_selector.hidden_projection.weight"] = (rank, hidden)
    if rank := own.get("markov_rank"):
        shapes["markov_head.markov_w1.weight"] = (vocab, rank)
        shapes["markov_head.markov_w2.weight"] = (own.get("draft_vocab_size", vocab), rank)
        shapes |= {"confidence_head.proj.weight": (1, hidden + rank), "confidence_head.proj.bias": (1,)}
    indices = range(layers["num_hidden_layers"])
    return shapes | {f"layers.{index}.{name}": shape for index in indices for name, shape in layer.items()}


def _load(folder):
    """Copies, since the file is about to be written again."""
    return {name: values.clone() for name, values in load_file(folder / "model.safetensors").items()}


def _draw(source, name, shape):
    """Fused experts are drawn as one tall matrix."""
    if fused := re.fullmatch(r"(.*\.experts)\.(gate_)?(up|down)_proj", name):
        return _draw(source, f"{fused[1]}.*.{fused[3]}_proj.weight", (shape[0] * shape[1], shape[2])).view(shape)
    return torch.cat(list(source.slabs(name, tuple(shape), torch.device("cpu"))))
